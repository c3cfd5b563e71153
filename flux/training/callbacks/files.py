"""Callbacks that write a run to disk."""

import csv
import io
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from flux.errors import require_count
from flux.io import safetensors
from flux.io.checkpoints import Where, refuse_other_formats, save
from flux.io.matching import Damaged
from flux.optim.states import OptimiserState
from flux.system.atomic import replace_file
from flux.training.callbacks.hooks import Run, Stateful
from flux.training.callbacks.plateau import Monitor, weights_of
from flux.training.data_randomness import checksums


class Record(Stateful):
    """Tells a new run from a further call of the one before."""

    _model: Any = None
    _start: int | None = None
    _reached: set[int]
    """A fingerprint of the weights after each epoch, any of which a user may bring back."""
    _latest: tuple[OptimiserState, int]
    """The optimiser, and its step when last seen. If that has moved, Ctrl-C ended an epoch."""

    def _is_new(self, run: Run) -> bool:
        """Tell whether ``run`` trains another model, or the same from weights that it never had.

        With an optimiser that goes on, only the first weights begin anew: others may be pruned.
        """
        now = _fingerprint(run)
        is_new = run.model is not self._model
        if not is_new and now not in self._reached:
            opt, step = self._latest
            is_new = now == self._start or (run.opt.step == 0 and opt.step == step)
        if is_new:
            self._model, self._start, self._reached = run.model, now, set()
        self._latest = run.opt, run.opt.step
        return is_new

    def _note_weights(self, run: Run) -> None:
        self._reached.add(_fingerprint(run))
        self._latest = run.opt, run.opt.step


def _fingerprint(run: Run) -> int:
    return hash(tuple(checksums(weights_of(run.model))))


class Checkpoint(Record):
    """Saves the model and the optimiser after each epoch, for ``flux.load`` to resume from.

    With ``monitor`` it saves only when that entry is the best so far, a resumed run's past
    included; ``mode`` is as in ``EarlyStopping``. With ``steps`` it also saves once in so many
    steps. ``path`` may hold ``{epoch}`` and ``{step}``, which count on with ``opt``, and, without
    ``steps``, entries of the history, as in ``"model-{epoch:03}-{val_loss:.2f}.h5"``. An epoch's
    file is written once all the callbacks have run. With a new model, as in each fold of a
    cross-validation, or new weights and a new optimiser, the best so far is forgotten.
    """

    def __init__(
        self,
        path: Where,
        monitor: str | None = None,
        *,
        mode: str | None = None,
        steps: int | None = None,
    ) -> None:
        self._path, self._steps = os.fspath(path), steps
        refuse_other_formats(Path(path))
        self._monitor = None if monitor is None else Monitor(monitor, mode)
        self._best: float | None = None
        if steps is not None:
            require_count("steps", steps)
            self._filled(epoch=1, step=1)
            if monitor is not None:
                raise ValueError(
                    "Saving every few steps would overwrite the best model. Use one Checkpoint "
                    "with monitor= and another with steps=."
                )

    def on_step(self, run: Run) -> None:
        """Save if ``opt.step`` is a multiple of ``steps``."""
        if self._steps is not None and run.opt.step % self._steps == 0:
            self._save(run, self._path_for(run))

    def on_epoch(self, run: Run) -> None:
        """Have this epoch saved, unless ``monitor`` shows that it is not the best."""
        self._join(run)
        run._saves.append(lambda: self._judge(run))

    def _begin(self, run: Run) -> None:
        self._is_first_epoch = True
        if self._monitor is not None and self._is_new(run):
            self._best = None

    def _judge(self, run: Run) -> None:
        path = self._path_for(run)
        if self._monitor is None or self._improves(run, self._monitor, path):
            run._saves.append(lambda: self._save(run, path))  # once all have noted their best

    def _improves(self, run: Run, monitor: Monitor, path: Path) -> bool:
        self._note_weights(run)
        bests = run.opt.progress.best
        key, score = f"{monitor.label} {Path(self._path).name}", monitor.score(run)
        if self._is_first_epoch and (run._is_resumed or key in bests):
            # The file has the last word: it may be younger than the one that was loaded, or gone.
            is_gone = "{" not in self._path and not path.exists()
            self._best = None if is_gone else _bests_in(path).get(key, bests.get(key, self._best))
        if improves := monitor.beats(score, self._best):
            self._best = score
        bests[key], self._is_first_epoch = self._best, False
        return improves

    def _path_for(self, run: Run) -> Path:
        return self._filled(
            **dict.fromkeys(["epoch", "step", *run.history], math.nan) | _latest(run)
        )

    def _save(self, run: Run, path: Path) -> None:
        if run._writes_files:
            save(path, run.model, None if safetensors.is_named_by(path) else run.opt)

    def _filled(self, **fields: Any) -> Path:
        try:
            return Path(self._path.format_map(fields)).expanduser()
        except (KeyError, ValueError) as error:
            raise ValueError(
                f"The path {self._path!r} cannot be filled in ({error}). It may name "
                f"{', '.join(fields)} in braces; a brace of its own is written twice."
            ) from None


