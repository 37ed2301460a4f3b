"""A logit, or a neuron's pre-activation, as an exact sum of paths."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from qkov.activations.frozen import BIAS, Frozen
from qkov.activations.path_search import Path, search_paths
from qkov.activations.path_sum import BEFORE_CAP, Expansion
from qkov.errors import InputError, check_at_least, check_index
from qkov.linalg.scores import centre
from qkov.model.folding import fold_bias, fold_reader
from qkov.model.model import Model, analysis
from qkov.text.batch import Text
from qkov.views.tokens import quoted

MAX_PATHS = 20_000
_DEFAULT_PATHS = 100
_ALL_PATHS_UP_TO = 2_000


@analysis
def expand_logit(
    model: Model,
    text: Text,
    target: str | int | Tensor | None = None,
    *,
    versus: str | int | Tensor | None = None,
    position: int = -1,
    max_paths: int | None = None,
    bos: bool = True,
) -> Expansion:
    """The target's logit, centred over the vocabulary or less that of `versus`, as paths.

    The target is by default the model's top prediction. Every path through no head or one is
    listed, and the strongest `max_paths` through more: by default all in a small model, else 100.
    """
    vocabulary, ids = model.vocabulary, model.one_text(text, bos=bos)
    position = model.position("Position", position, ids)
    target_id = None if target is None else vocabulary.single_id(target, "target")
    rivals = [] if versus is None else [vocabulary.single_id(versus, "rival token")]
    n_paths = _n_paths(model, len(model.layers), max_paths)
    frozen = Frozen(model, ids, "pattern", last=position)
    logits = centre(model.forward().uncapped_logits(frozen.final[-1]))
    compared = torch.tensor([int(logits.argmax()) if target_id is None else target_id, *rivals])
    signs = logits.new_tensor([1, -1][: len(compared)])

    unembedding, n_layers = model.unembedding(), len(model.layers)
    direction = unembedding.columns(compared) @ signs / frozen("final_scale", n_layers)[-1]
    constant = float(unembedding.bias(compared) @ signs)
    names = vocabulary.tokens(compared)
    return Expansion(
        title="Logit of "
        + " minus that of ".join(map(quoted, names))
        + BEFORE_CAP * bool(model.config.logit_cap),
        unit="logit",
        total=float(logits[compared] @ signs),
        target=names[0],
        versus=names[1] if rivals else None,
        **_expand(frozen, n_layers, n_layers, direction, constant, n_paths),
    )


@analysis
def expand_neuron(
    model: Model,
    text: Text,
    layer: int,
    neuron: int,
    *,
    position: int = -1,
    max_paths: int | None = None,
    bos: bool = True,
) -> Expansion:
    """The input of one neuron's activation function, as paths. In a gated MLP that is the gate."""
    config, ids = model.config, model.one_text(text, bos=bos)
    position = model.position("Position", position, ids)
    layer = check_index("MLP", layer, len(model.weights.stored.mlps))
    neuron = check_index("Neuron", neuron, config.d_mlp)
    n_attention = layer if config.parallel else layer + 1
    n_paths = _n_paths(model, n_attention, max_paths)
    frozen = Frozen(model, ids, "pattern", "mlp_pre", last=position, n_layers=layer + 1)

    mlp = model.weights.mlp(layer)
    W, b = mlp.activated
    direction = fold_reader(W[:, [neuron]], mlp, config)[:, 0] / frozen("mlp_scale", layer)[-1]
    constant = float(fold_bias(W, b, mlp)[neuron])
    return Expansion(
        title=f"Pre-activation of neuron {neuron} in mlp.{layer}",
        unit="preactivation",
        total=float(frozen("mlp_pre", layer)[-1, neuron]),
        **_expand(frozen, n_attention, layer, direction, constant, n_paths),
    )


def _n_paths(model: Model, n_layers: int, max_paths: int | None) -> int:
    """How many paths through two or more heads to list."""
    n_heads, has_mlps = model.config.n_heads, model.config.d_mlp > 0
    n_possible = sum(
        (3 + layer * has_mlps) * n_heads * ((1 + n_heads) ** (n_layers - 1 - layer) - 1)
        for layer in range(n_layers)
    )
    if max_paths is None:
        return n_possible if n_layers <= 2 or n_possible <= _ALL_PATHS_UP_TO else _DEFAULT_PATHS
    check_at_least("max_paths", max_paths, 0)
    if min(max_paths, n_possible) > MAX_PATHS:
        raise InputError(
            f"This model has up to {n_possible:,} paths, and at most {MAX_PATHS:,} can be listed. "
            "Lower max_paths: the remainder holds the exact sum of the rest."
        )
    return min(max_paths, n_possible)


def _expand(
    frozen: Frozen,
    n_attention: int,
    n_mlps: int,
    direction: Float[Tensor, " d_model"],
    constant: float,
    n_paths: int,
) -> dict[str, Any]:
    """The fields of an `Expansion` of stream · direction + constant, at the last position."""
    names, sources = frozen.sources(n_attention, n_mlps)
    by_position = torch.zeros_like(sources[..., 0])
    by_position[:, -1] = sources[:, -1] @ direction
    by_position[names.index(BIAS), -1] += constant
    direct = [Path(n, (), float(row[-1]), row) for n, row in zip(names, by_position, strict=True)]
    through_heads, remainder = search_paths(frozen, n_attention, direction, n_paths)
    return {
        "position": len(frozen.ids) - 1,
        "tokens": frozen.model.vocabulary.tokens(frozen.ids),
        "paths": direct + through_heads,
        "remainder": remainder,
    }
