"""What each head does with an average token, which is how weights show their use of position.

A head's preference for an offset lies in the part of its queries and keys that all tokens share.
In a later layer that part comes from earlier layers, so it has to be carried up through them.
A sample of tokens goes up side by side, and none ever sees another: each head's pattern is that of
its mean query and mean key, and what it fetches is the start token's value, the mean value, or the
token's own. docs/benchmarks.md says how well this predicts real attention.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from qkov.errors import InputError
from qkov.linalg.sampling import seeded
from qkov.linalg.scores import soft_cap
from qkov.model.hooks import Hooks
from qkov.model.model import Model
from qkov.progress import track

_N_POSITIONS, _N_AT_EACH = 64, 8
# Some MLPs mark the start token with a huge vector, and may take an average token for it.
_LONGEST_MLP_OUTPUT = 5.0  # as a multiple of the stream's length


@dataclass(frozen=True, eq=False)
class MeanLayer:
    """Position 0 holds the start token, and every other the mean over tokens."""

    queries: Float[Tensor, "head pos d_head"]  # before any rotation
    keys: Float[Tensor, "head pos d_head"]
    pattern: Float[Tensor, "head pos pos"]
    in_scale: float  # of the norm before the layer's attention
    out_scale: float  # of any norm after the layer's attention


def mean_layers(model: Model, seed: int) -> Iterator[MeanLayer]:
    config, n_positions = model.config, min(_N_POSITIONS, model.config.n_ctx)
    if n_positions < 4:
        raise InputError(f"Offsets need a context of 4 or more, but this one is {n_positions}.")
    ids = sample_tokens(model, _N_AT_EACH * n_positions, seed).view(_N_AT_EACH, n_positions)
    by_position = config.positions in ("learned", "shortformer")
    ids[:, 0] = model.vocabulary.resting_id
    x = model.forward().embed(ids)
    for layer in track(model.layers, "Averaging tokens"):
        hooks = Hooks()
        patterns = hooks.record("pattern", [layer])
        scales = [hooks.record(site, [layer]) for site in ("attn_scale", "attn_out_scale")]
        forward = model.forward(hooks)
        q, k, v = forward.project(x, layer)
        mean_q, mean_k = (y.mean(0, keepdim=True) if by_position else _pooled(y) for y in (q, k))
        mean_v = _pooled(v)
        hooks.add("scores", [layer], partial(_with_own_scores, model, q, k))
        z = forward.attend(mean_q, mean_k, mean_v, layer)
        hooks.freeze("z", {layer: z + patterns[layer].diagonal(0, 2, 3)[..., None] * (v - mean_v)})
        if layer > 0:
            hooks.add("mlp_out", [layer], partial(_without_marks, x))
        x = forward.layer(x, layer)
        in_scale, out_scale = (float(scale[layer][:, 1:].mean()) for scale in scales)
        yield MeanLayer(mean_q[0], mean_k[0], patterns[layer][0], in_scale, out_scale)


def sample_tokens(model: Model, n: int, seed: int) -> Int[Tensor, " token"]:
    """Of middling frequency, and each once before any comes twice."""
    pool = model.vocabulary.middling
    order = torch.randperm(len(pool), generator=seeded(seed))
    return pool[order[torch.arange(n) % len(pool)]].to(model.device)


def _pooled(y: Float[Tensor, "sample head pos d_head"]) -> Float[Tensor, "1 head pos d_head"]:
    others = y[:, :, 1:].mean((0, 2), keepdim=True).expand(-1, -1, y.shape[2] - 1, -1)
    return torch.cat([y[:1, :, :1], others], dim=2)


def _with_own_scores(model: Model, q: Tensor, k: Tensor, scores: Tensor, layer: int) -> Tensor:
    """At offset 0 the query and the key come from the same token, and not from two average ones."""
    scoring = model.config.scoring[layer]
    own = scoring.scale * (scoring.rotary.across(q, range(1)) * k).sum(3)
    return torch.diagonal_scatter(scores, soft_cap(own, scoring.cap).mean(0, keepdim=True), 0, 2, 3)


def _without_marks(
    stream: Float[Tensor, "sample pos d_model"], out: Float[Tensor, "sample pos d_model"], _: int
) -> Float[Tensor, "sample pos d_model"]:
    is_mark: Tensor = out.norm(dim=2) > _LONGEST_MLP_OUTPUT * stream.norm(dim=2)
    is_mark[:, 0] = False
    return out * ~is_mark[..., None]
