"""The texts that a report runs the model on."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from jaxtyping import Int
from torch import Tensor

from qkov.activations.expansion import expand_logit
from qkov.activations.patterns import attention_patterns
from qkov.activations.repeats import repeated_tokens
from qkov.errors import InputError
from qkov.loading.checkpoint import read_held_out
from qkov.model.model import Model
from qkov.progress import track
from qkov.text.token import Token
from qkov.views import widgets
from qkov.views.page import for_page

_SAMPLE = (
    "Mrs. Okonkwo met Mr. Thistlewood at the harbour on Tuesday. When the ferry came, "
    "Mrs. Okonkwo gave the tickets to Mr."
)
_LONGEST_SAMPLE, _SHORT_PERIOD = 48, 10
_N_HELD_OUT_WINDOWS = 16
_LONGEST_NAME = 60


@dataclass(frozen=True, eq=False)
class Reading:
    """One text, as the page's views take it."""

    name: str
    paths: widgets.Data
    attention: widgets.Data | None


def sample_text(model: Model, seed: int) -> tuple[Int[Tensor, "row pos"], str]:
    """Text of the kind that the model knows, as far as there is any, and what it is."""
    if model.run_folder is not None:
        return read_held_out(model.run_folder)[:_N_HELD_OUT_WINDOWS], "held-out text"
    with suppress(InputError):  # no tokenizer, or one without these words
        ids = [model.vocabulary.resting_id, *model.vocabulary.encode([_SAMPLE])[0]]
        about = "one short sample. For a corpus, run qkov terms"
        return model.tokenize(ids[: min(_LONGEST_SAMPLE, model.config.n_ctx)]), about
    return repeated_tokens(model, n_samples=1, seed=seed).ids, "repeated random tokens"


def readings(model: Model, given: Sequence[Tensor], sample: Tensor, seed: int) -> list[Reading]:
    """The user's texts, then the sample, then random tokens that repeat."""
    period = min(_SHORT_PERIOD, repeated_tokens(model, seed=seed).period)
    repeats = repeated_tokens(model, period=period, n_repeats=2, n_samples=1, seed=seed).ids[0]
    named = [
        *((_name(model, ids), ids) for ids in given),
        ("Sample: " + _name(model, sample), sample[:_LONGEST_SAMPLE]),
        ("Random tokens, twice over", repeats[:-1]),
    ]
    n_shown = widgets.n_tokens_shown(len(model.heads), widgets.MOST_WEIGHTS // max(1, len(given)))
    return [
        Reading(
            name,
            expand_logit(model, ids).view_data(),
            attention_patterns(model, ids).view_data(n_shown) if model.layers else None,
        )
        for name, ids in track(named, "Reading texts")
    ]


def _name(model: Model, ids: Int[Tensor, " pos"]) -> str:
    is_started = len(ids) > 1 and int(ids[0]) == model.vocabulary.start_id
    text = for_page(Token.of(b"".join(map(model.vocabulary.bytes_of, ids[is_started:].tolist()))))
    return text[:_LONGEST_NAME] + "…" * (len(text) > _LONGEST_NAME)
