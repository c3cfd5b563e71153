"""A run's figures as TensorBoard's event files, which tensorboardX writes."""

import time
import weakref
from numbers import Real
from pathlib import Path
from typing import Any

from flux.errors import require_count
from flux.io.checkpoints import Where
from flux.training.callbacks.files import Record
from flux.training.callbacks.hooks import Run


class TensorBoard(Record):
    """Logs each entry of the history against the epoch, for ``tensorboard --logdir folder``.

    With ``steps`` it also logs the batch's loss once in so many steps, in ``folder/steps``. A
    resumed run takes up its curves where the checkpoint was saved, and a further call with the
    same model where they ended. Any other run starts them again, so give each its own folder.
    """

    def __init__(self, folder: Where, *, steps: int | None = None) -> None:
        try:
            import tensorboardX  # noqa: F401  # now, and not after the first epoch
        except ImportError:
            raise ImportError(
                "TensorBoard needs tensorboardX: pip install 'flux-nn[tensorboard]'"
            ) from None
        self._folder = Path(folder).expanduser()
        self._steps = None if steps is None else require_count("steps", steps)
        self._epoch = self._step = 0
        if self._folder.is_file():
            raise NotADirectoryError(f"{folder} is a file. Name a folder, such as 'logs/first'.")

    def on_step(self, run: Run) -> None:
        """Log the loss, if this is one of the ``steps``."""
        self._join(run)
        self._step = run.opt.step + self._before["steps"]
        if run._writes_files and self._steps is not None and self._step % self._steps == 0:
            self._by_step.write({"batch_loss": run.loss}, self._step)

    def on_epoch(self, run: Run) -> None:
        """Have this epoch logged, with what later callbacks add to the history."""
        self._join(run)
        self._epoch = run.opt.progress.epochs + self._before["epochs"]
        run._saves.insert(0, lambda: self._log_epoch(run))  # before any checkpoint of the epoch

    def _begin(self, run: Run) -> None:
        opt, before = run.opt, {"epochs": 0, "steps": 0}
        if not (self._is_new(run) or run._is_resumed):  # a new optimiser counts from 0 again
            before = {"epochs": self._epoch - opt.progress.epochs, "steps": self._step - opt.step}
        self._before = opt.progress.patience.setdefault("TensorBoard", before)
        self._epoch = opt.progress.epochs + self._before["epochs"]
        self._step = opt.step + self._before["steps"]
        self._by_epoch, self._by_step = _Events(self._folder), _Events(self._folder / "steps")
        run._at_end += [self._by_epoch.close, self._by_step.close]

    def _log_epoch(self, run: Run) -> None:
        self._note_weights(run)
        if run._writes_files:
            self._by_epoch.write(run._figures(), self._epoch)


class _Events:
    """One file of events. It is written at once, and by no thread, so a crash loses none."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: Any = None

    def write(self, figures: dict[str, Any], step: int) -> None:
        from tensorboardX.proto.event_pb2 import SessionLog
        from tensorboardX.proto.summary_pb2 import Summary

        if self._writer is None:
            self._open()
            # This tells TensorBoard to drop what earlier files hold from this step on.
            self._add(step=step, session_log=SessionLog(status=SessionLog.START))
        numbers = {name: x for name, x in figures.items() if isinstance(x, Real)}
        values = [Summary.Value(tag=name, simple_value=float(x)) for name, x in numbers.items()]
        self._add(step=step, summary=Summary(value=values))
        self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._closing()

    def _open(self) -> None:
        from tensorboardX.event_file_writer import EventsWriter

        self._folder.mkdir(parents=True, exist_ok=True)
        # The library names a file by the second, and would overwrite one that is as young.
        suffix = f".{len(list(self._folder.glob('events.*'))):06}"
        self._writer = EventsWriter(str(self._folder / "events"), suffix)
        self._closing = weakref.finalize(self, self._writer.close)  # also if training fails

    def _add(self, **fields: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._writer.write_event(Event(wall_time=time.time(), **fields))
