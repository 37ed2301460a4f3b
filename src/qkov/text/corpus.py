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
from qkov.files import expanded

T = TypeVar("T")
PathLike = str | os.PathLike[str]

_PASSAGE = 2**18  # characters
_FILE_NAME = re.compile(r"\S*(/\S*|\.(txt|jsonl?|gz|md|py))", re.IGNORECASE)
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # undecodable bytes arrive as surrogates


class Corpus:
    """UTF-8 text files, JSON Lines files (`.gz` too) and folders of them.

    Iterating gives strings: one for each JSON record, from its `field`, and one for each text
    file, or for each passage of whole lines in a long one.
    """

    def __init__(self, *paths: PathLike, field: str = "text") -> None:
        self.files = [file for path in paths for file in _files(expanded(path))]
        self.field = field
        if not self.files:
            raise InputError(f"The corpus has no files: {', '.join(map(str, paths)) or 'no path'}.")

    def __repr__(self) -> str:
        return f"Corpus({len(self.files)} files)"

    def __iter__(self) -> Iterator[str]:
        return (text for _, text in self.passages())

    def passages(self) -> Iterator[tuple[bool, str]]:
        """Each string, after whether it opens a document."""
        for file in self.files:
            try:
                yield from self._read(file)
            except (OSError, EOFError, zlib.error) as error:
                raise InputError(f"Cannot read {file}: {error}") from error

    def _read(self, file: Path) -> Iterator[tuple[bool, str]]:
        name = file.name.lower()
        opener = gzip.open if name.endswith(".gz") else open
        with opener(file, "rt", encoding="utf-8-sig", errors="surrogateescape") as stream:
            if name.removesuffix(".gz").endswith((".jsonl", ".ndjson", ".json")):
                for record in _records(stream, file, self.field):
                    yield from _of_document([record])
            else:
                yield from _of_document(_passages(stream, file))


Documents = Corpus | os.PathLike[str] | str | Iterable[str]


def documents(source: Documents) -> Iterable[str]:
    """A string is text, never a file name. Files come as a `Corpus`, or one or more `Path`s."""
    if isinstance(source, os.PathLike):
        return Corpus(source)
    if isinstance(source, list | tuple) and names_files(source):
        return Corpus(*source)
    return [source] if isinstance(source, str) else source


def corpus_documents(source: Documents) -> Iterable[str]:
    """For a `corpus=` argument, where one string could as well be the name of a file."""
    is_name = isinstance(source, str) and (os.path.exists(source) or _FILE_NAME.fullmatch(source))  # noqa: PTH110
    if is_name or not isinstance(source, Iterable | os.PathLike):
        raise InputError(
            f"Cannot use {source!r:.80} as a corpus. Give files as qkov.Corpus(path) or a Path, "
            "and text as a list of strings."
        )
    return documents(source)


def names_files(source: object) -> bool:
    paths = source if isinstance(source, list | tuple) and source else [source]
    return isinstance(source, Corpus) or all(isinstance(path, os.PathLike) for path in paths)


def rereadable(source: T) -> T | list[Any]:
    """For an analysis that makes two passes, of which a generator would give only one."""
    return list(source) if isinstance(source, Iterator) else source


def _files(path: Path) -> list[Path]:
    if not os.path.exists(path):  # noqa: PTH110 - Path.exists raises on a name that is too long
        raise InputError(f"The corpus path {path!s:.200} does not exist.")
    if not path.is_dir():
        return [path]
    return sorted(
        file
        for file in path.rglob("*")
        if file.is_file() and not any(part[0] == "." for part in file.relative_to(path).parts)
    )


def _of_document(texts: Iterable[str]) -> Iterator[tuple[bool, str]]:
    return ((i == 0, text) for i, text in enumerate(filter(None, texts)))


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
        if _HALF_A_CHARACTER.search(record[field]):
            raise InputError(f"{where} is not valid text: an escape gives half of a character.")
        yield record[field]


def _check_text(text: str, file: Path, first_line: int) -> None:
    if fault := _NOT_TEXT.search(text):
        line = first_line + text.count("\n", 0, fault.start())
        raise InputError(f"{file}, line {line} is not UTF-8 text. Save the file as UTF-8.")
