"""The forward pass. Every family and every analysis runs this one."""

from dataclasses import dataclass, field

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from qkov.linalg.products import ACTIVATIONS, linear
from qkov.linalg.scores import centre
from qkov.model.config import Config
from qkov.model.hooks import Hooks
from qkov.model.rotary import rotate
from qkov.model.weights import Attention, Reader, Weights

Stream = Float[Tensor, "batch pos d_model"]


@dataclass(frozen=True)
class Forward:
    """One pass, in steps that a caller can stop after or resume from.

    The stream may start at `first_position`, if hooks put the earlier keys and values back.
    """

    config: Config
    weights: Weights
    hooks: Hooks = field(default_factory=Hooks)
    first_position: int = 0

    def __call__(self, ids: Int[Tensor, "batch pos"]) -> Stream:
        """The normalised final stream. Few analyses need all the logits."""
        return self.resume(self.embed(ids), 0)

    def embed(self, ids: Int[Tensor, "batch pos"]) -> Stream:
        x = functional.embedding(ids, self.weights.embedding().W_E)
        return x + self._position_vectors(x) if self.config.positions == "learned" else x

    def layers(self, x: Stream, start: int, stop: int) -> Stream:
        for layer in range(start, stop):
            x = self.layer(x, layer)
        return x

    def resume(self, x: Stream, start: int) -> Stream:
        """From the stream entering layer `start` to the normalised final stream."""
        end = self.config.n_layers
        x = self.hooks("resid", end, self.layers(x, start, end))
        return self.normalise(x, self.weights.unembedding(), "final_scale", end)

    def unembed(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch vocab"]:
        weights = self.weights.unembedding()
        return linear(x, weights.W_U, weights.b_U)

    def layer(self, x: Stream, layer: int) -> Stream:
        x = self.hooks("resid", layer, x)
        attended = x + self.hooks("attn_out", layer, lambda: self.attention(x, layer))
        if not self.config.d_mlp:
            return attended
        mlp_in = x if self.config.parallel else attended
        return attended + self.hooks("mlp_out", layer, lambda: self.mlp(mlp_in, layer))

    def attention(self, x: Stream, layer: int) -> Stream:
        weights, hooks = self.weights.attention(layer), self.hooks
        z = hooks("z", layer, lambda: self._heads(x, weights, layer))
        if not hooks.watches("head_out", layer):
            return write_heads(z, weights.W_O, weights.b_O)
        out = hooks("head_out", layer, z @ weights.W_O).sum(1)
        return out if weights.b_O is None else out + weights.b_O

    def mlp(self, x: Stream, layer: int) -> Stream:
        weights, activation = self.weights.mlp(layer), self.config.activation
        x = self.normalise(x, weights, "mlp_scale", layer)
        if self.hooks.watches("mlp_pre", layer):
            hidden = self.hooks("mlp_pre", layer, linear(x, *weights.activated))
            hidden = ACTIVATIONS[activation](hidden)
        else:
            hidden = linear(x, *weights.activated, activation)
        if weights.W_gate is not None:
            hidden = hidden * linear(x, weights.W_in, weights.b_in)
        return linear(self.hooks("mlp_post", layer, hidden), weights.W_out, weights.b_out)

    def normalise(self, x: Stream, reader: Reader, site: str, layer: int) -> Stream:
        config, gain, bias = self.config, reader.norm_gain, reader.norm_bias
        if config.norm == "layer":
            if not self.hooks.watches(site, layer):
                return functional.layer_norm(x, [config.d_model], gain, bias, config.norm_eps)
            x = centre(x)
        x = x / self.hooks(site, layer, lambda: norm_scale(x, config))
        x = x if gain is None else x * gain
        return x if bias is None else x + bias

    def _heads(
        self, x: Stream, weights: Attention, layer: int
    ) -> Float[Tensor, "batch head pos d_head"]:
        hooks = self.hooks
        x = self.normalise(x, weights, "attn_scale", layer)
        placed = x + self._position_vectors(x) if self.config.positions == "shortformer" else x
        q = hooks("q", layer, lambda: self._project(placed, weights.W_Q, weights.b_Q))
        k = hooks("k", layer, lambda: self._project(placed, weights.W_K, weights.b_K))
        v = hooks("v", layer, lambda: self._project(x, weights.W_V, weights.b_V))
        return self._attend(q, smear_keys(k, weights.smear), v, layer)

    def _project(
        self,
        x: Stream,
        weight: Float[Tensor, "stored_head d_model d_head"],
        bias: Float[Tensor, "stored_head d_head"] | None,
    ) -> Float[Tensor, "batch head pos d_head"]:
        return per_query_head(read_heads(x, weight, bias), self.config, dim=1)

    def _attend(
        self,
        q: Float[Tensor, "batch head query d_head"],
        k: Float[Tensor, "batch head key d_head"],
        v: Float[Tensor, "batch head key d_head"],
        layer: int,
    ) -> Float[Tensor, "batch head query d_head"]:
        keys = torch.arange(k.shape[2], device=k.device)
        queries = keys[self.first_position :]
        q = rotate(q, queries, self.config.rotary_frequencies)
        k = rotate(k, keys, self.config.rotary_frequencies)
        scale = self.config.score_scales[layer]
        is_watched = self.hooks.watches("scores", layer) or self.hooks.watches("pattern", layer)
        # On the CPU, torch's fused kernel is several times slower in bfloat16 than plain products.
        if not (is_watched or (q.is_cpu and q.dtype == torch.bfloat16)):
            visible = queries[:, None] >= keys if self.first_position else None
            return functional.scaled_dot_product_attention(
                q, k, v, visible, is_causal=visible is None, scale=scale
            )
        mask = q.new_full((len(queries), len(keys)), -torch.inf).triu(self.first_position + 1)
        scores = torch.baddbmm(mask, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=scale)
        scores = self.hooks("scores", layer, scores.unflatten(0, q.shape[:2]))
        return self.hooks("pattern", layer, lambda: scores.softmax(-1)) @ v

    def _position_vectors(self, x: Stream) -> Float[Tensor, "pos d_model"]:
        W_pos = self.weights.embedding().W_pos
        assert W_pos is not None
        return W_pos[self.first_position : self.first_position + x.shape[1]]


def smear_keys(
    k: Float[Tensor, "*batch head pos d_head"], smear: Float[Tensor, " head"] | None
) -> Float[Tensor, "*batch head pos d_head"]:
    """σ(α) k_j + (1 − σ(α)) k_(j−1), as in Olsson et al. The first key stays as it is."""
    if smear is None:
        return k
    previous = torch.cat([k[..., :1, :], k[..., :-1, :]], dim=-2)
    return torch.lerp(previous, k, smear.sigmoid().to(k.dtype)[:, None, None])


def norm_scale(x: Float[Tensor, "*batch d_model"], config: Config) -> Float[Tensor, "*batch 1"]:
    """√(mean x² + ε), of an x that is already centred if the norm centres."""
    if config.norm == "none":
        return torch.ones_like(x[..., :1])
    return (x.square().mean(-1, keepdim=True) + config.norm_eps).sqrt()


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
