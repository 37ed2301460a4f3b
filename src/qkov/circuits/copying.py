"""Does a head raise the logit of the token that it attends to?"""

from __future__ import annotations

import plotly.graph_objects as go
import torch
from jaxtyping import Complex, Float
from torch import Tensor

from qkov.circuits.frequencies import FrequencySource, token_frequencies
from qkov.circuits.round_trips import round_trip
from qkov.errors import check_at_least
from qkov.linalg.lowrank import LowRank
from qkov.linalg.products import linear
from qkov.linalg.sampling import seeded
from qkov.linalg.scores import positivity
from qkov.model.folding import fold_reader
from qkov.model.forward import read_heads
from qkov.model.head import HeadLike, head_name, parse_head
from qkov.model.model import Model, analysis
from qkov.progress import track
from qkov.results import Result, head_table, result
from qkov.views import figures
from qkov.views.table import Table


@result
class Spectrum(Result):
    head: str
    eigenvalues: Complex[Tensor, " d_head"]

    def table(self) -> Table:
        values = self.eigenvalues
        parts = {"real": values.real, "imaginary": values.imag, "modulus": values.abs()}
        return Table(f"OV spectrum of {self.head}", {n: p.tolist() for n, p in parts.items()})

    def notes(self) -> list[str]:
        return [
            f"Eigenvalues of W_E W_OV W_U. Σλ/Σ|λ| is {float(positivity(self.eigenvalues)):.3f}."
        ]

    def plot(self) -> go.Figure:
        return figures.spectrum(self.eigenvalues, self.table().title)


@result
class CopyingScores(Result):
    values: Float[Tensor, "layer head"]
    eigenvalues: Complex[Tensor, "layer head d_head"]

    def table(self) -> Table:
        return head_table("Copying, from the full OV circuit", positivity=self.values)

    def summary(self, n_rows: int) -> list[Table]:
        return [self.table().without("layer", "index").top(n_rows, "positivity")]

    def notes(self) -> list[str]:
        return [
            "Positivity is Σλ/Σ|λ| over the eigenvalues of W_E W_OV W_U, with embeddings not "
            "normalised: 1 copies, −1 suppresses, and random weights give about 0."
        ]

    def plot(self, head: HeadLike | None = None) -> go.Figure:
        """The score of every head, or the spectrum of one."""
        if head is None:
            return figures.head_map(self.values, "OV positivity", (-1.0, 1.0))
        return self.spectrum(head).plot()

    def spectrum(self, head: HeadLike) -> Spectrum:
        at = parse_head(head, *self.values.shape)
        return Spectrum(head=head_name(*at), eigenvalues=self.eigenvalues[at])


@analysis
def copying_scores(model: Model) -> CopyingScores:
    """Σλ/Σ|λ| of each head's W_E W_V W_O W_U, which has the eigenvalues of W_O (W_U W_E) W_V."""
    config = model.config
    eigenvalues = model.zeros(config.n_layers, config.n_heads, config.d_head) * 1j
    unembedding = model.unembedding()
    W_U_W_E = fold_reader(round_trip(model, unembedding.centred), unembedding.raw, config)
    for layer in track(model.layers, "Copying scores"):
        attention = model.attention(layer)
        eigenvalues[layer] = LowRank(attention.W_V, linear(attention.W_O, W_U_W_E)).eigenvalues()
    return CopyingScores(values=positivity(eigenvalues), eigenvalues=eigenvalues)


@result
class SelfCopying(Result):
    """Shares of source tokens."""

    diagonal: Float[Tensor, "layer head"]
    top_1: Float[Tensor, "layer head"]
    top_k: Float[Tensor, "layer head"]
    k: int
    n_sources: int
    seed: int
    vocabulary_note: str

    def table(self) -> Table:
        return head_table(
            "Self-copying", diagonal=self.diagonal, top_1=self.top_1, top_k=self.top_k
        )

    def summary(self, n_rows: int) -> list[Table]:
        return [self.table().without("layer", "index").top(n_rows, "top_k")]

    def notes(self) -> list[str]:
        return [
            f"Shares of {self.n_sources:,} source tokens (seed {self.seed}) whose own logit in "
            f"W_E W_OV W_U is positive (diagonal), the largest (top_1), or in the top {self.k}.",
            self.vocabulary_note,
        ]

    def plot(self) -> go.Figure:
        return figures.head_map(self.top_k, f"Tokens in their own top {self.k}", (0.0, 1.0))


@analysis
def self_copying(
    model: Model,
    *,
    k: int = 5,
    n_sources: int | None = 1000,
    seed: int = 0,
    corpus: FrequencySource = None,
    vocab_limit: int | None = None,
) -> SelfCopying:
    """The paper's alternatives to eigenvalues, on a sample of sources (all, if `None`)."""
    check_at_least("k", k, 1)
    if n_sources is not None:
        check_at_least("The number of sources", n_sources, 1)
    frequencies = token_frequencies(model, corpus)
    ids = frequencies.most_common(vocab_limit)
    sample = torch.randperm(len(ids), generator=seeded(seed))[:n_sources].to(model.device)
    sources, W_U = model.embeddings(ids[sample.cpu()]), model.unembedding().columns(ids)
    shares = model.zeros(3, model.config.n_layers, model.config.n_heads)
    for layer in track(model.layers, "Self-copying"):
        attention = model.attention(layer)
        for head, values in enumerate(read_heads(sources, attention.W_V)):
            circuit = LowRank(values, linear(attention.W_O[head], W_U))
            is_positive = circuit[:, sample].diagonal() > 0
            is_self = circuit.topk(min(k, len(ids)))[1] == sample[:, None]
            tests = torch.stack([is_positive, is_self[:, 0], is_self.any(1)]) & is_positive
            shares[:, layer, head] = tests.to(shares).mean(1)
    return SelfCopying(
        diagonal=shares[0],
        top_1=shares[1],
        top_k=shares[2],
        k=k,
        n_sources=len(sample),
        seed=seed,
        vocabulary_note=frequencies.describe(len(ids)),
    )
