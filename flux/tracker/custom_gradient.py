"""Functions whose derivative the user writes."""

import functools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from flux.core.box import is_differentiated, is_traced
from flux.core.capture import capture
from flux.core.operands import as_array
from flux.core.primitive import OPERAND, Operands, Primitive
from flux.core.randomness import draws
from flux.core.trace import is_exporting
from flux.dtypes import kind_of
from flux.errors import LostGradientError, NeedsOneValue, ShapeError
from flux.indexing.views import is_scalar
from flux.numpy_api.objects import gathered
from flux.ops.checks import Require
from flux.tracker.closures import Memory
from flux.tracker.forward import skipped_hooks
from flux.tracker.gradients import Function, detach
from flux.tracker.jacobians import jvp
from flux.tree.flattening import map_leaves
from flux.tree.leaves import Array, Tree
from flux.tree.parameters import Parameters
from flux.tree.walking import blank_prefixes, walk

Shares = dict[str, Any]
"""What a ``back`` returned, by the path of each tracked argument."""

_STEP = 1e-3
"""The relative change of the arguments over which a ``back`` is seen to change."""


def custom_gradient(f: Function) -> Function:
    """Decorate a function that returns ``(value, back)``, so that it returns ``value``.

    ``back(g)`` gives one gradient for each positional argument, or ``None`` where there is none.
    Both receive real, untracked copies, also in compiled code, so they may call any library. For a
    second derivative ``back`` is differentiated, with the arguments and the value tracked. If it
    uses other results of ``f``, then ``f`` is called again to track those too.
    """

    @functools.wraps(f)
    def call(*args: Tree, **kwargs: Any) -> Array:
        tracked = {path: x for path, x, _ in walk(args, "") if is_differentiated(x)}
        args, kwargs = _real((detach(args), kwargs))
        value, back = _value_and_back(f, args, kwargs)
        value = gathered(value) if type(value) is np.ndarray else value
        if is_differentiated(value) or any(is_differentiated(x) for _, x, _ in walk(kwargs)):
            raise LostGradientError(
                f"{_name(f)} uses a tracked value that is not a positional argument, so its "
                "back cannot give that value's gradient. Pass it as a positional argument."
            )
        if not tracked:
            return value
        if isinstance(value, tuple | list | dict):
            raise TypeError(f"The value of {_name(f)} must be one array. Join it with np.stack.")
        result, value = value, value if is_traced(value) else capture(value)
        if kind_of(value.dtype) not in "fc":
            raise LostGradientError(
                f"The value of {_name(f)} has dtype {value.dtype}, which carries no gradient, "
                "so its back would never run. Make it a float with .astype(x.dtype)."
            )
        return CustomRule(f, args, kwargs, result, back, list(tracked))(value, *tracked.values())

    return call


def hook(f: Function, x: Tree) -> Tree:
    """Return a copy of ``x`` whose arrays' gradients each pass through ``f`` on the way back.

    If ``f`` returns ``None``, as ``print`` does, the gradient goes on as it was.
    """

    def back(g: Array) -> tuple[Array]:
        if (skipped := skipped_hooks.get()) is not None:
            skipped.append(f)
            return (g,)
        return (g if (new := f(g)) is None else new,)

    def hooked(array: Array) -> Array:
        if not is_differentiated(array):
            return array.copy()
        for size, box, _, one in draws.get():  # f sees each example's or lap's gradient alone
            array = array * (one(array.dtype) if one else box(np.ones(size, array.dtype)))
        value = detach(array)
        return _Hook(f, (value,), {}, value, back, ["[0]"])(value, array)

    found = Parameters(x)
    return found.flat.rebuilt(found.flat.swapped({id(a): hooked(a) for a in found.arrays}))


def _real(tree: Tree) -> Tree:
    """Compute the arrays that a compiled call has only recorded, unless a gradient needs them."""
    copies: dict[int, Array] = {}

    def compute(x: Any) -> Any:
        if not (is_traced(x) and x.trace_.level < 0) or is_differentiated(x) or is_exporting():
            return x
        if id(x) not in copies:
            array = np.copy(x.concrete())
            copies[id(x)] = array[()] if is_scalar(x) else array
        return copies[id(x)]

    return map_leaves(compute, tree)


