"""Mistral: Llama with a sliding window in every layer, or in none."""

from qkov.loading.families import llama
from qkov.loading.settings import Settings
from qkov.loading.tensors import Tensors
from qkov.model.config import Config
from qkov.model.layout import Stored

PREFIX = llama.PREFIX


def read_config(settings: Settings) -> Config:
    settings.assume(
        intermediate_size=14336,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        sliding_window=4096,
        bos_token_id=1,
    )
    settings.refuse_other_maths("layer_types")  # transformers obeys it in some classes only
    return llama.with_windows(llama.read_config(settings), settings.optional("sliding_window", int))


def read_weights(config: Config, settings: Settings, tensors: Tensors) -> Stored:
    return llama.decoder_weights(config, settings, tensors)
