"""Where a NumPy call on one of our arrays goes: to primitives, to NumPy itself, or to an error."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from flux.core.box import Box, concrete, is_differentiated, is_traced
from flux.core.operands import NUMBERS, as_array, as_operand, unlabelled
from flux.errors import DeviceError, LostGradientError
from flux.indexing.keys import setitem
from flux.indexing.memory_order import cast_doubt
from flux.indexing.views import exposed, is_scalar, links_of, ordered
from flux.numpy_api import reductions_and_products as numpy_math
from flux.numpy_api import shapes as numpy_shapes
from flux.numpy_api.table import FUNCTIONS, UFUNC_CALLS, UFUNC_METHODS, Unsupported, load_rarer
from flux.ops.elementwise import UFUNCS, cast, where
from flux.ops.products import matmul
from flux.tree.flattening import map_leaves
from flux.tree.leaves import Array, OnDevice
from flux.tree.walking import walk

UFUNC_CALLS.update({np.matmul: matmul, np.power: numpy_math.power})
_KEYWORDS = frozenset({"out", "dtype", "where"})
_OWN_KEYWORDS: dict[np.ufunc, set[str]] = {np.vecdot: {"axis", "keepdims"}}
_CONSTANTS: dict[Any, int] = {np.zeros: 0, np.empty: 0, np.ones: 1}
_CREATORS = {*_CONSTANTS, np.eye, np.identity, np.arange}
_REORDERING = frozenset({"where", "shape", "mean"})
"""With one of these keywords, even a simple function's result may not have NumPy's memory order."""
_UNORDERED = {np.nanquantile, np.nanpercentile, np.unwrap}
"""Nor may these, whatever the order of their operands."""
_WITH_GAPS = {np.linalg.eig, np.linalg.eigvals}
"""NumPy returns the real part of a complex array, and so do we."""

# These have no gradient to lose: their results are piecewise constant.
_STEPWISE = {
    *(np.allclose, np.isclose, np.array_equal, np.array_equiv, np.isposinf, np.isneginf),
    *(np.argsort, np.argpartition, np.argwhere, np.nanargmax, np.nanargmin, np.searchsorted),
    *(np.nonzero, np.flatnonzero, np.count_nonzero, np.digitize, np.round, np.around),
    *(np.fix, np.isin, np.isreal, np.iscomplex, np.lexsort, np.linalg.matrix_rank),
    *(np.array2string, np.array_repr, np.array_str),
}


def call_function(like: Box, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if function in _CONSTANTS and like.trace_.is_lazy and kwargs.get("order", "C") in ("C", "F"):
        return numpy_shapes.constant(like, _CONSTANTS[function], *args, **kwargs)
    if "out" in kwargs or (len(args) > 2 and len(args) > _from_out(function)[0]):
        out, args, kwargs = _without_out(function, args, kwargs)
        if out is not None:
            return _into(out, function, args, kwargs)
    if function not in FUNCTIONS:
        load_rarer()
    version, how = FUNCTIONS.get(function), ""
    if version is not None:
        try:
            if version.accepts(args, kwargs):
                result = version.call(*args, **kwargs)
                if not version.keeps_order or not _REORDERING.isdisjoint(kwargs):
                    _doubt_order(result, function, (*args, *kwargs.values()))
                return result
            how = version.objection(kwargs)
        except Unsupported as reason:
            how = str(reason)
    elif function in (np.array, np.asarray, np.asanyarray):
        copies = kwargs.pop("copy", function is np.array)
        array = numpy_shapes.array_like(like, *args, **kwargs)
        is_same = not (copies or numpy_shapes.is_plain_beside(like, args[0]) or is_scalar(args[0]))
        return args[0] if is_same and array.dtype == args[0].dtype else array
    elif function is np.ascontiguousarray:
        array = call_function(like, np.asarray, args, kwargs)
        return numpy_shapes.contiguous(numpy_shapes.at_least(1, array))
    elif function is np.full:
        return ordered(numpy_shapes.full(like, *args, **kwargs))
    elif function in _CREATORS:
        return ordered(numpy_shapes.array_like(like, function(*args, **kwargs)))
    name = f"{function.__module__}.{function.__name__} {how}".replace("numpy", "np", 1).strip()
    return call_numpy(function, args, kwargs, None if function in _STEPWISE else name)


def _doubt_order(result: Any, function: Any, args: Iterable[Any]) -> None:
    operands = _spread(args)
    for x in _spread([result]):
        if is_traced(x) and x.shape:
            while x.links and x.links.parent is not None and not _is_among(x, operands):
                x = x.links.parent
            if not _is_among(x, operands):  # so it is new, and not a view of one
                links = links_of(x)
                links.is_ordered, links.is_dense = False, function not in _WITH_GAPS
                if len(x.shape) > 1:
                    cast_doubt(x, function.__name__, None if function in _UNORDERED else operands)


def _is_among(x: Array, items: list[Any]) -> bool:
    return any(x is item for item in items)


def _spread(items: Iterable[Any]) -> list[Any]:
    return [x for item in items for x in (item if isinstance(item, list | tuple) else (item,))]


def _without_out(function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Array, Any, Any]:
    """Take ``out`` from a call's arguments. Any that follow it become keywords."""
    place, names = _from_out(function)
    args, rest = args[:place], args[place:]
    kwargs = dict(zip(names[: len(rest)], rest, strict=True), **kwargs)
    return kwargs.pop("out", None), args, kwargs


