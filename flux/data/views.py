"""Data sets that are made from others, and read nothing until they are asked."""

from collections.abc import Callable
from typing import Any

import numpy as np

from flux.core.foreign import is_sparse
from flux.core.frames import is_frame
from flux.data.image_folders import ImageFolder
from flux.data.observations import (
    Rows,
    View,
    as_dataset,
    count_observations,
    map_sources,
    observation,
    owned,
    positions,
    select,
)
from flux.data.stacking import stack_observations
from flux.errors import ShapeError
from flux.tree.leaves import Array, Tree, is_array


def mapobs(f: Callable[[Any], Any], data: Any, batched: bool = False) -> View:
    """Return a data set whose observations are ``f`` of those of ``data``, computed at each read.

    ``f`` is given one observation, which is a tuple or a dict if ``data`` is. With ``batched`` it
    is given a whole batch instead, and returns as many rows, which is faster.
    """
    if not callable(f):
        raise TypeError(f"mapobs takes a function and then the data, not a {type(f).__name__}.")
    return (MappedBatches if batched else Mapped)(f, as_dataset(data))


def subset(data: Tree, rows: Array, copy: bool = False) -> Tree:
    """Return ``rows`` of ``data`` as a data set. What is not in memory stays where it is."""
    is_run = not copy and len(rows) and np.all(np.diff(rows) == 1)
    key = slice(int(rows[0]), int(rows[-1]) + 1) if is_run else rows

    def part(source: Any) -> Any:
        if is_array(source) and (is_run or not isinstance(source, np.memmap)):
            return source[key]
        if is_sparse(source):
            return source[key]
        if is_frame(source):
            return source.iloc[key]
        if type(source) is list:
            return [source[i] for i in rows.tolist()]
        return source.subset(rows) if isinstance(source, ImageFolder) else Subset(source, rows)

    return map_sources(part, data)


class Subset(View):
    def __init__(self, source: Any, rows: Array) -> None:
        self.data, self._rows = source, rows
        if hasattr(source, "shape") and hasattr(source, "dtype"):
            self.shape, self.dtype = (len(rows), *source.shape[1:]), source.dtype

    def __len__(self) -> int:
        return len(self._rows)

    def strata(self) -> Array | None:
        return None if (labels := super().strata()) is None else labels[self._rows]

    def _observation(self, i: int) -> Tree:
        return observation(self.data, int(self._rows[i]))

    def _batch(self, rows: Rows) -> Tree:
        return select(self.data, self._rows[rows])


class Mapped(View):
    def __init__(self, f: Callable[[Any], Any], data: Tree) -> None:
        self._f, self.data = f, data
        count_observations(data)  # refuses what is no data set

    def __len__(self) -> int:
        return count_observations(self.data)

    def _observation(self, i: int) -> Tree:
        given = observation(self.data, i)
        try:
            return owned(self._f(given))
        except Exception as error:
            error.add_note(f"This happened in mapping observation {i} of the data set.")
            raise

    def _batch(self, rows: Rows) -> Tree:
        return stack_observations([self._observation(i) for i in positions(rows, len(self))])


class MappedBatches(Mapped):
    def _observation(self, i: int) -> Tree:
        return observation(self._batch(slice(i, i + 1)), 0)

    def _batch(self, rows: Rows) -> Tree:
        given = select(self.data, rows)
        batch = as_dataset(self._f(owned(given)))
        if (count := count_observations(batch)) != (wanted := count_observations(given)):
            raise ShapeError(
                f"With batched=True the function must return a row for each observation, but it "
                f"made {count} from {wanted}."
            )
        return select(batch, np.arange(count))  # a copy, as the function may reuse its result
