"""A zero-layer model is a table of bigrams."""

from __future__ import annotations

import torch
from jaxtyping import Float
from torch import Tensor

from qkov.circuits.token_tables import bigrams
from qkov.model.model import Model
from qkov.paper.claim import Claim, Section
from qkov.training.dataset import Dataset
from qkov.training.in_context import in_context_learning
from qkov.views import curves
from qkov.views.table import Table

_DISCOUNT = 0.75
_LEAST_COUNT = 10
_N_DRAWN = 3000


def section(model: Model, dataset: Dataset) -> Section:
    counts, held_out = _bigram_counts(dataset), dataset.held_out_windows()
    # A window's first token follows the start token but is no document's first, so it is left out.
    table_loss = -_smoothed(counts)[held_out[:, 1:-1], held_out[:, 2:]].log().mean()
    model_loss = in_context_learning(model, held_out).losses[:, 1:].mean()

    is_common = counts >= _LEAST_COUNT
    is_common[dataset.start_id] = False
    observed = (counts / counts.sum(1, keepdim=True))[is_common].log()
    predicted = model(torch.arange(len(counts))[:, None])[:, 0].log_softmax(1).cpu()[is_common]
    pairs = torch.stack([observed.float(), predicted])
    correlation = float(torch.corrcoef(pairs)[0, 1].nan_to_num()) if len(observed) > 1 else 0.0

    drawn = slice(None, None, 1 + len(observed) // _N_DRAWN)
    x, y = pairs[:, drawn].tolist()
    labels = ["".join(model.vocabulary.tokens(pair)) for pair in is_common.nonzero()[drawn]]
    axes = ("log frequency in the corpus", "log probability in the model")
    favourites = bigrams(model, k=5)
    return Section(
        "Zero layers",
        "With no attention, the next token can depend only on the present one, so the direct path "
        "W_E W_U can do no better than the corpus's bigram statistics.",
        [
            Claim(
                "The direct path is as good as a bigram table",
                "difference in held-out loss from a smoothed table, in nats",
                "approximates bigrams",
                abs(float(model_loss - table_loss)),
                "at most",
                0.05,
            ),
            Claim(
                "The direct path holds the bigram statistics",
                f"correlation of log probabilities, for bigrams seen {_LEAST_COUNT} times or more",
                "approximates bigrams",
                correlation,
                "at least",
                0.9,
            ),
        ],
        [(curves.points(x, y, "Bigrams", axes, labels), "Each point is a pair of tokens.")],
        [Table("The direct path", {"token": favourites.row_tokens, "next": favourites.tokens})],
    )


def _bigram_counts(dataset: Dataset) -> Float[Tensor, "vocab vocab"]:
    """The one vocabulary-squared matrix in qkov: this vocabulary has a thousand tokens."""
    n = dataset.d_vocab
    counts = torch.zeros(n * n, dtype=torch.float64)
    for ids in dataset.training_blocks():
        counts += (ids[:-1] * n + ids[1:]).bincount(minlength=n * n)
    return counts.view(n, n)


def _smoothed(counts: Float[Tensor, "vocab vocab"]) -> Float[Tensor, "vocab vocab"]:
    """Interpolated Kneser-Ney: what a discount takes from seen pairs goes to versatile tokens."""
    n_contexts = (counts > 0).sum(0) + 1
    spare = (_DISCOUNT * (counts > 0).sum(1, keepdim=True)).clamp(min=_DISCOUNT)
    weights = (counts - _DISCOUNT).clamp(min=0) + spare * n_contexts / n_contexts.sum()
    return weights / weights.sum(1, keepdim=True)
