"""The backward pass of a loop, which is a loop the other way.

It reads what was costly on the way forward from stacks, and computes the rest again. A weight's
share of each lap is not added up there: its factors are stacked, for one large product afterwards.
"""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from flux.core.box import create
from flux.core.joint import Joint, Result
from flux.core.primitive import Primitive, Typed
from flux.core.services import services
from flux.dtypes import kind_of, wide_dtype
from flux.loops.body import Body, Type, applied
from flux.loops.tracing import BodyTrace, LapArray, Role
from flux.ops.elementwise import Cast, Copy, Pointwise, add, conjugate
from flux.ops.gathering import Rows, ScatterAdd
from flux.ops.products import Affine, MatMul, is_long_product, product
from flux.ops.reductions import Sum
from flux.ops.shapes import Arrange, Assembly, Pattern, Transpose, View, broadcast, reshape
from flux.tracker.backward import backpropagate
from flux.tracker.forward import skipped_hooks
from flux.tracker.nodes import Node
from flux.tree.leaves import Array

_SMALL_TERM = 512
"""Rows. A longer product is efficient as it is."""

_flip = Transpose((1, 0))


class Source(NamedTuple):
    """Names an array of the forward loop or of the backward one."""

    kind: str
    """Of the first: an ``"operand"``, the ``"stack"`` of a slot, or the ``"gradient"`` of a result.
    Of the second: a last ``"carry"``, or what it has ``"stacked"``."""
    position: int


class Term(NamedTuple):
    """Part of an operand's gradient: a function of some arrays."""

    function: Callable[..., Any]
    args: tuple[Source, ...]


class Backward(NamedTuple):
    body: Body
    operands: list[Any]
    """A ``Source`` for each input, or else a constant, or the type of some zeros."""
    terms: dict[int, list[Term]]
    """For each operand of the forward loop that has a gradient."""

    def stacks(self) -> list[int]:
        """List the slots of the forward loop whose values it needs."""
        sources = [*self.operands, *(x for ts in self.terms.values() for t in ts for x in t.args)]
        return [x.position for x in sources if type(x) is Source and x.kind == "stack"]


def worth_keeping(body: Body, types: tuple[Type, ...]) -> tuple[int, ...]:
    """List the slots that are better stacked than computed again, if a derivative reads them."""
    kinds, varying = body.types(types), body.influenced(range(body.carried + body.scanned))
    found = set(range(body.carried))
    for slot, (primitive, args) in body.numbered():
        if _is_costly(primitive, [kinds[arg] for arg in args]):
            found.add(slot)
        if isinstance(primitive, Result) and _is_conditional(body.steps[args[0] - body.inputs][0]):
            found.add(slot)  # its own derivative runs it again, and once is enough
        if isinstance(primitive, MatMul | Affine):  # the weights' product needs these stacked
            made = (arg for arg in args if arg >= body.inputs)
            free = View | Result
            found.update(a for a in made if not isinstance(body.steps[a - body.inputs][0], free))
    return tuple(sorted(found & varying))


def _is_conditional(loop: Any) -> bool:
    return hasattr(loop, "most") and not loop.most


def _is_costly(primitive: Primitive, args: list[Type]) -> bool:
    """An inner loop does not count: it runs again, so that only one lap's stacks exist at once."""
    if isinstance(primitive, Pointwise):
        code = primitive.expression(primitive.signature(*args))
        return code is None or re.search(r"\w\(|/", code) is not None
    return not isinstance(primitive, View | Assembly | Copy | Arrange | Pattern | Joint | Result)


def tracked_slots(body: Body, types: tuple[Type, ...], wanted: tuple[int, ...]) -> set[int]:
    kinds = body.types(types)

    def passes(slot: int) -> bool:
        primitive = body.steps[slot - body.inputs].primitive
        return primitive.differentiable and kind_of(kinds[slot].dtype) in "fc"

    return body.influenced(wanted, passes)


def read_by_gradient(body: Body, types: tuple[Type, ...], wanted: tuple[int, ...]) -> list[int]:
    """List the slots to stack for the gradients of ``wanted`` inputs, from any of the results."""
    tracked, results = tracked_slots(body, types, wanted), [*range(body.carried), *body.stacked]
    seeded = tuple(k for k, slot in enumerate(results) if slot in tracked)
    backward = derived(body, types, wanted, seeded, worth_keeping(body, types))
    return [] if backward is None else backward.stacks()


