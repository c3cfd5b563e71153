"""Callbacks that act when an entry of the history stops improving."""

import copy
import math

from flux.io.weights import loadmodel, state
from flux.optim.states import scale_rates
from flux.training.callbacks import Run
from flux.training.triggers import require_count

_MODE_BY_WORD = dict.fromkeys(("loss", "error", "mse", "mae", "msle"), "min") | {"accuracy": "max"}


class Monitor:
    """Follows one entry of the history, and counts the epochs since it last improved."""

    def __init__(self, name: str, mode: str | None, min_dist: float = 0) -> None:
        if not isinstance(name, str):
            raise TypeError(f"monitor names an entry, such as 'val_loss', but is {name!r}.")
        if mode is None:
            modes = {_MODE_BY_WORD[word] for word in name.split("_") if word in _MODE_BY_WORD}
            mode = modes.pop() if len(modes) == 1 else None
        if mode not in ("min", "max"):
            raise ValueError(f"Say whether {name!r} should fall or rise: mode='min' or mode='max'.")
        if not min_dist >= 0:
            raise ValueError(f"min_dist must not be negative but is {min_dist}.")
        self._name, self._sign, self._min_dist = name, 1 if mode == "min" else -1, min_dist
        self.reset()

    def reset(self) -> None:
        self._lowest = math.inf
        self.waited = 0

    def improves(self, run: Run) -> bool:
        """Take in the epoch that has just ended. NaN is never an improvement."""
        if self._name not in run.history:
            raise ValueError(
                f"There is no {self._name!r} to monitor: the history has {list(run.history)}. "
                "Name one of those with monitor=, or pass validation= or metrics= to add it."
            )
        score = self._sign * run.history[self._name][-1]
        if score < self._lowest - self._min_dist:
            self._lowest, self.waited = score, 0
            return True
        self.waited += 1
        return False


class EarlyStopping:
    """Stops training once ``monitor`` has not improved for ``patience`` epochs.

    An improvement beats the best so far by more than ``min_dist``. ``mode`` is ``"min"`` or
    ``"max"``, and may be left out for a loss or an accuracy. With ``restore_best``, training ends
    with the parameters and buffers of ``.best_epoch``, whether or not it stopped early.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        *,
        patience: int = 5,
        min_dist: float = 0,
        mode: str | None = None,
        restore_best: bool = True,
    ) -> None:
        require_count("patience", patience, least=0)
        self._monitor = Monitor(monitor, mode, min_dist)
        self._patience, self._restores = patience, restore_best
        self._best_state = None
        self.best_epoch: int | None = None

    def on_epoch(self, run: Run) -> None:
        if run.epoch == 1:
            self._monitor.reset()
            self.best_epoch = self._best_state = None
            run._at_end.append(lambda: self._restore(run))
        if self._monitor.improves(run):
            self.best_epoch = run.epoch
            self._best_state = copy.deepcopy(state(run.model)) if self._restores else None
        elif self._monitor.waited >= self._patience:
            run.stop()

    def _restore(self, run: Run) -> None:
        if self._best_state is not None and self.best_epoch != run.epoch:
            loadmodel(run.model, self._best_state)
        self._best_state = None


class ReduceLROnPlateau:
    """Multiplies ``lr`` by ``factor`` each time ``monitor`` has stalled for ``patience`` epochs.

    The rate does not fall below ``min_lr``, and the ``cooldown`` epochs after a cut do not count.
    ``min_dist`` and ``mode`` are as in ``EarlyStopping``.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        *,
        factor: float = 0.1,
        patience: int = 10,
        min_dist: float = 0,
        mode: str | None = None,
        cooldown: int = 0,
        min_lr: float = 0,
    ) -> None:
        if not 0 < factor < 1:
            raise ValueError(f"factor must lie between 0 and 1 but is {factor}.")
        if not min_lr >= 0:
            raise ValueError(f"min_lr must not be negative but is {min_lr}.")
        require_count("patience", patience, least=0)
        require_count("cooldown", cooldown, least=0)
        self._monitor = Monitor(monitor, mode, min_dist)
        self._factor, self._min_lr = factor, min_lr
        self._patience, self._cooldown = patience, cooldown
        self._cool_until = 0

    def on_step(self, run: Run) -> None:
        if run.step == 1:
            scale_rates(run.opt, 1, 0)  # refuses a schedule now, and not hours from now
            self._monitor.reset()
            self._cool_until = 0

    def on_epoch(self, run: Run) -> None:
        if self._monitor.improves(run) or run.epoch <= self._cool_until:
            self._monitor.waited = 0
        elif self._monitor.waited >= self._patience:
            scale_rates(run.opt, self._factor, self._min_lr)
            self._monitor.waited, self._cool_until = 0, run.epoch + self._cooldown
