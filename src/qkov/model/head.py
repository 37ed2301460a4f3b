"""One attention head and its circuits."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from qkov.errors import InputError, whole_number
from qkov.linalg.lowrank import LowRank
from qkov.linalg.products import linear
from qkov.model.config import Config
from qkov.model.embedding import EmbeddingKind, TokenVectors
from qkov.model.folding import FoldedAttention, FoldedUnembedding, Side, normalised
from qkov.model.offsets import Offset
from qkov.model.weights import Weights

_SPELLINGS = re.compile(r"(-?\d{1,9})\.(-?\d{1,9})|L(\d{1,9})H(\d{1,9})", re.IGNORECASE)


@dataclass(frozen=True, repr=False)
class Head:
    """Made by `model.head("5.5")`. Its matrices have the norm before them folded in."""

    config: Config
    weights: Weights
    layer: int
    index: int

    def __str__(self) -> str:
        return head_name(self.layer, self.index)

    def __repr__(self) -> str:
        return f"Head({self})"

    @property
    def scale(self) -> float:
        """The factor on q·k, which the QK circuits leave out."""
        return self.config.scoring[self.layer].scale

    @property
    def W_Q(self) -> Float[Tensor, "d_model d_head"]:
        return self._folded().W_Q[self.index].clone()

    @property
    def W_K(self) -> Float[Tensor, "d_model d_head"]:
        return self._folded().W_K[self.index].clone()

    @property
    def W_V(self) -> Float[Tensor, "d_model d_head"]:
        return self._folded().W_V[self.index].clone()

    @property
    def W_O(self) -> Float[Tensor, "d_head d_model"]:
        return self._folded().W_O[self.index].clone()

    def qk(self, offset: Offset = 0) -> LowRank:
        """W_Q R(offset) W_Kᵀ, [query d_model, key d_model]. R is the identity unless rotary.

        A range of offsets gives the mean over them.
        """
        return LowRank(self._folded().turned(self.W_Q, offset), self.W_K.T)

    def ov(self) -> LowRank:
        """W_V W_O, [read d_model, written d_model]."""
        return LowRank(self.W_V, self.W_O)

    def full_qk(self, offset: Offset = 0, *, embedding: EmbeddingKind = "raw") -> LowRank:
        """W_E W_QK W_Eᵀ, [query token, key token].

        Under a QK-norm, each embedding is normalised and each token divided by its own scale.
        """
        qk, folded, queries, keys = self.qk(offset), self._folded(), [], []
        for _, x in self.token_vectors(embedding).blocks():
            queries.append(self._compared(folded, "Q", qk.left, x))
            keys.append(self._compared(folded, "K", qk.right.T, x))
        return LowRank(torch.cat(queries), torch.cat(keys).T)

    def full_ov(self, *, embedding: EmbeddingKind = "raw") -> LowRank:
        """W_E W_OV W_U, [source token, output token]."""
        return self.between_tokens(self.ov(), embedding)

    # The rest serves the analyses.

    def later_layers(self) -> range:
        """Those that can read this head. There must be one."""
        if not (layers := range(self.layer + 1, self.config.n_layers)):
            raise InputError(
                f"{self} is in the last layer, so no head reads it. Pick an earlier one."
            )
        return layers

    def token_vectors(self, embedding: EmbeddingKind) -> TokenVectors:
        return TokenVectors.of(self.config, self.weights, embedding, self.layer)

    def between_tokens(self, ov: LowRank, embedding: EmbeddingKind) -> LowRank:
        """W_E ov W_U, for an OV circuit that starts with this head."""
        unembedding = FoldedUnembedding(self.weights, self.config)
        return LowRank(self.token_vectors(embedding).times(ov.left), unembedding.read(ov.right))

    def _compared(
        self,
        folded: FoldedAttention,
        side: Side,
        weight: Float[Tensor, "d_model d_head"],
        x: Float[Tensor, "token d_model"],
    ) -> Float[Tensor, "token d_head"]:
        if self.config.qk_norm == "none":
            return linear(x, weight)
        x = normalised(x, self.config)
        return linear(x, weight) / folded.own_scales(side, x)[self.index]

    def _folded(self) -> FoldedAttention:
        return FoldedAttention(self.weights, self.config, self.layer)


HeadLike = Head | str | Sequence[int]


def head_name(layer: int, index: int) -> str:
    return f"{layer}.{index}"


def parse_head(head: Any, n_layers: int, n_heads: int) -> tuple[int, int]:
    """The layer and index of a head given as "5.5", "L5H5" or (5, 5)."""
    match head:
        case Head():
            layer, index = head.layer, head.index
        case str() if spelled := _SPELLINGS.fullmatch(head.strip()):
            layer, index = (int(number) for number in spelled.groups() if number)
        case [first, second] if None not in (whole_number(first), whole_number(second)):
            layer, index = int(first), int(second)
        case _:
            raise InputError(f'{head!r} is not a head. Write it as "5.5", "L5H5" or (5, 5).')
    if not (0 <= layer < n_layers and 0 <= index < n_heads):
        last = head_name(n_layers - 1, n_heads - 1)
        valid = f"heads 0.0 to {last}" if n_layers else "no attention layers"
        raise InputError(f"Head {head_name(layer, index)} is out of range: this model has {valid}.")
    return layer, index
