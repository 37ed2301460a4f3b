"""Paths from a source, through heads, to one direction read at the last position.

With patterns and norm scales frozen, what the heads h1 → … → hk pass on from a stream x is
Σ_j a_j (x_j · w). Here a is the last row of A^hk ⋯ A^h1, each pattern divided by its norms'
scales, and w = W_OV^h1 ⋯ W_OV^hk direction. So a tail of heads is just the pair (a, w).

The search walks from the last layer to the first, and puts each head in front of each tail that it
has kept. It follows the most promising of the longer tails. For each of the others it adds what
all paths into that tail sum to, by order, to the remainder: a forward pass split by order gives
those sums without listing anything.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from qkov.activations.frozen import BIAS, Frozen
from qkov.errors import check_fits
from qkov.linalg.products import linear
from qkov.model.steps import read_heads, write_heads
from qkov.progress import track

Heads = tuple[tuple[int, int], ...]

_MIN_TAILS = 100  # followed at each layer
_TAIL_BLOCK = 128


@dataclass(frozen=True, eq=False)
class Path:
    source: str
    heads: Heads  # in the order that the signal passes them
    value: float
    by_position: Float[Tensor, " pos"]  # the value, split by where the source is


@dataclass(frozen=True, eq=False)
class _Tails:
    heads: list[Heads]
    a: Float[Tensor, "tail pos"]
    w: Float[Tensor, "tail d_model"]


def search_paths(
    frozen: Frozen, n_layers: int, direction: Float[Tensor, " d_model"], max_paths: int
) -> tuple[list[Path], Float[Tensor, "order layer head"]]:
    """Every path through one head, and the strongest `max_paths` through more.

    The tensor sums all other paths through heads, by their order and last head.
    """
    model = frozen.model
    remainder = model.zeros(n_layers + 1, n_layers, model.config.n_heads)
    at_last = model.zeros(1, len(frozen.ids))
    at_last[0, -1] = 1
    tails = _Tails([()], at_last, direction[None])
    relayed = _results_by_order(frozen, n_layers)
    paths: list[Path] = []
    for layer in track(range(n_layers - 1, -1, -1), "Searching paths"):
        step = _Step(frozen, layer, tails, relayed.pop())
        paths += step.list_paths(max_paths, remainder)
        tails = step.extend_tails(max(max_paths, _MIN_TAILS), remainder)

    longer = sorted((p for p in paths if len(p.heads) > 1), key=lambda p: -abs(p.value))
    if dropped := longer[max_paths:]:
        places = torch.tensor([(len(p.heads), *p.heads[-1]) for p in dropped], device=model.device)
        values = remainder.new_tensor([p.value for p in dropped])
        remainder.index_put_(places.unbind(1), values, accumulate=True)
    return [p for p in paths if len(p.heads) == 1] + longer[:max_paths], remainder


def _results_by_order(
    frozen: Frozen, n_layers: int
) -> list[Float[Tensor, "_order head pos d_head"]]:
    """For each layer, the parts of its heads' results that came through 1, 2, … earlier heads."""
    model, config = frozen.model, frozen.model.config
    check_fits(
        n_layers**2 // 2 * len(frozen.ids) * config.n_heads * config.d_head,
        f"The expansion of {len(frozen.ids):,} tokens",
        "Use a shorter text.",
    )
    through_heads = model.zeros(0, len(frozen.ids), config.d_model)
    results = []
    for layer in range(n_layers):
        attention = model.attention(layer)
        stream = torch.cat([frozen.sources(layer, layer)[1].sum(0, keepdim=True), through_heads])
        values = read_heads(stream / frozen("attn_scale", layer), attention.W_V)
        values[0] += attention.b_V[:, None]
        z = _attend(frozen, layer, values)
        results.append(z[1:])
        written = write_heads(z, attention.W_O)
        written[:-1] += through_heads
        through_heads = written
    return results


def _attend(
    frozen: Frozen, layer: int, values: Float[Tensor, "part head pos d_head"]
) -> Float[Tensor, "part head pos d_head"]:
    return torch.einsum("hqk,chke->chqe", frozen.written("pattern", layer), values)


