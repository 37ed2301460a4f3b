"""How much of what one head writes a later head reads, through its queries, keys or values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, get_args

import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from qkov.errors import InputError, check_choice
from qkov.linalg.lowrank import LowRank, gram_root
from qkov.linalg.products import linear
from qkov.linalg.scores import ratio
from qkov.model.folding import FoldedAttention
from qkov.model.head import HeadLike, parse_head
from qkov.model.model import Model, analysis
from qkov.model.offsets import Offset, check_visible, describe
from qkov.model.steps import read_heads
from qkov.processes import check_agreed, is_mine, summed
from qkov.progress import track
from qkov.results import Result, offset_notes, pair_table, reader_is_later, result
from qkov.views import figures, widgets
from qkov.views.page import View
from qkov.views.table import Table

Kind = Literal["Q", "K", "V"]
KINDS: tuple[Kind, ...] = get_args(Kind)
RowScores = Callable[[Tensor], Tensor]  # from [row, d_model] to [row, head]


@result
class CompositionScores(Result):
    """Indexed [writer's layer, writer, reader's layer, reader]; 0 unless the reader is later."""

    kind: str
    values: Float[Tensor, "layer head layer head"]
    baseline: float
    offset: Offset | None

    @property
    def excess(self) -> Float[Tensor, "layer head layer head"]:
        """The score less the baseline, which is what the paper plots."""
        return torch.where(reader_is_later(self.values), self.values - self.baseline, 0)

    def table(self) -> Table:
        return pair_table(f"{self.kind}-composition", score=self.values, excess=self.excess)

    def summary(self, n_rows: int) -> list[Table]:
        return [self.table().top(n_rows, "score")]

    def notes(self) -> list[str]:
        return [
            "The score is ‖A B‖ / (‖A‖ ‖B‖) for the writer's OV circuit A and the reader's circuit "
            f"B. Random matrices give {self.baseline:.4f}, and excess is the score less that.",
            *offset_notes(self.offset),
        ]

    def plot(
        self, n_edges: int = 40, marked: Sequence[tuple[HeadLike, HeadLike]] = ()
    ) -> go.Figure:
        """The strongest edges, and in another colour the `marked` pairs of writer and reader."""
        sizes = self.values.shape[:2]
        pairs = [
            (*parse_head(writer, *sizes), *parse_head(reader, *sizes)) for writer, reader in marked
        ]
        at = "" if self.offset is None else f" at {describe(self.offset)}"
        return figures.composition_graph(
            self.excess, f"{self.kind}-composition{at}", n_edges, pairs
        )

    def view(self) -> View:
        """The graph, with a threshold to move."""
        if len(self.values) < 2:
            raise InputError("This model has fewer than two layers, so no head reads another.")
        data = widgets.graph_data({self.kind: self.values}, self.baseline)
        return widgets.widget("graph", f"{self.kind}-composition", data)


@analysis
def composition_scores(model: Model, kind: Kind, *, offset: Offset = 0) -> CompositionScores:
    """‖W_OV B‖ / (‖W_OV‖ ‖B‖) in Frobenius norms, for each writer's W_OV and later reader's B.

    B is the reader's W_QK for "Q", W_QKᵀ for "K" and W_OV for "V". The baseline, 1/√d_model, is
    the root mean square of the score between Gaussian factors.
    """
    check_choice("The kind of composition", kind, KINDS)
    check_visible(0 if kind == "V" else offset, model.config, model.layers[1:])

    def written(attention: FoldedAttention) -> Tensor:
        return _at_unit_norm(LowRank(attention.W_V, attention.W_O).row_space())

    def read(attention: FoldedAttention) -> RowScores:
        return Readers(attention, kind, offset if attention.layer else 0).squared_shares

    squares = between_layers(model, f"{kind}-composition", written, read)
    return CompositionScores(
        kind=kind,
        values=squares.sqrt(),
        baseline=model.config.d_model**-0.5,
        offset=None if kind == "V" else model.rotary_offset(offset),
    )


def between_layers(
    model: Model,
    description: str,
    written: Callable[[FoldedAttention], Float[Tensor, "head row d_model"]],
    read: Callable[[FoldedAttention], RowScores],
) -> Float[Tensor, "layer head layer head"]:
    """For each head and later head, the sum over the first's rows of the second's scores for them.

    Weights are read a layer at a time, and only the written rows are kept.
    """
    n_layers, n_heads = model.config.n_layers, model.config.n_heads
    values = model.zeros(n_layers, n_heads, n_layers, n_heads)
    check_agreed("model", (model.fingerprint, description))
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

    def __init__(self, attention: FoldedAttention, kind: Kind, offset: Offset) -> None:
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
            self._reading, self._roots = _at_unit_norm(rows[:, 0]).mT, None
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


def _at_unit_norm(rows: Float[Tensor, "head row d_model"]) -> Float[Tensor, "head row d_model"]:
    return rows * ratio(rows.new_ones(()), torch.linalg.matrix_norm(rows, keepdim=True))
