"""Callbacks that act when an entry of the history stops improving."""

import copy
import math
from typing import Any

from flux.errors import require_count
from flux.io.keys import array_at
from flux.io.state_dicts import loadmodel, named
from flux.optim.states import scale_rates
from flux.system.notices import notify
from flux.training.callbacks.hooks import Run, Stateful
from flux.training.callbacks.triggers import runs_out
from flux.tree.leaves import Array, Tree, briefly

_MODE_BY_WORD = dict.fromkeys(("loss", "error", "mse", "mae", "msle"), "min")
_MODE_BY_WORD |= dict.fromkeys(
    ("accuracy", "precision", "recall", "f1", "auc", "topk", "r2"), "max"
)


class Monitor:
    """Follows one entry of the history."""

    def __init__(self, name: str, mode: str | None, min_dist: float = 0) -> None:
        if not isinstance(name, str):
            raise TypeError(f"monitor names an entry, such as 'val_loss', but is {briefly(name)}.")
        if mode is None:
            modes = {_MODE_BY_WORD[word] for word in name.split("_") if word in _MODE_BY_WORD}
            if name.endswith("_score") or "neg" in name.split("_"):  # as d2_absolute_error_score
                modes.discard("min")
            mode = modes.pop() if len(modes) == 1 else None
        if mode not in ("min", "max"):
            raise ValueError(f"Say whether {name!r} should fall or rise: mode='min' or mode='max'.")
        if not min_dist >= 0:
            raise ValueError(f"min_dist must not be negative but is {min_dist}.")
        self._name, self._sign, self._min_dist = name, 1 if mode == "min" else -1, min_dist
        self.label = f"{mode} {name}"

    def score(self, run: Run) -> float:
        """Return the entry for the epoch that has just ended, or NaN if that lacks it."""
        if self._name not in run.history:
            raise ValueError(
                f"There is no {self._name!r} to monitor: the history has {list(run.history)}. "
                "Name one of those with monitor=, or pass validation= or metrics= to add it. "
                "A callback that adds it must come before this one."
            )
        return float(run._figures().get(self._name, math.nan))

    def beats(self, score: float, best: float | None) -> bool:
        """Tell whether ``score`` is an improvement, which NaN never is."""
        lowest = math.inf if best is None else self._sign * best
        return self._sign * score < lowest - self._min_dist


class _Waiting(Stateful):
    """Waits for an entry to improve, with counts that checkpoints carry."""

    def __init__(self, kind: str, monitor: Monitor, patience: int) -> None:
        self._monitor, self._patience = monitor, require_count("patience", patience, least=0)
        self._label = f"{kind} {monitor.label}"
        self._counts: dict[str, Any] = {}

    def _begin(self, run: Run) -> None:
        """Take up the counts that ``run`` has loaded, or start new ones."""
        alike = sum(isinstance(m, _Waiting) and m._label == self._label for m in run._met)
        fresh = {"best": None, "waited": 0}
        self._counts = run.opt.progress.patience.setdefault(f"{self._label} {alike}", fresh)

    def _improves(self, run: Run) -> bool:
        """Take in the epoch that has just ended."""
        self._join(run)
        if improves := self._monitor.beats(score := self._monitor.score(run), self._counts["best"]):
            self._counts["best"] = score
        return improves


class EarlyStopping(_Waiting):
    """Stops training once ``monitor`` has not improved for ``patience`` epochs.

    An improvement beats the best so far by more than ``min_dist``. ``mode`` is ``"min"`` or
    ``"max"``, and may be left out for a loss or a flux metric. With ``restore_best``, training ends
    with the parameters and buffers of ``.best_epoch``, whether or not it stopped early. After
    Ctrl-C or an error the model still matches ``opt``, and ``restore`` brings the best back. A
    checkpoint holds the best weights too, so a resumed run ends as an unbroken one does.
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
        super().__init__("EarlyStopping", Monitor(monitor, mode, min_dist), patience)
        self._restores = restore_best
        self.best_epoch: int | None = None
        """Counted as ``run.epoch`` is. ``None`` while the best came before ``flux.load``."""

    def on_epoch(self, run: Run) -> None:
        """Note a new best epoch, or stop the run if patience has run out."""
        if improves := self._improves(run):
            self.best_epoch = run.epoch
            weights = copy.deepcopy(weights_of(run.model)) if self._restores else None
            self._counts["weights"] = weights
        if runs_out(self._counts, not improves, self._patience):
            self._counts["stops"] = True
            run.stop()

    def restore(self, model: Tree) -> None:
        """Give ``model`` the parameters and buffers of the best epoch."""
        if not (weights := self._counts.get("weights")):
            reason = "no epoch has improved" if self._restores else "restore_best is false"
            raise ValueError(f"EarlyStopping holds no weights to restore, as {reason}.")
        loadmodel(model, weights)

    def _begin(self, run: Run) -> None:
        super()._begin(run)
        self.best_epoch = None
        run._at_end.append(lambda: self._finish(run))
        if self._counts.get("stops") and self._counts["waited"] >= self._patience:
            notify(
                "the loaded run had run out of patience, so EarlyStopping ends this one at once."
            )
            run.stop()

    def _finish(self, run: Run) -> None:
        counts = self._counts
        counts.pop("stops", None)  # what is saved from now on is there to be trained further
        if not self._restores or self.best_epoch == run.epoch:
            return
        if counts.get("weights"):
            self.restore(run.model)
        elif counts["best"] is not None:
            notify("the loaded file lacks the best epoch's weights, so the model keeps the last.")


class ReduceLROnPlateau(_Waiting):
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
        self._cooldown = require_count("cooldown", cooldown, least=0)
        super().__init__("ReduceLROnPlateau", Monitor(monitor, mode, min_dist), patience)
        self._factor, self._min_lr = factor, min_lr

    def on_step(self, run: Run) -> None:
        """Raise on the first step if a rate is a schedule, which cannot be lowered."""
        if run.step == 1:
            scale_rates(run.opt, 1, 0)  # refuses a schedule now, and not hours from now

    def on_epoch(self, run: Run) -> None:
        """Count this epoch, and lower the rate if patience has run out."""
        epoch = run.opt.progress.epochs
        has_stalled = not self._improves(run) and epoch > self._counts.get("cool_until", 0)
        if runs_out(self._counts, has_stalled, self._patience):
            scale_rates(run.opt, self._factor, self._min_lr)
            self._counts.update(waited=0, cool_until=epoch + self._cooldown)


def weights_of(model: Tree) -> dict[str, Array]:
    """Return the parameters and buffers by dotted name."""
    arrays = {name: array_at(place) for name, place in named(model, "flux")}
    return {name: array for name, array in arrays.items() if array is not None}
