"""`qkov.load`."""

import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from qkov.errors import InputError, LoadError, UnsupportedError
from qkov.loading import checkpoint, gpt2, gpt_neox, llama
from qkov.loading.files import Files, locate
from qkov.loading.settings import Settings
from qkov.loading.tensors import Tensors, read_tensors
from qkov.loading.tokenizer import read_vocabulary
from qkov.model.config import Config
from qkov.model.model import Model
from qkov.model.weights import Stored, Weights

FAMILIES = {"gpt2": gpt2, "gpt_neox": gpt_neox, "llama": llama}


def load(
    source: str | os.PathLike[str] | torch.nn.Module,
    *,
    revision: str | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype = torch.float32,
    tokenizer: Any = None,
) -> Model:
    """Open a hub id, a folder or a `transformers` model. Weights are read as they are needed.

    `dtype`, float32 or float64, is the precision of the arithmetic, whatever the checkpoint's.
    `device` is the CPU, or for a model in memory the device that it is on. `tokenizer` is a hub
    id, a folder or a tokenizer object, to use in place of the model's own.
    """
    working_dtype = _working_dtype(dtype)
    own_files: Files | None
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
        weights = Weights(_convert(config, settings, read_tensors(files)), working_dtype, place)
        name, own_files = files.name, files
    else:
        settings, state = _open_in_memory(source, revision)
        config = _read_config(settings)
        stored = _convert(config, settings, state)
        place = usable_device(device or stored.embedding.W_E.device)
        weights = Weights(stored, working_dtype, place, keep=False, check=_watch(state))
        name = getattr(source, "name_or_path", "")
        own_files = _origin(name) if name and tokenizer is None else None
    vocabulary = read_vocabulary(
        own_files if tokenizer is None else tokenizer,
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
    model_type = settings.get("model_type", "")
    if model_type not in FAMILIES:
        raise UnsupportedError(
            f"qkov does not implement the config's model_type={model_type!r}. "
            f"It reads these families: {', '.join(FAMILIES)}."
        )
    return FAMILIES[model_type]


def _read_config(settings: Settings) -> Config:
    family = _family(settings)
    settings.refuse_other_maths()
    config: Config = family.read_config(settings)
    return config


def _convert(config: Config, settings: Settings, named: dict[str, Tensor]) -> Stored:
    family = _family(settings)
    tensors = Tensors(named, family.PREFIX)
    stored: Stored = family.read_weights(config, settings, tensors)
    tensors.check_all_read()
    return stored


def _open_in_memory(source: Any, revision: str | None) -> tuple[Settings, dict[str, Tensor]]:
    if not hasattr(getattr(source, "config", None), "to_dict"):
        raise LoadError(
            f"Expected a hub id, a folder or a transformers model, got {type(source).__name__}."
        )
    if revision is not None:
        raise LoadError("A revision applies to a hub id, not to a model in memory.")
    state = source.state_dict()
    if any(tensor.is_meta for tensor in state.values()):
        raise LoadError("Some of this model's weights are not in memory. Load its folder instead.")
    return Settings(source.config.to_dict()), state


def _origin(name: str) -> Files | None:
    """Where a model in memory came from, if that is still there. It can do without a tokenizer."""
    try:
        files = locate(name)
        return files if files.find("config.json") else None
    except LoadError:
        return None


def _watch(state: dict[str, Tensor]) -> Callable[[], None]:
    """The tensors are shared with their owner, whose next training step would change them."""
    tracked = [tensor for tensor in state.values() if not tensor.is_inference()]
    versions = [tensor._version for tensor in tracked]

    def check() -> None:
        if versions != [tensor._version for tensor in tracked]:
            raise InputError(
                "The transformers model has changed since qkov.load, which shares its weights. "
                "Load it again, or load a copy.deepcopy of it to keep a snapshot."
            )

    return check


def _working_dtype(dtype: str | torch.dtype) -> torch.dtype:
    for allowed in (torch.float32, torch.float64):
        if str(allowed).removeprefix("torch.") == str(dtype).removeprefix("torch."):
            return allowed
    raise InputError(
        f"dtype must be float32 or float64, got {dtype}. "
        "Half-precision checkpoints need no option: each layer is widened as it is read."
    )


def usable_device(device: str | torch.device) -> torch.device:
    try:
        probe = torch.zeros(1, device=device)
        probe.item()
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"Cannot use the device {device!r}: {reason:.120}") from error
