"""From a graph to the steps that the CPU takes, and the C for each."""

import functools
from itertools import chain

from flux.backends.cpu.banded_loops import with_banded_loops
from flux.backends.cpu.bands import Band, CpuStep, with_bands
from flux.backends.cpu.folds import in_parts
from flux.backends.cpu.loops import render_loops
from flux.backends.cpu.products.blocking import tasks_for
from flux.backends.cpu.products.packing import Pack, with_packing
from flux.backends.cpu.products.routines import render_packing, render_product
from flux.backends.cpu.products.summing import with_summing
from flux.backends.cpu.routines.calls import NativeCall, natively
from flux.backends.cpu.source import MOST_TASKS, Routine
from flux.backends.cpu.stages import render_stages
from flux.backends.cpu.toolchain import Target, find_toolchain
from flux.compiler.codegen.lowering import lower
from flux.compiler.graph import Graph
from flux.compiler.kernels import Kernel
from flux.compiler.laps import listing, outermost
from flux.compiler.passes.halves import with_halves_widened
from flux.compiler.program import Launch, LibraryCall, Loop, Ref
from flux.compiler.timings import Timing, bytes_in
from flux.system.cores import thread_count


def schedule(graph: Graph, target: Target) -> tuple[list[CpuStep], list[Ref]]:
    """Return the steps for ``graph``, and where they leave its outputs."""
    steps, outputs = lower(with_halves_widened(graph), prepare=with_halves_widened)
    steps = [with_summing(step, graph.allows_coarse and target.has_pairs) for step in steps]
    packed = with_packing(steps, target, tasks_for(threads := thread_count()))
    banded = with_bands(with_banded_loops(packed, threads))
    cut = (in_parts(step) if isinstance(step, Launch) else [step] for step in banded)
    flat = chain.from_iterable(cut)
    return [natively(s) if isinstance(s, LibraryCall) else s for s in flat], outputs


def routines_of(step: CpuStep, target: Target) -> list[Routine]:
    """Return one routine, or for a band one for each member, or for a library call none."""
    if isinstance(step, Band):
        return [_render(chunk.launch.kernel, target, 1) for chunk in step.chunks]
    if isinstance(step, NativeCall):
        return [step.routine]
    if isinstance(step, Pack):
        return [render_packing(step.product, step.tile)]
    if not isinstance(step, Launch):
        return []
    most_tasks = tasks_for(thread_count()) if step.kernel.product else MOST_TASKS
    return [_render(step.kernel, target, most_tasks)]


def timing_of(steps: list[CpuStep], seconds: float) -> Timing:
    """Describe one step, or a whole loop."""
    step, inside = steps[0], steps[1:-1]
    if isinstance(step, Loop):
        parts = [timing_of(inside[unit.start : unit.stop], 0) for unit in outermost(inside)]
        return Timing.of_loop(step, parts, seconds)
    if isinstance(step, Band) and step.loop:
        return Timing.of_loop(step.loop, [Timing.of([each], 0) for each in step.launches], seconds)
    if isinstance(step, NativeCall):
        return Timing.of([step.call], seconds)
    if isinstance(step, Pack):
        return Timing(step.name, step.node, seconds, 0, 2 * bytes_in(step.refs[:1]))
    return Timing.of(step.launches if isinstance(step, Band) else [step], seconds)


@functools.lru_cache(maxsize=4096)
def _render(kernel: Kernel, target: Target, most_tasks: int) -> Routine:
    if kernel.product:
        return render_product(kernel, target, most_tasks)
    if kernel.is_unrolled:
        return render_stages(kernel, most_tasks)
    return render_loops(kernel, most_tasks)


def describe(graph: Graph) -> list[tuple[str, str | None]]:
    toolchain = find_toolchain()
    target = toolchain.target if toolchain else Target()

    def source_of(step: CpuStep) -> str | None:
        functions = (routine.function or routine.driver for routine in routines_of(step, target))
        return "\n\n".join(f.source for f in functions if f) or None

    return listing(schedule(graph, target)[0], source_of)
