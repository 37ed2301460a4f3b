"""The `qkov` program."""

import atexit
import errno
import gc
import io
import re
import sys
from contextlib import ExitStack, redirect_stdout
from importlib.metadata import version
from typing import Annotated, NoReturn

import typer

import qkov.cli.report
import qkov.cli.weights

# isort: split
import qkov.cli.tokens

# isort: split
import qkov.cli.activations
import qkov.cli.training  # noqa: F401 - importing them registers their commands, in this order
from qkov.cli.command import app
from qkov.errors import QkovError
from qkov.processes import is_first, sharded
from qkov.views.tokens import printable

_OUT_OF_MEMORY = re.compile("allocate memory|out of memory|bad_alloc")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(version("qkov"))
        raise typer.Exit


@app.callback()
def _program(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # Collecting torch's many objects, as it loads and at exit, would add half a second.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # tokens may be in any script
    try:
        with sharded(), ExitStack() as quiet:
            if not is_first():  # the processes have the same results, so one prints them
                quiet.enter_context(redirect_stdout(io.StringIO()))
            app(prog_name="qkov")
    except QkovError as error:
        _fail(str(error))
    except (MemoryError, RuntimeError) as error:  # torch's allocators raise the second
        if isinstance(error, RuntimeError) and not _OUT_OF_MEMORY.search(str(error)):
            raise
        _fail("Out of memory. Use a shorter text or a smaller model, or free some memory.")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT):
            raise
        sys.stdout = io.StringIO()  # or Python would try the same write again as it exits
        _fail(f"Cannot write the output: {error.strerror}.")


def _fail(message: str) -> NoReturn:
    print(f"Error: {printable(message)}", file=sys.stderr)
    sys.exit(2)
