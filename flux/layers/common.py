"""What the constructors, calls and reprs of flux's own layers have in common."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from flux.core.operands import as_array
from flux.dtypes import working_dtype
from flux.errors import ShapeError
from flux.functional.activations.common import Activation, as_floats, identity
from flux.functional.arguments import is_count
from flux.functional.initialisers import Initialiser
from flux.habits import knows_habits, unknown_keyword
from flux.ops.elementwise import cast
from flux.tree.layer import Layer
from flux.tree.leaves import Array, Shape, briefly, describe
from flux.tree.shape_errors import LayerShapeError


class Builtin(Layer):
    """A layer of flux's own, which prints as the call that makes it, and whose errors name it."""

    _sized_by = ""
    """The weight whose shape tells the sizes. In the gradient of a frozen layer it is ``None``."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in {"__init__", "__call__"} & vars(cls).keys():
            method = vars(cls)[name]
            # The layers that are called most spare themselves a wrapper, by taking **unknown.
            if cls.__module__.startswith("flux.") and "unknown" not in method.__annotations__:
                setattr(cls, name, knows_habits(method))

    def __repr__(self) -> str:
        if not self._sized_by:
            return self._spelled()
        weight = getattr(self, self._sized_by)
        return super().__repr__() if weight is None else self._spelled(*self._shown(weight.shape))

    def _shown(self, shape: Shape) -> tuple[Any, ...]:
        return shape

    def _spelled(self, /, *args: Any, always: str = "", **settings: Any) -> str:
        """Spell the constructor's call: ``args``, and then the arguments that follow those.

        Each is read from ``settings``, or else from the attribute of its name. One that has its
        default is left out, unless it is the one to show ``always``. A bias shows as whether there
        is one, and a generator has no spelling.
        """
        words, settings = list(map(describe, args)), vars(self) | settings
        for place, (name, parameter) in enumerate(_parameters(type(self)).items()):
            is_positional = parameter.kind is not parameter.KEYWORD_ONLY
            if (is_positional and place < len(args)) or name not in settings or name == "rng":
                continue
            value, default = settings[name], parameter.default
            if name.endswith("bias") and not isinstance(value, bool):
                value = value is not None
            if default is parameter.empty or name == always or value != default:
                is_bare = is_positional and default in (parameter.empty, identity)
                words.append(describe(value) if is_bare else f"{name}={describe(value)}")
        return f"{type(self).__name__}({', '.join(words)})"

    def _needs(self, wanted: str, given: Any) -> str:
        """Word the complaint about an argument of the constructor."""
        shown = describe(given) if callable(given) else briefly(given)
        return f"{type(self).__name__} needs {wanted} but got {shown}."

    def _misfit(self, wanted: str, given: Any, hint: str = "") -> LayerShapeError:
        """Return the error for an input, which will say where in the model this layer is."""
        return LayerShapeError(f"needs {wanted} but got {given}. {hint}".rstrip(), self)

    def _unexpected(self, keywords: dict[str, Any]) -> TypeError:
        """Return the error for a call with keywords that this layer lacks, such as ``training``."""
        return unknown_keyword(f"A call of {type(self).__name__}", keywords)

    def _require_sizes(self, **sizes: Any) -> None:
        for name, size in sizes.items():
            if not (is_count(size) and size > 0):
                raise ValueError(self._needs(f"a positive integer for {name}", size))

    def _checked_shape(self, shape: tuple[Any, ...]) -> Shape:
        """Return the sizes that the constructor took as ``*shape``."""
        name = type(self).__name__
        if not shape:
            raise TypeError(f"{name} needs the sizes of the last axes, as in {name}(64).")
        if callable(shape[-1]):
            raise TypeError(f"{name} takes its activation by name: act={describe(shape[-1])}.")
        if isinstance(shape[0], tuple | list):
            raise TypeError(f"{name} takes one argument for each size: {name}(*{shape[0]}).")
        for size in shape:
            self._require_sizes(size=size)
        return tuple(map(int, shape))

    def _checked_act(self, act: Activation) -> Activation:
        if not callable(act):
            raise TypeError(self._needs("a function for act, such as flux.relu,", act))
        return act

    def _drawn(self, init: Initialiser, *shape: int) -> Array:
        weight = as_floats(init(*shape))
        if weight.shape != shape:
            name = type(self).__name__
            raise ShapeError(f"{name} asked its init for shape {shape} but got {weight.shape}.")
        return weight

    def _bias_for(self, bias: Any, dtype: Any, *shape: int) -> Array | None:
        """Return zeros for true, ``None`` for false, or the array given."""
        if bias is None or isinstance(bias, bool | np.bool_):
            return np.zeros(shape, dtype) if bias else None
        bias = as_array(bias)
        if bias.shape != shape:
            raise ShapeError(self._needs(f"a bias of shape {shape}", bias.shape))
        # In a model converted before it was built, the weight is yet to follow. A cast would untie.
        is_converted = "_like" in vars(self) and bias.dtype == vars(self)["_like"].dtype
        return bias if is_converted else cast(bias, dtype)

    def _blaming(self, f: Callable[..., Array], *args: Any) -> Array:
        """Call a function of ``flux.functional``, so that its complaint names this layer instead.

        Such a complaint begins with the function's name: "conv needs ... but got ...".
        """
        try:
            return f(*args)
        except LayerShapeError:
            raise
        except ShapeError as error:
            raise LayerShapeError(str(error).partition(" ")[2], self) from None


def _parameters(kind: Any) -> dict[str, inspect.Parameter]:
    """Return those of flux's constructor for ``kind``, with any that it passes on as options."""
    kind = next(base for base in kind.__mro__ if base.__module__.startswith("flux.layers."))
    own = dict(list(inspect.signature(kind.__init__).parameters.items())[1:])
    return _parameters(kind.__base__) | own if "options" in own else own


def as_setting(value: Any) -> Any:
    """Return numbers as Python's own, in tuples, lest they be taken for a layer's arrays."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return tuple(map(as_setting, value)) if isinstance(value, list | tuple) else value


def cast_like(weight: Array, x: Array) -> Array:
    """Return an input in the dtype that goes with this weight. A complex one stays complex."""
    x = as_array(x)
    return x if x.dtype.kind == "c" else cast(x, working_dtype(weight.dtype))
