"""The d_model × d_model products that make the spectrum of a full circuit cheap."""

from jaxtyping import Float
from torch import Tensor

from qkov.linalg.products import gram, linear
from qkov.model.embedding import TokenVectors
from qkov.model.folding import fold_reader
from qkov.model.model import Model
from qkov.model.weights import token_blocks


def round_trip(model: Model, vectors: TokenVectors) -> Float[Tensor, "d_model d_model"]:
    """W_U W_E, out to the vocabulary and back, for use before a folded reader."""
    unembedding, total = model.unembedding(), model.zeros(*[model.config.d_model] * 2)
    if vectors.kind == "raw" and model.weights.stored.is_tied:
        # Centring one side over the vocabulary centres the other too, so the product is symmetric.
        blocks = (unembedding.centred(at).T for at in token_blocks(model.config.d_vocab))
        total = gram(blocks) * model.config.embedding_scale
    else:
        for at, x in vectors.blocks():
            total += linear(unembedding.centred(at), x)
    return fold_reader(total, unembedding.norm, model.config)
