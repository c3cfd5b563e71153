"""Batches of a data set."""

import copy
import functools
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from flux.core.frames import Table
from flux.core.randomness import drawing_from, generator
from flux.data.observations import (
    Rows,
    as_dataset,
    column_names,
    count_observations,
    is_computed,
    map_sources,
    named_columns,
    observation,
    owned,
    positions,
    select,
    sources,
)
from flux.data.stacking import refuse_unequal_shapes
from flux.errors import require_count
from flux.numpy_api.one_hot import OneHotArray
from flux.tree.leaves import Array, OnDevice, Tree, briefly, device_name, is_array

_AHEAD = 2
"""Batches in hand for each worker. It bounds the memory that prefetching takes."""

Guard = Callable[[Array], Array]
Deliver = Callable[[Tree, str], Tree]
"""Returns a batch on the device of this name."""


class Cursor(NamedTuple):
    """How far an epoch has come. Checkpoints hold it as JSON, so its fields are a file format."""

    seed: int | None
    """Decides the order of the epoch, if that is shuffled."""
    done: int
    """The batches that have been trained on."""
    observations: int
    batch_size: int
    shuffle: bool
    drop_last: bool
    rng: dict[str, Any] | None
    """The state of the loader's own generator, if it has one."""
    noise: int | None = None
    """Decides the random numbers that reading each batch draws, if it may draw any."""


class DataLoader:
    """Iterates over ``data`` in batches, as often as asked, and shuffles anew each time.

    ``data`` is an array, a memory map, an HDF5 data set, a data frame, a sparse matrix, any object
    with ``__len__`` and ``__getitem__``, or a tuple or dict of those; each batch has the same
    structure. Only the rows of a batch are ever read. The last batch may be shorter, unless
    ``drop_last`` is set. A batch is a copy, so changing it leaves ``data`` as it was.

    ``rng``, a seed or a NumPy generator, gives the loader an order of its own; without it,
    ``flux.seed`` decides. ``collate`` makes a batch from a list of observations, in place of
    ``flux.batch``. ``num_workers`` threads prepare batches ahead of their use, in the same order.
    What reading draws from flux's generator does not depend on their number.
    """

    _delivery: tuple[str, Deliver] | None = None
    """Where ``gpu`` or ``cpu`` has sent its batches, and how they get there."""

    def __init__(
        self,
        data: Any,
        batch_size: int = 1,
        shuffle: bool = False,
        drop_last: bool = False,
        rng: Any = None,
        *,
        collate: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
    ) -> None:
        self.data = as_dataset(data)
        self._count = count_observations(self.data)
        if np.ndim(batch_size):
            raise TypeError("Inputs and targets go in one tuple: DataLoader((x, y), batch_size).")
        self.batch_size = require_count("batch_size", batch_size)
        self.num_workers = require_count("num_workers", num_workers, least=0)
        if collate is None:
            _refuse_ragged_lists(self.data)
        elif not callable(collate):
            raise TypeError(f"collate must be a function of a list but is {briefly(collate)}.")
        if batch_size > self._count > 0:
            warnings.warn(
                f"batch_size={batch_size} exceeds the {self._count} observations, so each "
                "batch is the whole set.",
                stacklevel=2,
            )
            self.batch_size = self._count
        self.shuffle = bool(shuffle)
        self.drop_last = bool(drop_last)
        self.collate = collate
        self._rng = None if rng is None else generator(rng)

    def __len__(self) -> int:
        whole, rest = divmod(self._count, self.batch_size)
        return whole + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[Tree]:
        batches = Sweep(self).batches(owned)
        frames = {path: names for path, x in sources(self.data) if (names := column_names(x))}
        return _named(batches, frames) if frames and self.collate is None else batches

    def __repr__(self) -> str:
        options = "".join(f", {name}=True" for name in ("shuffle", "drop_last") if vars(self)[name])
        options += f", num_workers={self.num_workers}" if self.num_workers else ""
        return f"DataLoader(<{self._count} observations>, batch_size={self.batch_size}{options})"

    def bound_for(self, device: str, deliver: Deliver) -> "DataLoader":
        """Return a loader of the same data that has each batch delivered to ``device``."""
        twin = copy.copy(self)
        twin._delivery = device, deliver
        return twin

    def held_on(self) -> list[str]:
        """Return the devices that its batches lie on."""
        if self._delivery is not None:
            return [self._delivery[0]]
        return [device_name(x) for _, x in sources(self.data) if is_array(x)] or ["cpu"]


