"""The one weight layout: row vectors, with TransformerLens's names and shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from qkov.errors import LoadError

# A model larger than this, once widened, is converted anew at each use and never held whole.
_RESIDENT_BYTES = 8 * 2**30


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
class Attention(Reader):
    W_Q: Float[Tensor, "head d_model d_head"]
    W_K: Float[Tensor, "kv_head d_model d_head"]
    W_V: Float[Tensor, "kv_head d_model d_head"]
    W_O: Float[Tensor, "head d_head d_model"]
    b_Q: Float[Tensor, "head d_head"] | None = None
    b_K: Float[Tensor, "kv_head d_head"] | None = None
    b_V: Float[Tensor, "kv_head d_head"] | None = None
    b_O: Float[Tensor, " d_model"] | None = None
    smear: Float[Tensor, " head"] | None = None  # the logit of a key's share of itself


@dataclass(frozen=True, eq=False, kw_only=True)
class MLP(Reader):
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
        return sum(tensor.numel() for part in parts for tensor in _tensors(part).values())


Part = TypeVar("Part", Embedding, Attention, MLP, Unembedding)


class Weights:
    """Hands out one part at a time, on the working device and in the working precision.

    `keep=False` is for tensors that their owner may still change, whose copies could go stale.
    `check` is called before each use.
    """

    def __init__(
        self,
        stored: Stored,
        dtype: torch.dtype,
        device: torch.device,
        keep: bool = True,
        check: Callable[[], None] | None = None,
    ) -> None:
        self.stored = stored
        self.dtype = dtype
        self.device = device
        self._check = check
        fits = device.type != "cpu" or stored.n_numbers * dtype.itemsize <= _RESIDENT_BYTES
        self._keeps = keep and fits
        self._kept: dict[object, Any] = {}
        self._checked: set[object] = set()

    def embedding(self) -> Embedding:
        return self._ready(self.stored.embedding)

    def attention(self, layer: int) -> Attention:
        return self._ready(self.stored.attention[layer])

    def mlp(self, layer: int) -> MLP:
        return self._ready(self.stored.mlps[layer])

    def unembedding(self) -> Unembedding:
        return self._ready(self.stored.unembedding)

    def _ready(self, part: Part) -> Part:
        if self._check:
            self._check()
        ready: Part | None = self._kept.get(part)
        if ready is None:
            ready = replace(part, **{name: self._convert(t) for name, t in _tensors(part).items()})
            if part not in self._checked:
                _check_finite(ready)
                self._checked.add(part)
            if self._keeps:
                self._kept[part] = ready
        return ready

    def _convert(self, tensor: Tensor) -> Tensor:
        """A slice of a fused matrix is packed once here, or every product would pack it."""
        by_stride = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        has_gaps = not tensor.permute(by_stride).is_contiguous()
        return tensor.to(self.device, self.dtype, copy=has_gaps and self._keeps)


def _check_finite(part: Any) -> None:
    for name, tensor in _tensors(part).items():
        if not tensor.detach().sum().isfinite():
            raise LoadError(f"The model's {name} holds NaN or infinity. Use a sound checkpoint.")


def _tensors(part: Any) -> dict[str, Tensor]:
    named = {field.name: getattr(part, field.name) for field in fields(part)}
    return {name: tensor for name, tensor in named.items() if tensor is not None}
