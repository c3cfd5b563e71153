"""What a rule remembers about one model."""

import copy
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from flux.core.box import Box, fetched
from flux.core.budget import Budgeted, PlanBudget
from flux.dtypes import is_inexact
from flux.fast_paths import fast_path
from flux.habits import SPELLINGS
from flux.optim.chains import AccumGrad
from flux.optim.pipeline import initial_slots
from flux.optim.progress import Progress
from flux.optim.rules import (
    Rule,
    Slots,
    map_numbers,
    map_rules,
    require_rate,
    require_rule,
    rules_in,
)
from flux.tree.leaves import Array, OnDevice, Tree, briefly, device_name
from flux.tree.parameters import Parameters, path_to, refuse_overlaps
from flux.tree.unreachable_layers import refuse_hidden_layers
from flux.tree.walking import walk

Rules = tuple[Rule, ...]


class Window(NamedTuple):
    """The gradients of one parameter that one ``AccumGrad`` holds."""

    number: int = 1
    batches: int = 0
    shares: float = 0.0
    unit: float = 0
    """How many examples make one share: those of the first batch, if that is known."""


class Snapshot(NamedTuple):
    """All that changes in an optimiser's state but its slots, as data that holds no code."""

    step: int
    numbers: list[float | None]
    """The rules' numbers, in order, with ``None`` for a schedule."""
    counts: list[int]
    windows: dict[int, tuple[Window, ...]]
    progress: Progress


