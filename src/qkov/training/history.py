"""The measurements of Olsson et al., over a series of checkpoints."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import Any

import plotly.graph_objects as go
import torch
from jaxtyping import Float, Int
from torch import Tensor

from qkov.activations.probes import probe_heads
from qkov.circuits.qk_traces import qk_traces
from qkov.errors import InputError, check_choice
from qkov.linalg.sampling import seeded
from qkov.linalg.scores import centre
from qkov.loading import checkpoint
from qkov.loading.load import load
from qkov.model.model import BATCH_TOKENS, Model
from qkov.model.offsets import EARLIER, Offset
from qkov.progress import shown_by, track
from qkov.results import Result, offset_notes, result
from qkov.text.batch import Texts
from qkov.training.in_context import InContextLearning, examples, in_context_learning
from qkov.views import curves
from qkov.views.table import Table

Checkpoint = Model | str | os.PathLike[str]

_LEAST_RISE = 0.2  # in the best prefix matching, to count as a phase change
_RISE_FROM, _RISE_TO = 0.1, 0.75
_N_PCA_TOKENS = 10_000
_CURVES = {
    "loss": "Loss",
    "in_context": "In-context learning score",
    "prefix_matching": "Best prefix matching",
    "previous_token": "Best previous-token score",
    "qk_trace": "Largest QK trace",
}


@result
class History(Result):
    """Each field's first axis runs over the checkpoints."""

    names: list[str]
    steps: list[int]  # from the runs or from names such as step1000, or else 0, 1, …
    in_context: list[InContextLearning]
    prefix_matching: Float[Tensor, "checkpoint layer head"]
    previous_token: Float[Tensor, "checkpoint layer head"]
    qk_trace: Float[Tensor, "checkpoint layer head"]
    seed: int
    offset: Offset | None

    @property
    def loss_by_position(self) -> Float[Tensor, "checkpoint predicted"]:
        return torch.stack([each.losses.mean(0) for each in self.in_context])

    @property
    def pca(self) -> Float[Tensor, "checkpoint 2"]:
        """The first two principal components of the losses on a fixed sample of tokens."""
        losses = torch.stack([each.losses.flatten() for each in self.in_context]).cpu().double()
        sample = torch.randperm(losses.shape[1], generator=seeded(self.seed))[:_N_PCA_TOKENS]
        u, s, _ = torch.linalg.svd(centre(losses[:, sample], 0), full_matrices=False)
        components = (u * s * torch.where(u[-1] < 0, -1, 1))[
            :, :2
        ]  # signed so that it ends positive
        return torch.nn.functional.pad(components, (0, 2 - components.shape[1]))

    @property
    def phase_change(self) -> tuple[int, int] | None:
        """The steps between which the best prefix matching makes 10% to 75% of its rise."""
        best = torch.tensor(_best(self.prefix_matching))
        rise = best - best[0]
        if rise.max() < _LEAST_RISE:
            return None
        end = int((rise >= _RISE_TO * rise.max()).nonzero()[0])
        start = int((rise[:end] <= _RISE_FROM * rise.max()).nonzero()[-1])
        return self.steps[start], self.steps[end]

    def table(self) -> Table:
        pca = self.pca.T.tolist()
        columns: dict[str, list[Any]] = {
            "checkpoint": self.names,
            "step": self.steps,
            "loss": self.loss_by_position.mean(1).tolist(),
            "in_context": [each.score for each in self.in_context],
            "standard_error": [each.standard_error for each in self.in_context],
            "prefix_matching": _best(self.prefix_matching),
            "previous_token": _best(self.previous_token),
            "qk_trace": _best(self.qk_trace),
            "pc_1": pca[0],
            "pc_2": pca[1],
        }
        return Table("Over training", columns)

    def to_dict(self) -> dict[str, Any]:
        by_position = self.loss_by_position.tolist()
        change = self.phase_change and list(self.phase_change)
        return super().to_dict() | {"phase_change": change, "loss_by_position": by_position}

    def summary(self, n_rows: int) -> list[Table]:
        return [self.table()]

    def notes(self) -> list[str]:
        change = f"There is no phase change: prefix matching rises by less than {_LEAST_RISE}."
        if self.phase_change:
            change = "The phase change runs from step {:,} to step {:,}.".format(*self.phase_change)
        return [
            change,
            *self.in_context[0].notes(),
            f"Head scores are those of each checkpoint's best head (seed {self.seed}).",
            *offset_notes(self.offset),
        ]

    def plot(self, what: str = "in_context") -> go.Figure:
        """A column over steps, with the phase change shaded; or "pca"; or "loss_by_position"."""
        check_choice("The figure", what, [*_CURVES, "pca", "loss_by_position"])
        columns = self.table().columns
        if what == "pca":
            axes = ("first component", "second component")
            return curves.points(
                columns["pc_1"],
                columns["pc_2"],
                "Per-token loss PCA",
                axes,
                self.names,
                joined=True,
            )
        if what == "loss_by_position":
            losses = self.loss_by_position
            shown = sorted({round(share * (len(losses) - 1)) for share in (0.05, 0.15, 0.4, 1)})
            series = {self.names[i]: losses[i].tolist() for i in shown}
            positions = range(1, losses.shape[1] + 1)
            return curves.lines(
                positions, series, "Loss by position", ("position", "nats"), log_x=True
            )
        errors = {what: columns["standard_error"]} if what == "in_context" else None
        return curves.lines(
            self.steps,
            {what: columns[what]},
            _CURVES[what],
            ("step", ""),
            errors=errors,
            band=self.phase_change,
        )


