"""The step that runs a routine over a stack of lanes or matrices, and the C around its body.

A body may ``goto decline``, as at a pivot that rounding could make zero. NumPy then makes the whole
call after all, so that such results and errors are exactly its own.
"""

import math
from typing import NamedTuple

import numpy as np

from flux.backends.cpu.building import Function
from flux.backends.cpu.routines.bodies import Body, body_for
from flux.backends.cpu.source import MOST_TASKS, TASK_WORK, Routine, loop
from flux.compiler.codegen.source import (
    Lines,
    block,
    ceil_div,
    offset,
    unravel,
    with_sizes_numbered,
)
from flux.compiler.graph import Node
from flux.compiler.kernels import C_TYPES
from flux.compiler.program import Home, LibraryCall, Ref
from flux.core.sizes import least, most

_KERNEL_TYPE = "int (*)(char **, i64, char *)"


class NativeCall(NamedTuple):
    name: str
    refs: tuple[Ref, ...]
    """Those of ``call``, a flag for each task that declines, and the tasks' working memory."""
    node: Node | None
    call: LibraryCall
    routine: Routine
    """After the refs, it takes the address of a kernel that makes ``call``."""


def natively(call: LibraryCall) -> NativeCall | LibraryCall:
    is_plain = all(ref.dtype in C_TYPES and 0 not in ref.layout.shape for ref in call.refs)
    if call.node is None or any(call.weak) or not is_plain:
        return call
    if (body := body_for(call.node.primitive, call.refs)) is None:
        return call
    items = math.prod(body.stack)
    each = ceil_div(items, most(1, least(MOST_TASKS, items * body.work // TASK_WORK)))
    tasks = ceil_div(items, each)
    own = (
        Ref.fresh(Home.TEMPORARY, (size,), np.dtype(np.uint8))
        for size in (MOST_TASKS, 1 + tasks * body.memory)
    )
    routine = _rendered(body, each, tasks)
    return NativeCall(call.name, (*call.refs, *own), call.node, call, routine)


def _rendered(body: Body, each: int, tasks: int) -> Routine:
    """One more task follows the others, to call NumPy if any has declined, or else to finish."""
    count, axes = len(body.operands), dict(enumerate(body.stack))
    call_numpy = f"if (declined[i]) return (({_KERNEL_TYPE})args[{count + 2}])(args, 0, scratch);"
    pointers, macros = zip(*(_access(body, i) for i in range(count)), strict=True)
    stop = f"least(task * {each} + {each}, {math.prod(body.stack)})"
    found = [*unravel("item", axes), *pointers]
    memory = f"char *const memory = args[{count + 1}] + {{}} * {body.memory};"
    finish = loop("item", 0, tasks, [*found, memory.format("item"), *body.finish])
    last = [*loop("i", 0, tasks, [call_numpy]), *(finish if body.finish else []), "return 0;"]
    lines = [
        f"u8 *const declined = (u8 *)args[{count}];",
        *(f"const i64 {name} = {value};" for name, value in body.constants.items()),
        *macros,
        *block(f"if (task == {tasks})", last),
        memory.format("task"),
        *loop("item", f"task * {each}", stop, found, body.lines),
        *(f"#undef {name}" for name in body.operands),
        "return declined[task] = 0;",
        "decline: declined[task] = 1;",
        "return 0;",
    ]
    lines, sizes = with_sizes_numbered(lines, "size")
    given: Lines = [
        f"const i64 size{i} = ((i64 *)args[{count + 3}])[{i}];" for i in range(len(sizes))
    ]
    source = "\n".join(block("int KERNEL(char **args, i64 task, char *scratch)", given, lines))
    return Routine(Function(source), sizes, (tasks, 1))


def _access(body: Body, i: int) -> tuple[str, str]:
    """Return C that finds an operand's part of this item, and a macro for an element of that."""
    name, ref = [*body.operands.items()][i]
    strides, depth, c_type = ref.layout.strides, len(body.stack), C_TYPES[ref.dtype]
    start = offset((f"i{axis}" for axis in range(depth)), strides[:depth])
    indices = "ij"[: len(strides) - depth]
    place = offset((f"({index})" for index in indices), strides[depth:])
    return (
        f"{c_type} *const a{i} = ({c_type} *)args[{i}] + {start};",
        f"#define {name}({', '.join(indices)}) a{i}[{place}]",
    )
