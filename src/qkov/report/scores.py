"""The scores by which the report maps, plots and ranks heads."""

from __future__ import annotations

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from qkov.report.survey import HeadSurvey


@dataclass(frozen=True, eq=False)
class Score:
    title: str
    values: Float[Tensor, "layer head"]
    caption: str
    limits: tuple[float, float] = (0.0, 1.0)


def head_scores(heads: HeadSurvey) -> dict[str, Score]:
    probes, predicted = heads.probes, heads.induction
    return {
        "prefix_matching": Score(
            "Prefix matching",
            probes.prefix_matching,
            "Attention to the token that followed an earlier copy of the present one.",
        ),
        "previous_token": Score(
            "Previous-token attention",
            probes.previous_token,
            "Attention to the position just before.",
        ),
        "duplicate_token": Score(
            "Duplicate-token attention",
            probes.duplicate_token,
            "Attention to earlier copies of the present token.",
        ),
        "copying": Score(
            "Copying, measured",
            probes.copying,
            "On random tokens: 1 if a head boosts only what it attends to, −1 if only others.",
            (-1.0, max(-0.9, float(probes.copying.max()))),  # an indifferent head is near −1
        ),
        "positivity": Score(
            "OV positivity",
            heads.copying.values,
            "From weights: blue heads copy what they attend to, and orange ones suppress it.",
            (-1.0, 1.0),
        ),
        "self_copying": Score(
            "Self-copying",
            heads.self_copying.top_k,
            f"From weights: the share of tokens in their own top {heads.self_copying.k}.",
        ),
        "suppression": Score(
            "Copy suppression",
            heads.suppression.values,
            f"From weights: the share of tokens in their own bottom {heads.suppression.k}.",
        ),
        "predicted_induction": Score(
            "Induction, predicted",
            predicted.values,
            "From weights: high if a head copies, and matches through a previous-token head.",
            (0.0, float(predicted.values.max()) or 1.0),
        ),
        "predicted_previous": Score(
            "Previous token, predicted",
            predicted.previous_token,
            "From weights: an average token's attention to the position just before.",
        ),
        "predicted_own": Score(
            "Own position, predicted",
            predicted.preferences.values[..., 0],
            "From weights: an average token's attention to itself.",
        ),
        "predicted_start": Score(
            "Start token, predicted",
            predicted.preferences.start,
            "From weights: an average token's attention to the start token, where heads rest.",
        ),
    }
