"""The data of the views that the page's own scripts draw: attention, paths and composition."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Mapping, Sequence
from math import isqrt
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from qkov.text.token import Token
from qkov.views.page import View, for_page, render

MOST_WEIGHTS = 2_400_000  # of attention in one page; each takes under three bytes
_MOST_EDGES, _EDGES_OF_EACH = 600, 5

Data = dict[str, Any]


def widget(kind: str, title: str, data: Data) -> View:
    return render("views/web/widget.html", title, {"widget": data}, kind=kind)


def n_tokens_shown(n_heads: int, n_weights: int = MOST_WEIGHTS) -> int:
    return max(2, isqrt(2 * n_weights // max(1, n_heads)))


def attention_data(
    tokens: Sequence[Token],
    heads: Sequence[str],
    patterns: Float[Tensor, "head query key"],
    value_norms: Float[Tensor, "head key"],
    effects: Float[Tensor, "head query"],
) -> Data:
    """The tensors may cover only the first tokens. A pattern is its lower triangle, in 16 bits."""
    n = patterns.shape[1]
    rows, columns = torch.tril_indices(n, n)
    weights = (patterns[:, rows, columns].cpu() * 65535).round().numpy().astype("<u2")
    return {
        "tokens": [for_page(token) for token in tokens[:n]],
        "length": len(tokens),
        "heads": {
            head: {
                "weights": b64encode(weights[i].tobytes()).decode(),
                "norms": rounded(value_norms[i]),
                "effects": rounded(effects[i]),
            }
            for i, head in enumerate(heads)
        },
    }


def graph_data(
    scores: Mapping[str, Float[Tensor, "layer head layer head"]], baseline: float
) -> Data:
    """By kind, the strongest edges and each head's own strongest, as [writer, reader, score]."""
    n_layers, n_heads = next(iter(scores.values())).shape[:2]

    def edges(values: Tensor) -> list[Any]:
        values = values.cpu().view(n_layers * n_heads, n_layers * n_heads)
        is_kept = values >= values.flatten().topk(min(_MOST_EDGES, values.numel())).values[-1]
        for dim in (0, 1):
            is_kept.scatter_(dim, values.topk(min(_EDGES_OF_EACH, len(values)), dim).indices, True)
        is_kept &= values > 0
        ends = zip(is_kept.nonzero().tolist(), rounded(values[is_kept]), strict=True)
        return sorted(([*pair, score] for pair, score in ends), key=lambda edge: -edge[2])

    by_kind = {kind: edges(values) for kind, values in scores.items()}
    return {
        "layers": n_layers,
        "heads": n_heads,
        "baseline": baseline,
        "edges": by_kind,
        "complete": _MOST_EDGES,
        "own": _EDGES_OF_EACH,
    }


def rounded(values: Tensor, decimals: int = 4) -> Any:
    """As nested lists that JSON writes briefly."""
    return values.double().round(decimals=decimals).tolist()
