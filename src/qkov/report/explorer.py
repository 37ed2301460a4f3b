"""The report: one page that needs no network, as a file or in a notebook."""

from __future__ import annotations

import os
from collections.abc import Container, Iterable
from pathlib import Path

from qkov.circuits.frequencies import FrequencySource
from qkov.errors import check_choice
from qkov.files import replacing
from qkov.model.head import HeadLike
from qkov.model.model import Model, analysis
from qkov.report.contents import page_data, page_figures
from qkov.report.findings import findings
from qkov.report.survey import ROLE_THRESHOLD, Survey, ranked, survey
from qkov.text.batch import Text
from qkov.views.page import View, render
from qkov.views.widgets import Data

_LEAST_BYTES = 5_000_000  # Plotly's share of the page
_WITHOUT_PLOTS = {"findings", "composition", "texts", "direct"}
_CHOICES = {"map": "prefix_matching", "x": "positivity", "y": "prefix_matching"}
_CHOICES |= {"kind": "K", "text": "0", "mode": "raw"}


class Explorer:
    """Made by `qkov.explore`. A notebook shows all of it."""

    def __init__(self, found: Survey) -> None:
        self._survey, topics = found, findings(found)
        self._data, self._figures = page_data(found, topics), page_figures(found)
        self.findings = [str(sentence) for sentences in topics.values() for sentence in sentences]

    @property
    def sections(self) -> dict[str, str]:
        """The title of each that this model has, by name."""
        found = self._survey
        sections = [
            ("findings", "Findings", True),
            ("heads", "All heads", found.heads),
            ("head", "One head", found.heads),
            ("composition", "Composition", len(found.model.layers) > 1),
            ("texts", "On text", True),
            ("induction", "Predicted and measured", found.heads),
            ("terms", "Term importance", found.terms),
            ("training", "Training", found.history),
            ("direct", "Direct path", True),
        ]
        return {name: title for name, title, is_there in sections if is_there}

    def view(self, *sections: str, head: HeadLike | None = None) -> View:
        """The named sections, or all, with one head open: by default the best induction head."""
        for name in sections:
            check_choice("The section", name, self.sections)
        model, heads, initial = self._survey.model, self._survey.heads, dict(_CHOICES)
        if head is not None:
            initial["head"] = str(model.head(head))
        elif heads:
            initial["head"] = str([*heads.induction_heads, *ranked(model, heads.copying.values)][0])
        shown = {name: self.sections[name] for name in sections or self.sections}
        return render(
            "report/templates/report.html",
            f"The circuits of {model.name}",
            self._data_for(shown) | {"initial": initial},
            self._figures if shown.keys() - _WITHOUT_PLOTS else None,
            survey=self._survey,
            sections=shown,
            threshold=ROLE_THRESHOLD,
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        self.view().save(path)

    def _data_for(self, shown: Container[str]) -> Data:
        """Without the bulky parts of other sections, which would swell a notebook."""
        data = dict(self._data)
        if "texts" not in shown:
            del data["texts"]
        if "head" not in shown:
            data["heads"] = {head: {"roles": page["roles"]} for head, page in data["heads"].items()}
        return data

    def __repr__(self) -> str:
        return "\n".join(self.findings)

    def _repr_html_(self) -> str:
        return self.view()._repr_html_()


@analysis
def explore(
    model: Model,
    *,
    texts: str | Iterable[Text] = (),
    corpus: FrequencySource = None,
    vocab_limit: int | None = None,
    seed: int = 0,
) -> Explorer:
    """Run the report's analyses. It shows attention on each text, and explains what follows it.

    Token tables cover the `vocab_limit` most common tokens, by default as many as stay quick.
    """
    listed = [texts] if isinstance(texts, str) else texts
    return Explorer(survey(model, listed, corpus, vocab_limit, seed))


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
    """Write what `explore` gives, and return its findings. A bad path fails before any work."""
    with replacing(Path(path), _LEAST_BYTES) as file:
        explorer = explore(model, texts=texts, corpus=corpus, vocab_limit=vocab_limit, seed=seed)
        file.write(explorer.view().html.encode())
    return explorer.findings
