"""One step of each method. A step of length zero is valid, and changes nothing."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from flux.core.primitive import total
from flux.core.sizes import is_fixed
from flux.ops.elementwise import cast, where
from flux.ops.shapes import on_diagonal, reshape
from flux.tracker.forward import with_tangents
from flux.tracker.vmap import Batch
from flux.tree.leaves import Array

Field = Callable[[Array, Array], Array]
"""Takes the time and the state, as one real array, and returns the state's slope."""

_FEW = 4
"""Entries of a state, which are too few to fill a vector register."""


class Stepped(NamedTuple):
    y: Array
    error: Array
    extras: Sequence[Array] = ()
    """For a method that interpolates: the slope at the end, and then the step's ``bulge``."""


class Method(NamedTuple):
    """An adaptive method, whose error grows with the fifth power of the step."""

    step: Callable[[Field, Array, Array, Array, Sequence[Array]], Stepped]
    """Takes the field, the time, the state, the step's length, and the last step's extras."""
    most_growth: float
    """Of one step over the one before."""
    is_explicit: bool
    """Then it interpolates, and any other ends a step on each time that is asked for."""


def rk4(f: Field, t: Array, y: Array, h: Array) -> Array:
    dt = cast(h, y.dtype)
    k1 = f(t, y)
    k2 = f(t + h / 2, y + dt / 2 * k1)
    k3 = f(t + h / 2, y + dt / 2 * k2)
    k4 = f(t + h, y + dt * k3)
    return y + dt / 6 * (k1 + 2 * (k2 + k3) + k4)


def interpolated(part: Array, before: Array, after: Array, bulge: Sequence[Array]) -> Array:
    """Return the state so far through a step: a straight line, plus a quartic between its ends."""
    a, b, c = bulge
    return (1 - part) * before + part * (after + (1 - part) * (a + part * (b + part * c)))


def finite(x: Array) -> Array:
    return where(np.isfinite(x), x, 0)


def _combined(weights: Sequence[float], slopes: Sequence[Array]) -> Array:
    return total(k if w == 1 else w * k for w, k in zip(weights, slopes, strict=True))


# Tsitouras, "Runge-Kutta pairs of order 5(4) satisfying only the first column simplifying
# assumption", 2011.
# fmt: off
_TSIT5_TIMES = 0.161, 0.327, 0.9, 0.9800255409045097, 1.0, 1.0
_TSIT5_STAGES = (
    (0.161,),
    (-0.008480655492356989, 0.335480655492357),
    (2.8971530571054935, -6.359448489975075, 4.3622954328695815),
    (5.325864828439257, -11.748883564062828, 7.4955393428898365, -0.09249506636175525),
    (5.86145544294642, -12.92096931784711, 8.159367898576159, -0.071584973281401,
     -0.028269050394068383),
    (0.09646076681806523, 0.01, 0.4798896504144996, 1.379008574103742, -3.290069515436081,
     2.324710524099774),
)
_TSIT5_ERROR = (
    0.0017800110522257773, 0.0008164344596567463, -0.007880878010261994, 0.1447110071732629,
    -0.5823571654525552, 0.45808210592918686, -1 / 66,
)
_TSIT5_QUARTIC = (
    -1.0530884977290216, 0.1017, 2.490627285651253, -16.548102889244902, 47.37952196281928,
    -34.87065786149661, 2.5,
)
# fmt: on


def _tsit5(f: Field, t: Array, y: Array, h: Array, extras: Sequence[Array]) -> Stepped:
    dt, slopes = cast(h, y.dtype), [extras[0]]
    if is_fixed(y.shape) and 1 < math.prod(y.shape) <= _FEW:
        dt = where(y == y, dt, np.nan)  # unlike a broadcast, this leaves vmap no short inner loops
    for part, weights in zip(_TSIT5_TIMES, _TSIT5_STAGES, strict=True):
        change = dt * _combined(weights, slopes)
        slopes.append(f(t + part * h, new := y + change))
    first, last = dt * slopes[0] - change, dt * slopes[-1] - change
    quartic = dt * _combined(_TSIT5_QUARTIC, slopes)
    extras = slopes[-1], first, quartic - first - last, -quartic
    return Stepped(new, dt * _combined(_TSIT5_ERROR, slopes), extras)


