"""What every rule is: a value that turns a gradient into the step to subtract from a parameter."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator
from numbers import Integral, Real
from typing import Any, Literal, TypeVar, dataclass_transform

import numpy as np

from flux.habits import SPELLINGS, knows_habits
from flux.tree.containers import LayerBase
from flux.tree.leaves import Array, briefly, is_array
from flux.tree.walking import walk

Rate = Any
"""A number, or a function from the step, counted from 0, to a number."""

Slots = tuple[Array, ...]

F = TypeVar("F", bound=Callable[..., Any])

_SHAPES_THE_PLAN = ("n", "p")
"""Numbers that a rule may branch on, and that are therefore not inputs of a plan."""


@dataclass_transform(eq_default=False)
@dataclasses.dataclass(eq=False)
class Rule:
    """Immutable numbers, declared as a dataclass's fields are, and two functions.

    In a compiled step the numbers are inputs of the plan, so ``apply`` must not branch on them.
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, eq=False)
        cls.__init__ = knows_habits(cls.__init__)  # type: ignore[method-assign]

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, list):
                value = vars(self)[name] = tuple(value)
            if name in _ALLOWED and (isinstance(value, LayerBase) or not _ALLOWED[name][1](value)):
                what = f"{type(self).__name__}'s {name} must be {_ALLOWED[name][0]}"
                if _holds_parameters(value):
                    raise TypeError(f"{what}, but it was given parameters. {SPELLINGS['params=']}")
                raise ValueError(f"{what}, but is {briefly(value)}.")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or name not in self.__dataclass_fields__:
            raise dataclasses.FrozenInstanceError(
                f"A rule cannot be changed. Make a new {type(self).__name__}, or for the state "
                f"opt = flux.setup(rule, model), call flux.adjust(opt, {name}=...)."
            )
        vars(self)[name] = value

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    @property
    def stages(self) -> tuple["Rule", ...]:
        """The simple rules that a gradient passes through, in order."""
        return (self,)

    def init(self, x: Array) -> Slots:
        """Return the arrays to keep for the parameter ``x``: zeros of its shape."""
        return ()

    def apply(self, slots: Slots, x: Array, g: Array, t: Array) -> tuple[Slots, Array]:
        """Return the new slots and the step, at the ``t``-th update of ``x``, counted from 1.

        It may update the slots in place, which spares the eager path much memory traffic.
        """
        raise NotImplementedError


def sparing(part: Literal["elements", "rows"]) -> Callable[[F], F]:
    """Mark a method under which such a part, if its gradient is zero, has no step and no effect.

    It may then be given only the parts that a look-up has touched. The mark is on the method and
    not on the rule, so that a subclass which replaces the method does not inherit it.
    """

    def mark(method: F) -> F:
        method.spares = part  # type: ignore[attr-defined]
        return method

    return mark


def zeros(*likes: Array) -> Slots:
    return tuple(np.zeros(like.shape, like.dtype) for like in likes)


def averaged(average: Array, new: Array, decay: float) -> Array:
    average *= decay
    average += (1 - decay) * new
    return average


def map_numbers(f: Callable[[Any], Any], rule: Any, but: tuple[str, ...] = _SHAPES_THE_PLAN) -> Any:
    """Copy ``rule`` with ``f`` applied to each of its numbers and schedules, in order."""
    if isinstance(rule, Rule):
        twin = copy.copy(rule)
        fields = {name: field for name, field in vars(rule).items() if name not in but}
        vars(twin).update({name: map_numbers(f, field, but) for name, field in fields.items()})
        return twin
    if isinstance(rule, tuple):
        return tuple(map_numbers(f, entry, but) for entry in rule)
    is_number = isinstance(rule, Real) and not isinstance(rule, bool)
    return f(rule) if is_number or callable(rule) else rule


def map_rules(f: Callable[[Rule], Rule], rule: Any) -> Any:
    """Copy ``rule`` with ``f`` applied to it and to each rule inside it."""
    if isinstance(rule, Rule):
        twin = copy.copy(rule)
        vars(twin).update({name: map_rules(f, field) for name, field in vars(rule).items()})
        return f(twin)
    return tuple(map_rules(f, entry) for entry in rule) if isinstance(rule, tuple) else rule


def rules_in(rule: Any) -> Iterator[Rule]:
    if isinstance(rule, Rule):
        yield rule
    for inner in vars(rule).values() if isinstance(rule, Rule) else rule:
        if isinstance(inner, Rule | tuple):
            yield from rules_in(inner)


def require_rule(caller: str, rule: Any) -> None:
    if not isinstance(rule, Rule):
        is_class = isinstance(rule, type) and issubclass(rule, Rule)
        example = f"flux.{rule.__name__ if is_class else 'Adam'}()"
        raise TypeError(f"{caller} needs a rule, such as {example}, but got {briefly(rule)}.")


def require_rate(what: str, value: Any) -> None:
    if not _within(value, math.inf):
        raise ValueError(f"{what} must be a finite number, not negative, but is {briefly(value)}.")


def _holds_parameters(value: Any) -> bool:
    nodes = (node for _, node, _ in walk(value))
    return any(isinstance(x, LayerBase | Iterator) or (is_array(x) and x.ndim) for x in nodes)


def _within(value: Any, limit: float) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < limit


def _pair(value: Any, limit: float) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and all(_within(v, limit) for v in value)


_Range = tuple[str, Callable[[Any], bool]]
_RATE: _Range = "a finite number, not negative", lambda v: callable(v) or _within(v, math.inf)
_FLAG: _Range = "True or False", lambda v: isinstance(v, bool)
_ALLOWED: dict[str, _Range] = {
    **dict.fromkeys(("lr", "eps", "weight_decay", "delta", "omega"), _RATE),
    **dict.fromkeys(("centred", "couple"), _FLAG),
    **dict.fromkeys(("ell", "gamma"), ("two numbers, not negative", lambda v: _pair(v, math.inf))),
    "betas": ("two numbers in [0, 1)", lambda v: _pair(v, 1)),
    "rho": ("a number in [0, 1)", lambda v: _within(v, 1)),
    "n": ("a positive integer", lambda v: isinstance(v, Integral) and int(v) > 0),
    "p": ("a number, at least 1", lambda v: isinstance(v, Real) and float(v) >= 1),
}
