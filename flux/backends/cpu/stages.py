"""C for a kernel that holds a whole example in scalars.

As one loop it would not vectorise: neighbouring examples lie far apart, and a single call of the C
library stops a compiler. So a block of examples goes through several loops. Plain ones load, call
and store, vector ones do the arithmetic, and small arrays carry values from one to the next.
"""

from collections import defaultdict

from flux.backends.cpu.source import TASK_WORK, Routine, function, loop, offsets, vector_loop
from flux.compiler.codegen.source import Lines, ceil_div
from flux.compiler.kernels import Kernel
from flux.compiler.statements import Kind, Statement
from flux.core.sizes import least, most

_LANES = 16
_INLINE = {"fabs", "sqrt", "copysign", "floor", "ceil", "trunc", "rint", "uniform"}
_INLINE_IN_F32 = _INLINE | {"exp", "log", "tanh"}

Stage = list[Statement]


def render_stages(kernel: Kernel, most_tasks: int) -> Routine:
    (examples,) = kernel.shape
    lanes = int(min(_LANES, examples))
    blocks = ceil_div(examples, lanes)
    each = ceil_div(blocks, most(1, least(most_tasks, examples * len(kernel.body) // TASK_WORK)))
    # For loops of a constant length, the last block overlaps the one before. One task has both.
    tasks = most(1, ceil_div(blocks - 1, each))
    stop = f"(task < {tasks - 1} ? task * {each} + {each} : {blocks})"
    stages = _stages(kernel.body)
    wanted = {name for stage in stages.values() for name in _borrowed(stage)}
    carried = {s.result: s.c_type for stage in stages.values() for s in stage if s.result in wanted}
    where = offsets(enumerate(kernel.operands), ["(first + lane)"])
    inside = [f"const i64 first = least(round * {lanes}, {examples - lanes});"]
    inside += [f"{c_type} {name}s[{lanes}];" for name, c_type in carried.items()]
    for number, stage in sorted(stages.items()):
        lines = _with_carrying(stage, carried)
        if number % 2:
            inside += vector_loop(lanes, lines, any(s.kind is Kind.CHECK for s in stage))
        else:
            inside += loop("lane", 0, lanes, where, lines)
    return Routine(*function(kernel, loop("round", f"task * {each}", stop, inside)), (tasks,))


def _stages(body: tuple[Statement, ...]) -> dict[int, Stage]:
    """Put each statement in the first stage that it can be in. Odd stages are vector loops."""
    stages: dict[int, Stage] = defaultdict(list)
    stage_of: dict[str, int] = {}
    for statement in body:
        number = max((stage_of.get(name, 0) for name in statement.reads), default=0)
        number += number % 2 != _vectorises(statement)
        stages[number].append(statement)
        stage_of[statement.result] = number
    return stages


def _vectorises(statement: Statement) -> bool:
    inline = _INLINE_IN_F32 if statement.c_type == "f32" else _INLINE
    return statement.kind in (Kind.COMPUTE, Kind.CHECK) and inline.issuperset(statement.calls)


def _borrowed(stage: Stage) -> list[str]:
    """List the values that a stage reads and does not define."""
    own = {statement.result for statement in stage}
    return list(dict.fromkeys(name for s in stage for name in s.reads if name not in own))


def _with_carrying(stage: Stage, carried: dict[str, str]) -> Lines:
    """``carried`` has the type of each value that one stage defines and another reads."""
    taken = [name for name in _borrowed(stage) if name in carried]
    given = [statement.result for statement in stage if statement.result in carried]
    return [
        *(f"const {carried[name]} {name} = {name}s[lane];" for name in taken),
        *map(str, stage),
        *(f"{name}s[lane] = {name};" for name in given),
    ]
