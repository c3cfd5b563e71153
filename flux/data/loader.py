"""Batches of a data set."""

import copy
import operator
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from flux.data.observations import as_dataset, count_observations, select
from flux.ops.random import generator
from flux.tree.leaves import Array, Tree


class DataLoader:
    """Iterates over ``data`` in batches, as often as asked, and shuffles anew each time.

    ``data`` is an array, or a tuple or dict of arrays with equally many rows; each batch has the
    same structure. The last batch may be shorter, unless ``drop_last`` is set. ``rng``, a seed or
    a NumPy generator, gives the loader an order of its own; without it, ``flux.seed`` decides.
    """

    def __init__(
        self,
        data: Any,
        batch_size: int = 1,
        shuffle: bool = False,
        drop_last: bool = False,
        rng: Any = None,
    ) -> None:
        self.data = as_dataset(data)
        self._count = count_observations(self.data)
        if operator.index(batch_size) < 1:
            raise ValueError(f"batch_size must be at least 1 but is {batch_size}.")
        if batch_size > self._count > 0:
            warnings.warn(
                f"batch_size={batch_size} exceeds the {self._count} observations, so each "
                "batch is the whole set.",
                stacklevel=2,
            )
            batch_size = self._count
        self.batch_size = batch_size
        self.shuffle = shuffle
        self.drop_last = drop_last
        self._rng = None if rng is None else generator(rng)

    def __len__(self) -> int:
        whole, rest = divmod(self._count, self.batch_size)
        return whole + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[Tree]:
        order = generator(self._rng).permutation(self._count) if self.shuffle else None
        for start in range(0, len(self) * self.batch_size, self.batch_size):
            rows = slice(start, start + self.batch_size)
            yield select(self.data, rows if order is None else order[rows])

    def __repr__(self) -> str:
        options = "".join(f", {name}=True" for name in ("shuffle", "drop_last") if vars(self)[name])
        return f"DataLoader(<{self._count} observations>, batch_size={self.batch_size}{options})"

    def _map_arrays(self, f: Callable[[Array], Array]) -> "DataLoader":
        """A loader moves batch by batch, never as a whole, and batches are on the CPU already."""
        return copy.copy(self)
