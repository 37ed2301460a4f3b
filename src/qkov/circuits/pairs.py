"""Scores between every head and every later head, without a product for each pair."""

from __future__ import annotations

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from qkov.linalg.lowrank import gram_root
from qkov.linalg.products import linear
from qkov.linalg.scores import ratio
from qkov.model.folding import FoldedAttention, Side
from qkov.model.model import Model
from qkov.model.offsets import Offset
from qkov.model.steps import read_heads
from qkov.processes import check_agreed, is_mine, summed
from qkov.progress import track

RowScores = Callable[[Tensor], Tensor]  # from [row, d_model] to [row, head]


def between_layers(
    model: Model,
    description: str,
    settings: object,
    written: Callable[[FoldedAttention], Float[Tensor, "head row d_model"]],
    read: Callable[[FoldedAttention], RowScores],
) -> Float[Tensor, "layer head layer head"]:
    """For each head and later head, the sum over the first's rows of the second's scores for them.

    Weights are read a layer at a time, and only the written rows are kept. Processes that share the
    work must agree on `settings`.
    """
    n_layers, n_heads = model.config.n_layers, model.config.n_heads
    values = model.zeros(n_layers, n_heads, n_layers, n_heads)
    check_agreed("model and settings", (model.fingerprint, description, settings))
    writers: dict[int, Tensor] = {}
    for layer in track(model.layers, description):
        attention = model.attention(layer)
        scores = read(attention)
        for earlier, rows in writers.items():
            values[earlier, :, layer] = scores(rows).unflatten(0, (n_heads, -1)).sum(1)
        if layer < n_layers - 1 and is_mine(layer):
            writers[layer] = written(attention).flatten(0, 1)
    return summed(values)


class Readers:
    """A layer's circuits B, each cut down to d_head columns that give any ‖x B‖ / ‖B‖."""

    def __init__(self, attention: FoldedAttention, kind: Side, offset: Offset) -> None:
        reading = attention.unshared(kind)  # B is this times the transpose of `other`
        if kind == "V":
            other = attention.W_O.mT
        elif kind == "K":
            other = attention.turned(attention.W_Q, offset)
        else:
            reading, other = attention.turned(reading, offset), attention.W_K
        roots = gram_root(other).unflatten(0, (len(reading), -1))  # [stored head, sharer, …]
        rows = roots @ reading.mT[:, None]
        if roots.shape[1] == 1:
            self._reading, self._roots = at_unit_norm(rows[:, 0]).mT, None
        else:  # heads that share keys or values share the large product too
            roots = ratio(roots, torch.linalg.matrix_norm(rows, keepdim=True))
            self._reading, self._roots = reading, roots.flatten(1, 2).mT
        self._reading = self._reading.mT.contiguous().mT

    def squared_shares(self, x: Float[Tensor, "row d_model"]) -> Float[Tensor, "row head"]:
        """‖x B‖² / ‖B‖² for each row."""
        read = read_heads(x, self._reading)
        if self._roots is None:
            return read.transpose(0, 1).square_().sum(2)
        shares = [
            linear(rows, roots).square_().view(len(x), -1, len(roots)).sum(2)
            for rows, roots in zip(read, self._roots, strict=True)
        ]
        return torch.cat(shares, dim=1)


def at_unit_norm(rows: Float[Tensor, "head row d_model"]) -> Float[Tensor, "head row d_model"]:
    return rows * ratio(rows.new_ones(()), torch.linalg.matrix_norm(rows, keepdim=True))
