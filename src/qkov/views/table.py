"""A table that shows alike in a terminal, a notebook and JSON."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.columns import Columns
from rich.table import Table as RichTable
from rich.text import Text

from qkov.views.tokens import printable, shown


@dataclass(frozen=True)
class Table:
    title: str
    columns: dict[str, list[Any]]

    @classmethod
    def of_rows(cls, title: str, names: Sequence[str], rows: Iterable[Sequence[Any]]) -> Table:
        rows = list(rows)
        return cls(title, {name: [row[i] for row in rows] for i, name in enumerate(names)})

    @property
    def rows(self) -> list[tuple[Any, ...]]:
        return list(zip(*self.columns.values(), strict=True))

    def records(self) -> list[dict[str, Any]]:
        return [dict(zip(self.columns, row, strict=True)) for row in self.rows]

    def without(self, *names: str) -> Table:
        return Table(self.title, {n: c for n, c in self.columns.items() if n not in names})

    def top(self, n: int, by: str | None = None, *, by_size: bool = False) -> Table:
        """The first n rows, or those where column `by` is largest, or largest in size."""
        rows = self.rows
        if by is not None:
            at = list(self.columns).index(by)
            rows.sort(key=lambda row: abs(row[at]) if by_size else row[at], reverse=True)
        title = self.title + (f" (top {n} of {len(rows):,})" if len(rows) > n else "")
        return Table.of_rows(title, list(self.columns), rows[:n])

    def to_rich(self) -> list[Text | RichTable]:
        table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for name, cells in self.columns.items():
            is_numeric = any(type(cell) in (int, float) for cell in cells)
            table.add_column(Text(name), justify="right" if is_numeric else "left", overflow="fold")
        for row in self.rows:
            table.add_row(*map(_rich_cell, row))
        return [Text(printable(self.title), style="bold"), table]

    def to_html(self) -> str:
        def line(tag: str, cells: Iterable[Any]) -> str:
            style = 'style="white-space:pre-wrap;text-align:left"'
            inner = "".join(f"<{tag} {style}>{html.escape(shown(c))}</{tag}>" for c in cells)
            return f"<tr>{inner}</tr>"

        return (
            f"<p><b>{html.escape(self.title)}</b></p><table>"
            f"<thead>{line('th', self.columns)}</thead>"
            f"<tbody>{''.join(line('td', row) for row in self.rows)}</tbody></table>"
        )


def _rich_cell(cell: object) -> Text | Columns:
    """A list of tokens wraps between tokens, and not at the spaces inside them."""
    if isinstance(cell, list) and cell and isinstance(cell[0], str):
        return Columns([Text(shown(item), overflow="fold") for item in cell])
    return Text(shown(cell))
