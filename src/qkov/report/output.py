"""Writing a file whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from qkov.errors import InputError


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """Opens a draft at once, so a bad path shows before long work. Success moves it into place."""
    target = path.expanduser().resolve()
    draft = target.parent / f".qkov-{os.getpid()}.part"
    try:
        if target.exists() and not target.is_file():
            raise InputError(f"Cannot write {path}: it is not a regular file. Give a file name.")
        with draft.open("w", encoding="utf-8") as file:
            yield file
        draft.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error
    finally:
        with suppress(OSError):
            draft.unlink()
