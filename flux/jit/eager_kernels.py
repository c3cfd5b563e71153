"""One of the library's functions, and its derivative, as native kernels inside eager code."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from flux.compiler.builder import GraphBuilder
from flux.compiler.derivation import GraphTape
from flux.compiler.graph import Graph
from flux.compiler.passes.rewrite import rewrite, with_args
from flux.core.primitive import Operands, Primitive, Tangents
from flux.jit.plan_cache import MOST_PLANS, Plan, SiteCaches
from flux.tracker.forward import with_tangents
from flux.tracker.gradients import pullback
from flux.tree.leaves import Array


class Formula(NamedTuple):
    """A function with its settings in place, and a gap for each array."""

    function: Callable[..., Array]
    settings: tuple[Any, ...]

    def __call__(self, *arrays: Array) -> Array:
        given = iter(arrays)
        return self.function(*(next(given) if s is ... else s for s in self.settings))


class Native(Primitive):
    """One call of a formula, as one entry on a tape. ``wanted`` lists its tracked operands."""

    def __init__(self, formula: Formula, wanted: tuple[int, ...], place: Hashable) -> None:
        self.formula, self.wanted, self.place = formula, wanted, place
        self.name = formula.function.__name__.strip("_")
        self.shows_logits = any(getattr(s, "shows_logits", False) for s in formula.settings)
        self._shares: dict[int, Array | None] = {}

    def value(self, *arrays: Array) -> Array:
        results = _run(self.formula, (), arrays, self.place)
        return self.formula(*arrays) if results is None else results[0]

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array | None:
        if i == self.wanted[0]:  # one plan gives the shares of all
            shares = _run(self.formula, self.wanted, (*args, out, g), self.place)
            self._shares = dict(zip(self.wanted, shares or self._composed(g, args), strict=True))
        return self._shares.pop(i)

    def jvp(self, tangents: Tangents, out: Array, args: Operands) -> Array:
        arrays = *args, *tangents.values()
        settings = self.formula, tuple(tangents), *[...] * len(arrays)
        return Native(Formula(_tangent, settings), (), self.place).value(*arrays)

    def _composed(self, g: Array, args: Operands) -> Sequence[Array]:
        def of_wanted(*tracked: Array) -> Array:
            given = dict(enumerate(args)) | dict(zip(self.wanted, tracked, strict=True))
            return self.formula(*given.values())

        return pullback(of_wanted, *(args[i] for i in self.wanted))[1](g)


def _tangent(formula: Formula, changed: tuple[int, ...], *arrays: Array) -> Array:
    """Given its operands, and then tangents of the ``changed`` ones, return that of ``formula``."""
    operands, tangents = arrays[: -len(changed)], arrays[-len(changed) :]
    given = dict(zip(changed, tangents, strict=True))
    (result,), (found,) = with_tangents(lambda duals: [formula(*duals)], operands, given)
    return np.zeros_like(result) if found is None else found


_fixed: dict[Hashable, Plan] = {}
"""The plans whose sizes are constants, by all that decides them."""
_caches = SiteCaches(most_sites=64)
"""For each function and derivative, and each place where it is called."""


def _run(
    formula: Formula, wanted: tuple[int, ...], arrays: Operands, place: Hashable
) -> list[Array] | None:
    """Return the value, or given it and its gradient too, the ``wanted`` operands' gradients."""
    if not all(type(x) is np.ndarray and x.flags.aligned for x in arrays):
        return None
    key = formula, wanted, *[(x.shape, x.strides, x.dtype) for x in arrays]
    if (plan := _fixed.get(key)) is not None:
        return plan.run(arrays, ()) if plan.executable else None
    if (cache := _caches.at((formula.function, wanted), place)) is None:
        return None
    with closing(cache.builder()) as builder:
        inputs = [*map(builder.add_input, arrays)]
        builder.is_symbolic = True
        if (plan := cache.plans.get(general := (formula, *inputs))) is None:
            graph = _graph(builder, formula, wanted, [*map(builder.box, inputs)])
            plan = cache.add(general, builder, graph, len(arrays))
        if not (builder.sizes and builder.sizes.bound) and len(_fixed) < MOST_PLANS:
            _fixed[key] = plan
        return plan.run(arrays, ()) if plan.executable else None


def _graph(
    builder: GraphBuilder, formula: Formula, wanted: tuple[int, ...], inputs: Operands
) -> Graph:
    if not wanted:
        return builder.graph((formula(*inputs).node,))
    *operands, out, seed = inputs
    tape = GraphTape(builder)
    try:
        operands = [tape.watch_all([x])[0] if i in wanted else x for i, x in enumerate(operands)]
        value = formula(*operands)
        grads = tape.backward(value, [operands[i].node for i in wanted], seed)
    finally:
        tape.release()
    shares = (
        np.zeros_like(inputs[i]) if g is None else g for i, g in zip(wanted, grads, strict=True)
    )
    graph = builder.graph(tuple(builder.nodes_of([*shares])))
    return rewrite(graph, lambda n, args: out.node if n is value.node else with_args(n, args))
