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


def staged(f: Stage, settings: tuple[Hashable, ...], args: Operands) -> list[Array]:
    """Return ``f(*settings, args)``. Its Python runs once for each set of settings and types."""
    record = _recorded(f, settings, tuple(map(Type.of, args)))
    box = next((x for x in args if isinstance(x, Box)), None)
    return [*(record(*args) if box is None else box.trace_.call_staged(record, args))]


class _Record:
    def __init__(self, body: Body, sources: list[Any]) -> None:
        self.body, self.sources = body, sources

    @np.errstate(all="ignore")  # as in a kernel
    def __call__(self, *args: Array) -> list[Array]:
        inputs = [args[x.position] if type(x) is Source else x for x in self.sources]
        return self.body.replay(inputs, next((x for x in args if isinstance(x, Box)), None))


@functools.lru_cache(maxsize=256)
def _recorded(f: Stage, settings: tuple[Hashable, ...], types: tuple[Type, ...]) -> _Record:
    with BodyTrace() as trace:
        args = [trace.input(Role.FIXED, x, Source("operand", i)) for i, x in enumerate(types)]
        return _Record(*trace.finish(f(*settings, args)))
