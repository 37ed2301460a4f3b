"""A checkpoint's tensors by name, memory-mapped."""

import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from qkov.errors import LoadError, UnsupportedError
from qkov.loading.files import Files
from qkov.model.config import Config

_FILE_NAMES = ("model.safetensors", "pytorch_model.bin")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Constants that some versions of transformers save beside the weights.
_BUFFERS = r".*\.((attn|attention)\.(bias|masked_bias)|rotary_emb\.\w*inv_freq)"


class Tensors:
    """Hands each tensor to a converter once, checked against the shape that the config implies."""

    def __init__(self, tensors: Mapping[str, Tensor], prefix: str) -> None:
        self._unread = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
        self.drop(_BUFFERS)

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._unread:
            raise LoadError(f"The weights lack the tensor {name}, which the config calls for.")
        tensor = self._unread.pop(name)
        if tensor.dtype not in _FLOATS:
            raise UnsupportedError(
                f"{name} is stored as {tensor.dtype}. Use the model's unquantised weights."
            )
        if tensor.shape != shape:
            raise LoadError(
                f"{name} has shape {list(tensor.shape)}, but the config implies {list(shape)}."
            )
        return tensor

    def take_if(self, is_present: bool, name: str, *shape: int) -> Tensor | None:
        return self.take(name, *shape) if is_present else None

    def norm(self, name: str, config: Config) -> dict[str, Any]:
        """The norm's fields of a `Reader`."""
        return {
            "norm_gain": self.take(f"{name}.weight", config.d_model),
            "norm_bias": self.take_if(config.norm == "layer", f"{name}.bias", config.d_model),
        }

    def projections(self, name: str, config: Config, biased: str, out: str = "o") -> dict[str, Any]:
        """The matrices of an `Attention`, from four linear layers. `name` has a {} for the letter.

        `biased` names those that have a bias, out of "qkvo".
        """
        d, d_head, found = config.d_model, config.d_head, dict[str, Any]()
        for side, n in {
            "q": config.n_heads,
            "k": config.n_kv_heads,
            "v": config.n_kv_heads,
        }.items():
            weight = self.take(f"{name.format(side)}.weight", n * d_head, d)
            bias = self.take_if(side in biased, f"{name.format(side)}.bias", n * d_head)
            found[f"W_{side.upper()}"] = weight.view(n, d_head, d).mT
            found[f"b_{side.upper()}"] = None if bias is None else bias.view(n, d_head)
        W_O = self.take(f"{name.format(out)}.weight", d, config.n_heads * d_head)
        b_O = self.take_if("o" in biased, f"{name.format(out)}.bias", d)
        return found | {"W_O": W_O.T.view(config.n_heads, d_head, d), "b_O": b_O}

    def two_layers(self, first: str, second: str, config: Config) -> dict[str, Any]:
        """The matrices of an `MLP` with biases and no gate, from two linear layers."""
        return {
            "W_in": self.take(f"{first}.weight", config.d_mlp, config.d_model).T,
            "b_in": self.take(f"{first}.bias", config.d_mlp),
            "W_out": self.take(f"{second}.weight", config.d_model, config.d_mlp).T,
            "b_out": self.take(f"{second}.bias", config.d_model),
        }

    def split(self, name: str, whole: str, width: int, **n_rows: int) -> None:
        """Replace a fused matrix by its parts. `name` has a {} for the name of either."""
        fused = self.take(name.format(whole), sum(n_rows.values()), width)
        self._unread |= zip(map(name.format, n_rows), fused.split([*n_rows.values()]), strict=True)

    def add_one_to(self, suffix: str) -> None:
        """In float64, which loses no digit of any stored type."""
        chosen = {name: t for name, t in self._unread.items() if name.endswith(suffix)}
        self._unread |= {name: tensor.double() + 1 for name, tensor in chosen.items()}

    def rename(self, pattern: str, replacement: str) -> None:
        self._unread = {re.sub(pattern, replacement, n): t for n, t in self._unread.items()}

    def drop(self, pattern: str) -> None:
        self._unread = {n: t for n, t in self._unread.items() if not re.fullmatch(pattern, n)}

    def unembedding(self, W_E: Tensor, is_tied: bool, name: str = "lm_head.weight") -> Tensor:
        """W_U, which a checkpoint with tied embeddings may leave out."""
        return (W_E if is_tied and name not in self else self.take(name, *W_E.shape)).T

    def check_all_read(self) -> None:
        if self._unread:
            raise UnsupportedError(
                f"The weights hold {len(self._unread)} tensors that the config does not account "
                f"for, such as {next(iter(self._unread))}. qkov reads plain causal language models."
            )


def read_tensors(files: Files) -> dict[str, Tensor]:
    for name in _FILE_NAMES:
        tensors: dict[str, Tensor] = {}
        for path in _shards(files, name):
            tensors |= read_file(path)
        if tensors:
            return tensors
    raise LoadError(
        f"{files.name} has no weights file: found neither {' nor '.join(_FILE_NAMES)}, "
        "nor an index of shards. Download or save the model again."
    )


def read_state_dict(files: Files) -> dict[str, Tensor]:
    """TransformerLens has no fixed name for its file, but the public ones end in final.pth."""
    if path := files.find("model_final.pth"):
        return read_file(path)
    saved = [name for name in files.names() if name.endswith((".pt", ".pth", ".safetensors"))]
    saved = [name for name in saved if name.endswith("final.pth")] or saved
    if len(saved) != 1 or (path := files.find(saved[0])) is None:
        raise LoadError(
            f"{files.name} must hold one .pt, .pth or .safetensors file beside its config, or one "
            f"named model_final.pth; it holds {', '.join(saved) or 'none':.200}."
        )
    return read_file(path)


def _shards(files: Files, name: str) -> list[Path]:
    if whole := files.find(name):
        return [whole]
    index = files.read_json(f"{name}.index.json") or {}
    paths = []
    for shard in sorted(set(index.get("weight_map", {}).values())):
        if (path := files.find(shard)) is None:
            raise LoadError(f"{files.name} lacks the weights file {shard}, which its index lists.")
        paths.append(path)
    return paths


def read_file(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return dict(torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))
    except Exception as error:  # neither library documents what it raises
        reason = str(error).partition("\n")[0]
        raise LoadError(
            f"Cannot read the weights file {path}: it is missing, truncated or damaged "
            f"({reason:.120}). Download or save it again."
        ) from error
