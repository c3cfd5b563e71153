"""Source for a kernel that maps, scatters or folds.

A map or a scatter gives neighbouring elements to neighbouring threads. A fold shares each
result's terms among the lanes of a group, which then combine their totals in a fixed order. With
too few results to fill the device, several groups take a part each, and a second fold joins them.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from flux.backends.gpu.source import THREADS, Hardware, Routine
from flux.compiler.codegen.source import (
    Lines,
    block,
    ceil_div,
    offset,
    unravel,
    with_sizes_numbered,
)
from flux.compiler.kernels import C_TYPES, SHORT_SUM, Fold, Kernel, Operand, distinct_elements
from flux.compiler.statements import Kind, Statement
from flux.core.sizes import computed_each, exceeds, is_fixed, is_same, most, present
from flux.ops.shapes import Layout
from flux.tree.leaves import Shape

_DTYPES = {name: dtype for dtype, name in C_TYPES.items()}

_ELEMENTS_EACH = 4
"""In a large map. One load at a time for each thread does not keep the memory busy."""
_FEWEST_TERMS = 4
"""That are worth a thread."""
_SHORT_FOLD = 32
"""Terms a thread, up to which a second phase costs more than it saves."""
_MOST_PARTS = 1024
_SHORT_SUM = 32
"""Terms a thread, up to which a plain sum is about as accurate as NumPy's pairwise one."""


class Style(NamedTuple):
    hardware: Hardware
    is_general: bool = False
    """Whether sizes are arguments."""
    is_gated: bool = False
    """Whether the kernel does nothing once a check has failed."""
    may_alias: bool = False
    is_wide: bool = False
    """Whether an offset may need more than 31 bits."""


Rendering = tuple[Routine, Kernel | None]
"""A routine takes the flag, if it checks or is gated, then the operands, then any partial results.
With those comes a second phase, which folds them, as its first operand, into the target."""


@functools.lru_cache(maxsize=4096)
def render(kernel: Kernel, style: Style, may_split: bool = True) -> Rendering:
    if kernel.fold is None:
        return _Map(kernel, style).rendering()
    return _Fold(kernel, style, kernel.fold, may_split).rendering()


class _Sizes:
    """Spells sizes as constants, or else as arguments, so that one build serves all shapes."""

    def __init__(self, as_arguments: bool) -> None:
        self.as_arguments = as_arguments
        self.values: list[int] = []

    def __call__(self, size: int) -> str:
        if not self.as_arguments:
            return str(size)
        self.values.append(size)
        return f"n{len(self.values) - 1}"

    def offset(self, strides: Sequence[int]) -> str:
        """Return the place of the element whose index along each axis N is ``iN``."""
        return offset((f"i{axis}" for axis in range(len(strides))), strides, self)

    def unravel(self, flat: str, shape: Sequence[int], axes: Sequence[int]) -> Lines:
        sizes = {axis: shape[axis] for axis in axes}
        return unravel(flat, sizes, "place", lambda size: f"(count){self(size)}")


class _Writer:
    def __init__(self, kernel: Kernel, style: Style) -> None:
        self.kernel, self.style = kernel, style
        self.size = _Sizes(style.is_general)
        self.arrays = {
            f"a{i}": C_TYPES[operand.dtype]
            for i, operand in enumerate(kernel.operands)
            if operand.dtype is not None
        }

    @staticmethod
    def outermost_first(shape: Shape, operands: Sequence[Operand]) -> list[int]:
        """Order the axes as they lie in the largest of ``operands``."""
        layouts = [Layout(shape, each.strides) for each in operands if each.dtype is not None]
        strides = max(layouts, key=distinct_elements).strides if layouts else (0,) * len(shape)
        return sorted(range(len(shape)), key=lambda axis: -(abs(strides[axis]) or math.inf))

    def element(self, body: Iterable[str], without: int | None = None) -> Lines:
        operands = ((i, o) for i, o in enumerate(self.kernel.operands) if i != without)
        return [*(f"const place o{i} = {self.size.offset(o.strides)};" for i, o in operands), *body]

    def finish(self, groups: int, lines: Lines) -> Routine:
        style, checks = self.style, self.kernel.has_checks
        arrays = ({"flag": "i32"} if checks or style.is_gated else {}) | self.arrays
        alone = "" if style.may_alias else "ALONE"
        declared = [f"({kind}, {name}, {alone})" for name, kind in arrays.items()]
        lines, varying = with_sizes_numbered(
            [*self.kernel.setup, *lines], "n", len(self.size.values)
        )
        self.size.values += varying
        sizes = range(len(self.size.values))
        parameters = [*(f"ARRAY{each}" for each in declared), *(f"i64 size{i}" for i in sizes)]
        bits = 64 if style.is_wide else 32
        body = [
            f"typedef i{bits} place;",
            f"typedef u{bits} count;",
            *(f"BIND{each}" for each in declared),
            *(f"const place n{i} = size{i};" for i in sizes),
            # A kernel with a barrier writes no input, so all of a group's threads reach it.
            *["if (*flag) return;"] * style.is_gated,
            *["i32 bad = 0;"] * checks,
            *lines,
            *["if (bad) *flag = 1;"] * checks,
        ]
        head = ", ".join(parameters)
        source = "\n".join(block(f"KERNEL NAME({head})", body))
        return Routine(source, groups, tuple(self.size.values), head, tuple(body))


