"""The follow-up paper's sign, in the weights, of an induction head in the making."""

from __future__ import annotations

import torch
from jaxtyping import Float
from torch import Tensor

from qkov.circuits.mean_field import sample_tokens
from qkov.linalg.products import gram, matmul
from qkov.model.folding import normalised
from qkov.model.model import Model, analysis
from qkov.model.offsets import EARLIER
from qkov.model.steps import write_heads

_N_SAMPLED = 256


@analysis
def qk_traces(
    model: Model, previous_token: Float[Tensor, "layer head"]
) -> Float[Tensor, "layer head"]:
    """tr Σ_e previous_token[e] · W_E W_QK (W_E W_OV^e)ᵀ over earlier heads e (Olsson et al.).

    W_QK includes the scale on scores and, under a QK-norm, the mean scales of queries and keys.
    """
    tokens = normalised(model.embeddings(sample_tokens(model, _N_SAMPLED, 0)), model.config)
    W_E_W_E = gram(x for _, x in model.token_vectors("raw", 0).blocks())
    moved, traces = torch.zeros_like(W_E_W_E), torch.zeros_like(previous_token)
    for layer in model.layers:
        attention = model.attention(layer)
        keys = matmul(moved, attention.W_K)
        queries = matmul(W_E_W_E, attention.turned(attention.W_Q, EARLIER))
        traces[layer] = (queries * keys).sum((1, 2)) * model.config.scoring[layer].scale
        for scales in (attention.own_scales("Q", tokens), attention.own_scales("K", tokens)):
            traces[layer] /= scales.mean((1, 2))
        weighted = attention.W_V * previous_token[layer, :, None, None]
        moved += write_heads(weighted, attention.W_O)
    return traces
