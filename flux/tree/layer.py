"""The base class of every layer."""

import copy
import dis
import inspect
from reprlib import recursive_repr
from typing import Any, Self

import numpy as np

from flux.habits import ATTRIBUTES, SWITCHES
from flux.tree.containers import LayerBase
from flux.tree.leaves import describe
from flux.tree.parameters import OverlapWatch, watched_state


class Layer(LayerBase):
    """A node of a model. Subclass it, set attributes and define ``__call__``.

    Its float arrays are its parameters, also those inside lists, dicts and other layers.
    Nothing is registered, and there is no ``super().__init__()`` to call.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if vars(cls).get("__slots__"):
            raise TypeError(
                f"{cls.__name__} cannot have __slots__, as flux would not find the parameters "
                "in them. Remove __slots__, or slots=True."
            )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Return the layer's output. Every subclass defines this."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, x).")

    def __setattr__(self, name: str, value: Any) -> None:
        self._refuse_lost_write(name)
        if name in SWITCHES and isinstance(value, int | np.bool_) and not _uses(type(self), name):
            raise AttributeError(
                f"Setting {type(self).__name__}.{name} would have no effect. "
                f"{ATTRIBUTES[name]} For a setting of your own by this name, declare it in "
                "the class."
            )
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self._refuse_lost_write(name)
        super().__delattr__(name)

    def __getstate__(self) -> dict[str, Any]:
        return watched_state(self, {name: x for name, x in vars(self).items() if name != "_scope"})

    def __deepcopy__(self, memo: dict[Any, Any]) -> Self:
        twin = memo[id(self)] = copy.copy(self)
        memo.setdefault(OverlapWatch, OverlapWatch()).add(self)  # a view may be in a sibling
        vars(twin).update(copy.deepcopy(dict(vars(twin)), memo))
        return twin

    @recursive_repr()
    def __repr__(self) -> str:
        fields = (
            f"{name}={describe(value)}" for name, value in vars(self).items() if name[0] != "_"
        )
        return f"{type(self).__name__}({', '.join(fields)})"

    def __dir__(self) -> list[str]:
        return [n for n in super().__dir__() if n not in ATTRIBUTES or hasattr(self, n)]

    def _refuse_lost_write(self, name: str) -> None:
        if is_being_differentiated(self):
            raise AttributeError(
                f"Cannot set {type(self).__name__}.{name} inside a gradient: this layer is a "
                f"copy, so the change would be lost. Make it a flux.Buffer and assign to "
                f"self.{name}.value, or return the value."
            )


class Wrapped(Layer):
    """A layer called in another way, such as compiled. Its paths and saved files stay the same."""

    _name: str

    def __init__(self, layer: Layer) -> None:
        self.layer = layer

    def __repr__(self) -> str:
        return f"{self._name}({self.layer!r})"

    def _label(self, attribute: str) -> str:
        return "" if attribute == "layer" else super()._label(attribute)


def is_being_differentiated(layer: Layer) -> bool:
    """Tell whether ``layer`` is the copy that a gradient in progress has made."""
    return layer._scope is not None and layer._scope.open


class _Habit:
    """An attribute that other libraries' models have. Reading it answers with flux's spelling.

    A ``__getattr__`` would do the same, but would slow the reading of every other attribute.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, layer: Layer | None, kind: type[Layer]) -> Any:
        try:  # a base class that comes after Layer may have it
            return getattr(super(Layer, kind if layer is None else layer), self._name)
        except AttributeError:
            advice = ATTRIBUTES[self._name]
            raise AttributeError(f"{kind.__name__} has no {self._name}. {advice}") from None


for _habit in ATTRIBUTES:
    setattr(Layer, _habit, _Habit(_habit))


def _uses(kind: type, name: str) -> bool:
    """Tell whether a user's class gives ``name`` a meaning: declares it, takes it or reads it."""
    own = [base for base in kind.__mro__ if not base.__module__.startswith("flux.")]
    if any(name in vars(base) or name in inspect.get_annotations(base) for base in own):
        return True
    members = (getattr(m, "fget", m) for base in own for m in vars(base).values())
    functions = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    codes = [f.__code__ for f in functions if inspect.isfunction(f)]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
        reads = (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_ATTR")
        if name in (*code.co_varnames, *code.co_cellvars, *reads):
            return True
    return False
