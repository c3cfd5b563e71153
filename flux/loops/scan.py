"""``scan``: a function of one lap, run along the first axis of some arrays."""

import operator
import pickle
from collections.abc import Callable
from typing import Any, Never

import numpy as np

from flux.core.box import Box
from flux.core.operands import NUMBERS, as_array, unlabelled
from flux.core.primitive import Operands
from flux.core.randomness import Draws, draws
from flux.core.trace import is_exporting
from flux.errors import NeedsOneValue, ShapeError
from flux.loops.body import Body
from flux.loops.carries import as_carried, steadied
from flux.loops.primitive import Scan, loop
from flux.loops.tracing import BodyTrace, buffer_error
from flux.loops.trees import leaves_of, with_leaves
from flux.ops.shapes import reshape
from flux.tracker.gradients import call_clearly
from flux.tracker.vmap import generators_of
from flux.tree.leaves import Array, Tree
from flux.tree.transaction import buffers_locked

_SHORT = 4
"""Laps that are not worth cutting into stretches."""


def scan(
    f: Callable[[Tree, Tree], tuple[Tree, Tree]],
    carry: Tree,
    xs: Tree = None,
    length: int | None = None,
    checkpoint: bool = False,
) -> tuple[Tree, Tree]:
    """Call ``carry, y = f(carry, x)`` for each row ``x`` of ``xs``. Return ``carry`` and all ``y``.

    All three are trees of arrays, and ``f`` may close over models. Without ``xs``, ``length``
    counts the laps. The Python of ``f`` runs once, on arrays that stand for those of any lap, and
    what it did is repeated as a native loop. With ``checkpoint``, a gradient keeps about the square
    root of the laps in memory, and runs the loop twice.
    """
    if not callable(f):
        raise TypeError(f"scan takes a function f(carry, x) first, not a {type(f).__name__}.")
    firsts = {path: as_carried(x) for path, x in leaves_of(carry, "carry").items()}
    stacks = {path: _as_stack(path, x) for path, x in leaves_of(xs, "xs").items()}
    laps = _count_laps(stacks, length)
    with BodyTrace() as trace:
        given = with_leaves(carry, "carry", {path: trace.carry(x) for path, x in firsts.items()})
        row = with_leaves(xs, "xs", {path: trace.row(x) for path, x in stacks.items()})
        if not stacks:  # a plan takes the length from an operand, so this one takes no memory
            trace.row(np.ndarray(laps, bool, b"\0", strides=(0,)))
        carry, y = _call_once(f, given, row, trace, laps)
        lasts, outputs = leaves_of(carry, "carry"), leaves_of(y, "y")
        if firsts.keys() != lasts.keys():
            raise other_structure(firsts, lasts)
        body, operands = trace.finish([*map(lasts.get, firsts), *outputs.values()])
    body, operands = steadied(body, operands, [*firsts])
    checkpoint = checkpoint and not is_exporting()  # its stretches depend on the length
    results = _in_stretches(body, operands) if checkpoint else Scan.of(body)(*operands).parts
    results = handed_out(results)
    return (
        with_leaves(carry, "carry", dict(zip(firsts, results, strict=False))),
        with_leaves(y, "y", dict(zip(outputs, results[len(firsts) :], strict=True))),
    )


def _call_once(f: Any, carry: Tree, x: Tree, trace: BodyTrace, laps: int) -> tuple[Tree, Tree]:
    result = called_once(f, (carry, x), Draws(laps, trace.row, {}), _refuse_generator)
    if not (isinstance(result, tuple) and len(result) == 2):
        raise TypeError(
            "The body of a scan must return a pair (carry, y), with None for y if there is nothing "
            f"to stack, but returned {_outline(result)}."
        )
    return result


