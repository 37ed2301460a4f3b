"""The directions of the stream that the embedding and the unembedding use, and those they share."""

from __future__ import annotations

from collections.abc import Callable

import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from qkov.linalg.products import gram
from qkov.linalg.scores import ratio
from qkov.model.model import Model, analysis
from qkov.model.weights import token_blocks
from qkov.results import Result, result
from qkov.views import curves
from qkov.views.table import Table


@result
class EmbeddingSpectra(Result):
    """Each spectrum is the share of variance on each principal component, largest first."""

    embedding: Float[Tensor, " d_model"]
    unembedding: Float[Tensor, " d_model"]
    joint: Float[Tensor, " d_model"]  # of both sets of vectors, scaled to equal variance
    from_embedding: Float[Tensor, " d_model"]  # of each joint component's variance; ½ is shared
    similarity: float  # the cosine between the two covariance matrices
    baseline: float  # its mean if one set were turned at random
    is_tied: bool

    def table(self) -> Table:
        names = ("embedding", "unembedding", "joint", "from_embedding")
        columns = {name: getattr(self, name).tolist() for name in names}
        return Table("Principal components", {"component": list(range(len(self.joint))), **columns})

    def summary(self, n_rows: int) -> list[Table]:
        rows = [
            (name, *(int((shares.cumsum(0) < part).sum()) + 1 for part in (0.5, 0.9, 0.99)))
            for name in ("embedding", "unembedding", "joint")
            if (shares := getattr(self, name)).any()
        ]
        title = f"Dimensions, of {len(self.joint)}, that hold a share of the variance"
        return [
            Table.of_rows(title, ["vectors", "50%", "90%", "99%"], rows),
            *super().summary(n_rows),
        ]

    def notes(self) -> list[str]:
        tied = " They are tied, and differ only by the final norm's gain." * self.is_tied
        return [
            f"The covariances of the embedding and the unembedding have a cosine of "
            f"{self.similarity:.3f}, and would have {self.baseline:.3f} by chance.{tied}",
            "from_embedding is 0.5 for a joint component that both use alike, 1 for one that only "
            "the embedding uses, and 0 for one that only the unembedding uses.",
        ]

    def plot(self) -> go.Figure:
        names = ("embedding", "unembedding", "joint")
        series = {name: getattr(self, name).cumsum(0).tolist() for name in names}
        axes = ("components", "share of variance")
        return curves.lines(range(1, len(self.joint) + 1), series, "Embedding spectra", axes)


@analysis
def embedding_spectra(model: Model) -> EmbeddingSpectra:
    """PCA over tokens of the rows of W_E, of the columns of W_U, and of both together."""
    inputs = _covariance(model, model.embeddings)
    outputs = _covariance(model, lambda at: model.unembedding().columns(at).T)
    joint, directions = (x.flip(-1) for x in torch.linalg.eigh((inputs + outputs) / 2))
    is_used = joint > len(joint) * torch.finfo(model.weights.dtype).eps * joint[0]
    from_embedding = ratio((inputs @ directions * directions).sum(0), 2 * joint * is_used)
    sizes = inputs.norm() * outputs.norm()
    n_dimensions = model.config.d_model - (model.config.norm == "layer")

    def shown(values: Tensor) -> Tensor:
        return values.clamp(0, 1).to(model.zeros())

    return EmbeddingSpectra(
        embedding=shown(torch.linalg.eigvalsh(inputs).flip(0)),
        unembedding=shown(torch.linalg.eigvalsh(outputs).flip(0)),
        joint=shown(joint),
        from_embedding=shown(from_embedding.where(is_used, 0.5)),
        similarity=float(ratio((inputs * outputs).sum(), sizes)),
        baseline=float(ratio(inputs.trace() * outputs.trace() / n_dimensions, sizes)),
        is_tied=model.weights.stored.is_tied,
    )


def _covariance(
    model: Model, rows: Callable[[slice], Float[Tensor, "_token d_model"]]
) -> Float[Tensor, "d_model d_model"]:
    """At trace 1, over the tokens that the tokenizer names."""
    named = model.vocabulary.named.to(model.device)
    blocks = token_blocks(len(named))
    mean = torch.stack([rows(at)[named[at]].sum(0) for at in blocks]).sum(0) / named.sum()
    total = gram(rows(at)[named[at]] - mean for at in blocks).double()
    return ratio(total, total.trace())
