"""Does a head raise the logit of the token that it attends to?"""

from __future__ import annotations

from functools import cache, partial

import plotly.graph_objects as go
from jaxtyping import Complex, Float
from torch import Tensor

from qkov.circuits.round_trips import ov_eigenvalues, round_trip
from qkov.linalg.scores import positivity
from qkov.model.embedding import EmbeddingKind
from qkov.model.head import HeadLike, head_name, parse_head
from qkov.model.model import Model, analysis
from qkov.progress import track
from qkov.results import Result, embedding_notes, head_table, result
from qkov.views import figures
from qkov.views.table import Table


@result
class Spectrum(Result):
    head: str
    eigenvalues: Complex[Tensor, " d_head"]
    embedding: str

    def table(self) -> Table:
        values = self.eigenvalues
        parts = {"real": values.real, "imaginary": values.imag, "modulus": values.abs()}
        return Table(f"OV spectrum of {self.head}", {n: p.tolist() for n, p in parts.items()})

    def notes(self) -> list[str]:
        return [
            f"Eigenvalues of W_E W_OV W_U. Σλ/Σ|λ| is {float(positivity(self.eigenvalues)):.3f}.",
            *embedding_notes(self.embedding),
        ]

    def plot(self) -> go.Figure:
        return figures.spectrum(self.eigenvalues, self.table().title)


@result
class CopyingScores(Result):
    values: Float[Tensor, "layer head"]
    eigenvalues: Complex[Tensor, "layer head d_head"]
    embedding: str

    def table(self) -> Table:
        return head_table("Copying, from the full OV circuit", positivity=self.values)

    def summary(self, n_rows: int) -> list[Table]:
        return [self.table().without("layer", "index").top(n_rows, "positivity")]

    def notes(self) -> list[str]:
        return [
            "Positivity is Σλ/Σ|λ| over the eigenvalues of W_E W_OV W_U, with embeddings not "
            "normalised: 1 copies, −1 suppresses, and random weights give about 0.",
            *embedding_notes(self.embedding),
        ]

    def plot(self, head: HeadLike | None = None) -> go.Figure:
        """The score of every head, or the spectrum of one."""
        if head is None:
            return figures.head_map(self.values, "OV positivity", (-1.0, 1.0))
        return self.spectrum(head).plot()

    def spectrum(self, head: HeadLike) -> Spectrum:
        at = parse_head(head, *self.values.shape)
        return Spectrum(
            head=head_name(*at), eigenvalues=self.eigenvalues[at], embedding=self.embedding
        )


@analysis
def copying_scores(model: Model, *, embedding: EmbeddingKind = "raw") -> CopyingScores:
    """Σλ/Σ|λ| of each head's W_E W_OV W_U."""
    config, used = model.config, model.embedding_used(embedding)
    eigenvalues = model.zeros(config.n_layers, config.n_heads, config.d_head) * 1j
    through_tokens = cache(partial(round_trip, model))
    for layer in track(model.layers, "Copying scores"):
        W_U_W_E = through_tokens(model.token_vectors(embedding, layer))
        eigenvalues[layer] = ov_eigenvalues(model.attention(layer), W_U_W_E)
    return CopyingScores(values=positivity(eigenvalues), eigenvalues=eigenvalues, embedding=used)
