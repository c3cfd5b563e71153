"""The arithmetic of one update: every gradient's way through the stages of its rule."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from flux.core.box import is_traced
from flux.dtypes import wide_dtype
from flux.indexing.views import assign
from flux.ops.elementwise import cast
from flux.optim.chains import AccumGrad, MixedPrecision
from flux.optim.clip_and_decay import ClipGlobalNorm, ClipGrad, ClipNorm, SignDecay, WeightDecay
from flux.optim.rules import Rule, Slots, zeros
from flux.optim.sparse import SparseGradient, nonzero_rows
from flux.tree.leaves import Array


class Accumulation(NamedTuple):
    """What ``AccumGrad`` is to do with one gradient."""

    closes: bool
    share: Array
    total: Array
    """The sum of the shares in the window, this one included."""
    t: Array
    """The window's number, which the later stages take for their count of updates."""


def has_master(rule: Rule, x: Array) -> bool:
    """Tell whether the first slot of ``x`` is a more exact copy of it, which the rule trains."""
    return isinstance(rule, MixedPrecision) or x.dtype != wide_dtype(x.dtype)


def initial_slots(rule: Rule, x: Array) -> Slots:
    dtype = np.promote_types(wide_dtype(x.dtype), getattr(rule, "dtype", x.dtype))
    like = np.broadcast_to(np.zeros((), dtype), x.shape)
    master = zeros(like) if has_master(rule, x) else ()
    return *master, *(slot for stage in rule.stages for slot in stage.init(like))


class Flow:
    """One parameter on its way. ``g`` starts as its gradient, and ends as its step.

    It is ``None`` wherever nothing flows, as after an ``AccumGrad`` whose window stays open. While
    the gradient is ``sparse``, ``g`` and ``x`` are only its rows.
    """

    __slots__ = (
        *("accumulations", "g", "is_master", "next_slot", "parameter"),
        *("slot_rows", "slots", "sparse", "t", "x"),
    )

    def __init__(self, rule: Rule, slots: Slots, x: Array, g: Array, t: Array) -> None:
        self.slots, self.parameter, self.t = list(slots), x, t
        self.slot_rows: dict[int, tuple[SparseGradient, Array]] = {}  # new rows, by position
        self.g: Array
        self.sparse: SparseGradient | None
        self.accumulations: list[Accumulation] = []
        self.is_master = has_master(rule, x)
        self.next_slot = int(self.is_master)
        self._take_up(g)

    def suit(self, method: Callable[..., Any]) -> None:
        """Give the gradient the cheapest form in which ``method`` keeps its meaning."""
        spares = getattr(method, "spares", None)
        if self.sparse is None:
            if spares == "rows" and type(self.g) is np.ndarray and self.g.ndim > 1:
                self._take_up(nonzero_rows(self.g))
        elif not (spares == "elements" or (spares == "rows" and self.sparse.has_whole_rows)):
            self._take_up(self.sparse.spread(self.g))

    def pass_through(self, stage: Rule, slot_count: int) -> None:
        own = slice(self.next_slot, self.next_slot + slot_count)
        self.next_slot = own.stop
        self.suit(stage.apply)
        if isinstance(stage, AccumGrad):
            self.slots[own] = [self._accumulate(self.slots[own.start])]
        elif (sparse := self.sparse) is not None:
            old = tuple(map(sparse.rows_of, self.slots[own]))
            new, self.g = stage.apply(old, self.x, self.g, self.t)
            self.slot_rows |= {i: (sparse, rows) for i, rows in enumerate(new, own.start)}
        elif self.g is not None:
            self.slots[own], self.g = stage.apply(tuple(self.slots[own]), self.x, self.g, self.t)

    def write_into(self, x: Array, slots: Slots) -> None:
        if self.sparse is not None:
            stepped = self.x - self.g
            for whole in x, *slots[: self.is_master]:
                self.sparse.store(whole, stepped)
        elif self.g is not None and self.is_master:
            self.slots[0] = self.x - self.g
            _overwrite(x, self.slots[0])
        elif self.g is not None:
            x -= self.g
        for old, new in zip(slots, self.slots, strict=True):
            if new is not old:
                _overwrite(old, new)
        for i, (sparse, rows) in self.slot_rows.items():
            sparse.store(slots[i], rows)

    def _take_up(self, g: Array) -> None:
        self.sparse = g if isinstance(g, SparseGradient) else None
        sources = self.parameter, *self.slots[: self.is_master]
        x, *master = sources if self.sparse is None else map(self.sparse.rows_of, sources)
        self.x, self.g = x, g if self.sparse is None else self.sparse.values
        for exact in master:
            # A parameter that was changed from outside no longer rounds from its copy, and wins.
            self.x = np.where(cast(exact, x.dtype) == x, exact, cast(x, exact.dtype))
            self.g = None if g is None else cast(self.g, exact.dtype)

    def _accumulate(self, total: Array) -> Array:
        closes, share, shares, self.t = self.accumulations.pop(0)
        total = total if self.g is None else total + self.g * share
        self.g = total / shares if closes else None
        return np.zeros_like(total) if closes else total


def _overwrite(old: Array, new: Array) -> None:
    """In a recording, assigning to a slice would first put the whole together somewhere else."""
    if is_traced(old) and is_traced(new) and new.shape == old.shape:
        assign(old, cast(new, old.dtype))
    else:
        old[...] = new


def run(rules: Sequence[Rule], flows: Sequence[list[Flow]]) -> None:
    """Take the ``flows`` of each rule through it. The first rule is the model's."""
    for stage, covered in _schedule(rules, flows):
        if isinstance(stage, ClipGlobalNorm):
            flowing = [flow for flow in covered if flow.g is not None]
            for flow in flowing:
                flow.suit(stage.clipped)
            for flow, g in zip(flowing, stage.clipped([f.g for f in flowing]), strict=True):
                flow.g = g
        else:
            slot_count = len(stage.init(np.zeros(())))
            for flow in covered:
                flow.pass_through(stage, slot_count)


def _schedule(
    rules: Sequence[Rule], flows: Sequence[list[Flow]]
) -> Iterator[tuple[Rule, list[Flow]]]:
    """Order the stages so that a ``ClipGlobalNorm`` in the model's rule spans its parts too.

    A part reaches it after the same kinds of stage as the rest of the model does.
    """
    parts = [(list(rule.stages), own) for rule, own in zip(rules[1:], flows[1:], strict=True)]
    passed: set[type] = set()
    for stage in rules[0].stages:
        if isinstance(stage, ClipGlobalNorm):
            for waiting, own in parts:
                while not passed.isdisjoint(map(_kind, waiting)):
                    yield waiting.pop(0), own
            yield stage, list(itertools.chain(*flows))
        else:
            passed.add(_kind(stage))
            yield stage, flows[0]
    for waiting, own in parts:
        yield from ((stage, own) for stage in waiting)


def _kind(stage: Rule) -> type:
    """All rules that turn a gradient into a step are of one kind."""
    prepares = AccumGrad | WeightDecay | SignDecay | ClipGrad | ClipNorm | ClipGlobalNorm
    return type(stage) if isinstance(stage, prepares) else Rule
