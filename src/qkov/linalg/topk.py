"""Each row's largest entries of a product that is too large to build."""

from collections.abc import Iterator

import torch
from jaxtyping import Float, Int
from torch import Tensor

from qkov.linalg.products import linear_by_blocks

_CPU_BLOCK = 2**22  # entries: a block is still in the cache when it is reduced
_GPU_BLOCK = 2**27
_GROUP = 64  # neighbouring columns that share one maximum


def row_blocks(
    left: Float[Tensor, "row inner"], right: Float[Tensor, "inner column"]
) -> Iterator[Float[Tensor, "_block column"]]:
    """left @ right, a few rows at a time."""
    n_entries = _CPU_BLOCK if left.is_cpu else _GPU_BLOCK
    return linear_by_blocks(left, right, max(1, n_entries // right.shape[1]))


def row_maxima(
    left: Float[Tensor, "row inner"], right: Float[Tensor, "inner column"]
) -> Float[Tensor, " row"]:
    return torch.cat([block.amax(1) for block in row_blocks(left, right)])


def row_topk(
    left: Float[Tensor, "row inner"], right: Float[Tensor, "inner column"], k: int
) -> tuple[Float[Tensor, "row k"], Int[Tensor, "row k"]]:
    values, columns = zip(*(_topk(block, k) for block in row_blocks(left, right)), strict=True)
    return torch.cat(values), torch.cat(columns)


def _topk(
    block: Float[Tensor, "row column"], k: int
) -> tuple[Float[Tensor, "row k"], Int[Tensor, "row k"]]:
    """`block.topk(k)`, but reading most entries with `amax`, which is many times quicker.

    The k largest entries of a row lie in the k groups with the largest maxima, or among the
    last columns that fill no group.
    """
    n_groups = block.shape[1] // _GROUP
    if n_groups < 4 * k:
        values, columns = block.topk(k)
        return values, columns

    n_grouped = n_groups * _GROUP
    groups = block[:, :n_grouped].unflatten(1, (n_groups, _GROUP))
    best = groups.amax(2).topk(k, sorted=False).indices
    members = groups.gather(1, best[:, :, None].expand(-1, -1, _GROUP)).flatten(1)
    values, places = torch.cat([members, block[:, n_grouped:]], dim=1).topk(k)
    starts = torch.nn.functional.pad(best * _GROUP, (0, 1), value=n_grouped)
    return values, starts.gather(1, places // _GROUP) + places % _GROUP
