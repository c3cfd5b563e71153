"""What a callback sees, and a helper to call one less often."""

import functools
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from flux.habits import knows_habits
from flux.optim.states import OptimiserState
from flux.training.history import History
from flux.tree.leaves import Tree, briefly


@dataclass(eq=False)
class Run:
    """A call of ``train`` in progress, as its callbacks are given it."""

    model: Tree
    """The model that is being trained."""
    opt: OptimiserState
    """Its optimiser's state."""
    history: History
    """The figures of this call's finished epochs."""
    epoch: int = 0
    """The present epoch, counted from 1."""
    step: int = 0
    """The steps taken so far in this call."""
    loss: float = math.nan
    """Of the latest step."""
    _is_stopped: bool = False
    _is_resumed: bool = False
    """Whether this call goes on from ``flux.load``."""
    _writes_files: bool = True
    """False on every rank but the first."""
    _met: list[Any] = field(default_factory=list)
    _earlier: dict[str, tuple[list[float], int]] = field(default_factory=dict)
    """The history's lists and their lengths, as the epoch before left them."""
    _saves: list[Callable[[], Any]] = field(default_factory=list)
    """What to call once every callback has had this epoch, so that files hold what they added."""
    _at_end: list[Callable[[], Any]] = field(default_factory=list)
    """What to call once the last callback has run, unless training fails."""

    def stop(self) -> None:
        """End training once the callbacks of this step or epoch have run."""
        self._is_stopped = True

    def _figures(self) -> dict[str, float]:
        """Return the entries that have a value for the latest epoch, and not only older ones."""
        figures = {}
        for name, values in self.history.items():
            earlier, length = self._earlier.get(name, (None, 0))
            if len(values) > (length if values is earlier else 0):
                figures[name] = values[-1]
        return figures


Hook = Callable[[Run], Any]


class Stateful(ABC):
    """A callback that must tell one run from the next."""

    def __init_subclass__(cls) -> None:
        if "__init__" in vars(cls):
            cls.__init__ = knows_habits(cls.__init__)  # type: ignore[method-assign]

    @abstractmethod
    def _begin(self, run: Run) -> None: ...

    def _join(self, run: Run) -> None:
        """Begin once in each run: before its first step, or when another callback calls this."""
        if all(self is not other for other in run._met):
            run._met.append(self)
            self._begin(run)


def hooks(callbacks: Any) -> tuple[list[Hook], list[Hook], list[Hook]]:
    """Sort callbacks into what to call at the start, after each step, and after each epoch."""
    at_start: list[Hook] = []
    on_step, on_epoch = [], []
    for callback in callbacks if isinstance(callbacks, list | tuple) else [callbacks]:
        if isinstance(callback, type):
            raise TypeError(f"{callback.__name__} is a class. Pass {callback.__name__}(...).")
        if isinstance(callback, Stateful):
            at_start.append(callback._join)
        if hasattr(callback, "on_epoch"):
            on_epoch.append(callback.on_epoch)
        if hasattr(callback, "on_step"):
            on_step.append(callback.on_step)
        elif not hasattr(callback, "on_epoch"):
            if not callable(callback):
                raise TypeError(
                    "A callback is a function of one argument, or an object with on_step or "
                    f"on_epoch, but this is {briefly(callback)}."
                )
            on_step.append(callback)
    return at_start, on_step, on_epoch


def throttle(f: Callable[..., Any], seconds: float, leading: bool = True) -> Callable[..., Any]:
    """Return a function that calls ``f`` at most once in ``seconds``, and returns its last result.

    The first call goes through at once, unless ``leading`` is false.
    """
    if not seconds >= 0:
        raise ValueError(f"seconds must not be negative but is {seconds}.")
    quiet_until: float | None = None
    result = None

    @functools.wraps(f, updated=())
    def throttled(*args: Any, **kwargs: Any) -> Any:
        nonlocal quiet_until, result
        if quiet_until is None and not leading:
            quiet_until = time.monotonic() + seconds
        if quiet_until is None or time.monotonic() >= quiet_until:
            result = f(*args, **kwargs)
            quiet_until = time.monotonic() + seconds  # from its end, or a slow f would run always
        return result

    return throttled
