"""Each head's preference over offsets, from weights."""

from __future__ import annotations

from collections.abc import Sequence

import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from qkov.circuits.mean_field import MeanLayer, mean_layers
from qkov.model.head import HeadLike, head_name, parse_head
from qkov.model.model import Model, analysis
from qkov.results import Result, head_table, result
from qkov.views import curves, figures
from qkov.views.table import Table

_START_BAR = -5  # left of offset 0, with room for its label


@result
class OffsetPreferences(Result):
    """Predicted shares of attention. What they leave goes to keys further back."""

    values: Float[Tensor, "layer head offset"]  # from offset 0, the query's own position
    start: Float[Tensor, "layer head"]  # to the start token
    seed: int

    @property
    def previous_token(self) -> Float[Tensor, "layer head"]:
        return self.values[..., 1]

    def table(self) -> Table:
        attention, favourite = self.values.max(2)
        return head_table(
            "Attention by offset, from weights",
            favourite_offset=favourite,
            attention_there=attention,
            previous_token=self.previous_token,
            start_token=self.start,
        )

    def to_dict(self) -> dict[str, object]:
        return super().to_dict() | {"by_offset": self.values.tolist()}

    def summary(self, n_rows: int) -> list[Table]:
        return [self.table().without("layer", "index").top(n_rows, "attention_there")]

    def notes(self) -> list[str]:
        return [
            "The attention that a head's mean query pays to its mean key at each offset, over a "
            f"sample of tokens (seed {self.seed}). It leaves out all that depends on which tokens "
            "meet, and is rougher in later layers."
        ]

    def plot(self, head: HeadLike | None = None) -> go.Figure:
        """Every head's attention to the previous token, or one head's to each offset."""
        if head is None:
            return figures.head_map(self.previous_token, "Previous token, from weights", (0.0, 1.0))
        at = parse_head(head, *self.start.shape)
        shares, title = self.values[at].tolist(), f"Offset preference of {head_name(*at)}"
        figure = curves.columns(range(len(shares)), shares, title, ("offset", "attention"))
        start = {"marker_color": figures.GREY, "hovertemplate": "start: %{y:.3f}<extra></extra>"}
        ticks = [1, *range(8, len(shares), 8)]
        figure.add_bar(x=[_START_BAR], y=[float(self.start[at])], **start)
        return figure.update_xaxes(
            tickvals=[_START_BAR, *ticks], ticktext=["start", *map(str, ticks)], tickangle=0
        )


@analysis
def offset_preferences(model: Model, *, seed: int = 0) -> OffsetPreferences:
    """softmax_j(q̄_i R(i − j) k̄_jᵀ) by offset i − j, for the queries at positions 32 to 63.

    q̄ and k̄ are means over tokens, with biases and any learned or Shortformer positions.
    """
    return preferences_of(model, list(mean_layers(model, seed)), seed)


def preferences_of(model: Model, layers: Sequence[MeanLayer], seed: int) -> OffsetPreferences:
    patterns = model.zeros(0, model.config.n_heads, 4, 4)
    if layers:
        patterns = torch.stack([layer.pattern for layer in layers])
    half = patterns.shape[-1] // 2
    by_offset = [patterns.diagonal(-offset, 2, 3)[..., -half:].mean(2) for offset in range(half)]
    return OffsetPreferences(
        values=torch.stack(by_offset, dim=2), start=patterns[:, :, -half:, 0].mean(2), seed=seed
    )
