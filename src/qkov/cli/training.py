"""The commands that train models and measure their training."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import qkov
from qkov.cli.command import AsJson, CorpusOption, Device, Field, Seed, app, corpus_of
from qkov.cli.terminal import progress, show
from qkov.training.recipe import Recipe

Output = Annotated[Path, Option("--output", "-o", help="The folder to write, or to resume in.")]
Steps = Annotated[int, Option(help="Training steps.")]


@app.command(short_help="Train a small transformer, attention-only by default.")
def train(
    output: Output,
    paths: Annotated[
        list[Path] | None,
        Argument(help="Text files, JSON Lines or folders; else Python's standard library."),
    ] = None,
    layers: Annotated[int, Option(help="From 0.")] = Recipe.layers,
    steps: Steps = Recipe.steps,
    seed: Seed = Recipe.seed,
    heads: Annotated[int, Option(help="In each layer.")] = Recipe.heads,
    d_head: Annotated[int, Option(help="A head's width.")] = Recipe.d_head,
    d_model: Annotated[int, Option(help="The residual stream's width.")] = Recipe.d_model,
    d_mlp: Annotated[int, Option(help="Neurons in each MLP; 0 for none.")] = Recipe.d_mlp,
    context: Annotated[int, Option(help="Tokens in a window.")] = Recipe.context,
    positions: Annotated[str, Option(help="shortformer, learned or rotary.")] = Recipe.positions,
    smeared_keys: Annotated[bool, Option(help="Mix each key with the one before.")] = False,
    vocab_size: Annotated[int, Option(help="Of the BPE that is trained.")] = Recipe.vocab_size,
    tokenizer: Annotated[str | None, Option(help="Use this hub id's or folder's instead.")] = None,
    batch_tokens: Annotated[int, Option(help="Tokens in a step.")] = Recipe.batch_tokens,
    learning_rate: Annotated[float, Option(help="A factor on all rates.")] = Recipe.learning_rate,
    snapshots: Annotated[int, Option(help="Checkpoints to keep over the run.")] = Recipe.snapshots,
    precision: Annotated[str, Option(help="auto, float32 or bfloat16.")] = Recipe.precision,
    field: Field = "text",
    device: Device = "cpu",
    as_json: AsJson = False,
) -> None:
    """Train a small transformer. After an interruption, the same command resumes."""
    given: dict[str, Any] = locals()
    settings = {name: given[name] for name in Recipe.__dataclass_fields__}
    with progress():
        corpus = corpus_of(paths, field)
        model = qkov.train(corpus, output=output, tokenizer=tokenizer, device=device, **settings)
        scores = qkov.in_context_learning(model, qkov.read_held_out(output))
    show([scores], as_json)
    print(f"Wrote {output}", file=sys.stderr)


@app.command(short_help="Measure in-context learning and induction over checkpoints.")
def history(
    checkpoints: Annotated[
        list[str], Argument(help="A run's folder, a hub id, or several of them.")
    ],
    revision: Annotated[list[str] | None, Option(help="A revision to measure. Repeatable.")] = None,
    corpus: CorpusOption = None,
    field: Field = "text",
    seed: Seed = 0,
    device: Device = "cpu",
    as_json: AsJson = False,
) -> None:
    """Measure in-context learning and induction over checkpoints, on held-out text or a corpus."""
    series = checkpoints[0] if len(checkpoints) == 1 else checkpoints
    with progress():
        text = corpus_of(corpus, field)
        measured = qkov.measure_training(series, text, revisions=revision, seed=seed, device=device)
    show([measured], as_json)


@app.command(short_help="Train the papers' models and check every claim.")
def reproduce(
    output: Output,
    corpus: CorpusOption = None,
    field: Field = "text",
    steps: Steps = Recipe.steps,
    seed: Seed = 0,
    device: Device = "cpu",
    as_json: AsJson = False,
) -> None:
    """Train the papers' models and check every claim. Exits 1 if any fails."""
    with progress():
        texts = corpus_of(corpus, field)
        outcome = qkov.reproduce(output, texts, steps=steps, seed=seed, device=device)
    show([outcome], as_json)
    print(f"Wrote {output / 'report.html'}", file=sys.stderr)
    raise Exit(0 if outcome.holds else 1)
