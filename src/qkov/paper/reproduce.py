"""`qkov.reproduce`."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from qkov.devices import usable_device
from qkov.files import expanded, write_whole
from qkov.loading.load import load
from qkov.paper import follow_up, one_layer, two_layers, zero_layers
from qkov.paper.claim import Reproduction, Section, verdicts
from qkov.processes import sharded
from qkov.progress import shown_by, track
from qkov.text.corpus import Documents
from qkov.training import run_folder
from qkov.training.dataset import Dataset, prepare
from qkov.training.history import measure_training
from qkov.training.recipe import Recipe
from qkov.training.sources import opened
from qkov.training.trainer import fit
from qkov.views.page import render


def recipes(steps: int, seed: int) -> dict[str, Recipe]:
    """The one- and two-layer models share their steps, so that their histories compare."""
    base = Recipe(steps=steps, seed=seed)
    return {
        "0L": replace(base, layers=0, steps=2 * steps, snapshots=1),
        "1L": replace(base, layers=1, heads=12, d_head=16),
        "2L": replace(base, layers=2),
        "1L-smeared": replace(base, layers=1, smeared_keys=True, steps=2 * steps // 3, snapshots=1),
    }


@sharded()
def reproduce(
    output: str | os.PathLike[str],
    corpus: Documents | None = None,
    *,
    steps: int = Recipe.steps,
    seed: int = 0,
    device: str | torch.device = "cpu",
) -> Reproduction:
    """Train the papers' small models in `output`, or resume them, and check each claim.

    Writes the models, `claims.json` and `report.html`. The corpus is as for `qkov.train`.
    """
    folder, place, plan = expanded(output), usable_device(device), recipes(steps, seed)
    cache = folder / run_folder.WORK
    with run_folder.claimed(folder), opened(corpus, None, folder) as source:
        for name, recipe in plan.items():  # all of them, before any work
            run_folder.check_same_run(folder / name, source.settings(recipe))
        for name, recipe in plan.items():
            with run_folder.claimed(folder / name):
                fit(source, recipe, folder / name, cache, place)
        dataset = prepare(source, Recipe.vocab_size, Recipe.context, cache)
        outcome = Reproduction(sections=_sections(folder, dataset, seed, place), seed=seed)
        write_whole(folder / "claims.json", json.dumps(outcome.table().records(), indent=2) + "\n")
        write_whole(folder / "report.html", _page(outcome))
    return outcome


@torch.no_grad()
def _sections(folder: Path, dataset: Dataset, seed: int, device: torch.device) -> list[Section]:
    zero, one, two, smeared = (
        load(folder / n, device=device) for n in ("0L", "1L", "2L", "1L-smeared")
    )
    histories = [measure_training(folder / name, seed=seed, device=device) for name in ("2L", "1L")]
    held_out = dataset.held_out_windows()
    checks: list[Callable[[], Section]] = [
        lambda: zero_layers.section(zero, dataset),
        lambda: one_layer.section(one, zero, held_out, seed),
        lambda: two_layers.section(two, held_out, seed),
        lambda: follow_up.section(two, histories[0], histories[1], smeared, held_out, seed),
    ]
    sections = []
    for check in track(checks, "Checking the claims"):
        with shown_by(None):
            sections.append(check())
    return sections


def _page(outcome: Reproduction) -> str:
    figures = {
        f"{section.title}-{i}": figure
        for section in outcome.sections
        for i, (figure, _) in enumerate(section.figures)
    }
    return render(
        "paper/templates/paper.html",
        "Transformer circuits, reproduced",
        figures=figures,
        outcome=outcome,
        verdicts=verdicts,
    ).html
