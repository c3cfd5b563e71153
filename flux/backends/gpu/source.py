"""The text of a GPU kernel, and what it takes to launch one."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from flux.compiler.codegen.source import named, template
from flux.compiler.program import EndLoop, Home, LibraryCall, Loop, MatrixProduct, Ref, Step

THREADS = 256
"""In every group. All GPUs allow so many, and some no more."""

_NARROW = 2**31 - 2**24
"""Elements that 32-bit offsets can count, with room for a last group that overshoots."""

FLAG = Ref.fresh(Home.NUMBER, (), np.dtype(np.int32), ordinal=-1)
"""A failed check sets it, nothing clears it during a run, and no input is written once it is."""


class Hardware(NamedTuple):
    """What the shape of a kernel depends on."""

    units: int
    """Processors that each run several groups at once."""
    has_float64: bool = True
    parameter_bytes: int = 4096
    """The most that one kernel may be passed."""
    array_bytes: int = 8
    """That an array takes of those."""
    has_wide_atomics: bool = True

    def fits(self, call: "Call") -> bool:
        passed = len(call.refs) * self.array_bytes + len(call.routine.sizes) * 8
        return passed <= self.parameter_bytes

    @property
    def most_operands(self) -> int:
        """That fit among a kernel's parameters, beside the flag."""
        return self.parameter_bytes // self.array_bytes - 1

    @property
    def threads(self) -> int:
        """How many it takes to keep the device busy."""
        return 2048 * self.units


class Routine(NamedTuple):
    """A kernel named ``NAME``. It takes arrays and then ``sizes``, each an i64."""

    source: str
    groups: int
    sizes: tuple[int, ...] = ()
    parameters: str = ""
    body: tuple[str, ...] = ()
    """With ``parameters``: the parts of a generated source, for a launch that merges several."""


class Call(NamedTuple):
    """One launch, with a ref for each of its routine's arrays."""

    name: str
    routine: Routine
    refs: tuple[Ref, ...]
    steps: tuple[Step, ...] = ()
    """What it carries out, for ``profile``."""


Task = Call | MatrixProduct | LibraryCall | Loop | EndLoop
"""A kernel of ours, work for the device's libraries, or one end of some tasks to repeat."""


def needs_wide_offsets(refs: Iterable[Ref]) -> bool:
    for shape, strides, _ in (ref.layout for ref in refs):
        reach = sum((size - 1) * abs(step) for size, step in zip(shape, strides, strict=True))
        if reach >= _NARROW or math.prod(shape) > _NARROW:
            return True
    return False


def module(dialect: str, sources: dict[str, str]) -> str:
    """Return one file that defines each of ``sources`` under its name."""
    kernels = (named("NAME", name, source) for name, source in sources.items())
    return "\n".join(
        [dialect, template("prelude.h", __file__), template("../halves.h", __file__), *kernels, ""]
    )
