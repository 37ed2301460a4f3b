"""Previous-token heads and induction heads, found from weights alone."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache

import plotly.graph_objects as go
import torch
from jaxtyping import Float, Int
from torch import Tensor

from qkov.circuits.mean_field import mean_layers, sample_tokens
from qkov.circuits.positions import OffsetPreferences, preferences_of
from qkov.circuits.round_trips import ov_eigenvalues
from qkov.linalg.products import linear
from qkov.linalg.scores import centre, positivity, ratio
from qkov.model.embedding import TokenVectors
from qkov.model.folding import FoldedAttention, normalised
from qkov.model.head import head_name
from qkov.model.model import Model, analysis
from qkov.model.offsets import EARLIER, Offset
from qkov.model.steps import read_heads
from qkov.progress import track
from qkov.results import Result, embedding_notes, head_table, offset_notes, result
from qkov.views import figures
from qkov.views.table import Table

_N_TOKENS = 2048
_N_WRITERS = 32  # the likeliest previous-token heads; the rest add little but time


@result
class InductionScores(Result):
    """`values` is higher for a head that is more like an induction head. It only ranks heads."""

    values: Float[Tensor, "layer head"]
    copying: Float[Tensor, "layer head"]  # OV positivity on the sample
    feeders: Int[Tensor, "layer head"]  # layer · n_heads + index of the main writer, or −1
    preferences: OffsetPreferences
    offset: Offset | None
    embedding: str
    seed: int
    prefix_matching: Float[Tensor, "layer head"] | None = None

    @property
    def previous_token(self) -> Float[Tensor, "layer head"]:
        return self.preferences.previous_token

    def beside(self, prefix_matching: Float[Tensor, "layer head"]) -> InductionScores:
        """With a further column, for what the probes measured."""
        return replace(self, prefix_matching=prefix_matching)

    def table(self) -> Table:
        scores = {"score": self.values, "copying": self.copying}
        scores |= {"previous_token": self.previous_token}
        if self.prefix_matching is not None:
            scores |= {"measured_prefix_matching": self.prefix_matching}
        table, n_heads = head_table("Induction, from weights", **scores), self.values.shape[1]
        feeders = self.feeders.flatten().tolist()
        names = [head_name(*divmod(at, n_heads)) if at >= 0 else None for at in feeders]
        return Table(table.title, table.columns | {"fed_by": names})

    def summary(self, n_rows: int) -> list[Table]:
        table = self.table().without("layer", "index")
        previous = {name: table.columns[name] for name in ("head", "previous_token")}
        return [
            table.without("previous_token").top(n_rows, "score"),
            Table("Previous-token heads, from weights", previous).top(5, "previous_token"),
        ]

    def notes(self) -> list[str]:
        return [
            "A head scores high if it copies, and its queries match the token that heads predicted "
            "to attend to the previous token move into its keys. The score ranks the heads of one "
            f"model, and is no share of attention. It uses a sample of tokens (seed {self.seed}).",
            *offset_notes(self.offset),
            *embedding_notes(self.embedding),
        ]

    def plot(self) -> go.Figure:
        return figures.head_map(self.values, "Induction score, from weights")


@dataclass(frozen=True, eq=False)
class _Writer:
    """For each sampled token, what a head writes after it is `values` @ `W_O`."""

    place: int
    attention: float  # to the previous token
    values: Float[Tensor, "token d_head"]
    W_O: Float[Tensor, "d_head d_model"]


@analysis
def induction_scores(model: Model, *, seed: int = 0) -> InductionScores:
    """(1 + OV positivity) / 2 · ∛(max_e previous(e) · √(gap · purity)), over earlier heads e.

    M[s, t] is the score that query token s gives a key into which e has moved token t, with the
    mean token taken from both. The gap is the mean of M[t, t]. The purity, gap² / (d_head · mean
    M²), is 1 if M is as near to the identity as its rank allows, and near 0 if it is random.
    previous(e) comes from `offset_preferences`, and norm scales from its average token.
    The powers are empirical, and the same for all models.
    """
    config, layers = model.config, list(mean_layers(model, seed))
    preferences = preferences_of(model, layers, seed)
    previous = preferences.previous_token.flatten()
    likeliest = previous[: -config.n_heads].argsort(descending=True, stable=True)[:_N_WRITERS]
    ids = sample_tokens(model, min(_N_TOKENS, len(model.vocabulary.middling)), seed)

    @cache
    def sample(vectors: TokenVectors) -> tuple[Tensor, Tensor]:
        """The normalised tokens, and W_U W_E over them."""
        x = vectors(ids)
        return normalised(x, config), linear(model.unembedding().columns(ids), centre(x, 0))

    matching, copying = model.zeros(2, config.n_layers, config.n_heads)
    feeders, writers = torch.full_like(matching, -1, dtype=torch.long), list[_Writer]()
    for layer in track(model.layers, "Induction scores"):
        attention = model.attention(layer)
        x, W_U_W_E = sample(model.token_vectors("auto", layer))
        copying[layer] = positivity(ov_eigenvalues(attention, W_U_W_E))
        if terms := _terms(attention, x, layers[layer].in_scale, writers):
            places, stacked = feeders.new_tensor(list(terms)), torch.stack(list(terms.values()))
            matching[layer] = stacked.amax(0)
            feeders[layer] = places[stacked.argmax(0)].where(stacked.amax(0) > 0, -1)
        for place in likeliest[likeliest // config.n_heads == layer].tolist():
            W_V, W_O = (W[place % config.n_heads] for W in (attention.W_V, attention.W_O))
            values = linear(centre(x, 0), W_V) / layers[layer].out_scale
            writers.append(_Writer(place, float(previous[place]), values, W_O.clone()))
    return InductionScores(
        values=matching ** (1 / 3) * (1 + copying) / 2,
        copying=copying,
        feeders=feeders,
        preferences=preferences,
        offset=model.rotary_offset(EARLIER),
        embedding=model.embedding_used("auto"),
        seed=seed,
    )


def _terms(
    attention: FoldedAttention,
    x: Float[Tensor, "token d_model"],
    scale: float,
    writers: list[_Writer],
) -> dict[int, Float[Tensor, " head"]]:
    """By writer. With smeared keys a head is its own writer, under the place −1."""
    config, layer, smear = attention.config, attention.layer, attention.raw.smear
    if config.reach(layer) < 2 or not (writers or smear is not None):
        return {}
    queries = centre(read_heads(x, attention.W_Q, attention.b_Q) / attention.own_scales("Q", x), 1)
    queries = attention.turned(queries, EARLIER) * config.scoring[layer].scale
    W_K = attention.W_K / attention.own_scales("K", x).mean(1, keepdim=True)
    spread, by_token = queries.mT @ queries / len(x), queries.transpose(0, 1).flatten(1)

    def term(values: Tensor, to_keys: Float[Tensor, "head inner d_head"]) -> Tensor:
        """√(gap · purity) of M = queries (values to_keys)ᵀ."""
        paired = linear(values.T, by_token).unflatten(1, (len(queries), -1)).transpose(0, 1)
        gap: Tensor = (paired * to_keys).sum((1, 2)) / len(x)
        mean_square = ((values.T @ values / len(x) @ to_keys) * (to_keys @ spread)).sum((1, 2))
        return (gap.clamp(min=0) * ratio(gap**2, config.d_head * mean_square)).sqrt()

    W_K = W_K.mT.contiguous().mT
    terms = {w.place: w.attention * term(w.values, read_heads(w.W_O / scale, W_K)) for w in writers}
    if smear is not None:
        terms[-1] = (-smear).sigmoid() * term(centre(x, 0), W_K)
    return terms
