"""A corpus as one memory-mapped row of tokens, split into training and held-out parts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch import Tensor

from qkov.errors import InputError
from qkov.files import replacing, write_whole
from qkov.processes import failing_together, is_first
from qkov.progress import track
from qkov.text.vocabulary import Vocabulary
from qkov.training.sources import Source

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 150_000
_LEAST_WINDOWS = 20
_BLOCK = 2**22

Spans = NDArray[np.int64]  # [span, (start, stop)]


@dataclass(frozen=True, eq=False)
class Dataset:
    """Every document opens with the start token, and so does every window."""

    tokenizer: Tokenizer
    start_id: int
    tokens: NDArray[np.int32]
    training: Spans
    held_out: Spans
    n_ctx: int

    @property
    def d_vocab(self) -> int:
        return _size(self.tokenizer)

    def training_blocks(self) -> Iterator[Int[Tensor, " token"]]:
        for start, stop in self.training.tolist():
            for at in range(start, stop, _BLOCK):
                yield torch.from_numpy(self.tokens[at : min(at + _BLOCK, stop)].astype(np.int64))

    def counts(self) -> Int[Tensor, " vocab"]:
        counts = torch.zeros(self.d_vocab, dtype=torch.long)
        for block in self.training_blocks():
            counts += block.bincount(minlength=self.d_vocab)
        return counts

    def held_out_windows(self) -> Int[Tensor, "window pos"]:
        starts = self._starts(self.held_out, 0)
        return self._windows(starts[:: max(1, len(starts) * self.n_ctx // _MOST_HELD_OUT)])

    def batches(self, size: int, seed: int, first_step: int) -> Iterator[Int[Tensor, "window pos"]]:
        """Each epoch cuts the windows anew and shuffles them. A step's batch is always the same."""

        def starts() -> Iterator[int]:
            for epoch in count():
                random = np.random.default_rng([seed, epoch])
                shift = int(random.integers(self.n_ctx - 1))
                yield from random.permutation(self._starts(self.training, shift))

        stream = islice(starts(), first_step * size, None)
        while True:
            yield self._windows(np.fromiter(stream, np.int64, size))

    def _starts(self, spans: Spans, shift: int) -> NDArray[np.int64]:
        width = self.n_ctx - 1
        return np.concatenate([np.arange(a + shift, b - width + 1, width) for a, b in spans])

    def _windows(self, starts: NDArray[np.int64]) -> Int[Tensor, "window pos"]:
        rows = self.tokens[starts[:, None] + np.arange(self.n_ctx - 1)]
        return torch.nn.functional.pad(torch.from_numpy(rows).long(), (1, 0), value=self.start_id)


def prepare(source: Source, vocab_size: int, n_ctx: int, cache: Path) -> Dataset:
    """Tokenise into `cache`, unless that is done. The split does not depend on a run's seed."""
    name = f"{source.fingerprint[:16]}-{vocab_size}"
    tokenizer_path, tokens_path = cache / f"{name}.json", cache / f"{name}.int32"
    with failing_together():
        if is_first() and not tokens_path.exists():
            tokenizer, start_id = source.tokenizer(vocab_size)
            write_whole(tokenizer_path, tokenizer.to_str())
            _tokenise(source, Vocabulary(_size(tokenizer), tokenizer, start_id), tokens_path)
    tokens = np.memmap(tokens_path, np.int32, "r")
    if len(tokens) < _LEAST_WINDOWS * n_ctx:
        raise InputError(
            f"The corpus is too small: it has {len(tokens):,} tokens, and a context of {n_ctx} "
            f"needs {_LEAST_WINDOWS * n_ctx:,}. Give more text, or a shorter context."
        )
    start_id = int(tokens[0])
    held_out = _held_out(tokens, start_id, n_ctx)
    training = np.concatenate([[0], held_out.flatten(), [len(tokens)]]).reshape(-1, 2)
    tokenizer = Tokenizer.from_file(str(tokenizer_path))
    return Dataset(tokenizer, start_id, tokens, training, held_out, n_ctx)


def _size(tokenizer: Tokenizer) -> int:
    return int(max(tokenizer.get_vocab().values())) + 1


def _tokenise(source: Source, vocabulary: Vocabulary, path: Path) -> None:
    passages = iter(track(source.corpus.passages(), "Tokenising"))
    with replacing(path) as file:
        while group := list(islice(passages, 16)):
            openings, texts = zip(*group, strict=True)
            for opens, ids in zip(openings, vocabulary.encode(texts), strict=True):
                file.write(np.array([vocabulary.start_id] * opens + ids, np.int32).tobytes())


def _held_out(tokens: NDArray[Any], start_id: int, n_ctx: int) -> Spans:
    """Whole documents, about 5% of the corpus. If none is small enough, the end of the last."""
    blocks = range(0, len(tokens), _BLOCK)
    starts = [at + np.flatnonzero(tokens[at : at + _BLOCK] == start_id) for at in blocks]
    edges = np.concatenate([*starts, [len(tokens)]])
    wanted = max(2 * n_ctx, min(int(_HELD_OUT_SHARE * len(tokens)), _MOST_HELD_OUT))
    lengths = np.diff(edges)
    if np.median(lengths) < 2 * n_ctx:  # a window spans documents, so take them in runs
        edges = np.unique(
            edges[np.searchsorted(edges, [*range(0, len(tokens), 2 * n_ctx), len(tokens)])]
        )
        lengths = np.diff(edges)

    order = np.random.default_rng(0).permutation(len(lengths))
    for most in (wanted // 4, wanted, len(tokens) // 4):  # many small documents are the best sample
        fitting = order[(lengths[order] <= most) & (lengths[order] >= n_ctx)]
        totals = lengths[fitting].cumsum()
        if len(totals) and totals[-1] >= wanted:
            chosen = np.sort(fitting[: np.searchsorted(totals, wanted) + 1])
            return np.stack([edges[chosen], edges[chosen + 1]], axis=1)
    return np.array([[len(tokens) - wanted, len(tokens)]])
