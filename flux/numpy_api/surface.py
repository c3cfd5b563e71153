"""The face of an ``np.ndarray``, shared by every kind of box."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from flux.core.box import Box, fetched, is_traced
from flux.core.foreign import is_sparse
from flux.core.operands import unlabelled
from flux.core.trace import pure
from flux.errors import LostGradientError, NeedsOneValue
from flux.fast_paths import fast_path
from flux.indexing.keys import getitem, setitem
from flux.indexing.views import assign, exposed, is_scalar, ordered, writable
from flux.indexing.write_log import settled
from flux.numpy_api import reductions_and_products as numpy_math
from flux.numpy_api import shapes as numpy_shapes
from flux.numpy_api.dispatch import call_function, call_numpy, call_ufunc, store
from flux.numpy_api.objects import as_object, gathered
from flux.ops import elementwise
from flux.ops.elementwise import UFUNCS
from flux.ops.products import matmul
from flux.tree.leaves import Array

Method = Callable[..., Any]


def _unary(ufunc: np.ufunc) -> Method:
    primitive = UFUNCS[ufunc]
    return lambda self: self.trace_.apply(primitive, (self,))


def _binary(ufunc: np.ufunc, is_reflected: bool = False) -> Method:
    primitive = UFUNCS[ufunc]

    @fast_path
    def method(self: Box, other: Any) -> Array:
        if is_sparse(other):
            return NotImplemented
        other = gathered(other)
        return self.trace_.apply(primitive, (other, self) if is_reflected else (self, other))

    return method


def _arithmetic(ufunc: np.ufunc) -> tuple[Method, Method, Method]:
    """Return the operator, its reflection and its in-place form."""
    return (forward := _binary(ufunc)), _binary(ufunc, is_reflected=True), _in_place(forward)


def _in_place(operation: Method) -> Method:
    @fast_path
    def method(self: Box, other: Any) -> Array:
        return _updated(self, operation(self, other))

    return method


def _updated(x: Box, result: Array) -> Array:
    """Return what ``x += y`` leaves under the name ``x``."""
    if result is NotImplemented:
        raise TypeError("A sparse matrix cannot be stored in a dense array. Use .toarray().")
    if is_scalar(x):
        return result
    if is_traced(result) and (result.shape, result.dtype) == (x.shape, x.dtype):
        assign(x, result)
        return x
    return store(result, x)


@fast_path
def _power(base: Box, exponent: Any) -> Array:
    # Unlike np.power, an array's operator turns this into np.square, which gives int8.
    if base.dtype.kind == "b" and type(exponent) is int and exponent == 2 and not is_scalar(base):
        return elementwise.square(base)
    return numpy_math.power(base, gathered(exponent))


_product = pure(matmul)


def _matmul(a: Box, b: Any) -> Array:
    if isinstance(b, Box) or isinstance(b := gathered(b), Box):
        return _product(a, b)
    return b.__rmatmul__(a) if is_sparse(b) else _product(a, unlabelled(b))


def _equality(ufunc: np.ufunc) -> Method:
    compare = _binary(ufunc)
    return lambda self, x: NotImplemented if x is None or isinstance(x, str) else compare(self, x)


def _through(function: Any) -> Method:
    """Return a method that calls the NumPy function of the same meaning."""
    return lambda x, *args, **kwargs: x.__array_function__(function, (), (x, *args), kwargs)


def _plain(name: str) -> Method:
    """Return a method that only NumPy's own array has."""
    method = getattr(np.ndarray, name)

    def call(self: Box, *args: Any, **kwargs: Any) -> Any:
        def on_array(x: Array, *args: Any, **kwargs: Any) -> Any:
            return method(np.asarray(x), *args, **kwargs)

        return call_numpy(on_array, (self, *args), kwargs, f"the method .{name}()")

    return call


