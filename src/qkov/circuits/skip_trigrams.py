"""Skip-trigrams, [source] … [destination] → [out], ranked as in the paper's head dump."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from qkov.circuits.frequencies import FrequencySource, token_frequencies
from qkov.circuits.token_sides import TokenSides
from qkov.errors import check_at_least
from qkov.linalg.lowrank import LowRank
from qkov.linalg.products import linear
from qkov.linalg.topk import row_ceilings, row_maxima
from qkov.model.embedding import EmbeddingKind
from qkov.model.head import Head, HeadLike
from qkov.model.model import Model, analysis
from qkov.model.offsets import EARLIER, Offset
from qkov.results import Result, embedding_notes, offset_notes, result
from qkov.text.batch import Text, token_ids
from qkov.text.token import Token
from qkov.text.vocabulary import Vocabulary
from qkov.views.table import Table

FREQUENCY_POWER = 0.1  # the paper's, which it calls arbitrary


@result
class SkipTrigrams(Result):
    """A row for each source: the destinations that attend to it, and the outputs it promotes."""

    head: str
    source_ids: Int[Tensor, " source"]
    scores: Float[Tensor, " source"]
    destination_ids: Int[Tensor, "source k"]
    qk: Float[Tensor, "source k"]
    out_ids: Int[Tensor, "source k"]
    ov: Float[Tensor, "source k"]
    offset: Offset | None
    embedding: str
    n_tokens: int
    vocabulary_note: str
    key_notes: list[str]
    vocabulary: Vocabulary

    def table(self) -> Table:
        """Rank r holds the r-th destination and the r-th output. Any pairing of them applies."""
        k, tokens = self.qk.shape[1], self.vocabulary.tokens
        return Table(
            f"Skip-trigrams of {self.head}",
            {
                "source": tokens(self.source_ids.repeat_interleave(k)),
                "score": self.scores.repeat_interleave(k).tolist(),
                "rank": list(range(1, k + 1)) * len(self.scores),
                "destination": tokens(self.destination_ids.flatten()),
                "qk": self.qk.flatten().tolist(),
                "out": tokens(self.out_ids.flatten()),
                "ov": self.ov.flatten().tolist(),
            },
        )

    def summary(self, n_rows: int) -> list[Table]:
        columns: dict[str, list[object]] = {
            "source": [*self.vocabulary.tokens(self.source_ids)],
            "score": self.scores.tolist(),
            "destinations": [*self._spelled(self.destination_ids)],
            "outs": [*self._spelled(self.out_ids)],
        }
        return [Table(f"Skip-trigrams of {self.head}", columns)]

    def notes(self) -> list[str]:
        return [
            "Read a row as [source] … [any destination] → [any out]. Sources are ranked by "
            f"max QK · max OV · frequency^{FREQUENCY_POWER}.",
            "QK is the scaled score less that of the start token, and OV the centred logit, both "
            "of normalised token embeddings, without positions, biases or earlier heads.",
            self.vocabulary_note,
            *embedding_notes(self.embedding),
            *self.key_notes,
            *offset_notes(self.offset),
        ]

    def _spelled(self, ids: Int[Tensor, "source k"]) -> list[list[Token]]:
        return [self.vocabulary.tokens(row) for row in ids]


@analysis
def skip_trigrams(
    model: Model,
    head: HeadLike,
    sources: Text | None = None,
    *,
    n_sources: int = 20,
    k: int = 10,
    offset: Offset = EARLIER,
    corpus: FrequencySource = None,
    vocab_limit: int | None = None,
    embedding: EmbeddingKind = "auto",
) -> SkipTrigrams:
    """A head's strongest source tokens, or the tokens of `sources`, each with its top k.

    With x the normalised embeddings and p the frequencies:
        QK'[q, s] = scale · x_q W_QK (x_s − x_start)ᵀ        OV'[s, o] = x_s W_OV W_U[:, o]
    Sources are ranked by max_q QK' · max_o OV' · p(s)^0.1, destinations by QK' · p(q)^0.1, and
    outputs by OV'. `vocab_limit` keeps only the most common tokens.
    """
    of = model.head(head)
    sides = TokenSides(model, token_frequencies(model, corpus), vocab_limit, embedding)
    [table] = trigrams_of_layer(model, [of], sides, n_sources, k, offset, sources)
    return table


def trigrams_of_layer(
    model: Model,
    heads: Sequence[Head],
    sides: TokenSides,
    n_sources: int,
    k: int,
    offset: Offset = EARLIER,
    sources: Text | None = None,
) -> Iterator[SkipTrigrams]:
    check_at_least("The number of sources", n_sources, 1)
    check_at_least("k", k, 1)
    layer, k, weights = heads[0].layer, min(k, len(sides.ids)), sides.probabilities**FREQUENCY_POWER
    attention = model.attention(layer)
    W_Q = attention.turned(attention.W_Q, offset) * heads[0].scale
    ids = sides.ids if sources is None else token_ids(sources, model.vocabulary).to(model.device)
    tokens = sides.inputs(layer)
    x = tokens if sources is None else sides.inputs(layer, ids)
    start = sides.inputs(layer, ids.new_tensor([model.vocabulary.resting_id]))
    scales = [
        attention.own_scales("Q", tokens),
        *(attention.own_scales("K", y) for y in (x, start)),
    ]
    for head in heads:
        W_K, W_V, W_O = (W[head.index] for W in (attention.W_K, attention.W_V, attention.W_O))
        compared = zip((tokens, x, start), (W_Q[head.index], W_K, W_K), scales, strict=True)
        queries, keys, resting = (linear(y, W) / scale[head.index] for y, W, scale in compared)
        qk = LowRank(keys - resting, queries.T)  # [source, destination]
        ov = LowRank(linear(x, W_V), linear(sides.W_U.T, W_O.T).T)  # [source, out]
        best = torch.arange(len(ids), device=model.device)
        if sources is None:
            best = _strongest(qk, ov, weights[ids], n_sources)
        weighted_qk, destinations = LowRank(qk.left[best], qk.right * weights[sides.ids]).topk(k)
        ov_values, outs = ov[best].topk(k)
        yield SkipTrigrams(
            head=str(head),
            source_ids=ids[best],
            scores=_scores(qk, ov, weights[ids], best),
            destination_ids=sides.ids[destinations],
            qk=weighted_qk / weights[sides.ids[destinations]],
            out_ids=sides.ids[outs],
            ov=ov_values,
            offset=model.rotary_offset(offset, layer),
            embedding=sides.vectors(layer).kind,
            n_tokens=len(sides.ids),
            vocabulary_note=sides.note,
            key_notes=model.key_notes(layer),
            vocabulary=model.vocabulary,
        )


def _strongest(
    qk: LowRank, ov: LowRank, weights: Float[Tensor, " source"], n: int
) -> Int[Tensor, " best"]:
    """Exactly the n with the highest scores, though most are ruled out by a bound."""
    ceilings = row_ceilings(qk.left, qk.right) * row_ceilings(ov.left, ov.right) * weights
    likely = ceilings.topk(min(n, len(weights))).indices
    bar = _scores(qk, ov, weights, likely).min() * (1 - 1e-5)  # less any difference in rounding
    possible = (ceilings >= bar).nonzero()[:, 0]
    return possible[_scores(qk, ov, weights, possible).argsort(descending=True, stable=True)[:n]]


def _scores(
    qk: LowRank, ov: LowRank, weights: Float[Tensor, " source"], rows: Int[Tensor, " chosen"]
) -> Float[Tensor, " chosen"]:
    """Clamped, or a source that is shunned and promotes nothing would rank high."""
    most_qk, most_ov = (row_maxima(each.left[rows], each.right).clamp(min=0) for each in (qk, ov))
    return most_qk * most_ov * weights[rows]
