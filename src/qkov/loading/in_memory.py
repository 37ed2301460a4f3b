"""A model that `transformers` or TransformerLens holds in memory, whose tensors qkov shares."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from qkov.errors import InputError, LoadError
from qkov.loading.settings import Settings

_N_WATCHED = 8


def contents(source: Any, revision: str | None) -> tuple[Settings, dict[str, Tensor]]:
    config: Any = getattr(source, "cfg", None) or getattr(source, "config", None)
    if not hasattr(config, "to_dict"):
        raise LoadError(
            f"Expected a hub id, a folder or a model in memory, got {type(source).__name__}."
        )
    if revision is not None:
        raise LoadError("A revision applies to a hub id, not to a model in memory.")
    state = source.state_dict()
    if any(tensor.is_meta for tensor in state.values()):
        raise LoadError("Some of this model's weights are not in memory. Load its folder instead.")
    return Settings(config.to_dict()), state


def watch(state: dict[str, Tensor]) -> Callable[[], None]:
    """The tensors are shared with their owner, whose next training step would change them."""
    tracked = [tensor for tensor in state.values() if not tensor.is_inference()]
    # A step through `.data` leaves the versions as they were, so a few weights are read too.
    corners = [tensor[(0,) * tensor.ndim] for tensor in state.values() if tensor.numel()]
    corners = corners[:: 1 + len(corners) // _N_WATCHED]

    def marks() -> object:
        return [tensor._version for tensor in tracked], [str(corner.item()) for corner in corners]

    at_load = marks()

    def check() -> None:
        if marks() != at_load:
            raise InputError(
                "The model in memory has changed since qkov.load, which shares its weights. "
                "Load it again, or load a copy.deepcopy of it to keep a snapshot."
            )

    return check
