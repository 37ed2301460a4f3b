"""The d_model × d_model products that make the spectrum of a full circuit cheap."""

from collections.abc import Callable

from jaxtyping import Float
from torch import Tensor

from qkov.linalg.products import linear
from qkov.model.model import Model

_BLOCK = 2048  # tokens; short sums also keep float32 accurate


def round_trip(
    model: Model, to_tokens: Callable[[slice], Float[Tensor, "d_model _token"]]
) -> Float[Tensor, "d_model d_model"]:
    """M W_E, out to the vocabulary and back. `to_tokens` gives a block of the columns of M.

    The last axis is not centred, since a folded reader always follows.
    """
    W_E = model.weights.embedding().W_E
    total = model.zeros(model.config.d_model, model.config.d_model)
    for start in range(0, len(W_E), _BLOCK):
        block = slice(start, start + _BLOCK)
        total += linear(to_tokens(block), W_E[block])
    return total


def embedding_gram(model: Model) -> Float[Tensor, "d_model d_model"]:
    """W_Eᵀ W_E, for use between folded readers."""
    W_E = model.weights.embedding().W_E
    return round_trip(model, lambda block: W_E[block].T)
