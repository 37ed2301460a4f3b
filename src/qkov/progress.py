"""Progress of long loops. The library is silent until a caller installs a display."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
Display = Callable[[Iterable[Any], str], Iterable[Any]]

_display: ContextVar[Display | None] = ContextVar("display", default=None)


def track(steps: Iterable[T], description: str) -> Iterable[T]:
    display = _display.get()
    return steps if display is None else display(steps, description)


@contextmanager
def shown_by(display: Display | None) -> Iterator[None]:
    previous = _display.set(display)
    try:
        yield
    finally:
        _display.reset(previous)
