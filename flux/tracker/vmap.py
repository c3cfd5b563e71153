"""``vmap``: a function of one example, run on many at once."""

import functools
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flux.core.box import Box, create
from flux.core.operands import NUMBERS, as_array, as_operand, unlabelled
from flux.core.primitive import Operands, Primitive, repeated
from flux.core.randomness import Draws, draws
from flux.core.trace import Trace
from flux.errors import NeedsOneValue, ShapeError
from flux.numpy_api.one_hot import OneHotArray
from flux.numpy_api.surface import NumpySurface
from flux.ops.shapes import Slice, along
from flux.tracker.closures import Memory
from flux.tracker.debug_nans import Witness, debugging
from flux.tracker.gradients import Function, call_clearly
from flux.tracker.tape import new_level
from flux.tree.flattening import map_leaves, map_owned
from flux.tree.layer import Layer
from flux.tree.leaves import Array, Shape, Tree, is_array
from flux.tree.walking import Owner, walk


class BatchedArray(NumpySurface):
    """One example's array. Its ``inner`` holds those of all examples, along a first axis."""

    __slots__ = ()

    @property
    def shape(self) -> Shape:
        return self.inner.shape[1:]  # type: ignore[no-any-return]

    def __str__(self) -> str:
        return f"{self.inner} (one for each example)"

    __repr__ = __str__

    def __format__(self, spec: str) -> str:
        return str(self)

    def for_buffer(self) -> Array:
        raise NeedsOneValue(
            "Inside vmap a Buffer would get a value for each example. Put the layer that writes "
            "it in flux.testmode, or use one without running statistics, such as GroupNorm."
        )

    def concrete(self) -> Array:
        raise NeedsOneValue(
            "Inside vmap this array has a value for each example, so it cannot decide an `if` or "
            "a shape, become a plain array or number, or pass to a function that flux does not "
            "know. Use np.where for a branch or a mask, flux.gather(table, i) for table[i], "
            "and np.stack to build an array; or else loop over the examples."
        )


class Batch(Trace):
    """One call of ``vmap``. It keeps its level when it ends, as a custom ``back`` may resume it."""

    def __init__(self, size: int) -> None:
        super().__init__(new_level())
        self.size = size
        self.is_running = True

    def refuse_escape(self) -> None:
        if not self.is_running:
            raise NeedsOneValue(
                "This array has a value for each example of a vmap that has ended: it was stored "
                "outside the mapped function. Return it from that function instead."
            )

    def box(self, stacked: Array) -> BatchedArray:
        return BatchedArray(stacked, None, self)

    def owns(self, x: Any) -> bool:
        return isinstance(x, Box) and x.trace_ is self

    def stacked(self, x: Array) -> Array:
        return x.inner if self.owns(x) else repeated(x, self.size)

    def apply(self, primitive: Primitive, args: Operands) -> Array:
        mapped = []
        for arg in args:
            trace = arg.trace_ if isinstance(arg, Box) else None
            if trace is not None and trace.level > self.level:
                return trace.apply(primitive, args)
            mapped.append(trace is self)
        self.refuse_escape()
        pairs = zip(args, mapped, strict=True)
        values = [arg.inner if is_own else as_operand(unlabelled(arg)) for arg, is_own in pairs]
        if primitive.per_call:
            return self.box(_BatchedRule(primitive, self)(*map(self.stacked, args)))
        result = primitive.batched(values, mapped, self.size)
        out = self.box(self._looped(primitive, values, mapped) if result is None else result)
        if debugging() is not None:
            Witness.of(primitive).check(out, args)
        return out

    def create(self, like: Box, primitive: Primitive, args: Operands) -> Array:
        return self.box(repeated(create(like.inner, primitive, *args), self.size))

    def rebind(self, box: Box, new: Array) -> None:
        is_newer = isinstance(new, Box) and new.trace_.level >= self.level
        super().rebind(box, new if is_newer else self.box(repeated(new, self.size)))

    def _looped(self, primitive: Primitive, values: Operands, mapped: Sequence[bool]) -> Array:
        def example(i: int) -> Array:
            pairs = zip(values, mapped, strict=True)
            return primitive(*(Slice(along(v.shape, 0, i))(v) if m else v for v, m in pairs))

        return np.stack([example(i) for i in range(self.size)])


