"""A moving average of a model's weights."""

import copy
from typing import Any

import numpy as np

from flux.devices.placement import delivered
from flux.dtypes import is_half
from flux.functional.arguments import number
from flux.io.state_dicts import loadmodel
from flux.optim.states import OptimiserState
from flux.system.interrupts import uninterrupted
from flux.training.callbacks.files import Record
from flux.training.callbacks.hooks import Run
from flux.tree.leaves import Array, Tree, device_name
from flux.tree.parameters import Parameters


class EMA(Record):
    """Keeps ``average = decay * average + (1 - decay) * weight`` for each weight, at each update.

    ``.model`` is a copy of the model with the averages for its weights, and the model's own
    buffers. The average starts at the weights after the first update, as in Keras and PyTorch, and
    spans about ``1 / (1 - decay)`` of them. It goes on over further calls with the same model. A
    checkpoint holds it, so a resumed run ends with the same one as an unbroken run.
    """

    def __init__(self, decay: float = 0.99) -> None:
        self._decay = number("EMA", "decay", decay, 0, 1)
        self._notes: dict[str, Any] = {}
        self._twin: Tree = None
        self._is_stale = True

    @property
    def model(self) -> Tree:
        """The averaged model. It is brought up to date when it is read, and after each epoch."""
        if self._model is None:
            raise ValueError(
                "EMA has no model yet. Pass it to flux.fit or flux.train in callbacks=."
            )
        self._refresh()
        return self._twin

    def on_step(self, run: Run) -> None:
        """Take the latest weights into the average, unless that has been done."""
        self._join(run)
        self._is_stale = True
        if self._notes["step"] != run.opt.step and not _is_accumulating(run.opt):
            uninterrupted(self._blend, run)

    def on_epoch(self, run: Run) -> None:
        """Bring ``.model`` up to date."""
        self.on_step(run)  # accumulated gradients may have made one more update
        self._refresh()
        self._note_weights(run)

    def _begin(self, run: Run) -> None:
        goes_on = not (self._is_new(run) or run._is_resumed)
        fresh = {"step": run.opt.step, "averages": self._notes["averages"] if goes_on else {}}
        alike = sum(isinstance(other, EMA) for other in run._met)
        self._notes = run.opt.progress.patience.setdefault(f"EMA {alike}", fresh)
        averages = self._notes["averages"]
        self._notes["averages"] = {
            key: delivered(averages[key], device_name(weight))
            for key, weight in _by_position(run.model).items()
            if key in averages and averages[key].shape == weight.shape
        }
        self._twin = None
        self.on_step(run)  # a checkpoint may have been saved before this callback had its turn

    def _blend(self, run: Run) -> None:
        parameters, averages = Parameters(run.model), self._notes["averages"]
        trained = set(parameters.positions)
        for position, weight in enumerate(parameters.arrays):
            if (average := averages.get(str(position))) is not None:
                change = weight - average
                change *= 1 - self._decay
                average += change
            elif position in trained:  # in half precision, so small a change would be rounded away
                dtype = np.float32 if is_half(weight.dtype) else weight.dtype
                averages[str(position)] = weight.astype(dtype)
        self._notes["step"] = run.opt.step

    def _refresh(self) -> None:
        if not self._is_stale:
            return
        if self._twin is None:
            self._twin = copy.deepcopy(self._model)
        else:
            loadmodel(self._twin, self._model)
        weights = _by_position(self._twin)
        for key, average in self._notes["averages"].items():
            weights[key][...] = average.astype(weights[key].dtype, copy=False)
        self._is_stale = False


def _is_accumulating(opt: OptimiserState) -> bool:
    """Tell whether the latest step only added to the gradients, and so changed no weight."""
    windows = (window for own in opt.windows.values() for window in own)
    return len(opt.windows) == len(opt.counts) and any(window.batches for window in windows)


def _by_position(model: Tree) -> dict[str, Array]:
    return {str(position): weight for position, weight in enumerate(Parameters(model).arrays)}
