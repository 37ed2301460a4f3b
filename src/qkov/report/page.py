"""A survey as one HTML file that needs no network."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from qkov.activations.probes import SCORES
from qkov.circuits.frequencies import FrequencySource
from qkov.files import replacing
from qkov.model.model import Model, analysis
from qkov.report.findings import findings
from qkov.report.survey import ROLE_THRESHOLD, HeadSurvey, Survey, ranked, survey
from qkov.text.batch import Text
from qkov.views.figures import polar_points
from qkov.views.tokens import printable, quoted

_N_PATHS = 15


@analysis
def write_report(
    model: Model,
    path: str | os.PathLike[str],
    *,
    texts: str | Iterable[Text] = (),
    corpus: FrequencySource = None,
    vocab_limit: int | None = None,
    seed: int = 0,
) -> list[str]:
    """Write the report, and return its findings. It explains the top prediction after each text.

    Token tables cover the `vocab_limit` most common tokens, by default as many as stay quick.
    """
    with replacing(Path(path)) as file:
        found = survey(
            model, [texts] if isinstance(texts, str) else texts, corpus, vocab_limit, seed
        )
        topics = findings(found)
        file.write(_report(found, topics).encode())
    return [sentence for sentences in topics.values() for sentence in sentences]


def _report(found: Survey, topics: dict[str, list[str]]) -> str:
    figures = {f"text-{i}": e.plot(_N_PATHS) for i, e in enumerate(found.explanations)}
    data: dict[str, Any] = {"heads": {}}
    if heads := found.heads:
        first = [*heads.induction_heads, *ranked(found.model, heads.copying.values)][0]
        data = {"heads": _head_pages(found.model, heads), "first": str(first)}
        figures |= {name: heads.probes.plot(name) for name in SCORES}
        figures |= {"positivity": heads.copying.plot(), "self-copying": heads.self_copying.plot()}
        figures["spectrum"] = heads.copying.plot(first)
        if heads.induction_test:
            feeds = [(feed.writer, head) for head, feed in heads.induction_heads.items() if feed]
            for kind, scores in heads.composition.items():
                figures[f"{kind}-composition"] = scores.plot(marked=feeds if kind == "K" else [])
            figures["induction"] = heads.induction_test.plot(heads.probes.prefix_matching)
    return render(
        "report.html", figures, data, survey=found, findings=topics, threshold=ROLE_THRESHOLD
    )


def render(template: str, figures: dict[str, Any], data: dict[str, Any], **context: Any) -> str:
    """A page whose script draws the figures by name, and can read `data`."""
    environment = Environment(
        loader=PackageLoader("qkov.report"), autoescape=True, undefined=StrictUndefined
    )
    environment.filters |= {"quoted": quoted, "printable": printable}
    data = data | {"figures": {name: figure.to_plotly_json() for name, figure in figures.items()}}
    return environment.get_template(template).render(data=data, plotly=get_plotlyjs(), **context)


def _head_pages(model: Model, heads: HeadSurvey) -> dict[str, Any]:
    copying = heads.self_copying
    scores = {title: getattr(heads.probes, name) for name, title in SCORES.items()} | {
        "OV positivity": heads.copying.values,
        "Tokens that raise their own logit": copying.diagonal,
        f"Tokens in their own top {copying.k}": copying.top_k,
    }

    def entries(ids: torch.Tensor, values: torch.Tensor) -> list[tuple[str, float]]:
        tokens = map(quoted, model.vocabulary.tokens(ids))
        return [(t, round(value, 2)) for t, value in zip(tokens, values.tolist(), strict=True)]

    pages = {}
    for head, table in zip(model.heads, heads.skip_trigrams, strict=True):
        at = (head.layer, head.index)
        pages[str(head)] = {
            "scores": [(title, round(float(score[at]), 3)) for title, score in scores.items()],
            "spectrum": polar_points(heads.copying.eigenvalues[at]),
            "sources": entries(table.source_ids, table.scores),
            "destinations": list(map(entries, table.destination_ids, table.qk)),
            "outs": list(map(entries, table.out_ids, table.ov)),
        }
    return pages
