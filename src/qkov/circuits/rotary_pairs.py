"""A rotary head's QK circuit, split by frequency. Fast pairs tell position, slow ones content."""

from __future__ import annotations

from itertools import islice
from math import pi

import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from qkov.circuits.mean_field import mean_layers
from qkov.errors import InputError
from qkov.linalg.lowrank import LowRank
from qkov.model.head import HeadLike
from qkov.model.model import Model, analysis
from qkov.model.offsets import Offset, visible
from qkov.results import Result, offset_notes, result
from qkov.views import curves
from qkov.views.table import Table


@result
class RotaryPairs(Result):
    """The `pairs` and `unrotated` sum to `head.qk(offset)`."""

    head: str
    frequencies: Float[Tensor, " pair"]  # radians a position
    pairs: LowRank  # [pair, query d_model, key d_model]
    unrotated: LowRank | None
    swing: Float[
        Tensor, " pair"
    ]  # the mean token's score is Σ swing · cos(frequency (offset − peak))
    peak: Float[Tensor, " pair"]  # the offset nearest 0 at which each pair's term is largest
    offset: Offset | None
    seed: int

    def table(self) -> Table:
        columns = self.frequencies, 2 * pi / self.frequencies, self.pairs.norm()
        numbers = torch.stack([*columns, self.swing, self.peak], dim=1).tolist()
        rows = [(str(pair), *row) for pair, row in enumerate(numbers)]
        if self.unrotated is not None:
            rows.append(("unrotated", 0.0, None, float(self.unrotated.norm()), None, None))
        names = ["pair", "frequency", "period", "norm", "swing", "peak_offset"]
        return Table.of_rows(f"QK circuit of {self.head} by frequency", names, rows)

    def summary(self, n_rows: int) -> list[Table]:
        return [self.table()]

    def notes(self) -> list[str]:
        return [
            "norm is that of the pair's part of W_QK. Between an average query and an average key "
            f"(seed {self.seed}), the pair adds swing · cos(frequency · (offset − peak_offset)) to "
            "the scaled score.",
            *offset_notes(self.offset),
        ]

    def plot(self) -> go.Figure:
        table = self.table()
        pairs, norms = table.columns["pair"], table.columns["norm"]
        return curves.columns(pairs, norms, table.title, ("pair, from the fastest", "norm"))


@analysis
def qk_by_frequency(
    model: Model, head: HeadLike, *, offset: Offset = 0, seed: int = 0
) -> RotaryPairs:
    """W_QK(offset) = Σ_pairs W_Q[:, pair] R(offset) W_K[:, pair]ᵀ + what does not rotate."""
    of = model.head(head)
    rotary = model.config.scoring[of.layer].rotary
    if not (n := len(rotary.frequencies)):
        raise InputError(
            f"This model's positions are {model.config.positions!r}, so its QK circuits have no "
            "frequencies. See offset_preferences."
        )
    qk, length = of.qk(offset), max(visible(offset, model.config, of.layer)) + 1
    left, right = (
        W[:, : 2 * n].unflatten(1, (2, n)).permute(2, 0, 1) for W in (qk.left, qk.right.T)
    )
    rest = LowRank(qk.left[:, 2 * n :], qk.right[2 * n :]) if 2 * n < qk.inner else None

    mean = next(islice(mean_layers(model, seed), of.layer, None))
    q, k = (torch.complex(*x[of.index, -1, : 2 * n].chunk(2)) for x in (mean.queries, mean.keys))
    frequencies = rotary.frequencies_for(torch.tensor(length)).to(model.zeros())
    return RotaryPairs(
        head=str(of),
        frequencies=frequencies,
        pairs=LowRank(left, right.mT),
        unrotated=rest,
        swing=of.scale * rotary.amplitude**2 * (q * k).abs(),
        peak=(k * q.conj()).angle() / frequencies,
        offset=model.rotary_offset(offset, of.layer),
        seed=seed,
    )