class Sweep:
    """One pass over a loader. Its whole order follows from one draw, so a cursor can hold it."""

    def __init__(self, loader: DataLoader, saved: Cursor | None = None) -> None:
        """Take up the pass that ``saved`` was in, or begin the next if that was finished."""
        self.loader = loader
        if saved is not None and loader._rng is not None and saved.rng is not None:
            loader._rng.bit_generator.state = saved.rng
        if saved is not None and saved.done < len(loader):
            self.first, self._seed, self._noise = saved.done, saved.seed, saved.noise
            return
        loader._count = count_observations(loader.data)  # a list may have grown
        self.first, self._noise = 0, None
        self._seed = int(generator(loader._rng).integers(2**63)) if loader.shuffle else None
        if may_draw(loader):
            # Never from ``rng``: two loaders that share an order must not share their noise.
            is_drawn = loader.shuffle and loader._rng is None
            self._noise = self._seed if is_drawn else int(generator().integers(2**63))

    def cursor(self, done: int) -> Cursor:
        rng: Any = self.loader._rng and self.loader._rng.bit_generator.state
        return Cursor(self._seed, done, *_settings(self.loader), rng, self._noise)

    def batches(self, guard: Guard | None = None) -> Generator[Tree, None, None]:
        """Yield the rest, with ``guard`` applied to each array that is a view of the data."""
        return self.batches_by(functools.partial(read_rows, self.loader, guard))

    def batches_by(self, read: Callable[[Rows], Any]) -> Generator[Any, None, None]:
        """Yield what ``read`` makes of each batch's rows."""
        loader, count = self.loader, self.loader._count
        size, numbers = loader.batch_size, range(self.first, len(loader))
        order = None if self._seed is None else generator(self._seed).permutation(count)

        def batch(number: int) -> Any:
            span = slice(number * size, min((number + 1) * size, count))
            rows = span if order is None else order[span]
            if self._noise is None:
                return read(rows)
            with drawing_from(np.random.SeedSequence(self._noise, spawn_key=[number])):
                return read(rows)

        if loader.num_workers:
            batches = _prefetched(batch, numbers, loader.num_workers)
        else:
            batches = (batch(number) for number in numbers)
        return batches if loader._delivery is None else _delivered(batches, *loader._delivery)


def read_rows(loader: DataLoader, guard: Guard | None, rows: Rows) -> Tree:
    if loader.collate is not None:
        return loader.collate([observation(loader.data, i) for i in positions(rows, loader._count)])
    batch = select(loader.data, rows)
    if guard is None or not isinstance(rows, slice):  # picking rows has copied them
        return batch
    return map_sources(functools.partial(_guarded, guard), batch)


def can_take_up(loader: DataLoader, saved: Cursor) -> bool:
    """Tell whether ``saved`` comes from a loader of the same length and options."""
    kind = loader._rng and loader._rng.bit_generator.state["bit_generator"]
    theirs = saved.observations, saved.batch_size, saved.shuffle, saved.drop_last
    return theirs == _settings(loader) and kind == (saved.rng and saved.rng.get("bit_generator"))


def _settings(loader: DataLoader) -> tuple[int, int, bool, bool]:
    return loader._count, loader.batch_size, loader.shuffle, loader.drop_last


def may_draw(loader: DataLoader) -> bool:
    """Tell whether reading a batch runs the user's code."""
    return loader.collate is not None or any(is_computed(x) for _, x in sources(loader.data))


def own_generator(data: Any) -> "np.random.Generator | None":
    """Return the ``rng`` that orders ``data``, if that is a loader with one."""
    return data._rng if is_plain_loader(data) else None


def is_plain_loader(data: Any) -> TypeGuard[DataLoader]:
    """Tell a loader from a subclass that iterates in its own way, and from any other iterable."""
    return isinstance(data, DataLoader) and type(data).__iter__ is DataLoader.__iter__


def borrowed_batches(data: Iterable[Any]) -> Iterable[Any]:
    """Iterate for a caller that only reads: a loader lends adjacent rows, and copies none."""
    return Sweep(data).batches(read_only) if is_plain_loader(data) else data


def _prefetched(
    read: Callable[[Any], Any], keys: Iterable[Any], workers: int
) -> Generator[Any, None, None]:
    """Yield ``read(key)`` for each key, in order. An error is raised in its batch's turn."""
    from concurrent.futures import Future, ThreadPoolExecutor

    pool = ThreadPoolExecutor(workers, "flux-loader")
    coming: deque[Future[Any]] = deque()
    try:
        for key in keys:
            coming.append(pool.submit(read, key))
            if len(coming) > _AHEAD * workers:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for a slow read


def _delivered(
    batches: Generator[Tree, None, None], device: str, deliver: Deliver
) -> Generator[Tree, None, None]:
    with closing(batches):
        for batch in batches:
            yield deliver(batch, device)


def _named(batches: Iterator[Tree], frames: dict[str, list[str]]) -> Iterator[Tree]:
    """Let a step of the user's own loop know the columns of what was read from ``frames``."""
    for batch in batches:
        for path, part in sources(batch):
            if path in frames:
                named_columns(part, frames[path])
        yield batch


def read_only(array: Array) -> Array:
    if isinstance(array, OnDevice):
        return array.read_only()
    view = array[:] if isinstance(array, Table) else array.view()
    view.setflags(write=False)
    return view


def _guarded(guard: Guard, x: Any) -> Any:
    if isinstance(x, np.ndarray):
        return x if x.base is None else guard(x)
    if isinstance(x, OnDevice):
        return guard(x)
    return x.map_arrays(functools.partial(_guarded, guard)) if isinstance(x, OneHotArray) else x


def _refuse_ragged_lists(data: Tree) -> None:
    """Catch ``[x, y]`` for ``(x, y)`` at once, which batches of one would never reveal."""
    for path, source in sources(data):
        if isinstance(source, list):
            refuse_unequal_shapes([entry.shape for entry in source if is_array(entry)], path)
