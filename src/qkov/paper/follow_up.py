"""Induction heads bring in-context learning."""

from __future__ import annotations

import plotly.graph_objects as go
from jaxtyping import Int
from torch import Tensor

from qkov.activations.probes import probe_heads
from qkov.model.model import Model
from qkov.paper.claim import Claim, Section, share
from qkov.report.survey import ranked
from qkov.training.history import History
from qkov.training.in_context import in_context_learning
from qkov.views import curves

_INDUCTION = 0.2  # prefix matching from which a head is ablated; the others are near 0.03


def section(
    model: Model,
    history: History,
    one_layer: History,
    smeared: Model,
    held_out: Int[Tensor, "window pos"],
    seed: int,
) -> Section:
    """Both histories have the same steps. With no phase change, there is no gain to speak of."""
    start = history.steps.index(history.phase_change[0]) if history.phase_change else -1
    gain, one_layer_gain = (
        h.in_context[start].score - h.in_context[-1].score for h in (history, one_layer)
    )
    heads = ranked(model, history.prefix_matching[-1], _INDUCTION)
    lost = in_context_learning(model, held_out, ablate=heads).score - history.in_context[-1].score
    claims = [
        Claim(
            "In-context learning improves as induction heads form",
            "gain in the score since the phase change began, in nats",
            "about 0.25",
            gain,
            "at least",
            0.1,
        ),
        Claim(
            "It does not improve in one layer",
            "one layer's gain over the same steps, as a share of two layers'",
            "no gain",
            share(one_layer_gain, gain, otherwise=1.0),
            "below",
            0.5,
        ),
        Claim(
            "Induction heads carry it",
            f"share of the gain lost by ablating {', '.join(map(str, heads)) or 'no head'}",
            "nearly all",
            share(lost, gain, otherwise=0.0),
            "above",
            0.5,
        ),
        Claim(
            "Smeared keys give one layer an induction head",
            "best prefix matching",
            "yes",
            float(probe_heads(smeared, seed=seed).prefix_matching.max()),
            "at least",
            0.6,
        ),
    ]
    tables = {"two layers": history.table().columns, "one layer": one_layer.table().columns}

    def both(column: str, title: str) -> go.Figure:
        series = {name: table[column] for name, table in tables.items()}
        errors = {name: table["standard_error"] for name, table in tables.items()}
        return curves.lines(
            history.steps,
            series,
            title,
            ("step", ""),
            errors=errors if column == "in_context" else None,
            band=history.phase_change,
        )

    return Section(
        "In-context learning",
        "Olsson et al. found that induction heads form in a short phase of training, and that "
        "the use of context grows with them. " + " ".join(history.notes()[:2]),
        claims,
        [
            (both("prefix_matching", "Best prefix matching"), "The phase change is shaded."),
            (
                both("in_context", "In-context learning score"),
                "Lower is better. Bars are standard errors.",
            ),
            (both("loss", "Held-out loss"), "The models part as the induction heads form."),
            (
                history.plot("qk_trace"),
                "From weights: how far keys match through previous-token heads.",
            ),
            (history.plot("loss_by_position"), "Two layers, at four points of training."),
            (
                history.plot("pca"),
                "The two-layer model's path through the space of per-token losses.",
            ),
        ],
    )
