"""Phi-3: Llama with fused matrices, a sliding window, and LongRoPE on part of each head."""

from qkov.loading.families import llama
from qkov.loading.rotary import rotary_settings
from qkov.loading.settings import Settings
from qkov.loading.tensors import Tensors
from qkov.model.config import Config
from qkov.model.layout import Stored

PREFIX = llama.PREFIX


def read_config(settings: Settings) -> Config:
    settings.assume(
        vocab_size=32064,
        hidden_size=3072,
        intermediate_size=8192,
        max_position_embeddings=4096,
        original_max_position_embeddings=4096,
        rms_norm_eps=1e-5,
        bos_token_id=1,
    )
    # The published configs point to a copy of the code that transformers now includes.
    if str(settings.section("auto_map").get("AutoModelForCausalLM")).endswith(".Phi3ForCausalLM"):
        settings.skip("auto_map")
    rotary = rotary_settings(settings)
    if rotary.get("rope_type", rotary.get("type")) in ("su", "yarn"):  # LongRoPE's earlier names
        rotary["rope_type"] = "longrope"
    config = llama.decoder_config(settings, rotary, rotates_whole_heads=False)
    return llama.with_windows(config, settings.optional("sliding_window", int))


def read_weights(config: Config, settings: Settings, tensors: Tensors) -> Stored:
    n_queries, n_keys = (n * config.d_head for n in (config.n_heads, config.n_kv_heads))
    for layer in range(config.n_layers):
        attention, mlp = (
            f"layers.{layer}.{part}.{{}}_proj.weight" for part in ("self_attn", "mlp")
        )
        tensors.split(attention, "qkv", config.d_model, q=n_queries, k=n_keys, v=n_keys)
        tensors.split(mlp, "gate_up", config.d_model, gate=config.d_mlp, up=config.d_mlp)
    return llama.decoder_weights(config, settings, tensors)
