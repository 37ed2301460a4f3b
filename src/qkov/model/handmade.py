"""Models built from tensors, for teaching and tests."""

from collections.abc import Sequence
from typing import Any

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from torch import Tensor

from qkov.errors import InputError, check_choice
from qkov.model.config import Config, NormKind, Positions, Scoring
from qkov.model.layout import MLP, Attention, Embedding, Stored, Unembedding
from qkov.model.rotary import Rotary, geometric_frequencies
from qkov.model.weights import Weights
from qkov.text.vocabulary import Vocabulary

AXES = {
    "W_E": "vocab d_model",
    "W_pos": "ctx d_model",
    "W_U": "d_model vocab",
    "b_U": "vocab",
    "W_Q": "layer head d_model d_head",
    "W_K": "layer kv_head d_model d_head",
    "W_V": "layer kv_head d_model d_head",
    "W_O": "layer head d_head d_model",
    "b_Q": "layer head d_head",
    "b_K": "layer kv_head d_head",
    "b_V": "layer kv_head d_head",
    "b_O": "layer d_model",
    "smear": "layer head",
    "W_in": "layer d_model d_mlp",
    "W_gate": "layer d_model d_mlp",
    "W_out": "layer d_mlp d_model",
    "b_in": "layer d_mlp",
    "b_gate": "layer d_mlp",
    "b_out": "layer d_model",
}
_ATTENTION = ["W_Q", "W_K", "W_V", "W_O", "b_Q", "b_K", "b_V", "b_O", "smear"]
_MLP = ["W_in", "W_out", "W_gate", "b_in", "b_out", "b_gate"]
_NEEDS = (
    dict.fromkeys(_ATTENTION, _ATTENTION[:4])
    | {name: ["W_Q", "W_in", "W_out"] for name in _MLP}
    | {"b_gate": ["W_gate"]}
)


def assemble(
    W_E: Tensor,
    W_U: Tensor,
    *,
    positions: Positions | None = None,
    norm: NormKind = "none",
    norm_eps: float = 1e-5,
    activation: str = "gelu",
    scale: float | None = None,
    rotary_base: float = 10_000.0,
    n_ctx: int | None = None,
    words: Sequence[str] | None = None,
    **weights: Any,
) -> tuple[Config, Weights, Vocabulary]:
    """The parts of a model, from tensors named and shaped as in `AXES`.

    Without W_Q, W_K, W_V and W_O it has no layers, and without W_in and W_out no MLPs. Positions
    are "learned" if W_pos is given, else "none". `scale` multiplies q·k, by 1/√d_head unless
    given. `words` names the tokens, so that the model reads text split at spaces. Token 0 is the
    start token. The tensors are shared and not copied, so gradients reach them.
    """
    given = {"W_E": W_E, "W_U": W_U, **weights}
    tensors = {name: torch.as_tensor(t) for name, t in given.items() if t is not None}
    sizes = _sizes(tensors)
    positions = positions or ("learned" if "W_pos" in tensors else "none")
    if (positions in ("learned", "shortformer")) != ("W_pos" in tensors):
        raise InputError("W_pos goes with learned or shortformer positions, and they need it.")
    n_layers, d_head = sizes.get("layer", 0), sizes.get("d_head", 1)
    frequencies = geometric_frequencies(d_head // 2 * 2, rotary_base).tolist()
    rotary = Rotary(tuple(frequencies) if positions == "rotary" else ())
    config = Config(
        n_layers=n_layers,
        n_heads=sizes.get("head", 1),
        n_kv_heads=sizes.get("kv_head", 1),
        d_model=sizes["d_model"],
        d_head=d_head,
        d_mlp=sizes.get("d_mlp", 0),
        d_vocab=sizes["vocab"],
        n_ctx=n_ctx or sizes.get("ctx", 1024),
        scoring=(Scoring(d_head**-0.5 if scale is None else float(scale), rotary),) * n_layers,
        positions=positions,
        norm=norm,
        norm_eps=norm_eps,
        activation=activation,
    )
    if config.n_ctx > sizes.get("ctx", config.n_ctx):
        raise InputError(f"n_ctx is {n_ctx}, but W_pos has only {sizes['ctx']} rows.")

    def of_layer(names: list[str], layer: int) -> dict[str, Tensor]:
        return {name: tensors[name][layer] for name in names if name in tensors}

    stored = Stored(
        Embedding(tensors["W_E"], tensors.get("W_pos")),
        [Attention(**of_layer(_ATTENTION, layer)) for layer in range(n_layers)],
        [MLP(**of_layer(_MLP, layer)) for layer in range(n_layers) if config.d_mlp],
        Unembedding(W_U=tensors["W_U"], b_U=tensors.get("b_U")),
    )
    is_double = any(tensor.dtype == torch.float64 for tensor in tensors.values())
    dtype = torch.float64 if is_double else torch.float32
    tokenizer = None if words is None else _word_tokenizer(words, config.d_vocab)
    return (
        config,
        Weights(stored, dtype, tensors["W_E"].device, keep=False),
        Vocabulary(config.d_vocab, tokenizer, start_id=0),
    )


def _sizes(tensors: dict[str, Tensor]) -> dict[str, int]:
    """The length of every axis, on which all the tensors must agree."""
    sizes: dict[str, int] = {}
    for name, tensor in tensors.items():
        check_choice("A weight's name", name, AXES)
        if missing := [other for other in _NEEDS.get(name, []) if other not in tensors]:
            raise InputError(f"{name} needs {' and '.join(missing)} too.")
        axes = AXES[name].split()
        expected = [sizes.setdefault(a, n) for a, n in zip(axes, tensor.shape, strict=False)]
        if tensor.ndim != len(axes) or list(tensor.shape) != expected:
            wanted = f" = {expected}" if tensor.ndim == len(axes) else ""
            raise InputError(
                f"{name} must have shape [{', '.join(axes)}]{wanted}, got {list(tensor.shape)}."
            )
    return sizes


def _word_tokenizer(words: Sequence[str], size: int) -> Tokenizer:
    ids = {word: i for i, word in enumerate(words)}
    if not len(words) == len(ids) == size:
        raise InputError(f"words must hold {size} distinct words, got {len(ids)} of {len(words)}.")
    tokenizer = Tokenizer(WordLevel(ids))
    tokenizer.pre_tokenizer = WhitespaceSplit()
    return tokenizer
