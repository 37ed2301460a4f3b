"""`qkov.load`."""

import os
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from qkov.devices import usable_device
from qkov.errors import InputError, LoadError, UnsupportedError
from qkov.loading import checkpoint, in_memory
from qkov.loading.families import (
    gemma,
    gemma_with_vision,
    gpt2,
    gpt_neo,
    gpt_neox,
    llama,
    mistral,
    olmo2,
    phi3,
    qwen,
    transformer_lens,
)
from qkov.loading.files import Files, locate
from qkov.loading.settings import Settings
from qkov.loading.tensors import Tensors, read_state_dict, read_tensors
from qkov.loading.tokenizer import read_vocabulary
from qkov.model.config import Config
from qkov.model.layout import Stored
from qkov.model.model import Model
from qkov.model.weights import Weights

FAMILIES = {
    "gemma2": gemma,
    "gemma3": gemma_with_vision,
    "gemma3_text": gemma,
    "gpt2": gpt2,
    "gpt_neo": gpt_neo,
    "gpt_neox": gpt_neox,
    "llama": llama,
    "mistral": mistral,
    "olmo2": olmo2,
    "phi3": phi3,
    "qwen2": qwen,
    "qwen3": qwen,
}


def load(
    source: str | os.PathLike[str] | torch.nn.Module,
    *,
    revision: str | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype = torch.float32,
    tokenizer: Any = None,
) -> Model:
    """Open a hub id, a folder or a model in memory. Weights are read as they are needed.

    `dtype`, float32 or float64, is the precision of the arithmetic, whatever the checkpoint's.
    `device` is the CPU, or for a model in memory the device that it is on. `tokenizer` is a hub
    id, a folder or a tokenizer object, to use in place of the model's own.
    """
    working_dtype = _working_dtype(dtype)
    own_tokenizer: Any
    if isinstance(source, str | os.PathLike):
        if checkpoint.is_checkpoint(source):
            if tokenizer is not None:
                raise LoadError(
                    f"{source} was trained with its own tokenizer. Leave out tokenizer=."
                )
            return checkpoint.read_model(
                source, revision, working_dtype, usable_device(device or "cpu")
            )
        files = locate(source, revision)
        settings = _read_settings(files)
        config = _read_config(settings)  # refuse a model before its weights download
        place = usable_device(device or "cpu")
        read = read_state_dict if _family(settings) is transformer_lens else read_tensors
        weights = Weights(_convert(config, settings, read(files)), working_dtype, place)
        name, own_tokenizer = files.name, files
        if tokenizer is None and "tokenizer_name" in settings.values:
            own_tokenizer = _with_tokenizer(source, revision) or _with_tokenizer(
                settings.get("tokenizer_name", "")
            )
    else:
        settings, state = in_memory.contents(source, revision)
        config = _read_config(settings)
        stored = _convert(config, settings, state)
        place = usable_device(device or stored.embedding.W_E.device)
        weights = Weights(stored, working_dtype, place, keep=False, check=in_memory.watch(state))
        name = getattr(source, "name_or_path", "")
        own_tokenizer = getattr(source, "tokenizer", None)
        if name and tokenizer is None:
            own_tokenizer = _with_tokenizer(name)
    vocabulary = read_vocabulary(
        own_tokenizer if tokenizer is None else tokenizer,
        settings,
        config.d_vocab,
        is_required=tokenizer is not None,
    )
    return Model(name or type(source).__name__, config, weights, vocabulary)


def _read_settings(files: Files) -> Settings:
    if (values := files.read_json("config.json")) is None:
        raise LoadError(
            f"Cannot find the model {files.name}: it has no config.json. "
            "Give a hub id, or a folder that save_pretrained wrote."
        )
    return Settings(values)


def _family(settings: Settings) -> ModuleType:
    if transformer_lens.describes(settings.values):
        return transformer_lens
    model_type = settings.get("model_type", "")
    if model_type not in FAMILIES:
        raise UnsupportedError(
            f"qkov does not implement the config's model_type={model_type!r}. "
            f"It reads these families: {', '.join(FAMILIES)}, and TransformerLens's own."
        )
    return FAMILIES[model_type]


def _read_config(settings: Settings) -> Config:
    config: Config = _family(settings).read_config(settings)
    settings.refuse_other_maths()
    return config


def _convert(config: Config, settings: Settings, named: dict[str, Tensor]) -> Stored:
    family = _family(settings)
    tensors = Tensors(named, family.PREFIX)
    stored: Stored = family.read_weights(config, settings, tensors)
    tensors.check_all_read()
    return stored


def _with_tokenizer(source: str | os.PathLike[str], revision: str | None = None) -> Files | None:
    """The place, if it is still there and has a tokenizer. A model can do without one."""
    try:
        files = locate(source, revision)
        return files if files.find("tokenizer.json") or files.find("merges.txt") else None
    except LoadError:
        return None


def _working_dtype(dtype: str | torch.dtype) -> torch.dtype:
    for allowed in (torch.float32, torch.float64):
        if str(allowed).removeprefix("torch.") == str(dtype).removeprefix("torch."):
            return allowed
    raise InputError(
        f"dtype must be float32 or float64, got {dtype}. "
        "Half-precision checkpoints need no option: each layer is widened as it is read."
    )
