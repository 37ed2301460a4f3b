"""The one place that picks a matrix-product back end."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
}
# oneDNN applies an activation while the product is still in registers. These are its names.
_FUSED = {
    None: ("none", ""),
    "gelu": ("gelu", "none"),
    "gelu_tanh": ("gelu", "tanh"),
    "relu": ("relu", ""),
    "silu": ("swish", ""),
}

_HAS_ONEDNN = (
    torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    and torch.backends.mkldnn.is_available()
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
# torch sends float32 products to MKL, which does not use AVX-512 on AMD processors, and so runs at
# half of oneDNN's rate. With AVX2 alone, MKL is the quicker unless a packed weight is used again.
_PREFERS_ONEDNN = torch.backends.cpu.get_cpu_capability() == "AVX512"
# oneDNN compiles a kernel for each new shape, which a small product does not repay.
_MIN_MULTIPLIES = 2**22
_NARROWEST_BAND = 192

# glibc maps fresh pages for any buffer larger than the largest that it has seen freed, up to
# 32 MiB, and faulting them in can cost as much as a product. This one is never touched.
torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def linear(
    x: Float[Tensor, "*batch inner"],
    weight: Float[Tensor, "inner out"],
    bias: Float[Tensor, " out"] | None = None,
    activation: str | None = None,
) -> Float[Tensor, "*batch out"]:
    """x @ weight + bias, then any activation."""
    if not (_PREFERS_ONEDNN and _suits_onednn(x, weight, bias)):
        y = functional.linear(x, weight.T, bias)
        return y if activation is None else ACTIVATIONS[activation](y)
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.clone()  # with gaps between rows, oneDNN takes its slow reference kernel
    bias = None if bias is None else bias.contiguous()
    name, variant = _FUSED[activation]
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight.T, bias, name, [], variant)
    return product


def linear_by_blocks(
    x: Float[Tensor, "row inner"], weight: Float[Tensor, "inner out"], n_rows: int
) -> Iterator[Float[Tensor, "_block out"]]:
    """x @ weight, `n_rows` rows at a time. oneDNN repacks the weight once, and not for each."""
    is_half = (
        _HAS_ONEDNN and x.dtype == torch.bfloat16 and x.is_cpu and is_fast_at_bfloat16(x.device)
    )
    if len(x) <= n_rows or not (is_half or _suits_onednn(x, weight, None)):
        yield from (linear(rows, weight) for rows in x.split(n_rows))
        return
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.T.contiguous(), n_rows)
    for rows in x.split(n_rows):
        yield torch.ops.mkldnn._linear_pointwise(rows, packed, None, "none", [], "")


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b. Where either is one matrix, the other's leading axes join a single product."""
    if b.ndim == 2:
        return linear(a, b)
    if a.ndim == 2 and b.ndim > 2:
        return linear(b.mT, a.T).mT
    return a @ b


def gram(blocks: Iterable[Float[Tensor, "_row column"]]) -> Float[Tensor, "column column"]:
    """xᵀ x, from blocks of the rows of x. Only bands from the diagonal on are multiplied out."""
    upper = torch.empty(0)
    for x in blocks:
        columns, n = x.T[None].contiguous()[0], x.shape[1]  # torch's 2-D transpose has one thread
        upper, width = upper if len(upper) else x.new_zeros(n, n), max(_NARROWEST_BAND, n // 6)
        for start in range(0, n, width):
            band = slice(start, start + width)
            upper[band, start:] += linear(columns[band], columns[start:].T)
    return upper.triu() + upper.triu(1).T


def is_fast_at_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    features = torch.cpu.get_capabilities()
    return device.type == "cpu" and bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def _suits_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    operands = [x, weight] if bias is None else [x, weight, bias]
    return (
        _HAS_ONEDNN
        and x.ndim >= 2
        and x.numel() * weight.shape[1] >= _MIN_MULTIPLIES
        and all(t.is_cpu and t.dtype == torch.float32 for t in operands)
        and not (torch.is_grad_enabled() and any(t.requires_grad for t in operands))
        and not torch.is_autocast_enabled("cpu")
    )
