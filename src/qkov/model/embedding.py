"""A token as a vector of the stream: its row of W_E, or what later heads see of it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, get_args

import torch
from jaxtyping import Float, Int
from torch import Tensor

from qkov.errors import check_choice
from qkov.linalg.products import linear
from qkov.model.config import Config
from qkov.model.forward import Forward
from qkov.model.weights import Weights, token_blocks

EmbeddingKind = Literal["raw", "effective", "auto"]


@dataclass(frozen=True)
class TokenVectors:
    """W_E, or the effective embedding W_E + MLP₀(W_E), with the MLP's norms and biases.

    The vectors are not centred, since a folded reader does that.
    """

    forward: Forward = field(compare=False)
    kind: Literal["raw", "effective"]

    @classmethod
    def of(cls, config: Config, weights: Weights, kind: EmbeddingKind, layer: int) -> TokenVectors:
        """For a reader in `layer`. "auto" is the effective embedding after the first MLP."""
        check_choice("The embedding", kind, get_args(EmbeddingKind))
        is_effective = config.d_mlp and (kind == "effective" or (kind == "auto" and layer > 0))
        return cls(Forward(config, weights), "effective" if is_effective else "raw")

    def __call__(self, ids: Int[Tensor, " token"] | slice) -> Float[Tensor, "token d_model"]:
        is_most = isinstance(ids, Tensor) and 2 * len(ids) > self.forward.config.d_vocab
        if self.kind == "effective" and is_most:  # the blocks are kept for the next call
            return torch.cat([x for _, x in self.blocks()])[ids]
        x = self.forward.embed_tokens(ids)
        if self.kind == "raw":
            return x
        return x + torch.cat([self.forward.mlp(x[None, at], 0)[0] for at in token_blocks(len(x))])

    def times(self, reader: Float[Tensor, "d_model out"]) -> Float[Tensor, "vocab out"]:
        return torch.cat([linear(x, reader) for _, x in self.blocks()])

    def blocks(self) -> Iterator[tuple[slice, Float[Tensor, "_token d_model"]]]:
        """The whole vocabulary, a few thousand tokens at a time."""
        for at in token_blocks(self.forward.config.d_vocab):
            if self.kind == "raw":
                yield at, self(at)
            else:
                yield at, self.forward.weights.derived((self.kind, at.start), partial(self, at))