class _Step:
    """Every head of one layer, in front of every tail. Tail 0 is the empty one."""

    def __init__(
        self,
        frozen: Frozen,
        layer: int,
        tails: _Tails,
        relayed: Float[Tensor, "order head pos d_head"],
    ) -> None:
        self._frozen, self._layer, self._tails = frozen, layer, tails
        self._attention = attention = frozen.model.attention(layer)
        self._names, sources = frozen.sources(layer, layer)
        self._values = read_heads(sources / frozen("attn_scale", layer), attention.W_V)
        self._values[self._names.index(BIAS)] += attention.b_V[:, None]
        self._reads = read_heads(tails.w, attention.W_O.mT).transpose(0, 1)  # [tail, head, d_head]

        z = torch.cat([_attend(frozen, layer, self._values), relayed])
        by_position = z.permute(2, 1, 0, 3).flatten(1)
        blocks = zip(tails.a.split(_TAIL_BLOCK), self._reads.split(_TAIL_BLOCK), strict=True)
        sums = torch.cat(
            [
                (linear(a, by_position).view(*r.shape[:2], len(z), -1) * r[:, :, None]).sum(3)
                for a, r in blocks
            ]
        )
        self._from_sources = sums[..., : len(sources)]  # [tail, head, source]
        self._from_heads = sums[..., len(sources) :]  # [tail, head, order − 1 of what is read]

    def list_paths(self, n_longer: int, remainder: Tensor) -> list[Path]:
        is_listed = _first_and_largest(self._from_sources.abs(), n_longer)
        self._add(remainder, (self._from_sources * ~is_listed).sum(2, keepdim=True), n_earlier=0)

        tails, heads, sources = is_listed.nonzero().unbind(1)
        carried = self._values[sources, heads] @ self._reads[tails, heads, :, None]
        by_position = self._attended(tails, heads) * carried[..., 0]
        names = [self._names[source] for source in sources.tolist()]
        values = self._from_sources[is_listed].tolist()
        return list(map(Path, names, self._longer(tails, heads), values, by_position))

    def extend_tails(self, n_longer: int, remainder: Tensor) -> _Tails:
        if self._layer == 0:
            return self._tails
        promise = self._from_heads.abs().sum(2) + self._from_sources.abs().amax(2)
        is_followed = _first_and_largest(promise, n_longer)
        self._add(remainder, self._from_heads * ~is_followed[..., None], n_earlier=1)

        tails, heads = is_followed.nonzero().unbind(1)
        a = self._attended(tails, heads) / self._frozen("attn_scale", self._layer)[:, 0]
        w = _by_head(self._reads[tails, heads], heads, self._attention.W_V.mT)
        return _Tails(
            self._tails.heads + self._longer(tails, heads),
            torch.cat([self._tails.a, a]),
            torch.cat([self._tails.w, w]),
        )

    def _add(
        self, remainder: Tensor, sums: Float[Tensor, "tail head order"], n_earlier: int
    ) -> None:
        """File sums of paths with `n_earlier`, `n_earlier` + 1, … heads before this layer's."""
        ends = [(len(heads), *heads[-1]) for heads in self._tails.heads[1:]]
        order, layer, head = sums.new_tensor(ends, dtype=torch.long).view(-1, 3, 1).unbind(1)
        orders = order + 1 + n_earlier + torch.arange(sums.shape[2], device=sums.device)
        remainder.index_put_((orders, layer, head), sums[1:].sum(1), accumulate=True)

    def _longer(self, tails: Int[Tensor, " n"], heads: Int[Tensor, " n"]) -> list[Heads]:
        pairs = zip(tails.tolist(), heads.tolist(), strict=True)
        return [((self._layer, head), *self._tails.heads[tail]) for tail, head in pairs]

    def _attended(
        self, tails: Int[Tensor, " n"], heads: Int[Tensor, " n"]
    ) -> Float[Tensor, "n pos"]:
        return _by_head(self._tails.a[tails], heads, self._frozen.written("pattern", self._layer))


def _first_and_largest(sizes: Float[Tensor, "tail *rest"], n: int) -> Bool[Tensor, "tail *rest"]:
    """Everything of the empty tail, and the n largest of the others."""
    is_chosen = torch.zeros(sizes.shape, dtype=torch.bool, device=sizes.device)
    is_chosen[0] = True
    others = sizes[1:].flatten()
    is_chosen[1:].view(-1)[others.topk(min(n, len(others))).indices] = True
    return is_chosen


def _by_head(
    rows: Float[Tensor, "n inner"],
    heads: Int[Tensor, " n"],
    matrices: Float[Tensor, "head inner out"],
) -> Float[Tensor, "n out"]:
    """Each row times its own head's matrix, without a copy of that matrix for each row."""
    products = rows.new_empty(len(rows), matrices.shape[2])
    for head, matrix in enumerate(matrices):
        products[heads == head] = rows[heads == head] @ matrix
    return products
