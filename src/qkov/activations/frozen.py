"""One text's forward pass, held still so that the rest of the model is linear."""

from __future__ import annotations

import torch
from jaxtyping import Float, Int
from torch import Tensor

from qkov.errors import check_fits
from qkov.model.folding import fold_writer
from qkov.model.hooks import Hooks, layers_of
from qkov.model.model import Model

BIAS = "bias"


class Frozen:
    """The norm scales, the MLPs' outputs and any other `sites` of a run on one text.

    The run stops after `n_layers`, if that is given.
    """

    def __init__(
        self, model: Model, ids: Int[Tensor, " pos"], *sites: str, n_layers: int | None = None
    ) -> None:
        self.model, self.ids = model, ids
        if "pattern" in sites:
            check_patterns_fit(model, ids.shape)
        hooks = Hooks()
        self._recorded = {
            site: hooks.record(site, layers_of(site, model.config))
            for site in ("attn_scale", "mlp_scale", "final_scale", "mlp_out", *sites)
        }
        forward = model.forward(hooks)
        x = forward.embed(ids[None])
        self.final = (forward.resume(x, 0) if n_layers is None else forward.layers(x, 0, n_layers))[
            0
        ]

    def __call__(self, site: str, layer: int) -> Tensor:
        return self._recorded[site][layer][0]

    def sources(
        self, n_attention: int, n_mlps: int
    ) -> tuple[list[str], Float[Tensor, "source pos d_model"]]:
        """All that is in the stream but heads' outputs, after so many sublayers of each kind."""
        model = self.model
        embedding = model.weights.embedding()
        parts = {"token": embedding.W_E[self.ids]}
        if model.config.positions == "learned" and embedding.W_pos is not None:
            parts["position"] = embedding.W_pos[: len(self.ids)]
        parts[BIAS] = torch.zeros_like(parts["token"])
        for attention in model.weights.stored.attention[:n_attention]:
            if attention.b_O is not None:
                parts[BIAS] += attention.b_O.to(parts[BIAS])
        for layer in layers_of("mlp_out", model.config)[:n_mlps]:
            parts[f"mlp.{layer}"] = self("mlp_out", layer)
        return list(parts), fold_writer(torch.stack(list(parts.values())), model.config)


def check_patterns_fit(model: Model, shape: torch.Size) -> None:
    check_fits(
        len(model.layers) * model.config.n_heads * shape.numel() * shape[-1],
        f"The attention patterns of {shape[-1]:,} tokens",
        "Use a shorter text.",
    )
