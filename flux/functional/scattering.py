"""Reading rows by index, and folding together the rows that share an index."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from flux.core.operands import as_array, as_operand
from flux.errors import ShapeError
from flux.functional.activations.common import as_floats
from flux.functional.arguments import is_count, is_whole
from flux.functional.norms import widened
from flux.ops import gathering
from flux.ops.checks import CheckIndex
from flux.ops.elementwise import cast
from flux.ops.gathering import ScatterExtreme, ScatterProd
from flux.ops.reductions import Max, Min
from flux.tree.leaves import Array, Shape


class CheckRow(CheckIndex):
    labels = True  # a negative index is a mistake, and must not count from the end

    def _complaint(self, culprit: int) -> str:
        return (
            f"Index {culprit} is out of range for {self.size} rows. "
            f"Indices must be at least 0 and less than {self.size}."
        )


def gather(src: Array, index: Array) -> Array:
    """Return the rows of ``src`` at ``index``, in an array of ``index.shape + src.shape[1:]``.

    Unlike in ``src[index]``, a negative index is an error.
    """
    src, index = as_array(src), as_integers("gather", "indices", index)
    if not src.ndim:
        raise ShapeError("gather needs a src with an axis of rows but got shape ().")
    return gathering.gather(src, CheckRow(len(src))(index))


def scatter(
    op: str, src: Array, index: Array, size: int | None = None, init: Array = None
) -> Array:
    """Fold each row ``src[i]`` into row ``index[i]`` of a result that has ``size`` rows.

    ``op`` is ``"add"``, ``"sub"``, ``"mul"``, ``"div"``, ``"max"``, ``"min"`` or ``"mean"``. The
    shape of ``src`` must begin with that of ``index``. The fold starts from ``init``, a number or
    an array of the result's shape, to which ``"mean"`` adds. By default it starts from 0, from 1
    for ``"mul"`` and ``"div"``, and from the dtype's far end for ``"max"`` and ``"min"``.
    Without ``size``, the result has the rows of ``init``, or just enough for the highest index.
    """
    if not isinstance(op, str) or op not in _OPS:
        raise ValueError(f"scatter needs one of {', '.join(map(repr, _OPS))} for op, not {op!r}.")
    src, index = as_array(src), as_integers("scatter", "indices", index)
    if src.shape[: index.ndim] != index.shape:
        raise ShapeError(
            f"scatter needs a src whose shape begins with the index's, {index.shape}, "
            f"but got {src.shape}."
        )
    init = None if init is None else as_operand(init)
    shape = (_row_count(size, index, init), *src.shape[index.ndim :])
    if init is not None and np.shape(init) not in ((), shape):
        raise ShapeError(
            f"scatter needs a number or an array of shape {shape} for init but got {init.shape}."
        )
    if op in ("div", "mean"):
        src = as_floats(src)
    elif src.dtype.kind == "b" and op not in ("max", "min"):
        src = cast(src, np.int64)

    fold, combine, start = _OPS[op]
    rows = widened(src).reshape(index.size, *shape[1:])
    folded = fold(shape)(rows, CheckRow(shape[0])(index.reshape(index.size)))
    start = start if init is None else init
    if start is None:
        return cast(folded, src.dtype)
    return cast(combine(start, folded), np.result_type(src.dtype, getattr(start, "dtype", start)))


def as_integers(caller: str, noun: str, index: Any) -> Array:
    index = as_array(index)
    if not is_whole(index):
        raise TypeError(f"{caller} needs integer {noun} but got {index.dtype}.")
    return index if index.dtype.kind in "iu" else cast(index, np.int64)


def _row_count(size: Any, index: Array, init: Array) -> int:
    if size is None and np.shape(init):
        return len(init)
    if size is None:
        return max(int(np.max(index)) + 1, 0) if index.size else 0
    if not is_count(size):
        raise ValueError(f"scatter needs the result's number of rows for size but got {size!r}.")
    return int(size)


def _mean(shape: Shape) -> Callable[[Array, Array], Array]:
    def fold(rows: Array, index: Array) -> Array:
        ones = np.ones_like(index, np.int32 if index.size < 2**31 else None)  # as all GPUs can add
        counts = cast(gathering.ScatterAdd(shape[:1])(ones, index), rows.dtype)
        column = np.maximum(counts, 1).reshape(shape[:1] + (1,) * (len(shape) - 1))
        return gathering.ScatterAdd(shape)(rows, index) / column

    return fold


_OPS: dict[str, tuple[Callable[[Shape], Callable[..., Array]], np.ufunc, int | None]] = {
    "add": (gathering.ScatterAdd, np.add, None),
    "sub": (gathering.ScatterAdd, np.subtract, 0),
    "mul": (ScatterProd, np.multiply, None),
    "div": (ScatterProd, np.divide, 1),
    "max": (functools.partial(ScatterExtreme, extreme=Max), np.maximum, None),
    "min": (functools.partial(ScatterExtreme, extreme=Min), np.minimum, None),
    "mean": (_mean, np.add, None),
}
"""How each op folds its rows, how that joins the start, and the start if it is not neutral."""