@dataclass(eq=False)
class _BatchedRule(Primitive):
    """A user's derivative, written for one example, as the derivative of all of them."""

    per_call = True

    rule: Primitive
    batch: Batch
    seed: tuple[Array, Array] = (None, None)
    """The last gradient and its box, which stays the same so that ``back`` is called once."""

    @property
    def is_hook(self) -> bool:
        return getattr(self.rule, "is_hook", False)

    def value(self, result: Array, *operands: Array) -> Array:
        return result

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array | None:
        box = self.batch.box
        if self.seed[0] is not g:
            self.seed = g, box(g)
        was_running, self.batch.is_running = self.batch.is_running, True
        try:
            share = self.rule.vjp(i, self.seed[1], box(out), list(map(box, args)))
            if share is None:
                return None
            added = tuple(range(share.ndim - args[i].ndim + 1))  # behind the examples' axis
            return self.batch.stacked(np.sum(share, added) if added else share)
        finally:
            self.batch.is_running = was_running


def vmap(f: Function) -> Function:
    """Return ``f`` mapped over the first axis of every array in its arguments.

    The result is that of calling ``f`` on each example and stacking what it returns, but ``f`` runs
    once. Close over what all examples share, as for each example's gradient of a model:
    ``vmap(lambda x, y: gradient(lambda m: loss(m, x, y), model))(xs, ys)``.
    """

    @functools.wraps(f, updated=())
    def mapped(*args: Tree, **kwargs: Tree) -> Tree:
        batch = Batch(_count_examples(args, kwargs))
        given: dict[int, tuple[Array, Array, BatchedArray]] = {}  # each array, its value, its box

        def example_of(leaf: Any) -> Any:
            if isinstance(leaf, OneHotArray):
                return leaf.map_arrays(example_of)
            if is_array(leaf) and id(leaf) not in given:
                value = leaf.snapshot() if isinstance(leaf, Box) else as_array(leaf)
                given[id(leaf)] = leaf, value, batch.box(value)
            return given[id(leaf)][2] if is_array(leaf) else leaf

        args, kwargs = map_leaves(example_of, (args, kwargs))
        watched = {rng: pickle.dumps(rng) for rng in generators_of(f, args, kwargs)}
        token = draws.set((*draws.get(), Draws(batch.size, batch.box, watched)))
        try:
            result = _stacked_tree(batch, call_clearly(functools.partial(f, **kwargs), *args))
        finally:
            draws.reset(token)
            batch.is_running = False
        if any(pickle.dumps(rng) != state for rng, state in watched.items()):
            raise NeedsOneValue(
                "Inside vmap a generator drew once, so all examples would share its numbers. Use "
                "flux.rand32 or flux.randn32, or draw outside: pass the numbers as an argument "
                "for each example to have its own, or close over them for all to share."
            )
        for array, value, box in given.values():
            if box.inner is not value:  # f wrote into its example, as a loop would have let it
                array[...] = box.inner
        given.clear()  # ``example_of`` is in a cycle, and a plan stores whatever is still alive
        return result

    return mapped


def generators_of(*parts: Any) -> list[Any]:
    """List those that a call may draw from. Any others that change are another thread's."""
    memory, kinds = Memory(parts), np.random.Generator | np.random.RandomState
    found = [leaf for leaf in memory.held + memory.fixed if isinstance(leaf, kinds)]
    legacy = [np.random.random.__self__] if "random" in memory.names else []  # type: ignore[attr-defined]
    return found + legacy


def _count_examples(args: Any, kwargs: Any) -> int:
    found = [*walk(args, "argument "), *walk(kwargs, "argument ")]
    shapes = {path: leaf.shape for path, leaf, _ in found if is_array(leaf)}
    lengths = {shape[:1] for shape in shapes.values()}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        listed = ", ".join(f"{path} has shape {shape}" for path, shape in shapes.items())
        raise ShapeError(
            "vmap needs arrays that all have the same number of examples, at least one, on their "
            f"first axis, but {listed or 'there are no arrays'}. Close over what they share."
        )
    return int(lengths.pop()[0])


def _stacked_tree(batch: Batch, result: Tree) -> Tree:
    stacks: dict[int, Array] = {}

    def stack(leaf: Any, owner: Owner) -> Any:
        if isinstance(leaf, OneHotArray):
            return leaf.map_arrays(lambda indices: stack(indices, owner))
        is_number = isinstance(leaf, (*NUMBERS, np.generic)) and not isinstance(owner, Layer)
        if not (is_array(leaf) or is_number) or isinstance(leaf, str):
            return leaf
        if is_number or id(leaf) not in stacks:
            array = leaf
            while isinstance(array, Box) and not array.trace_.open and isinstance(array.inner, Box):
                array = array.inner  # it has outlived an inner gradient
            array = stacks[id(leaf)] = batch.stacked(array).copy()
            while isinstance(array, Box):
                array.trace_.note_examples(batch.size)
                array = array.inner
        return stacks[id(leaf)]

    stacked = map_owned(stack, result)
    stacks.clear()  # as with ``given`` above
    return stacked