class CSVLogger(Record):
    """Writes a row for each epoch: its number, the optimiser's step and the history's entries.

    An earlier file is replaced, unless ``append`` is set, the run is resumed or this same logger
    wrote it. Epochs are then numbered on from its last row, or from 1 if this logger is given a new
    model. The row includes what later callbacks add to the history.
    """

    def __init__(self, path: Where, *, append: bool = False) -> None:
        self._path, self._appends = Path(path).expanduser(), append
        self._rows: list[dict[str, Any]] = []
        self._epoch = 0
        if self._path.is_dir():
            raise IsADirectoryError(f"{path} is a folder. Name a file in it, such as 'log.csv'.")

    def on_epoch(self, run: Run) -> None:
        """Write this epoch's row."""
        if not run._writes_files:
            return
        self._join(run)
        self._epoch, self._appends = self._epoch + 1, True
        self._rows.append(row := self._row(run))
        if row.keys() <= set(self._columns):
            with self._path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self._columns, lineterminator="\n").writerow(row)
        else:
            self._write_all()
        run._saves.append(lambda: self._amend(run))

    def _begin(self, run: Run) -> None:
        starts_again = self._is_new(run) and bool(self._rows) and not run._is_resumed
        appends = run._writes_files and (self._appends or run._is_resumed)
        self._columns, self._rows = self._read() if appends else ([], [])
        self._epoch = int(self._rows[-1]["epoch"]) if self._rows and not starts_again else 0

    def _row(self, run: Run) -> dict[str, Any]:
        return {name: str(value) for name, value in (_latest(run) | {"epoch": self._epoch}).items()}

    def _amend(self, run: Run) -> None:
        self._note_weights(run)
        if (row := self._row(run)) != self._rows[-1]:
            self._rows[-1] = row
            self._write_all()

    def _write_all(self) -> None:
        self._columns += [name for name in self._rows[-1] if name not in self._columns]
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(self._rows)
        replace_file(self._path, text.getvalue().encode())

    def _read(self) -> tuple[list[str], list[dict[str, Any]]]:
        if not self._path.exists():
            return [], []
        with self._path.open(newline="", encoding="utf-8") as file:
            reader = csv.DictReader(file)
            columns = list(reader.fieldnames or ())
            if columns and columns[:2] != ["epoch", "step"]:
                raise ValueError(f"{self._path} is not a training log. Append to another file.")
            return columns, list(reader)


def _bests_in(path: Path) -> dict[str, float | None]:
    """Return the best scores that a checkpoint has noted, or none if it cannot be read."""
    from flux.io import hdf5

    with suppress(Damaged, KeyError, OSError, ValueError), hdf5.opened(path) as (stored, _):
        return dict(hdf5.from_json(stored["optimiser", "settings"])["notes"]["best"])
    return {}


def _latest(run: Run) -> dict[str, Any]:
    progress = run.opt.progress
    epoch = progress.epochs + (progress.sums is not None)  # an epoch has sums until it ends
    return {"epoch": epoch, "step": run.opt.step} | run._figures()
