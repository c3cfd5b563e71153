"""``odeint``: the solution of an initial value problem, at the times that are asked for."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from flux.core.box import Box, is_differentiated, widest_float
from flux.core.operands import as_array
from flux.core.primitive import DType
from flux.dtypes import kind_of
from flux.errors import ShapeError, require_count
from flux.loops.body import Body, Type
from flux.loops.scan import handed_out
from flux.loops.staging import staged
from flux.loops.tracing import BodyTrace, Role
from flux.loops.trees import leaves_of
from flux.ops.elementwise import cast
from flux.solvers.equations import called
from flux.solvers.ode.methods import ADAPTIVE
from flux.solvers.ode.states import Packing, as_one_array
from flux.solvers.ode.stepping import solve_adaptively, solve_evenly
from flux.tree.leaves import Array, Tree, briefly


def odeint(
    f: Callable[..., Tree],
    y0: Tree,
    ts: Any,
    *args: Any,
    method: str = "tsit5",
    rtol: float = 1e-6,
    atol: Any = 1e-8,
    max_steps: int = 100_000,
    dt: float | None = None,
) -> Tree:
    """Solve ``y' = f(t, y, *args)`` from ``y0`` at ``ts[0]``. Return ``y`` at each of ``ts``.

    ``y0`` is an array or a tree of them, and each array of the result has a new first axis for the
    times. ``"tsit5"`` and ``"stiff"`` choose their steps to keep the error of each within
    ``atol + rtol * abs(y)``, and raise ``SolverError`` if they diverge or need over ``max_steps``.
    ``"rk4"`` takes one step from each time to the next, or equal ones. No step exceeds ``dt``.

    The Python of ``f`` runs once, as in ``scan``. Gradients reach ``y0``, ``ts``, ``args`` and all
    that ``f`` closes over, in memory that does not grow with the steps.
    """
    if not callable(f):
        raise TypeError(f"odeint takes a function f(t, y) first, not a {type(f).__name__}.")
    _check_method(method, dt)
    ts = _as_times(ts)
    packing = Packing(y0, _widest(ts, *leaves_of(y0, "").values()))
    field, fixed = _recorded(f, packing, args)
    y, ts = packing.first, cast(ts, _widest(packing.first, ts, *fixed))
    if method == "rk4":
        (ys,) = staged(solve_evenly, (field, dt is not None), [y, ts, float(dt or 0), *fixed])
    else:
        longest, most = float(dt or math.inf), require_count("max_steps", max_steps)
        limits = *_tolerances(rtol, atol, packing), most, longest
        moves = [is_differentiated(y) or is_differentiated(ts), *map(is_differentiated, fixed)]
        tracked = tuple(i for i, each in enumerate(moves) if each)
        (ys,) = staged(
            solve_adaptively, (ADAPTIVE[method], field, tracked), [y, ts, *limits, *fixed]
        )
    return packing.tree_of(*handed_out([ys]))


def _recorded(f: Callable[..., Tree], packing: Packing, args: Any) -> tuple[Body, list[Array]]:
    """Return ``f`` as steps on the time and the packed state, and what else it reads."""
    with BodyTrace() as trace:
        t = trace.input(Role.CARRIED, Type((), packing.dtype), None)
        y = packing.tree_of(trace.carry(packing.first))
        body, operands = trace.finish([packing.slope(called(f, t, y, *args))])
    return body, operands[2:]


def _check_method(method: str, dt: float | None) -> None:
    if method not in (*ADAPTIVE, "rk4"):
        raise ValueError(
            f"The method of odeint is 'tsit5', 'stiff' or 'rk4', not {briefly(method)}. Use "
            "'tsit5' for SciPy's RK45 or dopri5, and 'stiff' for Radau, BDF or LSODA."
        )
    if dt is not None and not dt > 0:
        raise ValueError(f"dt must be above 0, also when ts falls, but is {dt}.")


def _as_times(ts: Any) -> Array:
    ts = as_one_array(ts) if isinstance(ts, list | tuple) else as_array(ts)
    if kind_of(ts.dtype) not in "iuf":
        raise TypeError(f"ts must be real numbers, but its dtype is {ts.dtype}.")
    if ts.ndim != 1 or ts.shape[0] == 0:
        raise ShapeError(
            f"ts must list the time of y0 and then the others, but its shape is {ts.shape}. The "
            "order is odeint(f, y0, ts). For the state at one time T, pass [0, T] and take [-1]."
        )
    return ts


def _tolerances(rtol: float, atol: Any, packing: Packing) -> tuple[float, Array]:
    is_number = isinstance(atol, int | float | np.number)
    atol = float(atol) if is_number else packing.tolerance(atol)
    least = atol if is_number else np.min(atol)
    if not (0 <= rtol < math.inf and 0 <= least < math.inf and rtol + least > 0):
        raise ValueError(
            f"rtol and atol must be finite, at least 0 and not both 0, but are {rtol} and {least}."
        )
    if 0 < rtol < (finest := np.finfo(packing.dtype).eps / 2):
        wider = ", or pass y0 and the model in float64" * (packing.dtype != np.float64)
        raise ValueError(
            f"rtol={rtol} is finer than {packing.dtype} can hold. Make it at least "
            f"{2 * finest:.0e}{wider}."
        )
    return float(rtol), atol


def _widest(*arrays: Array) -> DType:
    """Times are float64 whatever the state is, so that short steps still count late in a solve."""
    return widest_float(next((x for x in arrays if isinstance(x, Box) and x.device != "cpu"), None))
