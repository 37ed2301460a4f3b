"""Rerun a batch once for each head, with that head's result replaced."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from qkov.model.hooks import Hook, Hooks
from qkov.model.model import BATCH_TOKENS, Model
from qkov.processes import is_mine
from qkov.progress import track


@dataclass(frozen=True, eq=False)
class Recording:
    """A plain run: sites by layer, and the normalised final stream."""

    sites: dict[str, dict[int, Tensor]]
    final: Float[Tensor, "batch pos d_model"]

    @classmethod
    def of(cls, model: Model, ids: Int[Tensor, "batch pos"], *sites: str) -> Recording:
        hooks = Hooks()
        recorded = {site: hooks.record(site, model.layers) for site in sites}
        return cls(recorded, model.forward(hooks)(ids))


def sweep_heads(
    model: Model,
    base: Recording,
    results: Mapping[int, Float[Tensor, "#batch head #pos d_head"]],
    first_position: int = 0,
    frozen: tuple[str, ...] = (),
) -> Iterator[tuple[int, slice, Float[Tensor, "_variant batch _rerun_pos d_model"]]]:
    """Yield a layer, some of its heads, and for each the final stream from `first_position` on.

    Only what the change can reach is rerun: the later layers, from the first position at which the
    results differ. `base` needs "resid", "z" and the `frozen` sites, and "k" and "v" to start late.
    Each process gets only its share of the heads.
    """
    n_heads, (n_rows, n_positions, _) = model.config.n_heads, base.final.shape
    at_once = max(1, 2 * BATCH_TOKENS // (n_rows * (n_positions - first_position)))
    for layer in track(model.layers, "Sweeping heads"):
        z = base.sites["z"][layer]
        z, new = z[:, :, first_position:], results[layer].expand_as(z)[:, :, first_position:]
        for job, first in enumerate(range(0, n_heads, at_once), start=layer):
            if not is_mine(job):
                continue
            heads = slice(first, min(first + at_once, n_heads))
            is_swapped = torch.eye(n_heads, dtype=torch.bool, device=z.device)[heads]
            variants = torch.where(is_swapped[:, None, :, None, None], new, z)
            hooks = _rerun_hooks(
                base, model.layers[layer + 1 :], len(variants), first_position, frozen
            )
            hooks.freeze("z", {layer: variants.flatten(0, 1)})
            stream = base.sites["resid"][layer][:, first_position:].repeat(len(variants), 1, 1)
            final = model.forward(hooks, first_position).resume(stream, layer)
            yield layer, heads, final.unflatten(0, (len(variants), n_rows))


def _rerun_hooks(
    base: Recording, layers: range, n_variants: int, first_position: int, frozen: tuple[str, ...]
) -> Hooks:
    def shared(site: str, layer: int, positions: slice) -> Tensor:
        return base.sites[site][layer][:, :, positions].expand(n_variants, -1, -1, -1, -1)

    def with_earlier(site: str) -> Hook:
        return lambda x, layer: torch.cat(
            [shared(site, layer, slice(first_position)), x.unflatten(0, (n_variants, -1))], dim=3
        ).flatten(0, 1)

    hooks, later = Hooks(), slice(first_position, None)
    for site in frozen:
        hooks.freeze(site, {i: shared(site, i, later).flatten(0, 1) for i in layers})
    if first_position:
        for site in "kv":
            hooks.add(site, layers, with_earlier(site))
    return hooks
