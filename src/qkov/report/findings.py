"""A survey's numbers, said in plain sentences."""

from __future__ import annotations

from collections.abc import Iterator

from jaxtyping import Float
from torch import Tensor

from qkov.model.head import Head
from qkov.model.model import Model
from qkov.model.offsets import describe
from qkov.report.sentences import Sentence, named
from qkov.report.survey import ROLE_THRESHOLD, HeadSurvey, Survey, ranked

STRONG_POSITIVITY = 0.9
MOST_TOKENS = 0.5
_TELLING_DROP = 0.1  # the share of prefix matching that a cut must take
_N_NAMED, _N_IN_FULL = 5, 3


def findings(survey: Survey) -> dict[str, list[Sentence]]:
    """Sentences by topic."""
    topics: dict[str, list[str]] = {}
    if heads := survey.heads:
        topics["Induction"] = list(_induction(survey.model, heads))
        topics["Attention patterns"] = list(_patterns(survey.model, heads))
        topics["Copying"] = list(_copying(survey.model, heads))
        topics["Composition"] = list(_composition(heads))
    topics["The direct path"] = list(_direct_path(survey))
    return {
        topic: list(map(Sentence, sentences)) for topic, sentences in topics.items() if sentences
    }


def _induction(model: Model, heads: HeadSurvey) -> Iterator[str]:
    scores = heads.probes.prefix_matching
    if not heads.induction_heads:
        yield (
            f"There is no induction head: the best prefix matching is {float(scores.max()):.2f}, "
            f"under the threshold of {ROLE_THRESHOLD}."
        )
        return
    found = list(heads.induction_heads)
    yield from (induction_sentence(head, heads) for head in found[:_N_IN_FULL])
    if others := found[_N_IN_FULL:]:
        listed = _listed(others, scores, len(others))
        yield f"Others with prefix matching over {ROLE_THRESHOLD}: {listed}."
    predicted = ranked(model, heads.induction.values)[: len(found)]
    yield (
        f"The weights alone pick out {len(set(found) & set(predicted))} of these {len(found)}, "
        "given as many guesses."
    )


def induction_sentence(head: Head, heads: HeadSurvey) -> str:
    prefix, feed = _of(heads.probes.prefix_matching, head), heads.induction_heads[head]
    positivity = _of(heads.copying.values, head)
    role = "is an induction head"
    if positivity <= 0:
        role = f"attends like an induction head, but has an OV positivity of {positivity:z.2f}"
    opening = f"{named(head)} {role}: prefix matching {prefix:.2f}"
    if feed is None:
        return f"{opening}, with no previous-token head before it."
    control = ""
    if feed.control is not None:
        control = f"; cutting a control edge from {named(feed.control)}"
        control += f" leaves {feed.after_control_cut:.2f}"
    if feed.after_cut <= (1 - _TELLING_DROP) * prefix:
        return (
            f"{opening}, fed through its keys by previous-token head {named(feed.writer)}. "
            f"Cutting that K edge leaves {feed.after_cut:.2f}{control}."
        )
    return (
        f"{opening}. Of the previous-token heads, its keys read {named(feed.writer)} most, but "
        f"cutting that K edge alone still leaves {feed.after_cut:.2f}{control}."
    )


def _patterns(model: Model, heads: HeadSurvey) -> Iterator[str]:
    roles = {
        "previous-token": heads.probes.previous_token,
        "duplicate-token": heads.probes.duplicate_token,
    }
    for role, scores in roles.items():
        if not (found := ranked(model, scores, ROLE_THRESHOLD)):
            yield f"There is no {role} head: the best scores {float(scores.max()):.2f}."
            continue
        best, *others = found
        rest = f" Others over {ROLE_THRESHOLD}: {_listed(others, scores)}." if others else ""
        share = f"{_of(scores, best):.2f} of its attention"
        yield f"{named(best)} is a {role} head, with {share} there.{rest}"


def _copying(model: Model, heads: HeadSurvey) -> Iterator[str]:
    scores = heads.copying.values
    for sign, effect, side in [(1, "copy tokens", "above "), (-1, "suppress tokens", "below −")]:
        strong = ranked(model, sign * scores, STRONG_POSITIVITY)
        which = f": {_listed(strong, scores)}" if strong else ""
        yield (
            f"{len(strong)} of {scores.numel()} heads {effect} by their weights, with OV "
            f"positivity {side}{STRONG_POSITIVITY}{which}."
        )
    if suppressing := ranked(model, heads.suppression.values, MOST_TOKENS):
        yield (
            f"Copy suppression puts most tokens among their own bottom {heads.suppression.k} "
            f"outputs in {_listed(suppressing, heads.suppression.values)}."
        )


def _composition(heads: HeadSurvey) -> Iterator[str]:
    for kind, scores in heads.composition.items():
        for writer, reader, score, _ in scores.table().top(1, "score").rows:
            at = "" if scores.offset is None else f" at {describe(scores.offset)}"
            yield (
                f"The strongest {kind}-composition{at} is from {named(writer)} to {named(reader)}: "
                f"{score:.3f}, where random matrices give {scores.baseline:.3f}."
            )


def _direct_path(survey: Survey) -> Iterator[str]:
    table = survey.bigrams
    if not survey.heads:
        yield "This model has no attention layers, so the direct path is all of it."
    n_same = int((table.ids[:, 0] == table.row_ids).sum())
    tied = ", as its embeddings are tied" * (survey.model.weights.stored.is_tied and n_same > 0)
    yield (
        f"For {n_same} of {len(table.row_ids)} common tokens, the direct path's top prediction is "
        f"the input token itself{tied}."
    )


def _of(scores: Float[Tensor, "layer head"], head: Head) -> float:
    return float(scores[head.layer, head.index])


def _listed(heads: list[Head], scores: Float[Tensor, "layer head"], n: int = _N_NAMED) -> str:
    first = ", ".join(f"{named(head)} ({_of(scores, head):.2f})" for head in heads[:n])
    return first + (f" and {len(heads) - n} more" if len(heads) > n else "")