def _value_and_back(f: Function, args: Any, kwargs: Any) -> tuple[Array, Function]:
    result = f(*args, **kwargs)
    if not (isinstance(result, tuple) and len(result) == 2 and callable(result[1])):
        raise TypeError(f"{_name(f)} is a custom_gradient, so it must return (value, back).")
    return result


@dataclass(eq=False)
class CustomRule(Primitive):
    """One call of a custom function. Its operands are the value, then the tracked arguments."""

    per_call = True

    f: Function
    args: tuple[Tree, ...]
    kwargs: dict[str, Any]
    result: Any
    """The very object that ``f`` returned as its value."""
    back: Function
    paths: list[str]
    """Where in ``args`` each tracked operand was."""
    answered: tuple[Array, Any] = (None, None)
    """The last gradient that was passed to ``back``, and what came of it, by path."""

    def value(self, result: Array, *operands: Array) -> Array:
        return result

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array | None:
        if self.answered[0] is not g:  # one call of back serves every operand
            seed = g.conj() if g.dtype.kind == "c" else g.copy()
            self.answered = g, self._answer(seed, out, args[1:])
        path, operand = self.paths[i - 1], args[i]
        share = self.answered[1][path]
        if share is None:
            return None
        share = as_array(share)
        if not _is_broadcast_of(share.shape, operand.shape):
            raise ShapeError(
                f"The back of {_name(self.f)} gave shape {share.shape} for argument {path}, "
                f"which has shape {operand.shape}."
            )
        return share.conj() if share.dtype.kind == "c" else share.copy()

    def reads(self, i: int) -> int:
        return ~OPERAND  # which is the result again

    def _answer(self, g: Array, out: Array, operands: Operands) -> Shares:
        if skipped_hooks.get() is not None:
            require_linear(lambda g: self._shares(self.back, _real(g)), detach(g), _name(self.f))
        if not any(map(is_differentiated, operands)):
            return self._shares(self.back, _real(g))
        memory, swaps = Memory(self.back), self._swaps(out, operands)
        given = {
            id(x) for path, x, _ in walk((*self.args, self.kwargs), "") if path not in self.paths
        }
        if memory.holds_more_than(set(swaps), given):
            self._verify(detach(list(operands)), *self._by_calling_again(detach(g)))
            return self._again(g, out, operands)

        def shares(g: Array, arrays: Operands) -> Shares:
            with memory.replaced(dict(zip(swaps, arrays, strict=True))) as back:
                return self._shares(back, _real(g))

        def joined(arrays: Operands) -> Array:
            return _joined(shares(detach(g).copy(), [x.copy() for x in arrays]))

        if any(id(leaf) in swaps for leaf in memory.held):
            self._verify(detach(list(swaps.values())), lambda xs: joined(_real(xs)), joined)
        return shares(g, list(swaps.values()))

    def _swaps(self, out: Array, operands: Operands) -> dict[int, Array]:
        """Map the value, and each argument that ``f`` did not overwrite, to its tracked form."""
        swaps, given = {id(self.result): out.copy()}, {p: x for p, x, _ in walk(self.args, "")}
        for path, operand in zip(self.paths, operands, strict=True):
            with suppress(NeedsOneValue):
                if np.all(given[path] == operand):
                    swaps[id(given[path])] = operand.copy()
        return swaps

    def _again(self, g: Array, out: Array, operands: Operands) -> Shares:
        """Call ``f`` on tracked arrays, so that what ``back`` remembers is tracked too."""
        args = self._args_with(operands)
        try:
            value, back = _value_and_back(self.f, args, self.kwargs)
            swaps = {} if any(x is value for _, x, _ in walk(args)) else {id(value): out.copy()}
        except (TypeError, ValueError):  # it calls another library
            back, swaps = self.back, self._swaps(out, operands)
        with Memory(back).replaced(swaps) as back:
            return self._shares(back, _real(g))

    def _by_calling_again(self, g: Array) -> tuple[Function, Function]:
        """Return what ``back`` gives at other operands: truly, and as ``_again`` has it."""
        rules: list[CustomRule] = []

        def plain(xs: Operands) -> Array:
            rules.append(rule := self._at(xs))
            return _joined(rule._shares(rule.back, _real(g.copy())))

        def tracked(xs: Operands) -> Array:
            middle = rules[1]
            return _joined(middle._again(g.copy(), middle(as_array(middle.result), *xs), xs))

        return plain, tracked

    def _verify(self, operands: Operands, plain: Function, tracked: Function) -> None:
        """Raise unless the derivative of ``tracked`` explains how ``plain`` truly changes.

        Only numbers can show it, since a root that comparisons found looks like any constant.
        They are taken beside the operands, which may lie on a kink, and towards zero, which keeps
        them within most domains.
        """
        rng, limits = np.random.default_rng(0), np.finfo(min(x.dtype for x in operands))
        noise = 16 * float(limits.eps)
        step = max(_STEP, noise)
        steps = [
            np.where(x == 0, 1, -x) * (step * rng.uniform(0.5, 1.5, x.shape)).astype(x.dtype)
            for x in operands
        ]
        points = [[x + n * dx for x, dx in zip(operands, steps, strict=True)] for n in (1, 2, 3)]
        with np.errstate(all="ignore"):
            near, middle, far = map(plain, points)
            again, slope = jvp(tracked, points[1], steps)
        rounding = noise * _size(middle) + float(limits.tiny)
        bend = _size(far - 2 * middle + near)  # which also covers a kink between the points
        is_off = _size(middle - near - slope) > 2 * bend + step * _size(slope) + rounding
        is_off |= _size(again - middle) > step * _size(middle) + rounding
        Require(
            LostGradientError,
            f"A second derivative of {_name(self.f)} would be wrong: its back uses a value that "
            "was found by a search, another library or a random draw, whose derivative is unknown. "
            "Compute it inside back, with no search, from the arguments and the returned value.",
        )(~is_off)

    def _at(self, operands: Operands) -> "CustomRule":
        args = _real(self._args_with(operands))
        result, back = _value_and_back(self.f, args, self.kwargs)
        return CustomRule(self.f, args, self.kwargs, result, back, self.paths)

    def _shares(self, back: Function, g: Array) -> Shares:
        grads = back(g)
        if len(self.args) == 1 and not (isinstance(grads, tuple) and len(grads) == 1):
            grads = (grads,)
        if not isinstance(grads, tuple | list) or len(grads) != len(self.args):
            raise TypeError(
                f"The back of {_name(self.f)} must return a tuple of {len(self.args)} "
                "gradients, one for each positional argument, with None where there is none."
            )
        entries = {path: entry for path, entry, _ in walk(grads, "")}
        blanks = blank_prefixes(entries)
        for path in self.paths:
            if path not in entries and not path.startswith(blanks):
                raise TypeError(f"The back of {_name(self.f)} gave no gradient for {path}.")
        return {path: entries.get(path) for path in self.paths}

    def _args_with(self, operands: Operands) -> Any:
        at = dict(zip(self.paths, operands, strict=True))
        args = _real(detach(self.args))
        swaps = {id(x): at[path].copy() for path, x, _ in walk(args, "") if path in at}
        return map_leaves(lambda leaf: swaps.get(id(leaf), leaf), args)


