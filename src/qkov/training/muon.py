"""The Muon optimiser (Jordan et al.), in a precision of the caller's choice.

torch's own always works in bfloat16, which most processors emulate. There it takes three times as
long as the rest of a training step.
"""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

_MOMENTUM = 0.95
_N_ITERATIONS = 5
_QUINTIC = 3.4445, -4.7750, 2.0315  # steep at 0, so that small singular values grow quickly


class Muon(torch.optim.Optimizer):
    """Steps each matrix along its Nesterov momentum, with the singular values brought near 1."""

    def __init__(self, matrices: Iterable[Tensor], rate: float, dtype: torch.dtype) -> None:
        super().__init__(matrices, {"lr": rate, "weight_decay": 0.0})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> Any:  # type: ignore[override]
        (group,) = self.param_groups
        for (n_rows, n_columns), same_shape in groupby(group["params"], Tensor.size):
            matrices = list(same_shape)
            momenta = torch.stack([self._momentum(matrix) for matrix in matrices])
            size = group["lr"] * max(1, n_rows / n_columns) ** 0.5
            for matrix, update in zip(matrices, _flattened(momenta.to(self._dtype)), strict=True):
                matrix.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=size)

    def _momentum(self, matrix: Tensor) -> Tensor:
        assert matrix.grad is not None
        average = self.state[matrix].setdefault("momentum_buffer", torch.zeros_like(matrix))
        return matrix.grad.lerp(average.lerp_(matrix.grad, 1 - _MOMENTUM), _MOMENTUM)


def _flattened(x: Float[Tensor, "matrix row column"]) -> Float[Tensor, "matrix row column"]:
    """U S Vᵀ becomes about U Vᵀ, by Newton-Schulz iteration."""
    if x.shape[1] > x.shape[2]:
        return _flattened(x.mT).mT
    a, b, c = _QUINTIC
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-7)
    for _ in range(_N_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
