"""The result of a path expansion, and the ways to add it up."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any, Literal

import plotly.graph_objects as go
from jaxtyping import Float
from torch import Tensor

from qkov.activations.frozen import BIAS
from qkov.activations.path_search import Path
from qkov.errors import check_choice
from qkov.model.head import head_name
from qkov.results import N_SHOWN, Result, frame_of, result
from qkov.text.token import Token
from qkov.views import figures, widgets
from qkov.views.page import View, for_page
from qkov.views.table import Table
from qkov.views.tokens import quoted

if TYPE_CHECKING:
    import pandas

BEFORE_CAP = ", before the soft cap"
_KINDS = ("direct", "head", "virtual")  # by order: 0, 1, and more
_N_DIRECT, _N_THROUGH_HEADS = 5, 12  # paths in a diagram


@result
class Expansion(Result):
    """`paths` and `remainder` together sum to `total`, which is read off the real forward pass."""

    title: str
    unit: str
    total: float
    position: int
    target: str | None = None
    versus: str | None = None
    tokens: list[Token]
    paths: list[Path]
    remainder: Float[Tensor, "order layer head"]  # the paths not listed, by their last head

    @property
    def orders(self) -> Float[Tensor, " order"]:
        """The exact total of the paths through 0, 1, … heads."""
        totals = self._totals().sum((1, 2))
        totals[0] = sum(path.value for path in self.paths if not path.heads)
        return totals

    @property
    def direct_effects(self) -> Float[Tensor, "layer head"]:
        """What each head writes to the result itself: the sum of all paths that end in it."""
        return self._totals().sum(0)

    def table(self) -> Table:
        names = ["path", "kind", "order", self.unit, "source", "head", "position", "token"]
        paths = sorted(self.paths, key=lambda path: -abs(path.value))
        rows = [*map(self._row, paths), *self._remainder_rows()]
        return Table.of_rows(self.title, [*names, "positions"], rows)

    def to_frame(self, by: Literal["path", "component", "order"] = "path") -> pandas.DataFrame:
        """A row for each path, for the direct effect of each source and head, or for each order."""
        tables = {"path": self.table, "component": self._by_component, "order": self._by_order}
        check_choice("by", by, tables)
        return frame_of(tables[by]())

    def to_dict(self) -> dict[str, Any]:
        sums = {"components": self._by_component(), "orders": self._by_order()}
        return super().to_dict() | {name: table.records() for name, table in sums.items()}

    def summary(self, n_rows: int) -> list[Table]:
        rows = [
            (row["path"], row[self.unit], self._spelled(row["positions"]))
            for row in self.table().records()
            if row["order"] and row["kind"] != "remainder"
        ]
        return [
            self._by_component().top(n_rows, self.unit, by_size=True),
            Table.of_rows("Paths through heads", ["path", self.unit, "draws on"], rows).top(n_rows),
            self._by_order(),
        ]

    def notes(self) -> list[str]:
        notes = [
            f"The terms sum to the real value, {self.total:.3f}. Attention patterns and norm "
            "scales are frozen, an MLP's output is a source, and order counts the heads after it."
        ]
        if self.remainder.any():
            notes.append(
                "Paths through two or more heads come from a search, which can miss some. "
                "The remainder is the exact sum of those not listed."
            )
        return notes

    def plot(self, n_paths: int = N_SHOWN) -> go.Figure:
        columns = self.table().top(n_paths).columns
        return figures.bars(columns["path"], columns[self.unit], self.title, self.unit)

    def view(self) -> View:
        """The strongest paths as a diagram."""
        return widgets.widget("paths", self.title, self.view_data())

    def view_data(self) -> widgets.Data:
        """The strongest direct paths and paths through heads, and the sum of all others."""
        paths = sorted(self.paths, key=lambda path: -abs(path.value))
        shown = [path for path in paths if not path.heads][:_N_DIRECT]
        shown += [path for path in paths if path.heads][:_N_THROUGH_HEADS]
        shown = [path for path in paths if path in shown and abs(path.value) >= 0.005]
        others = float(self.orders.sum()) - sum(path.value for path in shown)
        rows = [
            *map(self._drawn, shown),
            self._drawn(Path("all other paths", (), others, self.remainder.new_zeros(1))),
        ]
        title = [self.title]
        if isinstance(self.target, Token):  # plain text and tokens, in turn
            rivals = (
                [" minus that of ", for_page(self.versus)] if isinstance(self.versus, Token) else []
            )
            title = [
                "Logit of ",
                for_page(self.target),
                *rivals,
                f" after position {self.position}" + BEFORE_CAP * self.title.endswith(BEFORE_CAP),
            ]
        return {"title": title, "total": self.total, "paths": rows}

    def _drawn(self, path: Path) -> dict[str, Any]:
        positions = [] if path.source == BIAS else _main_positions(path.by_position)
        return {
            "source": path.source,
            "position": positions[0] if positions else None,
            "token": for_page(self.tokens[positions[0]]) if positions else None,
            "heads": [head_name(*head) for head in path.heads],
            "value": path.value,
        }

    def _totals(self) -> Float[Tensor, "order layer head"]:
        sums: defaultdict[tuple[int, ...], float] = defaultdict(float)
        for path in self.paths:
            if path.heads:
                sums[len(path.heads), *path.heads[-1]] += path.value
        totals = self.remainder.clone()
        for place, value in sums.items():
            totals[place] += value
        return totals

    def _by_component(self) -> Table:
        rows = [(path.source, path.value) for path in self.paths if not path.heads]
        for layer, effects in enumerate(self.direct_effects.tolist()):
            rows += [(head_name(layer, index), effect) for index, effect in enumerate(effects)]
        return Table.of_rows(f"{self.title}: direct effects", ["component", self.unit], rows)

    def _by_order(self) -> Table:
        columns = {
            "order": list(range(len(self.remainder))),
            self.unit: self.orders.tolist(),
            "of which remainder": self.remainder.sum((1, 2)).tolist(),
        }
        return Table("Totals by number of heads", columns)

    def _row(self, path: Path) -> tuple[Any, ...]:
        heads = [head_name(*head) for head in path.heads]
        positions = [] if path.source == BIAS else _main_positions(path.by_position)
        return (
            " → ".join([path.source, *heads, self.unit]),
            BIAS if path.source == BIAS else _KINDS[min(len(heads), 2)],
            len(heads),
            path.value,
            path.source,
            heads[-1] if heads else None,
            positions[0] if positions else None,
            self.tokens[positions[0]] if positions else None,
            positions,
        )

    def _remainder_rows(self) -> list[tuple[Any, ...]]:
        rows: list[tuple[Any, ...]] = []
        values = self.remainder[self.remainder != 0].tolist()
        for (order, *last), value in zip(self.remainder.nonzero().tolist(), values, strict=True):
            head = head_name(*last)
            path = f"remainder of order {order} → {head} → {self.unit}"
            rows.append((path, "remainder", order, value, None, head, None, None, []))
        return rows

    def _spelled(self, positions: list[int]) -> str:
        return " ".join(f"{at}:{quoted(self.tokens[at])}" for at in positions)


def _main_positions(by_position: Float[Tensor, " pos"]) -> list[int]:
    """Up to three positions, largest first, each with at least a quarter of the largest's size."""
    sizes, positions = (t.tolist() for t in by_position.abs().topk(min(3, len(by_position))))
    return [at for at, size in zip(positions, sizes, strict=True) if size > sizes[0] / 4]
