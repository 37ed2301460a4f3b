"""A survey's numbers, said in plain sentences."""

from __future__ import annotations

from collections.abc import Iterator

from jaxtyping import Float
from torch import Tensor

from qkov.model.head import Head
from qkov.model.model import Model
from qkov.report.survey import ROLE_THRESHOLD, Feed, HeadSurvey, Survey, ranked

_STRONG_POSITIVITY = 0.9
_TELLING_DROP = 0.1  # the share of prefix matching that a cut must take
_N_NAMED = 5


def findings(survey: Survey) -> dict[str, list[str]]:
    """Sentences by topic."""
    topics: dict[str, list[str]] = {}
    if heads := survey.heads:
        topics["Induction"] = list(_induction(heads))
        topics["Attention patterns"] = list(_patterns(survey.model, heads))
        topics["Copying"] = list(_copying(survey.model, heads))
        topics["Composition"] = list(_composition(heads))
    topics["The direct path"] = list(_direct_path(survey))
    return {topic: sentences for topic, sentences in topics.items() if sentences}


def _induction(heads: HeadSurvey) -> Iterator[str]:
    scores = heads.probes.prefix_matching
    if not heads.induction_heads:
        yield (
            f"There is no induction head: the best prefix matching is {float(scores.max()):.2f}, "
            f"under the threshold of {ROLE_THRESHOLD}."
        )
    for head, feed in heads.induction_heads.items():
        yield _induction_head(head, _of(scores, head), _of(heads.copying.values, head), feed)


def _induction_head(head: Head, prefix: float, positivity: float, feed: Feed | None) -> str:
    role = "is an induction head"
    if positivity <= 0:
        role = f"attends like an induction head, but has an OV positivity of {positivity:.2f}"
    opening = f"{head} {role}: prefix matching {prefix:.2f}"
    if feed is None:
        return f"{opening}, with no previous-token head before it."
    control = ""
    if feed.control is not None:
        control = (
            f"; cutting a control edge from {feed.control} leaves {feed.after_control_cut:.2f}"
        )
    if feed.after_cut <= (1 - _TELLING_DROP) * prefix:
        return (
            f"{opening}, fed through its keys by previous-token head {feed.writer}. "
            f"Cutting that K edge leaves {feed.after_cut:.2f}{control}."
        )
    return (
        f"{opening}. Of the previous-token heads, its keys read {feed.writer} most, but "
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
        yield f"{best} is a {role} head, with {_of(scores, best):.2f} of its attention there.{rest}"


def _copying(model: Model, heads: HeadSurvey) -> Iterator[str]:
    scores = heads.copying.values
    for sign, effect, side in [(1, "copy tokens", "above "), (-1, "suppress tokens", "below −")]:
        strong = ranked(model, sign * scores, _STRONG_POSITIVITY)
        named = f": {_listed(strong, scores)}" if strong else ""
        yield (
            f"{len(strong)} of {scores.numel()} heads {effect} by their weights, with OV "
            f"positivity {side}{_STRONG_POSITIVITY}{named}."
        )


def _composition(heads: HeadSurvey) -> Iterator[str]:
    for kind, scores in heads.composition.items():
        for writer, reader, score, _ in scores.table().top(1, "score").rows:
            at = "" if scores.offset is None else f" at offset {scores.offset}"
            yield (
                f"The strongest {kind}-composition{at} is from {writer} to {reader}: {score:.3f}, "
                f"where random matrices give {scores.baseline:.3f}."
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


def _listed(heads: list[Head], scores: Float[Tensor, "layer head"]) -> str:
    named = ", ".join(f"{head} ({_of(scores, head):.2f})" for head in heads[:_N_NAMED])
    return named + (f" and {len(heads) - _N_NAMED} more" if len(heads) > _N_NAMED else "")
