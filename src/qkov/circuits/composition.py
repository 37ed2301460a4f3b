"""How much of what one head writes a later head reads, through its queries, keys or values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, get_args

import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from qkov.errors import check_choice
from qkov.linalg.lowrank import LowRank
from qkov.linalg.products import linear
from qkov.linalg.scores import ratio
from qkov.model.folding import FoldedAttention
from qkov.model.head import HeadLike, parse_head
from qkov.model.model import Model, analysis
from qkov.progress import track
from qkov.results import Result, offset_notes, pair_table, reader_is_later, result
from qkov.views import figures
from qkov.views.table import Table

Kind = Literal["Q", "K", "V"]
KINDS: tuple[Kind, ...] = get_args(Kind)


@result
class CompositionScores(Result):
    """Indexed [writer's layer, writer, reader's layer, reader]; 0 unless the reader is later."""

    kind: str
    values: Float[Tensor, "layer head layer head"]
    baseline: float
    offset: int | None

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
        at = "" if self.offset is None else f" at offset {self.offset}"
        return figures.composition_graph(
            self.excess, f"{self.kind}-composition{at}", n_edges, pairs
        )


@analysis
def composition_scores(model: Model, kind: Kind, *, offset: int = 0) -> CompositionScores:
    """‖W_OV B‖ / (‖W_OV‖ ‖B‖) in Frobenius norms, for each writer's W_OV and later reader's B.

    B is the reader's W_QK for "Q", W_QKᵀ for "K" and W_OV for "V". The baseline, 1/√d_model, is
    the root mean square of the score between Gaussian factors.
    """
    check_choice("The kind of composition", kind, KINDS)
    config = model.config
    n_layers, n_heads, d_head = config.n_layers, config.n_heads, config.d_head
    values = model.zeros(n_layers, n_heads, n_layers, n_heads)
    writers: list[Tensor] = []
    for layer in track(model.layers, f"{kind}-composition"):
        attention = model.attention(layer)
        readers = _unit_rows(_reading_circuit(attention, kind, offset).T)
        for earlier, written in enumerate(writers):
            blocks = linear(written, readers.T).square_().view(n_heads, d_head, -1).sum(1)
            values[earlier, :, layer] = blocks.view(n_heads, n_heads, d_head).sum(2).sqrt()
        writers.append(_unit_rows(LowRank(attention.W_V, attention.W_O)))
    return CompositionScores(
        kind=kind,
        values=values,
        baseline=config.d_model**-0.5,
        offset=None if kind == "V" else model.rotary_offset(offset),
    )


def _reading_circuit(attention: FoldedAttention, kind: Kind, offset: int) -> LowRank:
    """Each head's circuit, with the side that reads the writer on the left."""
    if kind == "V":
        return LowRank(attention.W_V, attention.W_O)
    qk = LowRank(attention.W_Q_at(offset), attention.W_K.mT)
    return qk if kind == "Q" else qk.T


def _unit_rows(circuits: LowRank) -> Float[Tensor, "head_and_d_head d_model"]:
    """d_head rows a head that stand in for its circuit, at norm 1, on the left of any product."""
    rows = circuits.row_space()
    inverse_norms = ratio(rows.new_ones(()), torch.linalg.matrix_norm(rows, keepdim=True))
    return (rows * inverse_norms).flatten(0, 1)
