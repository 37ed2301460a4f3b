"""Heads and neurons that write back the negative of what they read, and so free the stream."""

from __future__ import annotations

from itertools import product

import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from qkov.circuits.positions import offset_preferences
from qkov.linalg.lowrank import LowRank
from qkov.linalg.scores import positivity, ratio
from qkov.model.folding import fold_reader, fold_writer
from qkov.model.model import Model, analysis
from qkov.progress import track
from qkov.results import Result, head_table, result
from qkov.views import curves
from qkov.views.table import Table


@result
class Erasers(Result):
    positivity: Float[Tensor, "layer head"]  # Σλ/Σ|λ| of W_OV alone
    self_attention: Float[Tensor, "layer head"]  # predicted from weights
    cosines: Float[Tensor, "mlp neuron"]  # between a neuron's input and output weights
    baseline: float  # the standard deviation of a cosine between random directions
    is_gated: bool
    seed: int

    @property
    def values(self) -> Float[Tensor, "layer head"]:
        """1 for a head that looks only at its own position and negates all that it reads."""
        return self.self_attention * (-self.positivity).clamp(min=0)

    def table(self) -> Table:
        return head_table(
            "Heads that erase",
            erasing=self.values,
            positivity=self.positivity,
            self_attention=self.self_attention,
        )

    def neuron_table(self, n: int | None = None) -> Table:
        """The n neurons with the most negative cosines, or all in order."""
        places = list(product(*map(range, self.cosines.shape)))
        cosines, order = (x[:n].tolist() for x in self.cosines.flatten().sort(stable=True))
        rows = [(*places[at], cosine) for at, cosine in zip(order, cosines, strict=True)]
        return Table.of_rows("Neurons that erase", ["mlp", "neuron", "cosine"], rows)

    def to_dict(self) -> dict[str, object]:
        return super().to_dict() | {"neuron_cosines": self.cosines.tolist()}

    def summary(self, n_rows: int) -> list[Table]:
        heads = self.table().without("layer", "index").top(n_rows, "erasing")
        return [heads, self.neuron_table(n_rows)] if self.cosines.numel() else [heads]

    def notes(self) -> list[str]:
        notes = [
            "A head erases if W_OV has negative eigenvalues and it attends to its own position, "
            f"which is predicted from weights (seed {self.seed})."
        ]
        if self.cosines.numel():
            notes.append(
                f"A neuron erases if its input and output weights oppose: {self._n_erasing:,} of "
                f"{self.cosines.numel():,} have a cosine under −0.5, where random ones give "
                f"0 ± {self.baseline:.3f}."
                + " The input is that of the linear branch, not the gate."
                * self.is_gated
            )
        return notes

    def plot(self) -> go.Figure:
        """The neurons' cosines, or in a model without any the heads' positivities."""
        has_neurons = self.cosines.numel() > 0
        counts = (
            (self.cosines if has_neurons else self.positivity).cpu().clamp(-1, 1).histc(40, -1, 1)
        )
        axes = ("cosine", "neurons") if has_neurons else ("positivity of W_OV", "heads")
        centres = torch.linspace(-0.975, 0.975, 40).tolist()
        return curves.columns(
            centres, counts.tolist(), "What is written, against what is read", axes
        )

    @property
    def _n_erasing(self) -> int:
        return int((self.cosines < -0.5).sum())


@analysis
def erasers(model: Model, *, seed: int = 0) -> Erasers:
    """The paper's two signs of memory management, for every head and every neuron."""
    config, mlps = model.config, model.weights.stored.mlps
    signs, cosines = (
        model.zeros(config.n_layers, config.n_heads),
        model.zeros(len(mlps), config.d_mlp),
    )
    for layer in track(model.layers, "Erasers"):
        attention = model.attention(layer)
        signs[layer] = positivity(LowRank(attention.W_V, attention.W_O).eigenvalues())
        if mlps:
            mlp = model.weights.mlp(layer)
            read, written = (
                fold_reader(mlp.W_in, mlp, config).T,
                fold_writer(mlp.W_out, config, mlp),
            )
            cosines[layer] = ratio((read * written).sum(1), read.norm(dim=1) * written.norm(dim=1))
    return Erasers(
        positivity=signs,
        self_attention=offset_preferences(model, seed=seed).values[..., 0],
        cosines=cosines,
        baseline=config.d_model**-0.5,
        is_gated=any(mlp.W_gate is not None for mlp in mlps),
        seed=seed,
    )
