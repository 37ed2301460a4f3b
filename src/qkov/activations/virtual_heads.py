"""Virtual heads: chains in which each head moves what the one before it wrote."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial, reduce
from itertools import pairwise
from math import isqrt
from operator import matmul

import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from qkov.activations.frozen import check_patterns_fit
from qkov.activations.totals import mean_over_tokens
from qkov.errors import MAX_NUMBERS, InputError, check_fits
from qkov.linalg.lowrank import LowRank
from qkov.model.embedding import EmbeddingKind
from qkov.model.head import Head, HeadLike
from qkov.model.hooks import Hooks
from qkov.model.model import Model, analysis
from qkov.model.steps import read_heads
from qkov.results import Result, pair_table, result
from qkov.text.batch import Batch, Text, Texts
from qkov.views import figures
from qkov.views.table import Table


@dataclass(frozen=True, repr=False)
class VirtualHead:
    """The norm scales between the heads, one number a position, are in neither circuit."""

    model: Model
    heads: tuple[Head, ...]

    def __str__(self) -> str:
        return " → ".join(map(str, self.heads))

    def __repr__(self) -> str:
        return f"VirtualHead({self})"

    def ov(self) -> LowRank:
        """W_OV^first ⋯ W_OV^last, [read d_model, written d_model]."""
        return reduce(matmul, (head.ov() for head in self.heads))

    def full_ov(self, *, embedding: EmbeddingKind = "raw") -> LowRank:
        """W_E W_OV^first ⋯ W_OV^last W_U, [source token, output token]."""
        return self.heads[0].between_tokens(self.ov(), embedding)

    def pattern(self, text: Text, *, bos: bool = True) -> Float[Tensor, "batch query key"]:
        """A^last ⋯ A^first."""
        addresses = [f"pattern.{head}" for head in reversed(self.heads)]
        run = self.model.run(text, keep=addresses, bos=bos)
        return reduce(matmul, (run[address] for address in addresses))


@analysis
def virtual_head(model: Model, *heads: HeadLike) -> VirtualHead:
    """Two or more heads, from the earliest layer to the latest."""
    chain = tuple(model.head(head) for head in heads)
    if len(chain) < 2 or any(first.layer >= second.layer for first, second in pairwise(chain)):
        raise InputError(
            "A virtual head takes two or more heads, each in a later layer than the one before; "
            f"got {', '.join(map(str, chain)) or 'none'}."
        )
    return VirtualHead(model, chain)


@result
class VirtualHeadEffects(Result):
    """Indexed [writer's layer, writer, reader's layer, reader]."""

    values: Float[Tensor, "layer head layer head"]
    n_tokens: int
    window: int

    def table(self) -> Table:
        return pair_table("Virtual heads by effect", logit=self.values)

    def summary(self, n_rows: int) -> list[Table]:
        return [self.table().top(n_rows, "logit", by_size=True)]

    def notes(self) -> list[str]:
        return [
            "What the reader adds directly to the true next token's centred logit by moving the "
            f"writer's output: the mean over {self.n_tokens:,} tokens, patterns and scales frozen.",
            f"Files are read in windows of up to {self.window:,} tokens.",
        ]

    def plot(self) -> go.Figure:
        rows = self.table().top(20, "logit", by_size=True).rows
        labels = [f"{writer} → {reader}" for writer, reader, _ in rows]
        return figures.bars(labels, [row[2] for row in rows], "Virtual heads by effect", "logit")


@analysis
def rank_virtual_heads(model: Model, text: Texts, *, bos: bool = True) -> VirtualHeadEffects:
    """For each pair, the mean of (A^reader out^writer W_OV^reader) · W_U[:, next token]."""
    shape = (len(model.layers), model.config.n_heads) * 2
    measure = partial(_summed_effects, model)
    room = MAX_NUMBERS // max(1, len(model.heads))  # for each head's pattern, and its output
    window = min(model.window, isqrt(room), room // model.config.d_model)
    values, n_tokens = mean_over_tokens(
        model, text, measure, shape, "Virtual heads", bos=bos, window=window
    )
    return VirtualHeadEffects(values=values, n_tokens=n_tokens, window=window)


def _summed_effects(model: Model, batch: Batch) -> Float[Tensor, "layer head layer head"]:
    n_layers, config = len(model.layers), model.config
    check_patterns_fit(model, batch.ids.shape)
    n_outputs = n_layers * config.n_heads * batch.ids.numel() * config.d_model
    check_fits(n_outputs, "The heads' outputs", "Use a shorter text.")
    hooks = Hooks()
    patterns, scales, z = (hooks.record(s, model.layers) for s in ("pattern", "attn_scale", "z"))
    out_scales = hooks.record("attn_out_scale", model.layers)
    final_scale = hooks.record("final_scale", [n_layers])
    wanted = torch.zeros_like(model.forward(hooks)(batch.ids))
    wanted[batch.predicts] = model.unembedding().columns(batch.targets).T
    wanted /= final_scale[n_layers]

    sums, outputs = model.zeros(*[n_layers, config.n_heads] * 2), list[Tensor]()
    for layer in model.layers:
        attention = model.attention(layer)
        at_queries = read_heads(wanted / out_scales[layer], attention.W_O.mT)
        at_keys = patterns[layer].mT @ at_queries / scales[layer][:, None]
        reads = _per_head(at_keys, attention.W_V.mT)
        for earlier, written in enumerate(outputs):
            sums[earlier, :, layer] = written @ reads.T
        outputs.append(_per_head(z[layer] / out_scales[layer][:, None], attention.W_O))
    return sums


def _per_head(
    x: Float[Tensor, "batch head pos d_head"], matrices: Float[Tensor, "head d_head d_model"]
) -> Float[Tensor, "head everything_else"]:
    return (x.transpose(0, 1).flatten(1, 2) @ matrices).flatten(1)
