"""Small reductions that the analyses share."""

import torch
from jaxtyping import Complex, Float
from torch import Tensor


def ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    """numerator / denominator, and 0 where the denominator is 0, as for a pruned head."""
    return torch.where(denominator == 0, 0, numerator / denominator)


def positivity(eigenvalues: Complex[Tensor, "*batch n"]) -> Float[Tensor, "*batch"]:
    """Σλ / Σ|λ|: 1 if all eigenvalues are positive, −1 if all are negative."""
    return ratio(eigenvalues.real.sum(-1), eigenvalues.abs().sum(-1))


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    """cap · tanh(x / cap), if there is a cap."""
    return x if cap is None else cap * (x / cap).tanh()


def centre(x: Tensor, dim: int = -1) -> Tensor:
    return x - x.mean(dim, keepdim=True)
