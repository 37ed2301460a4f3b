"""The folder of a training run: claiming it, and resuming from it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors.torch import save

from qkov.errors import InputError
from qkov.files import DRAFTS, write_whole
from qkov.loading import checkpoint
from qkov.loading.tensors import read_file
from qkov.processes import check_agreed, failing_together, is_first
from qkov.training.learner import Learner

WORK = ".qkov"  # the lock, the tokenised corpus and the optimisers' state
_STATE = f"{WORK}/state.safetensors"


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Holds a folder that is new, empty or qkov's own, against other jobs."""
    check_agreed("output folder", folder.resolve())
    with ExitStack() as held:
        with failing_together():
            if is_first():
                held.enter_context(_locked(folder))
                for pattern in (DRAFTS, f"*/{DRAFTS}"):  # left by a process that was killed
                    for draft in folder.glob(pattern):
                        draft.unlink()
        yield


def _locked(folder: Path) -> AbstractContextManager[Any]:
    try:
        if folder.is_dir() and any(folder.iterdir()) and not _is_ours(folder):
            raise InputError(f"{folder} holds other files. Choose a new or empty folder.")
        (folder / WORK).mkdir(parents=True, exist_ok=True)
        return FileLock(folder / WORK / "lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another process is training in {folder}. Let it finish.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from error


def _is_ours(folder: Path) -> bool:
    return (folder / WORK).is_dir() or checkpoint.is_checkpoint(folder)


def check_same_run(folder: Path, training: dict[str, Any]) -> None:
    if not (folder / "config.json").exists():
        return
    earlier = checkpoint.read_config(folder)["training"]
    if changed := [name for name in training if earlier.get(name) != training[name]]:
        settings = ", ".join(
            "another corpus or tokenizer" if name == "corpus" else f"{name}={earlier.get(name)!r}"
            for name in changed
        )
        raise InputError(
            f"{folder} holds a run with {settings}, and is left as it is. "
            "Choose another folder, or repeat that run's settings to resume it."
        )


def is_finished(folder: Path, n_steps: int) -> bool:
    latest = folder / checkpoint.LATEST
    return latest.exists() and int(read_file(latest)["step"]) == n_steps


def save_state(folder: Path, learner: Learner, step: int) -> None:
    write_whole(folder / _STATE, save(learner.state() | {"step": torch.tensor(step)}))


def discard_state(folder: Path) -> None:
    (folder / _STATE).unlink(missing_ok=True)


def restore_state(folder: Path, learner: Learner) -> int:
    """The number of steps already taken. Only the config says whose state it is."""
    if not ((folder / _STATE).exists() and (folder / "config.json").exists()):
        return 0
    state = read_file(folder / _STATE)
    step = int(state.pop("step"))
    learner.restore(state)
    return step
