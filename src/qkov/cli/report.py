"""`qkov report`."""

import re
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

import qkov
from qkov.cli.command import (
    CorpusOption,
    Field,
    Seed,
    VocabLimit,
    command,
    corpus_of,
)


def _print_findings(written: tuple[Path, list[str]]) -> None:
    path, findings = written
    print(*findings, sep="\n", flush=True)
    print(f"Wrote {path}", file=sys.stderr)


@command("report", _print_findings)
def report(
    model: "qkov.Model",
    output: Annotated[
        Path | None, Option("--output", "-o", help="The file; MODEL-report.html by default.")
    ] = None,
    text: Annotated[
        list[str] | None, Option(help="Also explain the prediction after this. Repeatable.")
    ] = None,
    corpus: CorpusOption = None,
    field: Field = "text",
    vocab_limit: VocabLimit = None,
    seed: Seed = 0,
) -> tuple[Path, list[str]]:
    """Write one self-contained HTML page on the model's circuits."""
    stem = re.sub(r"[^\w.-]+", "-", Path(model.name).resolve().name)
    path = output or Path(f"{stem}-report.html")
    return path, qkov.write_report(
        model,
        path,
        texts=text or [],
        corpus=corpus_of(corpus, field),
        vocab_limit=vocab_limit,
        seed=seed,
    )