def derived(*args: Any) -> Backward | None:
    """A backward pass that skips hooks also tells which, so it is derived every time."""
    return (_derived if skipped_hooks.get() is None else _derived.__wrapped__)(*args)


@functools.lru_cache(maxsize=1024)
def _derived(
    body: Body,
    types: tuple[Type, ...],
    wanted: tuple[int, ...],
    seeded: tuple[int, ...],
    kept: tuple[int, ...],
) -> Backward | None:
    """Derive the gradients of ``wanted`` inputs from those of ``seeded`` results, if there are any.

    ``types`` are those of a lap's inputs. It may read the slots ``kept``, and all that are carried.
    """
    roots = (k if k < body.carried else body.outputs[k] for k in seeded)
    active = body.needed(roots, within=tracked_slots(body, types, wanted))
    if active.isdisjoint(wanted):
        return None
    with BodyTrace() as trace:
        return _Derivation(trace, body, types, active).run(wanted, seeded, kept)


class _Derivation:
    def __init__(
        self, trace: BodyTrace, body: Body, types: tuple[Type, ...], active: set[int]
    ) -> None:
        self.trace, self.body, self.types, self.active = trace, body, body.types(types), active
        self.carries: list[Array] = []
        self.stacked: dict[Any, Array] = {}
        self.sums: list[tuple[int, Array]] = []
        # A product after a loop of loops would keep what every inner lap had computed.
        is_flat = not any(isinstance(step.primitive, Joint) for step in body.steps)
        self.defers = is_flat and body.scanned > 0  # with no rows, the laps are not known

    def run(
        self, wanted: tuple[int, ...], seeded: tuple[int, ...], kept: tuple[int, ...]
    ) -> Backward:
        body, carried = self.body, [k for k in range(self.body.carried) if k in self.active]
        nodes = self.replayed(kept)
        seeds: dict[Node, Array] = {}
        for k in [*carried, *(k for k in seeded if k >= body.carried)]:
            g = self.seed(k, k in seeded)
            if (node := nodes.get(body.outputs[k])) is not None:
                seeds[node] = seeds[node] + g if node in seeds else g
        # Between laps, as within one, a complex gradient travels conjugated.
        found = backpropagate(list(nodes.values()), {n: conjugate(g) for n, g in seeds.items()})
        grads = {i: conjugate(found[nodes[i]]) for i in range(body.inputs) if nodes.get(i) in found}

        terms: dict[int, list[Term]] = {}
        for k in carried:
            terms[k] = [Term(_same, (Source("carry", len(self.carries)),))]
            self.carries.append(grads[k] if k in grads else zeros_of(self.gradient_type(k), g))
        for i in wanted:
            if body.carried <= i < body.carried + body.scanned and i in grads:
                terms[i] = [Term(_same, (self.stack(grads[i]),))]
        fixed = [i for i in wanted if i >= body.carried + body.scanned and i in grads]
        rest = {i: list(self.not_deferred(grads[i], terms.setdefault(i, []))) for i in fixed}
        for i in fixed:
            terms[i] += self.summed(i, rest[i])
        lap, operands = self.trace.finish([*self.carries, *self.stacked.values()])
        return Backward(lap, operands, {i: terms[i] for i in wanted if i in terms})

    def replayed(self, kept: tuple[int, ...]) -> dict[int, Node]:
        """Go through a lap, and return its tape. What the gradient does not read is dropped."""
        body, trace, nodes = self.body, self.trace, {}
        values: list[Array] = [None] * body.inputs
        # If no row is read, the first gives the length. That should be one that exists anyway.
        for i in *range(body.carried, body.inputs), *range(body.carried):
            role = Role.SCANNED if i < body.carried + body.scanned else Role.FIXED
            source = Source("stack" if i < body.carried else "operand", i)
            values[i] = trace.input(role, self.types[i], source)
            if i in self.active:
                nodes[i] = Node(None, values[i])
        for slot, (primitive, slots) in body.numbered():
            args = [values[arg] for arg in slots]
            parents = [(i, nodes[arg]) for i, arg in enumerate(slots) if arg in nodes]
            is_active = slot in self.active
            if is_active and hasattr(primitive, "keeping"):
                primitive = primitive.keeping(tuple(i for i, _ in parents), args)
            if slot in kept:
                values.append(trace.input(Role.SCANNED, self.types[slot], Source("stack", slot)))
            else:
                values.append(applied(primitive, args, values[0]))
            if is_active:
                nodes[slot] = Node(primitive if parents else None, values[slot], args, parents)
        trace.forget_checks()
        return nodes

    def gradient_type(self, slot: int) -> Type:
        return Type(self.types[slot].shape, wide_dtype(self.types[slot].dtype))

    def seed(self, result: int, is_given: bool) -> Array:
        is_carried = result < self.body.carried
        kind = self.gradient_type(result if is_carried else self.body.outputs[result])
        operand = Source("gradient", result) if is_given else kind
        return self.trace.input(Role.CARRIED if is_carried else Role.SCANNED, kind, operand)

    def stack(self, x: Array) -> Source:
        """Name the stack of ``x`` on every lap, which may exist already."""
        node = self.trace.node_of(x)
        if (source := self.trace.operand_of(node, Role.SCANNED)) is not None:
            return source  # type: ignore[no-any-return]
        self.stacked.setdefault(node, LapArray(None, node, self.trace))
        return Source("stacked", list(self.stacked).index(node))

    def not_deferred(self, g: Array, terms: list[Term]) -> Iterator[Array]:
        """Add to ``terms`` the parts of a sum that can wait for the loop to end. Yield the rest."""
        pending = [g]
        while pending:
            part = pending.pop()
            node = self.trace.node_of(part)
            args = [LapArray(None, arg, self.trace) for arg in node.args]
            if node.primitive is add and all(Type.of(x) == Type.of(part) for x in args):
                pending += args[::-1]
            elif not self.defers:
                yield part
            elif node.primitive is product and part.ndim == 2 and args[1].shape[0] <= _SMALL_TERM:
                a, b = args
                a = (
                    LapArray(None, a.node.args[0], self.trace)
                    if a.node.primitive is _flip
                    else _flip(a)
                )
                terms.append(Term(_product_of_rows, (self.stack(a), self.stack(b))))
            elif isinstance(node.primitive, ScatterAdd):
                rows, *indices = args
                picked = rows.shape[: rows.ndim - part.ndim + len(indices)]
                stacks = map(self.stack, (rows, *(broadcast(index, picked) for index in indices)))
                terms.append(Term(_rows, tuple(stacks)))
            else:
                yield part

    def summed(self, slot: int, parts: list[Array]) -> Iterator[Term]:
        """Add up ``parts`` in the carry, but for sums of what is stacked anyway, as for a bias."""
        total = None
        for part in parts:
            node = self.trace.node_of(part)
            is_sum = isinstance(node.primitive, Sum) and not node.primitive.keepdims
            if is_sum and node.args[0] in self.stacked:
                over_laps = Sum((0, *(axis + 1 for axis in node.primitive.axes)))
                yield Term(over_laps, (self.stack(LapArray(None, node.args[0], self.trace)),))
                continue
            if total is None:
                kind = self.gradient_type(slot)
                total = self.trace.input(Role.CARRIED, kind, kind)
            total = total + part
        if total is not None:
            yield Term(_same, (Source("carry", len(self.carries)),))
            self.carries.append(total)


def zeros_of(kind: Typed, like: Array) -> Array:
    return broadcast(create(like, Cast(kind.dtype), 0), kind.shape)


def _same(x: Array) -> Array:
    return x


def _rows(values: Array, *indices: Array) -> Rows:
    return Rows(indices, values)


def _product_of_rows(a: Array, b: Array) -> Array:
    a, b = (reshape(x, (x.shape[0] * x.shape[1], x.shape[2])) for x in (a, b))
    if type(a) is np.ndarray and type(b) is np.ndarray and is_long_product(a, b.shape[1]):
        place = a.shape[1], b.shape[1]
        return services.native_call(_flipped_product, (..., ...), (), place).value(a, b)
    return _flipped_product(a, b)


def _flipped_product(a: Array, b: Array) -> Array:
    return product(_flip(a), b)
