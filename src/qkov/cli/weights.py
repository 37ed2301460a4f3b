"""The commands that score heads by their weights."""

import re
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import qkov
from qkov.cli.command import (
    Embedding,
    HeadArgument,
    Offsets,
    Seed,
    command,
    offset_of,
)

if TYPE_CHECKING:
    from qkov.results import Result


@command("copying")
def copying(
    model: "qkov.Model",
    head: Annotated[str | None, Argument(help="List this head's eigenvalues.")] = None,
    self_copying: Annotated[
        bool, Option("--self", help="Count tokens that raise their own logit instead.")
    ] = False,
    k: Annotated[int, Option("-k", min=1, help="With --self: the k of top-k.")] = 5,
    seed: Seed = 0,
    embedding: Annotated[
        str | None, Option(help="raw, effective or auto; raw, or with --self auto.")
    ] = None,
) -> "Result":
    """Score how far each head's OV circuit copies tokens."""
    chosen: dict[str, Any] = {"embedding": embedding} if embedding else {}
    if head is not None and self_copying:
        raise qkov.InputError("--self covers every head. Leave out the head.")
    if self_copying:
        return qkov.self_copying(model, k=k, seed=seed, **chosen)
    if head is None:
        return qkov.copying_scores(model, **chosen)
    of = model.head(head)
    return qkov.copying_scores(model, **chosen).spectrum(of)


@command("suppression")
def suppression(
    model: "qkov.Model",
    k: Annotated[int, Option("-k", min=1, help="A token counts if it is in its bottom k.")] = 10,
    seed: Seed = 0,
    embedding: Embedding = "auto",
) -> "Result":
    """Score how far each head suppresses the token that it attends to."""
    return qkov.copy_suppression(model, k=k, seed=seed, embedding=embedding)


@command("composition")
def composition(
    model: "qkov.Model",
    kind: Annotated[str, Option(help="Q, K or V, or several, as in QKV.")] = "K",
    offset: Offsets = "0",
    writer: Annotated[
        str | None, Option(help="Split this head's scores by singular direction.")
    ] = None,
) -> "list[Result]":
    """Score how much each head reads of each earlier one."""
    kinds: list[Any] = list(kind.upper()) if re.fullmatch("[QKV]+", kind.upper()) else [kind]
    at = offset_of(offset)
    if writer is not None:
        return [qkov.composition_by_direction(model, writer, each, offset=at) for each in kinds]
    return [qkov.composition_scores(model, each, offset=at) for each in kinds]


@command("induction")
def induction(
    model: "qkov.Model",
    previous: Annotated[
        str | None, Argument(help="Run the paper's test through this previous-token head.")
    ] = None,
    offset: Offsets = "1-50",
    embedding: Embedding = "auto",
    seed: Seed = 0,
) -> "Result":
    """Find previous-token heads and induction heads from weights alone."""
    if previous is not None:
        return qkov.induction_test(model, previous, offset=offset_of(offset), embedding=embedding)
    if (offset, embedding) != ("1-50", "auto"):
        raise qkov.InputError("--offset and --embedding go with a previous-token head.")
    return qkov.induction_scores(model, seed=seed)


@command("offsets")
def offsets(model: "qkov.Model", seed: Seed = 0) -> "Result":
    """Predict from weights how far back each head looks."""
    return qkov.offset_preferences(model, seed=seed)


@command("frequencies")
def frequencies(
    model: "qkov.Model", head: HeadArgument, offset: Offsets = "0", seed: Seed = 0
) -> "Result":
    """Split a rotary head's QK circuit by frequency."""
    return qkov.qk_by_frequency(model, head, offset=offset_of(offset), seed=seed)


@command("overlaps")
def overlaps(
    model: "qkov.Model",
    kind: Annotated[str, Option(help="The later head's matrix: Q, K, V or O.")] = "K",
) -> "Result":
    """Measure how far the subspaces that heads write to and read from overlap."""
    which: Any = kind.upper()
    return qkov.subspace_overlaps(model, which)


@command("embeddings")
def embeddings(model: "qkov.Model") -> "Result":
    """Give the spectra of the embedding and the unembedding, and what they share."""
    return qkov.embedding_spectra(model)


@command("erasers")
def erasers(model: "qkov.Model", seed: Seed = 0) -> "Result":
    """List heads and neurons that erase what they read."""
    return qkov.erasers(model, seed=seed)


@command("virtual-weights")
def virtual_weights(
    model: "qkov.Model",
    writer: Annotated[str, Argument(help="embed, position, 4.11 or mlp.3.")],
    reader: Annotated[str, Argument(help="5.5.q, 5.5.k, 5.5.v, mlp.5, mlp.5.gate or unembed.")],
    k: Annotated[int, Option("-k", min=1, help="Entries to list.")] = 20,
) -> "Result":
    """List the strongest weights from one part to a later one, through the stream."""
    return qkov.virtual_weights(model, writer, reader, k=k)
