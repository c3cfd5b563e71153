"""A loop in eager code, which is a plan of its own if it is long enough to pay for one."""

import math
from contextlib import closing

import numpy as np

from flux.core.joint import Results
from flux.core.operands import NUMBERS
from flux.core.primitive import Operands
from flux.jit.plan_cache import PlanCache, SiteCaches
from flux.loops.body import Type
from flux.loops.conditional import While
from flux.loops.primitive import Scan
from flux.system.interrupts import uninterrupted

_MANY_CALLS = 1000
"""Of NumPy, which take a few milliseconds. Building a plan takes a hundred times as long."""
_ELEMENTS_A_CALL = 256
"""That take about as long as a call itself."""
_SOME_LAPS = 8
"""Expected of a ``While``. If it proves to be long, a plan takes over from NumPy."""

_caches = SiteCaches(most_sites=8)
"""For each body, and each width that it runs at."""


def run_loop(scan: Scan, args: Operands) -> Results | None:
    """Only shapes and the number of laps decide, so equal calls give equal results."""
    types = [*map(Type.of, args)]
    if (calls := _calls(scan, types)) < _MANY_CALLS:
        if not isinstance(scan, While) or scan.most:
            return None
        start = While.of(scan.body, False, _SOME_LAPS * _MANY_CALLS // calls).value(*args)
        if not start.parts[0]:
            return start
        args = [*start.parts, *args[scan.count :]]
    if (cache := _cache_for(scan, types)) is None:
        return scan.value(*args)
    with closing(cache.recording()) as recording:
        operands = (x if type(x) in NUMBERS else recording.borrow(np.asarray(x)) for x in args)
        nodes = tuple(x.node for x in scan(*operands).parts)
        return Results(uninterrupted(cache.run, recording, nodes, ()))


def _cache_for(scan: Scan, args: list[Type]) -> PlanCache | None:
    widths = tuple(x.shape[-1] for x in scan.lap_types(args) if len(x.shape) > 1)
    return _caches.at((scan.outline, scan.reverse), widths)


def _calls(scan: Scan, args: list[Type]) -> int:
    """Estimate NumPy's time for the loop, in calls on small arrays."""
    types, each = scan.body.types(scan.lap_types(args)), 1
    for slot, (primitive, operands) in scan.body.numbered():
        if isinstance(primitive, Scan):
            each += _calls(primitive, [types[i] for i in operands])
        else:
            each += 1 + math.prod(types[slot].shape) // _ELEMENTS_A_CALL
    return (_SOME_LAPS if isinstance(scan, While) else int(scan.laps(args))) * each
