"""Adding a measurement up over any amount of text."""

from __future__ import annotations

from collections.abc import Callable
from zlib import crc32

import torch
from torch import Tensor

from qkov.model.loss import check_predicts
from qkov.model.model import Model
from qkov.processes import check_agreed, is_mine, summed
from qkov.progress import track
from qkov.text.batch import Batch, Texts


def mean_over_tokens(
    model: Model,
    text: Texts,
    measure: Callable[[Batch], Tensor],
    shape: tuple[int, ...],
    description: str,
    *,
    bos: bool,
    split: bool = False,
    window: int | None = None,
    shares_itself: bool = False,
) -> tuple[Tensor, int]:
    """The sum of `measure` over batches, for each predicted token; and the number of those.

    Processes take the batches in turn, unless `measure` shares each batch out among them itself.
    """
    total, n_tokens, checksum = model.zeros(*shape).to(torch.float64), 0, 0
    batches = model.batches(text, bos=bos, split=split, window=window)
    for i, batch in enumerate(track(batches, description)):
        if shares_itself or is_mine(i):
            total += measure(batch)
        n_tokens += len(batch.targets)
        checksum = crc32(batch.ids.cpu().numpy().tobytes(), checksum)
    check_agreed("model and text", (model.fingerprint, description, shape, n_tokens, checksum))
    check_predicts(n_tokens)
    return (summed(total) / n_tokens).to(model.weights.dtype), n_tokens
