"""Which heads map tokens to given others: to themselves, away from themselves, or by word pairs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import plotly.graph_objects as go
import torch
from jaxtyping import Float, Int
from torch import Tensor

from qkov.circuits.frequencies import FrequencySource, token_frequencies
from qkov.circuits.ranks import target_ranks
from qkov.errors import InputError, check_at_least
from qkov.linalg.sampling import seeded
from qkov.model.embedding import EmbeddingKind
from qkov.model.model import Model, analysis
from qkov.results import Result, embedding_notes, head_table, result
from qkov.views import figures
from qkov.views.table import Table

Word = str | int


@result
class _OnSample(Result):
    k: int
    n_sources: int
    seed: int
    embedding: str
    vocabulary_note: str

    def _notes(self, whose: str) -> list[str]:
        shares = f"Shares of {self.n_sources:,} source tokens (seed {self.seed}) whose own logit"
        return [
            f"{shares} in W_E W_OV W_U {whose}.",
            self.vocabulary_note,
            *embedding_notes(self.embedding),
        ]


@result
class SelfCopying(_OnSample):
    """Shares of source tokens."""

    diagonal: Float[Tensor, "layer head"]
    top_1: Float[Tensor, "layer head"]
    top_k: Float[Tensor, "layer head"]

    def table(self) -> Table:
        return head_table(
            "Self-copying", diagonal=self.diagonal, top_1=self.top_1, top_k=self.top_k
        )

    def summary(self, n_rows: int) -> list[Table]:
        return [self.table().without("layer", "index").top(n_rows, "top_k")]

    def notes(self) -> list[str]:
        return self._notes(f"is positive (diagonal), the largest (top_1), or in the top {self.k}")

    def plot(self) -> go.Figure:
        return figures.head_map(self.top_k, f"Tokens in their own top {self.k}", (0.0, 1.0))


@result
class CopySuppression(_OnSample):
    values: Float[Tensor, "layer head"]  # shares of source tokens

    def table(self) -> Table:
        return head_table("Copy suppression", suppression=self.values)

    def summary(self, n_rows: int) -> list[Table]:
        return [self.table().without("layer", "index").top(n_rows, "suppression")]

    def notes(self) -> list[str]:
        return self._notes(f"is among the {self.k} most negative")

    def plot(self) -> go.Figure:
        return figures.head_map(self.values, f"Tokens in their own bottom {self.k}", (0.0, 1.0))


@result
class RelationScores(Result):
    """Shares of the pairs."""

    values: Float[Tensor, "layer head"]
    k: int
    n_pairs: int
    suppress: bool
    embedding: str

    def table(self) -> Table:
        title = "Relation scores" + ", for suppression" * self.suppress
        return head_table(title, score=self.values)

    def summary(self, n_rows: int) -> list[Table]:
        return [self.table().without("layer", "index").top(n_rows, "score")]

    def notes(self) -> list[str]:
        return [
            f"The share of {self.n_pairs:,} pairs whose target is among the source's {self.k} most "
            f"{'negative' if self.suppress else 'positive'} entries of W_E W_OV W_U.",
            *embedding_notes(self.embedding),
        ]

    def plot(self) -> go.Figure:
        return figures.head_map(self.values, self.table().title, (0.0, 1.0))


@analysis
def self_copying(
    model: Model,
    *,
    k: int = 5,
    n_sources: int | None = 1000,
    seed: int = 0,
    corpus: FrequencySource = None,
    vocab_limit: int | None = None,
    embedding: EmbeddingKind = "auto",
) -> SelfCopying:
    """The paper's alternatives to eigenvalues, on a sample of sources (all, if `None`)."""
    sources, outputs, about = _sample(model, n_sources, seed, corpus, vocab_limit, embedding)
    ranks, entries = target_ranks(model, sources, sources, outputs, k, embedding)
    diagonal, top_1, top_k = (t.to(entries).mean(2) for t in (entries > 0, ranks == 0, ranks < k))
    return SelfCopying(diagonal=diagonal, top_1=top_1, top_k=top_k, k=k, **about)


@analysis
def copy_suppression(
    model: Model,
    *,
    k: int = 10,
    n_sources: int | None = 1000,
    seed: int = 0,
    corpus: FrequencySource = None,
    vocab_limit: int | None = None,
    embedding: EmbeddingKind = "auto",
) -> CopySuppression:
    """The share of tokens that are among their own k most negative outputs (McDougall et al.)."""
    sources, outputs, about = _sample(model, n_sources, seed, corpus, vocab_limit, embedding)
    ranks, entries = target_ranks(model, sources, sources, outputs, k, embedding, sign=-1)
    return CopySuppression(values=(ranks < k).to(entries).mean(2), k=k, **about)


@analysis
def relation_scores(
    model: Model,
    pairs: Mapping[Word, Word] | Iterable[tuple[Word, Word]],
    *,
    k: int = 10,
    suppress: bool = False,
    embedding: EmbeddingKind = "auto",
) -> RelationScores:
    """The share of pairs (s, t) with t in the top k of row s of W_E W_OV W_U (Elhelo and Geva).

    Each word is one token, as in {" France": " Paris"}. `suppress` looks at the bottom k.
    """
    ids = torch.tensor([_pair(model, pair) for pair in _listed(pairs)])
    outputs, sign = model.vocabulary.named.nonzero()[:, 0], -1 if suppress else 1
    ranks, entries = target_ranks(model, ids[:, 0], ids[:, 1], outputs, k, embedding, sign)
    return RelationScores(
        values=(ranks < k).to(entries).mean(2),
        k=k,
        n_pairs=len(ids),
        suppress=suppress,
        embedding=model.embedding_used(embedding),
    )


def _listed(pairs: Any) -> list[Any]:
    items = pairs.items() if isinstance(pairs, Mapping) else pairs
    if isinstance(items, str) or not isinstance(items, Iterable) or not (listed := list(items)):
        raise InputError('Give at least one pair of words, as in [(" France", " Paris")].')
    return listed


def _pair(model: Model, pair: Any) -> list[int]:
    words = pair.tolist() if hasattr(pair, "tolist") else pair
    if not isinstance(words, tuple | list) or len(words) != 2:
        raise InputError(f'A pair is written (" France", " Paris"), got {pair!r:.80}.')
    return list(map(model.vocabulary.single_id, words, ("source", "target")))


def _sample(
    model: Model,
    n_sources: int | None,
    seed: int,
    corpus: FrequencySource,
    vocab_limit: int | None,
    embedding: EmbeddingKind,
) -> tuple[Int[Tensor, " source"], Int[Tensor, " token"], dict[str, Any]]:
    """Sources, the tokens that they are drawn from, and the fields that describe them."""
    if n_sources is not None:
        check_at_least("The number of sources", n_sources, 1)
    frequencies = token_frequencies(model, corpus)
    ids = frequencies.most_common(vocab_limit)
    sources = ids[torch.randperm(len(ids), generator=seeded(seed))[:n_sources]]
    about = {"n_sources": len(sources), "seed": seed, "embedding": model.embedding_used(embedding)}
    return sources, ids, about | {"vocabulary_note": frequencies.describe(len(ids))}
