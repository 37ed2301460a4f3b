"""Plotly figures. Signed values use a red-blue scale centred on zero."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import plotly.graph_objects as go
from jaxtyping import Complex, Float
from torch import Tensor

from qkov.views.tokens import for_plotly, quoted

BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#8a8f98"


def head_map(
    values: Float[Tensor, "layer head"], title: str, limits: tuple[float, float] | None = None
) -> go.Figure:
    trace = _heatmap(values, limits, hovertemplate="%{y}.%{x}: %{z:.3f}<extra></extra>")
    n_layers, n_heads = values.shape
    return framed(
        [trace],
        title,
        xaxis={"title": "head", "dtick": 1 + n_heads // 17},
        yaxis={"title": "layer", "dtick": 1 + n_layers // 17, "autorange": "reversed"},
    )


def labelled_map(
    values: Float[Tensor, "row column"],
    title: str,
    rows: tuple[str, Sequence[str]],
    columns: tuple[str, Sequence[str]],
    limits: tuple[float, float] | None = None,
) -> go.Figure:
    """`rows` and `columns` are each an axis title and its labels."""
    axis = {"type": "category", "automargin": True}
    trace = _heatmap(
        values,
        limits,
        y=[for_plotly(label) for label in rows[1]],
        x=[for_plotly(label) for label in columns[1]],
        hovertemplate=f"{rows[0]} %{{y}}<br>{columns[0]} %{{x}}<br>%{{z:.3f}}<extra></extra>",
    )
    return framed(
        [trace],
        title,
        xaxis=axis | {"title": columns[0]},
        yaxis=axis | {"title": rows[0], "autorange": "reversed"},
    )


def position_labels(tokens: Sequence[str]) -> list[str]:
    return [f"{position} {quoted(token)}" for position, token in enumerate(tokens)]


def bars(labels: Sequence[str], values: Sequence[float], title: str, unit: str) -> go.Figure:
    trace = go.Bar(
        x=list(values),
        orientation="h",
        marker_color=[BLUE if value >= 0 else ORANGE for value in values],
        hovertemplate="%{x:.3f}<extra></extra>",
    )
    ticks = {"tickvals": list(range(len(labels))), "ticktext": [for_plotly(s) for s in labels]}
    return framed(
        [trace],
        title,
        xaxis={"title": unit},
        yaxis=ticks | {"autorange": "reversed", "automargin": True, "showgrid": False},
        height=140 + 22 * len(labels),
    )


def spectrum(eigenvalues: Complex[Tensor, " n"], title: str) -> go.Figure:
    """The paper's polar plot: each eigenvalue's phase, and its modulus on a log scale."""
    trace = go.Scatterpolar(
        **polar_points(eigenvalues),
        mode="markers",
        marker={"color": BLUE, "size": 6, "opacity": 0.7},
        cliponaxis=False,
        hovertemplate="modulus %{r:.3g}, phase %{theta:.0f}<extra></extra>",
    )
    angles = {"tickvals": [0, 90, 180, 270], "ticktext": ["+", "+i", "−", "−i"]}
    radii = {"type": "log", "dtick": 1, "angle": 90, "tickangle": 90, "exponentformat": "power"}
    return framed([trace], title, polar={"angularaxis": angles, "radialaxis": radii})


def polar_points(eigenvalues: Complex[Tensor, " n"]) -> dict[str, list[float]]:
    eigenvalues = eigenvalues[eigenvalues != 0]
    return {
        "r": [float(f"{r:.4g}") for r in eigenvalues.abs().tolist()],
        "theta": [round(angle, 1) for angle in eigenvalues.angle().rad2deg().tolist()],
    }


def induction_plane(
    heads: Sequence[str],
    ov: Float[Tensor, " head"],
    qk: Float[Tensor, " head"],
    title: str,
    prefix_matching: Float[Tensor, " head"] | None = None,
) -> go.Figure:
    marker: dict[str, Any] = {"size": 10, "color": BLUE, "line": {"color": GREY, "width": 1}}
    if prefix_matching is not None:
        marker |= {"color": prefix_matching.tolist(), "colorscale": "Blues", "cmin": 0, "cmax": 1}
        marker |= {
            "colorbar": {"title": {"text": "prefix matching", "side": "right"}, "thickness": 12}
        }
    trace = go.Scatter(
        x=ov.tolist(),
        y=qk.tolist(),
        customdata=list(heads),
        mode="markers",
        marker=marker,
        hovertemplate="%{customdata}: OV %{x:.2f}, QK %{y:.2f}<extra></extra>",
    )
    return framed(
        [trace],
        title,
        xaxis={"title": "OV positivity (copies)", "range": [-1.08, 1.08]},
        yaxis={"title": "QK positivity (matches)", "range": [-1.08, 1.08]},
    )


def head_scatter(heads: Sequence[str], title: str) -> go.Figure:
    """A frame for the page to fill: a trace for all heads, and one for the open head."""
    shared = {
        "hovertemplate": "%{customdata}: %{x:.3f}, %{y:.3f}<extra></extra>",
        "cliponaxis": False,
    }
    points = go.Scatter(
        customdata=list(heads),
        mode="markers",
        marker={"color": BLUE, "size": 8, "opacity": 0.6},
        **shared,
    )
    chosen = go.Scatter(
        mode="markers",
        marker={"color": ORANGE, "size": 12},
        **shared,
    )
    return framed([points, chosen], title, xaxis={"title": "x"}, yaxis={"title": "y"})


def composition_graph(
    excess: Float[Tensor, "layer head layer head"],
    title: str,
    n_edges: int,
    marked: Sequence[tuple[int, int, int, int]] = (),
) -> go.Figure:
    """Heads on a grid, joined where they most exceed the baseline, and in orange where `marked`."""
    n_layers, n_heads = excess.shape[:2]
    excess = excess.reshape(n_layers * n_heads, n_layers * n_heads)
    strengths, places = excess.flatten().topk(min(n_edges, excess.numel()))
    colours = {divmod(place, len(excess)): BLUE for place in places[strengths > 0].tolist()}
    colours |= {(a * n_heads + b, c * n_heads + d): ORANGE for a, b, c, d in marked}
    hovers: dict[int, list[str]] = {node: [] for node in range(len(excess))}
    names = ["{}.{}".format(*divmod(node, n_heads)) for node in hovers]
    lines = []
    for (writer, reader), colour in colours.items():
        strength = float(excess[writer, reader])
        share = strength / float(excess.max()) if strength > 0 else 0
        lines.append(
            go.Scatter(
                x=[writer // n_heads, reader // n_heads],
                y=[writer % n_heads, reader % n_heads],
                mode="lines",
                line={"color": colour, "width": 0.7 + 3 * share},
                opacity=0.9 if colour == ORANGE else 0.15 + 0.4 * share,
                hoverinfo="skip",
            )
        )
        for node in (writer, reader):
            hovers[node].append(f"<br>{names[writer]} → {names[reader]}: {strength:+.3f}")
    nodes = go.Scatter(
        x=[node // n_heads for node in hovers],
        y=[node % n_heads for node in hovers],
        customdata=names,
        mode="markers+text",
        text=[names[node] if edges else "" for node, edges in hovers.items()],
        textposition="top center",
        cliponaxis=False,
        textfont={"size": 11},
        marker={
            "color": ["#1d2330" if edges else "#d4d7dc" for edges in hovers.values()],
            "size": 8,
        },
        hovertext=[names[node] + "".join(edges) for node, edges in hovers.items()],
        hoverinfo="text",
    )
    plain = {"showgrid": False, "zeroline": False}
    return framed(
        [*lines, nodes],
        title,
        xaxis={"title": "layer", "dtick": 1 + n_layers // 33} | plain,
        yaxis={"title": "head", "dtick": 1 + n_heads // 17, "autorange": "reversed"} | plain,
    )


def _heatmap(values: Tensor, limits: tuple[float, float] | None, **options: Any) -> go.Heatmap:
    if limits is None:
        size = (float(values.abs().max()) if values.numel() else 0.0) or 1.0
        limits = (-size, size)
    return go.Heatmap(
        z=values.tolist(),
        zmin=limits[0],
        zmax=limits[1],
        colorscale="RdBu" if limits[0] == -limits[1] else "Blues",
        colorbar={"thickness": 12},
        **options,
    )


def framed(traces: list[Any], title: str, **layout: Any) -> go.Figure:
    shared = {
        "title": {"text": for_plotly(title), "font": {"size": 15}},
        "template": "plotly_white",
        "showlegend": False,
        "barmode": "overlay",
        "margin": {"l": 55, "r": 25, "t": 55, "b": 50},
    }
    return go.Figure(traces, shared | layout)
