"""Corpus files, read a passage at a time."""

import gzip
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO, TypeVar

from qkov.errors import InputError

T = TypeVar("T")
PathLike = str | os.PathLike[str]

_PASSAGE = 2**18  # characters
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # undecodable bytes arrive as surrogates


class Corpus:
    """UTF-8 text files, JSON Lines files (`.gz` too) and folders of them.

    Iterating gives strings: one for each JSON record, from its `field`, and one for each text
    file, or for each passage of whole lines in a long one.
    """

    def __init__(self, *paths: PathLike, field: str = "text") -> None:
        self.files = [file for path in paths for file in _files(Path(path).expanduser())]
        self.field = field
        if not self.files:
            raise InputError(f"The corpus has no files: {', '.join(map(str, paths)) or 'no path'}.")

    def __repr__(self) -> str:
        return f"Corpus({len(self.files)} files)"

    def __iter__(self) -> Iterator[str]:
        for file in self.files:
            try:
                yield from self._read(file)
            except (OSError, EOFError, zlib.error) as error:
                raise InputError(f"Cannot read {file}: {error}") from error

    def _read(self, file: Path) -> Iterator[str]:
        name = file.name.lower()
        opener = gzip.open if name.endswith(".gz") else open
        with opener(file, "rt", encoding="utf-8-sig", errors="surrogateescape") as stream:
            if name.removesuffix(".gz").endswith((".jsonl", ".ndjson", ".json")):
                texts = _records(stream, file, self.field)
            else:
                texts = _passages(stream, file)
            yield from filter(None, texts)


Documents = Corpus | os.PathLike[str] | str | Iterable[str]


def documents(source: Documents) -> Iterable[str]:
    """A string is text, never a file name. Files come as a `Path` or a `Corpus`."""
    if isinstance(source, os.PathLike):
        return Corpus(source)
    return [source] if isinstance(source, str) else source


def rereadable(source: T) -> T | list[Any]:
    """For an analysis that makes two passes, of which a generator would give only one."""
    return list(source) if isinstance(source, Iterator) else source


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"The corpus path {path} does not exist.")
    if not path.is_dir():
        return [path]
    return sorted(
        file
        for file in path.rglob("*")
        if file.is_file() and not any(part[0] == "." for part in file.relative_to(path).parts)
    )


def _passages(stream: TextIO, file: Path) -> Iterator[str]:
    """Newlines open a passage and never close one, so those that end the file are dropped."""
    line, newlines = 1, ""
    while passage := stream.read(_PASSAGE) + stream.readline(_PASSAGE):
        _check_text(passage, file, line)
        line += passage.count("\n")
        passage = newlines + passage
        body = passage.rstrip("\n")
        newlines = passage[len(body) :]
        yield body


def _records(stream: TextIO, file: Path, field: str) -> Iterator[str]:
    for number, line in enumerate(stream, start=1):
        _check_text(line, file, number)
        if not line.strip():
            continue
        where = f"{file}, line {number}"
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{where} is not a JSON record ({error.msg}). JSON Lines has one object a line."
            ) from error
        if not isinstance(record, dict) or not isinstance(record.get(field), str):
            found = f"the fields {list(record)}" if isinstance(record, dict) else "no fields"
            raise InputError(
                f"{where} has no text in the field {field!r}; it has {found}. "
                "Name the right one with field= or --field."
            )
        yield record[field]


def _check_text(text: str, file: Path, first_line: int) -> None:
    if fault := _NOT_TEXT.search(text):
        line = first_line + text.count("\n", 0, fault.start())
        raise InputError(f"{file}, line {line} is not UTF-8 text. Save the file as UTF-8.")
