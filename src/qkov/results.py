"""What every analysis returns: numbers that print well and say what they assumed."""

from __future__ import annotations

import html
import io
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, TypeVar, dataclass_transform

import torch
from jaxtyping import Bool
from rich.console import Console, Group
from rich.text import Text
from torch import Tensor

from qkov.model.head import head_name
from qkov.model.offsets import Offset, describe
from qkov.views.table import Table
from qkov.views.tokens import printable

if TYPE_CHECKING:
    import pandas

N_SHOWN = 20  # rows of a long table

R = TypeVar("R", bound="Result")


@dataclass_transform(frozen_default=True, kw_only_default=True, eq_default=False)
def result(cls: type[R]) -> type[R]:
    return dataclass(frozen=True, kw_only=True, eq=False, repr=False)(cls)


class Result(ABC):
    @abstractmethod
    def table(self) -> Table:
        """Every row."""

    @abstractmethod
    def notes(self) -> list[str]:
        """What the numbers mean, and what they assumed."""

    def summary(self, n_rows: int) -> list[Table]:
        """What a person is shown."""
        return [self.table().top(n_rows)]

    def to_frame(self) -> pandas.DataFrame:
        return frame_of(self.table())

    def to_dict(self) -> dict[str, Any]:
        """The rows, the notes and the plain fields, ready for JSON."""
        table = self.table()
        named = {f.name: getattr(self, f.name) for f in fields(self)}  # type: ignore[arg-type]
        plain: dict[str, Any] = {
            k: v for k, v in named.items() if isinstance(v, str | int | float | None)
        }
        plain |= {k: list(v) for k, v in named.items() if isinstance(v, range)}
        return {"title": table.title, **plain, "notes": self.notes(), "rows": table.records()}

    def to_rich(self, n_rows: int = N_SHOWN) -> Group:
        tables = [part for table in self.summary(n_rows) for part in (*table.to_rich(), Text())]
        return Group(*tables, *(Text(printable(note), style="dim") for note in self.notes()))

    def __repr__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=110, color_system=None, force_jupyter=False).print(self.to_rich())
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def _repr_html_(self) -> str:
        tables = "".join(table.to_html() for table in self.summary(N_SHOWN))
        notes = "".join(f"<p><small>{html.escape(note)}</small></p>" for note in self.notes())
        # The classes keep Jupyter from reading dollar signs in tokens as formulas.
        return f'<div class="tex2jax_ignore mathjax_ignore">{tables}{notes}</div>'


def frame_of(table: Table) -> pandas.DataFrame:
    import pandas

    return pandas.DataFrame(table.columns)


def head_table(title: str, **scores: Tensor) -> Table:
    """A row for each head, from tensors of shape [layer, head]."""
    n_layers, n_heads = next(iter(scores.values())).shape
    heads = [(layer, index) for layer in range(n_layers) for index in range(n_heads)]
    columns: dict[str, list[Any]] = {
        "head": [head_name(*head) for head in heads],
        "layer": [layer for layer, _ in heads],
        "index": [index for _, index in heads],
    }
    return Table(title, columns | {name: s.flatten().tolist() for name, s in scores.items()})


def reader_is_later(pairs: Tensor) -> Bool[Tensor, "layer head layer head"]:
    layers = torch.arange(len(pairs), device=pairs.device)
    return (layers[:, None, None, None] < layers[:, None]).expand(pairs.shape)


def pair_table(title: str, **scores: Tensor) -> Table:
    """A row for each head and later head, from tensors of shape [layer, head, layer, head]."""
    is_pair = reader_is_later(next(iter(scores.values())))
    pairs = is_pair.nonzero().tolist()
    heads = {
        "writer": [head_name(*pair[:2]) for pair in pairs],
        "reader": [head_name(*pair[2:]) for pair in pairs],
    }
    return Table(title, heads | {name: s[is_pair].tolist() for name, s in scores.items()})


def offset_notes(offset: Offset | None) -> list[str]:
    if offset is None:
        return []
    holds = f"holds at {describe(offset)}"
    if isinstance(offset, range) and len(offset) > 1:
        holds = f"is averaged over {describe(offset)}, as far as any sliding window reaches"
    return [f"Positions are rotary: QK {holds}. An offset is query position minus key position."]


def embedding_notes(embedding: str) -> list[str]:
    if embedding == "raw":
        return []
    where = " for heads after layer 0" * (embedding == "auto")
    return [f"W_E is the effective embedding{where}: a token's vector plus the first MLP's output."]
