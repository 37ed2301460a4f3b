"""Cutting the edge from one head's output to a later head's queries, keys or values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from qkov.activations.cuts import Cut, hooks_for
from qkov.activations.probes import probe_on
from qkov.activations.repeats import Repeats, repeated_tokens
from qkov.activations.totals import mean_over_tokens
from qkov.circuits.composition import KINDS
from qkov.errors import InputError, check_choice
from qkov.model.head import Head, HeadLike
from qkov.model.hooks import Hooks
from qkov.model.loss import summed_loss
from qkov.model.model import Model, analysis
from qkov.results import Result, result
from qkov.text.batch import Batch, Texts
from qkov.views.table import Table

Edge = tuple[HeadLike, HeadLike, str]


@result
class EdgeCuts(Result):
    """Each pair of values is before and after the cuts."""

    edges: str
    loss: float
    loss_after: float
    prefix_matching: dict[str, tuple[float, float]]  # of each reader
    repeats: Repeats
    seed: int
    used_text: bool

    def table(self) -> Table:
        measures = {"loss": (self.loss, self.loss_after)}
        measures |= {f"prefix matching of {h}": pair for h, pair in self.prefix_matching.items()}
        rows = [(name, before, after, after - before) for name, (before, after) in measures.items()]
        return Table.of_rows(
            f"Cutting {self.edges}", ["measure", "before", "after", "change"], rows
        )

    def notes(self) -> list[str]:
        loss = "the given text" if self.used_text else "the same samples"
        return [
            f"Prefix matching is on {self.repeats.describe()}, and the loss on {loss}.",
            "A reader's norm keeps the scale of the whole stream. All that follows is recomputed.",
        ]


@analysis
def cut_edges(
    model: Model,
    edges: Edge | Sequence[Edge],
    text: Texts | None = None,
    *,
    seed: int = 0,
    bos: bool = True,
) -> EdgeCuts:
    """Cut edges such as ("4.11", "5.5", "K") together, and measure loss and prefix matching."""
    cuts = _parse(model, edges)
    repeats = repeated_tokens(model, seed=seed)

    def losses(batch: Batch) -> Tensor:
        passes = map(model.forward, [Hooks(), hooks_for(model, cuts)])
        return summed_loss(model.forward(), torch.stack([f(batch.ids) for f in passes]), batch)

    means, _ = mean_over_tokens(
        model, repeats.ids if text is None else text, losses, (2,), "Cutting", bos=bos
    )
    readers = model.head_set([cut.readers[0] for cut in cuts])
    before, after = (
        _prefix_matching(model, repeats, hooks_for(model, c), readers) for c in ([], cuts)
    )
    return EdgeCuts(
        edges=", ".join(f"{w} → {c.readers[0]} ({c.kind})" for c in cuts for w in c.writers),
        loss=float(means[0]),
        loss_after=float(means[1]),
        prefix_matching={str(h): (b, a) for h, b, a in zip(readers, before, after, strict=True)},
        repeats=repeats,
        seed=seed,
        used_text=text is not None,
    )


class KeyCutter:
    """Prefix matching with one K edge cut, for many edges. It reuses the pass of its `probes`."""

    def __init__(self, model: Model, seed: int) -> None:
        self._model, hooks = model, Hooks()
        self._resid = hooks.record("resid", model.layers)
        self._writing = {site: hooks.record(site, model.layers) for site in ("z", "attn_out_scale")}
        self.probes = probe_on(model, repeated_tokens(model, seed=seed), seed, hooks)

    def __call__(self, writer: Head, reader: Head) -> float:
        hooks = hooks_for(self._model, [Cut("K", [writer], [reader])])
        patterns = hooks.record("pattern", [reader.layer])
        for site, recorded in self._writing.items():
            hooks(site, writer.layer, recorded[writer.layer])
        forward = self._model.forward(hooks)
        forward.attend(*forward.project(self._resid[reader.layer], reader.layer), reader.layer)
        return _score(self.probes.repeats, patterns[reader.layer], reader)


def _prefix_matching(
    model: Model, repeats: Repeats, hooks: Hooks, heads: list[Head]
) -> list[float]:
    patterns = hooks.record("pattern", {head.layer for head in heads})
    forward = model.forward(hooks)
    forward.layers(forward.embed(repeats.ids), 0, heads[-1].layer + 1)
    return [_score(repeats, patterns[head.layer], head) for head in heads]


def _score(repeats: Repeats, pattern: Float[Tensor, "sample head pos pos"], head: Head) -> float:
    return float(repeats.attention_after_copies(pattern, shift=1)[head.index])


def _parse(model: Model, edges: Iterable[Any]) -> list[Cut]:
    writers: defaultdict[tuple[Head, str], list[HeadLike]] = defaultdict(list)
    edges = list(edges)
    is_one_edge = not edges or isinstance(edges[-1], str)
    for edge in [edges] if is_one_edge else edges:
        if not isinstance(edge, tuple | list) or len(edge) != 3:
            raise InputError(f'An edge is written ("4.11", "5.5", "K"), got {edge!r}.')
        writer, reader, kind = model.head(edge[0]), model.head(edge[1]), edge[2]
        check_choice("The kind of edge", kind, KINDS)
        if reader.layer <= writer.layer:
            raise InputError(
                f"There is no edge from {writer} to {reader}: the reader must be later."
            )
        writers[reader, kind].append(writer)
    return [Cut(kind, model.head_set(heads), [reader]) for (reader, kind), heads in writers.items()]