class OptimiserState(Budgeted):
    """Rules, with their slots and a count of updates for each parameter. ``setup`` makes one."""

    step: int
    """How many updates have been made."""
    rule_of: Sequence[int]
    """For each parameter, the position of its rule."""
    slots: list[Slots]
    """For each parameter, the arrays that its rule keeps."""
    counts: list[int]
    """For each parameter, how often it has been updated."""
    windows: dict[int, tuple[Window, ...]]
    """By position, for the parameters under an ``AccumGrad``."""
    form: str
    """Stands for the rules without their numbers."""
    progress: Progress
    """What ``train`` and its callbacks need to go on after ``load``."""

    def __init__(self, rules: Rules, arrays: Sequence[Array], rule_of: Sequence[int]) -> None:
        self.step, self.rule_of, self.progress = 0, rule_of, Progress()
        self.counts = [0] * len(arrays)
        self.slots = [initial_slots(rules[r], x) for x, r in zip(arrays, rule_of, strict=True)]
        windows = (tuple(Window() for _ in window_sizes(rules[r])) for r in rule_of)
        self.windows = {i: own for i, own in enumerate(windows) if own}
        self._set_rules(rules)
        self._follow(arrays)

    @property
    def rules(self) -> Rules:
        """The model's rule, then those of its ``parts``, as they stand after any ``adjust``."""
        return self._rules

    def __setattr__(self, name: str, value: Any) -> None:
        if name[0] != "_" and name not in _FIELDS:
            raise AttributeError(
                f"Setting opt.{name} would have no effect on training. To change a rule's number, "
                "call flux.adjust, as in flux.adjust(opt, lr=0.01)."
            )
        vars(self)[name] = value

    def __repr__(self) -> str:
        rules = ", ".join(map(repr, self._rules))
        return f"<{rules} for {len(self.slots)} arrays, after {self.step} steps>"

    def numbers_at(self, step: int) -> list[float]:
        """Return the rules' numbers, with each schedule's value at ``step``."""
        return [_scheduled(s, step) if callable(s) else s for s in self._settings]

    def rules_with(self, numbers: Iterator[Any]) -> Rules:
        """Return the rules with the next of ``numbers`` in the place of each of theirs."""
        return map_numbers(lambda _: next(numbers), self._rules)  # type: ignore[no-any-return]

    @fast_path
    def check_fits(self, parameters: Parameters) -> None:
        """Raise unless it can train ``parameters``, and follow them to their devices."""
        if (found := _layout_of(parameters.arrays)) != self._layout:
            if [each[:2] for each in found] != [each[:2] for each in self._layout]:
                raise ValueError(
                    f"This optimiser was set up for another model: {self._mismatch(parameters)}. "
                    "Call flux.setup again after changing a model's structure or dtype."
                )
            self._follow(parameters.arrays)
        for x in parameters.trained:
            if isinstance(x, np.ndarray) and not x.flags.behaved:
                raise ValueError(
                    f"{parameters.path(x)} is read-only or unaligned, so it cannot be trained. "
                    "Replace it with a .copy(), or freeze its layer."
                )

    def budget(self, purpose: str) -> PlanBudget:
        budgets = self.progress.budgets
        return budgets.get(purpose) or budgets.setdefault(purpose, PlanBudget())

    def snapshot(self) -> Snapshot:
        """Return what a checkpoint or another rank needs beside ``slots``. Nothing is copied."""
        return Snapshot(
            self.step, _numbers_in(self._rules), self.counts, self.windows, self.progress
        )

    def restore(self, snapshot: Snapshot) -> None:
        """Take up ``snapshot``. Where either has a schedule, its own setting stays."""
        self.step, numbers, self.counts, self.windows, self.progress = snapshot
        theirs = iter(numbers)

        def merged(ours: Any) -> Any:
            return ours if (number := next(theirs)) is None or callable(ours) else number

        self._set_rules(map_numbers(merged, self._rules, but=()))

    def map_arrays(self, f: Callable[[Array], Array]) -> "OptimiserState":
        """Return a copy with ``f`` of each slot."""
        twin = copy.copy(self)
        twin.slots = [tuple(map(f, slots)) for slots in self.slots]
        twin._layout = [(shape, dtype, None) for shape, dtype, _ in self._layout]  # to be followed
        twin.restore(copy.deepcopy(self.snapshot()))
        return twin

    def held_on(self) -> list[str]:
        """Return the devices of its slots."""
        return [slots[0].device for slots in self.slots if slots]

    def _set_rules(self, rules: Rules) -> None:
        self._rules = rules
        self._settings: list[Any] = []
        self.form = repr(map_numbers(self._settings.append, rules))
        self._settings = [s if callable(s) else float(s) for s in self._settings]

    def _follow(self, arrays: Sequence[Array]) -> None:
        """Keep each parameter's slots on its device."""
        self._layout = _layout_of(arrays)
        for i, (x, slots) in enumerate(zip(arrays, self.slots, strict=True)):
            if slots and slots[0].device != device_name(x):
                self.slots[i] = tuple(_beside(x, fetched(slot)) for slot in slots)

    def _mismatch(self, parameters: Parameters) -> str:
        for x, (shape, dtype, _) in zip(parameters.arrays, self._layout, strict=False):
            if (x.shape, x.dtype) != (shape, dtype):
                return f"{parameters.path(x)} is {x.dtype} {x.shape}, not {dtype} {shape}"
        return f"this one has {len(parameters.arrays)} arrays, not {len(self._layout)}"


def _layout_of(arrays: Sequence[Array]) -> list[tuple[Any, ...]]:
    return [(x.shape, x.dtype, x.device) for x in arrays]


_FIELDS = frozenset(OptimiserState.__annotations__)


def _beside(x: Array, array: Array) -> Array:
    """Return a NumPy ``array`` on the device that holds ``x``."""
    if isinstance(x, OnDevice):
        return x.upload(array)
    return _beside(x.inner, array) if isinstance(x, Box) else array


def _numbers_in(rules: Rules) -> list[float | None]:
    found: list[float | None] = []
    map_numbers(lambda setting: found.append(None if callable(setting) else setting), rules, but=())
    return found


def window_sizes(rule: Rule) -> list[int]:
    return [stage.n for stage in rule.stages if isinstance(stage, AccumGrad)]


def _scheduled(schedule: Callable[[int], Any], step: int) -> float:
    value = np.asarray(schedule(step)).item()
    require_rate(f"The schedule's value at step {step}", value)
    return float(value)


