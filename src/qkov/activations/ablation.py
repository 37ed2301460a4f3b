"""What the loss becomes without some heads."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from math import prod
from typing import Literal, get_args

import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from qkov.activations.sweep import Recording, sweep_heads
from qkov.activations.totals import mean_over_tokens
from qkov.errors import check_choice
from qkov.model.head import Head, HeadLike
from qkov.model.hooks import Hooks
from qkov.model.loss import summed_loss, token_losses
from qkov.model.model import Model, analysis
from qkov.processes import is_first
from qkov.progress import track
from qkov.results import Result, head_table, result
from qkov.text.batch import Batch, Texts
from qkov.text.corpus import rereadable
from qkov.views import figures
from qkov.views.table import Table

Method = Literal["zero", "mean"]


@result
class _Ablation(Result):
    loss: float  # of the intact model
    method: str
    freeze_patterns: bool
    n_tokens: int

    def notes(self) -> list[str]:
        value = "zero" if self.method == "zero" else "its mean over the text"
        patterns = "frozen" if self.freeze_patterns else "recomputed"
        return [
            f"A head's output, value bias included, is set to {value}. Later patterns are "
            f"{patterns}. The intact loss is {self.loss:.3f}, over {self.n_tokens:,} tokens."
        ]


@result
class AblationSweep(_Ablation):
    values: Float[Tensor, "layer head"]  # the change in mean loss

    def table(self) -> Table:
        return head_table("Change in loss with one head ablated", change=self.values)

    def summary(self, n_rows: int) -> list[Table]:
        return [self.table().without("layer", "index").top(n_rows, "change", by_size=True)]

    def plot(self) -> go.Figure:
        return figures.head_map(self.values, self.table().title)


@result
class JointAblation(_Ablation):
    heads: str
    change: float

    def table(self) -> Table:
        row = (self.heads, self.loss, self.loss + self.change, self.change)
        return Table.of_rows(
            "Heads ablated together", ["heads", "before", "after", "change"], [row]
        )


@analysis
def ablate_heads(
    model: Model,
    text: Texts,
    *,
    method: Method = "zero",
    freeze_patterns: bool = False,
    bos: bool = True,
) -> AblationSweep:
    """The change in mean loss with each head's output, in turn, set to zero or to its mean.

    With `freeze_patterns`, later heads attend as they did, so only their values change.
    """
    text, results = _replacements(model, text, method, bos)
    frozen = ("q", "k") if freeze_patterns else ()
    forward, shape = model.forward(), (len(model.layers), model.config.n_heads)

    def losses(batch: Batch) -> Tensor:
        """The intact loss, then each change."""
        base, changes = Recording.of(model, batch.ids, "resid", "z", *frozen), model.zeros(*shape)
        intact = token_losses(forward, base.final[batch.predicts], batch.targets)
        for layer, heads, final in sweep_heads(model, base, results, frozen=frozen):
            ablated = token_losses(forward, final[:, batch.predicts], batch.targets)
            changes[layer, heads] = (ablated - intact).sum(1)
        return torch.cat([intact.sum()[None] * is_first(), changes.flatten()])

    means, n_tokens = mean_over_tokens(
        model, text, losses, (1 + prod(shape),), "Ablating", bos=bos, shares_itself=True
    )
    return AblationSweep(
        values=means[1:].view(shape),
        loss=float(means[0]),
        method=method,
        freeze_patterns=freeze_patterns,
        n_tokens=n_tokens,
    )


@analysis
def ablate(
    model: Model,
    text: Texts,
    heads: HeadLike | Iterable[HeadLike],
    *,
    method: Method = "zero",
    freeze_patterns: bool = False,
    bos: bool = True,
) -> JointAblation:
    """As `ablate_heads`, but for one set of heads at once. Heads can cover for each other."""
    chosen = model.head_set(heads)
    text, results = _replacements(model, text, method, bos)

    def losses(batch: Batch) -> Tensor:
        base = Recording.of(model, batch.ids, *("qk" if freeze_patterns else ""))
        hooks = replacing_heads(model, chosen, results)
        for site, values in base.sites.items():
            hooks.freeze(site, values)
        forward = model.forward(hooks)
        before, after = summed_loss(forward, torch.stack([base.final, forward(batch.ids)]), batch)
        return torch.stack([before, after - before])

    (loss, change), n_tokens = mean_over_tokens(model, text, losses, (2,), "Ablating", bos=bos)
    return JointAblation(
        heads=" ".join(map(str, chosen)),
        change=float(change),
        loss=float(loss),
        method=method,
        freeze_patterns=freeze_patterns,
        n_tokens=n_tokens,
    )


def replacing_heads(
    model: Model, heads: Iterable[Head], results: Mapping[int, Tensor] | None = None
) -> Hooks:
    """Hooks that set these heads' results to those given by layer, or to zero."""
    hooks, is_chosen = Hooks(), model.zeros(len(model.layers), model.config.n_heads, 1, 1).bool()
    for head in heads:
        is_chosen[head.layer, head.index] = True
    hooks.add(
        "z", model.layers, lambda z, i: torch.where(is_chosen[i], results[i] if results else 0, z)
    )
    return hooks


def _replacements(
    model: Model, text: Texts, method: Method, bos: bool
) -> tuple[Texts, dict[int, Float[Tensor, "1 head 1 d_head"]]]:
    """The text, still unread, and by layer what stands in for each head's result."""
    check_choice("The method", method, get_args(Method))
    results = model.zeros(len(model.layers), 1, model.config.n_heads, 1, model.config.d_head)
    if method == "mean":
        text, n_positions = rereadable(text), 0
        for batch in track(model.batches(text, bos=bos), "Averaging"):
            for layer, z in Recording.of(model, batch.ids, "z").sites["z"].items():
                results[layer, 0, :, 0] += z.transpose(1, 2)[batch.real].sum(0)
            n_positions += int(batch.lengths.sum())
        results /= max(n_positions, 1)
    return text, dict(enumerate(results))
