"""Learning-rate schedules: functions of the step, counted from 0, to pass as a rule's ``lr``."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from numbers import Integral
from typing import Any

from flux.optim.rules import Rate, require_rate
from flux.tree.leaves import briefly


@dataclass(frozen=True)
class Exp:
    """``start * decay ** step``."""

    start: float
    decay: float

    def __post_init__(self) -> None:
        _check(self, rates=("start", "decay"))

    def __call__(self, step: int) -> float:
        return self.start * self.decay**step


@dataclass(frozen=True)
class Step:
    """``start``, times ``decay`` after every ``step_sizes`` steps, or after each of several."""

    start: float
    decay: float
    step_sizes: int | Sequence[int]

    def __post_init__(self) -> None:
        _check(self, rates=("start", "decay"), lengths=("step_sizes",))

    def __call__(self, step: int) -> float:
        if isinstance(self.step_sizes, Sequence):
            return self.start * self.decay ** bisect_right(list(accumulate(self.step_sizes)), step)
        return self.start * self.decay ** (step // self.step_sizes)


@dataclass(frozen=True)
class CosAnneal:
    """Half a cosine, from the higher of ``l0`` and ``l1`` down to the lower, in ``period`` steps.

    It then starts again from the top, or without ``restart``, follows the cosine back up.
    """

    l0: float
    l1: float
    period: int
    restart: bool = True

    def __post_init__(self) -> None:
        _check(self, rates=("l0", "l1"), lengths=("period",))

    def __call__(self, step: int) -> float:
        phase = (step % self.period if self.restart else step) / self.period
        return _cosine(max(self.l0, self.l1), min(self.l0, self.l1), phase)


@dataclass(frozen=True)
class OneCycle:
    """Rises along a cosine to ``maxval`` for ``percent_start`` of ``nsteps``, falls, and stays.

    By default it starts at ``maxval / 25`` and ends at ``maxval / 1e5``.
    """

    nsteps: int
    maxval: float
    startval: float | None = None
    endval: float | None = None
    percent_start: float = 0.25

    def __post_init__(self) -> None:
        given = [name for name in ("startval", "endval") if getattr(self, name) is not None]
        _check(self, rates=("maxval", *given), lengths=("nsteps",))
        if not 0 < self.percent_start < 1:
            raise ValueError(f"OneCycle needs 0 < percent_start < 1 but got {self.percent_start}.")

    def __call__(self, step: int) -> float:
        start = self.maxval / 25 if self.startval is None else self.startval
        end = self.maxval / 1e5 if self.endval is None else self.endval
        rise = math.ceil(self.nsteps * self.percent_start)
        if step < rise:
            return _cosine(start, self.maxval, step / rise)
        return _cosine(self.maxval, end, min((step - rise) / max(self.nsteps - rise, 1), 1))


@dataclass(frozen=True)
class Warmup:
    """Rises in a line for ``steps`` steps to where ``then``, a rate or a schedule, begins."""

    steps: int
    then: Rate

    def __post_init__(self) -> None:
        _check(self, rates=() if callable(self.then) else ("then",), lengths=("steps",))

    def __call__(self, step: int) -> float:
        rate = self.then(max(step - self.steps, 0)) if callable(self.then) else self.then
        return float(rate * min((step + 1) / self.steps, 1))


def _cosine(start: float, end: float, phase: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * phase)) / 2


def _check(schedule: Any, rates: Sequence[str], lengths: Sequence[str] = ()) -> None:
    name = type(schedule).__name__
    for field in rates:
        require_rate(f"{name}'s {field}", getattr(schedule, field))
    for field in lengths:
        value = getattr(schedule, field)
        counts = value if isinstance(value, Sequence) and field == "step_sizes" else [value]
        if not all(isinstance(n, Integral) and n > 0 for n in counts):  # type: ignore[operator]
            raise ValueError(
                f"{name} needs a positive number of steps for {field}, not {briefly(value)}."
            )
