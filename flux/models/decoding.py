"""The steps of ``generate``. For a model of the library's own layers, each token is one plan."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from flux.compiler.recording import Recording
from flux.core.spans import span
from flux.jit.compile import call_borrowing, call_compiled
from flux.jit.plain_models import PlainModel
from flux.jit.plan_cache import PlanCache, cache_of
from flux.layers.transformer.cache import KVCache
from flux.models.common import Tokens
from flux.models.language import LanguageModel
from flux.ops.shapes import Overwrite, along, counted
from flux.system.interrupts import uninterrupted
from flux.tree.layer import Layer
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
        elif not self._length:
            logits = self._after_prompt(plans, tokens)
        else:
            logits, *added = uninterrupted(call_borrowing, plans, partial(self._step, tokens))
            for own, keys, values in zip(self._cache, added[::2], added[1::2], strict=False):
                own.extend(keys, values)
        self._length += tokens.shape[-1]
        return logits

    def _after_prompt(self, plans: PlanCache, tokens: Array) -> Array:
        """Read a block at a time. They share one plan, which is quicker to make than the whole."""
        x, *placing = self._embedded(tokens)
        plans.repeats = len(self._model.blocks)
        if not plans.plans and tokens.shape[-1] < self._model.context:
            # Once two lengths are seen, all share their kernels, which a later process will find.
            longer = self._embedded(np.pad(tokens, [(0, 0), (0, 1)]))
            call_borrowing(plans, lambda recording: recording and [*map(recording.lend, longer)])
        for block, own in zip(self._model.blocks, self._cache, strict=True):
            x, keys, values = _call_plain(plans, _through_block, block, x, *placing)
            own.extend(keys, values)
        return _call_plain(cache_of(self._model, "head"), _head, self._model, x[:, -1].copy())[0]

    def _embedded(self, tokens: Array) -> tuple[Array, Array, Array]:
        batch = Tokens(self._model, tokens, _mask(tokens, self._gaps, 0), self._model.context)
        return self._model.embed(batch.ids, batch.positions), batch.visible, batch.positions

    def _step(self, tokens: Array, recording: Recording | None) -> list[Array]:
        """Return the logits, and then any keys and values that the cache has yet to be given."""
        if recording is None or self._plain is None:
            return [_next_logits(self._model, tokens, self._gaps, self._length, self._cache)]
        length = recording.varying(self._length)
        held: list[Array] = []
        for own in self._cache:
            own.reserve(tokens.shape[-1])
            held += own.keys, own.values
        tokens, gaps, *held = map(recording.lend, (tokens, self._gaps, *held))
        return self._plain.record_once(recording, _without_writes, tokens, gaps, length, *held)


def _call_plain(plans: PlanCache, f: Callable[..., list[Array]], layer: Layer, *args: Array) -> Any:
    def call(recording: Recording | None) -> list[Array]:
        if recording is None or (plain := PlainModel.of(layer)) is None:
            return f(layer, *args)
        return plain.record_once(recording, f, *map(recording.lend, args))

    return uninterrupted(call_borrowing, plans, call)


def _through_block(block: Layer, x: Array, visible: Array, positions: Array) -> list[Array]:
    draft = _Draft(0)
    return [block(x, mask=visible, positions=positions, cache=draft), *draft.added]


def _head(model: LanguageModel, x: Array) -> list[Array]:
    return [model.logits(model.norm(x))]


def _mask(tokens: Array, gaps: Array, length: int) -> Array:
    return None if gaps is None else counted(tokens, length + tokens.shape[-1]) >= gaps[:, None]


def _next_logits(
    model: LanguageModel, tokens: Array, gaps: Array, length: int, cache: list[KVCache]
) -> Array:
    return model.logits(model.features(tokens, _mask(tokens, gaps, length), cache)[:, -1])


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
