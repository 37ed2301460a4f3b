"""A matrix kept as the product of two thin factors."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

import numpy as np
import torch
from jaxtyping import Complex, Float, Int
from torch import Tensor

from qkov.errors import IndexingError, InputError, check_at_least, check_fits
from qkov.linalg.products import matmul
from qkov.linalg.topk import row_topk


@dataclass(frozen=True, eq=False, repr=False, init=False)
class LowRank:
    """left @ right, never multiplied out. Leading axes are a batch, and broadcast.

    left: [..., row, inner]. right: [..., inner, column].
    """

    left: Tensor
    right: Tensor
    __array_ufunc__ = None  # so that NumPy hands `array @ self` over

    def __init__(self, left: Tensor, right: Tensor) -> None:
        left, right = torch.as_tensor(left), torch.as_tensor(right)
        if min(left.ndim, right.ndim) < 2:
            raise InputError(f"Factors must be matrices, got {_shapes(left, right)}.")
        batch = _product_batch(left, right)
        dtype = _working_dtype(left, right)
        object.__setattr__(self, "left", left.to(dtype).expand(*batch, -1, -1))
        object.__setattr__(self, "right", right.to(dtype).expand(*batch, -1, -1))

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.left.shape[:-1], self.right.shape[-1]])

    @property
    def inner(self) -> int:
        """The width of the factors, which bounds the rank."""
        return self.left.shape[-1]

    @property
    def T(self) -> LowRank:
        return LowRank(self.right.mT, self.left.mT)

    def __repr__(self) -> str:
        return f"LowRank(shape={list(self.shape)}, inner={self.inner})"

    def __matmul__(self, other: LowRank | Tensor) -> Any:
        """A LowRank, split at its narrowest point; with a vector, a tensor."""
        if isinstance(other, LowRank):
            middle = _product(self.right, other.left)
            if self.inner <= other.inner:
                return LowRank(self.left, _product(middle, other.right))
            return LowRank(_product(self.left, middle), other.right)
        other = torch.as_tensor(other, device=self.left.device)
        if other.ndim == 1:
            return (self @ other[:, None]).dense()[..., 0]
        return LowRank(self.left, _product(self.right, other))

    def __rmatmul__(self, other: Tensor) -> Any:
        other = torch.as_tensor(other, device=self.left.device)
        if other.ndim == 1:
            return self.T @ other
        return LowRank(_product(other, self.left), self.right)

    def __mul__(self, factor: float) -> LowRank:
        if np.ndim(factor):
            raise InputError("* takes a number. For a matrix product, use @.")
        return LowRank(self.left * float(factor), self.right)

    __rmul__ = __mul__

    def __neg__(self) -> LowRank:
        return self * -1.0

    def __getitem__(self, index: Any) -> LowRank:
        """Index the batch axes, then rows, then columns, each axis by itself.

        The result is still a matrix: an integer row or column keeps its axis, with length 1.
        """
        left, right = self.left, self.right
        n_batch = left.ndim - 2
        *batch, rows, columns = _one_index_per_axis(index, left.ndim)
        try:
            for axis in reversed(range(n_batch)):
                at = (*[slice(None)] * axis, batch[axis])
                left, right = left[at], right[at]
            left, right = left[..., _keep_axis(rows), :], right[..., _keep_axis(columns)]
        except (IndexError, TypeError, ValueError) as error:
            raise IndexingError(f"Cannot index {self} with {index!r:.80}: {error}") from None
        return LowRank(left, right)

    def dense(self) -> Float[Tensor, "*batch row column"]:
        check_fits(
            prod(self.shape),
            f"A dense {list(self.shape)} matrix",
            "Take some rows first, as in m[rows].dense(), or use m.topk(k).",
        )
        return matmul(self.left, self.right)

    def norm(self) -> Float[Tensor, "*batch"]:
        """The Frobenius norm."""
        norms: Tensor = torch.linalg.matrix_norm(self.row_space())
        return norms

    def row_space(self) -> Float[Tensor, "*batch inner column"]:
        """A short matrix S with ‖S X‖ = ‖self X‖ for every X: S = R right, RᵀR = leftᵀ left."""
        return gram_root(self.left) @ self.right

    def diagonal(self) -> Float[Tensor, "*batch n"]:
        n = min(self.shape[-2:])
        return (self.left[..., :n, :] * self.right[..., :n].mT).sum(-1)

    def trace(self) -> Float[Tensor, "*batch"]:
        self._check_square("A trace")
        return self.diagonal().sum(-1)

    def eigenvalues(self) -> Complex[Tensor, "*batch inner"]:
        """Those of the core right @ left, largest modulus first. Any others are zero."""
        self._check_square("An eigenvalue")
        core = matmul(self.right, self.left)
        if not core.isfinite().all():  # LAPACK may end the process on these
            raise InputError("The matrix holds NaN or infinity, so it has no eigenvalues.")
        # Small eigenproblems are quicker on the CPU than on any accelerator.
        values: Tensor = torch.linalg.eigvals(core.cpu()).to(core.device)
        return values.gather(-1, values.abs().argsort(dim=-1, descending=True, stable=True))

    def svd(
        self,
    ) -> tuple[
        Float[Tensor, "*batch row rank"],
        Float[Tensor, "*batch rank"],
        Float[Tensor, "*batch rank column"],
    ]:
        """U, S, Vh with self = U diag(S) Vh, as from `torch.linalg.svd(full_matrices=False)`."""
        left_basis, left_core = torch.linalg.qr(self.left)
        right_basis, right_core = torch.linalg.qr(self.right.mT)
        u, s, vh = torch.linalg.svd(left_core @ right_core.mT, full_matrices=False)
        return matmul(left_basis, u), s, matmul(vh, right_basis.mT)

    def topk(
        self, k: int, largest: bool = True
    ) -> tuple[Float[Tensor, "*batch row k"], Int[Tensor, "*batch row k"]]:
        """Each row's k largest signed entries and their columns, in order. Exact."""
        check_at_least("k", k, 1)
        if k > self.shape[-1]:
            raise InputError(f"k is {k}, but the matrix has only {self.shape[-1]} columns.")
        shape = (*self.shape[:-1], k)
        check_fits(prod(shape), f"The top {k} of every row", "Take fewer rows or a smaller k.")
        sign = 1 if largest else -1
        values = self.left.new_empty(shape)
        columns = self.left.new_empty(shape, dtype=torch.long)
        for at in product(*map(range, self.shape[:-2])):
            values[at], columns[at] = row_topk(sign * self.left[at], self.right[at], k)
        return sign * values, columns

    def _check_square(self, what: str) -> None:
        if self.shape[-2] != self.shape[-1]:
            raise InputError(f"{what} needs a square matrix, got shape {list(self.shape)}.")


