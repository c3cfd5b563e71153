"""Input sizes given as ``None``: a constructor is put off until ``flux.build`` shows it a batch.

Meanwhile the layer has a class of the same name that stands in for its own. Building runs the
real constructor on the same object, so nothing of this is left in a built layer.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from flux.core.operands import as_array
from flux.core.randomness import drawing_from
from flux.functional.activations.common import identity
from flux.functional.initialisers import zeros32
from flux.habits import ATTRIBUTES
from flux.tree.layer import Layer
from flux.tree.leaves import Array, describe, is_array
from flux.tree.shape_errors import LayerShapeError
from flux.tree.unbuilt import IS_UNBUILT, Unbuilt, builder, unbuilt_layers

F = TypeVar("F", bound=Callable[..., None])


def infers(name: str, size: Callable[..., Any] | None = None) -> Callable[[F], F]:
    """Decorate a layer's ``__init__``, so that its argument ``name`` may be ``None``.

    The constructor is then put off until ``build``, which passes it the length of the last axis
    of the layer's first input, or else ``size(*inputs)``. In a tuple of sizes, each ``None`` is
    filled in, counting from the end. If the argument is an unbuilt layer, that is built first,
    from the same inputs.
    """

    def decorate(init: F) -> F:
        signature, original = inspect.signature(init), inspect.unwrap(init)
        if name not in signature.parameters:
            raise TypeError(f"{init.__qualname__} has no argument {name!r} to infer.")

        @functools.wraps(init)
        def constructor(layer: Layer, /, *args: Any, **kwargs: Any) -> None:
            try:
                given = signature.bind(layer, *args, **kwargs).arguments
            except TypeError:
                given = {}  # the call below says what is wrong, in Python's usual words
            if name not in given or not _is_open(given[name]):
                init(layer, *args, **kwargs)
                return
            if init.__module__.startswith("flux.") and not isinstance(given[name], Layer):
                _check_arguments(init, name, signature.bind(layer, *args, **kwargs))
            kinds = (kind for kind in type(layer).__mro__ if "__init__" in vars(kind))
            owner = next(k for k in kinds if inspect.unwrap(vars(k)["__init__"]) is original)
            # The empty array follows flux.gpu and flux.f16, and so tells where the weights go.
            like = np.zeros(0, np.float32)
            vars(layer).update(_unbuilt=Unbuilt(owner), _call=(args, kwargs), _like=like)
            kind: type = type(layer)
            object.__setattr__(layer, "__class__", _waiting(kind))

        vars(constructor).update(inferred=name, size=size)
        return cast(F, constructor)

    return decorate


class _SomeSize(int):
    """Stands for a size in a trial of a constructor, whose complaints then show it as written."""

    def __repr__(self) -> str:
        return "None"


def _check_arguments(init: Callable[..., None], name: str, call: inspect.BoundArguments) -> None:
    """Raise now, at the line that is at fault, what ``init`` would raise at any size."""
    layer, given = call.args[0], call.arguments[name]
    call.apply_defaults()
    for arguments in call.arguments, call.arguments.get("options", {}):
        for key, value in arguments.items():  # the user's functions may draw numbers, or be slow
            if key.startswith("init") and callable(value):
                arguments[key] = zeros32
            elif key == "norm" and callable(value):
                arguments[key] = lambda _: identity

    def complaint(size: int) -> Exception | None:
        call.arguments[name] = _with_size(given, size)
        try:
            with drawing_from(0):
                init(object.__new__(type(layer)), *call.args[1:], **call.kwargs)
        except (TypeError, ValueError) as error:
            return error
        return None

    error = complaint(_SomeSize(1))
    if isinstance(error, TypeError) or (error and str(error) == str(complaint(96))):
        raise error


def _with_size(given: Any, size: int) -> Any:
    return size if given is None else tuple(size if n is None else n for n in given)


def last_axis(x: Any) -> int:
    return _shape_of(x, 1)[-1]


def is_built(layer: Any) -> bool:
    return not isinstance(layer, _Waiting)


def constructor_for(
    layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Callable[[], None]:
    """Read the sizes off the arguments of a call of ``layer``. Return what then constructs it."""
    constructor, call = layer._unbuilt.owner.__init__, _bound(layer)
    given = call.arguments[constructor.inferred]
    if isinstance(given, Layer):
        given(*args, **kwargs)
    else:
        try:
            named = inspect.signature(own_class(layer).__call__).bind(layer, *args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{layer!r} cannot be called so: {error}.") from None
        try:
            call.arguments[constructor.inferred] = _filled(given, constructor.size, named.args[1:])
        except _NoAxis as error:
            raise LayerShapeError(str(error), layer) from None
    return _constructing(layer, call)


def sized_constructor(layer: Any, size: int) -> Callable[[], None]:
    """Return what constructs ``layer``, and any that it wraps, with ``size`` for each ``None``."""
    name, call = layer._unbuilt.owner.__init__.inferred, _bound(layer)
    given = call.arguments[name]
    if isinstance(given, Layer):
        for inner in reversed(unbuilt_layers(given).values()):
            sized_constructor(inner, size)()
    else:
        call.arguments[name] = _with_size(given, size)
    return _constructing(layer, call)


def _constructing(layer: Any, call: inspect.BoundArguments) -> Callable[[], None]:
    constructor = layer._unbuilt.owner.__init__

    def construct() -> None:
        object.__setattr__(layer, "__class__", own_class(layer))
        del vars(layer)["_unbuilt"], vars(layer)["_call"]
        later = dict(vars(layer))  # set by a subclass's constructor, or by the user
        constructor(*call.args, **call.kwargs)
        vars(layer).update(later)
        del vars(layer)["_like"]

    return construct


def spelled_arguments(layer: Any) -> list[str]:
    """Spell the arguments of an unbuilt layer's constructor, but for keywords at their default."""
    call = _bound(layer)
    words: list[str] = []
    for name, value in list(call.arguments.items())[1:]:
        parameter = call.signature.parameters[name]
        if parameter.kind is parameter.VAR_POSITIONAL:
            words += map(describe, value)
        elif parameter.kind is parameter.VAR_KEYWORD:
            words += (f"{option}={describe(setting)}" for option, setting in value.items())
        elif name not in layer._call[1]:
            words.append(describe(value))
        elif is_array(value) or value != parameter.default:
            words.append(f"{name}={describe(value)}")
    return words


