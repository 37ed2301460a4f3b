"""Weights as circuits see them.

A norm is x ↦ (x C / σ) diag(γ) + β, where C centres, or is the identity in an RMS norm. All but
the scalar σ folds into the matrix that reads it: W ↦ C diag(γ) W and b ↦ b + β W. As every reader
starts with C, every writer may end with it.
"""

from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from qkov.errors import InputError, check_at_least
from qkov.linalg.products import linear
from qkov.linalg.scores import centre
from qkov.model.config import Config
from qkov.model.forward import norm_scale, per_query_head
from qkov.model.rotary import rotate
from qkov.model.weights import Attention, Reader, Unembedding


def fold_reader(
    weight: Float[Tensor, "*batch d_model out"], reader: Reader, config: Config
) -> Float[Tensor, "*batch d_model out"]:
    """C diag(γ) W."""
    if reader.norm_gain is not None:
        weight = weight * reader.norm_gain[:, None]
    return centre(weight, -2) if config.norm == "layer" else weight


def fold_bias(
    weight: Float[Tensor, "*batch d_model out"],
    bias: Float[Tensor, "*batch out"] | None,
    reader: Reader,
) -> Float[Tensor, "*batch out"]:
    """b + β W."""
    bias = torch.zeros_like(weight[..., 0, :]) if bias is None else bias
    return bias if reader.norm_bias is None else bias + reader.norm_bias @ weight


def fold_writer(
    weight: Float[Tensor, "*batch d_model"], config: Config
) -> Float[Tensor, "*batch d_model"]:
    """W C."""
    return centre(weight) if config.norm == "layer" else weight


def normalised(
    x: Float[Tensor, "*batch d_model"], config: Config
) -> Float[Tensor, "*batch d_model"]:
    """x C / σ: what a folded reader sees of a stream that holds x alone."""
    x = fold_writer(x, config)
    return x / norm_scale(x, config)


class FoldedAttention:
    """One layer's heads, each with keys and values of its own. A matrix is folded on first use."""

    def __init__(self, weights: Attention, config: Config) -> None:
        self.raw = weights
        self._config = config

    @cached_property
    def W_Q(self) -> Float[Tensor, "head d_model d_head"]:
        return self._reader(self.raw.W_Q)

    @cached_property
    def W_K(self) -> Float[Tensor, "head d_model d_head"]:
        return self._reader(self.raw.W_K)

    @cached_property
    def W_V(self) -> Float[Tensor, "head d_model d_head"]:
        return self._reader(self.raw.W_V)

    @cached_property
    def W_O(self) -> Float[Tensor, "head d_head d_model"]:
        return fold_writer(self.raw.W_O, self._config)

    @cached_property
    def b_Q(self) -> Float[Tensor, "head d_head"]:
        return self._bias(self.raw.W_Q, self.raw.b_Q)

    @cached_property
    def b_K(self) -> Float[Tensor, "head d_head"]:
        return self._bias(self.raw.W_K, self.raw.b_K)

    @cached_property
    def b_V(self) -> Float[Tensor, "head d_head"]:
        return self._bias(self.raw.W_V, self.raw.b_V)

    def W_Q_at(self, offset: int) -> Float[Tensor, "head d_model d_head"]:
        """W_Q R(offset), for a query `offset` positions after its key."""
        check_at_least("The offset, the query's position minus the key's,", offset, 0)
        if offset >= self._config.n_ctx:
            raise InputError(f"Offset {offset} does not fit a context of {self._config.n_ctx}.")
        return rotate(self.W_Q, torch.tensor([offset]), self._config.rotary_frequencies)

    def _reader(self, weight: Tensor) -> Tensor:
        return per_query_head(fold_reader(weight, self.raw, self._config), self._config)

    def _bias(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        return per_query_head(fold_bias(weight, bias, self.raw), self._config)


class FoldedUnembedding:
    """W_U, folded and centred over the vocabulary, without a copy of the whole."""

    def __init__(self, weights: Unembedding, config: Config) -> None:
        self.raw = weights
        self._config = config

    def columns(self, ids: Int[Tensor, " token"] | slice) -> Float[Tensor, "d_model token"]:
        return fold_reader(self.centred(ids), self.raw, self._config)

    def bias(self, ids: Int[Tensor, " token"] | slice) -> Float[Tensor, " token"]:
        b_U = None if self.raw.b_U is None else centre(self.raw.b_U)[ids]
        return fold_bias(self.centred(ids), b_U, self.raw)

    def read(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch vocab"]:
        """x @ W_U."""
        x = fold_writer(x, self._config)
        x = x if self.raw.norm_gain is None else x * self.raw.norm_gain
        return centre(linear(x, self.raw.W_U))

    def centred(self, ids: Int[Tensor, " token"] | slice) -> Float[Tensor, "d_model token"]:
        """Columns of the raw W_U, less their mean over the vocabulary."""
        # Checkpoints hold a token's vector in one piece, so picking rows is the quick way.
        return (self.raw.W_U.T[ids] - self._mean).T

    @cached_property
    def _mean(self) -> Float[Tensor, " d_model"]:
        return self.raw.W_U.T.mean(0)
