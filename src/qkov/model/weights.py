"""A model's weights, read and converted as they are needed."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import embedding

from qkov.errors import LoadError
from qkov.model.layout import MLP, Attention, Reader, Stored, Unembedding, tensors_of

# A model larger than this, once widened, is converted anew at each use and never held whole.
_RESIDENT_BYTES = 8 * 2**30
_TOKEN_BLOCK = 2048

Part = TypeVar("Part", bound=Reader)
T = TypeVar("T")


class Weights:
    """Hands out one part at a time, on the working device and in the working precision.

    `keep=False` is for tensors that their owner may still change, whose copies could go stale.
    `check` is called before each use.
    """

    def __init__(
        self,
        stored: Stored,
        dtype: torch.dtype,
        device: torch.device,
        keep: bool = True,
        check: Callable[[], None] | None = None,
    ) -> None:
        self.stored = stored
        self.dtype = dtype
        self.device = device
        self._check = check
        self._is_fixed = keep or check is not None
        self._keeps = keep and stored.n_numbers * dtype.itemsize <= _room(device)
        last = stored.unembedding
        self._final_norm = Reader(norm_gain=last.norm_gain, norm_bias=last.norm_bias)
        self._kept: dict[object, Any] = {}
        self._checked: set[object] = set()

    def embedding(self, ids: Int[Tensor, "..."] | slice) -> Float[Tensor, "... d_model"]:
        """Rows of W_E. Only these are read and converted."""
        return self._rows("W_E", self.stored.embedding.W_E, ids)

    def positions(self, at: slice) -> Float[Tensor, "pos d_model"]:
        assert self.stored.embedding.W_pos is not None
        return self._rows("W_pos", self.stored.embedding.W_pos, at)

    def attention(self, layer: int) -> Attention:
        return self._ready(self.stored.attention[layer])

    def mlp(self, layer: int) -> MLP:
        return self._ready(self.stored.mlps[layer])

    def final_norm(self) -> Reader:
        return self._ready(self._final_norm)

    def unembedding(self) -> Unembedding:
        return self._ready(self.stored.unembedding)

    def output_vectors(self, ids: Int[Tensor, " token"] | slice) -> Float[Tensor, "token d_model"]:
        """Columns of W_U, as rows: checkpoints hold a token's vector in one piece."""
        return self._rows("W_U", self.stored.unembedding.W_U.T, ids)

    def derived(self, key: Hashable, make: Callable[[], T], is_small: bool = False) -> T:
        """Something costly that the weights determine, kept as long as the weights are."""
        if self._check:
            self._check()
        if not (self._keeps or (is_small and self._is_fixed)):
            return make()
        if key not in self._kept:
            # It outlasts the call, so the caller's modes must leave no mark on it.
            full_precision = torch.autocast(self.device.type, enabled=False)
            with torch.inference_mode(False), torch.no_grad(), full_precision:
                self._kept[key] = make()
        made: T = self._kept[key]
        return made

    def _ready(self, part: Part) -> Part:
        def converted() -> Part:
            tensors = {name: self._convert(tensor) for name, tensor in tensors_of(part).items()}
            for name, tensor in tensors.items():
                self._check_finite(name, tensor, (part, name))
            changes: dict[str, Any] = tensors
            return replace(part, **changes)

        return self.derived(part, converted)

    def _rows(self, name: str, table: Tensor, ids: Tensor | slice) -> Tensor:
        if self._check:
            self._check()
        is_slice = isinstance(ids, slice)
        rows = table[ids] if isinstance(ids, slice) else embedding(ids.to(table.device), table)
        rows = rows.to(self.device, self.dtype)
        self._check_finite(name, rows, (name, repr(ids)) if is_slice else None)
        return rows

    def _convert(self, tensor: Tensor) -> Tensor:
        """A slice of a fused matrix is packed once here, or every product would pack it."""
        by_stride = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        has_gaps = not tensor.permute(by_stride).is_contiguous()
        return tensor.to(self.device, self.dtype, copy=has_gaps and self._keeps)

    def _check_finite(self, name: str, tensor: Tensor, key: Hashable | None) -> None:
        """Once for each key."""
        if key in self._checked:
            return
        if not tensor.detach().sum().isfinite():
            raise LoadError(f"The model's {name} holds NaN or infinity. Use a sound checkpoint.")
        if key is not None:
            self._checked.add(key)


def _room(device: torch.device) -> int:
    """The most bytes of weights to keep. On a GPU, half of its memory stays free for the work."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory) // 2
    return _RESIDENT_BYTES


def token_blocks(n_tokens: int) -> list[slice]:
    """Short sums also keep float32 accurate."""
    return [slice(start, start + _TOKEN_BLOCK) for start in range(0, n_tokens, _TOKEN_BLOCK)]
