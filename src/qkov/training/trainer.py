"""`qkov.train`."""

from __future__ import annotations

import os
import time
from dataclasses import fields
from math import isfinite
from pathlib import Path
from typing import Any

import torch

from qkov.devices import usable_device
from qkov.errors import InputError, check_choice
from qkov.files import check_room, expanded
from qkov.loading import checkpoint
from qkov.loading.load import load
from qkov.model.model import Model
from qkov.processes import check_agreed, is_first, sharded, wait_for_all
from qkov.progress import report_status, track
from qkov.text.corpus import Documents
from qkov.training import run_folder
from qkov.training.dataset import Dataset, prepare
from qkov.training.learner import Learner
from qkov.training.recipe import Recipe
from qkov.training.sources import Source, opened

_SECONDS_BETWEEN_SAVES = 60
_N_WORKING_COPIES = 6  # of the weights: the latest, and the optimisers' state with its draft


@sharded()
def train(
    corpus: Documents | None = None,
    *,
    output: str | os.PathLike[str],
    tokenizer: Any = None,
    device: str | torch.device = "cpu",
    **settings: Any,
) -> Model:
    """Train a model in the folder `output`, or resume the same run there, and return it.

    `corpus` is strings, paths or a `Corpus`, and by default Python's standard library. `tokenizer`
    is a hub id, a folder or a tokenizer object; by default a byte-level BPE is trained. `settings`
    are the fields of `qkov.Recipe`, such as `layers`, `steps` and `seed`. Under `torchrun`, the
    processes share each batch.
    """
    for name in settings:
        check_choice("A setting's name", name, [field.name for field in fields(Recipe)])
    recipe, folder, place = Recipe(**settings), expanded(output), usable_device(device)
    with run_folder.claimed(folder), opened(corpus, tokenizer, folder) as source:
        fit(source, recipe, folder, folder / run_folder.WORK, place)
    return load(folder, device=place)


def fit(source: Source, recipe: Recipe, folder: Path, cache: Path, device: torch.device) -> None:
    """Train in a folder that the caller has claimed. `cache` holds the tokenised corpus."""
    training = source.settings(recipe)
    check_agreed("settings and corpus", training)
    run_folder.check_same_run(folder, training)
    if run_folder.is_finished(folder, recipe.steps):
        return
    dataset = prepare(source, recipe.vocab_size, recipe.context, cache)
    counts = dataset.counts()
    learner = Learner(recipe, counts, device)
    done = run_folder.restore_state(folder, learner)
    n_copies = sum(step > done for step in recipe.snapshot_steps()) + _N_WORKING_COPIES
    check_room(folder, n_copies * sum(p.nbytes for p in learner.parameters.values()))
    wait_for_all()  # to have read the folder
    if is_first():
        if not done:
            run_folder.discard_state(folder)
        checkpoint.write_description(
            folder,
            recipe.architecture,
            training,
            dataset.tokenizer,
            dataset.start_id,
            counts,
            dataset.held_out_windows(),
        )
        if not done:
            checkpoint.write_weights(folder, 0, learner.tensors())
    with torch.enable_grad():
        _take_steps(learner, dataset, folder, done)
    if is_first():
        run_folder.discard_state(folder)
    wait_for_all()


def _take_steps(learner: Learner, dataset: Dataset, folder: Path, done: int) -> None:
    recipe = learner.recipe
    batches = dataset.batches(recipe.n_windows, recipe.seed, done)
    snapshots, saved_at, recent_loss = recipe.snapshot_steps(), time.monotonic(), None
    for step in track(range(done + 1, recipe.steps + 1), f"Training {folder.name}"):
        loss = learner.step(next(batches), step - 1)
        if not (isfinite(loss) and learner.is_finite()):
            raise InputError(
                f"The loss became NaN or infinite at step {step}. {folder} keeps the last good "
                "checkpoint. Train in another folder with a lower learning rate."
            )
        recent_loss = loss if recent_loss is None else 0.95 * recent_loss + 0.05 * loss
        report_status(f"loss {recent_loss:.3f}")
        if not is_first():
            continue
        if step in snapshots:  # before the state, so that a resumed run misses none
            checkpoint.write_weights(folder, step, learner.tensors())
        is_due = step in snapshots or time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES
        if is_due and step < recipe.steps:
            run_folder.save_state(folder, learner, step)
            saved_at = time.monotonic()
