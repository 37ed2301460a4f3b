"""How far the subspaces of the stream that heads write to and read from overlap."""

from __future__ import annotations

from typing import Literal, get_args

import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from qkov.circuits.pairs import RowScores, at_unit_norm, between_layers
from qkov.errors import check_choice
from qkov.linalg.lowrank import orthonormal_rows
from qkov.model.folding import FoldedAttention
from qkov.model.model import Model, analysis
from qkov.model.steps import per_query_head, read_heads
from qkov.results import Result, pair_table, reader_is_later, result
from qkov.views import figures
from qkov.views.table import Table

Matrix = Literal["Q", "K", "V", "O"]


@result
class SubspaceOverlaps(Result):
    """Indexed [writer's layer, writer, later layer, later head]; 0 for other pairs."""

    kind: str
    values: Float[Tensor, "layer head layer head"]
    baseline: Float[Tensor, "layer head"]  # by the later head: its rank over the stream's

    @property
    def excess(self) -> Float[Tensor, "layer head layer head"]:
        return torch.where(reader_is_later(self.values), self.values - self.baseline, 0)

    def table(self) -> Table:
        title = f"Overlap of what heads write with later heads' W_{self.kind}"
        return pair_table(title, overlap=self.values, excess=self.excess)

    def summary(self, n_rows: int) -> list[Table]:
        return [self.table().top(n_rows, "overlap")]

    def notes(self) -> list[str]:
        does = "writes to" if self.kind == "O" else "reads"
        notes = [
            f"Overlap is the share of the writer's subspace that lies in the one that the later "
            f"head {does}: the mean squared cosine of their principal angles, whatever the gains."
        ]
        if (is_pair := reader_is_later(self.values)).any():
            mean, chance = (x[is_pair].mean() for x in (self.values, self.values - self.excess))
            notes.append(f"The mean is {mean:.4f}, and random subspaces give {chance:.4f}.")
        return notes

    def plot(self, n_edges: int = 40) -> go.Figure:
        return figures.composition_graph(self.excess, self.table().title, n_edges)


@analysis
def subspace_overlaps(model: Model, kind: Matrix = "K") -> SubspaceOverlaps:
    """‖A Bᵀ‖² / rank A, for orthonormal rows A that span a head's W_O, and B a later head's W_kind.

    "Q", "K" and "V" are what the later head reads, and "O" what it writes.
    """
    check_choice("The matrix", kind, get_args(Matrix))
    config, ranks = model.config, []

    def written(attention: FoldedAttention) -> Tensor:
        return at_unit_norm(orthonormal_rows(attention.W_O))

    def later(attention: FoldedAttention) -> RowScores:
        rows = orthonormal_rows(attention.W_O if kind == "O" else attention.unshared(kind).mT)
        ranks.append(per_query_head(rows.square().sum((1, 2)).round(), config))
        return lambda x: per_query_head(read_heads(x, rows.mT).square_().sum(2), config).T

    values = between_layers(model, "Subspace overlaps", kind, written, later)
    n_dimensions = config.d_model - (config.norm == "layer")  # centring takes one
    baseline = torch.stack(ranks) / n_dimensions if ranks else model.zeros(0, config.n_heads)
    return SubspaceOverlaps(kind=kind, values=values, baseline=baseline)
