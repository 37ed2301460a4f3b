"""The one weight layout: row vectors, with TransformerLens's names and shapes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Embedding:
    W_E: Float[Tensor, "vocab d_model"]
    W_pos: Float[Tensor, "ctx d_model"] | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Reader:
    """A part that reads the residual stream through a norm."""

    norm_gain: Float[Tensor, " d_model"] | None = None
    norm_bias: Float[Tensor, " d_model"] | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Sublayer(Reader):
    out_gain: Float[Tensor, " d_model"] | None = None  # of a norm on what it writes


@dataclass(frozen=True, eq=False, kw_only=True)
class Attention(Sublayer):
    W_Q: Float[Tensor, "head d_model d_head"]
    W_K: Float[Tensor, "kv_head d_model d_head"]
    W_V: Float[Tensor, "kv_head d_model d_head"]
    W_O: Float[Tensor, "head d_head d_model"]
    b_Q: Float[Tensor, "head d_head"] | None = None
    b_K: Float[Tensor, "kv_head d_head"] | None = None
    b_V: Float[Tensor, "kv_head d_head"] | None = None
    b_O: Float[Tensor, " d_model"] | None = None
    smear: Float[Tensor, " head"] | None = None  # the logit of a key's share of itself
    q_gain: Float[Tensor, "head d_head"] | None = None  # of a QK-norm
    k_gain: Float[Tensor, "kv_head d_head"] | None = None

    def side(self, side: str) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The weight, bias and QK-norm gain of "Q", "K" or "V"."""
        gain = {"Q": self.q_gain, "K": self.k_gain}.get(side)
        return getattr(self, f"W_{side}"), getattr(self, f"b_{side}"), gain


@dataclass(frozen=True, eq=False, kw_only=True)
class MLP(Sublayer):
    """act(x W_in) W_out, or with a gate (act(x W_gate) · x W_in) W_out."""

    W_in: Float[Tensor, "d_model d_mlp"]
    W_out: Float[Tensor, "d_mlp d_model"]
    W_gate: Float[Tensor, "d_model d_mlp"] | None = None
    b_in: Float[Tensor, " d_mlp"] | None = None
    b_out: Float[Tensor, " d_model"] | None = None
    b_gate: Float[Tensor, " d_mlp"] | None = None

    @property
    def activated(self) -> tuple[Tensor, Tensor | None]:
        """The weight and bias that feed the activation function."""
        return (self.W_in, self.b_in) if self.W_gate is None else (self.W_gate, self.b_gate)


@dataclass(frozen=True, eq=False, kw_only=True)
class Unembedding(Reader):
    W_U: Float[Tensor, "d_model vocab"]
    b_U: Float[Tensor, " vocab"] | None = None


@dataclass(frozen=True, eq=False)
class Stored:
    """Views of a checkpoint's own tensors, in its own precision. Making them reads no data."""

    embedding: Embedding
    attention: Sequence[Attention]
    mlps: Sequence[MLP]
    unembedding: Unembedding

    @property
    def is_tied(self) -> bool:
        W_E, W_U = self.embedding.W_E, self.unembedding.W_U
        return W_E.dtype == W_U.dtype and torch.equal(W_E, W_U.T)

    @property
    def n_numbers(self) -> int:
        parts = [self.embedding, *self.attention, *self.mlps, self.unembedding]
        return sum(tensor.numel() for part in parts for tensor in tensors_of(part).values())


def tensors_of(part: Any) -> dict[str, Tensor]:
    named = {field.name: getattr(part, field.name) for field in fields(part)}
    return {name: tensor for name, tensor in named.items() if tensor is not None}
