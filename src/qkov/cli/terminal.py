"""Results to standard output; progress and errors to standard error."""

import json
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import length_hint
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from qkov.processes import is_first
from qkov.progress import current_status, shown_by
from qkov.views.tokens import printable

if TYPE_CHECKING:
    from qkov.results import Result

_PIPE_WIDTH = 200
_SECONDS_BETWEEN_LINES = 15


def show(results: "list[Result]", as_json: bool, n_rows: int = 20) -> None:
    if as_json:
        content = [result.to_dict() for result in results]
        print(json.dumps(content[0] if len(content) == 1 else content), flush=True)
        return
    console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)
    for i, result in enumerate(results):
        console.line(min(i, 1))
        console.print(result.to_rich(n_rows))


@contextmanager
def progress() -> Iterator[None]:
    """Bars on a terminal, and elsewhere a line for each stage."""
    console = Console(stderr=True)
    if not (console.is_terminal and is_first()):
        with shown_by(partial(_announce, set()) if is_first() else None):
            yield
        return
    bars = Progress(
        *Progress.get_default_columns(),
        "{task.fields[status]}",
        console=console,
        transient=True,
        redirect_stdout=False,
    )

    def draw(steps: Iterable[Any], description: str) -> Iterator[Any]:
        task = bars.add_task(
            escape(printable(description)), total=length_hint(steps) or None, status=""
        )
        bars.start()
        for step in steps:
            yield step
            bars.update(task, advance=1, status=current_status())
        bars.remove_task(task)
        if not bars.tasks:
            bars.stop()

    try:
        with shown_by(draw):
            yield
    finally:
        bars.stop()


def _announce(announced: set[str], steps: Iterable[Any], description: str) -> Iterator[Any]:
    total, description = length_hint(steps), printable(description)
    started = printed = time.monotonic()
    for done, step in enumerate(steps):
        # Only once there is work, so that bad input gets its message alone.
        if description not in announced:
            announced.add(description)
            print(f"{description}...", file=sys.stderr, flush=True)
        elif total and done and (now := time.monotonic()) - printed > _SECONDS_BETWEEN_LINES:
            printed, left = now, (now - started) * (total - done) / done
            parts = [f"{done:,} of {total:,}", current_status(), f"{left:.0f} s left"]
            print(f"{description}: {', '.join(filter(None, parts))}", file=sys.stderr, flush=True)
        yield step
