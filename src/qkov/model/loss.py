"""Next-token loss, without ever holding all the logits."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from qkov.errors import InputError
from qkov.linalg.products import linear
from qkov.linalg.scores import soft_cap
from qkov.model.forward import Forward
from qkov.text.batch import Batch

TOKEN_BLOCK = 1024
_VOCAB_BLOCK = 2048  # together, a block of logits that stays in the cache


def token_losses(
    forward: Forward, final: Float[Tensor, "*batch token d_model"], targets: Int[Tensor, " token"]
) -> Float[Tensor, "*batch token"]:
    """−log softmax(final W_U + b_U)[target], from the normalised final stream."""
    weights = forward.weights.unembedding()
    W_U, b_U, cap = weights.W_U, weights.b_U, forward.config.logit_cap
    b_U = W_U.new_zeros(W_U.shape[1]) if b_U is None else b_U
    blocks = list(zip(W_U.split(_VOCAB_BLOCK, dim=1), b_U.split(_VOCAB_BLOCK), strict=True))

    def log_total(rows: Tensor) -> Tensor:
        by_block = [soft_cap(linear(rows, W, b), cap).logsumexp(1) for W, b in blocks]
        return torch.stack(by_block).logsumexp(0)

    log_totals = [log_total(rows) for rows in final.flatten(0, -2).split(TOKEN_BLOCK)]
    target_logits = soft_cap((final * W_U.T[targets]).sum(-1) + b_U[targets], cap)
    return torch.cat(log_totals).view(final.shape[:-1]) - target_logits


def row_losses(forward: Forward, ids: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch predicted"]:
    """The loss on every token but the first, of rows that hold no padding."""
    losses = token_losses(forward, forward(ids)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    return losses.view(len(ids), -1)


def mean_loss(
    forward: Forward, final: Float[Tensor, "batch pos d_model"], batch: Batch
) -> Float[Tensor, ""]:
    check_predicts(len(batch.targets))
    return summed_loss(forward, final, batch) / len(batch.targets)


def summed_loss(
    forward: Forward, final: Float[Tensor, "*variant batch pos d_model"], batch: Batch
) -> Float[Tensor, "*variant"]:
    return token_losses(forward, final[..., batch.predicts, :], batch.targets).sum(-1)


def check_predicts(n_predicted: int) -> None:
    if n_predicted == 0:
        raise InputError("The text is empty or has no token to predict. Give two or more tokens.")
