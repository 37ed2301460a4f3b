"""Why a head attends from one position to another: its score as query-side × key-side terms."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from qkov.activations.frozen import BIAS, Frozen
from qkov.errors import InputError
from qkov.linalg.products import linear
from qkov.linalg.scores import soft_cap
from qkov.model.head import Head, HeadLike, head_name
from qkov.model.model import Model, analysis
from qkov.model.steps import per_query_head, smear_keys
from qkov.results import N_SHOWN, Result, result
from qkov.text.batch import Text
from qkov.text.token import Token
from qkov.views import figures
from qkov.views.table import Table
from qkov.views.tokens import quoted

_INPUTS = ("token", "position", BIAS)  # the sources that no earlier layer computed
_SITES = ("z", "q", "k", "q_scale", "k_scale")
_COMPOSITIONS = ("none", "Q", "K", "Q and K")


@result
class ScoreExpansion(Result):
    """`raw` sums to `total`, the real scaled score. Both tensors are [query source, key source]."""

    head: str
    query: int
    key: int
    relative: bool
    total: float
    attention: float
    cap: float | None
    sources: list[str]
    raw: Float[Tensor, "source source"]
    over_other_keys: Float[Tensor, "source source"] | None  # None if there is no other key
    tokens: list[Token]

    @property
    def values(self) -> Float[Tensor, "source source"]:
        return self._shown if self.relative else self.raw

    def table(self) -> Table:
        return self._pairs(score=self.values)

    def to_dict(self) -> dict[str, Any]:
        groups = _summed(self.table(), "composition", ["score"], "")
        return super().to_dict() | {"compositions": groups.records()}

    def summary(self, n_rows: int) -> list[Table]:
        """Raw terms are mostly parts that every key shares, so people see relative ones first."""
        scores = {"raw": self.raw}
        if self.over_other_keys is not None:
            scores = {"relative": self.over_other_keys} | scores
        pairs, names = self._pairs(**scores), list(scores)
        tables = [
            pairs,
            _summed(pairs, "key_source", names, "By key-side source"),
            _summed(pairs, "query_source", names, "By query-side source"),
        ]
        return [
            *(table.top(n_rows, names[0], by_size=True) for table in tables),
            _summed(pairs, "composition", names, "By kind of composition"),
        ]

    def notes(self) -> list[str]:
        capped = f" before the soft cap of {self.cap:g}" if self.cap else ""
        return [
            f"The raw terms sum to the scaled score, {self.total:.3f}{capped}, which gives "
            f"this key {self.attention:.3f} of the attention. Norm scales are frozen.",
            "A relative term is the raw one less its mean over the other keys, bar the start. "
            "Only such differences move attention.",
        ]

    def plot(self, n_sources: int = N_SHOWN) -> go.Figure:
        """The sources with the largest terms on each side, relative where that is defined."""
        terms, n = self._shown, min(n_sources, len(self.sources))
        rows, columns = (terms.abs().amax(dim).topk(n).indices.sort().values for dim in (1, 0))
        return figures.labelled_map(
            terms[rows][:, columns],
            self._title + ("" if self.over_other_keys is None else ", relative to other keys"),
            ("query side", [self.sources[i] for i in rows.tolist()]),
            ("key side", [self.sources[i] for i in columns.tolist()]),
        )

    @property
    def _shown(self) -> Float[Tensor, "source source"]:
        return self.raw if self.over_other_keys is None else self.over_other_keys

    @property
    def _title(self) -> str:
        query, key = (f"{at}:{quoted(self.tokens[at])}" for at in (self.query, self.key))
        return f"Score of {self.head} from {query} to {key}"

    def _pairs(self, **scores: Tensor) -> Table:
        is_computed = [source not in _INPUTS for source in self.sources]
        columns: dict[str, list[Any]] = {
            "query_source": [source for source in self.sources for _ in self.sources],
            "key_source": self.sources * len(self.sources),
            **{name: terms.flatten().tolist() for name, terms in scores.items()},
            "composition": [_COMPOSITIONS[q + 2 * k] for q in is_computed for k in is_computed],
        }
        return Table(self._title, columns)


def _summed(table: Table, by: str, scores: list[str], title: str) -> Table:
    groups = dict.fromkeys(table.columns[by])
    columns: dict[str, list[Any]] = {by: list(groups)}
    for name in scores:
        sums = dict.fromkeys(groups, 0.0)
        for group, value in zip(table.columns[by], table.columns[name], strict=True):
            sums[group] += value
        columns[name] = list(sums.values())
    return Table(title, columns)


@analysis
def expand_score(
    model: Model,
    text: Text,
    head: HeadLike,
    query: int = -1,
    key: int | None = None,
    *,
    relative: bool = False,
    bos: bool = True,
) -> ScoreExpansion:
    """scale · Σ_ab q_a R(query − key) k_bᵀ, over the stream's sources a and b at each position.

    The key is by default the one that the head attends to most, apart from the start token.
    `relative` subtracts from each term its mean over the other such keys.
    """
    of, ids = model.head(head), model.one_text(text, bos=bos)
    query = model.position("The query position", query, ids)
    if key is not None and (key := model.position("The key position", key, ids)) > query:
        raise InputError(
            f"The key, {key}, comes after the query, {query}: it must be from 0 to {query}. "
            f"The tokens are {model.vocabulary.spell(ids)}."
        )
    scoring, reach = model.config.scoring[of.layer], model.config.reach(of.layer)
    earliest = max(0, query - reach + 1)
    if key is not None and key < earliest:
        raise InputError(
            f"The key, {key}, is outside the sliding window of layer {of.layer}: "
            f"it must be from {earliest} to {query}."
        )
    frozen = Frozen(model, ids, *_SITES, last=query, n_layers=of.layer + 1)
    positions = torch.arange(query + 1, device=model.device)
    smear = model.weights.attention(of.layer).smear

    def as_compared(keys: Float[Tensor, "*source pos d_head"]) -> Tensor:
        keys = smear_keys(keys[..., None, :, :], None if smear is None else smear[[of.index]])
        return scoring.rotary.turn(keys[..., 0, :, :], positions, frozen.length)

    q = scoring.rotary.turn(frozen("q", of.layer)[of.index], positions, frozen.length)
    scores = of.scale * as_compared(frozen("k", of.layer)[of.index]) @ q[-1]
    first = max(earliest, int(ids[0] == model.vocabulary.start_id))  # in sight, and no start token
    if key is None:
        key = int(scores[first:].argmax()) + first if query else 0
    others = positions[first:][positions[first:] != key]
    if relative and not len(others):
        raise InputError(
            f"A relative score needs another key from {first} to {query}, and there is none."
        )

    names, queries, keys = _split_by_source(frozen, of)
    queries = of.scale * scoring.rotary.turn(queries[:, -1], positions[-1:], frozen.length)
    keys = as_compared(keys)
    contrast = keys[:, key] - keys[:, others].mean(1)
    return ScoreExpansion(
        head=str(of),
        query=query,
        key=key,
        relative=relative,
        total=float(scores[key]),
        attention=float(soft_cap(scores[earliest:], scoring.cap).softmax(0)[key - earliest]),
        cap=scoring.cap,
        sources=names,
        raw=queries @ keys[:, key].T,
        over_other_keys=queries @ contrast.T if len(others) else None,
        tokens=model.vocabulary.tokens(frozen.ids),
    )


def _split_by_source(
    frozen: Frozen, head: Head
) -> tuple[list[str], Float[Tensor, "source pos d_head"], Float[Tensor, "source pos d_head"]]:
    """The head's queries and keys before rotation, as sums over sources."""
    attention, i = frozen.model.attention(head.layer), head.index
    W_QK = torch.cat([attention.W_Q[i], attention.W_K[i]], dim=1)
    names, sources = frozen.sources(head.layer, head.layer)
    parts = torch.cat([linear(sources, W_QK), *_read_from_heads(frozen, head.layer, W_QK)])
    parts /= frozen("attn_scale", head.layer)
    parts[names.index(BIAS)] += torch.cat([attention.b_Q[i], attention.b_K[i]])
    names += [
        head_name(layer, h) for layer in range(head.layer) for h in range(head.config.n_heads)
    ]

    if head.config.positions == "shortformer":
        # These positions join after the norm, so they meet the matrices unfolded.
        raw = [attention.raw.W_Q[i], per_query_head(attention.raw.W_K, head.config)[i]]
        W_pos = head.weights.positions(slice(len(frozen.ids)))
        parts = torch.cat([parts, W_pos[None] @ torch.cat(raw, dim=1)])
        names.append("position")
    queries, keys = parts.chunk(2, dim=2)
    return (
        names,
        queries / frozen("q_scale", head.layer)[i],
        keys / frozen("k_scale", head.layer)[i],
    )


def _read_from_heads(
    frozen: Frozen, n_layers: int, reader: Float[Tensor, "d_model out"]
) -> Iterator[Float[Tensor, "head pos out"]]:
    for layer in range(n_layers):
        yield frozen.written("z", layer) @ linear(frozen.model.attention(layer).W_O, reader)
