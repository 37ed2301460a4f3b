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
_ALWAYS_KEPT = ("attn_scale", "attn_out_scale", "mlp_scale", "final_scale", "mlp_out")


class Frozen:
    """The norm scales, the MLPs' outputs and any other `sites` of a run on one text.

    The run goes as far as position `last`, and stops after `n_layers` if that is given.
    """

    def __init__(
        self,
        model: Model,
        ids: Int[Tensor, " pos"],
        *sites: str,
        last: int | None = None,
        n_layers: int | None = None,
    ) -> None:
        self.model, self.ids = model, ids if last is None else ids[: last + 1]
        self.length = ids.new_tensor(len(ids))
        if "pattern" in sites:
            check_patterns_fit(model, self.ids.shape)
        hooks = Hooks()
        self._recorded = {
            site: hooks.record(site, layers_of(site, model.config))
            for site in (*_ALWAYS_KEPT, *sites)
        }
        forward = model.forward(hooks, lengths=self.length[None])
        x = forward.embed(self.ids[None])
        [self.final] = forward.resume(x, 0) if n_layers is None else forward.layers(x, 0, n_layers)
        self._written_biases = [
            model.attention(layer).b_O / self("attn_out_scale", layer)
            for layer in model.layers[:n_layers]
        ]

    def __call__(self, site: str, layer: int) -> Tensor:
        return self._recorded[site][layer][0]

    def written(self, site: str, layer: int) -> Tensor:
        """Patterns or results, over the scale of any norm that follows the layer's attention."""
        x = self(site, layer)
        return x / self("attn_out_scale", layer) if self.model.config.norm_after else x

    def sources(
        self, n_attention: int, n_mlps: int
    ) -> tuple[list[str], Float[Tensor, "source pos d_model"]]:
        """All that is in the stream but heads' outputs, after so many sublayers of each kind."""
        model = self.model
        parts = {"token": model.forward().embed_tokens(self.ids)}
        if model.config.positions == "learned":
            parts["position"] = model.weights.positions(slice(len(self.ids)))
        parts[BIAS] = sum(self._written_biases[:n_attention], torch.zeros_like(parts["token"]))
        for layer in layers_of("mlp_out", model.config)[:n_mlps]:
            parts[f"mlp.{layer}"] = self("mlp_out", layer)
        return list(parts), fold_writer(torch.stack(list(parts.values())), model.config)


def check_patterns_fit(model: Model, shape: torch.Size) -> None:
    check_fits(
        len(model.layers) * model.config.n_heads * shape.numel() * shape[-1],
        f"The attention patterns of {shape[-1]:,} tokens",
        "Use a shorter text.",
    )
