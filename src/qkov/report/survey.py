"""The analyses that a report runs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from math import sqrt

from jaxtyping import Float
from torch import Tensor

from qkov.activations.edges import KeyCutter
from qkov.activations.expansion import expand_logit
from qkov.activations.path_sum import Expansion
from qkov.activations.probes import Probes, probe_heads
from qkov.circuits.composition import KINDS, CompositionScores, composition_scores
from qkov.circuits.copying import CopyingScores, copying_scores
from qkov.circuits.frequencies import FrequencySource, token_frequencies
from qkov.circuits.induction import InductionTest, induction_test
from qkov.circuits.relations import SelfCopying, self_copying
from qkov.circuits.skip_trigrams import SkipTrigrams, trigrams_of_layer
from qkov.circuits.token_sides import TokenSides
from qkov.circuits.token_tables import TokenTable, bigrams
from qkov.model.head import Head
from qkov.model.model import Model
from qkov.progress import track
from qkov.text.batch import Text

ROLE_THRESHOLD = 0.4  # the share of its attention that earns a head the name of a pattern
_TABLE_OPERATIONS = 1.3e12  # for all skip-trigram tables together: seconds on a laptop
_N_SOURCES, _N_PER_SOURCE = 15, 6


@dataclass(frozen=True)
class Feed:
    """An induction head's strongest K edge from a previous-token head, and what cutting it does."""

    writer: Head
    after_cut: float
    control: Head | None  # the earlier head with the least previous-token attention
    after_control_cut: float | None


@dataclass(frozen=True, eq=False)
class HeadSurvey:
    probes: Probes
    copying: CopyingScores
    self_copying: SelfCopying
    composition: dict[str, CompositionScores]
    induction_heads: dict[Head, Feed | None]
    induction_test: InductionTest | None
    skip_trigrams: list[SkipTrigrams]


@dataclass(frozen=True, eq=False)
class Survey:
    model: Model
    bigrams: TokenTable
    explanations: list[Expansion]
    heads: HeadSurvey | None  # None in a zero-layer model


def survey(
    model: Model, texts: Iterable[Text], corpus: FrequencySource, vocab_limit: int | None, seed: int
) -> Survey:
    rows = [model.one_text(text) for text in texts]  # first, so that a bad one costs no wait
    frequencies = token_frequencies(model, corpus)
    limit = _affordable_vocabulary(model) if vocab_limit is None else vocab_limit
    sides = TokenSides(model, frequencies, limit)
    heads = None
    if model.layers:
        probes, copying = probe_heads(model, seed=seed), copying_scores(model)
        offset = probes.repeats.period - 1  # from a query to its nearest induction target
        composition = {str(kind): composition_scores(model, kind, offset=offset) for kind in KINDS}
        feeder = ranked(model, probes.previous_token[:-1])[:1]
        heads = HeadSurvey(
            probes,
            copying,
            self_copying(model, seed=seed, corpus=frequencies, vocab_limit=limit),
            composition,
            _induction_heads(model, probes, composition["K"]),
            induction_test(model, feeder[0], offset=offset, copying=copying) if feeder else None,
            [
                table
                for layer in track(model.layers, "Skip-trigrams")
                for table in trigrams_of_layer(
                    model,
                    [h for h in model.heads if h.layer == layer],
                    sides,
                    _N_SOURCES,
                    _N_PER_SOURCE,
                )
            ],
        )
    explanations = [expand_logit(model, ids) for ids in rows]
    return Survey(model, bigrams(model, k=_N_PER_SOURCE, corpus=frequencies), explanations, heads)


def ranked(model: Model, scores: Float[Tensor, "layer head"], least: float = -1.0) -> list[Head]:
    """The heads that score at least `least`, best first."""
    values, places = scores.flatten().sort(descending=True, stable=True)
    return [model.head(divmod(at, scores.shape[1])) for at in places[values >= least].tolist()]


def _affordable_vocabulary(model: Model) -> int:
    """Each head takes two products of n × d_head × n."""
    n = sqrt(_TABLE_OPERATIONS / (4 * model.config.d_head * max(1, len(model.heads))))
    return max(1000, round(int(n), -3))


def _induction_heads(
    model: Model, probes: Probes, keys: CompositionScores
) -> dict[Head, Feed | None]:
    readers = ranked(model, probes.prefix_matching, ROLE_THRESHOLD)
    if not readers:
        return {}
    cut = KeyCutter(model, probes.repeats, max(reader.layer for reader in readers) + 1)

    def feed(reader: Head) -> Feed | None:
        previous = probes.previous_token[: reader.layer]
        scores = keys.values[: reader.layer, :, reader.layer, reader.index]
        writers = ranked(model, scores.where(previous >= ROLE_THRESHOLD, -1), least=0.0)
        if not writers:
            return None
        writer, control = writers[0], ranked(model, previous)[-1]
        has_control = bool(previous.min() < ROLE_THRESHOLD)
        return Feed(
            writer,
            cut(writer, reader),
            control if has_control else None,
            cut(control, reader) if has_control else None,
        )

    return {reader: feed(reader) for reader in track(readers, "Cutting K edges")}
