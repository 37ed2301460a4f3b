"""Rows of a token-to-token matrix: the direct path's bigrams, and a head's full circuits."""

from __future__ import annotations

import re
from typing import Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor

from qkov.circuits.frequencies import FrequencySource, token_frequencies
from qkov.errors import check_at_least, check_choice, check_fits
from qkov.linalg.lowrank import LowRank
from qkov.linalg.scores import centre
from qkov.model.embedding import EmbeddingKind
from qkov.model.head import HeadLike
from qkov.model.model import Model, analysis
from qkov.model.offsets import Offset
from qkov.results import Result, embedding_notes, offset_notes, result
from qkov.text.batch import Text, token_ids
from qkov.text.token import Token
from qkov.views.table import Table

_N_DEFAULT_ROWS = 20
_WORD = re.compile(r" \w{4,}")


@result
class TokenTable(Result):
    """For each row token, the column tokens with the largest entries."""

    title: str
    names: tuple[str, str, str]  # of the row token, the column token and the entry
    row_ids: Int[Tensor, " row"]
    ids: Int[Tensor, "row k"]
    values: Float[Tensor, "row k"]
    row_tokens: list[Token]
    tokens: list[list[Token]]
    assumptions: list[str]
    embedding: str
    offset: Offset | None = None

    def table(self) -> Table:
        row_name, column_name, value_name = self.names
        is_self = (self.ids == self.row_ids[:, None]).tolist()
        rows = (
            (row_token, rank + 1, token, value, is_self[i][rank])
            for i, row_token in enumerate(self.row_tokens)
            for rank, (token, value) in enumerate(
                zip(self.tokens[i], self.values[i].tolist(), strict=True)
            )
        )
        return Table.of_rows(self.title, [row_name, "rank", column_name, value_name, "same"], rows)

    def summary(self, n_rows: int) -> list[Table]:
        return [self.table().top(n_rows * self.ids.shape[1])]

    def notes(self) -> list[str]:
        return [*self.assumptions, *embedding_notes(self.embedding), *offset_notes(self.offset)]


@analysis
def bigrams(
    model: Model,
    text: Text | None = None,
    *,
    k: int = 10,
    corpus: FrequencySource = None,
    embedding: EmbeddingKind = "raw",
) -> TokenTable:
    """The direct path's k favourite successors of each token of `text`, or of common tokens.

    An entry is norm(W_E[token]) W_U + b_U, centred over the vocabulary: the logit that the model
    would give with no layers and no positions.
    """
    frequencies = token_frequencies(model, corpus)
    ids, columns = _row_ids(model, text, frequencies), frequencies.most_common()
    forward = model.forward()
    vectors = model.token_vectors(embedding, model.config.n_layers)
    embedded = vectors(ids)[None]
    logits = centre(forward.unembed(forward.resume(embedded, model.config.n_layers))[0])
    notes = ["Logits of the direct path alone, with the final norm and its bias, centred."]
    if model.weights.stored.is_tied and vectors.kind == "raw":
        notes.append(
            "This model ties its embedding to its unembedding, so the direct path mostly returns "
            "the input token. Those rows are marked 'same'."
        )
    if model.layers:
        notes.append(
            "Only a zero-layer model holds real bigram statistics. "
            "Here the direct path holds what the other paths leave over."
        )
    notes.append(frequencies.describe(len(columns)))
    return _largest(
        model,
        ids,
        columns,
        logits,
        k,
        "Direct path",
        ("token", "next", "logit"),
        notes,
        vectors.kind,
    )


@analysis
def circuit_rows(
    model: Model,
    head: HeadLike,
    kind: Literal["OV", "QK"],
    text: Text | None = None,
    *,
    k: int = 10,
    offset: Offset = 0,
    largest: bool = True,
    corpus: FrequencySource = None,
    embedding: EmbeddingKind = "auto",
) -> TokenTable:
    """The top k of `head.full_ov()` or `head.full_qk(offset)`, for each token of `text`.

    Every token is a column. With no text, the rows are common words, by `corpus` if it is given.
    """
    check_choice("The circuit", kind, ("OV", "QK"))
    of, ids = model.head(head), _row_ids(model, text, corpus)
    vectors = of.token_vectors(embedding)
    if kind == "OV":
        names, formula = ("source", "out", "value"), "W_E W_OV W_U"
        circuit = LowRank(vectors(ids) @ of.W_V, model.unembedding().read(of.W_O))
    else:
        names, formula = ("query", "key", "value"), "W_E W_QK W_Eᵀ"
        circuit = of.full_qk(offset, embedding=embedding)[ids]
    is_normalised = kind == "QK" and model.config.qk_norm != "none"
    notes = [
        f"Entries of {formula}: no biases, no score scale"
        + (", embeddings not normalised.", ".")[is_normalised],
    ]
    return _largest(
        model,
        ids,
        model.vocabulary.named.nonzero()[:, 0],
        circuit.dense(),
        k,
        f"Full {kind} circuit of {of}",
        names,
        notes + model.key_notes(of.layer) * (kind == "QK"),
        vectors.kind,
        largest=largest,
        offset=model.rotary_offset(offset, of.layer) if kind == "QK" else None,
    )


def _row_ids(model: Model, text: Text | None, corpus: FrequencySource) -> Int[Tensor, " token"]:
    if text is not None:
        ids = token_ids(text, model.vocabulary)
        check_fits(len(ids) * model.config.d_vocab, "These rows", "Give fewer tokens at once.")
        return ids
    common = token_frequencies(model, corpus).most_common(2000).tolist()
    words = [i for i in common if _WORD.fullmatch(model.vocabulary.token(i))]
    return torch.tensor((words or common)[:_N_DEFAULT_ROWS])


def _largest(
    model: Model,
    row_ids: Int[Tensor, " row"],
    columns: Int[Tensor, " column"],
    rows: Float[Tensor, "row vocab"],
    k: int,
    title: str,
    names: tuple[str, str, str],
    notes: list[str],
    embedding: str,
    largest: bool = True,
    offset: Offset | None = None,
) -> TokenTable:
    check_at_least("k", k, 1)
    values, places = rows[:, columns].topk(min(k, len(columns)), largest=largest)
    ids = columns[places.cpu()]
    return TokenTable(
        title=title,
        names=names,
        row_ids=row_ids,
        ids=ids,
        values=values,
        row_tokens=model.vocabulary.tokens(row_ids),
        tokens=[model.vocabulary.tokens(row) for row in ids],
        assumptions=notes,
        embedding=embedding,
        offset=offset,
    )
