"""The paper's test for induction heads, from two spectra."""

from __future__ import annotations

import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from qkov.circuits.copying import CopyingScores, copying_scores
from qkov.linalg.lowrank import LowRank
from qkov.linalg.products import linear, matmul
from qkov.linalg.scores import positivity
from qkov.model.embedding import EmbeddingKind
from qkov.model.head import HeadLike
from qkov.model.model import Model, analysis
from qkov.model.offsets import EARLIER, Offset, describe
from qkov.progress import track
from qkov.results import Result, embedding_notes, head_table, offset_notes, result
from qkov.views import figures
from qkov.views.table import Table


@result
class InductionTest(Result):
    """`qk` is 0 up to `first_layer`, where no head can read the previous-token head."""

    previous: str
    first_layer: int
    ov: Float[Tensor, "layer head"]
    qk: Float[Tensor, "layer head"]
    offset: Offset | None
    embedding: str

    def table(self) -> Table:
        table = head_table(
            f"Induction test through {self.previous}",
            ov_positivity=self.ov,
            qk_positivity=self.qk,
            both=torch.minimum(self.ov, self.qk),
        )
        later = table.rows[self.first_layer * self.ov.shape[1] :]
        return Table.of_rows(table.title, list(table.columns), later)

    def summary(self, n_rows: int) -> list[Table]:
        return [self.table().without("layer", "index").top(n_rows, "both")]

    def notes(self) -> list[str]:
        return [
            "An induction head copies (OV positivity near 1), and its queries match the token that "
            f"{self.previous} moves into its keys (QK positivity near 1). 'both' is the smaller.",
            *offset_notes(self.offset),
            *embedding_notes(self.embedding),
        ]

    def plot(self, prefix_matching: Float[Tensor, "layer head"] | None = None) -> go.Figure:
        """One point a head, coloured by the measured prefix matching if that is given."""
        later = slice(self.first_layer, None)
        at = "" if self.offset is None else f", at {describe(self.offset)}"
        return figures.induction_plane(
            self.table().columns["head"],
            self.ov[later].flatten(),
            self.qk[later].flatten(),
            f"Heads after {self.previous}{at}",
            None if prefix_matching is None else prefix_matching[later].flatten(),
        )


@analysis
def induction_test(
    model: Model,
    previous: HeadLike,
    *,
    offset: Offset = EARLIER,
    embedding: EmbeddingKind = "auto",
    copying: CopyingScores | None = None,
) -> InductionTest:
    """Σλ/Σ|λ| of W_E W_OV W_U and of W_E W_QK (W_E W_OV^previous)ᵀ, for each later head.

    The second matrix is [query token, token before the key]. `copying` saves computing the first
    again, if it is for the same embedding.
    """
    feeder = model.head(previous)
    later_layers = feeder.later_layers()
    if copying is None or copying.embedding != model.embedding_used(embedding):
        copying = copying_scores(model, embedding=embedding)
    W_O = feeder.W_O
    sources = feeder.token_vectors(embedding).times(feeder.W_V)
    queries = model.token_vectors(embedding, later_layers.start)
    moved = torch.stack([linear(sources[at].T, x) for at, x in queries.blocks()]).sum(0)
    qk = model.zeros(model.config.n_layers, model.config.n_heads)
    for layer in track(later_layers, "Induction test"):
        attention = model.attention(layer)
        keys = matmul(W_O, attention.W_K).mT @ moved
        qk[layer] = positivity(LowRank(attention.turned(attention.W_Q, offset), keys).eigenvalues())
    return InductionTest(
        previous=str(feeder),
        first_layer=later_layers.start,
        ov=copying.values,
        qk=qk,
        offset=model.rotary_offset(offset),
        embedding=model.embedding_used(embedding),
    )
