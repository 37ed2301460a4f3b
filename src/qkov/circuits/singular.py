"""A head's circuit as a sum of singular directions, each read as tokens."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

import plotly.graph_objects as go
import torch
from jaxtyping import Float, Int
from torch import Tensor

from qkov.circuits.frequencies import FrequencySource, token_frequencies
from qkov.circuits.token_sides import TokenSides
from qkov.errors import check_at_least, check_choice
from qkov.linalg.lowrank import LowRank
from qkov.linalg.scores import centre
from qkov.model.embedding import EmbeddingKind
from qkov.model.head import Head, HeadLike
from qkov.model.model import Model, analysis
from qkov.model.offsets import Offset
from qkov.results import Result, embedding_notes, offset_notes, result
from qkov.text.vocabulary import Vocabulary
from qkov.views import curves
from qkov.views.table import Table

_NAMES = {"OV": ["reads", "writes"], "QK": ["queries", "keys"]}


@result
class SingularDirections(Result):
    """The circuit is Σ σ_k left_kᵀ right_k. Each direction has a positive and a negative end."""

    head: str
    kind: str
    values: Float[Tensor, " rank"]  # all the σ_k, largest first
    left: Float[Tensor, "direction d_model"]
    right: Float[Tensor, "direction d_model"]
    left_ids: Int[Tensor, "direction end k"]
    right_ids: Int[Tensor, "direction end k"]
    offset: Offset | None
    embedding: str
    vocabulary_note: str
    vocabulary: Vocabulary

    def table(self) -> Table:
        tokens = self.vocabulary.tokens
        rows = (
            (i, float(self.values[i]), sign, *(tokens(ids[i, end]) for ids in self._ids))
            for i in range(len(self.left))
            for end, sign in enumerate("+−")
        )
        names = ["direction", "singular_value", "end", *_NAMES[self.kind]]
        return Table.of_rows(f"Singular directions of {self.head}'s {self.kind}", names, rows)

    def notes(self) -> list[str]:
        meaning = "that the head reads promote those that it writes"
        if self.kind == "QK":
            meaning = "among the queries attend to those among the keys"
        return [
            f"In each row, the tokens {meaning}. Which end is + is arbitrary, and directions with "
            "near-equal singular values can mix.",
            self.vocabulary_note,
            *embedding_notes(self.embedding),
            *offset_notes(self.offset),
        ]

    def plot(self) -> go.Figure:
        title, values = f"Singular values of {self.head}'s {self.kind}", self.values.tolist()
        return curves.columns(range(len(values)), values, title, ("direction", "singular value"))

    @property
    def _ids(self) -> tuple[Tensor, Tensor]:
        return self.left_ids, self.right_ids


@analysis
def singular_directions(
    model: Model,
    head: HeadLike,
    kind: Literal["OV", "QK"] = "OV",
    *,
    n_directions: int = 8,
    k: int = 8,
    offset: Offset = 0,
    corpus: FrequencySource = None,
    vocab_limit: int | None = None,
    embedding: EmbeddingKind = "auto",
) -> SingularDirections:
    """The SVD of W_OV or W_QK, with the k tokens furthest along each end of each direction.

    What a head reads is matched with normalised embeddings, and what it writes with W_U.
    """
    of = model.head(head)
    sides = TokenSides(model, token_frequencies(model, corpus), vocab_limit, embedding)
    [directions] = directions_of_layer(model, [of], sides, kind, n_directions, k, offset)
    return directions


def directions_of_layer(
    model: Model,
    heads: list[Head],
    sides: TokenSides,
    kind: str,
    n_directions: int,
    k: int,
    offset: Offset = 0,
) -> Iterator[SingularDirections]:
    check_choice("The circuit", kind, _NAMES)
    check_at_least("The number of directions", n_directions, 1)
    check_at_least("k", k, 1)
    layer, indices = heads[0].layer, [head.index for head in heads]
    attention, inputs = model.attention(layer), sides.inputs(layer).T
    factors = attention.W_V, attention.W_O
    if kind == "QK":
        factors = attention.turned(attention.W_Q, offset), attention.W_K.mT
    left, values, right = signed_svd(LowRank(*factors)[indices], n_directions)

    def ends(directions: Tensor, tokens: Float[Tensor, "d_model token"]) -> Tensor:
        along = centre(LowRank(directions.flatten(0, 1), tokens).dense())
        places = torch.stack([along, -along], dim=1).topk(min(k, len(sides.ids))).indices
        return sides.ids[places].view(*directions.shape[:2], 2, -1)

    left_ids, right_ids = ends(left, inputs), ends(right, sides.W_U if kind == "OV" else inputs)
    for i, head in enumerate(heads):
        yield SingularDirections(
            head=str(head),
            kind=kind,
            values=values[i],
            left=left[i],
            right=right[i],
            left_ids=left_ids[i],
            right_ids=right_ids[i],
            offset=model.rotary_offset(offset, layer) if kind == "QK" else None,
            embedding=sides.vectors(layer).kind,
            vocabulary_note=sides.note,
            vocabulary=model.vocabulary,
        )


def signed_svd(circuit: LowRank, n: int | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """All singular values, and n pairs of vectors as rows, signed alike on every device."""
    U, S, Vh = circuit.svd()
    left, right = U.mT[..., :n, :], Vh[..., :n, :]
    signs = right.gather(-1, right.abs().argmax(-1, keepdim=True)).sign()
    return left * signs, S, right * signs
