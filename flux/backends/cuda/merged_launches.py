"""Running small kernels side by side in one launch, as each alone would mostly be waiting.

Only neighbours are bundled, so nothing changes its place in the order and no array lives longer.
"""

from typing import NamedTuple

from flux.backends.gpu.source import FLAG, Call, Hardware, Routine, Task
from flux.compiler.codegen.source import block
from flux.compiler.kernels import C_TYPES
from flux.compiler.program import Home, Launch, Ref
from flux.core.sizes import sizes_in

FEWEST_TASKS = 16
"""In a plan. A shorter one gains more from kernels that others have already built."""

_GROUPS_A_UNIT = 8
_MOST_MEMBERS, _MOST_SOURCES = 64, 16
"""Each source may need 2 KiB of the 48 that a group's memory has."""


class _Member(NamedTuple):
    call: Call
    written: set[Ref]
    tables: set[Ref]
    """Those that it reaches by an index, and so beyond their layouts."""
    writes_input: bool

    def clashes_with(self, other: "_Member") -> bool:
        return any(
            ours.storage is theirs.storage
            and (ours in writer.tables or theirs in reader.tables or _overlap(ours, theirs))
            for writer, reader in ((self, other), (other, self))
            for ours in writer.written
            for theirs in reader.call.refs
        )


def bundled(tasks: list[Task], hardware: Hardware) -> list[Task]:
    if len(tasks) < FEWEST_TASKS or sizes_in(tuple(tasks)):  # what overlaps must be known
        return tasks
    bundles: list[Task | list[_Member]] = []
    for task in tasks:
        member, last = _as_member(task, hardware), bundles[-1] if bundles else None
        if member and isinstance(last, list) and _admits(last, member, hardware):
            last.append(member)
        else:
            bundles.append([member] if member else task)
    return [_joined([m.call for m in each]) if isinstance(each, list) else each for each in bundles]


def _as_member(task: Task, hardware: Hardware) -> _Member | None:
    if not isinstance(task, Call) or task.routine.groups > _GROUPS_A_UNIT * hardware.units:
        return None
    (launch,) = task.steps
    if not isinstance(launch, Launch) or launch.kernel.is_unrolled:
        return None
    partial_results = set(task.refs) - {FLAG, *launch.refs}
    written = {*launch.written, *partial_results}
    tables = launch.refs_of(launch.kernel.tables)
    inputs = {ref for ref in launch.refs if ref.storage.home is Home.INPUT}
    if inputs & written and inputs - written:  # what it reads may be another's target, renamed
        return None
    return _Member(task, written, set(tables), bool(inputs & written))


def _admits(members: list[_Member], new: _Member, hardware: Hardware) -> bool:
    calls = [each.call for each in (*members, new)]
    return (
        new.writes_input == members[0].writes_input  # a write must follow every check
        and len(calls) <= _MOST_MEMBERS
        and len({call.routine.source for call in calls}) <= _MOST_SOURCES
        and sum(len(call.refs) for call in calls) <= hardware.most_operands
        and not any(map(new.clashes_with, members))
    )


def _overlap(a: Ref, b: Ref) -> bool:
    first, second = a.layout.span(), b.layout.span()
    if a.dtype != b.dtype or a == b:
        return True
    if first.stop <= second.start or second.stop <= first.start:
        return False
    # Pieces of one array have its strides, so each lies at a fixed place within every long step.
    for step in {abs(step) for step in a.layout.strides if step}:
        (low, length), (other, other_length) = _within(a, step), _within(b, step)
        if length <= (other - low) % step <= step - other_length:
            return False
    return True


def _within(ref: Ref, period: int) -> tuple[int, int]:
    """Return a start and a length that cover the offsets of ``ref``, modulo ``period``."""
    strides = tuple(step if step % period else 0 for step in ref.layout.strides)
    covered = ref.layout._replace(strides=strides).span()
    return covered.start, len(covered)


def _joined(calls: list[Call]) -> Call:
    """Make each kernel a function, and give each a range of the groups."""
    if len(calls) == 1:
        return calls[0]
    routines = {call.routine.source: call.routine for call in calls}
    names = {source: f"MEMBER({i})" for i, source in enumerate(routines)}
    lines = ["#undef GROUP", "#define GROUP group"]
    for source, routine in routines.items():
        head = f"FUNCTION void {names[source]}(const u32 group, {routine.parameters})"
        lines += block(head, routine.body)
    lines += ["#undef GROUP", "#define GROUP blockIdx.x"]
    refs = list(dict.fromkeys(ref for call in calls for ref in call.refs))
    branches, groups = [], 0
    for call in calls:
        arrays = (f"a{refs.index(ref)}" for ref in call.refs)
        arguments = ", ".join([f"GROUP - {groups}", *arrays, *map(str, call.routine.sizes)])
        groups += call.routine.groups
        branches.append(f"if (GROUP < {groups}) return {names[call.routine.source]}({arguments});")
    parameters = (f"ARRAY({C_TYPES[ref.dtype]}, a{i}, )" for i, ref in enumerate(refs))
    lines += block(f"KERNEL NAME({', '.join(parameters)})", branches)
    steps = tuple(step for call in calls for step in call.steps)
    name = "; ".join(dict.fromkeys(call.name for call in calls))
    return Call(name, Routine("\n".join(lines), groups), tuple(refs), steps)
