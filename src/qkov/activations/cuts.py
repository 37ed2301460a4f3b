"""Hooks that hide some heads' outputs from the queries, keys or values of others."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor

from qkov.model.head import Head
from qkov.model.hooks import Hooks
from qkov.model.model import Model
from qkov.model.steps import read_heads, write_heads


@dataclass(frozen=True)
class Cut:
    """The readers no longer see, on one side, what those writers wrote that are earlier.

    The reader's norms keep the scales that the whole stream gives them, so a cut removes exactly
    the writer's terms from the expansion, and rescales no others.
    """

    kind: str
    writers: Sequence[Head]
    readers: Sequence[Head]

    def add_to(self, hooks: Hooks, model: Model) -> None:
        """For one pass."""
        writers, readers = _by_layer(self.writers), _by_layer(self.readers)
        scales = hooks.record("attn_scale", readers)
        side = self.kind.lower()
        qk_scales = {} if side == "v" else hooks.record(f"{side}_scale", readers)
        results = hooks.record("z", writers)
        written: Tensor | None = None

        def collect(out_scale: Tensor, layer: int) -> None:
            nonlocal written
            heads = writers[layer]
            output = write_heads(results.pop(layer)[:, heads], model.attention(layer).W_O[heads])
            output /= out_scale
            written = output if written is None else written + output

        def remove(x: Tensor, layer: int) -> Tensor | None:
            if written is None:
                return None
            heads = readers[layer]
            weight = getattr(model.attention(layer), f"W_{self.kind}")[heads]
            read = read_heads(written / scales[layer], weight)
            x = x.clone()
            x[:, heads] -= read / qk_scales[layer][:, heads] if qk_scales else read
            return x

        hooks.add("attn_out_scale", writers, collect)
        hooks.add(side, readers, remove)


def _by_layer(heads: Iterable[Head]) -> dict[int, list[int]]:
    indices: defaultdict[int, list[int]] = defaultdict(list)
    for head in heads:
        indices[head.layer].append(head.index)
    return indices


def hooks_for(model: Model, cuts: Iterable[Cut]) -> Hooks:
    hooks = Hooks()
    for cut in cuts:
        cut.add_to(hooks, model)
    return hooks
