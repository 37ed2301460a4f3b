"""What a model is trained on: the corpus and the tokenizer."""

from __future__ import annotations

import copy
import hashlib
import json
import os
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from qkov.errors import InputError
from qkov.loading.settings import Settings
from qkov.loading.tokenizer import read_tokenizer, start_id
from qkov.progress import track
from qkov.text.corpus import Corpus, Documents, corpus_documents
from qkov.training.recipe import Recipe

START_TOKEN = "<|start|>"
_BPE_CHARACTERS = 30_000_000  # an even sample of a larger corpus is enough to learn merges
_NOT_LIBRARY_CODE = {"test", "tests", "idle_test", "encodings", "site-packages", "dist-packages"}


def standard_library() -> Corpus:
    """The running Python's own source, less its tests and codec tables."""
    root, files = Path(sysconfig.get_path("stdlib")), []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = set(subfolders) - _NOT_LIBRARY_CODE
        files += [Path(folder, name) for name in names if name.endswith(".py")]
    if not files:
        raise InputError(f"This Python has no source files in {root}. Give a corpus.")
    return Corpus(*sorted(files))


@dataclass(frozen=True)
class Source:
    """A corpus that has been read through once, and a tokenizer if the user gave one."""

    corpus: Corpus
    n_characters: int
    fingerprint: str
    given: tuple[Tokenizer, int] | None

    def settings(self, recipe: Recipe) -> dict[str, Any]:
        """All that makes two runs the same run."""
        return asdict(recipe) | {"corpus": self.fingerprint}

    def tokenizer(self, vocab_size: int) -> tuple[Tokenizer, int]:
        """With the id of its start token."""
        if self.given:
            return self.given
        tokenizer = Tokenizer(models.BPE())
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            special_tokens=[START_TOKEN],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        sample = islice(self.corpus, 0, None, 1 + self.n_characters // _BPE_CHARACTERS)
        tokenizer.train_from_iterator(sample, trainer)
        return tokenizer, 0


@contextmanager
def opened(corpus: Documents | None, tokenizer: Any, output: Path) -> Iterator[Source]:
    """Strings go to a temporary file, since they are read three times and may not fit in memory."""
    given = None if tokenizer is None else _given_tokenizer(tokenizer)
    texts = standard_library() if corpus is None else corpus_documents(corpus)
    if isinstance(texts, Corpus):
        texts = copy.copy(texts)  # the run's own files are no part of a corpus that surrounds it
        texts.files = [f for f in texts.files if not f.resolve().is_relative_to(output.resolve())]
        yield _read_through(texts, given)
        return
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "strings.jsonl")).open("w", encoding="utf-8") as file:
            for text in texts:
                if not isinstance(text, str):
                    raise InputError(
                        f"A corpus holds strings, got {text!r:.80}. For files, use qkov.Corpus."
                    )
                print(json.dumps({"text": text}), file=file)
        yield _read_through(Corpus(path), given)


def _read_through(corpus: Corpus, given: tuple[Tokenizer, int] | None) -> Source:
    digest, n_characters = hashlib.sha256(given[0].to_str().encode() if given else b""), 0
    for opens, text in track(corpus.passages(), "Reading the corpus"):
        digest.update(b"\0" * opens + text.encode())
        n_characters += len(text)
    if not n_characters:
        raise InputError("The corpus is empty. Give files or strings that hold text.")
    return Source(corpus, n_characters, digest.hexdigest(), given)


def _given_tokenizer(source: Any) -> tuple[Tokenizer, int]:
    """One that names no start token uses its first special token, or gains one."""
    tokenizer, names = read_tokenizer(source)
    start = start_id(tokenizer, names, Settings({}), tokenizer.get_vocab_size())
    if start is None:
        if not any(token.special for token in tokenizer.get_added_tokens_decoder().values()):
            tokenizer.add_special_tokens([START_TOKEN])
        start = min(i for i, token in tokenizer.get_added_tokens_decoder().items() if token.special)
    return tokenizer, start
