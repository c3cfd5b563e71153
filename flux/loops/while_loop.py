"""``while_loop``: a function of one lap, repeated for as long as a condition holds."""

from collections.abc import Callable
from functools import partial
from typing import Any, Never

import numpy as np

from flux.core.box import Box
from flux.core.operands import as_array
from flux.core.randomness import Draws
from flux.errors import LostGradientError, NeedsOneValue, ShapeError
from flux.loops.carries import as_carried, steadied
from flux.loops.conditional import While
from flux.loops.scan import called_once, handed_out, other_structure
from flux.loops.tracing import BodyTrace
from flux.loops.trees import leaves_of, with_leaves
from flux.ops.shapes import reshape
from flux.tree.leaves import Array, Tree, briefly, is_array


def while_loop(condition: Callable[[Tree], Any], body: Callable[[Tree], Tree], state: Tree) -> Tree:
    """Repeat ``state = body(state)`` for as long as ``condition(state)``, and return ``state``.

    The state is a tree of arrays, and both functions may close over models. The Python of ``body``
    runs once, on arrays that stand for those of any lap, and what it did is repeated as a native
    loop. A gradient runs that loop again, in memory that does not grow with the laps.
    """
    for f in condition, body:
        if not callable(f):
            raise TypeError(
                f"while_loop takes two functions of the state, and then the state, but got a "
                f"{type(f).__name__} in the place of a function."
            )
    firsts = {path: as_carried(x) for path, x in leaves_of(state, "state").items()}
    first = with_leaves(state, "state", firsts)
    begins = _as_flag(called_for_all_laps(condition, first, one=partial(np.ones, ())))
    with BodyTrace() as trace:
        one = partial(np.ones, (), like=trace.carry(begins))
        given = with_leaves(state, "state", {path: trace.carry(x) for path, x in firsts.items()})
        state = called_for_all_laps(body, given, one=one)
        lasts = leaves_of(state, "state")
        if firsts.keys() != lasts.keys():
            raise other_structure(firsts, lasts)
        goes_on = _as_flag(called_for_all_laps(condition, state, one=one))
        lap, operands = trace.finish([goes_on, *map(lasts.get, firsts)])
    if not any(slot < lap.carried for slot in lap.needed(lap.outputs[:1])) and begins is _TRUE:
        raise ValueError(
            "The condition of this while_loop holds and does not depend on the state, so the loop "
            "would never end. Compute it from its argument, or use flux.scan with a length."
        )
    lap, operands = steadied(lap, operands, ["the condition", *firsts])
    _, *results = handed_out(While.of(lap)(*operands).parts)
    return with_leaves(state, "state", dict(zip(firsts, results, strict=True)))


def _refuse_hook(_: Any) -> Never:
    # A solver differentiates its function in directions too, and those pass over a hook.
    raise LostGradientError(
        "flux.hook does not work inside a solver's function, whose derivatives the solver also "
        "uses for itself. Hook the arguments before the solver's call, or the result after it."
    )


def called_for_all_laps(
    f: Callable[..., Tree], *args: Tree, one: Callable[[Any], Array] = _refuse_hook
) -> Tree:
    """Call the user's function once for a number of laps that is not known."""
    return called_once(f, args, Draws(1, _refuse_draw, {}, one), _refuse_draw)


def _refuse_draw(*_: Any) -> Never:
    raise NeedsOneValue(
        "Random numbers cannot be drawn in a while_loop or a solver, since the number of laps is "
        "not known. Put Dropout in flux.testmode, draw beforehand and pick each lap's numbers with "
        "flux.gather, or use flux.scan."
    )


_TRUE, _FALSE = np.broadcast_to(True, ()), np.broadcast_to(False, ())


def _as_flag(x: Any) -> Array:
    if isinstance(x, bool | np.bool_):
        return _TRUE if x else _FALSE
    if not is_array(x) or x.dtype != bool:
        found = f"an array of {x.dtype}" if is_array(x) else briefly(x)
        raise TypeError(
            f"The condition of a while_loop must return true or false, but returned {found}. "
            "Compare it with something, as in n > 0."
        )
    if x.size != 1:
        raise ShapeError(
            f"The condition of a while_loop must return one truth value, but its shape is "
            f"{x.shape}. Use np.any or np.all, or flux.vmap for a loop on each example."
        )
    return reshape(x if isinstance(x, Box) else as_array(x), ())
