"""Functions whose derivative the user writes."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from flux.errors import LostGradientError, ShapeError
from flux.ops.primitive import Operands, Primitive, as_array, is_differentiated
from flux.tracker.gradients import Function, detach
from flux.tree.leaves import Array, Tree
from flux.tree.parameters import map_parameters
from flux.tree.walking import blank_prefixes, map_leaves, walk

skipped_hooks: ContextVar[list[Function] | None] = ContextVar("skipped_hooks", default=None)
"""Set while a backward pass must stay linear, to collect the hooks that it passes over."""


def custom_gradient(f: Function) -> Function:
    """Decorate a function that returns ``(value, back)``, so that it returns ``value``.

    ``back(g)`` gives one gradient for each positional argument, or ``None`` where there is none.
    ``f`` receives untracked arrays, so it may call any library. For a second derivative it is
    called again with tracked ones, and ``back`` is differentiated.
    """

    @functools.wraps(f)
    def call(*args: Tree, **kwargs: Any) -> Array:
        tracked = {path: x for path, x, _ in walk(args, "") if is_differentiated(x)}
        args = detach(args) if tracked else args
        value, back = _value_and_back(f, args, kwargs)
        if is_differentiated(value) or any(is_differentiated(x) for _, x, _ in walk(kwargs)):
            raise LostGradientError(
                f"{_name(f)} uses a tracked value that is not a positional argument, so its "
                "back cannot give that value's gradient. Pass it as a positional argument."
            )
        if not tracked:
            return value
        if isinstance(value, tuple | list | dict):
            raise TypeError(f"The value of {_name(f)} must be one array. Join it with np.stack.")
        value = as_array(value)
        if value.dtype.kind not in "fc":
            raise LostGradientError(
                f"The value of {_name(f)} has dtype {value.dtype}, which carries no gradient, "
                "so its back would never run. Make it a float with .astype(x.dtype)."
            )
        return CustomRule(f, args, kwargs, back, list(tracked))(value, *tracked.values())

    return call


def hook(f: Function, x: Tree) -> Tree:
    """Return a copy of ``x`` whose arrays' gradients each pass through ``f`` on the way back.

    If ``f`` returns ``None``, as ``print`` does, the gradient goes on as it was.
    """

    def hooked(array: Array) -> tuple[Array, Function]:
        return array.copy(), back

    def back(g: Array) -> tuple[Array]:
        if (skipped := skipped_hooks.get()) is not None:
            skipped.append(f)
            return (g,)
        return (g if (new := f(g)) is None else new,)

    return map_parameters(lambda array, _: custom_gradient(hooked)(array), x)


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
    back: Function
    paths: list[str]
    """Where in ``args`` each tracked operand was."""
    answered: tuple[Array, Any] = (None, None)
    """The last gradient that was passed to ``back``, and what came of it, by path."""

    def value(self, result: Array, *operands: Array) -> Array:
        return result

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array | None:
        if self.answered[0] is not g:  # one call of back serves every operand
            self.answered = g, self._gradients(g, args[1:])
        path, operand = self.paths[i - 1], args[i]
        share = self.answered[1].get(path)
        if share is None:
            return None
        share = as_array(share)
        if not _is_broadcast_of(share.shape, operand.shape):
            raise ShapeError(
                f"The back of {_name(self.f)} gave shape {share.shape} for argument {path}, "
                f"which has shape {operand.shape}."
            )
        return share.conj() if share.dtype.kind == "c" else share.copy()

    def _gradients(self, g: Array, operands: Operands) -> dict[str, Any]:
        back = self.back
        if any(map(is_differentiated, operands)):
            back = _value_and_back(self.f, self._args_with(operands), self.kwargs)[1]
        grads = back(g.conj() if g.dtype.kind == "c" else g.copy())
        if len(self.args) == 1 and not (isinstance(grads, tuple) and len(grads) == 1):
            grads = (grads,)
        if not isinstance(grads, tuple | list) or len(grads) != len(self.args):
            raise TypeError(
                f"The back of {_name(self.f)} must return a tuple of {len(self.args)} "
                "gradients, one for each positional argument, with None where there is none."
            )
        return self._by_path(grads)

    def _by_path(self, grads: Any) -> dict[str, Any]:
        entries = {path: entry for path, entry, _ in walk(grads, "")}
        blanks = blank_prefixes(entries)
        for path in self.paths:
            if path not in entries and not path.startswith(blanks):
                raise TypeError(f"The back of {_name(self.f)} gave no gradient for {path}.")
        return entries

    def _args_with(self, operands: Operands) -> Any:
        at = dict(zip(self.paths, operands, strict=True))
        swaps = {id(x): at[path].copy() for path, x, _ in walk(self.args, "") if path in at}
        return map_leaves(lambda leaf: swaps.get(id(leaf), leaf), self.args)


def _is_broadcast_of(shape: tuple[int, ...], source: tuple[int, ...]) -> bool:
    pairs = zip(shape[::-1], source[::-1], strict=False)
    return len(shape) >= len(source) and all(small in (1, large) for large, small in pairs)


def _name(f: Callable[..., Any]) -> str:
    return getattr(f, "__name__", repr(f))
