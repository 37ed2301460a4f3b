"""A claim, and a table of them."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import Literal

import plotly.graph_objects as go

from qkov.results import Result, result
from qkov.views.table import Table

_COMPARISONS = {
    "at least": operator.ge,
    "at most": operator.le,
    "above": operator.gt,
    "below": operator.lt,
}


@dataclass(frozen=True)
class Claim:
    claim: str
    measure: str  # what `measured` is
    paper: str  # the paper's own figure
    measured: float
    comparison: Literal["at least", "at most", "above", "below"]
    threshold: float

    @property
    def holds(self) -> bool:
        return bool(_COMPARISONS[self.comparison](self.measured, self.threshold))


@dataclass(frozen=True)
class Section:
    title: str
    introduction: str
    claims: list[Claim]
    figures: list[tuple[go.Figure, str]] = field(default_factory=list)  # with captions
    tables: list[Table] = field(default_factory=list)


@result
class Reproduction(Result):
    sections: list[Section]
    seed: int

    @property
    def claims(self) -> list[Claim]:
        return [claim for section in self.sections for claim in section.claims]

    @property
    def holds(self) -> bool:
        return all(claim.holds for claim in self.claims)

    def table(self) -> Table:
        names = ["claim", "measure", "paper", "measured", "comparison", "threshold", "holds"]
        rows = ([getattr(claim, name) for name in names] for claim in self.claims)
        return Table.of_rows("The papers' claims", names, rows)

    def summary(self, n_rows: int) -> list[Table]:
        return [verdicts(section.title, section.claims) for section in self.sections]

    def notes(self) -> list[str]:
        n_holding = sum(claim.holds for claim in self.claims)
        return [f"{n_holding} of {len(self.claims)} claims hold (seed {self.seed})."]


def verdicts(title: str, claims: list[Claim]) -> Table:
    rows = (
        (
            f"{c.claim}: {c.measure}",
            c.paper,
            f"{c.measured:.3g}",
            f"{c.comparison} {c.threshold:g}",
            "holds" if c.holds else "FAILS",
        )
        for c in claims
    )
    return Table.of_rows(title, ["claim", "paper", "ours", "threshold", "verdict"], rows)


def share(part: float, whole: float, otherwise: float) -> float:
    """part / whole. Where there is no whole, `otherwise` is a value that fails the claim."""
    return part / whole if whole > 1e-6 else otherwise
