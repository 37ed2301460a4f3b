"""The d_model × d_model products that make the spectrum of a full circuit cheap."""

from jaxtyping import Float
from torch import Tensor

from qkov.linalg.products import linear
from qkov.model.embedding import TokenVectors
from qkov.model.folding import fold_reader
from qkov.model.model import Model


def round_trip(model: Model, vectors: TokenVectors) -> Float[Tensor, "d_model d_model"]:
    """W_U W_E, out to the vocabulary and back, for use before a folded reader."""
    unembedding, total = model.unembedding(), model.zeros(*[model.config.d_model] * 2)
    for at, x in vectors.blocks():
        total += linear(unembedding.centred(at), x)
    return fold_reader(total, unembedding.norm, model.config)


def embedding_gram(model: Model, vectors: TokenVectors) -> Float[Tensor, "d_model d_model"]:
    """W_Eᵀ W_E, for use between folded readers."""
    total = model.zeros(*[model.config.d_model] * 2)
    for _, x in vectors.blocks():
        total += linear(x.T, x)
    return total
