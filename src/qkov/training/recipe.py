"""The shape of a model to train, and how to train it."""

from __future__ import annotations

from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, Literal, get_args

from qkov.errors import InputError, check_at_least, check_choice

TrainedPositions = Literal["shortformer", "learned", "rotary"]
Precision = Literal["auto", "float32", "bfloat16"]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    layers: int = 2
    heads: int = 4
    d_head: int = 64
    d_model: int = 128
    d_mlp: int = 0
    context: int = 256
    positions: TrainedPositions = "shortformer"
    smeared_keys: bool = False
    vocab_size: int = 1024  # of the BPE that is trained where no tokenizer is given
    steps: int = 2500
    batch_tokens: int = 2048
    learning_rate: float = 1.0  # a factor on every part's own rate
    snapshots: int = 20
    seed: int = 0
    precision: Precision = "auto"

    def __post_init__(self) -> None:
        least = {"layers": 0, "d_mlp": 0, "steps": 0, "seed": 0, "context": 8, "vocab_size": 257}
        least |= {"heads": 1, "d_head": 2, "d_model": 2, "batch_tokens": 1, "snapshots": 1}
        for name, bound in least.items():
            check_at_least(name, getattr(self, name), bound)
        check_choice("positions", self.positions, get_args(TrainedPositions))
        check_choice("precision", self.precision, get_args(Precision))
        if not (isinstance(self.learning_rate, Real) and self.learning_rate > 0):
            raise InputError(f"learning_rate must be positive, got {self.learning_rate!r}.")
        check_choice("smeared_keys", self.smeared_keys, (False, True))
        for field in fields(self):  # NumPy's numbers cannot go into the config
            object.__setattr__(self, field.name, type(field.default)(getattr(self, field.name)))

    @property
    def n_windows(self) -> int:
        """In a batch."""
        return max(1, self.batch_tokens // self.context)

    @property
    def architecture(self) -> dict[str, Any]:
        """Every option of `Model.from_weights`, so that no checkpoint hangs on a default."""
        return {
            "positions": self.positions,
            "norm": "rms",
            "norm_eps": 1e-5,
            "activation": "gelu",
            "scale": self.d_head**-0.5,
            "rotary_base": 1000.0,
            "n_ctx": self.context,
        }

    def snapshot_steps(self) -> set[int]:
        return {round(i * self.steps / self.snapshots) for i in range(self.snapshots + 1)}
