"""The forward pass: a trace of dual numbers, and pushing tangents along a finished tape."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from flux.core.box import is_traced
from flux.core.primitive import Operands, Primitive, Tangents
from flux.errors import LostGradientError
from flux.ops.checks import Require
from flux.ops.elementwise import Cast, Copy, cast, real
from flux.ops.gathering import Gather
from flux.ops.linalg.spectral import Spectral
from flux.ops.shapes import Arrange, View, broadcast
from flux.tracker.backward import backpropagate
from flux.tracker.debug_nans import rule_of
from flux.tracker.nodes import Hollow, Node, ancestry
from flux.tracker.segments import Segment
from flux.tracker.singular.squares import ROOTS, smoothed
from flux.tracker.tape import Tape, TrackedArray
from flux.tree.leaves import Array

skipped_hooks: ContextVar[list[Any] | None] = ContextVar("skipped_hooks", default=None)
"""Set while a backward pass must stay linear, to collect the hooks that it passes over."""

_LATER: Any = object()
"""The tangent of a node that waits for the end of the pass."""

_MOVES = View, Copy, Cast, Gather, Arrange
"""What a loss walks back through, to find its logits."""

_require_apart = Require(LostGradientError, "Eigenvalues or singular values may repeat.")


class Forward(Tape):
    """One call of ``jvp``: a tape that turns each entry into a tangent at once, and drops it.

    Some results have no tangent of their own, though what is made of them may: the eigenvectors of
    a repeated value, say. What follows from one of those stays on the tape, and gets its tangent at
    the end from the backward pass, which sees whether the choice of vectors matters.
    """

    is_frugal = True

    def watch(self, value: Array, tangent: Array | None = None) -> TrackedArray:
        node = Node(None, value)
        node.tangent = tangent
        return TrackedArray(value, node, self)

    def keep(self, node: Node, constants: Sequence[int]) -> None:
        rule = rule_of(node)
        node.tangent = _at_once(smoothed(node), rule)
        if node.tangent is not _LATER:
            return _trim(node, rule)
        for k, (i, parent) in enumerate(node.parents):
            if parent.tangent is not _LATER:
                node.parents[k] = i, _bare(parent, Hollow(node.args[i]))
                self.nodes.append(node.parents[k][1])
        return super().keep(node, constants)

    def tangents(self, results: Sequence[Node]) -> list[Array | None]:
        """End the pass, and return the tangent of each of its ``results``."""
        self.close()
        found = {node: node.tangent for node in results}
        if waiting := [node for node in found if node.tangent is _LATER]:
            known = {node: node.tangent for node in self.nodes if node.primitive is None}
            linear = Transposed(self.nodes, waiting, self.segments)
            found.update(zip(waiting, linear(known), strict=True))
        return [found[node] for node in results]


def with_tangents(
    f: Callable[[list[Array]], Sequence[Array]], operands: Operands, tangents: Tangents
) -> tuple[list[Array], list[Array | None]]:
    """Return the results of a function of the library's own, and their tangents."""
    trace, duals = Forward(), [*operands]
    try:
        for i, tangent in tangents.items():
            duals[i] = trace.watch(duals[i], tangent)
        results = [*map(trace.settled, f(duals))]
        found = iter(trace.tangents([x.node for x in results if trace.owns(x)]))
    finally:
        trace.release()
    pairs = [(x.inner, next(found)) if trace.owns(x) else (x, None) for x in results]
    return [value for value, _ in pairs], [tangent for _, tangent in pairs]


def _at_once(node: Node, rule: Primitive) -> Array | None:
    """Return the tangent of a new node, unless it must wait."""
    tangents = {}
    for i, parent in node.parents:
        if parent.tangent is _LATER:
            return _LATER
        if parent.tangent is not None:
            tangents[i] = parent.tangent
    try:
        if rule.may_refuse and tangents:
            if _is_recorded(node.out):  # it would refuse when the plan runs, too late to catch
                return _LATER
            if isinstance(rule, Spectral) and node.out.size:
                _require_apart(~rule.may_repeat(node.args[0].shape, node.out))
        return _pushed(node, tangents)
    except LostGradientError:
        return _LATER


def _is_recorded(x: Array) -> bool:
    return is_traced(x) and (x.trace_.is_lazy or _is_recorded(x.inner))


