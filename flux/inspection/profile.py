"""``profile``: where the time of a compiled call goes."""

import linecache
import textwrap
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flux.compiler.graph import written_ordinals
from flux.compiler.recording import twin_of
from flux.compiler.timings import Timing
from flux.inspection.dry_run import dry_run
from flux.inspection.source_lines import Attributing, Origin, calling_line
from flux.jit.plan_cache import Plan, PlanCache
from flux.tracker.gradients import Function
from flux.tree.leaves import Array

_FEWEST_RUNS, _MOST_RUNS = 3, 50
_ENOUGH_SECONDS = 0.5
_OPERATIONS_WIDTH = 32


@dataclass(frozen=True)
class ProfiledKernel:
    """All the launches of one kernel on behalf of one source line."""

    name: str
    calls: int
    seconds: float
    flops: int
    """Floating-point operations in matrix products and convolutions."""
    nbytes: int
    """Bytes read and written."""
    file: str
    line: int
    layer: str
    """The built-in layer that the line called, if any."""
    phase: str
    """``"forward"``, ``"backward"``, ``"update"``, or ``"recompute"`` for a ``checkpoint``."""


@dataclass(frozen=True, repr=False)
class Profile:
    """The kernels of a compiled call, slowest first. Print it for a table."""

    kernels: tuple[ProfiledKernel, ...]

    @property
    def seconds(self) -> float:
        """The time of all kernels together."""
        return sum(kernel.seconds for kernel in self.kernels)

    def __repr__(self) -> str:
        head = "ms", "share", "calls", "GFLOP/s", "GB/s", "kernel", "phase", "source"
        rows = [head, *(_cells(kernel, self.seconds) for kernel in self.kernels)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        row_format = "  ".join(f"{{:{'>' if i < 5 else '<'}{n}}}" for i, n in enumerate(widths))
        calls = sum(kernel.calls for kernel in self.kernels)
        total = f"{1e3 * self.seconds:.3f} ms in {calls} call{'' if calls == 1 else 's'} of kernels"
        return "\n".join([*(row_format.format(*row).rstrip() for row in rows), total])


def profile(f: Function, *args: Any, **kwargs: Any) -> Profile:
    """Time each kernel of ``compile(f)(*args)``, and find the source line that it stands for.

    For a training step, call ``profile(train_step, loss, model, batch, opt)``. As with
    ``explain``, the Python of ``f`` runs once, and its arguments are left as they were. A time is
    the median of several runs of the whole plan, and leaves out the time spent in Python.
    """
    dry_run(cache := _Stopwatch(), f, args, kwargs, Attributing)
    groups: defaultdict[tuple[str, Origin], list[Timing]] = defaultdict(list)
    origin = calling_line()
    for timing in cache.timings:
        origin = (timing.node and timing.node.origin) or origin  # a copy has its neighbour's
        groups[timing.name, origin].append(timing)
    kernels = (_summed(group, origin) for (_, origin), group in groups.items())
    return Profile(tuple(sorted(kernels, key=lambda kernel: -kernel.seconds)))


class _Stopwatch(PlanCache):
    def __init__(self) -> None:
        super().__init__()
        self.timings: list[Timing] = []

    def execute(self, plan: Plan, arrays: list[Array], numbers: list[float]) -> list[Array]:
        executable: Any = plan.executable
        if executable is None:
            raise RuntimeError(
                "Without a C compiler there are no kernels to profile. Install gcc or clang, or "
                "run: pip install 'flux-nn[cc]'"
            )
        inputs, given = plan.inputs(arrays, numbers)
        written = set(written_ordinals(plan.graph.writes))
        outputs = plan.run(arrays, numbers)  # this raises if a check fails
        runs: list[list[Timing]] = []
        end = time.perf_counter() + _ENOUGH_SECONDS
        while len(runs) < (_MOST_RUNS if time.perf_counter() < end else _FEWEST_RUNS):
            copies = [twin_of(x) if i in written else x for i, x in enumerate(inputs)]
            runs.append(executable.time_steps(copies, given))
        for samples in zip(*runs, strict=True):
            median = float(np.median([sample.seconds for sample in samples]))
            self.timings.append(samples[0]._replace(seconds=median))
        return outputs


def _summed(timings: list[Timing], origin: Origin) -> ProfiledKernel:
    names, _, seconds, flops, nbytes = zip(*timings, strict=True)
    return ProfiledKernel(names[0], len(names), sum(seconds), sum(flops), sum(nbytes), *origin)


def _cells(kernel: ProfiledKernel, total: float) -> tuple[str, ...]:
    seconds = max(kernel.seconds, 1e-9)
    operations, over, shape = kernel.name.partition(" over ")
    text = kernel.layer or linecache.getline(kernel.file, kernel.line).strip()
    is_shown = kernel.phase != "update"  # its line is only the step's own
    return (
        f"{1e3 * seconds:.3f}",
        f"{seconds / max(total, seconds):.0%}",
        str(kernel.calls),
        f"{kernel.flops / seconds / 1e9:.1f}" if kernel.flops else "",
        "" if kernel.flops else f"{kernel.nbytes / seconds / 1e9:.1f}",
        textwrap.shorten(operations, _OPERATIONS_WIDTH, placeholder=" …") + over + shape,
        kernel.phase,
        f"{Path(kernel.file).name}:{kernel.line}  {text if is_shown else ''}",
    )
