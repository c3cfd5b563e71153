"""What a rule remembers about one model."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flux.ops.primitive import Box
from flux.optim.rules import Rule, Slots, map_numbers, require_rate
from flux.tree.leaves import Array, Tree
from flux.tree.parameters import all_parameters, path_to, refuse_overlaps

Parameters = Sequence[tuple[Array, bool]]
"""A model's distinct float arrays, in order, each with whether it is frozen."""


class OptimiserState:
    """A rule, with its slots and a count of updates for each parameter. ``setup`` makes one."""

    def __init__(self, rule: Rule, arrays: Sequence[Array]) -> None:
        self.step = 0
        """How many updates have been made."""
        self._layout = [(x.shape, x.dtype) for x in arrays]
        self._counts = [0] * len(arrays)
        self._slots: list[Slots] = [
            rule.init(np.broadcast_to(np.zeros((), working_dtype(x)), x.shape)) for x in arrays
        ]
        self._set_rule(rule)

    @property
    def rule(self) -> Rule:
        """The rule as it now stands. ``adjust`` changes it."""
        return self._rule

    def __repr__(self) -> str:
        return f"<{self._rule!r} for {len(self._slots)} arrays, after {self.step} steps>"

    def _set_rule(self, rule: Rule) -> None:
        self._rule = rule
        self._settings: list[Any] = []
        self._form = repr(map_numbers(self._settings.append, rule))  # the rule without its numbers
        is_scheduled = any(map(callable, self._settings))
        self._fixed: Rule | None = None if is_scheduled else map_numbers(float, rule)

    def _numbers(self) -> list[float]:
        """Return the rule's numbers for the coming step."""
        return [self._scheduled(s) if callable(s) else float(s) for s in self._settings]

    def _rule_now(self) -> Rule:
        """Return the rule with a float for each number and schedule."""
        if self._fixed is not None:
            return self._fixed
        numbers = iter(self._numbers())
        return map_numbers(lambda _: next(numbers), self._rule)  # type: ignore[no-any-return]

    def _scheduled(self, schedule: Callable[[int], Any]) -> float:
        value = np.asarray(schedule(self.step)).item()
        require_rate(f"The schedule's value at step {self.step}", value)
        return float(value)

    def _advance(self, updated: Sequence[int]) -> None:
        self.step += 1
        for i in updated:
            self._counts[i] += 1

    def _check_fits(self, model: Tree, parameters: Parameters) -> None:
        found = [(x.shape, x.dtype) for x, _ in parameters]
        if found != self._layout:
            raise ValueError(
                f"This optimiser was set up for another model: {self._mismatch(model, parameters)}"
                ". Call flux.setup again after changing a model's structure or dtype."
            )
        for x, frozen in parameters:
            if not (frozen or isinstance(x, Box) or x.flags.behaved):
                raise ValueError(
                    f"{path_to(x, model)} is read-only or unaligned, so it cannot be trained. "
                    "Replace it with a .copy(), or freeze its layer."
                )

    def _mismatch(self, model: Tree, parameters: Parameters) -> str:
        for (x, _), (shape, dtype) in zip(parameters, self._layout, strict=False):
            if (x.shape, x.dtype) != (shape, dtype):
                return f"{path_to(x, model)} is {x.dtype} {x.shape}, not {dtype} {shape}"
        return f"this one has {len(parameters)} arrays, not {len(self._layout)}"

    def _map_arrays(self, f: Callable[[Array], Array]) -> "OptimiserState":
        twin = copy.copy(self)
        twin._slots = [tuple(map(f, slots)) for slots in self._slots]
        twin._counts = list(self._counts)
        return twin


def working_dtype(x: Array) -> Any:
    """Return the dtype that a rule computes in. In float16, squares and ``eps`` would vanish."""
    return np.dtype(np.float32) if x.dtype.char == "e" else x.dtype


def setup(rule: Rule, model: Tree) -> OptimiserState:
    """Return the state with which ``rule`` will train ``model``."""
    if not isinstance(rule, Rule):
        hint = f"{rule.__name__}()" if isinstance(rule, type) else "flux.Adam()"
        raise TypeError(f"setup takes a rule and then the model, as in flux.setup({hint}, model).")
    arrays = [x for x, _ in all_parameters(model)]
    if not arrays:
        raise ValueError(
            f"This {type(model).__name__} has no parameters to train. They must be float arrays "
            "held by a flux.Layer, a dataclass, a list, a tuple or a dict."
        )
    for x in arrays:
        if not x.dtype.isnative:
            raise ValueError(
                f"{path_to(x, model)} has another machine's byte order. "
                f"Replace it with its .astype(np.{x.dtype.name})."
            )
    refuse_overlaps(model, arrays)
    return OptimiserState(rule, arrays)


def adjust(opt: OptimiserState, **changes: Any) -> None:
    """Change numbers of the rule, such as ``lr``, and keep its state."""
    require_state(opt)
    if unknown := changes.keys() - vars(opt.rule).keys():
        raise TypeError(
            f"{type(opt.rule).__name__} has no {min(unknown)!r} to adjust. "
            f"It has {', '.join(vars(opt.rule))}."
        )
    opt._set_rule(dataclasses.replace(opt.rule, **changes))


def require_state(opt: Any) -> None:
    if not isinstance(opt, OptimiserState):
        raise TypeError(
            f"opt must be the state from flux.setup(rule, model), not a {type(opt).__name__}."
        )
