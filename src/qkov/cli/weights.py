"""The report, and the commands that read weights."""

import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import qkov
from qkov.cli.command import (
    CorpusOption,
    Field,
    HeadArgument,
    K,
    Offset,
    Seed,
    VocabLimit,
    command,
    corpus_of,
)

if TYPE_CHECKING:
    from qkov.results import Result

Tokens = Annotated[str | None, Argument(help="Look up each token of this text, or common ones.")]
AllTokens = Annotated[
    bool, Option("--all-tokens", help="Keep unreadable, untrained and unseen tokens too.")
]
Sources = Annotated[str | None, Option(help="Use the tokens of this text as the sources.")]


def _print_findings(written: tuple[Path, list[str]]) -> None:
    path, findings = written
    print(*findings, sep="\n")
    print(f"Wrote {path}", file=sys.stderr)


@command("report", _print_findings)
def report(
    model: "qkov.Model",
    output: Annotated[
        Path | None, Option("--output", "-o", help="The file; MODEL-report.html by default.")
    ] = None,
    text: Annotated[
        list[str] | None, Option(help="Also explain the prediction after this. Repeatable.")
    ] = None,
    corpus: CorpusOption = None,
    field: Field = "text",
    vocab_limit: VocabLimit = None,
    seed: Seed = 0,
) -> tuple[Path, list[str]]:
    """Write one self-contained HTML page on the model's circuits."""
    stem = re.sub(r"[^\w.-]+", "-", Path(model.name).resolve().name)
    path = output or Path(f"{stem}-report.html")
    frequencies = corpus_of(corpus, field)
    return path, qkov.write_report(
        model, path, texts=text or [], corpus=frequencies, vocab_limit=vocab_limit, seed=seed
    )


@command("copying")
def copying(
    model: "qkov.Model",
    head: Annotated[str | None, Argument(help="List this head's eigenvalues.")] = None,
    self_copying: Annotated[
        bool, Option("--self", help="Count tokens that raise their own logit instead.")
    ] = False,
    k: Annotated[int, Option("-k", min=1, help="With --self: the k of top-k.")] = 5,
    seed: Seed = 0,
) -> "Result":
    """Score how far each head's OV circuit copies tokens."""
    if head is not None and self_copying:
        raise qkov.InputError("--self covers every head. Leave out the head.")
    if self_copying:
        return qkov.self_copying(model, k=k, seed=seed)
    if head is None:
        return qkov.copying_scores(model)
    of = model.head(head)
    return qkov.copying_scores(model).spectrum(of)


@command("composition")
def composition(
    model: "qkov.Model",
    kind: Annotated[str, Option(help="Q, K or V, or several, as in QKV.")] = "K",
    offset: Offset = 0,
) -> "list[Result]":
    """Score how much each head reads of each earlier one."""
    kinds: list[Any] = list(kind.upper()) if re.fullmatch("[QKV]+", kind.upper()) else [kind]
    return [qkov.composition_scores(model, each, offset=offset) for each in kinds]


@command("induction")
def induction(
    model: "qkov.Model",
    previous: Annotated[str, Argument(help="The previous-token head.")],
    offset: Offset = 0,
) -> "Result":
    """Test the heads after a previous-token head for induction, by eigenvalues."""
    return qkov.induction_test(model, previous, offset=offset)


@command("bigrams")
def bigrams(
    model: "qkov.Model",
    text: Tokens = None,
    k: K = 10,
    corpus: CorpusOption = None,
    field: Field = "text",
    all_tokens: AllTokens = False,
) -> "Result":
    """List what the direct path predicts after a token."""
    frequencies = qkov.token_frequencies(model, corpus_of(corpus, field), keep_all=all_tokens)
    return qkov.bigrams(model, text, k=k, corpus=frequencies)


@command("circuit")
def circuit(
    model: "qkov.Model",
    head: HeadArgument,
    text: Tokens = None,
    kind: Annotated[str, Option(help="OV or QK.")] = "OV",
    k: K = 10,
    smallest: Annotated[bool, Option("--smallest", help="List the most negative.")] = False,
    offset: Offset = 0,
) -> "Result":
    """List the largest entries in rows of a head's full OV or QK circuit."""
    which: Any = kind.upper()
    return qkov.circuit_rows(model, head, which, text, k=k, offset=offset, largest=not smallest)


@command("skip-trigrams")
def skip_trigrams(
    model: "qkov.Model",
    head: HeadArgument,
    sources: Sources = None,
    n_sources: Annotated[int, Option(min=1, help="Source tokens to list.")] = 20,
    k: K = 10,
    offset: Offset = 0,
    corpus: CorpusOption = None,
    field: Field = "text",
    vocab_limit: VocabLimit = None,
    all_tokens: AllTokens = False,
) -> "Result":
    """List a head's strongest [source] ... [destination] -> [out] patterns."""
    return qkov.skip_trigrams(
        model,
        model.head(head),
        sources,
        n_sources=n_sources,
        k=k,
        offset=offset,
        corpus=qkov.token_frequencies(model, corpus_of(corpus, field), keep_all=all_tokens),
        vocab_limit=vocab_limit,
    )


@command("bugs")
def bugs(
    model: "qkov.Model",
    head: HeadArgument,
    corpus: Annotated[list[Path], Option(help="A file or folder of text. Repeatable.")],
    field: Field = "text",
    sources: Sources = None,
    window: Annotated[int, Option(min=1, help="How far back a source may be.")] = 50,
    min_count: Annotated[int, Option(min=1, help="Sightings of source ... destination.")] = 1,
    offset: Offset = 0,
) -> "Result":
    """List skip-trigrams that a head promotes and a corpus does not bear out."""
    texts = qkov.Corpus(*corpus, field=field)
    return qkov.skip_trigram_bugs(
        model, head, texts, sources, window=window, min_count=min_count, offset=offset
    )


@command("virtual-weights")
def virtual_weights(
    model: "qkov.Model",
    writer: Annotated[str, Argument(help="embed, position, 4.11 or mlp.3.")],
    reader: Annotated[str, Argument(help="5.5.q, 5.5.k, 5.5.v, mlp.5, mlp.5.gate or unembed.")],
    k: Annotated[int, Option("-k", min=1, help="Entries to list.")] = 20,
) -> "Result":
    """List the strongest weights from one part to a later one, through the stream."""
    return qkov.virtual_weights(model, writer, reader, k=k)
