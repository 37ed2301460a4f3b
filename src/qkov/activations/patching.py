"""Which heads carry the difference between a clean prompt and a corrupted one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

import plotly.graph_objects as go
import torch
from jaxtyping import Float, Int
from torch import Tensor

from qkov.activations.sweep import Recording, sweep_heads
from qkov.errors import InputError
from qkov.linalg.scores import centre, ratio
from qkov.model.model import BATCH_TOKENS, Model, analysis
from qkov.processes import check_agreed, summed
from qkov.results import Result, head_table, result
from qkov.text.batch import Batch, Text, grouped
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
    has_distractors: bool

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
        rival = "the distractor's" if self.has_distractors else "the mean over the vocabulary"
        return [
            f"The answer's logit minus {rival}, averaged over the prompts ({self.n_prompts}), is "
            f"{self.clean:.3f} on the clean ones and {self.corrupted:.3f} on the corrupted ones, "
            "in which each head's output is restored at every position."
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
    n_prompts = len(good.ids)
    compared = [_one_each(model, answers, "answer", n_prompts)]
    if distractors is not None:
        compared.append(_one_each(model, distractors, "distractor", n_prompts))
    tokens = torch.stack(compared, dim=1).to(model.device)

    given = [ids.tolist() for ids in (good.ids, bad.ids, tokens)]
    check_agreed("model, prompts and answers", (model.fingerprint, given))
    sums, plain = model.zeros(len(model.layers), model.config.n_heads), model.zeros(2)
    for rows in _groups(model, good):
        last = good.lengths[rows] - 1
        good_ids, bad_ids = (batch.ids[rows, : int(last.max()) + 1] for batch in (good, bad))
        source = Recording.of(model, good_ids, "z")
        base = Recording.of(model, bad_ids, "resid", "z", "k", "v")
        read = _reader(model, tokens[rows])
        plain += read(_at(torch.stack([source.final, base.final]), last))
        first = int(torch.cat([(good_ids != bad_ids).nonzero()[:, 1], last]).min())
        for layer, heads, final in sweep_heads(model, base, source.sites["z"], first):
            sums[layer, heads] += read(_at(final, last - first))
    on_clean, on_corrupted = (plain / n_prompts).tolist()
    return Patching(
        values=summed(sums) / n_prompts,
        clean=on_clean,
        corrupted=on_corrupted,
        n_prompts=n_prompts,
        has_distractors=distractors is not None,
    )


def _groups(model: Model, batch: Batch) -> Iterator[slice]:
    rows = (row[:n] for row, n in zip(batch.ids, batch.lengths.tolist(), strict=True))
    start = 0
    for group in grouped(rows, BATCH_TOKENS, model.config.longest_short_text):
        yield slice(start, start := start + len(group))


def _at(
    final: Float[Tensor, "variant batch pos d_model"], positions: Int[Tensor, " batch"]
) -> Float[Tensor, "variant batch d_model"]:
    return final[:, torch.arange(len(positions)), positions]


def _reader(model: Model, tokens: Int[Tensor, "batch compared"]) -> Callable[[Tensor], Tensor]:
    """From normalised streams [variant, batch, d_model] to each variant's summed difference."""
    signs = model.zeros().new_tensor([1, -1][: tokens.shape[1]])
    if model.config.logit_cap:  # not linear, so centring takes every logit
        rows, unembed = torch.arange(len(tokens))[:, None], model.forward().unembed
        return lambda x: (centre(unembed(x))[:, rows, tokens] @ signs).sum(1)
    unembedding, ids = model.unembedding(), tokens.flatten()
    directions = (unembedding.centred(ids).unflatten(1, tokens.shape) @ signs).T
    constant = (unembedding.centred_bias(ids).view(tokens.shape) @ signs).sum()
    return lambda x: (x * directions).sum((1, 2)) + constant


def _one_each(model: Model, tokens: Tokens, role: str, n_prompts: int) -> Int[Tensor, " prompt"]:
    listed = tokens.flatten().tolist() if isinstance(tokens, Tensor) else tokens
    listed = (
        list(listed) if isinstance(listed, Iterable) and not isinstance(listed, str) else [listed]
    )
    if len(listed) not in (1, n_prompts):
        raise InputError(f"Got {len(listed)} {role}s for {n_prompts} prompts. Give one for each.")
    return torch.tensor([model.vocabulary.single_id(t, role) for t in listed]).expand(n_prompts)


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
