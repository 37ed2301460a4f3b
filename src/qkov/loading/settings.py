"""A Hugging Face config, read with types checked and unknown maths refused."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from qkov.errors import LoadError, UnsupportedError
from qkov.model.rotary import geometric_frequencies

T = TypeVar("T", bool, int, float, str)

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
# Keys that change the maths of any family when they are set.
_MUST_BE_UNSET = (
    "add_cross_attention",
    "attn_logit_softcapping",
    "auto_map",
    "final_logit_softcapping",
    "is_encoder_decoder",
    "per_layer_config",
    "pruned_heads",
    "quantization_config",
    "rope_interleaved",
    "sliding_window",
)
_ROTARY_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
}


class Settings:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}

    def get(self, key: str, default: T) -> T:
        """The value, which must be of the default's type and, if a number, positive."""
        value = self.values.get(key, default)
        if isinstance(default, float) and type(value) is int:
            value = float(value)
        if type(value) is not type(default):
            raise LoadError(f"The config's {key} must be {type(default).__name__}, got {value!r}.")
        may_be_zero = key in ("n_layer", "num_hidden_layers") or isinstance(value, bool)
        if isinstance(value, int | float) and not (value > 0 or (value == 0 and may_be_zero)):
            raise LoadError(f"The config's {key} must be positive, got {value!r}.")
        return value

    def refuse_other_maths(self) -> None:
        for key in _MUST_BE_UNSET:
            if self.values.get(key):
                raise self._unsupported(key)
        if self.values.get("is_causal") is False:
            raise self._unsupported("is_causal")

    def activation(self, key: str, default: str) -> str:
        name = self.get(key, default)
        if name not in _ACTIVATIONS:
            raise self._unsupported(key, f"It implements {', '.join(_ACTIVATIONS)}.")
        return _ACTIVATIONS[name]

    def head_size(self, d_model: int, n_heads: int) -> int:
        if d_model % n_heads:
            raise LoadError(f"The config's width {d_model} does not split into {n_heads} heads.")
        return d_model // n_heads

    def rotary(self, base_key: str, share_key: str, default_share: float) -> "Rotary":
        """The rotary settings, from the one dictionary of new configs or the keys of old ones."""
        given = self.values.get("rope_scaling") or self.values.get("rope_parameters") or {}
        if not isinstance(given, dict):
            raise LoadError(f"The config's rotary settings must be an object, got {given!r}.")
        older = {
            "rope_theta": self.values.get(base_key),
            "partial_rotary_factor": self.get(share_key, default_share),
            "rope_type": given.get("type"),
        }
        return Rotary(older | given)

    def _unsupported(self, key: str, cure: str = "") -> UnsupportedError:
        value = f"{self.values[key]!r:.80}"
        return UnsupportedError(
            f"qkov does not implement the config's {key}={value}. {cure}".strip()
        )


class Rotary(Settings):
    @property
    def share(self) -> float:
        """The part of each head that rotates."""
        return self.get("partial_rotary_factor", 1.0)

    def frequencies(self, d_head: int, n_ctx: int) -> tuple[float, ...]:
        kind = self.get("rope_type", "default")
        if kind not in _ROTARY_KEYS:
            raise self._unsupported("rope_type", f"It implements {', '.join(_ROTARY_KEYS)}.")
        known = _ROTARY_KEYS[kind] | {"rope_type", "type", "rope_theta", "partial_rotary_factor"}
        if unknown := sorted(self.values.keys() - known):
            raise self._unsupported(unknown[0], f"The rotary type {kind!r} has no such setting.")
        needed = _ROTARY_KEYS[kind] - {"original_max_position_embeddings"}
        if missing := sorted(needed - self.values.keys()):
            raise LoadError(f"The config's rotary type {kind!r} needs {', '.join(missing)}.")
        n_rotated = int(d_head * self.share)
        if n_rotated % 2 or n_rotated > d_head:
            raise self._unsupported("partial_rotary_factor", f"It rotates {n_rotated} of {d_head}.")

        plain = geometric_frequencies(n_rotated, self.get("rope_theta", 10_000.0))
        slowed = plain / self.get("factor", 1.0)
        if kind == "llama3":
            slowed = torch.lerp(slowed, plain, self._llama3_unscaled_share(plain, n_ctx))
        return tuple(slowed.tolist())

    def _llama3_unscaled_share(
        self, frequencies: Float[Tensor, " pair"], n_ctx: int
    ) -> Float[Tensor, " pair"]:
        """1 for pairs that turn often in the original context, ramping to 0 for slow ones."""
        turns = self.get("original_max_position_embeddings", n_ctx) * frequencies / (2 * math.pi)
        few, many = self.get("low_freq_factor", 1.0), self.get("high_freq_factor", 1.0)
        return ((turns - few) / (many - few)).clamp(0, 1)
