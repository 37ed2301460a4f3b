"""A transformer: its config, weights and vocabulary."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import torch
from jaxtyping import Float, Int
from torch import Tensor

from qkov.errors import InputError, check_index, whole_number
from qkov.model.config import Config
from qkov.model.embedding import EmbeddingKind, TokenVectors
from qkov.model.folding import FoldedAttention, FoldedUnembedding, fold_writer
from qkov.model.forward import Forward
from qkov.model.handmade import assemble
from qkov.model.head import Head, HeadLike, parse_head
from qkov.model.hooks import Hooks
from qkov.model.offsets import Offset
from qkov.model.run import Address, Edit, Run, check_logits_fit
from qkov.model.weights import Weights
from qkov.text.batch import Batch, Text, Texts, grouped, whole_rows, window_rows
from qkov.text.corpus import names_files
from qkov.text.vocabulary import Vocabulary

P = ParamSpec("P")
R = TypeVar("R")

BATCH_TOKENS = 1024
_LONGEST_WINDOW = 2048


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """Made by `qkov.load` or `Model.from_weights`. Nothing in qkov changes one."""

    name: str
    config: Config
    weights: Weights
    vocabulary: Vocabulary
    folder: Path | None = None  # of the run that trained it, if qkov did
    step: int | None = None  # of that run

    @classmethod
    def from_weights(cls, W_E: Tensor, W_U: Tensor, **options: Any) -> Model:
        """A hand-built model. `qkov.model.handmade.assemble` lists the weights and options."""
        return cls("hand-built model", *assemble(W_E, W_U, **options))

    def __repr__(self) -> str:
        c = self.config
        return (
            f"Model({self.name!r}, n_layers={c.n_layers}, n_heads={c.n_heads}, "
            f"d_model={c.d_model}, d_vocab={c.d_vocab}, positions={c.positions!r})"
        )

    def __call__(self, text: Text, *, bos: bool = True) -> Float[Tensor, "batch pos vocab"]:
        """The original model's logits. Shorter texts are padded on the right."""
        batch = self.batch(text, bos=bos)
        check_logits_fit(batch.ids, self.config)
        forward = self.forward(lengths=batch.lengths)
        return forward.unembed(forward(batch.ids))

    def run(
        self,
        text: Text,
        *,
        keep: Address | Iterable[Address] | None = None,
        edit: Mapping[Address, Edit] | None = None,
        bos: bool = True,
    ) -> Run:
        """Run with reads and edits at addresses such as "resid", "pattern.5" or "head_out.5.1".

        An edit is a number, a tensor, or a function of the activation. What is kept is the value
        after any edit. `qkov.SITES` lists the sites and their axes.
        """
        batch = self.batch(text, bos=bos)
        return Run(self.forward(lengths=batch.lengths), batch, keep or (), edit or {})

    def tokenize(self, text: Text, *, bos: bool = True) -> Int[Tensor, "batch pos"]:
        """Text gets exactly one start token, unless `bos=False`. Ids are used as given.

        Shorter texts are padded on the right. Passed back as ids, that padding counts as tokens.
        """
        return self.batch(text, bos=bos).ids

    def tokens(self, text: Text, *, bos: bool = True) -> list[str]:
        """The token at each position of one text."""
        return list(self.vocabulary.tokens(self.one_text(text, bos=bos)))

    def head(self, head: HeadLike) -> Head:
        config = self.config
        return Head(config, self.weights, *parse_head(head, config.n_layers, config.n_heads))

    @property
    def heads(self) -> list[Head]:
        return [self.head((layer, i)) for layer in self.layers for i in range(self.config.n_heads)]

    def head_set(self, heads: HeadLike | Iterable[HeadLike]) -> list[Head]:
        """One head or several, in order and without repeats."""
        listed: list[Any] = [heads]
        if isinstance(heads, Iterable) and not isinstance(heads, str):
            listed = list(heads)
        if listed and whole_number(listed[0]) is not None:
            listed = [listed]
        found = {self.head(head) for head in listed}
        if not found:
            raise InputError('Name at least one head, such as "5.5".')
        return sorted(found, key=lambda head: (head.layer, head.index))

    @property
    def W_E(self) -> Float[Tensor, "vocab d_model"]:
        """A copy of the embedding as circuits see it."""
        return self.embeddings(slice(None)).clone()

    @property
    def W_U(self) -> Float[Tensor, "d_model vocab"]:
        """A copy of the unembedding as circuits see it."""
        return self.unembedding().columns(slice(None))

    # The rest serves the analyses.

    @property
    def layers(self) -> range:
        return range(self.config.n_layers)

    @property
    def device(self) -> torch.device:
        return self.weights.device

    @property
    def window(self) -> int:
        """The length into which long text is cut."""
        return min(self.config.n_ctx, _LONGEST_WINDOW)

    @property
    def fingerprint(self) -> object:
        """Tells one checkpoint from another, without reading either."""
        stored = self.weights.stored
        samples = [stored.unembedding.W_U[:, -1], *(part.W_O[0, 0] for part in stored.attention)]
        return self.config, [sample[:8].tolist() for sample in samples]

    @property
    def run_folder(self) -> Path | None:
        """Where qkov trained it, if it did and that is still there."""
        return self.folder if self.folder and self.folder.is_dir() else None

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self.weights.dtype, device=self.device)

    def embeddings(self, ids: Int[Tensor, " token"] | slice) -> Float[Tensor, "token d_model"]:
        return fold_writer(self.forward().embed_tokens(ids), self.config)

    def token_vectors(self, embedding: EmbeddingKind, layer: int) -> TokenVectors:
        return TokenVectors.of(self.config, self.weights, embedding, layer)

    def embedding_used(self, embedding: EmbeddingKind) -> str:
        """For a result on every head: "raw", "effective", or "auto" where that means both."""
        return "raw" if self.token_vectors(embedding, 1).kind == "raw" else embedding

    def attention(self, layer: int) -> FoldedAttention:
        return FoldedAttention(self.weights, self.config, layer)

    def unembedding(self) -> FoldedUnembedding:
        return FoldedUnembedding(self.weights, self.config)

    def forward(
        self, hooks: Hooks | None = None, first_position: int = 0, lengths: Tensor | None = None
    ) -> Forward:
        return Forward(self.config, self.weights, hooks or Hooks(), first_position, lengths)

    def batch(self, text: Text, *, bos: bool = True) -> Batch:
        return self._pad(list(whole_rows(text, self.vocabulary, self.config.n_ctx, bos)))

    def batches(
        self, text: Texts, *, bos: bool = True, split: bool = False, window: int | None = None
    ) -> Iterator[Batch]:
        """Any amount of text, about a thousand tokens at a time.

        Files are cut into windows. Other text that overflows is an error, unless `split`.
        `window` makes both windows and batches shorter.
        """
        if split or names_files(text):
            rows = window_rows(text, self.vocabulary, window or self.window, bos)
        else:
            rows = whole_rows(text, self.vocabulary, self.config.n_ctx, bos)
        n_tokens = min(BATCH_TOKENS, window or BATCH_TOKENS)
        return map(self._pad, grouped(rows, n_tokens, self.config.longest_short_text))

    def one_text(self, text: Text, *, bos: bool = True) -> Int[Tensor, " pos"]:
        ids = self.tokenize(text, bos=bos)
        if len(ids) != 1:
            raise InputError(f"This takes one text at a time, got {len(ids)}.")
        return ids[0]

    def key_notes(self, layer: int) -> list[str]:
        """What a table of a layer's QK circuits must say."""
        notes = []
        if self.weights.stored.attention[layer].smear is not None:
            notes += ["Keys are smeared: a key token's score is shared with the position after it."]
        if self.config.qk_norm != "none":
            notes += ["Under the QK-norm, each normalised token is divided by its own scale."]
        if cap := self.config.scoring[layer].cap:
            notes += [f"Scores are those before the soft cap of {cap:g}."]
        return notes

    def position(self, name: str, position: int, ids: Int[Tensor, " pos"]) -> int:
        try:
            return check_index(name, position, len(ids))
        except InputError as error:
            raise InputError(f"{error} The tokens are {self.vocabulary.spell(ids)}.") from None

    def rotary_offset(self, offset: Offset, layer: int | None = None) -> Offset | None:
        """What a QK result for one layer, or for all, holds at. None if it holds at any offset."""
        if self.config.positions != "rotary":
            return None
        if isinstance(offset, range):
            layers = self.layers if layer is None else [layer]
            reach = max(map(self.config.reach, layers), default=self.config.n_ctx)
            return range(offset.start, min(offset.stop, reach), offset.step)
        return int(offset)

    def _pad(self, rows: list[Tensor]) -> Batch:
        return Batch.of(rows, self.vocabulary.resting_id, self.device)


def analysis(function: Callable[P, R]) -> Callable[P, R]:
    """A function whose first argument is a `Model`, run without gradients."""

    @wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        model = args[0] if args else kwargs.get("model")
        if not isinstance(model, Model):
            raise InputError(
                f"{function.__name__} takes a qkov.Model first, got {type(model).__name__}. "
                "Open it with qkov.load."
            )
        with torch.no_grad():
            return function(*args, **kwargs)

    return checked
