"""The tokens that a table covers, on the input side and on the output side."""

from __future__ import annotations

from functools import cached_property, lru_cache, partial

from jaxtyping import Float, Int
from torch import Tensor

from qkov.circuits.frequencies import Frequencies
from qkov.model.embedding import EmbeddingKind, TokenVectors
from qkov.model.folding import normalised
from qkov.model.model import Model


class TokenSides:
    """What the tables of all heads share."""

    def __init__(
        self,
        model: Model,
        frequencies: Frequencies,
        vocab_limit: int | None,
        embedding: EmbeddingKind = "auto",
    ) -> None:
        self._model, self._embedding = model, embedding
        self.ids = frequencies.most_common(vocab_limit).to(model.device)
        self.probabilities = frequencies.probabilities.to(model.zeros())
        self.note = frequencies.describe(len(self.ids))
        self._inputs = lru_cache(1)(partial(self._normalised, self.ids))

    def vectors(self, layer: int) -> TokenVectors:
        return self._model.token_vectors(self._embedding, layer)

    def inputs(
        self, layer: int, ids: Int[Tensor, " token"] | None = None
    ) -> Float[Tensor, "token d_model"]:
        """Normalised embeddings as the layer's heads read them, of `ids` or of all the tokens."""
        vectors = self.vectors(layer)
        return self._inputs(vectors) if ids is None else self._normalised(ids, vectors)

    @cached_property
    def W_U(self) -> Float[Tensor, "d_model token"]:
        return self._model.unembedding().columns(self.ids)

    def _normalised(self, ids: Tensor, vectors: TokenVectors) -> Tensor:
        return normalised(vectors(ids), self._model.config)
