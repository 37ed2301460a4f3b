"""A model's files, in a folder or on the Hugging Face hub."""

import json
import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from qkov.errors import LoadError
from qkov.files import expanded


class Files(ABC):
    name: str

    @abstractmethod
    def find(self, file: str) -> Path | None:
        """The file on this machine, or None if the model has no such file."""

    @abstractmethod
    def names(self) -> list[str]:
        """Of the files at the top level."""

    def read_json(self, file: str) -> dict[str, Any] | None:
        if (path := self.find(file)) is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise LoadError(f"Cannot read {path} as JSON: {error}") from error
        if not isinstance(content, dict):
            raise LoadError(f"{path} must hold a JSON object.")
        return content


def locate(source: str | os.PathLike[str], revision: str | None = None) -> Files:
    path = expanded(source)
    if not str(source).strip():
        raise LoadError("The model's name is empty. Give a hub id, such as gpt2, or a folder.")
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a name too long for a file
        if revision is not None:
            raise LoadError(f"A revision applies to a hub id, but {source} is a folder.")
        return _Folder(path)
    if os.path.isfile(path):  # noqa: PTH113
        raise LoadError(f"{source} is a file. Give the folder that holds it.")
    if not isinstance(source, str) or source.startswith((".", "/", "~")):
        raise LoadError(f"The folder {source} does not exist.")
    return _Hub(source, revision)


class _Folder(Files):
    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path

    def find(self, file: str) -> Path | None:
        return path if (path := self._path / file).is_file() else None

    def names(self) -> list[str]:
        return sorted(path.name for path in self._path.iterdir() if path.is_file())


class _Hub(Files):
    """Downloads each file when it is first asked for, all from the commit of the first."""

    def __init__(self, repo: str, revision: str | None) -> None:
        self.name = repo
        self._revision = revision
        self._is_pinned = False

    def find(self, file: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            path = Path(hf_hub_download(self.name, file, revision=self._revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError as error:
            if self._is_pinned and not isinstance(error.__cause__, errors.HfHubHTTPError):
                return None  # offline, the cached part of a model is all there is
            raise LoadError(self._explain(error)) from error
        except Exception as error:  # the hub's client raises many unrelated kinds
            raise LoadError(self._explain(error)) from error
        if not self._is_pinned:
            self._revision, self._is_pinned = path.parent.name, True
        return path

    def names(self) -> list[str]:
        from huggingface_hub import list_repo_files

        try:
            return [n for n in list_repo_files(self.name, revision=self._revision) if "/" not in n]
        except Exception as error:
            raise LoadError(self._explain(error)) from error

    def _explain(self, error: Exception) -> str:
        from huggingface_hub import errors

        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        match cause:
            case errors.GatedRepoError():
                return (
                    f"{self.name} is a gated model. Accept its terms on huggingface.co, "
                    "then log in with `hf auth login`."
                )
            case errors.RevisionNotFoundError():
                return f"{self.name} has no revision {self._revision!r}."
            case errors.HFValidationError():
                return f"{self.name!r} is neither a folder nor a hub id such as gpt2 or owner/name."
            case errors.HfHubHTTPError() if cause.response.status_code in (401, 403, 404):
                return (
                    f"Cannot find the model {self.name}: it is no folder, and the hub does not "
                    "offer it. Check the name, or log in with `hf auth login` if it is private."
                )
        if isinstance(error, errors.LocalEntryNotFoundError):
            return (
                f"Cannot find the model {self.name}: it is no folder, it is not in the cache, "
                "and the hub cannot be reached. Check the name and the network."
            )
        return f"Cannot download {self.name}: {' '.join(str(error).split())}"
