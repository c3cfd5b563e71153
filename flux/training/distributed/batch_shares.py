"""Each rank's rows of each batch."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from flux.core.randomness import generator
from flux.data.loader import DataLoader, Sweep, is_plain_loader, own_generator, read_only, read_rows
from flux.data.observations import Rows, count_observations, observation, select
from flux.devices.placement import delivered, device_of
from flux.errors import ShapeError
from flux.system.notices import notify
from flux.training.batches import has_rows
from flux.training.data_randomness import checksums
from flux.training.distributed.collectives import World, refuse_differences
from flux.tree.flattening import map_leaves
from flux.tree.leaves import Tree
from flux.tree.transaction import Trial
from flux.tree.walking import walk

_PROBED_OBSERVATIONS = 16
"""How much of a data set the ranks compare."""


class Share(NamedTuple):
    batch: Tree
    """This rank's rows, or ``None`` if there are too few for it to get any."""
    weight: float
    """Their fraction of the whole batch."""
    rows: int
    read: Callable[[range], Tree]
    """Returns any of the whole batch's ``rows``."""

    def undivided(self, is_taken: bool) -> "Share":
        """Return the whole batch, or else nothing."""
        batch = self.read(range(self.rows)) if is_taken else None
        return self._replace(batch=batch, weight=float(is_taken))


class Sharing:
    """Splits the batches of ``data``, which all ranks go through together."""

    def __init__(self, world: World, name: str, data: Iterable[Any], fewest: int) -> None:
        """A rank gets ``fewest`` rows or more, or none, unless the whole batch is smaller."""
        self._world, self._name, self._fewest = world, name, fewest
        self._has_noticed = False
        world.require_same("start of training", _settings(name, data))
        is_common = is_plain_loader(data) and self._is_common(data)
        self.loader: DataLoader | None = data if is_common else None  # type: ignore[assignment]
        """``data``, if each rank can read its own rows from it and no others."""

    def read(self, sweep: Sweep) -> Generator[Share, None, None]:
        def read_share(rows: Rows) -> Share:
            whole = range(rows.start, rows.stop) if isinstance(rows, slice) else rows

            def read_part(part: range) -> Tree:
                own = whole[part.start : part.stop]
                is_run = isinstance(own, range)
                return read_rows(
                    sweep.loader, read_only, slice(own.start, own.stop) if is_run else own
                )

            return self._share(len(whole), read_part)

        return sweep.batches_by(read_share)

    def split(self, batches: Generator[Any, None, None]) -> Generator[Share, None, None]:
        """Cut whole batches, once it is certain that all ranks hold the same."""
        with closing(batches):
            done = 0
            for done, batch in enumerate(batches, 1):
                yield self._cut(self._agreed(batch, done))
        self._compare({f"batch {done + 1} of {self._name}": "missing"}, [])

    def _agreed(self, batch: Tree, number: int) -> Tree:
        if self._compare({f"batch {number} of {self._name}": _shapes(batch)}, checksums(batch)):
            return batch
        if not self._has_noticed:
            self._has_noticed = True
            notify(
                f"the ranks hold different numbers in {self._name}, so the first sends its batches "
                "to the others, which is slower. Seed whatever makes, splits or shuffles it."
            )
        first = self._world.from_first("next batch", delivered(batch, "cpu"))
        devices = {device_of(x) for _, x in _arrays(batch)}
        return delivered(first, devices.pop()) if len(devices) == 1 else first

    def _compare(self, facts: dict[str, str], digest: list[int]) -> bool:
        """Insist that all ranks have the same facts, and tell whether their digests match too."""
        found = self._world.gather("next batch", (facts, digest))
        refuse_differences([theirs for theirs, _ in found])
        return all(theirs == digest for _, theirs in found)

    def _cut(self, batch: Tree) -> Share:
        lengths = {np.shape(x)[0] for _, x in _arrays(batch)}
        if len(lengths) != 1 or 0 in lengths:
            raise ShapeError(
                "distributed=True splits a batch along the first axis of its arrays, which must "
                f"all have a row for each example, but {self._name} gave {_shapes(batch)}. Let "
                "the loss close over what all examples share, or use a DataLoader with collate=."
            )

        def read_part(part: range) -> Tree:
            rows = slice(part.start, part.stop)
            return map_leaves(lambda x: select(x, rows) if has_rows(x) else x, batch)

        return self._share(lengths.pop(), read_part)

    def _share(self, whole: int, read: Callable[[range], Tree]) -> Share:
        rank, busy = self._world.rank, max(1, min(self._world.size, whole // self._fewest))
        each, extra = divmod(whole, busy)
        start = rank * each + min(rank, extra)
        own = range(start, start + each + (rank < extra)) if rank < busy else range(0)
        return Share(read(own) if own else None, len(own) / whole, whole, read)

    def _is_common(self, loader: DataLoader) -> bool:
        """Tell whether the ranks hold the same observations, as an unseeded split would not."""
        found = self._world.gather("start of training", _steady_parts(loader))
        return all(theirs is not None and theirs == found[0] for theirs in found)


def _settings(name: str, data: Any) -> dict[str, Any]:
    if not is_plain_loader(data):
        return {name: "not a DataLoader"}
    return {name: f"{data!r} with {'an' if own_generator(data) else 'no'} rng"}


def _steady_parts(loader: DataLoader) -> list[tuple[int, ...]] | None:
    """Return checksums of the parts of the data, such as labels, that augmentation leaves alone.

    There are none if those cannot tell one set from another. Nor if reading draws from flux's
    generator, which stays the same on all ranks only if each reads whole batches.
    """
    with Trial():
        state = generator().bit_generator.state
        first, second = _probe(loader), _probe(loader)
        has_drawn = generator().bit_generator.state != state
    steady = [part for part, again in zip(first, second, strict=False) if part == again]
    is_telling = steady == first or any(len(set(part)) > 1 for part in steady)
    return steady if is_telling and not has_drawn else None


def _probe(loader: DataLoader) -> list[tuple[int, ...]]:
    """Return, for each part of an observation, its checksums in a few of them."""
    count = count_observations(loader.data)
    rows = range(0, count, count // _PROBED_OBSERVATIONS or 1)
    observations = [observation(loader.data, i) for i in rows]
    parts = list(zip(*map(checksums, observations), strict=False))
    if loader.collate is not None and observations:
        loader.collate(observations[: loader.batch_size])  # it may draw too
    return parts


def _arrays(batch: Tree) -> Iterator[tuple[str, Any]]:
    return ((path, x) for path, x, _ in walk(batch, "batch") if has_rows(x))


def _shapes(batch: Tree) -> str:
    return ", ".join(str(tuple(np.shape(x))) for _, x in _arrays(batch)) or "no arrays"