@functools.cache
def _from_out(function: Any) -> tuple[int, list[str]]:
    """Return the position of the parameter ``out``, and the names from there on."""
    if function in (np.dot, np.concatenate):  # written in C, with no signature before NumPy 2.4
        return 2, ["out"]
    with suppress(TypeError, ValueError):
        names = inspect.getfullargspec(inspect.unwrap(function)).args
        return (place := names.index("out")), names[place:]
    return sys.maxsize, []


def _into(out: Array, function: Any, args: Any, kwargs: dict[str, Any]) -> Array:
    """Call a function that is no ufunc with ``out=``."""
    if function is np.clip:  # which passes its keywords on to one
        mask = kwargs.pop("where", True)
        return _delivered(function(*args, **kwargs), out, mask)
    result = function(*args, **kwargs)
    if result.shape != out.shape:
        raise ValueError(f"out= has shape {out.shape}, but the result has {result.shape}")
    return store(result, out)


def call_ufunc(ufunc: np.ufunc, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    is_call = method == "__call__"
    try:
        return _call(ufunc, args, kwargs) if is_call else _call_method(ufunc, method, args, kwargs)
    except Unsupported as reason:
        name = f"{ufunc.__name__}{'' if is_call else '.' + method} {reason}".strip()
    if method == "at" and isinstance(args[0], Box):  # NumPy lets it write to read-only memory
        raise TypeError(
            f"np.{name} cannot write into a tracked or recorded array. "
            "Use item assignment, or a plain np.array(flux.detach(x))."
        )
    return call_numpy(getattr(ufunc, method), args, kwargs, name)


def _call(ufunc: np.ufunc, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call = _version_of(ufunc)
    if call is None:
        raise Unsupported
    args = tuple(map(as_operand, map(unlabelled, args)))
    if not kwargs:
        return call(*args)
    own = {name: value for name, value in kwargs.items() if name not in _KEYWORDS}
    if extra := own.keys() - _OWN_KEYWORDS.get(ufunc, set()):
        raise Unsupported(f"with {min(extra)}=")
    if kwargs.get("dtype") is not None:
        args = _cast_for(ufunc, args, kwargs["dtype"])
    mask = kwargs.get("where", True)
    with np.errstate(all=None if mask is True else "ignore"):  # NumPy skips the masked entries
        results = call(*args, **own)
    if ufunc.nout == 1:
        return _delivered(results, kwargs.get("out", (None,))[0], mask)
    targets = kwargs.get("out", (None,) * ufunc.nout)
    return tuple(_delivered(*pair, mask) for pair in zip(results, targets, strict=True))


def _delivered(result: Array, target: Array | None, mask: Any) -> Array:
    """Apply ``out=`` and ``where=``. What NumPy would leave uninitialised is zero."""
    if mask is not True:
        skipped = np.zeros((), result.dtype) if target is None else target
        result = where(numpy_math.as_mask(mask), result, skipped)
    return result if target is None else store(result, target)


def _call_method(ufunc: np.ufunc, method: str, args: Any, kwargs: dict[str, Any]) -> Any:
    load_rarer()
    version = UFUNC_METHODS[method]
    # NumPy passes on even the array as a keyword too, if it was given as one.
    kwargs = {name: value for name, value in kwargs.items() if name not in ("array", "indices")}
    if method != "outer" and "out" in kwargs:
        (out,) = kwargs.pop("out")
        return _into(out, getattr(ufunc, method), args, kwargs)
    if not version.accepts((ufunc, *args), kwargs):
        raise Unsupported(version.objection(kwargs))
    result = version.call(ufunc, *args, **kwargs)
    _doubt_order(result, getattr(ufunc, method), args)
    return result


def _version_of(ufunc: np.ufunc) -> Callable[..., Any] | None:
    if ufunc not in UFUNC_CALLS and ufunc not in UFUNCS:
        load_rarer()
    special = sys.modules.get("scipy.special")
    if inspect.unwrap(getattr(special, ufunc.__name__, None)) is ufunc:  # type: ignore[arg-type]
        return UFUNC_CALLS.get(f"scipy.special.{ufunc.__name__}")
    return UFUNC_CALLS.get(ufunc) or UFUNCS.get(ufunc)


def _cast_for(ufunc: np.ufunc, args: tuple[Any, ...], dtype: Any) -> tuple[Array, ...]:
    """Cast the operands as NumPy does for a result of ``dtype``, or raise as it does."""
    given = (
        type(a) if type(a) in NUMBERS and type(a) is not bool else as_array(a).dtype for a in args
    )
    signature: Any = (*[None] * ufunc.nin, *[np.dtype(dtype)] * ufunc.nout)
    dtypes = ufunc.resolve_dtypes((*given, *[None] * ufunc.nout), signature=signature)
    return tuple(cast(as_array(arg), wanted) for arg, wanted in zip(args, dtypes, strict=False))


def call_numpy(function: Any, args: Any, kwargs: dict[str, Any], name: str | None) -> Any:
    """Call NumPy on the plain numbers. With a ``name``, refuse if that would lose a gradient."""

    def unbox(leaf: Any) -> Any:
        if name is not None and is_differentiated(leaf):
            raise LostGradientError(
                f"flux cannot differentiate {name}. Give it a derivative with "
                "flux.custom_gradient, or pass flux.detach(x) if no gradient should flow."
            )
        return exposed(leaf) if isinstance(leaf, Box) else leaf

    outs = kwargs.get("out", ())
    args, kwargs = map_leaves(unbox, (args, kwargs))
    for _, leaf, _ in walk((args, kwargs)):
        if isinstance(leaf, OnDevice):
            return _call_on_device(leaf, function, args, kwargs, name)
    if not any(isinstance(out, Box) for out in outs):
        return function(*args, **kwargs)
    # A ufunc, as other functions have had out= taken off. It writes to copies of ours.
    kwargs["out"] = tuple(x if x is None else np.array(x) for x in kwargs["out"])
    results = _spread([function(*args, **kwargs)])
    args = leaf = None  # or these plain views would be in the way of the write
    found = tuple(x if out is None else store(x, out) for x, out in zip(results, outs, strict=True))
    return found if len(found) > 1 else found[0]


def _call_on_device(like: Array, function: Any, args: Any, kwargs: Any, name: str | None) -> Any:
    from flux.numpy_api.device_versions import DEVICE_VERSIONS

    version = DEVICE_VERSIONS.get(function)
    if version is not None and version.accepts((like, *args), kwargs):
        return version.call(like, *args, **kwargs)
    raise DeviceError(
        f"{like.device} lacks {name or f'np.{function.__name__} with these arguments'}. "
        "To call it on the host, pass flux.cpu(x)."
    )


def store(result: Array, target: Array) -> Array:
    """Write the result of an in-place operation into ``target``, by NumPy's rules."""
    if not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise TypeError(f"Cannot store a result of dtype {result.dtype} in place in {target.dtype}")
    if np.broadcast_shapes(result.shape, target.shape) != target.shape:
        raise ValueError(
            f"Cannot store a result of shape {result.shape} in place in {target.shape}"
        )
    if isinstance(target, Box):
        setitem(target, ..., result)
    elif is_differentiated(result):
        raise LostGradientError(
            "Updating a plain array in place with a tracked value would lose its gradient. "
            "Write a = a + x, not a += x, or start from np.zeros_like(x). For a Buffer, "
            "assign: b.value = b.value + x."
        )
    elif isinstance(plain := concrete(result), OnDevice):
        raise TypeError(
            f"A result on {result.device} cannot be stored in place in a NumPy array. Write "
            "a = a + x, not a += x, or move one of the two with flux.gpu or flux.cpu."
        )
    else:
        target[...] = plain
    return target
