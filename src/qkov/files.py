"""Writing a file whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from qkov.errors import InputError

DRAFTS = ".*.qkov-part"


def expanded(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path's own raises on an unknown user


@contextmanager
def replacing(path: Path, least_bytes: int = 0) -> Iterator[BinaryIO]:
    """Opens a draft at once, so a bad path shows before long work. Success moves it into place."""
    target = expanded(path).resolve()
    draft = target.parent / f".{target.name[:100]}.{os.getpid()}.qkov-part"
    try:
        if target.exists() and not target.is_file():
            raise InputError(f"Cannot write {path}: it is not a regular file. Give a file name.")
        with draft.open("wb") as file:
            check_room(target.parent, least_bytes)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another path.") from error
    finally:
        with suppress(OSError):
            draft.unlink()


def check_room(folder: Path, n_bytes: int) -> None:
    """So that a full disk shows before long work."""
    if (free := shutil.disk_usage(folder).free) < n_bytes:
        raise InputError(
            f"The disk that holds {folder} has {free / 1e6:,.1f} MB free, and this needs "
            f"{n_bytes / 1e6:,.1f} MB. Free some space, or choose another path."
        )


def write_whole(path: Path, content: bytes | str) -> None:
    with replacing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)
