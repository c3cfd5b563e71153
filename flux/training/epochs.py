"""One pass over the training data, with its place kept where a checkpoint finds it."""

from collections.abc import Generator, Iterable, Sequence, Sized
from itertools import islice
from typing import Any

from flux.data.loader import Cursor, Sweep, can_take_up, is_plain_loader
from flux.optim.progress import Progress
from flux.system.notices import notify
from flux.training.data_randomness import Noise
from flux.training.history import Means


class Epoch:
    """Begins a pass over ``data``, or after ``flux.load`` takes up the one that was cut short."""

    def __init__(self, data: Iterable[Any], progress: Progress, noise: Noise) -> None:
        self._data, self._progress, self._noise = data, progress, noise
        saved = _saved_cursor(data, progress)
        self.sweep = Sweep(data, saved) if is_plain_loader(data) else None
        """Of a loader, whose order can be repeated."""
        self.done = self.sweep.first if self.sweep else _batches_to_skip(data, progress)
        self.means = Means(progress.sums, progress.kept, progress.tallies) if self.done else Means()
        progress.sums, progress.kept = self.means.sums, self.means.kept
        progress.tallies = self.means.tallies
        progress.cursor, progress.place, progress.is_loaded = None, None, False
        self._note_place()

    @property
    def is_over(self) -> bool:
        return isinstance(self._data, Sized) and self.done == len(self._data)

    @property
    def can_resume(self) -> bool:
        return self.sweep is not None or _length(self._data) is not None

    def batches(self) -> Generator[Any, None, None]:
        if self.sweep is None:
            return (batch for batch in islice(self._data, self.done, None))
        return self.sweep.batches()  # views of the data are safe, as a step only lends them out

    def advance(self) -> None:
        """Count a batch as trained on. The loader cannot, as it may be reading ahead."""
        self.done += 1
        self._note_place()

    def _note_place(self) -> None:
        self._noise.note()
        if self.sweep is None:
            self._progress.place = [self.done, _length(self._data)]
        else:
            self._progress.cursor = self.sweep.cursor(self.done)


def unreported_epoch(data: Any, progress: Progress) -> Means | None:
    """Return the means of an epoch that was saved after its last step but before its callbacks."""
    if is_plain_loader(data):
        saved = progress.cursor
        is_over = saved is not None and can_take_up(data, saved) and saved.done == len(data)
    else:
        is_over = progress.place == [_length(data)] * 2
    return Means(progress.sums) if progress.is_loaded and progress.sums and is_over else None


def _saved_cursor(data: Any, progress: Progress) -> Cursor | None:
    saved = progress.cursor if progress.is_loaded else None
    if saved is None or (is_plain_loader(data) and can_take_up(data, saved)):
        return saved
    notify(
        f"the checkpoint was made with another loader ({saved.observations} observations, "
        f"batch_size={saved.batch_size}, shuffle={saved.shuffle}, drop_last={saved.drop_last}, "
        f"{'its own' if saved.rng else 'no'} rng), so a new epoch begins."
    )
    return None


def _batches_to_skip(data: Any, progress: Progress) -> int:
    done, length = progress.place if progress.is_loaded and progress.place else (0, None)
    if done and length is not None and length == _length(data):
        return done % length
    if done and progress.sums is not None:
        notify(
            "the checkpoint was made within an epoch, which only a DataLoader or a list of the "
            "same length can take up, so a new epoch begins."
        )
    return 0


def _length(data: Any) -> int | None:
    """Return the number of batches, if they are sure to come in the same order each time."""
    return len(data) if isinstance(data, Sequence) else None
