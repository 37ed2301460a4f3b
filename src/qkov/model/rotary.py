"""Rotary positions."""

import torch
from jaxtyping import Float, Int
from torch import Tensor


def geometric_frequencies(n_rotated: int, base: float) -> Float[Tensor, " pair"]:
    """base^(−2i / n_rotated), rounded to float32 as in the code that trained the models."""
    return 1.0 / base ** (torch.arange(0, n_rotated, 2, dtype=torch.float32) / n_rotated)


def rotate(
    x: Float[Tensor, "*batch pos d_head"],
    positions: Int[Tensor, " #pos"],
    frequencies: tuple[float, ...],
) -> Float[Tensor, "*batch pos d_head"]:
    """Turn coordinates (i, i + n) by position · frequency i, for each of the n frequencies.

    rotate(q, i) · rotate(k, j) = rotate(q, i − j) · k, so a score depends on the offset alone.
    """
    n = len(frequencies)
    if n == 0:
        return x
    angles = positions.to(x)[:, None] * x.new_tensor(frequencies)
    cos, sin = angles.cos(), angles.sin()
    first, second, rest = x[..., :n], x[..., n : 2 * n], x[..., 2 * n :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
