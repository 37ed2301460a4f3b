"""The analyses that a report runs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from math import sqrt

from jaxtyping import Float
from torch import Tensor

from qkov.activations.edges import KeyCutter
from qkov.activations.frozen import check_patterns_fit
from qkov.activations.probes import Probes
from qkov.activations.term_importance import TermImportance, term_importance
from qkov.circuits.composition import KINDS, CompositionScores, composition_scores
from qkov.circuits.copying import CopyingScores, copying_scores
from qkov.circuits.frequencies import Frequencies, FrequencySource, token_frequencies
from qkov.circuits.induction import InductionTest, induction_test
from qkov.circuits.induction_scores import InductionScores, induction_scores
from qkov.circuits.relations import CopySuppression, SelfCopying, copy_suppression, self_copying
from qkov.circuits.singular import SingularDirections, directions_of_layer
from qkov.circuits.skip_trigrams import SkipTrigrams, trigrams_of_layer
from qkov.circuits.token_sides import TokenSides
from qkov.circuits.token_tables import TokenTable, bigrams
from qkov.loading.checkpoint import read_held_out
from qkov.model.head import Head
from qkov.model.model import Model
from qkov.model.offsets import EARLIER
from qkov.progress import track
from qkov.report.texts import Reading, readings, sample_text
from qkov.text.batch import Text
from qkov.training.history import History, measure_training

ROLE_THRESHOLD = 0.4  # the share of its attention that earns a head the name of a pattern
_TABLE_OPERATIONS = 1.3e12  # for all skip-trigram tables together: seconds on a laptop
_N_SOURCES, _N_PER_SOURCE, _N_DIRECTIONS = 40, 6, 4
_N_SAMPLED = 300  # sources, for the shares of tokens that a head copies or suppresses
_N_HISTORY_WINDOWS = 96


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
    suppression: CopySuppression
    composition: dict[str, CompositionScores]
    induction: InductionScores
    induction_heads: dict[Head, Feed | None]
    induction_test: InductionTest | None
    skip_trigrams: list[SkipTrigrams]
    directions: list[SingularDirections]


@dataclass(frozen=True, eq=False)
class Survey:
    model: Model
    bigrams: TokenTable
    readings: list[Reading]
    heads: HeadSurvey | None  # None in a zero-layer model, as are the terms
    terms: TermImportance | None
    terms_text: str
    history: History | None  # of a model that qkov trained


def survey(
    model: Model, texts: Iterable[Text], corpus: FrequencySource, vocab_limit: int | None, seed: int
) -> Survey:
    rows = [model.one_text(text) for text in texts]  # first, so that a bad one costs no wait
    for ids in rows:
        check_patterns_fit(model, ids.shape)
    frequencies = token_frequencies(model, corpus)
    limit = _affordable_vocabulary(model) if vocab_limit is None else vocab_limit
    sample, about_sample = sample_text(model, seed)
    history = None
    if model.run_folder is not None:
        held_out = read_held_out(model.run_folder)[:_N_HISTORY_WINDOWS]
        history = measure_training(model.run_folder, held_out, seed=seed, device=model.device)
    return Survey(
        model=model,
        bigrams=bigrams(model, k=_N_PER_SOURCE, corpus=frequencies),
        heads=_survey_heads(model, frequencies, limit, seed) if model.layers else None,
        readings=readings(model, rows, sample[0], seed),
        terms=term_importance(model, sample) if model.layers else None,
        terms_text=about_sample,
        history=history,
    )


def ranked(model: Model, scores: Float[Tensor, "layer head"], least: float = -1.0) -> list[Head]:
    """The heads that score at least `least`, best first."""
    values, places = scores.flatten().sort(descending=True, stable=True)
    return [model.head(divmod(at, scores.shape[1])) for at in places[values >= least].tolist()]


def _survey_heads(model: Model, frequencies: Frequencies, limit: int, seed: int) -> HeadSurvey:
    sides, trigrams, directions = TokenSides(model, frequencies, limit), [], []
    for layer in track(model.layers, "Skip-trigrams"):
        heads = [head for head in model.heads if head.layer == layer]
        trigrams += list(trigrams_of_layer(model, heads, sides, _N_SOURCES, _N_PER_SOURCE))
        directions += list(
            directions_of_layer(model, heads, sides, "OV", _N_DIRECTIONS, _N_PER_SOURCE)
        )
    composition = {str(kind): composition_scores(model, kind, offset=EARLIER) for kind in KINDS}
    probes, induction_heads = _probe_and_cut(model, composition["K"], seed)
    copying = copying_scores(model)
    feeder = ranked(model, probes.previous_token[:-1])[:1]
    return HeadSurvey(
        probes=probes,
        copying=copying,
        self_copying=self_copying(
            model, n_sources=_N_SAMPLED, seed=seed, corpus=frequencies, vocab_limit=limit
        ),
        suppression=copy_suppression(
            model, n_sources=_N_SAMPLED, seed=seed, corpus=frequencies, vocab_limit=limit
        ),
        composition=composition,
        induction=induction_scores(model, seed=seed),
        induction_heads=induction_heads,
        induction_test=(
            induction_test(model, feeder[0], embedding="raw", copying=copying) if feeder else None
        ),
        skip_trigrams=trigrams,
        directions=directions,
    )


def _affordable_vocabulary(model: Model) -> int:
    """Each head takes two products of n × d_head × n."""
    n = sqrt(_TABLE_OPERATIONS / (4 * model.config.d_head * max(1, len(model.heads))))
    return max(1000, round(int(n), -3))


def _probe_and_cut(
    model: Model, keys: CompositionScores, seed: int
) -> tuple[Probes, dict[Head, Feed | None]]:
    """The probes, and the induction heads that they find, each with its feed."""
    cut = KeyCutter(model, seed)
    readers = ranked(model, cut.probes.prefix_matching, ROLE_THRESHOLD)

    def feed(reader: Head) -> Feed | None:
        previous = cut.probes.previous_token[: reader.layer]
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

    return cut.probes, {reader: feed(reader) for reader in track(readers, "Cutting K edges")}