class _Map(_Writer):
    def rendering(self) -> Rendering:
        kernel, size = self.kernel, self.size
        total = math.prod(kernel.shape)
        is_large = (
            present(total) >= _ELEMENTS_EACH * self.style.hardware.threads
            and len(kernel.body) < 100
        )
        each = _ELEMENTS_EACH if is_large else 1
        stored = [kernel.operands[i] for i in sorted(kernel.stores - {kernel.target})]
        axes = self.outermost_first(*present((kernel.shape, (*stored,) or kernel.operands)))
        inside = size.unravel("flat", kernel.shape, axes)
        inside += self.element(map(self._line, kernel.body))
        if self.style.is_general or not is_same(total % (each * THREADS), 0):
            inside = block(f"if (flat < (count){size(total)})", inside)
        first = f"(count)GROUP * {each * THREADS} + THREAD"
        if each == 1:
            lines = [f"const count flat = {first};", *inside]
        else:
            head = f"for (u32 turn = 0; turn < {each}; turn++)"
            flat = f"const count flat = {first} + turn * {THREADS};"
            lines = ["#pragma unroll", *block(head, [flat], inside)]
        return self.finish(ceil_div(total, each * THREADS), lines), None

    def _line(self, statement: Statement) -> str:
        """Threads may meet in the target, so there a statement must be atomic."""
        if statement.operand is None or statement.operand != self.kernel.target:
            return str(statement)
        c_type = self.arrays[f"a{statement.operand}"]
        element, code = statement.result, statement.code
        if statement.kind is Kind.ADD:
            return f"ADD_{c_type}({element}, {code});"
        assert statement.kind is Kind.UPDATE
        return f"ATOMICALLY({c_type}, u{8 * _DTYPES[c_type].itemsize}, {element}, {code})"


