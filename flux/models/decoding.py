"""The steps of ``generate``. For a model of the library's own layers, each is one plan."""

from functools import partial

from flux.compiler.recording import Recording
from flux.core.spans import span
from flux.jit.compile import call_borrowing, call_compiled
from flux.jit.plain_models import PlainModel
from flux.jit.plan_cache import cache_of
from flux.layers.transformer.cache import KVCache
from flux.models.language import LanguageModel
from flux.ops.shapes import Overwrite, along, counted
from flux.system.interrupts import uninterrupted
from flux.tree.leaves import Array


class Decoder:
    """Gives the logits that follow a batch of texts, which it is told a piece at a time."""

    def __init__(self, model: LanguageModel, gaps: Array, capacity: int, compile: bool) -> None:
        """``gaps`` counts the padding before each text, or is ``None``."""
        self._model, self._gaps, self._compile = model, gaps, compile
        self._cache, self._length = model.new_cache(capacity), 0
        self._plain = PlainModel.of(model) if compile else None

    def after(self, tokens: Array) -> Array:
        if self._plain is not None and not self._plain.is_intact():
            self._plain = PlainModel.of(self._model)
        # With plans of its own, a token's sizes are constants however prompts vary.
        plans = cache_of(self._model, "token" if self._length else "prompt")
        args = self._model, tokens, self._gaps, self._length, self._cache
        if not self._compile:
            logits = _next_logits(*args)
        elif self._plain is None:
            logits = uninterrupted(call_compiled, plans, _next_logits, args, {})
        else:
            logits, *added = uninterrupted(call_borrowing, plans, partial(self._step, tokens))
            for own, keys, values in zip(self._cache, added[::2], added[1::2], strict=False):
                own.extend(keys, values)
        self._length += tokens.shape[-1]
        return logits

    def _step(self, tokens: Array, recording: Recording | None) -> list[Array]:
        """Return the logits, and then any keys and values that the cache has yet to be given."""
        if recording is None or self._plain is None:
            return [_next_logits(self._model, tokens, self._gaps, self._length, self._cache)]
        length = self._length and recording.varying(self._length)
        held: list[Array] = []
        for own in self._cache if self._length else ():
            own.reserve(tokens.shape[-1])
            held += own.keys, own.values
        tokens, gaps, *held = map(recording.lend, (tokens, self._gaps, *held))
        return self._plain.record_once(recording, _without_writes, tokens, gaps, length, *held)


def _next_logits(
    model: LanguageModel, tokens: Array, gaps: Array, length: int, cache: list[KVCache]
) -> Array:
    mask = None if gaps is None else counted(tokens, length + tokens.shape[-1]) >= gaps[:, None]
    return model.logits(model.features(tokens, mask, cache)[:, -1])


def _without_writes(
    model: LanguageModel, tokens: Array, gaps: Array, length: int, *held: Array
) -> list[Array]:
    drafts = [_Draft(length, *held[2 * i : 2 * i + 2]) for i in range(len(model.blocks))]
    logits = _next_logits(model, tokens, gaps, length, [*drafts])
    return [logits, *(x for draft in drafts for x in draft.added)]


class _Draft(KVCache):
    """Stands for a cache during one step. A write into the real one would end the plan."""

    def __init__(self, length: int, keys: Array = None, values: Array = None) -> None:
        self.length, self.keys, self.values = length, keys, values

    def extend(self, keys: Array, values: Array) -> tuple[Array, Array]:
        self.added = keys, values
        if self.keys is None:
            return keys, values
        return self._followed(self.keys, keys), self._followed(self.values, values)

    def _followed(self, held: Array, new: Array) -> Array:
        stop = self.length + new.shape[-2]
        room = along(held.shape, held.ndim - 2, span(self.length, stop))
        return Overwrite(room)(held, new)[..., :stop, :]
