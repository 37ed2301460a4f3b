"""Each row's largest entries of a product that is too large to build."""

from collections.abc import Iterable, Iterator

import torch
from jaxtyping import Bool, Float, Int, Real
from torch import Tensor
from torch.nn.functional import embedding

from qkov.linalg.products import is_fast_at_bfloat16, linear, linear_by_blocks

_CPU_BLOCK = 2**22  # entries: a block is still in the cache when it is reduced
_GPU_BLOCK = 2**27
_TILE_WIDTH = 1024
_RECHECK_ROWS = 512
_ROUNDING = 1 + 2**-8  # of a result in bfloat16
_GROUP = 64  # neighbouring columns that share one maximum


def row_blocks(
    left: Float[Tensor, "row inner"], right: Float[Tensor, "inner column"]
) -> Iterator[Float[Tensor, "_block column"]]:
    """left @ right, a few rows at a time."""
    n_entries = _CPU_BLOCK * 4 // left.itemsize if left.is_cpu else _GPU_BLOCK
    # Each block reads all of the right factor, so it has at least half as many entries.
    return linear_by_blocks(left, right, max(1, n_entries // right.shape[1], len(right) // 2))


def row_maxima(
    left: Float[Tensor, "row inner"], right: Float[Tensor, "inner column"]
) -> Float[Tensor, " row"]:
    """In tall tiles, which are quicker than blocks of whole rows."""
    n_entries = _CPU_BLOCK // 2 if left.is_cpu else _GPU_BLOCK
    maxima, height = left.new_full([len(left)], -torch.inf), n_entries // _TILE_WIDTH
    for rows, so_far in zip(left.split(height), maxima.split(height), strict=True):
        for columns in right.split(n_entries // max(1, len(rows)), dim=1):
            so_far.clamp_(min=linear(rows, columns).amax(1))
    return maxima


def row_ceilings(
    left: Float[Tensor, "row inner"], right: Float[Tensor, "inner column"]
) -> Float[Tensor, " row"]:
    """For each row, a number a little above its largest entry and 0. Quicker than the maxima."""
    if not _repays_screening(left, right, 1):
        return row_maxima(left, right).clamp(min=0)
    blocks, error = _in_half_precision(left, right.T.contiguous())
    bits = torch.cat([block.amax(1) for block in blocks]).clamp(min=0)
    return bits.view(torch.bfloat16).float() * _ROUNDING + error


def row_topk(
    left: Float[Tensor, "row inner"], right: Float[Tensor, "inner column"], k: int
) -> tuple[Float[Tensor, "row k"], Int[Tensor, "row k"]]:
    n_candidates = k + k // 2 + 1
    if not _repays_screening(left, right, n_candidates):
        return _topk_of_blocks(row_blocks(left, right), left, k)
    values, columns, unsure = _screened(left, right, k, n_candidates)
    if len(rows := left[unsure]):
        values[unsure], columns[unsure] = _topk_of_blocks(row_blocks(rows, right), rows, k)
    return values, columns


def _repays_screening(left: Tensor, right: Tensor, n_candidates: int) -> bool:
    return (
        left.is_cpu
        and left.dtype == torch.float32
        and not (left.requires_grad or right.requires_grad)
        and len(left) * right.shape[1] > _CPU_BLOCK
        and len(left) > 4 * len(right)  # or rounding the right factor costs more than it saves
        and right.shape[1] > 4 * _GROUP * n_candidates
        and is_fast_at_bfloat16(left.device)
    )


def _screened(
    left: Float[Tensor, "row inner"],
    right: Float[Tensor, "inner column"],
    k: int,
    n_candidates: int,
) -> tuple[Float[Tensor, "row k"], Int[Tensor, "row k"], Bool[Tensor, " row"]]:
    """Pick candidates in bfloat16 and compute them in full. Flags rows left in doubt."""
    vectors = right.T.contiguous()
    blocks, error = _in_half_precision(left, vectors)
    bits, candidates = _topk_of_blocks(blocks, left[:, :0].short(), n_candidates)
    pairs = zip(left.split(_RECHECK_ROWS), candidates.split(_RECHECK_ROWS), strict=True)
    exact = torch.cat([(embedding(at, vectors) * rows[:, None]).sum(2) for rows, at in pairs])
    values, places = exact.topk(k)

    # No other entry exceeds the last candidate by more than the rounding of it and of the factors.
    last = bits[:, -1].view(torch.bfloat16).float()
    is_sure = (last > 0) & (last * _ROUNDING + error < values[:, -1])
    return values, candidates.gather(1, places), ~is_sure


def _in_half_precision(
    left: Float[Tensor, "row inner"], vectors: Float[Tensor, "column inner"]
) -> tuple[Iterator[Tensor], Float[Tensor, " row"]]:
    """Blocks of the product's bits, and the most that rounding the factors moves a row's entries.

    Positive floats sort as their bits do, and integers are reduced several times faster.
    """
    half_left, half_vectors = left.bfloat16(), vectors.bfloat16()
    error = (left - half_left).norm(dim=1) * vectors.norm(dim=1).max()
    error += half_left.float().norm(dim=1) * (vectors - half_vectors).norm(dim=1).max()
    return (block.view(torch.int16) for block in row_blocks(half_left, half_vectors.T)), error


def _topk_of_blocks(blocks: Iterable[Tensor], like: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Allocated up front, since small results left between the blocks would splinter the heap."""
    values, columns = like.new_empty(len(like), k), like.new_empty(len(like), k, dtype=torch.long)
    start = 0
    for block in blocks:
        rows = slice(start, start := start + len(block))
        values[rows], columns[rows] = _topk(block, k)
    return values, columns


def _topk(
    block: Real[Tensor, "row column"], k: int
) -> tuple[Real[Tensor, "row k"], Int[Tensor, "row k"]]:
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
