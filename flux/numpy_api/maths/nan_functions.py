"""The functions that skip or replace NaN."""

from collections.abc import Callable
from typing import Any

import numpy as np

from flux.core.operands import as_array
from flux.dtypes import kind_of
from flux.indexing.views import is_scalar
from flux.numpy_api import reductions_and_products as numpy_math
from flux.numpy_api.reductions_and_products import Axis, as_mask, axes_of, masked
from flux.numpy_api.table import implements
from flux.ops.elementwise import cast
from flux.tree.leaves import Array


def _present(a: Array, where: Any = True) -> Any:
    """Return the mask ``where``, less the places of NaN."""
    if kind_of(a.dtype) not in "fc":
        return where
    return a == a if where is True else (a == a) & as_mask(where)


def _enter_masking(original: Any, reduce: Callable[..., Array]) -> None:
    @implements(original)
    def version(a: Array, *args: Any, where: Any = True, **options: Any) -> Array:
        """A NaN gets a gradient of zero."""
        with np.errstate(invalid="ignore" if original is np.nanmean else None):
            return reduce(a, *args, where=_present(a, where), **options)


def _enter_running(original: Any, accumulate: Callable[..., Array], identity: int) -> None:
    @implements(original)
    def version(a: Array, axis: int | None = None, dtype: Any = None) -> Array:
        """A NaN gets a gradient of zero."""
        return accumulate(masked(a, _present(a), identity), axis, dtype)


_enter_masking(np.nansum, numpy_math.sum_)
_enter_masking(np.nanprod, numpy_math.prod)
_enter_masking(np.nanmean, numpy_math.mean_)
_enter_running(np.nancumsum, np.cumsum, 0)
_enter_running(np.nancumprod, np.cumprod, 1)


@implements(np.nanvar)
def nanvar(
    a: Array, axis: Axis = None, dtype: Any = None, where: Any = True, **options: Any
) -> Array:
    """A NaN gets a gradient of zero."""
    present = _present(a, where)
    with np.errstate(invalid="ignore", divide="ignore"):
        found = numpy_math.var(a, axis, dtype, where=present, **options)
    if kind_of(a.dtype) not in "fc":
        return found
    count = numpy_math.count_of(a, axes_of(a, axis), options.get("keepdims", False), present)
    lost = numpy_math.lost_freedom(options.get("ddof", 0), options.get("correction"))
    return np.where(count > lost, found, np.nan)[()]


@implements(np.nanstd)
def nanstd(*args: Any, **options: Any) -> Array:
    """Where all the entries are equal, the gradient is zero."""
    return np.sqrt(nanvar(*args, **options))


def _extreme(original: Any, fold: Callable[..., Array], worst: float) -> Callable[..., Array]:
    @implements(original)
    def extreme(a: Array, axis: Axis = None, keepdims: bool = False, **options: Any) -> Array:
        """A NaN gets a gradient of zero, and ties share the gradient equally."""
        present = _present(a)
        best = fold(masked(a, present, worst), axis, keepdims, **options)
        if present is True or options.get("initial") is not None:
            return best
        return np.where(np.any(present, axis, keepdims=keepdims), best, np.nan)[()]

    return extreme


nanmax = _extreme(np.nanmax, numpy_math.max_, -np.inf)
nanmin = _extreme(np.nanmin, numpy_math.min_, np.inf)


@implements(np.nan_to_num)
def nan_to_num(
    x: Array, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Array:
    """An entry that is replaced gets a gradient of zero."""
    if kind_of(x.dtype) not in "fc":
        return x.copy() if copy else x
    largest = np.finfo(x.dtype).max

    def cleaned(part: Array) -> Array:
        for is_bad, fill in (
            (np.isnan(part), nan),
            (part == np.inf, largest if posinf is None else posinf),
            (part == -np.inf, -largest if neginf is None else neginf),
        ):
            part = np.where(is_bad, cast(as_array(fill), part.dtype), part)
        return part

    result = cleaned(x) if kind_of(x.dtype) == "f" else cleaned(x.real) + 1j * cleaned(x.imag)
    if not (copy or is_scalar(x)):
        x[...] = result
        result = x
    return result if x.ndim else result[()]
