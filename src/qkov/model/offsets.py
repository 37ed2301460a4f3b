"""Offsets: a query's position minus its key's. A range stands for the mean over its offsets."""

from qkov.errors import InputError, check_at_least
from qkov.model.config import Config

Offset = int | range

# Where a skip-trigram's source, or an induction head's target, is taken to lie.
EARLIER = range(1, 51)


def visible(offset: Offset, config: Config, layer: int) -> range:
    """Those of the offsets at which the layer can see a key. There must be one."""
    offsets = as_range(offset)
    reach = config.reach(layer)
    if offsets.start >= reach:
        limit = "a context" if reach == config.n_ctx else f"layer {layer}'s sliding window"
        raise InputError(f"Offset {offsets.start} does not fit {limit} of {reach}.")
    return range(offsets.start, min(offsets.stop, reach), offsets.step)


def check_visible(offset: Offset, config: Config, layers: range) -> None:
    """Before any work."""
    as_range(offset)
    for layer in layers:
        visible(offset, config, layer)


def as_range(offset: Offset) -> range:
    name = "The offset, the query's position minus the key's,"
    if not isinstance(offset, range):
        check_at_least(name, offset, 0)
        return range(offset, offset + 1)
    if not offset or offset.step < 0:
        raise InputError(f"A range of offsets must rise and hold at least one, got {offset}.")
    check_at_least(name, offset.start, 0)
    return offset


def describe(offset: Offset) -> str:
    offsets = as_range(offset)
    if len(offsets) == 1:
        return f"offset {offsets[0]}"
    return f"offsets {offsets[0]} to {offsets[-1]}" + f" by {offsets.step}" * (offsets.step > 1)
