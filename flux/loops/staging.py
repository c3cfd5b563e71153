"""Running a function of the library's own from a record, so that its loops are traced only once."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from flux.core.box import Box
from flux.core.primitive import Operands
from flux.loops.body import Body, Type
from flux.loops.derivative import Source
from flux.loops.tracing import BodyTrace, Role
from flux.tree.leaves import Array

Stage = Callable[..., Sequence[Array]]
"""Takes some settings and then a list of arrays. It may look only at their shapes and dtypes."""


@np.errstate(all="ignore")  # as in a kernel
def staged(f: Stage, settings: tuple[Hashable, ...], args: Operands) -> list[Array]:
    """Return ``f(*settings, args)``. Its Python runs once for each set of settings and types."""
    body, sources = _recorded(f, settings, tuple(map(Type.of, args)))
    like = next((x for x in args if isinstance(x, Box)), None)
    return body.replay([args[x.position] if type(x) is Source else x for x in sources], like)


@functools.lru_cache(maxsize=256)
def _recorded(
    f: Stage, settings: tuple[Hashable, ...], types: tuple[Type, ...]
) -> tuple[Body, list[Any]]:
    with BodyTrace() as trace:
        args = [trace.input(Role.FIXED, x, Source("operand", i)) for i, x in enumerate(types)]
        return trace.finish(f(*settings, args))
