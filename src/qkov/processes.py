"""Sharing work among the processes that `torchrun` starts. Alone, each function does nothing."""

from __future__ import annotations

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from qkov.errors import InputError, QkovError

if TYPE_CHECKING:
    from torch import Tensor

_place: ContextVar[tuple[int, int]] = ContextVar("place", default=(0, 1))  # rank, and of how many


@contextmanager
def sharded() -> Iterator[None]:
    """Under `torchrun`, share out the work of the analyses inside, and give each the whole result.

    Every process must make the same calls. That is why it has to be asked for.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "MASTER_ADDR" not in os.environ:
        yield
        return
    import torch
    from torch import distributed

    if not distributed.is_initialized():
        if torch.cuda.is_available():  # so that "cuda" is another device in each process
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        distributed.init_process_group("cpu:gloo" + ",cuda:nccl" * torch.cuda.is_available())
        atexit.register(distributed.destroy_process_group)
    previous = _place.set((distributed.get_rank(), distributed.get_world_size()))
    try:
        yield
    finally:
        _place.reset(previous)


def n_processes() -> int:
    return _place.get()[1]


def is_first() -> bool:
    return _place.get()[0] == 0


def is_mine(job: int) -> bool:
    """Numbered jobs are dealt to the processes in turn."""
    rank, n = _place.get()
    return job % n == rank


def summed(tensor: Tensor) -> Tensor:
    """The sum over processes, in place."""
    if n_processes() > 1:
        from torch import distributed

        distributed.all_reduce(tensor)
    return tensor


def wait_for_all() -> None:
    _gathered(None)


def check_agreed(what: str, value: object) -> None:
    if len(set(_gathered(repr(value)))) > 1:
        raise InputError(f"The processes share one job, so they need the same {what}.")


@contextmanager
def failing_together() -> Iterator[None]:
    """Waits for all processes. An error that one raises on purpose is raised in each."""
    failure = None
    try:
        yield
    except QkovError as error:
        failure = error
    for each in filter(None, [failure, *_gathered(failure)]):
        raise each


def _gathered(value: Any) -> list[Any]:
    if n_processes() == 1:
        return [value]
    from torch import distributed

    values = [None] * n_processes()
    distributed.all_gather_object(values, value)
    return values
