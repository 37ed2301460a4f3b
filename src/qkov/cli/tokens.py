"""The commands that read weights as tables of tokens."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import qkov
from qkov.cli.command import (
    CorpusOption,
    Embedding,
    Field,
    HeadArgument,
    K,
    Offsets,
    VocabLimit,
    command,
    corpus_of,
    offset_of,
)

if TYPE_CHECKING:
    from qkov.results import Result

Tokens = Annotated[str | None, Argument(help="Look up each token of this text, or common ones.")]
AllTokens = Annotated[
    bool, Option("--all-tokens", help="Keep unreadable, untrained and unseen tokens too.")
]
Sources = Annotated[str | None, Option(help="Use the tokens of this text as the sources.")]


@command("bigrams")
def bigrams(
    model: "qkov.Model",
    text: Tokens = None,
    k: K = 10,
    corpus: CorpusOption = None,
    field: Field = "text",
    all_tokens: AllTokens = False,
    embedding: Embedding = "raw",
) -> "Result":
    """List what the direct path predicts after a token."""
    frequencies = qkov.token_frequencies(model, corpus_of(corpus, field), keep_all=all_tokens)
    return qkov.bigrams(model, text, k=k, corpus=frequencies, embedding=embedding)


@command("circuit")
def circuit(
    model: "qkov.Model",
    head: HeadArgument,
    text: Tokens = None,
    kind: Annotated[str, Option(help="OV or QK.")] = "OV",
    k: K = 10,
    smallest: Annotated[bool, Option("--smallest", help="List the most negative.")] = False,
    offset: Offsets = "0",
    embedding: Embedding = "auto",
) -> "Result":
    """List the largest entries in rows of a head's full OV or QK circuit."""
    which: Any = kind.upper()
    return qkov.circuit_rows(
        model,
        head,
        which,
        text,
        k=k,
        offset=offset_of(offset),
        largest=not smallest,
        embedding=embedding,
    )


@command("skip-trigrams")
def skip_trigrams(
    model: "qkov.Model",
    head: HeadArgument,
    sources: Sources = None,
    n_sources: Annotated[int, Option(min=1, help="Source tokens to list.")] = 20,
    k: K = 10,
    offset: Offsets = "1-50",
    embedding: Embedding = "auto",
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
        offset=offset_of(offset),
        embedding=embedding,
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
    offset: Annotated[
        str | None, Option(help="With rotary positions; else those in the window.")
    ] = None,
    embedding: Embedding = "auto",
) -> "Result":
    """List skip-trigrams that a head promotes and a corpus does not bear out."""
    texts = qkov.Corpus(*corpus, field=field)
    return qkov.skip_trigram_bugs(
        model,
        head,
        texts,
        sources,
        window=window,
        min_count=min_count,
        offset=offset_of(offset) if offset else None,
        embedding=embedding,
    )


@command("svd")
def svd(
    model: "qkov.Model",
    head: HeadArgument,
    kind: Annotated[str, Option(help="OV or QK.")] = "OV",
    directions: Annotated[int, Option(min=1, help="Singular directions to list.")] = 8,
    k: K = 8,
    offset: Offsets = "0",
    corpus: CorpusOption = None,
    field: Field = "text",
    embedding: Embedding = "auto",
) -> "Result":
    """Read a head's singular directions as tokens."""
    which: Any = kind.upper()
    return qkov.singular_directions(
        model,
        head,
        which,
        n_directions=directions,
        k=k,
        offset=offset_of(offset),
        corpus=corpus_of(corpus, field),
        embedding=embedding,
    )


@command("relation")
def relation(
    model: "qkov.Model",
    words: Annotated[list[str], Argument(help="Pairs of tokens: SOURCE TARGET SOURCE TARGET ...")],
    k: Annotated[int, Option("-k", min=1, help="A target counts if it is in the top k.")] = 10,
    suppress: Annotated[bool, Option("--suppress", help="Look at the bottom k.")] = False,
    embedding: Embedding = "auto",
) -> "Result":
    """Score how far each head maps the first word of each pair to the second."""
    if len(words) % 2:
        raise qkov.InputError(f"Words go in pairs, but there are {len(words)}.")
    pairs = zip(words[::2], words[1::2], strict=True)
    return qkov.relation_scores(model, pairs, k=k, suppress=suppress, embedding=embedding)
