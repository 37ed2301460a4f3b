"""Interactive pages, which need no network in a file or in a notebook."""

from __future__ import annotations

import html
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import plotly.graph_objects as go

from qkov.files import write_whole
from qkov.text.token import Token
from qkov.views.tokens import printable


@dataclass(frozen=True, repr=False)
class View:
    """A whole HTML page. A notebook shows it in a frame of its own."""

    title: str
    html: str

    def save(self, path: str | os.PathLike[str]) -> None:
        write_whole(Path(path), self.html)

    def __repr__(self) -> str:
        return f"View({self.title!r}): show it in a notebook, or call .save(path)"

    def _repr_html_(self) -> str:
        title, page = html.escape(self.title), html.escape(self.html)
        style = "width:100%;height:600px;border:0"  # the page then sets its own height
        return f'<div><iframe title="{title}" style="{style}" srcdoc="{page}"></iframe></div>'


def render(
    template: str,
    title: str,
    data: Mapping[str, Any] | None = None,
    figures: Mapping[str, go.Figure] | None = None,
    **context: Any,
) -> View:
    """`template` is a path within the package. Its scripts can read `data`, and draw `figures`."""
    from jinja2 import Environment, PackageLoader, StrictUndefined
    from plotly.offline import get_plotlyjs

    environment = Environment(
        loader=PackageLoader("qkov", ""), autoescape=True, undefined=StrictUndefined
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters["printable"] = printable
    drawn = {name: _without_template(figure) for name, figure in (figures or {}).items()}
    page = environment.get_template(template).render(
        title=title,
        data={**(data or {}), "figures": drawn},
        plotly=get_plotlyjs() if figures else "",
        **context,
    )
    return View(title, page)


def for_page(token: Token) -> str:
    """Stray bytes become lone surrogates, which the page tells apart from any real text."""
    return token.raw.decode(errors="surrogateescape")


def _without_template(figure: go.Figure) -> dict[str, Any]:
    """The page has a theme of its own."""
    content: dict[str, Any] = figure.to_plotly_json()
    content["layout"].pop("template", None)
    return content
