"""The shape of a model, and the choices that change its maths."""

from dataclasses import dataclass
from typing import Literal, get_args

from qkov.errors import InputError, check_at_least, check_choice
from qkov.linalg.products import ACTIVATIONS

NormKind = Literal["layer", "rms", "none"]
Positions = Literal["learned", "shortformer", "rotary", "none"]


@dataclass(frozen=True, kw_only=True)
class Config:
    n_layers: int
    n_heads: int
    n_kv_heads: int  # consecutive query heads share a key-value head
    d_model: int
    d_head: int
    d_mlp: int  # 0 in an attention-only model
    d_vocab: int
    n_ctx: int
    score_scales: tuple[float, ...]  # each layer's factor on q·k, most often 1/√d_head
    positions: Positions
    rotary_frequencies: tuple[float, ...] = ()  # radians a position, one for each rotated pair
    norm: NormKind
    norm_eps: float = 1e-5
    activation: str = "gelu"
    parallel: bool = False  # the MLP reads the stream from before its layer's attention

    def __post_init__(self) -> None:
        for name in ("n_heads", "n_kv_heads", "d_model", "d_head", "d_vocab", "n_ctx"):
            check_at_least(name, getattr(self, name), 1)
        check_choice("positions", self.positions, get_args(Positions))
        check_choice("norm", self.norm, get_args(NormKind))
        check_choice("activation", self.activation, ACTIVATIONS)
        if self.n_heads % self.n_kv_heads:
            raise InputError(
                f"{self.n_heads} query heads cannot share {self.n_kv_heads} key-value heads evenly."
            )
        if 2 * len(self.rotary_frequencies) > self.d_head:
            raise InputError(
                f"{len(self.rotary_frequencies)} rotary pairs do not fit d_head={self.d_head}."
            )
