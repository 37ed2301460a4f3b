"""A type of its own for tokens, so that tables can tell them from other strings."""

from typing import Self


class Token(str):
    """A token's text. Displays quote it, so that its spaces show."""

    raw: bytes

    @classmethod
    def of(cls, raw: bytes) -> Self:
        """A byte that is only part of a character reads as `\\xe2`."""
        token = cls(raw.decode(errors="backslashreplace"))
        token.raw = raw
        return token
