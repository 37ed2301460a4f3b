"""Line and scatter figures."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import plotly.graph_objects as go

from qkov.views.figures import BLUE, GREY, ORANGE, framed
from qkov.views.tokens import for_plotly

_COLOURS = [BLUE, ORANGE, "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]  # Okabe and Ito's


def lines(
    x: Sequence[float],
    series: Mapping[str, Sequence[float]],
    title: str,
    axes: tuple[str, str],
    *,
    errors: Mapping[str, Sequence[float]] | None = None,
    band: tuple[float, float] | None = None,
    log_x: bool = False,
) -> go.Figure:
    """`band` shades a range of x."""
    traces = [
        go.Scatter(
            x=list(x),
            y=list(y),
            name=for_plotly(name),
            mode="lines",
            line_color=_COLOURS[i % len(_COLOURS)],
            line_dash="solid" if i < len(_COLOURS) else "dot",
            error_y={"array": list(errors[name]), "thickness": 1, "width": 0} if errors else None,
        )
        for i, (name, y) in enumerate(series.items())
    ]
    figure = framed(
        traces,
        title,
        xaxis={"title": axes[0], "type": "log" if log_x else "linear"},
        yaxis={"title": axes[1]},
        showlegend=len(traces) > 1,
        legend={"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom"},
    )
    if band:
        figure.add_vrect(*band, fillcolor=GREY, opacity=0.15, line_width=0)
    return figure


def columns(x: Sequence[Any], y: Sequence[float], title: str, axes: tuple[str, str]) -> go.Figure:
    trace = go.Bar(
        x=list(x), y=list(y), marker_color=BLUE, hovertemplate="%{x}: %{y:.3f}<extra></extra>"
    )
    ticks = {"dtick": 1 + len(x) // 13} if isinstance(x, range) else {}
    return framed([trace], title, xaxis={"title": axes[0]} | ticks, yaxis={"title": axes[1]})


def points(
    x: Sequence[float],
    y: Sequence[float],
    title: str,
    axes: tuple[str, str],
    labels: Sequence[str],
    *,
    joined: bool = False,
) -> go.Figure:
    trace = go.Scatter(
        x=list(x),
        y=list(y),
        hovertext=[for_plotly(label) for label in labels],
        mode="lines+markers" if joined else "markers",
        marker={"color": BLUE, "size": 6 if joined else 3, "opacity": 1 if joined else 0.4},
    )
    return framed([trace], title, xaxis={"title": axes[0]}, yaxis={"title": axes[1]})
