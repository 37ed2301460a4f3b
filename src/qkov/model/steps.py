"""The steps that the forward pass and the circuits share."""

import torch
from jaxtyping import Float
from torch import Tensor

from qkov.linalg.products import linear
from qkov.model.config import Config, NormKind


def read_heads(
    x: Float[Tensor, "*batch pos d_model"],
    weight: Float[Tensor, "head d_model d_head"],
    bias: Float[Tensor, "head d_head"] | None = None,
) -> Float[Tensor, "*batch head pos d_head"]:
    """x @ weight + bias for every head, in one product."""
    flat = linear(x, weight.mT.flatten(0, 1).T, None if bias is None else bias.flatten())
    heads: Tensor = flat.unflatten(-1, (len(weight), -1))
    return heads.transpose(-3, -2)


def write_heads(
    z: Float[Tensor, "*batch head pos d_head"],
    weight: Float[Tensor, "head d_head d_model"],
    bias: Float[Tensor, " d_model"] | None = None,
) -> Float[Tensor, "*batch pos d_model"]:
    """The sum over heads of z @ weight, plus the bias, in one product."""
    return linear(z.transpose(-3, -2).flatten(-2), weight.flatten(0, 1), bias)


def per_query_head(x: Tensor, config: Config, dim: int = 0) -> Tensor:
    """Repeat each key-value head for the query heads that share it."""
    n_sharing = config.n_heads // x.shape[dim]
    return x if n_sharing == 1 else x.repeat_interleave(n_sharing, dim)


def smear_keys(
    k: Float[Tensor, "*batch head pos d_head"], smear: Float[Tensor, " head"] | None
) -> Float[Tensor, "*batch head pos d_head"]:
    """σ(α) k_j + (1 − σ(α)) k_(j−1), as in Olsson et al. The first key stays as it is."""
    if smear is None:
        return k
    previous = torch.cat([k[..., :1, :], k[..., :-1, :]], dim=-2)
    return torch.lerp(previous, k, smear.sigmoid().to(k.dtype)[:, None, None])


def norm_scale(
    x: Float[Tensor, "*batch width"], kind: NormKind, eps: float
) -> Float[Tensor, "*batch 1"]:
    """√(mean x² + ε), of an x that is already centred if the norm centres."""
    if kind == "none":
        return torch.ones_like(x[..., :1])
    return (x.square().mean(-1, keepdim=True) + eps).sqrt()


def qk_scale(
    rows: Float[Tensor, "*batch head pos d_head"], config: Config
) -> Float[Tensor, "*batch head pos 1"]:
    """What the norm on queries or keys divides by."""
    scales = norm_scale(rows, "none" if config.qk_norm == "none" else "rms", config.norm_eps)
    if config.qk_norm == "layer":
        return scales.square().mean(-3, keepdim=True).sqrt().expand_as(scales)
    return scales
