"""Two layers compose into induction heads."""

from __future__ import annotations

import torch
from jaxtyping import Int
from torch import Tensor

from qkov.activations.edges import cut_edges
from qkov.activations.probes import probe_heads
from qkov.activations.repeats import repeated_tokens
from qkov.activations.term_importance import term_importance
from qkov.circuits.composition import composition_scores
from qkov.circuits.induction import induction_test
from qkov.model.head import Head
from qkov.model.loss import row_losses
from qkov.model.model import Model
from qkov.paper.claim import Claim, Section, share
from qkov.report.survey import ROLE_THRESHOLD, ranked
from qkov.views.table import Table

PERIODS = (15, 25, 35, 50)
_N_SAMPLES = 50


def section(model: Model, held_out: Int[Tensor, "window pos"], seed: int) -> Section:
    probes = probe_heads(model, held_out[:64], n_samples=_N_SAMPLES, seed=seed)
    previous = probes.previous_token[:1]
    by_period = torch.stack(
        [
            probe_heads(model, period=p, n_samples=_N_SAMPLES, seed=seed).prefix_matching
            for p in PERIODS
        ]
    )
    head = model.head((1, int(by_period.amin(0)[1].argmax())))
    keys = composition_scores(model, "K")
    feeder = model.head((0, int(keys.values[0, :, 1, head.index].argmax())))
    test, terms = induction_test(model, feeder), term_importance(model, held_out[:256])

    by_previous = ranked(model, previous)
    n_cut = max(1, len(ranked(model, previous, ROLE_THRESHOLD)))
    kept, control_kept = (
        _kept(model, writers, head, seed) for writers in (by_previous[:n_cut], by_previous[-n_cut:])
    )
    single, virtual = terms.reductions[1:].tolist()
    claims = [
        Claim(
            "There is a previous-token head",
            f"{by_previous[0]}'s attention there, on held-out text",
            "one head",
            float(previous.max()),
            "at least",
            0.7,
        ),
        Claim(
            "There is an induction head",
            f"{head}'s least prefix matching at periods {PERIODS[0]} to {PERIODS[-1]}",
            "about 0.5 to 0.8",
            float(by_period[:, 1, head.index].min()),
            "at least",
            0.4,
        ),
        Claim(
            "Its strongest K-composition is with a previous-token head",
            f"previous-token score of {feeder}",
            "yes, among others",
            float(previous[0, feeder.index]),
            "at least",
            ROLE_THRESHOLD,
        ),
        Claim(
            "Its OV circuit copies",
            "eigenvalue positivity",
            "about 1",
            float(test.ov[1, head.index]),
            "above",
            0.9,
        ),
        Claim(
            "Its QK circuit matches",
            f"eigenvalue positivity through {feeder}",
            "about 1",
            float(test.qk[1, head.index]),
            "above",
            0.9,
        ),
        Claim(
            "Induction needs the K edges from previous-token heads",
            "share of prefix matching that cutting them takes",
            "not tested",
            1 - kept,
            "at least",
            0.5,
        ),
        Claim(
            "Induction does not need other K edges",
            "share that cutting as many from the least previous-token heads takes",
            "not tested",
            1 - control_kept,
            "below",
            0.1,
        ),
        Claim(
            "Virtual heads matter little",
            "their loss reduction over that of single heads",
            "0.3 / 5.2",
            share(virtual, single, otherwise=1.0),
            "below",
            0.15,
        ),
    ]
    periods = {
        "period": list(PERIODS),
        f"prefix matching of {head}": by_period[:, 1, head.index].tolist(),
        "nats saved on the second pass": [second_pass_gain(model, p, seed) for p in PERIODS],
    }
    return Section(
        "Two layers",
        "A first-layer head writes each token's predecessor into the stream. A second-layer head "
        "reads that as its key, finds the present token earlier on, and copies what came next.",
        claims,
        [
            (probes.plot("previous_token"), "Attention to the position just before."),
            (probes.plot("prefix_matching"), "Attention to the token after an earlier copy."),
            (keys.plot(marked=[(feeder, head)]), "The orange line is the induction circuit."),
            (test.plot(probes.prefix_matching), "Induction heads are in the top right corner."),
            (terms.plot(), "What paths through no head, one head and two heads add."),
        ],
        [Table("Repeated random tokens", periods), terms.layer_table()],
    )


def second_pass_gain(model: Model, period: int, seed: int) -> float:
    """The loss on random tokens less that on their repeat, both without their first token."""
    ids, forward = (
        repeated_tokens(model, period=period, n_repeats=2, n_samples=_N_SAMPLES, seed=seed).ids,
        model.forward(),
    )
    losses = row_losses(forward, ids)
    first, second = losses.view(-1, 2, period)[..., 1:].mean((0, 2))
    return float(first - second)


def _kept(model: Model, writers: list[Head], reader: Head, seed: int) -> float:
    cuts = cut_edges(model, [(writer, reader, "K") for writer in writers], seed=seed)
    before, after = cuts.prefix_matching[str(reader)]
    return after / before if before else 1.0
