"""qkov's own checkpoints. docs/training.md describes the format."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Int
from safetensors.torch import save
from tokenizers import Tokenizer
from torch import Tensor

from qkov.errors import LoadError, check_choice
from qkov.files import expanded, write_whole
from qkov.loading.files import locate
from qkov.loading.tensors import read_file
from qkov.loading.tokenizer import read_tokenizer
from qkov.model.model import Model
from qkov.model.weights import Weights
from qkov.text.vocabulary import Vocabulary

FORMAT_VERSION = 1
MODEL_TYPE = "qkov"
LATEST = "model.safetensors"

PathLike = str | os.PathLike[str]


def is_checkpoint(source: PathLike) -> bool:
    is_there = os.path.isfile(expanded(source) / "config.json")  # noqa: PTH113 - never raises
    return (
        is_there and (locate(source).read_json("config.json") or {}).get("model_type") == MODEL_TYPE
    )


def write_description(
    folder: Path,
    architecture: dict[str, Any],
    training: dict[str, Any],
    tokenizer: Tokenizer,
    start_id: int,
    counts: Int[Tensor, " vocab"],
    held_out: Int[Tensor, "window pos"],
) -> None:
    """All that stays the same through a run. The config comes last, and marks the rest as whole."""
    (folder / "snapshots").mkdir(exist_ok=True)
    write_whole(folder / "tokenizer.json", tokenizer.to_str())
    write_whole(folder / "tokens.safetensors", save({"counts": counts, "held_out": held_out.int()}))
    config = {
        "model_type": MODEL_TYPE,
        "format_version": FORMAT_VERSION,
        "architecture": architecture,
        "start_token_id": start_id,
        "training": training,
    }
    write_whole(folder / "config.json", json.dumps(config, indent=2) + "\n")


def write_weights(folder: Path, step: int, tensors: dict[str, Tensor]) -> None:
    packed = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    content = save(packed | {"step": torch.tensor(step)})
    write_whole(folder / "snapshots" / f"step{step}.safetensors", content)
    write_whole(folder / LATEST, content)


def read_config(folder: PathLike) -> dict[str, Any]:
    config = locate(folder).read_json("config.json") or {}
    if config.get("format_version") != FORMAT_VERSION:
        raise LoadError(
            f"{folder} has format_version={config.get('format_version')!r}, but this qkov reads "
            f"format {FORMAT_VERSION}. Upgrade qkov."
        )
    if missing := {"architecture", "start_token_id", "training"} - config.keys():
        raise LoadError(f"The config.json of {folder} lacks {', '.join(sorted(missing))}.")
    return config


def revisions(folder: PathLike) -> list[str]:
    """The names of a run's snapshots, in the order of training."""
    names = [path.stem for path in expanded(folder).glob("snapshots/step*.safetensors")]
    return sorted(names, key=lambda name: (len(name), name))


def read_held_out(folder: PathLike) -> Int[Tensor, "window pos"]:
    """The ids that a run never trained on, each row after a start token."""
    return read_file(expanded(folder) / "tokens.safetensors")["held_out"].long()


def read_model(
    folder: PathLike, revision: str | None, dtype: torch.dtype, device: torch.device
) -> Model:
    config, path = read_config(folder), expanded(folder)
    if revision is not None:
        check_choice("The revision", revision, revisions(path))
    tensors = read_file(path / (f"snapshots/{revision}.safetensors" if revision else LATEST))
    step, n_steps = int(tensors.pop("step")), config["training"]["steps"]
    built = Model.from_weights(**tensors, **config["architecture"])
    counts = read_file(path / "tokens.safetensors")["counts"]
    tokenizer, _ = read_tokenizer(path)
    return replace(
        built,
        name=str(path) + f" at step {step} of {n_steps}" * (step < n_steps),
        folder=path.resolve(),
        step=step,
        weights=Weights(built.weights.stored, dtype, device),
        vocabulary=Vocabulary(built.config.d_vocab, tokenizer, config["start_token_id"], counts),
    )
