"""Which primitives have a routine, and its C for one lane or one matrix.

As in ``np.linalg``, matrices are worked on in float64 whatever their dtype.
"""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from flux.backends.cpu.source import MOST_TASKS, TASK_WORK
from flux.compiler.codegen.source import Lines, template
from flux.compiler.kernels import C_TYPES, value_type
from flux.compiler.program import Ref
from flux.core.primitive import Primitive
from flux.core.sizes import computed_each, least
from flux.dtypes import is_half
from flux.ops.linalg.factorisations import QR, Cholesky
from flux.ops.linalg.matrix_functions import Expm
from flux.ops.linalg.solvers import Cofactors, Determinant, Inverse, SignAndLog, Solve
from flux.ops.linalg.triangular import LU, LUSolve, RowOrder, TriangularSolve
from flux.ops.maths.scans import Accumulate, Recurrence
from flux.ops.maths.sorting import ArgSort, SearchSorted
from flux.ops.shapes import Layout
from flux.ops.sparse import HostProduct
from flux.tree.leaves import Shape

_SMALL, _SMALL_FOR_SCIPY = 16, 32
"""Rows, beyond which LAPACK repays a call of NumPy, or the slower one of SciPy."""
_MOST_COLUMNS = 64
_SHORT, _FEW = 16, 1024
"""Entries of a lane and of all, beyond both of which NumPy's vectorised sort repays a call."""
_STABLE = "stable", "mergesort"
_FACTORED = "load eliminate refuse_singular"
_MOST_SCATTERS = 4
"""Tasks of a sparse product that each fill a whole result, or else read all the entries."""


class Body(NamedTuple):
    lines: Lines
    stack: Shape
    operands: dict[str, Ref]
    """By the macro that gives an element. Each has the stack's axes, and then at most two."""
    constants: dict[str, int]
    work: int
    """For one item of the stack, in simple operations."""
    memory: int = 0
    """Bytes for each task, if the thread's scratch space may be too small."""
    finish: Sequence[str] = ()
    """Lines for each item in turn, once all tasks have ended. Each item must be a task."""


def body_for(primitive: Primitive, refs: Sequence[Ref]) -> Body | None:
    if any(is_half(ref.dtype) for ref in refs):
        return None
    match primitive:
        case Accumulate():
            return _accumulation(primitive, refs)
        case Recurrence():
            lanes = _lanes("recurrence", primitive.axis, refs, "LINK TERM OUT", 3)
            lanes.constants["backwards"] = int(primitive.backwards)
            return lanes
        case ArgSort():
            lanes = _lanes("argsort", primitive.axis, refs, "X OUT", 50)
            is_stable = lanes.constants["is_stable"] = int(primitive.kind in _STABLE)
            if not is_stable and lanes.constants["n"] > _SHORT and _is_many_or_whole(refs[0]):
                return None
            return lanes._replace(memory=32 * lanes.constants["n"])
        case SearchSorted() if refs[0].dtype == refs[1].dtype:
            stack, (n,) = refs[1].layout.shape, refs[0].layout.shape
            operands = _named("SORTED X OUT", [refs[0].spread((*stack, n)), *refs[1:]])
            is_left = int(primitive.side == "left")
            return Body(_c("searchsorted"), stack, operands, {"n": n, "is_left": is_left}, 50)
        case RowOrder():
            lanes = _lanes("row_order", -1, refs, "PIVOT OUT", 3)
            lanes.constants["swaps"] = refs[0].layout.shape[-1]
            return lanes
        case HostProduct() if refs[0].dtype.kind != "b":
            return _sparse_product(primitive.format, refs)
    return _of_matrices(primitive, refs)


def _is_many_or_whole(x: Ref) -> bool:
    """Long lanes of integers mostly have ties, which are left to NumPy after all."""
    return x.dtype.kind != "f" or math.prod(x.layout.shape) > _FEW


def _accumulation(scan: Accumulate, refs: Sequence[Ref]) -> Body | None:
    dtype = refs[0].dtype
    if (code := scan.combine.expression((dtype,) * 3)) is None:
        return None
    lanes = _lanes("accumulate", scan.axis, refs, "X OUT", 4)
    combined = f"({C_TYPES[dtype]})({code.format('so_far', 'next')})"
    text = "\n".join(lanes.lines).replace("COMBINED", combined).replace("VALUE", value_type(dtype))
    return lanes._replace(lines=text.splitlines())


