"""Where a target token ranks among the outputs that each head gives for a source token."""

from __future__ import annotations

from functools import cache

import torch
from jaxtyping import Float, Int
from torch import Tensor

from qkov.errors import check_at_least
from qkov.linalg.lowrank import LowRank
from qkov.model.embedding import EmbeddingKind
from qkov.model.model import Model
from qkov.model.steps import per_query_head, read_heads
from qkov.progress import track

_HEADS_AT_ONCE = 4  # enough to repay reading W_U


def target_ranks(
    model: Model,
    sources: Int[Tensor, " pair"],
    targets: Int[Tensor, " pair"],
    outputs: Int[Tensor, " token"],
    k: int,
    embedding: EmbeddingKind,
    sign: int = 1,
) -> tuple[Int[Tensor, "layer head pair"], Float[Tensor, "layer head pair"]]:
    """Each target's rank from 0 among `outputs` in sign · W_E W_OV W_U, and its entry there.

    The rank is k for any target that is outside the top k, or whose entry is not positive.
    """
    check_at_least("k", k, 1)
    config, unembedding = model.config, model.unembedding()
    W_U, wanted = unembedding.columns(outputs), unembedding.columns(targets).T
    outputs, targets = outputs.to(model.device), targets.to(model.device)
    entries = model.zeros(config.n_layers, config.n_heads, len(sources))
    ranks = torch.full_like(entries, k, dtype=torch.long)
    embedded = cache(lambda vectors: sign * vectors(sources))
    for layer in track(model.layers, "Ranking outputs"):
        attention, x = model.attention(layer), embedded(model.token_vectors(embedding, layer))
        values = per_query_head(read_heads(x, attention.unshared("V")), config)
        entries[layer] = (values * read_heads(wanted, attention.W_O.mT)).sum(2)
        is_target = outputs[_top(values, attention.W_O, W_U, k)] == targets[:, None]
        is_ranked = is_target.any(2) & (entries[layer] > 0)
        ranks[layer] = is_target.int().argmax(2).where(is_ranked, k)
    return ranks, entries


def _top(
    values: Float[Tensor, "head pair d_head"],
    W_O: Float[Tensor, "head d_head d_model"],
    W_U: Float[Tensor, "d_model token"],
    k: int,
) -> Int[Tensor, "head pair rank"]:
    k = min(k, W_U.shape[1])
    if values.shape[1] <= values.shape[2]:  # fewer rows than the heads have dimensions
        rows = LowRank((values @ W_O).flatten(0, 1), W_U)
        return rows.topk(k)[1].view(*values.shape[:2], k)
    groups = zip(values.split(_HEADS_AT_ONCE), W_O.split(_HEADS_AT_ONCE), strict=True)
    return torch.cat([LowRank(v, read_heads(W_U.T, W.mT).mT).topk(k)[1] for v, W in groups])
