"""A model's tokens: from text to ids and back."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from numbers import Integral

import torch
from jaxtyping import Bool, Int
from tokenizers import Tokenizer
from torch import Tensor

from qkov.errors import InputError
from qkov.text.token import Token

# Byte-level BPE spells the printable bytes as themselves, and the rest as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = dict(enumerate(sorted(set(range(256)) - set(_PRINTABLE)), start=0x100))
_FALLBACK_BYTE = re.compile("<0x([0-9A-F]{2})>")
_TRIMMED = 0.04  # of the vocabulary, at its common end and at its rare end


class Vocabulary:
    """`size` ids, of which a tokenizer, if there is one, may name only the first part."""

    def __init__(
        self,
        size: int,
        tokenizer: Tokenizer | None,
        start_id: int | None,
        counts: Int[Tensor, " vocab"] | None = None,
    ) -> None:
        self.counts = counts  # in the training corpus, where that is known
        self.size = size
        self.tokenizer = tokenizer
        self.start_id = start_id

    @property
    def resting_id(self) -> int:
        """Where idle heads rest: the start token, or id 0 in a model that names none."""
        return self.start_id or 0

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text, with no token added."""
        if self.tokenizer is None:
            raise InputError(
                "This model has no tokenizer.json, so it cannot read text. "
                "Pass token ids, or load it with a tokenizer (tokenizer= or --tokenizer)."
            )
        try:
            encodings = self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:  # tokenizers raises the bare class
            raise InputError(f"The tokenizer cannot read this text: {error}") from error
        rows = [encoding.ids for encoding in encodings]
        self.check_id(max((max(row) for row in rows if row), default=0))
        return rows

    def single_id(self, token: str | int | Tensor, role: str = "token") -> int:
        """The id of one token, given as its text or its id."""
        if isinstance(token, Tensor) and token.numel() == 1:
            token = token.item()  # type: ignore[assignment]
        if isinstance(token, Integral):
            return self.check_id(int(token))
        if not isinstance(token, str):
            raise InputError(f"The {role} must be one token, as text or an id; got {token!r}.")
        if (token_id := self.lookup(token)) is not None:
            return token_id
        [ids] = self.encode([token])
        if len(ids) != 1:
            raise InputError(
                f"The {role} must be one token, but {token!r} is {len(ids)}: {self.spell(ids)}."
            )
        return ids[0]

    def lookup(self, text: str) -> int | None:
        """The token that reads as this text. SentencePiece would encode it after a space."""
        if self.tokenizer is None or self._is_byte_level or not text.isprintable():
            return None
        token_id = self.tokenizer.token_to_id(text.replace(" ", "▁"))
        return None if token_id is None else self.check_id(token_id)

    def check_id(self, token_id: int) -> int:
        if not 0 <= token_id < self.size:
            raise InputError(
                f"Token id {token_id} is outside this model's vocabulary, 0 to {self.size - 1}."
            )
        return token_id

    def bytes_of(self, token_id: int) -> bytes:
        """What a token stands for. An id that the tokenizer does not name reads as `#id`."""
        piece = self.tokenizer.id_to_token(token_id) if self.tokenizer else None
        if piece is None:
            return f"#{token_id}".encode()
        if token_id in self._added:
            return self._added[token_id].encode()
        if self._is_byte_level:
            return piece.translate(_BYTE_OF).encode("latin-1", errors="backslashreplace")
        if byte := _FALLBACK_BYTE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()

    def token(self, token_id: int) -> Token:
        return Token.of(self.bytes_of(token_id))

    def tokens(self, ids: Tensor | Iterable[int]) -> list[Token]:
        return [self.token(i) for i in (ids.tolist() if isinstance(ids, Tensor) else ids)]

    def spell(self, ids: Tensor | Sequence[int], most: int = 40) -> str:
        """A tokenisation for messages: 0:'The' 1:' cat'."""
        shown = " ".join(f"{i}:{token!r}" for i, token in enumerate(self.tokens(ids[:most])))
        return (shown or "nothing") + (" …" if len(ids) > most else "")

    def merges(self) -> Int[Tensor, "merge 3"]:
        """The id of each token that BPE made, with its two parts, in the order of making."""
        model = json.loads(self.tokenizer.to_str())["model"] if self.tokenizer else {}
        ids = model.get("vocab", {})
        parts: dict[int, tuple[int, int, int]] = {}
        for first, second in model.get("merges", []):
            merge = (ids.get(first + second, self.size), ids[first], ids[second])
            if max(merge) < self.size:
                parts.setdefault(merge[0], merge)
        return torch.tensor(list(parts.values()), dtype=torch.long).view(-1, 3)

    @cached_property
    def named(self) -> Bool[Tensor, " vocab"]:
        """False for the ids that only pad the embedding matrix to a round size."""
        if self.tokenizer is None:
            return torch.ones(self.size, dtype=torch.bool)
        return torch.tensor([self.tokenizer.id_to_token(i) is not None for i in range(self.size)])

    @cached_property
    def ordinary(self) -> Bool[Tensor, " vocab"]:
        """The named tokens, less the start token and other special ones."""
        added = self.tokenizer.get_added_tokens_decoder() if self.tokenizer else {}
        special = [i for i, token in added.items() if token.special and i < self.size]
        ordinary = self.named.clone()
        ordinary[[self.resting_id, *special]] = False
        return ordinary

    @cached_property
    def middling(self) -> Int[Tensor, " token"]:
        """The ids of ordinary tokens, less the commonest and the rarest."""
        ids = self.ordinary.nonzero()[:, 0]  # which run from common to rare
        if (counts := self.counts) is not None:
            ids = ids[counts[ids].argsort(descending=True, stable=True)]
            ids = ids[counts[ids] > 0]
        n_trimmed = int(_TRIMMED * len(ids))
        return ids[n_trimmed : len(ids) - n_trimmed]

    @cached_property
    def _added(self) -> dict[int, str]:
        added = self.tokenizer.get_added_tokens_decoder() if self.tokenizer else {}
        return {token_id: token.content for token_id, token in added.items()}

    @cached_property
    def _is_byte_level(self) -> bool:
        tokenizer = self.tokenizer
        return bool(tokenizer and "ByteLevel" in f"{tokenizer.pre_tokenizer}{tokenizer.decoder}")
