"""Where a target token ranks among the outputs that each head gives for a source token."""

from __future__ import annotations

from functools import cache

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from qkov.errors import check_at_least
from qkov.linalg.lowrank import LowRank
from qkov.linalg.products import linear
from qkov.model.embedding import EmbeddingKind
from qkov.model.model import Model
from qkov.model.steps import per_query_head, read_heads
from qkov.progress import track

_SCREEN_STRIDE = 32  # most targets already miss the top k of every 32nd output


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
    screen = W_U.T[::_SCREEN_STRIDE].contiguous()
    for layer in track(model.layers, "Ranking outputs"):
        attention, x = model.attention(layer), embedded(model.token_vectors(embedding, layer))
        values = per_query_head(read_heads(x, attention.unshared("V")), config)
        entries[layer] = (values * read_heads(wanted, attention.W_O.mT)).sum(2)
        may_rank = entries[layer] > 0
        if len(screen) > k:  # one place to spare, as the target may be among these
            rivals = LowRank(values, read_heads(screen, attention.W_O.mT).mT).topk(k + 1)[0]
            may_rank &= entries[layer] >= rivals[..., k]
        is_target = outputs[_top(values, attention.W_O, W_U, may_rank, k)] == targets[:, None]
        ranks[layer] = is_target.int().argmax(2).where(is_target.any(2) & may_rank, k)
    return ranks, entries


def _top(
    values: Float[Tensor, "head pair d_head"],
    W_O: Float[Tensor, "head d_head d_model"],
    W_U: Float[Tensor, "d_model token"],
    is_wanted: Bool[Tensor, "head pair"],
    k: int,
) -> Int[Tensor, "head pair rank"]:
    """The wanted rows' top columns. W_O W_U repays building only for over d_head rows."""
    k = min(k, W_U.shape[1])
    top = is_wanted.new_zeros(*is_wanted.shape, k, dtype=torch.long)
    has_many = is_wanted.sum(1) > values.shape[2]
    if (few := is_wanted & ~has_many[:, None]).any():
        top[few] = LowRank((values @ W_O)[few], W_U).topk(k)[1]
    for head in has_many.nonzero()[:, 0].tolist():
        rows = is_wanted[head]
        top[head, rows] = LowRank(values[head, rows], linear(W_O[head], W_U)).topk(k)[1]
    return top
