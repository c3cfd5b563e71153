"""C for a loop over just one vector of lanes, which folds and epilogues repeat along an axis."""

from flux.backends.cpu.source import VECTOR, vector_loop
from flux.compiler.codegen.source import Lines, block, offset
from flux.compiler.kernels import Kernel
from flux.compiler.statements import Kind
from flux.core.sizes import is_fixed, is_same


def one_vector(
    kernel: Kernel, axis: int, indices: list[str], inside: Lines, has_checks: bool
) -> Lines:
    """Return a loop over ``VECTOR`` lanes of an axis, or over all of one that is shorter.

    Only at a constant length does a compiler make it one vector, with no scalar code around it.
    """
    length, widened = kernel.shape[axis], inside
    widening: Lines = []
    for i in _masks(kernel, axis):
        widen = f"widen(mask{i}, a{i} + {offset(indices, kernel.operands[i].strides)});"
        widening += f"i32 mask{i}[{VECTOR}];", *block("", ["const i64 lane = 0;", widen])
        widened = [str(line).replace(f"a{i}[o{i}]", f"mask{i}[lane]") for line in widened]
    whole = [*widening, *vector_loop(VECTOR, widened, has_checks)]
    short = vector_loop(length, inside, has_checks)
    if is_fixed(length):
        return whole if length >= VECTOR else short
    return [*block(f"if ({length} >= {VECTOR})", whole), *block("else", short)]


def _masks(kernel: Kernel, axis: int) -> list[int]:
    """List the truth values that lie along the axis. As bytes, they would narrow every vector."""
    loaded = {s.operand for s in kernel.body if s.kind is Kind.LOAD and not s.reads}
    return [
        i
        for i, (dtype, strides) in enumerate(kernel.operands)
        if i in loaded and dtype is not None and dtype.kind == "b" and is_same(strides[axis], 1)
    ]
