"""Attention on a text: where each head looks, what it finds there, and what that predicts."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from qkov.activations.frozen import Frozen
from qkov.errors import InputError
from qkov.model.head import HeadLike, head_name, parse_head
from qkov.model.model import Model, analysis
from qkov.model.steps import read_heads
from qkov.results import Result, result
from qkov.text.batch import Text
from qkov.text.token import Token
from qkov.views import figures, widgets
from qkov.views.page import View
from qkov.views.table import Table


@result
class AttentionPatterns(Result):
    """`logit_effect` is 0 at the last position, which has no next token."""

    patterns: Float[Tensor, "layer head query key"]
    value_norms: Float[Tensor, "layer head key"]
    logit_effect: Float[Tensor, "layer head query"]
    tokens: list[Token]
    heads: list[tuple[int, int]]  # those that the table lists

    @property
    def value_weighted(self) -> Float[Tensor, "layer head query key"]:
        """A_ij ‖v_j‖, which hides the positions where a head only rests."""
        return self.patterns * self.value_norms[:, :, None]

    def table(self) -> Table:
        names = ["head", "query", "token", "key", "attends_to", "attention", "weighted_key"]
        rows = [row for head in self.heads for row in self._rows(head)]
        return Table.of_rows("Attention", [*names, "next", "logit_effect"], rows)

    def summary(self, n_rows: int) -> list[Table]:
        table = self.table()
        return [table.top(n_rows, "logit_effect", by_size=True) if len(self.heads) > 1 else table]

    def notes(self) -> list[str]:
        return [
            "key gets the most attention, and weighted_key the most attention × value norm. "
            "logit_effect is what the head adds directly to the next token's centred logit."
        ]

    def plot(self, head: HeadLike | None = None, *, value_weighted: bool = False) -> go.Figure:
        at = parse_head(head or (self.heads or [(0, 0)])[0], *self.patterns.shape[:2])
        pattern = self.patterns[at] * (self.value_norms[at] if value_weighted else 1)
        labels = figures.position_labels(self.tokens)
        return figures.labelled_map(
            pattern,
            f"{'Value-weighted attention' if value_weighted else 'Attention'} of {head_name(*at)}",
            ("query", labels),
            ("key", labels),
            (0.0, float(pattern.max()) or 1.0),
        )

    def view(self) -> View:
        """The text, on which you point at a token to see where one of the listed heads looks."""
        if not self.heads:
            raise InputError("This model has no attention layers.")
        data = self.view_data(widgets.n_tokens_shown(len(self.heads)))
        best = max(self.heads, key=lambda at: float(self.logit_effect[at].abs().max()))
        return widgets.widget("attention", "Attention", data | {"first": head_name(*best)})

    def view_data(self, n_shown: int) -> widgets.Data:
        at, n = tuple(torch.tensor(self.heads).T), n_shown
        return widgets.attention_data(
            self.tokens,
            [head_name(*head) for head in self.heads],
            self.patterns[..., :n, :n][at],
            self.value_norms[..., :n][at],
            self.logit_effect[..., :n][at],
        )

    def _rows(self, head: tuple[int, int]) -> Iterable[tuple[Any, ...]]:
        attention, keys = (t.tolist() for t in self.patterns[head].max(1))
        return zip(
            [head_name(*head)] * len(keys),
            range(len(keys)),
            self.tokens,
            keys,
            [self.tokens[key] for key in keys],
            attention,
            (self.patterns[head] * self.value_norms[head]).argmax(1).tolist(),
            [*self.tokens[1:], None],
            self.logit_effect[head].tolist(),
            strict=True,
        )


@analysis
def attention_patterns(
    model: Model,
    text: Text,
    heads: HeadLike | Sequence[HeadLike] | None = None,
    *,
    bos: bool = True,
) -> AttentionPatterns:
    """Patterns, value norms and z W_O W_U[:, next token] / σ_final of every head, on one text.

    `heads` picks those that the table lists.
    """
    listed = model.heads if heads is None else model.head_set(heads)
    ids = model.one_text(text, bos=bos)
    frozen = Frozen(model, ids, "pattern", "v", "z")
    next_tokens = model.unembedding().columns(ids.roll(-1)).T
    next_tokens = next_tokens / frozen("final_scale", len(model.layers))
    next_tokens[-1] = 0
    shape = (len(model.layers), model.config.n_heads, len(ids))
    patterns, norms, effects = (
        model.zeros(*shape, len(ids)),
        model.zeros(*shape),
        model.zeros(*shape),
    )
    for layer in model.layers:
        patterns[layer] = frozen("pattern", layer)
        norms[layer] = frozen("v", layer).norm(dim=2)
        reads = read_heads(next_tokens, model.attention(layer).W_O.mT)
        effects[layer] = (frozen.written("z", layer) * reads).sum(2)
    return AttentionPatterns(
        patterns=patterns,
        value_norms=norms,
        logit_effect=effects,
        tokens=model.vocabulary.tokens(ids),
        heads=[(head.layer, head.index) for head in listed],
    )
