"""A one-layer model is bigrams plus skip-trigrams."""

from __future__ import annotations

from dataclasses import replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from qkov.activations.probes import probe_heads
from qkov.circuits.copying import copying_scores
from qkov.circuits.skip_trigrams import skip_trigrams
from qkov.circuits.trigram_bugs import skip_trigram_bugs
from qkov.linalg.sampling import seeded
from qkov.linalg.scores import centre
from qkov.model.model import Model
from qkov.paper.claim import Claim, Section
from qkov.training.in_context import in_context_learning
from qkov.views import curves
from qkov.views.table import Table

_POSITIVE = 0.5
_N_GAUSSIAN_LAYERS = 25
_N_NEAR = 3  # positions that count as near: the present one and the two before it
_WELL_ATTESTED = 10


def section(
    model: Model, zero_layers: Model, held_out: Int[Tensor, "window pos"], seed: int
) -> Section:
    losses = [float(in_context_learning(m, held_out).losses.mean()) for m in (zero_layers, model)]
    twin = _gaussian_twin(model, seed)
    copying, gaussian = copying_scores(model), copying_scores(twin)
    copier = model.heads[int(copying.values.argmax())]
    trigrams = skip_trigrams(model, copier, n_sources=50, k=5)
    is_copied = (trigrams.out_ids == trigrams.source_ids[:, None]) & (trigrams.ov > 0)
    bugs = _bugs(model, held_out)
    by_offset = _attention_by_offset(model, held_out[:32])
    near = by_offset[:, :_N_NEAR].sum(1)
    positional = model.heads[int(near.argmax())]
    claims = [
        Claim(
            "One layer beats zero layers",
            "gain in held-out loss, in nats",
            "no figure",
            losses[0] - losses[1],
            "at least",
            0.1,
        ),
        Claim(
            "One layer is exactly bigrams plus skip-trigrams",
            "largest error in logits rebuilt from the token tables",
            "exact",
            _rebuilding_error(model, held_out[0]),
            "below",
            1e-3,
        ),
        Claim(
            "Most heads copy",
            f"share with OV positivity above {_POSITIVE}",
            "10 of 12",
            _positive_share(copying.values),
            "above",
            0.5,
        ),
        Claim(
            "Gaussian weights do not copy",
            f"share with OV positivity above {_POSITIVE}",
            "none",
            _positive_share(gaussian.values),
            "at most",
            0.05,
        ),
        Claim(
            "The tables show copying",
            f"share of {copier}'s top 50 sources that are in their own top 5 outs",
            "[b] … [a] → [b]",
            float(is_copied.any(1).float().mean()),
            "at least",
            0.5,
        ),
        Claim(
            "The tables show skip-trigram bugs",
            "unattested pairings of well-attested parts, as a multiple of Gaussian heads'",
            "keep … in → bay",
            len(bugs.rows) / max(1, len(_bugs(twin, held_out).rows)),
            "at least",
            3,
        ),
        Claim(
            "Some heads are positional",
            f"{positional}'s attention to the last {_N_NEAR} positions",
            "a few heads",
            float(near.max()),
            "at least",
            0.4,
        ),
        Claim(
            "One layer has no induction head",
            "best prefix matching",
            "none",
            float(probe_heads(model, seed=seed).prefix_matching.max()),
            "below",
            0.1,
        ),
    ]
    series = dict(zip(map(str, model.heads), by_offset.tolist(), strict=True))
    offsets = curves.lines(
        range(by_offset.shape[1]), series, "Attention by offset", ("offset", "attention")
    )
    return Section(
        "One layer",
        "Each head adds a table of skip-trigrams to the bigrams. Its QK circuit picks the source, "
        "and its OV circuit says what that source promotes: most often itself.",
        claims,
        [
            (copying.plot(copier), "A copying head's eigenvalues lie along +."),
            (
                gaussian.plot("0.0").update_layout(title_text="OV spectrum of Gaussian weights"),
                "Those of random weights lie all round.",
            ),
            (offsets, "A positional head keeps its attention within a few tokens."),
        ],
        [trigrams.summary(10)[0].top(10), bugs.top(10, "strength")],
    )


def _positive_share(positivity: Float[Tensor, "layer head"]) -> float:
    return float((positivity > _POSITIVE).float().mean())


def _gaussian_twin(model: Model, seed: int) -> Model:
    """The model's own embeddings, around many random heads."""
    config = model.config
    shape = (4, _N_GAUSSIAN_LAYERS, config.n_heads, config.d_model, config.d_head)
    W_Q, W_K, W_V, W_O = torch.randn(shape, generator=seeded(seed))
    twin = Model.from_weights(
        model.W_E, model.W_U, W_Q=W_Q, W_K=W_K, W_V=W_V, W_O=W_O.mT, norm=config.norm
    )
    return replace(twin, vocabulary=model.vocabulary)


def _rebuilding_error(model: Model, ids: Int[Tensor, " pos"]) -> float:
    """Given patterns and norm scales, logits are rows of W_E W_U and of each full OV circuit."""
    run, unembedding = (
        model.run(ids, keep=["pattern", "attn_scale", "final_scale"]),
        model.unembedding(),
    )
    rebuilt = unembedding.read(model.embeddings(ids))
    for head in model.heads:
        promoted = head.full_ov()[ids].dense() / run["attn_scale.0"][0]
        rebuilt += run[f"pattern.{head}"][0] @ promoted
    rebuilt = rebuilt / run["final_scale"][0] + unembedding.bias(slice(None))
    return float((rebuilt - centre(run.logits[0])).abs().max())


def _attention_by_offset(
    model: Model, ids: Int[Tensor, "window pos"]
) -> Float[Tensor, "head offset"]:
    """From the second half of each window, where a few offsets are a small share of all."""
    patterns, half = model.run(ids, keep="pattern.0")["pattern.0"], ids.shape[1] // 2
    offsets = range(min(half, 16))
    return torch.stack(
        [patterns.diagonal(-i, 2, 3)[..., -half:].mean((0, 2)) for i in offsets], dim=1
    )


def _bugs(model: Model, held_out: Int[Tensor, "window pos"]) -> Table:
    """Of the first layer: a source with a destination, and with an out, each seen ten times."""
    heads = model.heads[: model.config.n_heads]
    tokenizer = model.vocabulary.tokenizer
    assert tokenizer is not None
    text = [tokenizer.decode(held_out[:, 1:].flatten().tolist())]
    tables = [
        skip_trigram_bugs(model, head, text, min_count=_WELL_ATTESTED).table() for head in heads
    ]
    rows = [
        (str(head), *row)
        for head, table in zip(heads, tables, strict=True)
        for row, right_count in zip(table.rows, table.columns["right_count"], strict=True)
        if right_count >= _WELL_ATTESTED
    ]
    return Table.of_rows("Skip-trigram bugs", ["head", *tables[0].columns], rows)