def gram_root(x: Float[Tensor, "*batch row inner"]) -> Float[Tensor, "*batch inner inner"]:
    """R with RᵀR = xᵀx. The Gram matrix squares the condition number, hence float64."""
    wide = x.double()
    gram = wide.mT @ wide
    root: Tensor
    root, failures = torch.linalg.cholesky_ex(gram, upper=True)
    if (singular := failures != 0).any():  # pruned or rank-deficient heads
        values, vectors = torch.linalg.eigh(gram[singular])
        root[singular] = values.clamp(min=0).sqrt()[..., None] * vectors.mT
    return root.to(x.dtype)


def orthonormal_rows(x: Float[Tensor, "*batch row column"]) -> Float[Tensor, "*batch row column"]:
    """A basis of the row space, filled up with rows of zeros where the rank falls short."""
    wide = x.double()
    squares, vectors = torch.linalg.eigh(wide @ wide.mT)
    is_real = squares > 1e-10 * squares[..., -1:]
    basis: Tensor = (vectors * squares.rsqrt().where(is_real, 0)[..., None, :]).mT @ wide
    return basis.to(x.dtype)


def _product(a: Tensor, b: Tensor) -> Tensor:
    _product_batch(a, b)
    dtype = _working_dtype(a, b)
    return matmul(a.to(dtype), b.to(dtype))


def _product_batch(a: Tensor, b: Tensor) -> tuple[int, ...]:
    """The leading axes of a @ b."""
    if a.shape[-1] != b.shape[-2]:
        raise InputError(f"Cannot multiply {_shapes(a, b)}: the inner dimensions differ.")
    try:
        return np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise InputError(f"Cannot multiply {_shapes(a, b)}: the leading axes differ.") from None


def _working_dtype(a: Tensor, b: Tensor) -> torch.dtype:
    if a.is_complex() or b.is_complex():
        raise InputError("LowRank holds real matrices, but a factor is complex.")
    return torch.float64 if torch.float64 in (a.dtype, b.dtype) else torch.float32


def _shapes(a: Tensor, b: Tensor) -> str:
    return f"shapes {list(a.shape)} and {list(b.shape)}"


def _one_index_per_axis(index: Any, n_axes: int) -> list[Any]:
    parts = list(index) if isinstance(index, tuple) else [index]
    gap = next((i for i, part in enumerate(parts) if part is ...), len(parts))
    before, after = parts[:gap], parts[gap + 1 :]
    if len(before) + len(after) > n_axes or any(part is None for part in parts):
        raise InputError(f"Index a LowRank of {n_axes} axes with at most one index an axis.")
    return before + [slice(None)] * (n_axes - len(before) - len(after)) + after


def _keep_axis(index: Any) -> Any:
    if isinstance(index, slice):
        return index
    if np.ndim(index) > 1:
        raise InputError("Pick rows or columns with an integer, a slice or a flat list.")
    return [int(index)] if np.ndim(index) == 0 else index
