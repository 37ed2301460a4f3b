"""How common each token is, which decides what a table of tokens shows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from math import sqrt
from zlib import crc32

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from qkov.errors import InputError, check_at_least
from qkov.model.model import Model, analysis
from qkov.model.weights import token_blocks
from qkov.processes import check_agreed, is_mine, summed
from qkov.progress import track
from qkov.text.corpus import Documents, corpus_documents
from qkov.text.vocabulary import Vocabulary

_NEVER_IN_UTF8 = {bytes([byte]) for byte in (0xC0, 0xC1, *range(0xF5, 0x100))}
# p ∝ 1 / (rank + shift). The first ids are letters and pairs of them, which seldom stand alone.
_ZIPF_SHIFT = 1000
_MERGE_DECAY = 1.3  # a merge's count falls about as this power of its rank
_N_EARLY_MERGES = 1000  # too common to be used up, and too few for the power law to fit
_TEXTS_AT_ONCE = 16  # the tokenizer gives each to a thread


@dataclass(frozen=True, eq=False)
class Frequencies:
    """A probability for each token. Tables leave out those where it is 0."""

    probabilities: Float[Tensor, " vocab"]
    origin: str

    def most_common(self, limit: int | None = None) -> Int[Tensor, " token"]:
        if limit is not None:
            check_at_least("The vocabulary limit", limit, 1)
        order = self.probabilities.argsort(descending=True, stable=True)
        return order[: int(self.probabilities.count_nonzero())][:limit]

    def describe(self, n_used: int) -> str:
        n_known = int(self.probabilities.count_nonzero())
        which = "all" if n_used == n_known else f"limited to the {n_used:,} most common of the"
        return f"Vocabulary: {which} {n_known:,} tokens {self.origin}."


FrequencySource = Frequencies | Documents | None


@analysis
def token_frequencies(
    model: Model, corpus: FrequencySource = None, *, keep_all: bool = False
) -> Frequencies:
    """Count the tokens of a corpus: strings, a `Path` or a `Corpus`.

    With no corpus, a model that qkov trained uses its own counts. For others, assume Zipf's law
    over token ids, since tokenizers number their merges by frequency, and leave out tokens that
    are unreadable or that the model hardly saw in training.
    `keep_all` gives the tokens that would be left out the least frequency of any other.
    """
    if isinstance(corpus, Frequencies):
        if corpus.probabilities.shape != (model.config.d_vocab,):
            raise InputError(
                f"The frequencies have shape {list(corpus.probabilities.shape)}, "
                f"but this model has {model.config.d_vocab} tokens."
            )
        return corpus
    if corpus is None and model.vocabulary.counts is not None:
        weights, origin = model.vocabulary.counts, "that occur in the training corpus"
    elif corpus is None:
        weights = model.weights.derived(model.vocabulary, lambda: _zipf(model), is_small=True)
        origin = "that are readable and trained, with frequencies estimated from their ids"
    else:
        weights, origin = _count(model, corpus), "that occur in the corpus"
    weights = weights.double() * model.vocabulary.ordinary
    if not weights.any():
        raise InputError("The corpus is empty, or holds only special tokens.")
    if keep_all:
        weights = weights.clamp(min=weights[weights > 0].min()) * model.vocabulary.named
        origin = f"of the tokenizer, the commonest being those {origin}"
    return Frequencies(weights / weights.sum(), origin)


def _count(model: Model, corpus: Documents) -> Int[Tensor, " vocab"]:
    counts = torch.zeros(model.config.d_vocab, dtype=torch.long)
    for ids in encoded_share(model, corpus_documents(corpus), "Counting tokens"):
        counts.index_add_(0, ids, torch.ones_like(ids))
    return summed(counts)


def encoded_share(model: Model, texts: Iterable[str], description: str) -> Iterator[Tensor]:
    """The ids of each text that falls to this process."""
    unread, checksum, job = iter(track(texts, description)), 0, 0
    while group := list(islice(unread, _TEXTS_AT_ONCE)):
        if is_mine(job):
            rows = model.vocabulary.encode(group)
            yield from (torch.from_numpy(np.array(row, dtype=np.int64)) for row in rows)
        checksum, job = crc32("".join(group).encode(errors="replace"), checksum), job + 1
    check_agreed("model and corpus", (model.fingerprint, checksum))


def _zipf(model: Model) -> Float[Tensor, " vocab"]:
    spellings = [model.vocabulary.bytes_of(i) for i in range(model.config.d_vocab)]
    # SentencePiece numbers single characters last, however common they are.
    is_longer = torch.tensor([len(spelling) > 1 for spelling in spellings])
    rank = is_longer.argsort(stable=True).argsort()
    is_readable = torch.tensor([_is_readable(spelling) for spelling in spellings])
    cannot_occur = torch.tensor([s in _NEVER_IN_UTF8 for s in spellings]) | ~model.vocabulary.named
    is_unseen = _look_untrained(model, cannot_occur) | _are_stepping_stones(model.vocabulary)
    return (is_readable & ~is_unseen) / (rank + _ZIPF_SHIFT)


def _are_stepping_stones(vocabulary: Vocabulary) -> Bool[Tensor, " vocab"]:
    """Tokens such as " tremend", whose occurrences nearly all went on to a later merge."""
    made, first, second = vocabulary.merges().unbind(1)
    counts = torch.full([vocabulary.size], torch.inf)
    counts[made] = (torch.arange(len(made)) + 1) ** -_MERGE_DECAY
    used = torch.zeros_like(counts).index_add_(0, first, counts[made])
    is_used_up = used.index_add_(0, second, counts[made]) > 0.95 * counts
    is_used_up[made[:_N_EARLY_MERGES]] = False
    return is_used_up


def _is_readable(spelling: bytes) -> bool:
    text = spelling.decode(errors="replace")
    return "\ufffd" not in text and "".join(text.split()).isprintable()


def _look_untrained(model: Model, cannot_occur: Bool[Tensor, " vocab"]) -> Bool[Tensor, " vocab"]:
    """Tokens whose unembedding points the way of those that no text can contain.

    A token that is never the target gets the same gradient as any other such token, so in a
    trained model they all end up together.
    """
    centred = model.unembedding().centred
    references = centred(cannot_occur.nonzero()[:, 0]).T
    direction = references.mean(0, keepdim=True)
    if len(references) < 4 or torch.cosine_similarity(references, direction).min() < 0.9:
        return cannot_occur
    cosines = [
        torch.cosine_similarity(centred(at).T, direction) for at in token_blocks(len(cannot_occur))
    ]
    beyond_chance = 6 / sqrt(model.config.d_model)
    return cannot_occur | (torch.cat(cosines).cpu() > max(0.5, beyond_chance))
