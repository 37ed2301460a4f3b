"""Weights as circuits see them.

A norm is x ↦ (x C / σ) diag(γ) + β, where C centres, or is the identity in an RMS norm. All but
the scalar σ folds into the matrix that reads it: W ↦ C diag(γ) W and b ↦ b + β W. As every reader
starts with C, every writer may end with it. The gain of a norm that follows a matrix, on queries,
keys or a sublayer's output, folds into that matrix.
"""

from functools import cached_property
from typing import Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor

from qkov.linalg.products import linear
from qkov.linalg.scores import centre
from qkov.model.config import Config
from qkov.model.layout import Reader, Sublayer
from qkov.model.offsets import Offset, visible
from qkov.model.steps import norm_scale, per_query_head, qk_scale, read_heads
from qkov.model.weights import Weights, token_blocks

Side = Literal["Q", "K", "V"]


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
    weight: Float[Tensor, "*batch d_model"], config: Config, writer: Sublayer | None = None
) -> Float[Tensor, "*batch d_model"]:
    """W C, after the gain of any norm on the writer's output."""
    if writer is not None and writer.out_gain is not None:
        weight = weight * writer.out_gain
    return centre(weight) if config.norm == "layer" else weight


def normalised(
    x: Float[Tensor, "*batch d_model"], config: Config
) -> Float[Tensor, "*batch d_model"]:
    """x C / σ: what a sublayer's folded reader sees of a stream that holds x alone."""
    x = fold_writer(x, config)
    return x / norm_scale(x, config.sublayer_norm, config.norm_eps)


class FoldedAttention:
    """One layer's heads, each with keys and values of its own. A matrix is folded on first use."""

    def __init__(self, weights: Weights, config: Config, layer: int) -> None:
        self.raw = weights.attention(layer)
        self.config, self.layer = config, layer

    @cached_property
    def W_Q(self) -> Float[Tensor, "head d_model d_head"]:
        return self.unshared("Q")

    @cached_property
    def W_K(self) -> Float[Tensor, "head d_model d_head"]:
        return per_query_head(self.unshared("K"), self.config)

    @cached_property
    def W_V(self) -> Float[Tensor, "head d_model d_head"]:
        return per_query_head(self.unshared("V"), self.config)

    @cached_property
    def W_O(self) -> Float[Tensor, "head d_head d_model"]:
        return fold_writer(self.raw.W_O, self.config, self.raw)

    @cached_property
    def b_Q(self) -> Float[Tensor, "head d_head"]:
        return self._bias("Q")

    @cached_property
    def b_K(self) -> Float[Tensor, "head d_head"]:
        return self._bias("K")

    @cached_property
    def b_V(self) -> Float[Tensor, "head d_head"]:
        return self._bias("V")

    @property
    def b_O(self) -> Float[Tensor, " d_model"]:
        b_O = torch.zeros_like(self.raw.W_O[0, 0]) if self.raw.b_O is None else self.raw.b_O
        return fold_writer(b_O, self.config, self.raw)

    def unshared(self, side: Side) -> Float[Tensor, "stored_head d_model d_head"]:
        """W_Q, or W_K or W_V with each key-value head only once."""
        weight, _, gain = self.raw.side(side)
        weight = fold_reader(weight, self.raw, self.config)
        return weight if gain is None else weight * gain[:, None]

    def turned(
        self, queries: Float[Tensor, "*batch d_head"], offset: Offset
    ) -> Float[Tensor, "*batch d_head"]:
        """queries R(offset), for a query `offset` positions after its key."""
        rotary = self.config.scoring[self.layer].rotary
        return rotary.across(queries, visible(offset, self.config, self.layer))

    def own_scales(
        self, side: Side, x: Float[Tensor, "token d_model"]
    ) -> Float[Tensor, "head token 1"]:
        """What a QK-norm divides each normalised embedding's query or key by."""
        if self.config.qk_norm == "none":
            return x.new_ones(self.config.n_heads, len(x), 1)
        weight, bias, _ = self.raw.side(side)
        folded = fold_reader(weight, self.raw, self.config), fold_bias(weight, bias, self.raw)
        scales = [qk_scale(read_heads(x[at], *folded), self.config) for at in token_blocks(len(x))]
        return per_query_head(torch.cat(scales, dim=1), self.config)

    def _bias(self, side: Side) -> Tensor:
        weight, bias, gain = self.raw.side(side)
        bias = fold_bias(weight, bias, self.raw)
        return per_query_head(bias if gain is None else bias * gain, self.config)


class FoldedUnembedding:
    """W_U, folded and centred over the vocabulary, without a copy of the whole."""

    def __init__(self, weights: Weights, config: Config) -> None:
        self.norm = weights.final_norm()
        self._weights, self._config = weights, config

    def columns(self, ids: Int[Tensor, " token"] | slice) -> Float[Tensor, "d_model token"]:
        ids = torch.arange(self._config.d_vocab)[ids] if isinstance(ids, slice) else ids
        rows = self._mean.new_empty(len(ids), self._config.d_model)
        for at in token_blocks(len(ids)):  # which stay in the cache
            rows[at] = fold_reader(self.centred(ids[at]), self.norm, self._config).T
        return rows.T

    def bias(self, ids: Int[Tensor, " token"] | slice) -> Float[Tensor, " token"]:
        return fold_bias(self.centred(ids), self.centred_bias(ids), self.norm)

    def read(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch vocab"]:
        """x @ W_U."""
        x = fold_writer(x, self._config)
        x = x if self.norm.norm_gain is None else x * self.norm.norm_gain
        blocks = map(self._weights.output_vectors, token_blocks(self._config.d_vocab))
        return centre(torch.cat([linear(x, vectors.T) for vectors in blocks], dim=-1))

    def centred(self, ids: Int[Tensor, " token"] | slice) -> Float[Tensor, "d_model token"]:
        """Columns of the raw W_U, less their mean over the vocabulary."""
        return (self._weights.output_vectors(ids) - self._mean).T

    def centred_bias(self, ids: Int[Tensor, " token"] | slice) -> Float[Tensor, " token"]:
        b_U, zeros = self._weights.stored.unembedding.b_U, self._mean.new_zeros(1)
        return (zeros.expand(self._config.d_vocab) if b_U is None else centre(b_U.to(zeros)))[ids]

    @cached_property
    def _mean(self) -> Float[Tensor, " d_model"]:
        def mean() -> Tensor:
            blocks = map(self._weights.output_vectors, token_blocks(self._config.d_vocab))
            return torch.stack([block.sum(0) for block in blocks]).sum(0) / self._config.d_vocab

        return self._weights.derived("mean output vector", mean, is_small=True)
