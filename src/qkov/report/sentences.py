"""Sentences that remember which of their words are heads, since 0.10 may also be a number."""

from __future__ import annotations

from dataclasses import dataclass

from qkov.model.head import Head

_MARK = "\0"


def named(*heads: Head | str) -> str:
    """One head or a list of them, for use in the text of a `Sentence`."""
    return ", ".join(f"{_MARK}{head}{_MARK}" for head in heads)


@dataclass(frozen=True)
class Sentence:
    marked: str

    @property
    def parts(self) -> list[str]:
        """Plain text and heads' names, in turn."""
        return self.marked.split(_MARK)

    def __str__(self) -> str:
        return "".join(self.parts)
