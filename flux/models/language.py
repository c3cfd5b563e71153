"""What every model that predicts the next token has in common."""

from flux.layers.containers import Chain
from flux.layers.embedding import Embedding
from flux.layers.linear import Dense
from flux.layers.transformer.cache import KVCache
from flux.models.common import Tokens, at_edge
from flux.ops.products import weighted
from flux.tree.layer import Layer
from flux.tree.leaves import Array


class LanguageModel(Layer):
    """The base of ``Llama`` and ``GPT2``, and of any model of your own that is to ``generate``.

    A subclass sets an ``embedding``, causal ``blocks``, a final ``norm``, the ``context`` length,
    and a ``head``, or ``None`` to use the embedding's weight. If it sets a number of ``classes``,
    the head classifies each whole text from its last real token.
    """

    embedding: Embedding
    blocks: Chain
    norm: Layer
    context: int
    head: Dense | None = None
    classes: int | None = None

    def __call__(
        self, tokens: Array, mask: Array = None, cache: list[KVCache] | None = None
    ) -> Array:
        """Return the logits of the token after each one. ``mask`` is true for real tokens.

        With a ``cache``, the tokens continue those of earlier calls, which ``mask`` covers too.
        """
        x = self.features(tokens, mask, cache)
        return self.logits(x if self.classes is None else at_edge(x, mask, last=True))

    def features(
        self, tokens: Array, mask: Array = None, cache: list[KVCache] | None = None
    ) -> Array:
        """Return the hidden state of each token, which the head reads."""
        if cache is not None and not self._is_cache(cache):
            raise TypeError("A model's cache is a KVCache for each block. Use model.new_cache().")
        batch = Tokens(self, tokens, mask, self.context, cache[0].length if cache else 0)
        x = self.embed(batch.ids, batch.positions)
        for i, block in enumerate(self.blocks):
            own = cache[i] if cache else None
            x = block(x, mask=batch.visible, positions=batch.positions, cache=own)
        return self.norm(x)

    def embed(self, tokens: Array, positions: Array) -> Array:
        """Return what the first block reads."""
        return self.embedding(tokens)

    def logits(self, features: Array) -> Array:
        """Apply the head."""
        if self.head is None:
            return weighted(features, self.embedding.weight.T)
        return self.head(features)

    def new_cache(self, capacity: int = 0) -> list[KVCache]:
        """Return an empty cache, which begins with room for ``capacity`` tokens."""
        return [KVCache(capacity) for _ in self.blocks]

    def _is_cache(self, cache: object) -> bool:
        is_list = isinstance(cache, list | tuple)
        return is_list and len(set(map(id, cache))) == len(self.blocks)  # type: ignore[call-overload]
