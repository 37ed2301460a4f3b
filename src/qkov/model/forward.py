"""The forward pass. Every family and every analysis runs this one."""

from dataclasses import dataclass, field

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn import functional

from qkov.errors import check_fits
from qkov.linalg.products import ACTIVATIONS, linear
from qkov.linalg.scores import centre, soft_cap
from qkov.model.config import Config, NormKind
from qkov.model.hooks import Hooks
from qkov.model.layout import Attention, Reader, Sublayer
from qkov.model.steps import (
    norm_scale,
    per_query_head,
    qk_scale,
    read_heads,
    smear_keys,
    write_heads,
)
from qkov.model.weights import Weights

Stream = Float[Tensor, "batch pos d_model"]
ByHead = Float[Tensor, "batch head _pos d_head"]
_FEWER = "Run fewer or shorter texts at once."


@dataclass(frozen=True)
class Forward:
    """One pass, in steps that a caller can stop after or resume from.

    The stream may start at `first_position`, if hooks put the earlier keys and values back.
    `lengths` are those of the whole texts, where the rows are padded or cut short.
    """

    config: Config
    weights: Weights
    hooks: Hooks = field(default_factory=Hooks)
    first_position: int = 0
    lengths: Int[Tensor, " batch"] | None = None

    def __call__(self, ids: Int[Tensor, "batch pos"]) -> Stream:
        """The normalised final stream. Few analyses need all the logits."""
        return self.resume(self.embed(ids), 0)

    def embed(self, ids: Int[Tensor, "batch pos"]) -> Stream:
        width = max(self.config.d_model, self.config.d_mlp)
        check_fits(ids.numel() * width, "One layer's activations", _FEWER)
        x = self.embed_tokens(ids)
        return x + self._position_vectors(x) if self.config.positions == "learned" else x

    def embed_tokens(self, ids: Int[Tensor, "..."] | slice) -> Float[Tensor, "... d_model"]:
        x, scale = self.weights.embedding(ids), self.config.embedding_scale
        return x if scale == 1 else x * scale

    def layers(self, x: Stream, start: int, stop: int) -> Stream:
        for layer in range(start, stop):
            x = self.layer(x, layer)
        return x

    def resume(self, x: Stream, start: int) -> Stream:
        """From the stream entering layer `start` to the normalised final stream."""
        end = self.config.n_layers
        x = self.hooks("resid", end, self.layers(x, start, end))
        return self._norm(x, self.config.norm, self.weights.final_norm(), "final_scale", end)

    def unembed(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch vocab"]:
        return soft_cap(self.uncapped_logits(x), self.config.logit_cap)

    def uncapped_logits(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch vocab"]:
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
        z = hooks("z", layer, lambda: self.attend(*self.project(x, layer, weights), layer))
        if hooks.watches("head_out", layer):
            out = hooks("head_out", layer, z @ weights.W_O).sum(1)
            out = out if weights.b_O is None else out + weights.b_O
        else:
            out = write_heads(z, weights.W_O, weights.b_O)
        return self._norm_after(out, weights, "attn_out_scale", layer)

    def mlp(self, x: Stream, layer: int) -> Stream:
        weights, activation = self.weights.mlp(layer), self.config.activation
        x = self._norm(x, self.config.sublayer_norm, weights, "mlp_scale", layer)
        if self.hooks.watches("mlp_pre", layer):
            hidden = self.hooks("mlp_pre", layer, linear(x, *weights.activated))
            hidden = ACTIVATIONS[activation](hidden)
        else:
            hidden = linear(x, *weights.activated, activation)
        if weights.W_gate is not None:
            hidden = hidden * linear(x, weights.W_in, weights.b_in)
        out = linear(self.hooks("mlp_post", layer, hidden), weights.W_out, weights.b_out)
        return self._norm_after(out, weights, "mlp_out_scale", layer)

    def project(
        self, x: Stream, layer: int, weights: Attention | None = None
    ) -> tuple[ByHead, ByHead, ByHead]:
        """Queries, keys and values, before any rotation."""
        config, hooks, weights = self.config, self.hooks, weights or self.weights.attention(layer)
        x = self._norm(x, config.sublayer_norm, weights, "attn_scale", layer)
        placed = x + self._position_vectors(x) if config.positions == "shortformer" else x

        def compared(side: str, W: Tensor, b: Tensor | None, gain: Tensor | None) -> Tensor:
            rows = per_query_head(read_heads(placed, W, b), config, dim=1)
            if gain is not None or hooks.watches(f"{side}_scale", layer):
                rows = rows / hooks(f"{side}_scale", layer, lambda: qk_scale(rows, config))
            return rows if gain is None else rows * per_query_head(gain, config)[:, None]

        q = hooks("q", layer, lambda: compared("q", weights.W_Q, weights.b_Q, weights.q_gain))
        k = hooks("k", layer, lambda: compared("k", weights.W_K, weights.b_K, weights.k_gain))
        v = hooks(
            "v", layer, lambda: per_query_head(read_heads(x, weights.W_V, weights.b_V), config, 1)
        )
        return q, smear_keys(k, weights.smear), v

    def attend(
        self,
        q: Float[Tensor, "batch head query d_head"],
        k: Float[Tensor, "batch head key d_head"],
        v: Float[Tensor, "batch head key d_head"],
        layer: int,
    ) -> Float[Tensor, "batch head query d_head"]:
        scoring, hooks = self.config.scoring[layer], self.hooks
        keys = torch.arange(k.shape[2], device=k.device)
        queries = keys[self.first_position :]
        lengths = keys[-1] + 1 if self.lengths is None else self.lengths[:, None]
        q, k = scoring.rotary.turn(q, queries, lengths), scoring.rotary.turn(k, keys, lengths)
        reach = self.config.reach(layer)
        is_watched = hooks.watches("scores", layer) or hooks.watches("pattern", layer)
        # On the CPU, torch's fused kernel is several times slower in bfloat16 than plain products.
        if not (is_watched or scoring.cap or (q.is_cpu and q.dtype == torch.bfloat16)):
            is_plain = not self.first_position and len(keys) <= reach
            check_fits(0 if is_plain else len(queries) * len(keys), "The window's mask", _FEWER)
            visible = None if is_plain else ~hidden_keys(queries, keys, reach)
            return functional.scaled_dot_product_attention(
                q, k, v, visible, is_causal=is_plain, scale=scoring.scale
            )
        check_fits(q.shape[:3].numel() * len(keys), "One layer's attention patterns", _FEWER)
        mask = torch.where(hidden_keys(queries, keys, reach), -torch.inf, 0).to(q)
        if scoring.cap:
            scores = soft_cap(q @ k.mT * scoring.scale, scoring.cap) + mask
        else:
            scores = torch.baddbmm(mask, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=scoring.scale)
        scores = hooks("scores", layer, scores.view(*q.shape[:3], -1))
        return hooks("pattern", layer, lambda: scores.softmax(-1)) @ v

    def _norm(self, x: Stream, kind: NormKind, reader: Reader, site: str, layer: int) -> Stream:
        eps, gain, bias = self.config.norm_eps, reader.norm_gain, reader.norm_bias
        is_watched = self.hooks.watches(site, layer)
        if kind == "layer":
            if not is_watched:
                return functional.layer_norm(x, x.shape[-1:], gain, bias, eps)
            x = centre(x)
        if kind != "none" or is_watched:
            x = x / self.hooks(site, layer, lambda: norm_scale(x, kind, eps))
        x = x if gain is None else x * gain
        return x if bias is None else x + bias

    def _norm_after(self, out: Stream, weights: Sublayer, site: str, layer: int) -> Stream:
        kind: NormKind = "rms" if self.config.norm_after else "none"
        return self._norm(out, kind, Reader(norm_gain=weights.out_gain), site, layer)

    def _position_vectors(self, x: Stream) -> Float[Tensor, "pos d_model"]:
        return self.weights.positions(slice(self.first_position, self.first_position + x.shape[1]))


def hidden_keys(
    queries: Int[Tensor, " query"], keys: Int[Tensor, " key"], reach: int
) -> Bool[Tensor, "query key"]:
    """The keys after a query, and those before its sliding window."""
    return (keys > queries[:, None]) | (keys <= queries[:, None] - reach)