class _Hook(CustomRule):
    """Its ``back`` remembers nothing of the call, and is compiled like any other code."""

    is_hook = True

    def _answer(self, g: Array, out: Array, operands: Operands) -> Shares:
        return self._shares(self.back, g)


def require_linear(back: Callable[[Array], Shares], g: Array, name: str) -> None:
    once, scaled = (_joined(back(g * k)) for k in (1, -1024))
    is_off = _size(scaled / 1024 + once) > 0.01 * _size(once)
    Require(
        LostGradientError,
        f"The back of {name} is not linear in its gradient, so it gives no derivative "
        "in a direction. To clip or rescale a gradient, use flux.hook, which jvp passes over.",
    )(_real(~is_off))


def _joined(shares: Shares) -> Array:
    parts = (np.ravel(share) for share in shares.values() if share is not None)
    return np.concatenate([np.zeros(1, np.float32), *parts])


def _size(x: Array) -> Array:
    return np.max(np.abs(x))


def _is_broadcast_of(shape: tuple[int, ...], source: tuple[int, ...]) -> bool:
    pairs = zip(shape[::-1], source[::-1], strict=False)
    return len(shape) >= len(source) and all(small in (1, large) for large, small in pairs)


def _name(f: Callable[..., Any]) -> str:
    return getattr(f, "__name__", repr(f))
