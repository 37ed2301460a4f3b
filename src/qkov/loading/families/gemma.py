"""Gemma 2 and 3: norms before and after each sublayer, scaled embeddings, and sliding windows."""

from dataclasses import replace
from typing import Any

from qkov.loading.families import llama
from qkov.loading.rotary import read_rotary, rotary_settings
from qkov.loading.settings import Settings
from qkov.loading.tensors import Tensors
from qkov.model.config import Config, Scoring
from qkov.model.layout import Stored

PREFIX = llama.PREFIX


def read_config(settings: Settings) -> Config:
    settings.assume(
        hidden_size=2304,
        intermediate_size=9216,
        num_hidden_layers=26,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        hidden_activation="gelu_pytorch_tanh",
        tie_word_embeddings=True,
        sliding_window=4096,
        bos_token_id=2,
    )
    config = _second(settings) if settings.get("model_type", "") == "gemma2" else _third(settings)
    scale = settings.get("query_pre_attn_scalar", 256.0) ** -0.5
    return replace(
        config,
        scoring=tuple(replace(scoring, scale=scale) for scoring in config.scoring),
        norm_after=True,
        embedding_scale=config.d_model**0.5,
        logit_cap=settings.optional("final_logit_softcapping", float),
    )


def read_weights(config: Config, settings: Settings, tensors: Tensors) -> Stored:
    tensors.add_one_to("norm.weight")  # Gemma stores each gain less one
    return llama.read_weights(config, settings, tensors)


def _second(settings: Settings) -> Config:
    """Every other layer slides, and scores have a soft cap."""
    settings.assume(vocab_size=256000, max_position_embeddings=8192)
    settings.assume(attn_logit_softcapping=50.0, final_logit_softcapping=30.0)
    config = llama.decoder_config(settings, rotary_settings(settings), "hidden_activation")
    cap = settings.optional("attn_logit_softcapping", float)
    config = replace(config, scoring=tuple(replace(s, cap=cap) for s in config.scoring))
    slides = llama.sliding_layers(settings, [i % 2 == 0 for i in range(config.n_layers)])
    return llama.with_windows(config, settings.optional("sliding_window", int), slides)


def _third(settings: Settings) -> Config:
    """Five layers in six slide, with a rotary base of their own. A QK-norm replaces the cap."""
    settings.assume(vocab_size=262208, max_position_embeddings=131072)
    settings.skip("attn_logit_softcapping")  # transformers ignores it
    full = _rotary(settings, llama.FULL, "rope_theta", 1e6) | settings.section("rope_scaling")
    if "type" in settings.section("rope_scaling") and "rope_type" not in full:
        raise settings.unsupported("rope_scaling", "Name its kind with rope_type.")
    config = llama.decoder_config(settings, full, "hidden_activation")
    near = _rotary(settings, llama.SLIDING, "rope_local_base_freq", 1e4)
    sliding = Scoring(
        scale=1.0,
        rotary=read_rotary(near, config.d_head, config.n_ctx, is_whole=True),
        window=settings.optional("sliding_window", int),
    )
    period = settings.get("sliding_window_pattern", 6)
    slides = llama.sliding_layers(settings, [(i + 1) % period > 0 for i in range(config.n_layers)])
    layers = zip(config.scoring, slides, strict=True)
    return replace(config, scoring=tuple(sliding if w else s for s, w in layers), qk_norm="head")


def _rotary(settings: Settings, kind: str, base_key: str, base: float) -> dict[str, Any]:
    by_kind = Settings(settings.section("rope_parameters"))
    if by_kind.unread - {llama.FULL, llama.SLIDING}:
        raise settings.unsupported("rope_parameters", "Gemma 3 has a set for each layer type.")
    return {"rope_theta": settings.get(base_key, base)} | by_kind.section(kind)
