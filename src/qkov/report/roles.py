"""What a head does, in a name and a sentence of evidence."""

from __future__ import annotations

from collections.abc import Iterator

from qkov.model.head import Head
from qkov.report.findings import MOST_TOKENS, STRONG_POSITIVITY, induction_sentence
from qkov.report.sentences import Sentence, named
from qkov.report.survey import ROLE_THRESHOLD, HeadSurvey

_N_NEAR = 8  # offsets


def roles(head: Head, heads: HeadSurvey) -> list[tuple[str, Sentence]]:
    """The measured ones first."""
    found = [*_by_attention(head, heads), *_by_output(head, heads)]
    found = found or [("No named role", "No score passes its threshold. See its tables below.")]
    return [(name, Sentence(evidence)) for name, evidence in found]


def _by_attention(head: Head, heads: HeadSurvey) -> Iterator[tuple[str, str]]:
    at, preferences = (head.layer, head.index), heads.induction.preferences
    previous, duplicate = heads.probes.previous_token[at], heads.probes.duplicate_token[at]
    own, near = preferences.values[at][0], preferences.values[at][:_N_NEAR].sum()
    if head in heads.induction_heads:
        yield "Induction", induction_sentence(head, heads)
    if duplicate >= ROLE_THRESHOLD:
        yield "Duplicate token", f"It pays {duplicate:.2f} of its attention to earlier copies."
    if previous >= ROLE_THRESHOLD:
        readers = [h for h, feed in heads.induction_heads.items() if feed and feed.writer == head]
        feeds = f" The keys of {named(*readers)} read it." if readers else ""
        yield "Previous token", f"It pays {previous:.2f} of its attention one position back.{feeds}"
    elif own >= ROLE_THRESHOLD:
        yield "Own position", f"By its weights, it pays {own:.2f} of its attention to itself."
    elif near >= 2 * ROLE_THRESHOLD:
        yield "Local", f"By its weights, {near:.2f} of its attention stays within {_N_NEAR} tokens."


def _by_output(head: Head, heads: HeadSurvey) -> Iterator[tuple[str, str]]:
    at = head.layer, head.index
    positivity, copied = heads.copying.values[at], heads.self_copying.top_k[at]
    if (suppressed := heads.suppression.values[at]) >= MOST_TOKENS:
        bottom = f"their own bottom {heads.suppression.k} outputs"
        yield "Copy suppression", f"{suppressed:.0%} of tokens are among {bottom}."
    elif positivity <= -STRONG_POSITIVITY:
        yield "Negative OV", f"Its OV positivity is {positivity:.2f}: it lowers what it reads."
    elif copied >= MOST_TOKENS or positivity >= STRONG_POSITIVITY:
        top = f"their own top {heads.self_copying.k} outputs"
        yield (
            "Copying",
            f"Its OV positivity is {positivity:.2f}, and {copied:.0%} of tokens are among {top}.",
        )
