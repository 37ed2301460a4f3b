"""Which heads carry the difference between a clean prompt and a corrupted one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import plotly.graph_objects as go
import torch
from jaxtyping import Float, Int
from torch import Tensor

from qkov.activations.sweep import Recording, sweep_heads
from qkov.errors import InputError
from qkov.linalg.scores import centre, ratio
from qkov.model.model import BATCH_TOKENS, Model, analysis
from qkov.results import Result, head_table, result
from qkov.text.batch import Batch, Text
from qkov.views import figures
from qkov.views.table import Table

Tokens = str | int | Tensor | Sequence[str | int]


@result
class Patching(Result):
    """Mean logit differences at the last position."""

    values: Float[Tensor, "layer head"]
    clean: float
    corrupted: float
    n_prompts: int

    @property
    def recovered(self) -> Float[Tensor, "layer head"]:
        """The share of the way from the corrupted value to the clean one."""
        gap = self.values.new_tensor(self.clean - self.corrupted)
        return ratio(self.values - self.corrupted, gap)

    def table(self) -> Table:
        return head_table(
            "Logit difference with one head restored",
            logit_difference=self.values,
            change=self.values - self.corrupted,
            recovered=self.recovered,
        )

    def summary(self, n_rows: int) -> list[Table]:
        return [self.table().without("layer", "index").top(n_rows, "change", by_size=True)]

    def notes(self) -> list[str]:
        return [
            f"The mean of {self.n_prompts} is {self.clean:.3f} on the clean prompts and "
            f"{self.corrupted:.3f} on the corrupted ones, in which each head's output is restored "
            "at every position."
        ]

    def plot(self) -> go.Figure:
        return figures.head_map(self.recovered, "Share of the logit difference recovered")


@analysis
def patch_heads(
    model: Model,
    clean: Text,
    corrupted: Text,
    answers: Tokens,
    distractors: Tokens | None = None,
    *,
    bos: bool = True,
) -> Patching:
    """logit[answer] − logit[distractor] on `corrupted`, with each head's output from `clean`.

    Give a token for each prompt, or one for all. With no distractors, the logit is centred.
    """
    good, bad = model.batch(clean, bos=bos), model.batch(corrupted, bos=bos)
    _check_paired(model, good, bad)
    n_prompts, n_positions = good.ids.shape
    directions, constants = _readout(model, answers, "answer", n_prompts)
    if distractors is not None:
        others, other_constants = _readout(model, distractors, "distractor", n_prompts)
        directions, constants = directions - others, constants - other_constants

    sums, plain = model.zeros(len(model.layers), model.config.n_heads), model.zeros(2)
    for rows in torch.arange(n_prompts).split(max(1, BATCH_TOKENS // n_positions)):
        last = good.lengths[rows] - 1
        source = Recording.of(model, good.ids[rows], "z")
        base = Recording.of(model, bad.ids[rows], "resid", "z", "k", "v")
        plain += _read(torch.stack([source.final, base.final]), last, directions[rows])
        differing = (good.ids[rows] != bad.ids[rows]).nonzero()[:, 1]
        first = int(torch.cat([differing, last]).min())
        for layer, heads, final in sweep_heads(model, base, source.sites["z"], first):
            sums[layer, heads] += _read(final, last - first, directions[rows])
    on_clean, on_corrupted = (plain / n_prompts + constants.mean()).tolist()
    return Patching(
        values=sums / n_prompts + constants.mean(),
        clean=on_clean,
        corrupted=on_corrupted,
        n_prompts=n_prompts,
    )


def _read(
    final: Float[Tensor, "variant batch pos d_model"],
    positions: Int[Tensor, " batch"],
    directions: Float[Tensor, "batch d_model"],
) -> Float[Tensor, " variant"]:
    return (final[:, torch.arange(len(positions)), positions] * directions).sum((1, 2))


def _readout(
    model: Model, tokens: Tokens, role: str, n_prompts: int
) -> tuple[Float[Tensor, "prompt d_model"], Float[Tensor, " prompt"]]:
    """The weights and bias that give each prompt's centred logit from the normalised stream."""
    listed = tokens.flatten().tolist() if isinstance(tokens, Tensor) else tokens
    listed = (
        list(listed) if isinstance(listed, Iterable) and not isinstance(listed, str) else [listed]
    )
    if len(listed) not in (1, n_prompts):
        raise InputError(f"Got {len(listed)} {role}s for {n_prompts} prompts. Give one for each.")
    ids = torch.tensor([model.vocabulary.single_id(t, role) for t in listed]).expand(n_prompts)
    unembedding = model.unembedding()
    b_U = unembedding.raw.b_U
    return unembedding.centred(ids).T, model.zeros(n_prompts) if b_U is None else centre(b_U)[ids]


def _check_paired(model: Model, clean: Batch, corrupted: Batch) -> None:
    if len(clean.ids) != len(corrupted.ids):
        raise InputError(
            f"Got {len(clean.ids)} clean prompts and {len(corrupted.ids)} corrupted ones. "
            "They go in pairs."
        )
    for pair in (clean.lengths != corrupted.lengths).nonzero()[:1, 0].tolist():
        good, bad = (batch.ids[pair, : batch.lengths[pair]] for batch in (clean, corrupted))
        raise InputError(
            f"The prompts of pair {pair} must have the same length, but the clean one has "
            f"{len(good)} tokens, {model.vocabulary.spell(good)}, and the corrupted one "
            f"{len(bad)}, {model.vocabulary.spell(bad)}."
        )
