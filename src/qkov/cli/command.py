"""What all commands share: a model to load, common options, and a way to print."""

import inspect
import re
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

import qkov
from qkov.cli.terminal import progress, show

app = typer.Typer(
    help="Read a transformer as a sum of circuits.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

HeadArgument = Annotated[str, Argument(help="A head, as 5.5 or L5H5.")]
TextArgument = Annotated[str, Argument(help="The text.")]
TextsArgument = Annotated[list[str] | None, Argument(help="One or more texts, or use --corpus.")]
CorpusOption = Annotated[
    list[Path] | None, Option(help="A text or JSON Lines file, or a folder of them. Repeatable.")
]
Field = Annotated[str, Option(help="The field of a JSON record that holds its text.")]
Offsets = Annotated[
    str,
    Option(help="With rotary positions: query position minus key position, or a range as 1-50."),
]
Embedding = Annotated[
    Literal["raw", "effective", "auto"],
    Option(help="effective adds the first MLP's output, and auto does so after layer 0."),
]
Revision = Annotated[str | None, Option(help="A branch, tag or commit on the hub.")]
ModelArgument = Annotated[str, Argument(help="A hub id, such as gpt2, or a folder.")]
Seed = Annotated[int, Option(help="The seed of the random samples.")]
Device = Annotated[str, Option(help="A torch device.")]
AsJson = Annotated[bool, Option("--json", help="Print every row, as JSON.")]
Bos = Annotated[bool, Option(help="Put the start token before text.")]
K = Annotated[int, Option("-k", min=1, help="Tokens to list for each.")]
VocabLimit = Annotated[int | None, Option(min=1, help="Use only so many of the commonest tokens.")]


def _loading(
    model: ModelArgument,
    revision: Revision = None,
    tokenizer: Annotated[str | None, Option(help="Take it from this hub id or folder.")] = None,
    device: Device = "cpu",
    dtype: Annotated[str, Option(help="float32 or float64.")] = "float32",
) -> Any:
    return qkov.load(model, revision=revision, tokenizer=tokenizer, device=device, dtype=dtype)


def _printing(
    results: Any,
    as_json: AsJson = False,
    top: Annotated[int, Option(min=1, help="Rows to show of a long table.")] = 20,
) -> None:
    show(results if isinstance(results, list) else [results], as_json, top)


def command(
    name: str, printing: Callable[..., None] = _printing
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a function of (model, options), adding the options that load and print."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        source, *loading = _parameters(_loading)
        own, shown = _parameters(function)[1:], _parameters(printing)[1:]

        @wraps(function)
        def run(**given: Any) -> None:
            def picked(parameters: list[inspect.Parameter]) -> dict[str, Any]:
                return {parameter.name: given[parameter.name] for parameter in parameters}

            with progress():
                results = function(_loading(**picked([source, *loading])), **picked(own))
            printing(results, **picked(shown))

        parameters = [source, *own, *shown, *loading]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        app.command(name, short_help=function.__doc__)(run)
        return function

    return register


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]


def offset_of(text: str) -> int | range:
    """3 is one offset, and 1-50 those from 1 to 50."""
    if not (given := re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", text.strip())):
        raise qkov.InputError(
            f"An offset is a whole number from 0, or a range as 1-50; got {text!r}."
        )
    return range(int(given[1]), int(given[2]) + 1) if given[2] else int(given[1])


def corpus_of(paths: list[Path] | None, field: str) -> "qkov.Corpus | None":
    return qkov.Corpus(*paths, field=field) if paths else None


def texts_or_corpus(
    texts: list[str] | None, paths: list[Path] | None, field: str
) -> "list[str] | qkov.Corpus":
    if bool(texts) == bool(paths):
        raise qkov.InputError("Give either a text or --corpus PATH.")
    return texts or qkov.Corpus(*paths or [], field=field)
