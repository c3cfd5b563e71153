"""From a graph to what a GPU does, in order."""

import math
from collections.abc import Iterator

import numpy as np

from flux.backends.gpu.driver import Driver
from flux.backends.gpu.extra_ops import claim_kernels, scatter_kernels, spelt_out
from flux.backends.gpu.float16 import without_halves
from flux.backends.gpu.loops import Style, render
from flux.backends.gpu.source import FLAG, Call, Hardware, Task, needs_wide_offsets
from flux.compiler.codegen.lowering import lower
from flux.compiler.graph import Graph, name_of
from flux.compiler.laps import with_lifetimes
from flux.compiler.passes.fusion import MOST_NODES
from flux.compiler.passes.halves import signature_of
from flux.compiler.program import EndLoop, Home, Launch, Loop, MatrixProduct, Ref, Step
from flux.core.sizes import present
from flux.errors import DeviceError

_FEW_OPERANDS, _FEW_ELEMENTS, _FEW_STEPS = 8, 4096, 2


def schedule(graph: Graph, device: Driver) -> tuple[list[Task], list[Ref]]:
    """Return the tasks for ``graph``, and where they leave its outputs."""
    if not device.hardware.has_float64:
        _refuse_doubles(graph, device.name)
    tasks, outputs = _lowered(spelt_out(without_halves(graph)), device, MOST_NODES)
    return with_lifetimes(device.arranged(tasks)), outputs


def lacks_float64(device: str, subject: str) -> DeviceError:
    return DeviceError(
        f"This {device} device has no float64, which {subject} needs here. Convert the arrays "
        "with flux.f32 or .astype(np.float32), or bring them to the host with flux.cpu."
    )


def _refuse_doubles(graph: Graph, device: str) -> None:
    """Only Python's numbers may be float64. They arrive as the float32 that NumPy would use."""
    for node in graph.nodes:
        is_number = node.weak and node not in graph.outputs
        if not is_number and np.float64 in (node.dtype, *signature_of(node)):
            raise lacks_float64(device, name_of(node) if node.args else "an array")


def _lowered(graph: Graph, device: Driver, most_nodes: int) -> tuple[list[Task], list[Ref]]:
    """Fuse less and less, until the parameters of every kernel fit."""
    hardware = device.hardware
    program = lower(
        graph,
        False,
        hardware.most_operands,
        most_nodes,
        lambda body: spelt_out(without_halves(body)),
    )
    steps = [
        each for step in program.steps for each in _expanded(step, device, graph.allows_coarse)
    ]
    checks = any(isinstance(step, Launch) and step.kernel.has_checks for step in steps)
    tasks: list[Task] = []
    for step in steps:
        if isinstance(step, Launch):
            tasks += _calls(step, hardware, checks, is_eager=len(program.steps) <= _FEW_STEPS)
        else:
            tasks.append(step)
    too_long = [task for task in tasks if isinstance(task, Call) and not hardware.fits(task)]
    if too_long and most_nodes == 1:
        raise DeviceError(
            f"{too_long[0].name} has more operands than the {device.name} device can pass to a "
            "kernel. Bring them to the host with flux.cpu, and move the result back with flux.gpu."
        )
    return _lowered(graph, device, most_nodes // 2) if too_long else (tasks, program.outputs)


def _expanded(step: Step, device: Driver, allows_coarse: bool) -> list[Launch | Task]:
    if isinstance(step, Loop | EndLoop):
        return [step]
    if isinstance(step, MatrixProduct):
        return device.multiply(step._replace(is_coarse=allows_coarse))
    if isinstance(step, Launch):
        return [*(claim_kernels(step) or [step])]
    if 0 in step.refs[-1].layout.shape:
        return []
    if launches := scatter_kernels(step):
        return [*launches]
    if function := device.library_function(step.node):
        return [step._replace(function=function)]
    name = step.name
    if step.node:
        wrapped = getattr(step.node.primitive, "function", None)
        name = getattr(wrapped, "__name__", name_of(step.node))
    dtypes = " and ".join(dict.fromkeys(ref.dtype.name for ref in step.refs[:-1]))
    raise DeviceError(
        f"The {device.name} device lacks {name} for {dtypes}. Bring its operands to the host "
        "with flux.cpu, and move the result back with flux.gpu."
    )


def _calls(launch: Launch, hardware: Hardware, checks: bool, is_eager: bool) -> Iterator[Call]:
    kernel, refs = launch.kernel, launch.refs
    if kernel.scatters and launch.target.dtype.itemsize == 8 and not hardware.has_wide_atomics:
        raise DeviceError(
            "This device cannot scatter 64-bit numbers. Use float32 or int32, or bring the "
            "operands to the host with flux.cpu."
        )
    stored = [ref.storage for ref in launch.written]
    writes_input = any(storage.home is Home.INPUT for storage in stored)
    # Constant sizes pay only in a long kernel, and eager code meets new shapes all the time.
    is_short = is_eager or present(math.prod(kernel.shape)) <= _FEW_ELEMENTS
    # Each operand may need a stride for every axis, and each axis a length and a divisor.
    most_sizes = (len(kernel.operands) + 3) * (len(kernel.shape) + 2)
    has_room = 8 * most_sizes + (len(refs) + 2) * hardware.array_bytes <= hardware.parameter_bytes
    style = Style(
        hardware,
        is_general=is_short and has_room and len(refs) <= _FEW_OPERANDS,
        is_gated=checks and writes_input,
        may_alias=writes_input or sum(ref.storage in stored for ref in refs) > len(set(stored)),
        is_wide=needs_wide_offsets(refs),
    )
    routine, second_phase = render(kernel, style)
    flag = (FLAG,) if kernel.has_checks or style.is_gated else ()
    if second_phase is None:
        yield Call(launch.name, routine, (*flag, *refs), (launch,))
        return
    dtype = second_phase.operands[0].dtype
    assert dtype is not None
    parts = Ref.fresh(Home.TEMPORARY, second_phase.shape, dtype)
    yield Call(launch.name, routine, (*flag, *refs, parts), (launch,))
    routine, _ = render(second_phase, style._replace(is_general=has_room), may_split=False)
    refs = parts, launch.target
    joining = Launch(f"second phase of {launch.name}", second_phase, refs, launch.node)
    yield Call(joining.name, routine, refs, (joining,))
