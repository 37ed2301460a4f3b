"""A survey as the data and figures that the page's scripts read."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import numpy as np
import plotly.graph_objects as go
import torch
from torch import Tensor

from qkov.model.head import head_name
from qkov.report.roles import roles
from qkov.report.scores import head_scores
from qkov.report.sentences import Sentence
from qkov.report.survey import HeadSurvey, Survey
from qkov.views import curves, figures
from qkov.views.page import for_page
from qkov.views.widgets import Data, graph_data, rounded

_N_NEIGHBOURS = 6


class _TokenList:
    """Tables give a token by its place in this list, so that the page spells it only once."""

    def __init__(self) -> None:
        self.places: dict[int, int] = {}

    def __call__(self, ids: Tensor) -> Any:
        places = [self.places.setdefault(i, len(self.places)) for i in ids.flatten().tolist()]
        return torch.tensor(places).view(ids.shape).tolist()


def page_data(survey: Survey, findings: dict[str, list[Sentence]]) -> Data:
    tokens, direct = _TokenList(), survey.bigrams
    data: Data = {
        "findings": {topic: [s.parts for s in sentences] for topic, sentences in findings.items()},
        "direct": _rows(tokens(direct.row_ids), tokens(direct.ids), rounded(direct.values, 1)),
        "texts": [asdict(reading) for reading in survey.readings],
        "heads": {},
    }
    if heads := survey.heads:
        composition = {kind: scores.values for kind, scores in heads.composition.items()}
        data["graph"] = graph_data(composition, heads.composition["K"].baseline)
        data["heads"] = _head_pages(survey, heads, tokens)
        data["scores"] = {
            name: vars(score) | {"values": rounded(score.values)}
            for name, score in head_scores(heads).items()
        }
    return data | {"tokens": list(map(for_page, survey.model.vocabulary.tokens(tokens.places)))}


def page_figures(survey: Survey) -> dict[str, go.Figure]:
    """The page fills those that follow the reader's choices with other numbers."""
    drawn: dict[str, go.Figure] = {}
    if heads := survey.heads:
        names = [str(head) for head in survey.model.heads]
        drawn |= {
            "map": heads.probes.plot(),
            "scatter": figures.head_scatter(names, "All heads"),
            "spectrum": heads.copying.plot(names[0]),
            "offsets": heads.induction.preferences.plot(names[0]),
            "predicted-induction": figures.head_scatter(names, "Induction heads"),
            "predicted-previous": figures.head_scatter(names, "Previous-token heads"),
        }
        if heads.induction_test:
            drawn["induction-test"] = heads.induction_test.plot(heads.probes.prefix_matching)
    if terms := survey.terms:
        by_order, by_layer = terms.reductions.tolist(), terms.layer_last.tolist()
        drawn["orders"] = curves.columns(
            range(len(by_order)), by_order, "Loss reduction by order", ("heads on the path", "nats")
        )
        drawn["layers"] = curves.columns(
            range(len(by_layer)), by_layer, "Loss reduction by layer", ("layer", "nats")
        )
    if history := survey.history:
        drawn |= {name: history.plot(name) for name in ("loss", "in_context", "prefix_matching")}
    return drawn


def _head_pages(survey: Survey, heads: HeadSurvey, tokens: _TokenList) -> Data:
    scores = torch.stack([each.values for each in heads.composition.values()], dim=-1).cpu()

    def neighbours(edges: Tensor) -> list[Any]:
        values, places = edges.flatten().topk(min(_N_NEIGHBOURS, edges.numel()))
        # torch.unravel_index would import SymPy, which takes half a second.
        ends = np.stack(np.unravel_index(places.numpy(), edges.shape), axis=1).tolist()
        return [
            (head_name(layer, index), list(heads.composition)[kind], score)
            for (layer, index, kind), score in zip(ends, rounded(values), strict=True)
            if score > heads.composition["K"].baseline
        ]

    pages = {}
    for head, table, svd in zip(
        survey.model.heads, heads.skip_trigrams, heads.directions, strict=True
    ):
        at, n = (head.layer, head.index), len(svd.left)
        pages[str(head)] = {
            "roles": [(name, evidence.parts) for name, evidence in roles(head, heads)],
            "notes": {"trigrams": " ".join(table.notes()), "directions": " ".join(svd.notes())},
            "spectrum": figures.polar_points(heads.copying.eigenvalues[at]),
            "offsets": rounded(heads.induction.preferences.values[at]),
            "writers": neighbours(scores[:, :, *at]),
            "readers": neighbours(scores[at]),
            "trigrams": _rows(
                *(tokens(table.source_ids), rounded(table.scores, 1)),
                *(tokens(table.destination_ids), rounded(table.qk, 1)),
                *(tokens(table.out_ids), rounded(table.ov, 1)),
            ),
            "directions": _rows(
                [f"{i} {sign}" for i in range(n) for sign in "+−"],
                rounded(svd.values[:n].repeat_interleave(2), 2),
                *(tokens(ids.flatten(0, 1)) for ids in (svd.left_ids, svd.right_ids)),
            ),
        }
    return pages


def _rows(*columns: Iterable[Any]) -> list[tuple[Any, ...]]:
    return list(zip(*columns, strict=True))
