"""The shape of a model, and the choices that change its maths."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from qkov.errors import InputError, check_at_least, check_choice
from qkov.linalg.products import ACTIVATIONS
from qkov.model.rotary import Rotary

NormKind = Literal["layer", "rms", "none"]
Positions = Literal["learned", "shortformer", "rotary", "none"]
QKNorm = Literal["none", "head", "layer"]


@dataclass(frozen=True)
class Scoring:
    """How one layer turns queries and keys into scores."""

    scale: float  # the factor on q·k, most often 1/√d_head
    rotary: Rotary = field(default_factory=Rotary)
    window: int | None = None  # a query sees so many keys, its own among them
    cap: float | None = None  # scores become cap · tanh(score / cap)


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
    scoring: tuple[Scoring, ...] = field(repr=False)  # by layer
    positions: Positions
    norm: NormKind
    norm_eps: float = 1e-5
    norm_before: bool = True  # each sublayer reads through a norm, as the unembedding always does
    norm_after: bool = False  # each sublayer writes through an RMS norm
    qk_norm: QKNorm = "none"  # an RMS norm on queries and on keys, over one head or a layer's
    activation: str = "gelu"
    parallel: bool = False  # the MLP reads the stream from before its layer's attention
    embedding_scale: float = 1.0
    logit_cap: float | None = None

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

    @property
    def sublayer_norm(self) -> NormKind:
        """The kind through which attention and MLPs read."""
        return self.norm if self.norm_before else "none"

    @property
    def longest_short_text(self) -> int:
        """A longer text turns at other frequencies, so the two kinds share no unmarked batch."""
        return (self.scoring and self.scoring[0].rotary.longest_short_text) or self.n_ctx

    def reach(self, layer: int) -> int:
        """The number of offsets, from 0, at which the layer sees a key."""
        return min(self.scoring[layer].window or self.n_ctx, self.n_ctx)
