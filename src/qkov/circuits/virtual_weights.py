"""Virtual weights: what one part writes to the residual stream, as a later part reads it."""

from __future__ import annotations

import re
from dataclasses import dataclass

import torch
from jaxtyping import Bool
from torch import Tensor

from qkov.errors import InputError, check_at_least, check_index
from qkov.linalg.lowrank import LowRank
from qkov.linalg.scores import ratio
from qkov.linalg.topk import row_blocks
from qkov.model.folding import fold_reader, fold_writer
from qkov.model.head import HeadLike
from qkov.model.model import Model, analysis
from qkov.results import Result, result
from qkov.text.token import Token
from qkov.text.vocabulary import Vocabulary
from qkov.views.table import Table

_MLP = re.compile(r"mlp[. ]?(\d{1,9})(\.gate)?")
_HEAD_INPUT = re.compile(r"(.+)\.([qkv])", re.IGNORECASE)


@dataclass(frozen=True)
class _End:
    name: str
    matrix: Tensor  # a writer's is [unit, d_model], a reader's [d_model, unit]
    time: float  # a layer's attention reads at its number
    vocabulary: Vocabulary | None = None  # if the units are tokens

    def label(self, unit: int) -> Token | int:
        return self.vocabulary.token(unit) if self.vocabulary else unit

    def listed(self, n_units: int) -> Bool[Tensor, " unit"]:
        return self.vocabulary.named if self.vocabulary else torch.ones(n_units, dtype=torch.bool)


@result
class VirtualWeights(Result):
    writer: str
    reader: str
    matrix: LowRank  # [writer's unit, reader's unit]
    score: float
    baseline: float
    strongest: list[tuple[Token | int, Token | int, float]]

    def table(self) -> Table:
        title = f"Strongest virtual weights from {self.writer} to {self.reader}"
        return Table.of_rows(title, ["writes", "reads", "weight"], self.strongest)

    def notes(self) -> list[str]:
        return [
            f"The matrix is {list(self.matrix.shape)}, with the reader's norm folded in, less its "
            f"scale. ‖W_out W_in‖ / (‖W_out‖ ‖W_in‖) is {self.score:.4f}; random matrices give "
            f"{self.baseline:.4f}.",
            "Tokens and neurons mean something one by one. A head's dimensions do not.",
        ]


@analysis
def virtual_weights(model: Model, writer: HeadLike, reader: str, *, k: int = 20) -> VirtualWeights:
    """W_out^writer W_in^reader, with its k entries that are largest in size.

    Writers: "embed", "position", a head such as "4.11", or "mlp.3".
    Readers: "5.5.q", "5.5.k", "5.5.v" (before any rotation), "mlp.5", "mlp.5.gate" or "unembed".
    """
    check_at_least("k", k, 1)
    source, sink = _writer(model, writer), _reader(model, reader)
    if sink.time < source.time:
        raise InputError(f"{sink.name} reads the stream before {source.name} writes to it.")
    matrix = LowRank(source.matrix, sink.matrix)
    return VirtualWeights(
        writer=source.name,
        reader=sink.name,
        matrix=matrix,
        score=float(ratio(matrix.norm(), source.matrix.norm() * sink.matrix.norm())),
        baseline=model.config.d_model**-0.5,
        strongest=_strongest(matrix, source, sink, k),
    )


def _strongest(
    matrix: LowRank, source: _End, sink: _End, k: int
) -> list[tuple[Token | int, Token | int, float]]:
    """The k largest entries lie in the k rows with the largest peaks."""
    rows = source.listed(matrix.shape[0]).nonzero()[:, 0]
    columns = sink.listed(matrix.shape[1]).nonzero()[:, 0]
    listed = matrix[rows, columns]
    peaks = torch.cat([block.abs_().amax(1) for block in row_blocks(listed.left, listed.right)])
    best = peaks.topk(min(k, len(rows))).indices
    entries = listed[best].dense().flatten()
    places = entries.abs().topk(min(k, len(entries))).indices.tolist()
    return [
        (
            source.label(int(rows[int(best[place // len(columns)])])),
            sink.label(int(columns[place % len(columns)])),
            float(entries[place]),
        )
        for place in places
    ]


def _writer(model: Model, name: HeadLike) -> _End:
    config = model.config
    if name == "embed":
        return _End("embed", model.W_E, 0, model.vocabulary)
    if name == "position":
        if config.positions != "learned":
            raise InputError(f"Positions are {config.positions!r} here, and write no stream.")
        return _End("position", fold_writer(model.weights.positions(slice(None)), config), 0)
    if isinstance(name, str) and (mlp := _MLP.fullmatch(name)) and not mlp[2]:
        layer = _mlp_layer(model, mlp[1])
        weights = model.weights.mlp(layer)
        return _End(f"mlp.{layer}", fold_writer(weights.W_out, config, weights), layer + 1)
    if isinstance(name, str) and not any(c.isdigit() for c in name[:2]):
        raise InputError(f'{name!r} is not a writer. Try "embed", "position", "4.11" or "mlp.3".')
    head = model.head(name)
    return _End(str(head), head.W_O, head.layer + 0.5)


def _reader(model: Model, name: str) -> _End:
    config = model.config
    if name == "unembed":
        return _End(name, model.W_U, config.n_layers, model.vocabulary)
    if mlp := _MLP.fullmatch(str(name)):
        layer = _mlp_layer(model, mlp[1])
        weights = model.weights.mlp(layer)
        if (matrix := weights.W_gate if mlp[2] else weights.W_in) is None:
            raise InputError("This model's MLPs have no gate.")
        return _End(name, fold_reader(matrix, weights, config), layer + 0.5 * (not config.parallel))
    if side := _HEAD_INPUT.fullmatch(str(name)):
        head = model.head(side[1])
        return _End(f"{head}.{side[2].lower()}", getattr(head, f"W_{side[2].upper()}"), head.layer)
    raise InputError(
        f'{name!r} is not a reader. Try "5.5.q", "5.5.k", "5.5.v", "mlp.5" or "unembed".'
    )


def _mlp_layer(model: Model, layer: str) -> int:
    return check_index("MLP", int(layer), len(model.weights.stored.mlps))
