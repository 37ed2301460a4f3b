"""The places where the forward pass can be read, changed or frozen."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable

from torch import Tensor

from qkov.model.config import Config

# In the order that a layer computes them.
SITES = {
    "resid": "batch pos d_model",  # entering the layer; layer n_layers is the final stream
    "attn_scale": "batch pos 1",  # what the norm divides by
    "q_scale": "batch head pos 1",  # what a QK-norm divides by, and 1 where there is none
    "q": "batch head pos d_head",  # after any QK-norm, before any rotation
    "k_scale": "batch head pos 1",
    "k": "batch head pos d_head",  # one for each query head, also where heads share them
    "v": "batch head pos d_head",
    "scores": "batch head query key",  # scaled and capped, and −∞ for keys out of sight
    "pattern": "batch head query key",
    "z": "batch head pos d_head",
    "head_out": "batch head pos d_model",  # before any norm after the sublayer
    "attn_out_scale": "batch pos 1",  # what such a norm divides by, and 1 where there is none
    "attn_out": "batch pos d_model",
    "mlp_scale": "batch pos 1",
    "mlp_pre": "batch pos d_mlp",  # the input of the activation function
    "mlp_post": "batch pos d_mlp",
    "mlp_out_scale": "batch pos 1",
    "mlp_out": "batch pos d_model",
    "final_scale": "batch pos 1",  # at layer n_layers
}

Hook = Callable[[Tensor, int], Tensor | None]
Place = tuple[str, int]


def layers_of(site: str, config: Config) -> range:
    """The layers at which a model has this site."""
    if site == "resid":
        return range(config.n_layers + 1)
    if site == "final_scale":
        return range(config.n_layers, config.n_layers + 1)
    return range(0 if site.startswith("mlp") and not config.d_mlp else config.n_layers)


class Hooks:
    """Functions of (activation, layer). One that returns a tensor replaces the activation."""

    def __init__(self) -> None:
        self._hooks: defaultdict[Place, list[Hook]] = defaultdict(list)
        self._frozen: dict[Place, Tensor] = {}

    def add(self, site: str, layers: Iterable[int], hook: Hook) -> None:
        for layer in layers:
            self._hooks[site, layer].append(hook)

    def record(self, site: str, layers: Iterable[int]) -> dict[int, Tensor]:
        """A dictionary by layer, which the pass will fill."""
        recorded: dict[int, Tensor] = {}
        self.add(site, layers, lambda x, layer: recorded.update({layer: x}))
        return recorded

    def freeze(self, site: str, values: dict[int, Tensor]) -> None:
        """Use these values by layer. The pass skips the work that would have made them."""
        self._frozen |= {(site, layer): value for layer, value in values.items()}

    def watches(self, site: str, layer: int) -> bool:
        return (site, layer) in self._hooks or (site, layer) in self._frozen

    def __call__(self, site: str, layer: int, value: Tensor | Callable[[], Tensor]) -> Tensor:
        x = self._frozen.get((site, layer))
        if x is None:
            x = value if isinstance(value, Tensor) else value()
        for hook in self._hooks.get((site, layer), ()):
            if (changed := hook(x, layer)) is not None:
                x = changed
        return x
