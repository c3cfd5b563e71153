"""``gradient`` and its relatives: differentiate a function of arrays, numbers and models."""

from collections.abc import Callable, Iterable, Iterator
from itertools import compress
from types import NoneType
from typing import Any

import numpy as np

from flux.core import effects
from flux.core.box import Box, create, is_traced
from flux.core.capture import Loan, capture
from flux.core.operands import NUMBERS, as_array
from flux.core.randomness import draws
from flux.dtypes import is_inexact, kind_of
from flux.errors import LostGradientError, ShapeError
from flux.indexing.write_log import settled, settling
from flux.ops.elementwise import Cast, cast
from flux.tracker.backward import backpropagate
from flux.tracker.debug_nans import debugging
from flux.tracker.nodes import Node
from flux.tracker.tape import BaseTape, Tape, open_tapes, params_alive
from flux.tracker.watching import Watched
from flux.tree.flattening import map_leaves
from flux.tree.layer import Layer
from flux.tree.leaves import Array, Tree, device_name, is_array
from flux.tree.shape_errors import LayerShapeError
from flux.tree.transaction import provisionally
from flux.tree.walking import blank_prefixes, layers_of, walk

Function = Callable[..., Any]

_SHAPED_LIKE = {"seed": "the result", "direction": "the argument"}


def gradient(f: Function, *args: Tree) -> tuple[Tree, ...]:
    """Differentiate the number ``f(*args)``: one gradient for each argument, shaped like it.

    An unused parameter gets zeros. A frozen one, a buffer and an integer array get ``None``.
    So does a number inside a layer, which is a setting. Calls nest to any order.
    """
    return withgradient(f, *args)[1]


def withgradient(f: Function, *args: Tree) -> tuple[Any, tuple[Tree, ...]]:
    """Return ``f(*args)`` and its gradients. ``f`` may return a tuple that starts with the loss."""
    return provisionally(_withgradient, f, args)


def _withgradient(f: Function, args: tuple[Tree, ...]) -> tuple[Any, tuple[Tree, ...]]:
    tape = _new_tape()
    try:
        watched, copies, sources = watch_all(tape, args, loan := Loan())
        with loan.guarding(f, args):
            result = call_clearly(f, *copies)
        loss, result = tape.settled(loss_in(result)), tape.unwrap(result)
        grads = tape.backward(loss, sources) if tape.owns(loss) else [None] * len(sources)
        _refuse_mistakes(watched, grads)
        return result, _trees(watched, tape.gradients(grads, sources))
    finally:
        tape.release()


def _refuse_mistakes(watched: list[Watched], grads: list[Array]) -> None:
    for argument in watched:
        if isinstance(argument.parameters.model, Layer):
            argument.refuse_writes()
    if NoneType in map(type, grads):
        in_model = [bool(layers_of(w.parameters.model)) for w in watched for _ in w.sources]
        if any(in_model) and all(g is None for g in compress(grads, in_model)):
            raise unreached()


def _trees(watched: list[Watched], grads: list[Array]) -> tuple[Tree, ...]:
    trees = []
    for argument in watched:
        trees.append(argument.gradient(grads))
        grads = grads[len(argument.sources) :]
    return tuple(trees)


def _new_tape() -> BaseTape:
    """A recording's graph serves as the tape, unless another trace may have to see the result."""
    recording = effects.recording.get()
    if recording is None or params_alive or draws.get() or debugging() is not None:
        return Tape()
    return Tape() if any(isinstance(tape, Tape) for tape in open_tapes()) else recording.tape()


def pullback(f: Function, *args: Tree) -> tuple[Any, Callable[[Tree], tuple[Tree, ...]]]:
    """Return ``f(*args)``, and a function from a seed shaped like it to the gradients.

    The function may be called any number of times, also after the arguments have changed.
    """
    return provisionally(Pullback.of, f, args)


class Pullback:
    """A finished tape, as the function from a seed to the gradients."""

    def __init__(self, tape: Tape, watched: list[Watched], result: Tree) -> None:
        self.tape, self._watched = tape, watched
        self.nodes, tape.nodes = tape.nodes, []  # an array that outlives it must not keep them
        self.sources = [source for argument in watched for source in argument.sources]
        found = ((path, tape.settled(x)) for path, x, _ in walk(result, "seed"))
        self.outputs = [(path, x.snapshot()) for path, x in found if tape.owns(x)]

    @staticmethod
    def of(f: Function, args: tuple[Tree, ...]) -> tuple[Any, "Pullback"]:
        tape = Tape()
        try:
            watched, copies, _ = watch_all(tape, args, loan=None)
            result = call_clearly(f, *copies)
            map_leaves(settled, result)  # a draft that another thread wrote to
        except BaseException:
            tape.release()
            raise
        tape.close()
        back = Pullback(tape, watched, result)
        return tape.unwrap(result), back

    def __call__(self, seed: Tree) -> tuple[Tree, ...]:
        seeds: dict[Node, Array] = {}
        for output, g in paired(self.outputs, seed, "seed"):
            seeds[output] = seeds[output] + g if output in seeds else g
        grads = backpropagate(self.nodes, seeds, self.tape.segments, keep=True)
        found = list(map(grads.get, self.sources))
        return _trees(self._watched, self.tape.gradients(found, self.sources))