def _sparse_product(format: str, refs: Sequence[Ref]) -> Body:
    (entries,), (depth, width), (height, _) = (refs[i].layout.shape for i in (0, 1, -1))
    parts, bands = computed_each(2, _sparse_shares, format, entries, height, width)
    sizes = {"entries": entries, "height": height, "depth": depth, "width": width}
    sizes |= {"parts": parts, "bands": bands}
    stack = (parts * bands,)
    operands = _named("VALUE X ROW COLUMN OUT", [x.spread(stack + x.layout.shape) for x in refs])
    if format == "csr":
        return Body(_c("term by_rows"), stack, operands, sizes, TASK_WORK)
    lines = _c("term clear_sums " + ("by_columns" if format == "csc" else "by_entries"))
    memory = least(parts - 1, 1) * height * width * refs[-1].dtype.itemsize
    return Body(lines, stack, operands, sizes, TASK_WORK, memory, _c("add_parts"))


def _sparse_shares(format: str, entries: int, height: int, width: int) -> tuple[int, int]:
    """Return into how many parts of the entries, and bands of the result, tasks cut a product."""

    def evenly(most: int) -> int:
        return 1 << (min(most, entries * (width + 3) // TASK_WORK) | 1).bit_length() - 1

    if format == "csr":
        return 1, evenly(MOST_TASKS)
    parts = evenly(min(_MOST_SCATTERS, entries // (height * (2 if width == 1 else 8) or 1)))
    return parts, evenly(min(_MOST_SCATTERS, width // 8)) if parts == 1 else 1


def _lanes(name: str, axis: int, refs: Sequence[Ref], names: str, work: int) -> Body:
    def lanes_of(ref: Ref) -> Ref:
        shape, strides = [*ref.layout.shape], [*ref.layout.strides]
        shape.append(shape.pop(axis))
        strides.append(strides.pop(axis))
        return ref.seen_as(Layout(tuple(shape), tuple(strides), ref.layout.offset))

    moved = [*map(lanes_of, refs)]
    *stack, n = moved[-1].layout.shape
    return Body(_c(name), tuple(stack), _named(names, moved), {"n": n}, n * work)


def _of_matrices(primitive: Primitive, refs: Sequence[Ref]) -> Body | None:
    settings: dict[str, int] = {}
    names, result_axes = "A OUT", 2
    match primitive:
        case Solve():
            parts, names = f"{_FACTORED} load_columns substitute store_columns", "A B OUT"
        case Inverse():
            parts = f"{_FACTORED} load_identity substitute store_columns"
        case Cofactors():
            parts = f"{_FACTORED} load_identity substitute determinant store_cofactors"
        case Determinant():
            parts, result_axes = f"{_FACTORED} determinant store_determinant", 0
        case SignAndLog():
            parts, result_axes = f"{_FACTORED} sign_and_log", 1
        case LU():
            parts, result_axes = "load eliminate store_lu", 1
        case LUSolve():
            parts, names = "lu_solve", "A PIVOT B OUT"
            settings = {"transposed": primitive.transposed}
        case TriangularSolve():
            parts, names = "triangular_solve store_columns", "A B OUT"
            settings = {"lower": primitive.lower, "unit": primitive.unit}
        case Expm():
            parts = "load pade eliminate load_numerator substitute square store_columns"
        case Cholesky():
            parts, settings = "cholesky", {"upper": primitive.upper}
        case QR():
            parts, result_axes = "load qr", 1
            settings = {"complete": primitive.complete}
        case _:
            return None
    (m, n), shape = refs[0].layout.shape[-2:], refs[-1].layout.shape
    stack, columns = shape[: len(shape) - result_axes], shape[-1] if result_axes == 2 else 1
    is_scipys = isinstance(primitive, LU | LUSolve | TriangularSolve | Expm)
    if max(m, n) > (_SMALL_FOR_SCIPY if is_scipys else _SMALL) or columns > _MOST_COLUMNS:
        return None
    operands = [*(ref.spread(stack + ref.layout.shape[-2:]) for ref in refs[:-1]), refs[-1]]
    constants = {"m": m, "n": n, "columns": columns} | {k: int(v) for k, v in settings.items()}
    return Body(_c(parts), stack, _named(names, operands), constants, m * n * (n + columns + 8))


def _named(names: str, refs: Sequence[Ref]) -> dict[str, Ref]:
    return dict(zip(names.split(), refs, strict=True))


def _c(parts: str) -> Lines:
    """Join some of the sections in the C files, each of which begins with ``//// name``."""
    text = "".join(template(f"{name}.c", __file__) for name in ("lanes", "matrices", "sparse"))
    _, *pieces = re.split(r"^//// (\w+)\n", text, flags=re.MULTILINE)
    sections = dict(zip(pieces[::2], pieces[1::2], strict=True))
    return [line for part in parts.split() for line in sections[part].strip().splitlines()]
