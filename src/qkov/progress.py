"""Progress of long loops. The library is silent until a caller installs a display."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
Display = Callable[[Iterable[Any], str], Iterable[Any]]

_display: ContextVar[Display | None] = ContextVar("display", default=None)
_status: ContextVar[str] = ContextVar("status", default="")


def track(steps: Iterable[T], description: str) -> Iterable[T]:
    display = _display.get()
    report_status("")
    return steps if display is None else display(steps, description)


def report_status(status: str) -> None:
    """A few words on the state of the loop in hand, such as its loss."""
    _status.set(status)


def current_status() -> str:
    return _status.get()


@contextmanager
def shown_by(display: Display | None) -> Iterator[None]:
    previous = _display.set(display)
    try:
        yield
    finally:
        _display.reset(previous)
