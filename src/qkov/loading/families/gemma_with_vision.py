"""The language model inside Gemma 3 of 4B weights and up, which also reads images."""

from qkov.loading.families import gemma
from qkov.loading.settings import Settings
from qkov.loading.tensors import Tensors
from qkov.model.config import Config
from qkov.model.layout import Stored

PREFIX = gemma.PREFIX


def read_config(settings: Settings) -> Config:
    text = _text_settings(settings)
    text.refuse_other_maths("final_logit_softcapping")  # transformers drops it in this class only
    config = gemma.read_config(text)
    text.refuse_other_maths()
    settings.values.setdefault("bos_token_id", text.values.get("bos_token_id"))
    return config


def read_weights(config: Config, settings: Settings, tensors: Tensors) -> Stored:
    tensors.drop(r"(vision_tower|multi_modal_projector)\..*")
    tensors.rename(r"^language_model\.(model\.)?", "")
    return gemma.read_weights(config, _text_settings(settings), tensors)


def _text_settings(settings: Settings) -> Settings:
    is_tied = settings.get("tie_word_embeddings", True)
    return Settings(settings.section("text_config") | {"tie_word_embeddings": is_tied})
