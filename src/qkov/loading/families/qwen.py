"""Qwen2 and 2.5, with biases on Q, K and V, and Qwen3, with a QK-norm on each head."""

from dataclasses import replace

from qkov.loading.families import llama
from qkov.loading.settings import Settings
from qkov.loading.tensors import Tensors
from qkov.model.config import Config
from qkov.model.layout import Stored

PREFIX = llama.PREFIX


def read_config(settings: Settings) -> Config:
    settings.assume(
        vocab_size=151936,
        intermediate_size=22016,
        num_key_value_heads=32,
        max_position_embeddings=32768,
        sliding_window=4096,
    )
    if is_third := _is_third(settings):
        settings.assume(head_dim=128)
    config = replace(llama.read_config(settings), qk_norm="head" if is_third else "none")
    window, n_full = settings.optional("sliding_window", int), settings.get("max_window_layers", 28)
    if not settings.get("use_sliding_window", False):
        return config
    slides = llama.sliding_layers(settings, [i >= n_full for i in range(config.n_layers)])
    return llama.with_windows(config, window, slides)


def read_weights(config: Config, settings: Settings, tensors: Tensors) -> Stored:
    biased = "qkvo" * settings.get("attention_bias", False) if _is_third(settings) else "qkv"
    return llama.decoder_weights(config, settings, tensors, biased)


def _is_third(settings: Settings) -> bool:
    return settings.get("model_type", "") == "qwen3"
