"""Skip-trigrams that a head promotes only because it cannot tell its destinations apart."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from qkov.circuits.frequencies import encoded_share
from qkov.circuits.skip_trigrams import SkipTrigrams, skip_trigrams
from qkov.errors import check_at_least
from qkov.model.embedding import EmbeddingKind
from qkov.model.head import HeadLike
from qkov.model.model import Model, analysis
from qkov.model.offsets import Offset
from qkov.processes import summed
from qkov.results import Result, result
from qkov.text.batch import Text
from qkov.text.corpus import Documents, corpus_documents, rereadable
from qkov.views.table import Table

_COLUMNS = ["source", "destination", "out", "strength", "seen", "right_after", "right_count"]
_BLOCK = 2**15  # tokens


@result
class SkipTrigramBugs(Result):
    head: str
    window: int
    rows: list[tuple[Any, ...]]
    trigrams: SkipTrigrams
    offset: Offset | None
    embedding: str

    def table(self) -> Table:
        return Table.of_rows(f"Skip-trigram bugs of {self.head}", _COLUMNS, self.rows)

    def notes(self) -> list[str]:
        return [
            "The head promotes [source] … [destination] → [out] with strength QK · OV. The corpus "
            f"has the source up to {self.window} tokens before the destination 'seen' times, and "
            "the out never follows.",
            "Where there is a right_after, the corpus bears the same source and out right_count "
            "times with that other destination of the head. Those rows come first.",
            *self.trigrams.notes()[1:],
        ]


@analysis
def skip_trigram_bugs(
    model: Model,
    head: HeadLike,
    corpus: Documents,
    sources: Text | None = None,
    *,
    n_sources: int = 100,
    k: int = 10,
    window: int = 50,
    min_count: int = 1,
    offset: Offset | None = None,
    vocab_limit: int | None = None,
    embedding: EmbeddingKind = "auto",
) -> SkipTrigramBugs:
    """Pairs of a source's top k destinations and top k outs that the corpus does not bear out.

    A head's effect is QK[destination, source] · OV[source, out], so learning "keep … in → mind"
    and "keep … at → bay" also promotes "keep … in → bay". A row needs its source and destination
    to occur together at least `min_count` times, since otherwise the corpus says nothing.
    Rotary QK circuits are by default averaged over the offsets that the window counts.
    """
    check_at_least("The window", window, 1)
    check_at_least("min_count", min_count, 1)
    window = min(window, model.config.reach(model.head(head).layer) - 1) or 1
    corpus = rereadable(corpus_documents(corpus))
    trigrams = skip_trigrams(
        model,
        head,
        sources,
        n_sources=n_sources,
        k=k,
        offset=range(1, window + 1) if offset is None else offset,
        embedding=embedding,
        corpus=corpus,
        vocab_limit=vocab_limit,
    )
    counts = _count(model, trigrams, corpus, window)
    rows = sorted(_bugs(trigrams, counts, min_count), key=lambda row: (row[5] is None, -row[3]))
    return SkipTrigramBugs(
        head=trigrams.head,
        window=window,
        rows=rows,
        trigrams=trigrams,
        offset=trigrams.offset,
        embedding=trigrams.embedding,
    )


def _count(
    model: Model, trigrams: SkipTrigrams, corpus: Iterable[str], window: int
) -> Int[Tensor, "source destination out"]:
    """Occurrences by rank of destination and of out. The last out stands for any other token."""
    n_sources, k = trigrams.qk.shape
    sources = trigrams.source_ids.cpu()[:, None]

    def ranks_of(ids: Tensor) -> Tensor:
        ranks = torch.full((n_sources, model.config.d_vocab), k)
        return ranks.scatter_(1, ids.cpu(), torch.arange(k).expand(n_sources, k))

    destination_ranks, out_ranks = ranks_of(trigrams.destination_ids), ranks_of(trigrams.out_ids)
    counts = torch.zeros(n_sources, (k + 1) ** 2, dtype=torch.long)
    for whole in encoded_share(model, corpus, "Counting skip-trigrams"):
        for start in range(1, len(whole) - 1, _BLOCK):
            n_before = min(start, window)
            ids = whole[start - n_before : start + _BLOCK + 1]
            at = torch.arange(n_before, len(ids) - 1)
            n_earlier = torch.nn.functional.pad((ids == sources).cumsum(1), (1, 0))
            has_source = n_earlier[:, at] > n_earlier[:, (at - window).clamp(min=0)]
            cells = destination_ranks[:, ids[at]] * (k + 1) + out_ranks[:, ids[at + 1]]
            counts.scatter_add_(1, cells, has_source.long())
    return summed(counts).view(n_sources, k + 1, k + 1)[:, :k]


def _bugs(
    trigrams: SkipTrigrams, counts: Int[Tensor, "source destination out"], min_count: int
) -> Iterator[tuple[Any, ...]]:
    token = trigrams.vocabulary.token
    qk, ov = trigrams.qk.cpu()[:, :, None], trigrams.ov.cpu()[:, None]
    seen, followed = counts.sum(2, keepdim=True), counts[..., :-1]
    right_counts, right_destinations = (followed * (qk > 0)).max(1)
    is_bug = (qk > 0) & (ov > 0) & (seen >= min_count) & (followed == 0)
    for s, d, o in is_bug.nonzero().tolist():
        right = trigrams.destination_ids[s, right_destinations[s, o]]
        yield (
            token(int(trigrams.source_ids[s])),
            token(int(trigrams.destination_ids[s, d])),
            token(int(trigrams.out_ids[s, o])),
            float(qk[s, d, 0] * ov[s, 0, o]),
            int(seen[s, d, 0]),
            token(int(right)) if right_counts[s, o] else None,
            int(right_counts[s, o]),
        )
