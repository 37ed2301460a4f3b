"""The `qkov` program."""

import io
import sys
from importlib.metadata import version
from typing import Annotated

import typer

import qkov.cli.weights

# isort: split
import qkov.cli.activations
import qkov.cli.training  # noqa: F401 - importing them registers their commands, in this order
from qkov.cli.command import app
from qkov.errors import QkovError
from qkov.views.tokens import printable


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
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # tokens may be in any script
    try:
        app(prog_name="qkov")
    except QkovError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