class NumpySurface(Box):
    """Operators, methods and NumPy's hooks, all in terms of primitives."""

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]
    __pandas_priority__ = 5000  # so that series * x comes here, and not to np.asarray(x)

    @property
    def itemsize(self) -> int:
        return int(self.dtype.itemsize)

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    T = property(numpy_shapes.transpose)
    mT = property(numpy_shapes.matrix_transpose)
    real = property(numpy_math.real)
    imag = property(numpy_math.imag)

    __add__, __radd__, __iadd__ = _arithmetic(np.add)
    __sub__, __rsub__, __isub__ = _arithmetic(np.subtract)
    __mul__, __rmul__, __imul__ = _arithmetic(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic(np.floor_divide)
    __mod__, __rmod__, __imod__ = _arithmetic(np.remainder)
    __and__, __rand__, __iand__ = _arithmetic(np.bitwise_and)
    __or__, __ror__, __ior__ = _arithmetic(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _arithmetic(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _arithmetic(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _arithmetic(np.right_shift)
    __pow__, __ipow__ = _power, _in_place(_power)
    __rpow__ = _binary(np.power, is_reflected=True)
    __matmul__, __imatmul__ = _matmul, _in_place(_matmul)
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.abs), _unary(np.invert)
    __lt__, __le__ = _binary(np.less), _binary(np.less_equal)
    __gt__, __ge__ = _binary(np.greater), _binary(np.greater_equal)
    __eq__, __ne__ = _equality(np.equal), _equality(np.not_equal)
    __getitem__, __setitem__ = getitem, setitem

    sum, prod, mean, var, std = map(_through, (np.sum, np.prod, np.mean, np.var, np.std))
    max, min, argmax, argmin = map(_through, (np.max, np.min, np.argmax, np.argmin))
    any, all, nonzero, argsort = map(_through, (np.any, np.all, np.nonzero, np.argsort))
    ravel, squeeze, swapaxes, take = map(_through, (np.ravel, np.squeeze, np.swapaxes, np.take))
    dot, clip, round, argpartition = map(_through, (np.dot, np.clip, np.round, np.argpartition))
    cumsum, cumprod, repeat = map(_through, (np.cumsum, np.cumprod, np.repeat))
    trace, diagonal, searchsorted = map(_through, (np.trace, np.diagonal, np.searchsorted))
    put = _through(np.put)
    tobytes = _plain("tobytes")

    def view(self, *args: Any, **kwargs: Any) -> Array:
        if args or kwargs:
            return _plain("view")(self, *args, **kwargs)
        return numpy_shapes.reshape(self, self.shape)

    def conj(self, out: Array = None, /) -> Array:
        if out is None and self.dtype.kind != "c":
            return self  # as in NumPy, where only the function makes a copy
        return np.conjugate(self, out=out)

    conjugate = conj

    def reshape(self, *shape: Any, order: str = "C") -> Array:
        new = shape[0] if len(shape) == 1 else shape
        if order == "C":
            return numpy_shapes.reshape(self, new)
        return call_function(self, np.reshape, (self, new, order), {})

    def transpose(self, *axes: Any) -> Array:
        return numpy_shapes.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, order: str = "C") -> Array:
        return (self.reshape(-1) if order == "C" else self.ravel(order)).copy()

    def copy(self, order: str = "C") -> Array:
        twin = elementwise.Copy(order=order)(self)
        twin = ordered(twin) if order in "CF" else twin
        return twin if is_scalar(self) else writable(twin)

    def sort(self, *args: Any, **kwargs: Any) -> None:
        self[...] = np.sort(self, *args, **kwargs)

    def partition(self, *args: Any, **kwargs: Any) -> None:
        self[...] = np.partition(self, *args, **kwargs)

    def choose(self, *choices: Any, **kwargs: Any) -> Array:
        return np.choose(self, choices[0] if len(choices) == 1 else choices, **kwargs)

    def compress(self, condition: Any, *args: Any, **kwargs: Any) -> Array:
        return np.compress(condition, self, *args, **kwargs)

    def astype(
        self, dtype: Any, order: str = "K", *args: Any, copy: bool = True, **kwargs: Any
    ) -> Array:
        if args or kwargs or order not in "KC":
            return _plain("astype")(self, dtype, order, *args, **kwargs)
        x = numpy_shapes.contiguous(self) if order == "C" else self
        return call_function(self, np.astype, (x, dtype), {"copy": copy})

    def fill(self, value: Any) -> None:
        if not is_scalar(self):  # of which NumPy fills a copy
            self[...] = value

    def item(self, *index: Any) -> Any:
        """Return an element as a Python number, through which no gradient flows."""
        return fetched(self).item(*index)

    def tolist(self) -> Any:
        return _plain("tolist")(self) if self.differentiated() else fetched(self).tolist()

    def __rmatmul__(self, other: Array) -> Array:
        return matmul(unlabelled(other), self)

    def __divmod__(self, other: Array) -> tuple[Array, Array]:
        return self // other, self % other

    def __rdivmod__(self, other: Array) -> tuple[Array, Array]:
        return other // self, other % self

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Array]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    @fast_path
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        args = args if method == "at" else gathered(args)  # which writes even to read-only memory
        if method == "__call__" and not kwargs and ufunc in UFUNCS and ufunc is not np.power:
            return self.trace_.apply(UFUNCS[ufunc], args)
        return call_ufunc(ufunc, method, args, kwargs)

    @fast_path
    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return call_function(self, function, gathered(args), kwargs)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        try:
            self.released("a plain NumPy array")
        except (LostGradientError, NeedsOneValue) as error:
            from flux.numpy_api.scipy_calls import advice_for_scipy

            if advice := advice_for_scipy():
                error.args = (f"{advice}\n{error}",)
            elif (objects := as_object(self, dtype)) is not None:
                return objects
            raise
        return np.array(exposed(self), dtype, copy=copy)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        from flux.numpy_api.array_api import namespace

        return namespace

    def __float__(self) -> float:
        return float(fetched(self.released("a Python float")))

    def __complex__(self) -> complex:
        return complex(fetched(self.released("a Python complex")))

    def __int__(self) -> int:
        return int(fetched(self.released("a Python int")))

    def __index__(self) -> int:
        if self.dtype.kind not in "iu" and self.differentiated():
            raise TypeError(
                "A tracked value cannot be a count or an index. Every number that is passed to "
                "gradient is tracked as a float: close over this one instead of passing it."
            )
        return operator.index(numpy_shapes.hollow(self) if self.shape else fetched(self))

    def __bool__(self) -> bool:
        return bool(fetched(self))

    def __round__(self, digits: int | None = None) -> Any:
        return round(fetched(self)[()], digits)

    def __format__(self, spec: str) -> str:
        return format(fetched(self)[()], spec) if spec else str(self)

    def __str__(self) -> str:
        return str(fetched(self)) + (" (tracked)" if self.differentiated() else "")

    def __repr__(self) -> str:
        return str(self) if self.differentiated() else repr(self.concrete())

    def __copy__(self) -> Array:
        return self.copy("K")

    def __deepcopy__(self, memo: Any) -> Array:
        return self.copy("K")

    def __reduce__(self) -> Any:
        plain = self.released("a pickle")
        return plain.__reduce__() if isinstance(plain, Box) else (np.array, (plain,))

    def become_draft(self) -> None:
        self.__class__ = Draft

    def detached(self) -> Array:
        cut = elementwise.stop_gradient(self)
        return cut if is_scalar(self) else writable(cut)

    def released(self, into: str) -> Array:
        """Return the plain numbers, unless that would lose a gradient."""
        if self.differentiated():
            raise LostGradientError(
                f"Turning a tracked value into {into} would lose its gradient.\n"
                "  To build an array:    np.stack([a, b]) or np.array([a, b], like=a)\n"
                "  To store into one:    start from np.zeros_like(x) or np.zeros(n, like=x)\n"
                "  For math.f(x):        np.f(x)\n"
                "  For A.dot(x):         A @ x\n"
                "  For SciPy:            np.linalg, flux.linalg, scipy.fft, scipy.special's\n"
                "                        ufuncs, or else flux.custom_gradient\n"
                "  To drop the gradient: flux.detach(x) or x.item()"
            )
        return self.concrete()


def _once_settled(name: str) -> Method:
    return lambda self: getattr(settled(self), name)()


class Draft(NumpySurface):
    """An array that is being filled. Asked anything, it first becomes what it stands for."""

    __slots__ = ()

    unwrapped, concrete, snapshot = map(_once_settled, ("unwrapped", "concrete", "snapshot"))
    differentiated, scope = map(_once_settled, ("differentiated", "scope"))
