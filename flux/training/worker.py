"""The parts of the training loop that differ when several processes share it."""

from collections import deque
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

from flux.data.observations import owned
from flux.functional.activations.common import identity
from flux.optim.states import OptimiserState
from flux.system.interrupts import uninterrupted
from flux.tracker.gradients import Function
from flux.training.accumulation import NeedsWindow, batches_left, has_one_window, is_window_open
from flux.training.data_randomness import Noise
from flux.training.epochs import Epoch
from flux.training.history import Means
from flux.training.inference import mean_results
from flux.training.step import take_step
from flux.tree.leaves import Tree
from flux.tree.transaction import Trial


@dataclass(eq=False)
class Worker:
    """A process that trains alone."""

    loss: Function
    model: Tree
    data: Iterable[Any]
    opt: OptimiserState
    epochs: int
    validation: Iterable[Any] | None
    compile: bool
    is_first = True
    """Whether it is the one that prints and saves."""
    _looks_ahead = False

    def begin(self) -> None:
        """Get ready, before the optimiser's state is first read."""
        self.noise = Noise(self.opt.progress, self.data, self.validation, is_alone=True)

    def begin_epoch(self) -> Epoch:
        return uninterrupted(Epoch, self.data, self.opt.progress, self.noise)

    def batches(self, epoch: Epoch) -> Generator[Any, None, None]:
        self._ahead: deque[Any] = deque()
        with closing(self._read(epoch)) as self._source:
            for batch in self._source:
                yield batch
                while self._ahead:
                    yield self._ahead.popleft()

    def step(self, batch: Any, epoch: Epoch) -> float:
        """Train on one of ``batches``, count it in ``epoch``, and return its loss."""

        def step() -> float:
            loss = (self._step_in_window if self.opt.windows else self._step)(batch, epoch)
            if (epoch.sweep or (epoch.means.tallies and epoch.can_resume)) and epoch.is_over:
                self.settled(epoch.means)  # now, as a run resumed from here takes no step to do so
            return loss

        return uninterrupted(step)

    def settled(self, means: Means) -> Means:
        """Complete ``means`` with the metrics that need all of its batches."""
        return means.settle()

    def validate(self, batches: Iterable[Any]) -> Means:
        return self._measured(batches)

    def stops(self, is_asked: bool) -> bool:
        """Tell whether training ends here, given whether a callback has asked for that."""
        return is_asked

    def finish(self) -> None:
        """Wind up, once the last callback has run."""

    def _read(self, epoch: Epoch) -> Generator[Any, None, None]:
        return epoch.batches()

    def _step(self, batch: Any, epoch: Epoch) -> float:
        result = take_step(self.loss, self.model, batch, self.opt, self.compile, in_loop=True)
        epoch.advance()
        return epoch.means.add(result, batch)

    def _step_in_window(self, batch: Any, epoch: Epoch) -> float:
        """Once the loss has shown that it must, measure each window of ``AccumGrad`` beforehand."""
        progress = self.opt.progress
        if not is_window_open(self.opt):
            progress.rates = None
        if progress.rates is not None or not self._looks_ahead:
            try:
                return self._step(batch, epoch)
            except NeedsWindow:
                if not has_one_window(self.opt):
                    raise
        self._looks_ahead = True
        keep: Any = identity if epoch.sweep else owned  # a generator may fill one array again
        batch = keep(batch)
        unread = batches_left(self.opt) - 1 - len(self._ahead)
        self._ahead += map(keep, islice(self._source, unread))
        with Trial():
            progress.rates = self._measured([batch, *self._ahead]).rates()
        return self._step(batch, epoch)

    def _measured(self, batches: Iterable[Any]) -> Means:
        return mean_results(self.loss, self.model, batches, self.opt, self.compile)
