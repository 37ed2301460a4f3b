"""The d_model × d_model products that make the spectrum of a full circuit cheap."""

from jaxtyping import Complex, Float
from torch import Tensor

from qkov.linalg.lowrank import LowRank
from qkov.linalg.products import gram, linear
from qkov.model.embedding import TokenVectors
from qkov.model.folding import FoldedAttention, fold_reader
from qkov.model.model import Model
from qkov.model.steps import per_query_head, read_heads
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


def ov_eigenvalues(
    attention: FoldedAttention, W_U_W_E: Float[Tensor, "d_model d_model"]
) -> Complex[Tensor, "head d_head"]:
    """Of each head's W_E W_V W_O W_U, which are those of W_O (W_U W_E) W_V."""
    values = per_query_head(read_heads(W_U_W_E, attention.unshared("V")), attention.config)
    return LowRank(values, attention.W_O).eigenvalues()