def setup(rule: Rule, model: Tree, parts: Any = ()) -> OptimiserState:
    """Return the state with which ``rule`` will train ``model``.

    ``parts`` gives some of the model rules of their own, as a dict or a list of pairs from a
    layer, a slice of a chain or any tree of its arrays to a rule. Of two that overlap, the later
    one wins.
    """
    if not isinstance(rule, Rule):
        hint = f"{rule.__name__}()" if isinstance(rule, type) else "flux.Adam()"
        raise TypeError(f"setup takes a rule and then the model, as in flux.setup({hint}, model).")
    arrays = Parameters(model).arrays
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
    refuse_hidden_layers(model)
    for path, leaf, owner in walk(model):
        if owner is None and is_inexact(leaf):
            advice = f"If it should be, make it np.array({leaf})."
            warnings.warn(f"{path} is a number, so it will not be trained. {advice}", stacklevel=2)
    rules, rule_of = [rule], dict.fromkeys(map(id, arrays), 0)
    for part, its_rule in parts.items() if isinstance(parts, Mapping) else parts:
        require_rule("Each of setup's parts", its_rule)
        covered = list(map(id, Parameters(part).arrays))
        if not covered or not rule_of.keys() >= set(covered):
            raise ValueError(
                f"The part for {its_rule!r} must hold parameters, and all of them the model's own. "
                "Take it from the model itself, after any gpu(), f32() or copy."
            )
        rule_of.update(dict.fromkeys(covered, len(rules)))
        rules.append(its_rule)
    opt = OptimiserState(tuple(rules), arrays, list(rule_of.values()))
    opt.keep_budgets_of(model)
    return opt


def adjust(opt: OptimiserState, which: int | None = None, /, **changes: Any) -> None:
    """Change numbers such as ``lr`` in every rule that has them, in chains too, and keep the state.

    ``which``, a position in ``opt.rules``, confines the change to one part of the model.
    """
    require_state(opt)
    if which is not None and (type(which) is not int or which not in range(len(opt.rules))):
        raise TypeError(
            f"adjust takes numbers by name, as in adjust(opt, lr=0.01), after an optional position "
            f"among the {len(opt.rules)} in opt.rules, but got {briefly(which)}."
        )
    chosen = opt.rules if which is None else opt.rules[which : which + 1]
    fields = {name: v for rule in rules_in(chosen) for name, v in vars(rule).items()}
    known = [name for name in fields if name not in ("rule", "rules", "dtype", "centred")]
    if unknown := changes.keys() - known:
        kinds = " or ".join(dict.fromkeys(type(rule).__name__ for rule in rules_in(chosen)))
        advice = SPELLINGS.get(f"{min(unknown)}=", f"It has {', '.join(known)}.")
        raise TypeError(f"{kinds} has no {min(unknown)!r} to adjust. {advice}")

    def changed(rule: Rule) -> Rule:
        own = {name: value for name, value in changes.items() if name in vars(rule)}
        return dataclasses.replace(rule, **own) if own else rule

    rules = enumerate(opt.rules)
    opt._set_rules(tuple(map_rules(changed, r) if which in (None, i) else r for i, r in rules))


def scale_rates(opt: OptimiserState, factor: float, least: float) -> None:
    """Multiply each ``lr`` by ``factor``, but not down past ``least``."""

    def scaled(rule: Any) -> Any:
        if "lr" not in vars(rule):
            return rule
        return dataclasses.replace(rule, lr=max(rule.lr * factor, min(least, rule.lr)))

    rates = [vars(rule)["lr"] for rule in rules_in(opt.rules) if "lr" in vars(rule)]
    if not rates or any(map(callable, rates)):
        has = "follows a schedule" if rates else "has no rate"
        raise ValueError(f"The rate cannot be lowered, as {opt!r} {has}. Give lr as a number.")
    opt._set_rules(map_rules(scaled, opt.rules))


def require_state(opt: Any) -> None:
    if not isinstance(opt, OptimiserState):
        raise TypeError(
            f"opt must be the state from flux.setup(rule, model), not a {type(opt).__name__}."
        )
