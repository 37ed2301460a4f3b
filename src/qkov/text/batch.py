"""Whatever a user passes as text, as rows of token ids."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from qkov.errors import InputError
from qkov.text.corpus import Corpus, documents
from qkov.text.vocabulary import Vocabulary

Text = str | Tensor | np.ndarray[Any, Any] | Sequence[str | int | Sequence[int] | Tensor]
Texts = Text | Corpus | os.PathLike[str] | Iterable[str]

_LONGEST_USUAL_TOKEN = 64  # characters


@dataclass(frozen=True, eq=False)
class Batch:
    """Rows padded on the right, where causal attention keeps padding from every real token."""

    ids: Int[Tensor, "batch pos"]
    lengths: Int[Tensor, " batch"]

    @classmethod
    def of(cls, rows: Sequence[Tensor], padding: int, device: torch.device) -> Batch:
        ids = pad_sequence(list(rows), batch_first=True, padding_value=padding)
        return cls(ids.to(device), torch.tensor([len(row) for row in rows], device=device))

    @property
    def real(self) -> Bool[Tensor, "batch pos"]:
        return torch.arange(self.ids.shape[1], device=self.ids.device) < self.lengths[:, None]

    @property
    def predicts(self) -> Bool[Tensor, "batch pos"]:
        """The positions that a real token follows."""
        return torch.nn.functional.pad(self.real[:, 1:], (0, 1))

    @property
    def targets(self) -> Int[Tensor, " predicted"]:
        """The token after each position of `predicts`."""
        return self.ids[:, 1:][self.real[:, 1:]]


def whole_rows(text: Texts, vocabulary: Vocabulary, n_ctx: int, bos: bool) -> Iterator[Tensor]:
    """One row of ids for each text. A text that does not fit the context is an error."""
    for item in _items(text):
        # The start of a huge text is enough to refuse it.
        cut = n_ctx * _LONGEST_USUAL_TOKEN
        if isinstance(item, str) and len(item) > cut:
            _check_length(len(_row(item[:cut], vocabulary, bos)), n_ctx, "over ")
        row = _row(item, vocabulary, bos)
        _check_length(len(row), n_ctx)
        yield row


def window_rows(text: Texts, vocabulary: Vocabulary, window: int, bos: bool) -> Iterator[Tensor]:
    """Rows of at most `window` ids, in which every token but a text's first is predicted once.

    A later window of a string opens with the start token. Without one, and for ids, it opens with
    the last token of the window before.
    """
    for item in _items(text):
        if isinstance(item, str) and not item and not isinstance(text, str):
            continue  # data sets are full of blank lines
        row = _row(item, vocabulary, bos)
        for start in range(0, len(row) - 1, window - 1):
            opener = row[:1] if bos and isinstance(item, str) else row[start : start + 1]
            yield torch.cat([opener, row[start + 1 : start + window]])


def token_ids(text: Text, vocabulary: Vocabulary) -> Int[Tensor, " token"]:
    """All the tokens in one row, to be looked up one by one: no start token, and no limit."""

    def ids(item: Any) -> Tensor:
        if isinstance(item, str) and (token_id := vocabulary.lookup(item)) is not None:
            return torch.tensor([token_id])
        return _row(item, vocabulary, bos=False)

    return torch.cat([ids(item) for item in _items(text)])


def grouped(rows: Iterable[Tensor], n_tokens: int, boundary: int) -> Iterator[list[Tensor]]:
    """Consecutive rows, about `n_tokens` at a time. Padding takes none past `boundary` tokens."""
    group: list[Tensor] = []
    width = 0
    for row in rows:
        is_full = (len(group) + 1) * max(width, len(row)) > n_tokens
        if group and (is_full or (len(row) > boundary) != (width > boundary)):
            yield group
            group, width = [], 0
        group.append(row)
        width = max(width, len(row))
    if group:
        yield group


def _items(text: Any) -> Iterator[Any]:
    """Each text, as a string or as a sequence of ids."""
    if isinstance(text, Mapping):
        raise InputError('Got a dictionary as text. From a tokenizer, pass its ["input_ids"].')
    if isinstance(text, Tensor | np.ndarray):
        text = [text] if text.ndim < 2 and not _holds_strings(text) else text
    elif isinstance(text, Sequence) and len(text) > 0 and isinstance(text[0], Integral):
        text = [text]
    elif not isinstance(text, Iterable | os.PathLike):
        raise InputError(f"Expected a string, a list of strings or token ids, got {text!r}.")
    is_empty = True
    for item in documents(text):
        is_empty = False
        yield item
    if is_empty:
        raise InputError("The text is empty. Give at least one token.")


def _holds_strings(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind in "OU"


def _row(item: Any, vocabulary: Vocabulary, bos: bool) -> Tensor:
    row = _encoded(item, vocabulary, bos) if isinstance(item, str) else _given(item, vocabulary)
    if len(row) == 0:
        raise InputError("The text is empty. Give at least one token.")
    return row


def _encoded(text: str, vocabulary: Vocabulary, bos: bool) -> Tensor:
    [ids] = vocabulary.encode([text])
    if bos and ids:
        if vocabulary.start_id is None:
            raise InputError("This model names no start or end-of-text token. Pass bos=False.")
        if ids[0] != vocabulary.start_id:
            ids.insert(0, vocabulary.start_id)
    return torch.tensor(ids, dtype=torch.long)


def _given(ids: Any, vocabulary: Vocabulary) -> Tensor:
    try:
        row = torch.as_tensor(ids)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"Expected a string or token ids, got {ids!r:.80}.") from None
    if row.numel() == 0:
        return row.flatten()
    if row.ndim != 1 or row.is_floating_point() or row.dtype == torch.bool:
        raise InputError(
            "Token ids must be integers of shape [pos] or [batch, pos], "
            f"got a row of {row.dtype} with shape {list(row.shape)}."
        )
    row = row.long().cpu()
    for extreme in row.aminmax():
        vocabulary.check_id(int(extreme))
    return row


def _check_length(n_tokens: int, n_ctx: int, qualifier: str = "") -> None:
    if n_tokens > n_ctx:
        raise InputError(
            f"The text has {qualifier}{n_tokens:,} tokens, but this model's context holds "
            f"{n_ctx:,}. Shorten it."
        )
