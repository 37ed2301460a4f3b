"""The commands that run the model on tokens."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

import qkov
from qkov.cli.command import (
    AsJson,
    Bos,
    CorpusOption,
    Device,
    Field,
    HeadArgument,
    ModelArgument,
    Revision,
    Seed,
    TextArgument,
    TextsArgument,
    app,
    command,
    texts_or_corpus,
)
from qkov.cli.terminal import show

if TYPE_CHECKING:
    from qkov.activations.ablation import Method
    from qkov.results import Result

Position = Annotated[int, Option(help="From 0, the start token; -1 is the last.")]
MaxPaths = Annotated[int | None, Option(min=0, help="Paths through two or more heads to list.")]


@command("heads")
def heads(
    model: "qkov.Model",
    text: Annotated[
        list[str] | None, Option(help="Measure previous-token attention on this. Repeatable.")
    ] = None,
    period: Annotated[int | None, Option(help="Random tokens in a repeat; 25 if they fit.")] = None,
    seed: Seed = 0,
) -> "Result":
    """Score every head for induction, previous and duplicate tokens, and copying."""
    probes = qkov.probe_heads(model, text or None, period=period, seed=seed)
    return probes.beside(qkov.copying_scores(model))


@app.command(short_help="Compare logits and patterns with those of transformers.")
def verify(
    model: ModelArgument,
    text: Annotated[str | None, Option(help="Compare on this text.")] = None,
    tokens: Annotated[
        int | None, Option(min=1, help="Or on so many tokens; 64 if they fit.")
    ] = None,
    revision: Revision = None,
    device: Device = "cpu",
    as_json: AsJson = False,
) -> None:
    """Compare logits and patterns with those of transformers. Exits 1 if they differ."""
    outcome = qkov.verify(model, text, n_tokens=tokens, revision=revision, device=device)
    show([outcome], as_json)
    raise Exit(0 if outcome.holds else 1)


@command("explain")
def explain(
    model: "qkov.Model",
    text: TextArgument,
    target: Annotated[str | None, Option(help="One token; else the top prediction.")] = None,
    versus: Annotated[str | None, Option(help="Explain the difference from this token.")] = None,
    position: Position = -1,
    max_paths: MaxPaths = None,
    bos: Bos = True,
) -> "Result":
    """Explain a logit as a sum of paths."""
    return qkov.expand_logit(
        model, text, target, versus=versus, position=position, max_paths=max_paths, bos=bos
    )


@command("score")
def score(
    model: "qkov.Model",
    text: TextArgument,
    head: HeadArgument,
    query: Position = -1,
    key: Annotated[int | None, Option(help="A position; else the most attended token.")] = None,
    relative: Annotated[
        bool, Option("--relative", help="In JSON, give terms relative to the other keys.")
    ] = False,
    bos: Bos = True,
) -> "Result":
    """Explain why a head attends from one position to another."""
    return qkov.expand_score(model, text, head, query, key, relative=relative, bos=bos)


@command("neuron")
def neuron(
    model: "qkov.Model",
    text: TextArgument,
    layer: Annotated[int, Argument(help="The MLP's layer.")],
    index: Annotated[int, Argument(help="The neuron.")],
    position: Position = -1,
    max_paths: MaxPaths = None,
    bos: Bos = True,
) -> "Result":
    """Explain a neuron's pre-activation as a sum of paths."""
    return qkov.expand_neuron(
        model, text, layer, index, position=position, max_paths=max_paths, bos=bos
    )


@command("attention")
def attention(
    model: "qkov.Model",
    text: TextArgument,
    head: Annotated[list[str] | None, Option(help="List only this head. Repeatable.")] = None,
    bos: Bos = True,
) -> "Result":
    """List where heads attend, and their effect on the true next token."""
    return qkov.attention_patterns(model, text, head or None, bos=bos)


@command("terms")
def terms(
    model: "qkov.Model",
    text: TextsArgument = None,
    corpus: CorpusOption = None,
    field: Field = "text",
    bos: Bos = True,
) -> "Result":
    """Split the loss by the number of heads that a path goes through."""
    return qkov.term_importance(model, texts_or_corpus(text, corpus, field), bos=bos)


@command("virtual-heads")
def virtual_heads(
    model: "qkov.Model",
    text: TextsArgument = None,
    corpus: CorpusOption = None,
    field: Field = "text",
    bos: Bos = True,
) -> "Result":
    """Rank pairs of heads by their joint effect on the true next token."""
    return qkov.rank_virtual_heads(model, texts_or_corpus(text, corpus, field), bos=bos)


@command("ablate")
def ablate(
    model: "qkov.Model",
    text: TextsArgument = None,
    head: Annotated[
        list[str] | None, Option(help="Ablate these together, not each in turn. Repeatable.")
    ] = None,
    mean: Annotated[bool, Option("--mean", help="Use a head's mean output, not zero.")] = False,
    freeze_patterns: Annotated[
        bool, Option("--freeze-patterns", help="Keep later attention patterns as they were.")
    ] = False,
    corpus: CorpusOption = None,
    field: Field = "text",
    bos: Bos = True,
) -> "Result":
    """Measure the change in loss without a head."""
    texts = texts_or_corpus(text, corpus, field)
    method: Method = "mean" if mean else "zero"
    if head:
        return qkov.ablate(
            model, texts, head, method=method, freeze_patterns=freeze_patterns, bos=bos
        )
    return qkov.ablate_heads(model, texts, method=method, freeze_patterns=freeze_patterns, bos=bos)


@command("patch")
def patch(
    model: "qkov.Model",
    clean: Annotated[list[str], Option(help="A clean prompt. Repeatable, as are the next three.")],
    corrupted: Annotated[list[str], Option(help="Its corrupted twin, of as many tokens.")],
    answer: Annotated[list[str], Option(help="The right token after the clean prompt.")],
    distractor: Annotated[list[str] | None, Option(help="The token to compare it with.")] = None,
    bos: Bos = True,
) -> "Result":
    """Restore each head's clean output in a corrupted run."""
    return qkov.patch_heads(model, clean, corrupted, answer, distractor or None, bos=bos)


@command("cut")
def cut(
    model: "qkov.Model",
    writer: Annotated[str, Argument(help="The earlier head.")],
    reader: Annotated[str, Argument(help="The later head.")],
    kind: Annotated[str, Option(help="The reader's side: Q, K or V.")] = "K",
    text: Annotated[list[str] | None, Option(help="Measure the loss on this. Repeatable.")] = None,
    seed: Seed = 0,
    bos: Bos = True,
) -> "Result":
    """Cut one edge between two heads, and measure loss and prefix matching."""
    return qkov.cut_edges(model, [(writer, reader, kind.upper())], text or None, seed=seed, bos=bos)
