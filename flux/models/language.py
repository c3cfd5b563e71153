"""What every model that predicts the next token has in common."""

from flux.core.operands import as_array
from flux.layers.containers import Chain, Composite
from flux.layers.embedding import Embedding
from flux.layers.linear import Dense
from flux.layers.padded import call_with
from flux.layers.transformer.cache import KVCache
from flux.models.common import Tokens, at_edge, is_packed, mask_from
from flux.models.config import Config
from flux.models.weights import Weights
from flux.ops.products import weighted
from flux.tree.layer import Layer
from flux.tree.leaves import Array


class LanguageModel(Composite):
    """The base of ``Llama`` and ``GPT2``, and of any model of your own that is to ``generate``.

    A subclass sets an ``embedding``, causal ``blocks``, a final ``norm``, the ``context`` length,
    and a ``head``, or ``None`` to use the embedding's weight. If it sets a number of ``classes``,
    the head classifies each whole text from its last real token that is not ``pad_token``.
    """

    embedding: Embedding
    blocks: Chain
    norm: Layer
    context: int
    head: Dense | None = None
    classes: int | None = None
    pad_token: int | None = None

    def __call__(
        self,
        tokens: Array,
        mask: Array = None,
        cache: list[KVCache] | None = None,
        *,
        lengths: Array = None,
    ) -> Array:
        """Return the logits of the token after each one.

        ``mask`` is true for real tokens, or ``lengths`` counts them. With a ``cache``, the tokens
        continue those of earlier calls, which ``mask`` covers too.
        """
        if is_packed(tokens, mask, cache, lengths):
            return call_with(self, tokens)
        mask = mask_from(self, tokens, mask, lengths)
        x = self.features(tokens, mask, cache)
        if self.classes is None:
            return self.logits(x)
        if self.pad_token is not None:
            is_text = as_array(tokens) != self.pad_token
            mask = is_text if mask is None else is_text * as_array(mask)[..., -x.shape[-2] :]
        return self.logits(at_edge(x, mask, last=True))

    def features(
        self,
        tokens: Array,
        mask: Array = None,
        cache: list[KVCache] | None = None,
        *,
        lengths: Array = None,
    ) -> Array:
        """Return the hidden state of each token, which the head reads."""
        if cache is not None and not self._is_cache(cache):
            raise TypeError("A model's cache is a KVCache for each block. Use model.new_cache().")
        mask = mask_from(self, tokens, mask, lengths)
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


def stored_head(
    config: Config, weights: Weights, task: str, words: str, classes: int | None
) -> tuple[bool, int | None]:
    """Tell whether the head is the embedding, stored as ``words``, and its number of classes."""
    is_tied = bool(config["tie_word_embeddings"]) and weights.tie(words, "lm_head.weight")
    if classes:  # only now, as a tied embedding may be stored under the head's name alone
        weights.discard("lm_head", "score")
    return is_tied, classes or (config.labels if task == "ForSequenceClassification" else None)
