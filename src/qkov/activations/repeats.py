"""Random tokens, repeated: the input on which induction is defined."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from qkov.errors import InputError, check_at_least
from qkov.linalg.sampling import seeded
from qkov.model.model import Model, analysis

PERIOD, N_REPEATS, N_SAMPLES = 25, 4, 10  # Olsson et al.'s


@dataclass(frozen=True, eq=False)
class Repeats:
    """Rows of the start token, then `period` distinct tokens `n_repeats` times over."""

    ids: Int[Tensor, "sample pos"]
    period: int
    n_repeats: int
    seed: int

    def describe(self) -> str:
        return (
            f"{len(self.ids)} samples of the start token, then {self.period} random tokens "
            f"{self.n_repeats} times over (seed {self.seed})"
        )

    def attention_after_copies(
        self, pattern: Float[Tensor, "sample head pos pos"], shift: int
    ) -> Float[Tensor, " head"]:
        """Σ_m A[i, i − m·period + shift] over earlier repeats, averaged from the second repeat on.

        Shift 0 is duplicate-token attention, and shift 1 prefix matching.
        """
        positions = torch.arange(self.ids.shape[1], device=pattern.device)
        copies = positions - shift
        gaps = positions[:, None] - copies
        is_target = (gaps > 0) & (gaps % self.period == 0) & (copies >= 1)
        n_queries = self.period * (self.n_repeats - 1)
        return (pattern.flatten(2) @ is_target.flatten().to(pattern)).mean(0) / n_queries


@analysis
def repeated_tokens(
    model: Model,
    *,
    period: int | None = None,
    n_repeats: int | None = None,
    n_samples: int = N_SAMPLES,
    seed: int = 0,
) -> Repeats:
    """By default 25 tokens four times over, or less where the vocabulary or context is small."""
    pool, room = model.vocabulary.middling, model.config.n_ctx - 1
    if n_repeats is None:
        n_repeats = max(2, min(N_REPEATS, room // max(1, period or 4)))
    check_at_least("The number of repeats", n_repeats, 2)
    if period is None:
        period = max(2, min(PERIOD, room // n_repeats, len(pool)))
    check_at_least("The period", period, 2)
    check_at_least("The number of samples", n_samples, 1)
    if period * n_repeats > room or period > len(pool):
        raise InputError(
            f"{n_repeats} repeats of {period} distinct tokens need a context of "
            f"{period * n_repeats + 1} and {period} ordinary tokens, but this model has "
            f"{room + 1} and {len(pool)}."
        )
    generator = seeded(seed)
    draws = [
        pool[torch.randperm(len(pool), generator=generator)[:period]] for _ in range(n_samples)
    ]
    start = torch.full((n_samples, 1), model.vocabulary.resting_id)
    ids = torch.cat([start, torch.stack(draws).repeat(1, n_repeats)], dim=1)
    return Repeats(ids.to(model.device), period, n_repeats, seed)
