"""The base of all primitives: the operations that every other one is written in."""

import functools
import inspect
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import Any, ClassVar, Protocol, dataclass_transform

import numpy as np

from flux.core.box import Box
from flux.core.sizes import is_fixed, present
from flux.fast_paths import fast_path
from flux.tree.leaves import Array, Shape

DType = np.dtype[Any]
Operands = Sequence[Array]
Tangents = dict[int, Array]
"""How some operands change, by position. Each has its operand's shape and dtype."""

NOTHING, RESULT, OPERAND, EVERYTHING = 0, 1, 2, -1
"""Sets of the values that a derivative reads, as bits. Operand ``i`` is ``OPERAND << i``."""


class Typed(Protocol):
    """What a shape rule knows of an operand. ``weak`` marks a Python number."""

    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> DType: ...
    @property
    def weak(self) -> bool: ...


class Primitive:
    """An operation that states its value, its shape rule and its derivative in one place.

    Calling it hands the operands to the newest trace among them, or to NumPy if all are plain.
    """

    __slots__ = ()

    differentiable: bool = True
    may_refuse: bool = False
    """Whether ``vjp`` raises for some gradients and not for others."""
    shows_logits: bool = False
    """Whether it makes probabilities, so that a loss may walk back to its operand."""
    is_check: bool = False
    """Whether it can raise on bad numbers, and so must run even if its result is unused."""
    per_call: ClassVar[bool] = False
    """Whether it carries a user's function, and so differs on every call."""

    decompose: Callable[..., Array] | None = None
    """The same result in simpler primitives, which the compiler has kernels for."""

    with_residuals: Callable[..., Operands] | None = None
    """The result, and then any by-products that ``vjp`` would like to find after its operands."""

    value: Callable[..., Array]
    """The result on plain operands. It may be a view of one, and is never written to."""

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        """Return the result's shape and dtype, or raise what NumPy would."""
        raise NotImplementedError

    def vjp(self, i: int, g: Array, out: Array, args: Operands) -> Array | None:
        """Return operand ``i``'s share of the gradient ``g``, written in primitives.

        The backward pass undoes broadcasting and promotion, so a rule need not.
        """
        raise NotImplementedError

    def jvp(self, tangents: Tangents, out: Array, args: Operands) -> Array | None:
        """Return how the result changes, or ``NotImplemented`` to have ``vjp`` transposed.

        The forward pass broadcasts and casts it to the result's type. ``None`` stands for zeros.
        """
        return NotImplemented

    def reads(self, i: int) -> int:
        """Return the values whose numbers operand ``i``'s derivative needs, in either direction.

        A tape frees the others, and gives the rules only their shapes and dtypes.
        """
        return EVERYTHING

    def over_batch(self, size: int) -> "Primitive | None":
        """Return the primitive that does the same when every operand has a new first axis."""
        return None

    def batched(self, args: Operands, mapped: Sequence[bool], size: int) -> Array | None:
        """Apply it to ``size`` examples at once, for ``vmap``, and stack their results.

        The ``mapped`` operands have an axis for the examples in front. ``None`` means that there
        is no better way than one example at a time.
        """
        primitive = self.over_batch(size)
        return None if primitive is None else primitive(*all_mapped(args, mapped, size))

    @fast_path
    def __call__(self, *args: Array) -> Array:
        for arg in args:
            if isinstance(arg, Box):
                return arg.trace_.apply(self, args)
        return self.value(*args)


class Linear(Primitive):
    """A primitive that is linear in all its operands at once, as a slice or a sum is."""

    __slots__ = ()

    indices_from: int | None = None
    """If its last operands are positions, and not data: where they begin."""

    def jvp(self, tangents: Tangents, out: Array, args: Operands) -> Array:
        data, like = args[: self.indices_from], next(iter(tangents.values()))
        changes = (
            tangents[i] if i in tangents else np.zeros_like(like, shape=x.shape)
            for i, x in enumerate(data)
        )
        return self(*changes, *args[len(data) :])

    def reads(self, i: int) -> int:
        return NOTHING if self.indices_from is None else -OPERAND << self.indices_from


class Bilinear(Primitive):
    """A primitive that is linear in each of two operands, as a product is."""

    __slots__ = ()

    def jvp(self, tangents: Tangents, out: Array, args: Operands) -> Array:
        return total(self(args[0], t) if i else self(t, args[1]) for i, t in tangents.items())

    def reads(self, i: int) -> int:
        return OPERAND << 1 - i


class SelfAdjoint(Primitive):
    """A primitive whose Jacobians are symmetric, so that ``vjp`` serves in both directions."""

    __slots__ = ()

    def jvp(self, tangents: Tangents, out: Array, args: Operands) -> Array | None:
        return total(self.vjp(i, t, out, args) for i, t in tangents.items())


def total(terms: Iterable[Array | None]) -> Array | None:
    """Add up ``terms``. Among them and as the result, ``None`` stands for zeros."""
    given = [term for term in terms if term is not None]
    return functools.reduce(operator.add, given) if given else None


_interned: "weakref.WeakValueDictionary[Any, Any]" = weakref.WeakValueDictionary()


class _Interning(type):
    @functools.lru_cache(maxsize=4096)  # noqa: B019
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        new = super().__call__(*args, **kwargs)
        return _interned.setdefault((cls, *vars(new).values()), new)


@dataclass_transform(frozen_default=True)
class Parametrised(Primitive, metaclass=_Interning):
    """A primitive with settings, declared as a dataclass's fields are.

    Equal ones are the same object, because a recording looks up every operation that it sees.
    """

    _fields: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        declared = inspect.get_annotations(cls).items()
        cls._fields += tuple(name for name, kind in declared if "ClassVar" not in str(kind))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # By hand, since generating each class's methods would add a quarter to the import.
        given = dict(zip(self._fields, args, strict=False)) | kwargs
        for name in self._fields:
            setattr(self, name, given[name] if name in given else getattr(self, name))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, vars(self).values()))})"


class Stackable(Parametrised):
    """A primitive that does the same whatever axes are added in front of its operands.

    Unless it says otherwise, its result has the shape and dtype of its first operand.
    """

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        return args[0].shape, args[0].dtype

    def over_batch(self, size: int) -> Primitive:
        return self


@functools.lru_cache(maxsize=4096)
def broadcast_shapes(*shapes: Shape) -> Shape:
    if all(map(is_fixed, shapes)):
        return np.broadcast_shapes(*shapes)
    result: list[int] = []
    for sizes in zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        first, *others = [size for size in sizes if size != 1] or [1]
        if any(size != first for size in others):
            np.broadcast_shapes(*present(shapes))  # for its error
        result.append(next(filter(is_fixed, [first, *others]), first))
    return tuple(result[::-1])


def repeated(x: Array, size: int) -> Array:
    """Return ``x`` with a new first axis, along which it is the same."""
    return np.broadcast_to(x, (size, *np.shape(x)))


def all_mapped(args: Operands, mapped: Sequence[bool], size: int) -> list[Array]:
    """Give the operands that all examples share an axis for the examples too."""
    return [a if has_axis else repeated(a, size) for a, has_axis in zip(args, mapped, strict=True)]