def _best(scores: Float[Tensor, "checkpoint layer head"]) -> list[float]:
    return [max(row, default=0.0) for row in scores.flatten(1).tolist()]


def measure_training(
    checkpoints: Checkpoint | Iterable[Checkpoint],
    text: Texts | None = None,
    *,
    revisions: Sequence[str] | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
) -> History:
    """Measure a run's snapshots, the `revisions` of a hub model, or a list of models or folders.

    `text` is by default the held-out text of a run that qkov trained. One model is open at a time.
    """
    series = _series(checkpoints, revisions)
    windows: Int[Tensor, "example pos"] | None = None
    names, numbers, measures, shapes = [], [], [], set()
    for source, revision in track(series, "Measuring checkpoints"):
        model = (
            source if isinstance(source, Model) else load(source, revision=revision, device=device)
        )
        if windows is None:
            windows = examples(model, _held_out(source) if text is None else text)
        shapes.add((len(model.layers), model.config.n_heads, model.config.d_vocab))
        if len(shapes) > 1:
            raise InputError(
                f"{model.name} has other layers, heads or tokens than the checkpoints before it."
            )
        with shown_by(None):
            measures.append(_measure(model, windows, seed))
        names.append(revision or model.name)
        numbers.append(names[-1].removeprefix("step") if model.step is None else str(model.step))
    in_context, prefix, previous, traces = zip(*measures, strict=True)
    has_steps = all(map(str.isdecimal, numbers)) and len(set(numbers)) == len(numbers)
    return History(
        names=names,
        steps=list(map(int, numbers) if has_steps else range(len(names))),
        in_context=list(in_context),
        prefix_matching=torch.stack(prefix),
        previous_token=torch.stack(previous),
        qk_trace=torch.stack(traces),
        seed=seed,
        offset=model.rotary_offset(EARLIER),
    )


def _measure(
    model: Model, windows: Int[Tensor, "example pos"], seed: int
) -> tuple[InContextLearning, Tensor, Tensor, Tensor]:
    probes = probe_heads(model, windows[: max(1, 2 * BATCH_TOKENS // windows.shape[1])], seed=seed)
    traces = qk_traces(model, probes.previous_token)
    return (
        in_context_learning(model, windows),
        probes.prefix_matching,
        probes.previous_token,
        traces,
    )


def _series(
    checkpoints: Checkpoint | Iterable[Checkpoint], revisions: Sequence[str] | None
) -> list[tuple[Checkpoint, str | None]]:
    series: list[tuple[Checkpoint, str | None]]
    if isinstance(checkpoints, str | os.PathLike):
        names = [revisions] if isinstance(revisions, str) else revisions
        series = [(checkpoints, name) for name in names or checkpoint.revisions(checkpoints)]
        series = series or [(checkpoints, None)]
    elif revisions:
        raise InputError("Revisions go with one hub id or one run's folder.")
    else:
        listed = [checkpoints] if isinstance(checkpoints, Model) else checkpoints
        series = [(each, None) for each in listed]
    if not series:
        raise InputError("There are no checkpoints to measure.")
    return series


def _held_out(source: Checkpoint) -> Int[Tensor, "window pos"]:
    if isinstance(source, Model) or not checkpoint.is_checkpoint(source):
        raise InputError("Give a text or corpus to measure on. Only a run's folder has its own.")
    return checkpoint.read_held_out(source)