def paired(
    boxes: Iterable[tuple[str, Box]], given: Tree, name: str
) -> Iterator[tuple[Node, Array]]:
    """Yield the node of each box, with what ``given`` has at its path, unless that is ``None``."""
    entries = {path: entry for path, entry, _ in walk(given, name)}
    blanks = blank_prefixes(entries)
    for path, box in boxes:
        if path not in entries and not path.startswith(blanks):
            raise ValueError(
                f"The {name} must have {_SHAPED_LIKE[name]}'s structure, but lacks {path}."
            )
        if entries.get(path) is not None:
            yield box.node, as_seed(entries[path], box.inner, name)


def detach(x: Tree) -> Tree:
    """Return a copy of ``x``, an array or a tree of them, through which no gradient flows."""
    copies: dict[int, Array] = {}

    def cut(leaf: Any) -> Any:
        if is_array(leaf) and id(leaf) not in copies:
            copies[id(leaf)] = leaf.detached() if is_traced(leaf) else leaf.copy()
        return copies.get(id(leaf), leaf)

    return map_leaves(cut, x)


def watch_all(
    tape: BaseTape, args: tuple[Tree, ...], loan: Loan | None
) -> tuple[list[Watched], list[Tree], list[Any]]:
    """Return each argument as watched, each one's tracked copy, and the sources of them all."""
    watched, copies, sources = [], [], []
    for arg in args:
        watched.append(argument := Watched(tape, arg, loan))
        copies.append(argument.copy)
        sources += argument.sources
    if not (sources or any(argument.parameters.arrays for argument in watched)):
        kinds = ", ".join(str(getattr(arg, "dtype", type(arg).__name__)) for arg in args)
        raise TypeError(
            f"There is nothing to differentiate in the arguments ({kinds}). Pass numbers, float "
            "arrays (x.astype(float)), or a flux.Layer, dataclass, list or dict that holds them."
        )
    return watched, copies, sources


def call_clearly(f: Function, *args: Any) -> Any:
    """Call a user's function, and sharpen two errors on their way out."""
    try:
        return settling(f, args)
    except LayerShapeError as error:
        for arg in args:
            error.locate(arg)
        raise
    except ValueError as error:
        # NumPy hides our advice behind "setting an array element with a sequence".
        if isinstance(error.__cause__, LostGradientError):
            raise error.__cause__.with_traceback(error.__traceback__) from None
        raise


def loss_in(result: Any) -> Array:
    """Return the number to differentiate in what a function returned."""
    loss = result[0] if isinstance(result, tuple) and result else result
    if isinstance(loss, Box) and not loss.shape and kind_of(loss.dtype) == "f":
        return loss
    if not (is_array(loss) or is_inexact(loss) or isinstance(loss, (*NUMBERS, np.integer))):
        raise TypeError(
            f"The function must return a number, or a tuple that starts with one, "
            f"but returned {type(loss).__name__}."
        )
    loss = as_array(loss)
    if loss.shape and loss.size != 1:
        raise ShapeError(
            f"The function must return one number but returned shape {loss.shape}. "
            "Reduce it with np.sum or np.mean, or use flux.pullback."
        )
    if loss.dtype.kind == "c":
        raise TypeError("The function must return a real number. Take np.abs or np.real of it.")
    return loss


def as_seed(seed: Any, output: Array, name: str = "seed") -> Array:
    seed = seed.snapshot() if isinstance(seed, Box) else capture(seed)
    if seed.shape != output.shape:
        raise ShapeError(
            f"The {name} has shape {seed.shape} but {_SHAPED_LIKE[name]} has {output.shape}."
        )
    seed = cast(seed, output.dtype)
    if device_name(seed) == "cpu" != device_name(output):  # or a gradient might never leave it
        return seed * create(output, Cast(seed.dtype), 1.0)
    return seed


def unreached() -> LostGradientError:
    return LostGradientError(
        "The loss does not depend on any trainable parameter of the model that it was given. "
        "It must call its own argument, as in loss(model, x, y), and not a model from the "
        "enclosing scope; and its result must not pass through detach or .item()."
    )
