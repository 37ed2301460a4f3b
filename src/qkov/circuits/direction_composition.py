"""Which later heads read each singular direction that a head writes."""

from __future__ import annotations

from typing import Any

import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from qkov.circuits.composition import KINDS, Kind
from qkov.circuits.pairs import Readers
from qkov.circuits.singular import signed_svd
from qkov.errors import check_choice
from qkov.model.head import HeadLike, head_name
from qkov.model.model import Model, analysis
from qkov.model.offsets import Offset
from qkov.progress import track
from qkov.results import Result, offset_notes, result
from qkov.views import figures
from qkov.views.table import Table


@result
class DirectionComposition(Result):
    """`values` is 0 up to `first_layer`, where no head can read the writer."""

    writer: str
    kind: str
    values: Float[Tensor, "direction layer head"]
    singular_values: Float[Tensor, " direction"]
    first_layer: int
    baseline: float
    offset: Offset | None

    def table(self) -> Table:
        sizes = self.singular_values.tolist()
        rows: list[tuple[Any, ...]] = [
            (i, sizes[i], head_name(layer, index), score, score - self.baseline)
            for i, layers in enumerate(self.values[:, self.first_layer :].tolist())
            for layer, scores in enumerate(layers, self.first_layer)
            for index, score in enumerate(scores)
        ]
        title = f"{self.kind}-composition from each direction of {self.writer}"
        return Table.of_rows(
            title, ["direction", "singular_value", "reader", "score", "excess"], rows
        )

    def summary(self, n_rows: int) -> list[Table]:
        return [self.table().top(n_rows, "score")]

    def notes(self) -> list[str]:
        return [
            "The score is ‖v B‖ / ‖B‖ for a direction v that the writer's OV circuit writes, and "
            f"the reader's circuit B. A random direction gives {self.baseline:.4f}.",
            *offset_notes(self.offset),
        ]

    def plot(self, n_readers: int = 12) -> go.Figure:
        """The readers with the highest score on any direction."""
        scores, n_heads = self.values.flatten(1), self.values.shape[2]
        n_later = scores.shape[1] - self.first_layer * n_heads
        best = scores.amax(0).topk(min(n_readers, n_later)).indices
        return figures.labelled_map(
            scores[:, best].T,
            self.table().title,
            ("reader", [head_name(*divmod(at, n_heads)) for at in best.tolist()]),
            ("direction", [str(i) for i in range(len(scores))]),
            (0.0, float(scores.max()) or 1.0),
        )


@analysis
def composition_by_direction(
    model: Model, writer: HeadLike, kind: Kind = "K", *, offset: Offset = 0
) -> DirectionComposition:
    """‖v_k B‖ / ‖B‖ for each right singular vector of the writer's W_OV (Merullo et al.).

    Weighted by σ_k², their mean square is the square of the pair's composition score.
    """
    check_choice("The kind of composition", kind, KINDS)
    of = model.head(writer)
    later = of.later_layers()
    _, sizes, written = signed_svd(of.ov())
    is_written = sizes > sizes[0] * len(sizes) * torch.finfo(sizes.dtype).eps
    values = model.zeros(len(sizes), len(model.layers), model.config.n_heads)
    for layer in track(later, "Composition by direction"):
        readers = Readers(model.attention(layer), kind, offset)
        values[:, layer] = readers.squared_shares(written * is_written[:, None]).sqrt()
    return DirectionComposition(
        writer=str(of),
        kind=kind,
        values=values,
        singular_values=sizes,
        first_layer=later.start,
        baseline=model.config.d_model**-0.5,
        offset=None if kind == "V" else model.rotary_offset(offset),
    )
