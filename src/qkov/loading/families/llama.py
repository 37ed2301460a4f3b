"""Llama and SmolLM2: RMS norms, grouped queries and gated MLPs. Later families build on it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from qkov.loading.rotary import read_rotary, rotary_settings
from qkov.loading.settings import Settings
from qkov.loading.tensors import Tensors
from qkov.model.config import Config, Scoring
from qkov.model.layout import MLP, Attention, Embedding, Stored, Unembedding

PREFIX = "model."
SLIDING, FULL = "sliding_attention", "full_attention"


def read_config(settings: Settings) -> Config:
    return decoder_config(settings, rotary_settings(settings))


def read_weights(config: Config, settings: Settings, tensors: Tensors) -> Stored:
    biased = "qkvo" * settings.get("attention_bias", False)
    return decoder_weights(config, settings, tensors, biased, settings.get("mlp_bias", False))


def decoder_config(
    settings: Settings,
    rotary: dict[str, Any],
    activation_key: str = "hidden_act",
    rotates_whole_heads: bool = True,
) -> Config:
    """The defaults are Llama's. Other families first `assume` their own."""
    n_layers = settings.get("num_hidden_layers", 32)
    n_heads = settings.get("num_attention_heads", 32)
    d_model = settings.get("hidden_size", 4096)
    d_head = settings.get("head_dim", d_model // n_heads)
    n_ctx = settings.get("max_position_embeddings", 2048)
    turning = read_rotary(rotary, d_head, n_ctx, is_whole=rotates_whole_heads)
    return Config(
        n_layers=n_layers,
        n_heads=n_heads,
        n_kv_heads=settings.get("num_key_value_heads", n_heads),
        d_model=d_model,
        d_head=d_head,
        d_mlp=settings.get("intermediate_size", 11008),
        d_vocab=settings.get("vocab_size", 32000),
        n_ctx=n_ctx,
        scoring=(Scoring(d_head**-0.5, turning),) * n_layers,
        positions="rotary",
        norm="rms",
        norm_eps=settings.get("rms_norm_eps", 1e-6),
        activation=settings.activation(activation_key, "silu"),
    )


def sliding_layers(settings: Settings, default: Sequence[bool]) -> Sequence[bool]:
    if "layer_types" not in settings.values:
        return default
    kinds = settings.items("layer_types", len(default), str)
    if set(kinds) - {SLIDING, FULL}:
        raise settings.unsupported("layer_types", f"It implements {SLIDING} and {FULL}.")
    return [kind == SLIDING for kind in kinds]


def with_windows(config: Config, window: int | None, slides: Sequence[bool] = ()) -> Config:
    """In the layers that slide, which by default are all."""
    layers = zip(config.scoring, slides or [True] * config.n_layers, strict=True)
    return replace(config, scoring=tuple(replace(s, window=window) if w else s for s, w in layers))


def decoder_weights(
    config: Config,
    settings: Settings,
    tensors: Tensors,
    biased: str = "",
    mlp_is_biased: bool = False,
) -> Stored:
    """`biased` names the attention matrices that have a bias, out of "qkvo"."""
    d, d_head, d_mlp, take = config.d_model, config.d_head, config.d_mlp, tensors.take
    # "post_attention" comes before the MLP in Llama, and means what it says in Gemma and OLMo.
    before_mlp = "pre_feedforward" if config.norm_after else "post_attention"

    def norms(at: str, before: str, after: str) -> dict[str, Any]:
        reading = tensors.norm(f"{at}.{before}_layernorm", config) if config.norm_before else {}
        gain = tensors.take_if(config.norm_after, f"{at}.{after}_layernorm.weight", d)
        return reading | {"out_gain": gain}

    def qk_gains(at: str) -> dict[str, Any]:
        if config.qk_norm == "none":
            return {}
        sizes = {"q": config.n_heads, "k": config.n_kv_heads}
        spans = sizes if config.qk_norm == "layer" else {"q": 1, "k": 1}
        return {
            f"{side}_gain": take(f"{at}.self_attn.{side}_norm.weight", spans[side] * d_head)
            .view(-1, d_head)
            .expand(n_heads, d_head)
            for side, n_heads in sizes.items()
        }

    def attention(at: str) -> Attention:
        return Attention(
            **norms(at, "input", "post_attention"),
            **tensors.projections(f"{at}.self_attn.{{}}_proj", config, biased),
            **qk_gains(at),
        )

    def mlp(at: str) -> MLP:
        return MLP(
            **norms(at, before_mlp, "post_feedforward"),
            W_gate=take(f"{at}.mlp.gate_proj.weight", d_mlp, d).T,
            W_in=take(f"{at}.mlp.up_proj.weight", d_mlp, d).T,
            W_out=take(f"{at}.mlp.down_proj.weight", d, d_mlp).T,
            b_gate=tensors.take_if(mlp_is_biased, f"{at}.mlp.gate_proj.bias", d_mlp),
            b_in=tensors.take_if(mlp_is_biased, f"{at}.mlp.up_proj.bias", d_mlp),
            b_out=tensors.take_if(mlp_is_biased, f"{at}.mlp.down_proj.bias", d),
        )

    W_E = take("embed_tokens.weight", config.d_vocab, d)
    W_U = tensors.unembedding(W_E, settings.get("tie_word_embeddings", False))
    layers = [f"layers.{layer}" for layer in range(config.n_layers)]
    return Stored(
        Embedding(W_E),
        [attention(at) for at in layers],
        [mlp(at) for at in layers],
        Unembedding(**tensors.norm("norm", config), W_U=W_U),
    )
