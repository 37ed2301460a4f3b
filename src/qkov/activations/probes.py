"""What each head does on repeated random tokens: the evaluators of Olsson et al."""

from __future__ import annotations

from dataclasses import replace

import plotly.graph_objects as go
from jaxtyping import Float
from torch import Tensor

from qkov.activations.repeats import N_SAMPLES, Repeats, repeated_tokens
from qkov.circuits.copying import CopyingScores
from qkov.errors import InputError, check_choice
from qkov.linalg.products import linear
from qkov.linalg.scores import ratio
from qkov.model.hooks import Hooks
from qkov.model.model import Model, analysis
from qkov.progress import track
from qkov.results import Result, head_table, result
from qkov.text.batch import Texts
from qkov.views import figures
from qkov.views.table import Table

SCORES = {
    "prefix_matching": "Prefix matching",
    "previous_token": "Previous-token attention",
    "duplicate_token": "Duplicate-token attention",
    "copying": "Copying, measured",
}


@result
class Probes(Result):
    prefix_matching: Float[Tensor, "layer head"]
    previous_token: Float[Tensor, "layer head"]
    duplicate_token: Float[Tensor, "layer head"]
    copying: Float[Tensor, "layer head"]
    repeats: Repeats
    seed: int
    used_text: bool
    ov_positivity: Float[Tensor, "layer head"] | None = None

    def beside(self, copying: CopyingScores) -> Probes:
        """With a further column, for the copying that the weights predict."""
        return replace(self, ov_positivity=copying.values)

    def table(self) -> Table:
        scores = {name: getattr(self, name) for name in (*SCORES, "ov_positivity")}
        return head_table("Heads", **{name: s for name, s in scores.items() if s is not None})

    def summary(self, n_rows: int) -> list[Table]:
        """The heads that score highest on any of the three attention patterns."""
        table = self.table().without("layer", "index")
        rows = sorted(table.rows, key=lambda row: max(row[1:4]), reverse=True)
        return [Table.of_rows(table.title, list(table.columns), rows).top(n_rows)]

    def notes(self) -> list[str]:
        previous = " Previous-token attention is measured on the given text." * self.used_text
        return [
            f"Measured on {self.repeats.describe()}.{previous}",
            "Attention scores are shares. Measured copying runs from −1 to 1, where all of a "
            "head's boost to the sample's tokens goes to those that it attends to.",
        ]

    def plot(self, score: str = "prefix_matching") -> go.Figure:
        check_choice("The score", score, SCORES)
        values = getattr(self, score)
        # Copying has no neutral point: an indifferent head is near −1.
        limits = (
            (-1.0, max([-0.9, *values.flatten().tolist()])) if score == "copying" else (0.0, 1.0)
        )
        return figures.head_map(values, SCORES[score], limits)


@analysis
def probe_heads(
    model: Model,
    text: Texts | None = None,
    *,
    period: int | None = None,
    n_repeats: int | None = None,
    n_samples: int = N_SAMPLES,
    seed: int = 0,
    bos: bool = True,
) -> Probes:
    """Prefix matching, previous-token, duplicate-token and copying scores of every head.

    The previous-token score is the mean of A[i, i − 1] for i ≥ 2, on `text` if that is given.
    """
    repeats = repeated_tokens(
        model, period=period, n_repeats=n_repeats, n_samples=n_samples, seed=seed
    )
    on_text = None if text is None else _previous_token_on(model, text, bos)
    probes = probe_on(model, repeats, seed, Hooks())
    return probes if on_text is None else replace(probes, previous_token=on_text, used_text=True)


def probe_on(model: Model, repeats: Repeats, seed: int, hooks: Hooks) -> Probes:
    """The caller's hooks see the same pass."""
    prefix, previous, duplicate, copying = model.zeros(4, len(model.layers), model.config.n_heads)
    tokens = repeats.ids[:, 1 : repeats.period + 1]
    W_U = model.unembedding().columns(tokens.flatten())

    patterns, results = hooks.record("pattern", model.layers), hooks.record("z", model.layers)
    out_scales = hooks.record("attn_out_scale", model.layers)
    forward = model.forward(hooks)
    x = forward.embed(repeats.ids)
    for layer in track(model.layers, "Probing heads"):
        if layer < model.layers[-1]:
            x = forward.layer(x, layer)
        else:  # no head reads the last MLP
            forward.attention(hooks("resid", layer, x), layer)
        pattern, z = patterns.pop(layer), results.pop(layer)
        prefix[layer] = repeats.attention_after_copies(pattern, shift=1)
        duplicate[layer] = repeats.attention_after_copies(pattern, shift=0)
        previous[layer] = _to_previous(pattern).mean((0, 2))
        z = z / out_scales.pop(layer)[:, None]
        W_O_W_U = linear(model.attention(layer).W_O, W_U).unflatten(2, tokens.shape)
        copying[layer] = _copying(pattern, z @ W_O_W_U.permute(2, 0, 1, 3).contiguous())
    return Probes(
        prefix_matching=prefix,
        previous_token=previous,
        duplicate_token=duplicate,
        copying=copying,
        repeats=repeats,
        seed=seed,
        used_text=False,
    )


def _to_previous(
    pattern: Float[Tensor, "batch head pos pos"],
) -> Float[Tensor, "batch head from_2"]:
    return pattern.diagonal(-1, 2, 3)[..., 1:]


def _copying(
    pattern: Float[Tensor, "sample head pos pos"], logits: Float[Tensor, "sample head pos token"]
) -> Float[Tensor, " head"]:
    """2r − 1, with r = Σ_it A_it b_it / Σ_it b_it over positions i and the sample's tokens t.

    b is the ReLU of the head's direct logits, and A_it its attention to all copies of t.
    """
    attention = pattern[:, :, 1:, 1:].unflatten(3, (-1, logits.shape[3])).sum(3)
    boosts = logits[:, :, 1:].relu()
    total = boosts.sum((0, 2, 3))
    return ratio(2 * (attention * boosts).sum((0, 2, 3)) - total, total)


def _previous_token_on(model: Model, text: Texts, bos: bool) -> Float[Tensor, "layer head"]:
    totals, n_counted = model.zeros(len(model.layers), model.config.n_heads), 0
    for batch in model.batches(text, bos=bos):
        hooks, counts = Hooks(), batch.real[:, None, 2:]
        patterns = hooks.record("pattern", model.layers)
        forward = model.forward(hooks)
        x = forward.embed(batch.ids)
        for layer in model.layers:
            x = forward.layer(x, layer)
            totals[layer] += (_to_previous(patterns.pop(layer)) * counts).sum((0, 2))
        n_counted += int(counts.sum())
    if not n_counted:
        raise InputError("The previous-token score needs a text of at least three tokens.")
    return totals / n_counted