class _Waiting:
    """What an unbuilt layer does in place of what its own class would."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (build := builder.get()) is None:
            raise LayerShapeError(IS_UNBUILT, self)
        build(self, args, kwargs)
        return self(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ATTRIBUTES:
            return object.__getattribute__(self, name)  # raises again, with flux's spelling
        if builder.get() is None:
            raise AttributeError(f"Cannot read .{name}: {self!r} {IS_UNBUILT}")
        raise AttributeError(
            f"flux.build learns the size of {self!r} from its first call, but its .{name} is read "
            "before that. Give this layer its size."
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(spelled_arguments(self))})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (own_class(self),), self.__getstate__()


@functools.cache
def _waiting(kind: type) -> type:
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return kind if issubclass(kind, _Waiting) else type(kind.__name__, (_Waiting, kind), names)


def _blank(kind: type) -> Any:
    return object.__new__(_waiting(kind))


def own_class(layer: Any) -> Any:
    return type(layer) if is_built(layer) else type(layer).__bases__[1]


def _bound(layer: Any) -> inspect.BoundArguments:
    args, kwargs = layer._call
    return inspect.signature(layer._unbuilt.owner.__init__).bind(layer, *args, **kwargs)


def _is_open(argument: Any) -> bool:
    if isinstance(argument, Layer):
        return bool(unbuilt_layers(argument))
    return any(n is None for n in (argument if isinstance(argument, tuple | list) else [argument]))


def _filled(given: Any, size: Callable[..., Any] | None, inputs: tuple[Array, ...]) -> Any:
    if given is None:
        return last_axis(inputs[0]) if size is None else size(*inputs)
    found = _shape_of(inputs[0], len(given)) if size is None else size(*inputs)
    pairs = zip(given, found[-len(given) :], strict=False)
    return tuple(seen if n is None else n for n, seen in pairs)


class _NoAxis(Exception):
    pass


def _shape_of(x: Any, axes: int) -> tuple[int, ...]:
    if isinstance(x, dict) or (isinstance(x, tuple) and any(map(is_array, x))):
        raise _NoAxis(f"needs one array but got a {type(x).__name__} of {len(x)}. Pick one first.")
    if len(shape := x.shape if hasattr(x, "shape") else as_array(x).shape) < axes:
        raise _NoAxis(f"needs inputs with at least {axes} axes to take sizes from but got {shape}.")
    return tuple(map(int, shape))
