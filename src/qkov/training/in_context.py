"""In-context learning: how much lower the loss is late in a text than early."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice
from typing import Any
from zlib import crc32

import plotly.graph_objects as go
import torch
from jaxtyping import Float, Int
from torch import Tensor

from qkov.activations.ablation import replacing_heads
from qkov.errors import InputError
from qkov.model.head import Head, HeadLike
from qkov.model.loss import row_losses
from qkov.model.model import BATCH_TOKENS, Model, analysis
from qkov.processes import check_agreed, is_mine, summed
from qkov.results import Result, result
from qkov.text.batch import Texts, window_rows
from qkov.views import curves
from qkov.views.table import Table

_PAPER_LENGTH, _PAPER_EARLY, _PAPER_LATE = 512, 50, 500
_MOST_EXAMPLES = 10_000  # the paper's number


@result
class InContextLearning(Result):
    """`losses[e, i]` is the loss on the token at position i + 1 of example e."""

    losses: Float[Tensor, "example predicted"]

    @property
    def positions(self) -> tuple[range, range]:
        """The early and late positions: the paper's 50 and 500 if they fit, else two windows."""
        n = self.losses.shape[1] + 1
        if n >= _PAPER_LENGTH:
            return range(_PAPER_EARLY, _PAPER_EARLY + 1), range(_PAPER_LATE, _PAPER_LATE + 1)
        return range(max(1, n // 32), max(2, 3 * n // 32)), range(3 * n // 4, n)

    @property
    def score(self) -> float:
        """Late loss minus early loss, so negative where context helps."""
        return float(self._differences().mean())

    @property
    def standard_error(self) -> float:
        return float(self._differences().std() / len(self.losses) ** 0.5)

    def table(self) -> Table:
        by_position = self.losses.mean(0).tolist()
        positions = list(range(1, len(by_position) + 1))
        return Table("Loss by position", {"position": positions, "loss": by_position})

    def summary(self, n_rows: int) -> list[Table]:
        row = (self.score, self.standard_error, float(self.losses.mean()))
        return [Table.of_rows("In-context learning", ["score", "standard_error", "loss"], [row])]

    def notes(self) -> list[str]:
        early, late = (f"{r[0]}" + f" to {r[-1]}" * (len(r) > 1) for r in self.positions)
        return [
            f"The in-context score is the loss at position {late} minus that at {early}, over "
            f"{len(self.losses):,} examples of {self.losses.shape[1] + 1} tokens."
        ]

    def plot(self) -> go.Figure:
        positions, losses = self.table().columns.values()
        return curves.lines(
            positions, {"loss": losses}, "Loss by position", ("position", "nats"), log_x=True
        )

    def _differences(self) -> Float[Tensor, " example"]:
        early, late = (self.losses[:, r.start - 1 : r.stop - 1].mean(1) for r in self.positions)
        return late - early


@analysis
def in_context_learning(
    model: Model, text: Texts, *, ablate: HeadLike | Iterable[HeadLike] = (), bos: bool = True
) -> InContextLearning:
    """The score of Olsson et al., on whole windows of the text. `ablate` zeroes some heads."""
    listed: list[Any] = [ablate] if isinstance(ablate, str | Head) else list(ablate)
    heads = model.head_set(listed) if listed else []
    forward = model.forward(replacing_heads(model, heads))
    windows = examples(model, text, bos).to(model.device)
    check_agreed(
        "model and text", (model.fingerprint, listed, crc32(windows.cpu().numpy().tobytes()))
    )
    losses, n_rows = (
        model.zeros(*windows[:, 1:].shape),
        max(1, 2 * BATCH_TOKENS // windows.shape[1]),
    )
    for job, (ids, rows) in enumerate(
        zip(windows.split(n_rows), losses.split(n_rows), strict=True)
    ):
        if is_mine(job):
            rows.copy_(row_losses(forward, ids))
    return InContextLearning(losses=summed(losses))


def examples(model: Model, text: Texts, bos: bool = True) -> Int[Tensor, "example pos"]:
    """Up to 10,000 full windows of 512 tokens, or of the context if that is shorter."""
    length = min(model.config.n_ctx, _PAPER_LENGTH)
    rows = (row for row in window_rows(text, model.vocabulary, length, bos) if len(row) == length)
    full = list(islice(rows, _MOST_EXAMPLES))
    if len(full) < 2 or length < 4:
        raise InputError(
            f"The in-context score needs two full windows of {length} tokens, and the text "
            f"gives {len(full)}. Give longer texts."
        )
    return torch.stack(full)
