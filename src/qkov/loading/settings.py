"""A Hugging Face config, read with types checked and unknown maths refused."""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from qkov.errors import LoadError, UnsupportedError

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
# Keys that change the maths when they are set. A family that implements one reads it.
_CHANGE_THE_MATHS = (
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
    "use_bidirectional_attention",
)
_MAY_BE_ZERO = ("n_layer", "n_layers", "num_layers", "num_hidden_layers", "max_window_layers")


class Settings:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self._given = set(values)
        self.values = {key: value for key, value in values.items() if value is not None}
        self.unread = set(self.values)

    def assume(self, **defaults: Any) -> None:
        """A family's own values for keys that are left out. A key that is null stays so."""
        self.values |= {key: value for key, value in defaults.items() if not self.mentions(key)}

    def mentions(self, key: str) -> bool:
        return key in self._given

    def get(self, key: str, default: T) -> T:
        """The value, which must be of the default's type and, if a number, positive."""
        self.skip(key)
        return _checked(key, self.values.get(key, default), type(default))

    def optional(self, key: str, kind: type[T]) -> T | None:
        return self.get(key, kind()) if key in self.values else None

    def items(self, key: str, length: int, kind: type[T]) -> list[T]:
        self.skip(key)
        items = self.values.get(key)
        if not isinstance(items, list | tuple) or len(items) != length:
            raise LoadError(f"The config's {key} must be a list of {length}, got {items!r:.80}.")
        return [_checked(key, item, kind) for item in items]

    def section(self, key: str) -> dict[str, Any]:
        section = self.values.get(key, {})
        if not isinstance(section, dict):
            raise LoadError(f"The config's {key} must be an object, got {section!r:.80}.")
        return section

    def skip(self, *keys: str) -> None:
        self.unread -= set(keys)

    def refuse_other_maths(self, *keys: str) -> None:
        """After a family has read all that it implements."""
        for key in keys or _CHANGE_THE_MATHS:
            if key in self.unread and self.values[key]:
                raise self.unsupported(key)
        if self.values.get("is_causal") is False:
            raise self.unsupported("is_causal")

    def activation(self, key: str, default: str) -> str:
        name = self.get(key, default)
        if name not in _ACTIVATIONS:
            raise self.unsupported(key, f"It implements {', '.join(_ACTIVATIONS)}.")
        return _ACTIVATIONS[name]

    def head_size(self, d_model: int, n_heads: int) -> int:
        if d_model % n_heads:
            raise LoadError(f"The config's width {d_model} does not split into {n_heads} heads.")
        return d_model // n_heads

    def unsupported(self, key: str, cure: str = "") -> UnsupportedError:
        value = f"{self.values.get(key)!r:.80}"
        return UnsupportedError(
            f"qkov does not implement the config's {key}={value}. {cure}".strip()
        )


def _checked(key: str, value: Any, kind: type[T]) -> T:
    value = value.item() if isinstance(value, np.generic) else value  # as TransformerLens has
    if kind is float and type(value) is int:
        value = float(value)
    if type(value) is not kind:
        raise LoadError(f"The config's {key} must be {kind.__name__}, got {value!r}.")
    may_be_zero = key in _MAY_BE_ZERO or isinstance(value, bool)
    if isinstance(value, int | float) and not (value > 0 or (value == 0 and may_be_zero)):
        raise LoadError(f"The config's {key} must be positive, got {value!r}.")
    return value
