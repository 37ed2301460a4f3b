"""A config's rotary settings, as frequencies."""

import math
from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from qkov.errors import LoadError
from qkov.loading.settings import Settings
from qkov.model.rotary import Rotary, geometric_frequencies

_ORIGINAL = "original_max_position_embeddings"
_BASE = 10_000.0

Frequencies = Float[Tensor, " pair"]


def rotary_settings(
    settings: Settings,
    base_key: str = "rope_theta",
    share_key: str = "partial_rotary_factor",
    default_share: float = 1.0,
) -> dict[str, Any]:
    """From the one dictionary of new configs, or the separate keys of old ones."""
    given = settings.section("rope_scaling") or settings.section("rope_parameters")
    older = {
        "rope_theta": settings.values.get(base_key),
        "partial_rotary_factor": settings.get(share_key, default_share),
    }
    is_scaled = given.get("rope_type", given.get("type")) in ("llama3", "yarn", "longrope", "su")
    original = settings.values.get(_ORIGINAL) if is_scaled else None
    return older | given | ({_ORIGINAL: original} if original else {})


def read_rotary(values: dict[str, Any], d_head: int, n_ctx: int, *, is_whole: bool) -> Rotary:
    """`is_whole` is for families that can only rotate all of a head."""
    settings = Settings(values | {"rope_type": values.get("rope_type") or values.get("type")})
    kind = settings.get("rope_type", "default")
    if kind not in _SCALINGS:
        raise settings.unsupported("rope_type", f"It implements {', '.join(_SCALINGS)}.")
    scaling, needed = _SCALINGS[kind]
    if missing := [key for key in needed if key not in settings.values]:
        raise LoadError(f"The config's rotary type {kind!r} needs {', '.join(missing)}.")
    n_rotated = int(d_head * settings.get("partial_rotary_factor", 1.0))
    if n_rotated % 2 or n_rotated > d_head or (is_whole and n_rotated < d_head):
        raise settings.unsupported("partial_rotary_factor", f"It rotates {n_rotated} of {d_head}.")

    plain = geometric_frequencies(n_rotated, settings.get("rope_theta", _BASE))
    rotary = scaling(settings, plain, n_ctx)
    for key in settings.unread - {"type"}:
        raise settings.unsupported(key, f"The rotary type {kind!r} has no such setting.")
    return rotary


def _default(settings: Settings, plain: Frequencies, n_ctx: int) -> Rotary:
    return Rotary(tuple(plain.tolist()))


def _dynamic(settings: Settings, plain: Frequencies, n_ctx: int) -> Rotary:
    """It changes nothing within the context, and no text goes beyond that."""
    settings.skip("factor", _ORIGINAL)
    return _default(settings, plain, n_ctx)


def _linear(settings: Settings, plain: Frequencies, n_ctx: int) -> Rotary:
    return Rotary(_slowed(settings, plain, torch.ones_like(plain)))


def _llama3(settings: Settings, plain: Frequencies, n_ctx: int) -> Rotary:
    """Slows the pairs that turn only a few times in the original context."""
    turns = settings.get(_ORIGINAL, n_ctx) * plain / (2 * math.pi)
    few, many = settings.get("low_freq_factor", 1.0), settings.get("high_freq_factor", 1.0)
    return Rotary(_slowed(settings, plain, (many - turns) / (many - few)))


def _yarn(settings: Settings, plain: Frequencies, n_ctx: int) -> Rotary:
    """The same idea, with a ramp over the pairs' indices, and longer queries and keys."""
    original, base = settings.get(_ORIGINAL, n_ctx), settings.get("rope_theta", _BASE)
    first, last = (
        len(plain) * math.log(original / (2 * math.pi * turns), base)
        for turns in (settings.get("beta_fast", 32.0), settings.get("beta_slow", 1.0))
    )
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    shares = (torch.arange(len(plain)) - first) / ((last - first) or 0.001)
    amplitude = 1 + 0.1 * math.log(max(1.0, settings.get("factor", 1.0)))
    return Rotary(_slowed(settings, plain, shares), settings.get("attention_factor", amplitude))


def _longrope(settings: Settings, plain: Frequencies, n_ctx: int) -> Rotary:
    """A factor for each pair, and other factors for a text longer than the original context."""
    short, long = (
        tuple((plain / torch.tensor(settings.items(key, len(plain), float))).tolist())
        for key in ("short_factor", "long_factor")
    )
    original = settings.get(_ORIGINAL, n_ctx)
    growth = max(1.0, settings.get("factor", n_ctx / original))
    amplitude = settings.get("attention_factor", math.sqrt(1 + math.log(growth, original)))
    return Rotary(short, amplitude, long, original)


def _slowed(settings: Settings, plain: Frequencies, shares: Frequencies) -> tuple[float, ...]:
    """Each frequency, its share of the way to being divided by the factor."""
    slow = plain / settings.get("factor", 1.0)
    return tuple(torch.lerp(plain, slow, shares.clamp(0, 1)).tolist())


_SCALINGS: dict[str, tuple[Callable[[Settings, Frequencies, int], Rotary], list[str]]] = {
    "default": (_default, []),
    "dynamic": (_dynamic, []),
    "linear": (_linear, ["factor"]),
    "llama3": (_llama3, ["factor", "low_freq_factor", "high_freq_factor"]),
    "yarn": (_yarn, ["factor"]),
    "longrope": (_longrope, ["short_factor", "long_factor"]),
}