class _Fold(_Writer):
    fewest_mended = 0

    def __init__(self, kernel: Kernel, style: Style, fold: Fold, may_split: bool) -> None:
        super().__init__(kernel, style)
        assert kernel.target is not None
        self.target = kernel.target
        if fold.accumulator == "f64" and not style.hardware.has_float64:
            fold, self.fewest_mended = fold._replace(accumulator="f32", drifts=True), SHORT_SUM
        self.fold = fold
        strides = kernel.operands[self.target].strides
        sources = kernel.shape, tuple(o for i, o in enumerate(kernel.operands) if i != self.target)
        axes = self.outermost_first(
            *sources if may_split else present(sources)
        )  # a join's is plain
        self.kept = [axis for axis in axes if strides[axis]]
        self.folded = [axis for axis in axes if not strides[axis]]
        self.results = math.prod(kernel.shape[axis] for axis in self.kept)
        self.terms = math.prod(kernel.shape[axis] for axis in self.folded)
        self.is_along_rows = axes[-1] in self.folded
        given = self.results, self.terms, self.is_along_rows, style.hardware.threads, may_split
        self.lanes, parts = computed_each(2, _share, *given)
        self.parts = parts if may_split else 1

    def rendering(self) -> Rendering:
        size, shape = self.size, self.kernel.shape
        beside = THREADS // self.lanes
        chunks = ceil_div(self.results, beside)
        lane, slot = (
            ("THREAD % lanes", "THREAD / lanes")
            if self.is_along_rows
            else ("THREAD / beside", "THREAD % beside")
        )
        is_split = not is_same(self.parts, 1)
        part, chunk = ("GROUP / chunks", "GROUP % chunks") if is_split else ("0", "GROUP")
        lines = [
            f"const u32 lanes = {size(self.lanes)}, beside = {size(beside)}, lane = {lane};",
            *([f"const u32 chunks = {size(chunks)}, parts = {size(self.parts)};"] * is_split),
            f"const count part = {part}, result = (count)({chunk}) * beside + {slot};",
            f"const count terms = result < (count){size(self.results)} ? {size(self.terms)} : 0;",
            *size.unravel("result", shape, self.kept),
            *self._accumulate("lanes * parts" if is_split else "lanes"),
            *([] if is_same(self.lanes, 1) else self._combine_lanes()),
        ]
        if is_split:
            self.arrays["partial"] = self.fold.accumulator
            element = "partial[result * parts + part]"
        else:
            element = f"a{self.target}[{size.offset(self.kernel.operands[self.target].strides)}]"
        lines.append(f"if (terms && lane == 0) {element} = total;")
        return self.finish(chunks * self.parts, lines), self._second_phase() if is_split else None

    def _accumulate(self, step: str) -> Lines:
        """Fold a thread's terms into ``total``. A long sum also adds back what rounding lost."""
        fold, kernel = self.fold, self.kernel
        fewest = most(_SHORT_SUM * self.lanes * self.parts, self.fewest_mended)
        is_long = fold.drifts and exceeds(self.terms, fewest)
        is_mended = is_long is not False
        mends = "lost == lost" if is_fixed(is_long) else f"{is_long} && lost == lost"
        loop = block(
            f"for (count term = part * lanes + lane; term < terms; term += {step})",
            self.size.unravel("term", kernel.shape, self.folded),
            self.element(map(str, kernel.body), without=self.target),
            fold.add("total", fold.value),
            ["lost += LOST_IN_SUM(so_far, next);"] * is_mended,
        )
        return [
            f"{fold.accumulator} total = {fold.start}{', lost = 0' * is_mended};",
            *["#pragma unroll 4"] * (len(kernel.body) < 40),
            *loop,
            *[f"total += {mends} ? lost : 0;"] * is_mended,  # it is NaN after an infinity
        ]

    def _combine_lanes(self) -> Lines:
        other = "THREAD + gap" if self.is_along_rows else "THREAD + gap * beside"
        add = self.fold.add("total", f"totals[{other}]")
        return [
            f"LOCAL {self.fold.accumulator} totals[{THREADS}];",
            "totals[THREAD] = total;",
            *block(
                "for (u32 gap = lanes / 2; gap; gap /= 2)",
                ["BARRIER;"],
                block("if (lane < gap)", add, ["totals[THREAD] = total;"]),
            ),
        ]

    def _second_phase(self) -> Kernel:
        target = self.kernel.operands[self.target]
        shape = (*(self.kernel.shape[axis] for axis in self.kept), self.parts)
        target = target._replace(strides=(*(target.strides[axis] for axis in self.kept), 0))
        return self.fold.joining(Layout.dense(shape), _DTYPES[self.fold.accumulator], target)


def _share(
    results: int, terms: int, is_along_rows: bool, threads: int, may_split: bool
) -> tuple[int, int]:
    """Return the threads of a group that share a result, and the groups that do."""
    wanted = ceil_div(threads, results)
    if is_along_rows:
        wanted, room = max(wanted, 32 if terms >= 64 else 1), THREADS
    else:  # neighbours take neighbouring results, to read whole lines of memory
        room = THREADS // min(_power_of_two(results), 32 if results * terms > 2**18 else 8)
    wanted = min(wanted, ceil_div(terms, _FEWEST_TERMS))
    lanes = min(_power_of_two(wanted), room)
    if not may_split or terms <= lanes * _SHORT_FOLD:
        return lanes, 1
    return lanes, max(1, min(wanted // lanes, terms // (8 * lanes), _MOST_PARTS))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
