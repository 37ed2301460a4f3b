"""How much of the loss the paths through 0, 1, 2, … heads account for."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import islice
from math import log

import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from qkov.activations.cuts import Cut, hooks_for
from qkov.activations.totals import mean_over_tokens
from qkov.model.forward import Forward, Stream
from qkov.model.hooks import Hooks, layers_of
from qkov.model.loss import TOKEN_BLOCK, summed_loss
from qkov.model.model import Model, analysis
from qkov.results import Result, result
from qkov.text.batch import Batch, Texts
from qkov.views import figures
from qkov.views.table import Table

ByLayer = dict[int, Tensor]


@result
class TermImportance(Result):
    """Mean losses and reductions of loss, in nats."""

    losses: Float[Tensor, " order"]  # with paths through at most 0, 1, … heads
    layer_alone: Float[Tensor, " layer"]  # gain of a layer's order-1 terms over the direct path
    layer_last: Float[Tensor, " layer"]  # their gain over it and all other order-1 terms
    loss: float  # the model's own
    loss_without_q: float  # with all Q-composition cut
    loss_without_k: float
    uniform_loss: float
    n_tokens: int
    window: int

    @property
    def reductions(self) -> Float[Tensor, " order"]:
        """Each order's gain on the one before, and order 0's on a uniform guess."""
        return -self.losses.diff(prepend=self.losses.new_tensor([self.uniform_loss]))

    def table(self) -> Table:
        columns = {"order": list(range(len(self.losses))), "loss": self.losses.tolist()}
        return Table("Loss by order of path", columns | {"reduction": self.reductions.tolist()})

    def layer_table(self) -> Table:
        columns = {
            "layer": list(range(len(self.layer_alone))),
            "added_to_direct": self.layer_alone.tolist(),
            "added_to_all_others": self.layer_last.tolist(),
        }
        return Table("Loss reduction from each layer's order-1 terms", columns)

    def to_dict(self) -> dict[str, object]:
        return super().to_dict() | {"layers": self.layer_table().records()}

    def summary(self, n_rows: int) -> list[Table]:
        cuts = [("Q", self.loss_without_q), ("K", self.loss_without_k)]
        rows = [(f"{kind}-composition", loss, loss - self.loss) for kind, loss in cuts]
        cut_table = Table.of_rows("Loss with composition cut", ["cut", "loss", "increase"], rows)
        return [self.table(), self.layer_table(), cut_table]

    def notes(self) -> list[str]:
        return [
            f"Means over {self.n_tokens:,} tokens, in windows of up to {self.window:,}. The "
            f"model's own loss is {self.loss:.3f}, and a uniform guess's {self.uniform_loss:.3f}.",
            "Orders count OV circuits, also through MLPs. Patterns are frozen, and norms and "
            "MLPs recomputed. A cut hides all heads' outputs from all queries, or all keys.",
        ]

    def plot(self) -> go.Figure:
        labels = [f"order {order}" for order in range(len(self.losses))]
        return figures.bars(labels, self.reductions.tolist(), "Loss reduction by order", "nats")


@analysis
def term_importance(model: Model, text: Texts, *, bos: bool = True) -> TermImportance:
    """The paper's algorithm: each rerun writes the attention outputs that the run before computed.

    The first writes none, and each admits paths through one more head. Text of any length is read
    a batch at a time, in windows of the context's length, or 2,048 if that is less.
    """
    n_layers = len(model.layers)
    sizes = [n_layers + 1, n_layers, n_layers, 3]
    means, n_tokens = mean_over_tokens(
        model,
        text,
        partial(_summed_losses, model),
        (sum(sizes),),
        "Term importance",
        bos=bos,
        split=True,
    )
    losses, alone, without, others = means.split(sizes)
    own, without_q, without_k = others.tolist()
    return TermImportance(
        losses=losses,
        layer_alone=losses[0] - alone,
        layer_last=without - losses[1:2],
        loss=own,
        loss_without_q=without_q,
        loss_without_k=without_k,
        uniform_loss=log(model.config.d_vocab),
        n_tokens=n_tokens,
        window=model.window,
    )


def _summed_losses(model: Model, batch: Batch) -> Float[Tensor, " variant"]:
    """A short text's variants share each reading of the unembedding."""
    streams, losses = _final_streams(model, batch), []
    while group := list(islice(streams, max(1, TOKEN_BLOCK // batch.ids.numel()))):
        losses.append(summed_loss(model.forward(), torch.stack(group), batch))
    return torch.cat(losses)


def _final_streams(model: Model, batch: Batch) -> Iterator[Stream]:
    """By order, with each layer alone, without each layer, then the model's own and with cuts."""
    embedded, real = model.forward().embed(batch.ids), Hooks()
    q, k, resid = (real.record(s, layers_of(s, model.config)) for s in ("q", "k", "resid"))
    own = model.forward(real).resume(embedded, 0)

    nothing = dict.fromkeys(model.layers, torch.zeros_like(embedded))
    outputs = order_1 = nothing
    for order in range(len(model.layers) + 1):
        hooks = Hooks()
        hooks.freeze("q", q)  # these fix the patterns, in far less memory
        hooks.freeze("k", k)
        outputs = _swap_outputs(hooks, outputs)
        start = max(order - 1, 0)  # no path has more heads than it has passed layers
        yield model.forward(hooks).resume(resid[start], start)
        order_1 = outputs if order == 0 else order_1

    yield from _changing_each_layer(model, embedded, nothing, order_1)
    yield from _changing_each_layer(model, embedded, order_1, nothing)
    yield own
    for kind in "QK":
        cut = hooks_for(model, [Cut(kind, model.heads, model.heads)])
        yield model.forward(cut).resume(embedded, 0)


def _changing_each_layer(
    model: Model, stream: Stream, usual: ByLayer, changed: ByLayer
) -> Iterator[Stream]:
    """Attention writes its usual outputs in all layers but one. Those before it are run once."""

    def writing(outputs: ByLayer) -> Forward:
        hooks = Hooks()
        hooks.freeze("attn_out", outputs)
        return model.forward(hooks)

    for layer in model.layers:
        stream = writing(usual).layer(stream, layer - 1) if layer else stream
        yield writing(usual | {layer: changed[layer]}).resume(stream, layer)


def _swap_outputs(hooks: Hooks, to_write: ByLayer) -> ByLayer:
    """Write these attention outputs. The dictionary returned will hold those computed."""
    computed = hooks.record("attn_out", to_write)
    hooks.add("attn_out", to_write, lambda _, layer: to_write[layer])
    return computed
