"""How much of what one head writes a later head reads, through its queries, keys or values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, get_args

import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from qkov.circuits.pairs import Readers, RowScores, at_unit_norm, between_layers
from qkov.errors import InputError, check_choice
from qkov.linalg.lowrank import LowRank
from qkov.model.folding import FoldedAttention
from qkov.model.head import HeadLike, parse_head
from qkov.model.model import Model, analysis
from qkov.model.offsets import Offset, check_visible, describe
from qkov.results import Result, offset_notes, pair_table, reader_is_later, result
from qkov.views import figures, widgets
from qkov.views.page import View
from qkov.views.table import Table

Kind = Literal["Q", "K", "V"]
KINDS: tuple[Kind, ...] = get_args(Kind)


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
        return at_unit_norm(LowRank(attention.W_V, attention.W_O).row_space())

    def read(attention: FoldedAttention) -> RowScores:
        return Readers(attention, kind, offset if attention.layer else 0).squared_shares

    squares = between_layers(model, f"{kind}-composition", offset, written, read)
    return CompositionScores(
        kind=kind,
        values=squares.sqrt(),
        baseline=model.config.d_model**-0.5,
        offset=None if kind == "V" else model.rotary_offset(offset),
    )