@np.errstate(all="ignore")  # a branch that is not taken may overflow harmlessly
def _pushed(node: Node, tangents: Tangents) -> Array | None:
    """Return the tangent of ``node``, given those of its operands."""
    if not tangents:
        return None
    out, args = node.out, node.args
    t = node.primitive.jvp(tangents, out, args)
    if t is NotImplemented:
        sources = {i: Node(None, args[i]) for i, _ in node.parents}
        alone = Node(node.primitive, out, args, list(sources.items()))
        linear = Transposed([*sources.values(), alone], [alone])
        (t,) = linear({sources[i]: given for i, given in tangents.items()})
    if t is None or (t.dtype is out.dtype and t.shape == out.shape):
        return t
    t = real(t) if t.dtype.kind == "c" != out.dtype.kind else t
    return broadcast(cast(t, out.dtype), out.shape)


def _trim(node: Node, rule: Primitive) -> None:
    """Drop the past of ``node``, but for the little that a later derivative may look back at."""
    parent = node.parents[0][1]
    if rule.shows_logits or node.primitive in ROOTS:
        # With one step of its parent's past, a loss still finds a softmax of a softmax.
        if parent.parents and parent.parents[0][1].parents:
            node.parents = [(0, _bare(parent, node.args[0]))]
    elif parent.parents and isinstance(rule, _MOVES) and parent.primitive not in ROOTS:
        node.args[0] = Hollow(node.args[0])
        node.parents = [(0, Node(parent.primitive, node.args[0], parent.args, parent.parents))]
    else:
        node.release()


def _bare(node: Node, value: Array) -> Node:
    """Return a source with the tangent of ``node``."""
    source = Node(None, value)
    source.tangent = node.tangent
    return source


class Transposed:
    """The map from tangents of a tape's sources to those of its ``results``, by ``vjp`` alone.

    The backward pass is linear, and is the transpose of that map. So its own pullback is the map.
    """

    def __init__(
        self, nodes: Sequence[Node], results: Sequence[Node], segments: Sequence[Segment] = ()
    ) -> None:
        self.hooks: list[Any] = []  # those that it passed over
        self._tape, rng = Tape(), np.random.default_rng(0)
        self._seeds = [self._tape.watch(_any_seed(node.out, rng)) for node in results]
        token = skipped_hooks.set(self.hooks)
        try:
            seeds = dict(zip(results, self._seeds, strict=True))
            self._grads = backpropagate(nodes, seeds, segments, keep=True)
        finally:
            skipped_hooks.reset(token)
            self._tape.close()

    def __call__(self, tangents: dict[Node, Array]) -> list[Array | None]:
        seeds: dict[Node, Array] = {}
        for source, t in tangents.items():
            g: Array = self._grads.get(source)
            if t is not None and self._tape.owns(g):
                t = cast(t, g.dtype)
                seeds[g.node] = seeds[g.node] + t if g.node in seeds else t
        found = backpropagate(self._tape.nodes, seeds, self._tape.segments, keep=True)
        return [found.get(seed.node) for seed in self._seeds]


def _any_seed(like: Array, rng: "np.random.Generator") -> Array:
    """Any would do, but at zero a rule that has no derivative would not object."""
    seed = rng.uniform(0.5, 1.5, like.shape)
    if like.dtype.kind == "c":
        seed = seed + 1j * rng.uniform(0.5, 1.5, like.shape)
    return np.asarray(seed, like.dtype)


def linearised(
    nodes: Sequence[Node], segments: Sequence[Segment], source: Node, result: Node
) -> tuple[Callable[[Array], Array | None], bool]:
    """Return the map from a tangent of ``source`` to that of ``result``, and if it skips a hook."""
    steps = {node: smoothed(node) for node in ancestry(nodes, [result]) if node.primitive}
    if segments or any(rule_of(node).may_refuse or rule_of(node).per_call for node in steps):
        whole = Transposed(nodes, [result], segments)
        return lambda t: whole({source: t})[0], bool(whole.hooks)
    last_reader = {parent: node for node, step in steps.items() for _, parent in step.parents}

    def push(t: Array) -> Array | None:
        found = {source: t}
        for node, step in steps.items():
            given = {i: found[parent] for i, parent in step.parents if parent in found}
            if (t := _pushed(step, given)) is not None:
                found[node] = t
            for _, parent in step.parents:
                if last_reader[parent] is node:
                    found.pop(parent, None)
        return found.get(result)

    return push, False