def called_once(f: Any, args: tuple[Tree, ...], laps: Draws, refuse: Callable[[], Never]) -> Tree:
    """Call the user's function, and refuse what should have happened on every lap."""
    laps.watched.update({rng: pickle.dumps(rng) for rng in generators_of(f, args)})
    token = draws.set((*draws.get(), laps))
    try:
        with buffers_locked(buffer_error):
            result = call_clearly(f, *args)
    except ValueError as error:
        if isinstance(error.__cause__, NeedsOneValue):  # hidden by NumPy, as in plain[i] = x
            raise error.__cause__.with_traceback(error.__traceback__) from None
        if "read-only" in str(error):
            error.add_note(f"If that array is the value of a Buffer: {buffer_error()}")
        raise
    finally:
        draws.reset(token)
    if any(pickle.dumps(rng) != state for rng, state in laps.watched.items()):
        refuse()
    return result


def _refuse_generator() -> Never:
    raise NeedsOneValue(
        "Inside scan a generator drew once, so all laps would share its numbers. Use "
        "flux.rand32 or flux.randn32, or draw outside: pass the numbers in xs for each lap to "
        "have its own, or close over them for all to share."
    )


def _in_stretches(body: Body, operands: list[Array]) -> list[Array]:
    """Run a loop of loops. Its gradient keeps the carry of each stretch, and runs that again."""
    scan, (carries, scanned, fixed) = Scan.of(body), body.parted(operands)
    laps = scanned[0].shape[0]
    if laps <= _SHORT:
        return [*scan(*operands).parts]
    size = 1 << laps.bit_length() // 2
    count = (laps - 1) // size  # so that some are always left, whatever the length

    def stretch(carries: list[Array], rows: list[Array]) -> tuple[Operands, Operands]:
        results = scan(*carries, *rows, *fixed).parts
        return results[: body.carried], results[body.carried :]

    cut = [reshape(x[: count * size], (count, size, *x.shape[1:])) for x in scanned]
    carries, heads = loop(stretch, carries, cut)
    lasts, tails = stretch(carries, [x[count * size :] for x in scanned])
    flat = (reshape(x, (count * size, *x.shape[2:])) for x in heads)
    return [*lasts, *map(np.concatenate, zip(flat, tails, strict=True))]


def handed_out(results: Operands) -> list[Array]:
    """A tape may read the plain results again, so the user gets copies of those."""
    is_traced = any(isinstance(x, Box) for x in results)
    return [x if isinstance(x, Box) else (np.array(x) if is_traced else x)[()] for x in results]


def _as_stack(path: str, x: Any) -> Array:
    if type(x) in NUMBERS or not np.ndim(x):
        raise ShapeError(
            f"scan runs along the first axis of each array in xs, but {path} is one number. Turn a "
            "list into an array with np.array, and close over what all laps share."
        )
    return x if isinstance(x, Box) else as_array(unlabelled(x))


def _count_laps(stacks: dict[str, Array], length: int | None) -> int:
    lengths = {x.shape[0] for x in stacks.values()}
    if length is not None:
        if operator.index(length) < 0:
            raise ValueError(f"The length of a scan must be at least 0 but is {length}.")
        lengths.add(int(length))
    if not lengths:
        raise TypeError(
            "scan needs arrays in xs, or else a length. For a counter, pass xs=range(n)."
        )
    if len(lengths) > 1:
        found = [f"{path} has shape {x.shape}" for path, x in stacks.items()]
        found += [] if length is None else [f"length is {length}"]
        raise ShapeError(f"scan needs one number of laps, but {', '.join(found)}.")
    return lengths.pop()  # type: ignore[no-any-return]


def other_structure(firsts: dict[str, Any], lasts: dict[str, Any]) -> TypeError:
    before, after = (", ".join(paths) or "no arrays" for paths in (firsts, lasts))
    return TypeError(
        f"The carry of a loop must keep its structure, but it starts with {before}, and the body "
        f"returns {after}. Start with zeros for what the first lap has no value for."
    )


def _outline(x: Any) -> str:
    if isinstance(x, tuple):
        return f"a tuple of {len(x)}"
    return "one array" if isinstance(x, Box | np.ndarray) else f"a {type(x).__name__}"