# Steinebach, "Construction of Rosenbrock-Wanner method Rodas5P and numerical benchmarks within the
# Julia Differential Equations package", 2023. Each row is a stage after the first.
# fmt: off
_GAMMA = 0.21193756319429014
_RODAS_TIMES = (
    0.6358126895828704, 0.4095798393397535, 0.9769306725060716, 0.4288403609558664, 1.0, 1.0, 1.0,
)
_RODAS_DRIFTS = (
    -0.42387512638858027, -0.3384627126235924, 1.8046452872882734, 2.325825639765069, 0, 0, 0,
)
_RODAS_SIXTH = (
    -7.502846399306121, 2.561846144803919, -11.627539656261098, -0.18268767659942256,
    0.030198172008377946,
)
_RODAS_STAGES = (
    (3.0,),
    (2.849394379747939, 0.45842242204463923),
    (-6.954028509809101, 2.489845061869568, -10.358996098473584),
    (2.8029986275628964, 0.5072464736228206, -0.3988312541770524, -0.04721187230404641),
    _RODAS_SIXTH,
    (*_RODAS_SIXTH, 1),
    (*_RODAS_SIXTH, 1, 1),
)
_RODAS_COUPLINGS = (
    (-14.155112264123755,),
    (-17.97296035885952, -2.859693295451294),
    (147.12150275711716, -1.41221402718213, 71.68940251302358),
    (165.43517024871676, -0.4592823456491126, 42.90938336958603, -5.961986721573306),
    (24.854864614690072, -3.0009227002832186, 47.4931110020768, 5.5814197821558125,
     -0.6610691825249471),
    (30.91273214028599, -3.1208243349937974, 77.79954646070892, 34.28646028294783,
     -19.097331116725623, -28.087943162872662),
    (37.80277123390563, -3.2571969029072276, 112.26918849496327, 66.9347231244047,
     -40.06618937091002, -54.66780262877968, -9.48861652309627),
)
# fmt: on


def _rodas5p(f: Field, t: Array, y: Array, h: Array, extras: Sequence[Array]) -> Stepped:
    """A Rosenbrock method: implicit, but with one matrix for all stages and no iteration."""
    dt, size = cast(h, y.dtype), math.prod(y.shape)
    identity = cast(on_diagonal(y, size), y.dtype)
    (slope,), (drift,) = with_tangents(lambda x: [f(*x)], [t, y], {0: np.ones_like(t)})
    # At a square root of zero they are infinite. Without them the step is explicit, and short.
    drift, jacobian = None if drift is None else finite(drift), finite(_jacobian(f, t, y, identity))
    inverse = _GAMMA * np.linalg.inv(identity - _GAMMA * dt * jacobian)

    def solved(slope: Array, weight: float) -> Array:
        slope = slope + weight * dt * drift if weight and drift is not None else slope
        return reshape(inverse @ reshape(slope, (size,)), y.shape)

    stages = [solved(slope, _GAMMA)]
    rows = zip(_RODAS_TIMES, _RODAS_DRIFTS, _RODAS_STAGES, _RODAS_COUPLINGS, strict=True)
    for part, weight, weights, couplings in rows:
        new = y + dt * _combined(weights, stages)
        stages.append(solved(f(t + part * h, new) + _combined(couplings, stages), weight))
    return Stepped(new + dt * stages[-1], dt * stages[-1])


def _jacobian(f: Field, t: Array, y: Array, identity: Array) -> Array:
    batch = Batch(identity.shape[0])
    direction = reshape(batch.box(identity), y.shape)
    _, (change,) = with_tangents(lambda x: [f(t, *x)], [y], {0: direction})
    return 0 * identity if change is None else reshape(batch.stacked(change), identity.shape).T


ADAPTIVE = {
    "tsit5": Method(_tsit5, most_growth=10, is_explicit=True),
    "stiff": Method(_rodas5p, most_growth=6, is_explicit=False),
}
