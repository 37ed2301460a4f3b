"""Rotary positions."""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor


def geometric_frequencies(n_rotated: int, base: float) -> Float[Tensor, " pair"]:
    """base^(−2i / n_rotated), rounded to float32 as in the code that trained the models."""
    return 1.0 / base ** (torch.arange(0, n_rotated, 2, dtype=torch.float32) / n_rotated)


@dataclass(frozen=True)
class Rotary:
    """Turns coordinates (i, i + n) by position · frequency i, for each of n frequencies.

    turn(q, i) · turn(k, j) = q R(i − j) kᵀ, so a score depends on the offset alone.
    """

    frequencies: tuple[float, ...] = ()  # radians a position; none where nothing turns
    amplitude: float = 1.0  # YaRN and LongRoPE also lengthen the pairs
    long_frequencies: tuple[float, ...] = ()  # LongRoPE's, for the whole of a longer text
    longest_short_text: int | None = None

    def turn(
        self,
        x: Float[Tensor, "*batch pos d_head"],
        positions: Int[Tensor, " #pos"],
        lengths: Int[Tensor, "..."],
    ) -> Float[Tensor, "*batch pos d_head"]:
        """`lengths` are those of the whole texts, and broadcast against the leading axes."""
        if not self.frequencies:
            return x
        precise = torch.promote_types(x.dtype, torch.float32)
        angles = positions[:, None] * self.frequencies_for(lengths).to(precise)[..., None, :]
        cos, sin = (self.amplitude * part for part in (angles.cos(), angles.sin()))
        return _turned(x, cos.to(x), sin.to(x))

    def across(
        self, x: Float[Tensor, "*batch d_head"], offsets: range
    ) -> Float[Tensor, "*batch d_head"]:
        """x R̄, with R̄ the mean of R(offset)."""
        if not self.frequencies:
            return x
        cos, sin = (part.mean(0).to(x) for part in self.phases(offsets))
        return _turned(x, cos, sin)

    def phases(
        self, offsets: range
    ) -> tuple[Float[Tensor, "offset pair"], Float[Tensor, "offset pair"]]:
        """The cosines and sines of R(offset), in the shortest text that holds all the offsets."""
        frequencies = self.frequencies_for(torch.tensor(max(offsets) + 1))
        angles = torch.tensor(offsets)[:, None] * frequencies
        return self.amplitude**2 * angles.cos(), self.amplitude**2 * angles.sin()

    def frequencies_for(self, lengths: Int[Tensor, "*text"]) -> Float[Tensor, "..."]:
        short = lengths.new_tensor(self.frequencies, dtype=torch.float64)
        if self.longest_short_text is None:
            return short
        is_long = lengths[..., None] > self.longest_short_text
        return torch.where(is_long, short.new_tensor(self.long_frequencies), short)


def _turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    n = cos.shape[-1]
    first, second, rest = x[..., :n], x[..., n : 2 * n], x[..., 2 * n :]
    turned = (first * cos).addcmul_(second, -sin), (second * cos).addcmul_(first, sin)
    return torch.cat([*turned, rest], dim=-1)
