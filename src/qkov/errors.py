"""Faults in what a user passed. Each message names the cause and the cure."""

import operator
from collections.abc import Collection
from typing import Any


class QkovError(Exception):
    """The base of every error that qkov raises on purpose."""


class InputError(QkovError, ValueError):
    """A text, head, position, shape or option that cannot be used."""


class IndexingError(InputError, IndexError):
    """An index that a matrix does not have."""


class LoadError(QkovError):
    """A model or tokenizer that cannot be found or read."""


class UnsupportedError(QkovError):
    """A model whose maths qkov does not implement."""


class TooLargeError(QkovError):
    """A result that would not fit in memory."""


MAX_NUMBERS = 2**30


def check_fits(n_numbers: int, what: str, instead: str) -> None:
    if n_numbers > MAX_NUMBERS:
        raise TooLargeError(
            f"{what} would hold {n_numbers:,} numbers ({n_numbers * 4 / 1e9:,.1f} GB in float32), "
            f"and the limit is {MAX_NUMBERS:,}. {instead}"
        )


def whole_number(value: Any) -> int | None:
    """A Python, NumPy or torch integer as an int, and anything else as None."""
    try:
        return operator.index(value)
    except TypeError:
        return None


def check_at_least(name: str, value: object, least: int) -> None:
    if (number := whole_number(value)) is None or number < least:
        raise InputError(f"{name} must be a whole number of at least {least}, got {value!r}.")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def check_index(name: str, value: object, size: int) -> int:
    """The index counted from 0. A negative one counts from the end, as in Python."""
    if (index := whole_number(value)) is None or not -size <= index < size:
        valid = f"it runs from 0 to {size - 1}" if size else "this model has none"
        raise InputError(f"{name} {value!r} is out of range: {valid}.")
    return index % size
