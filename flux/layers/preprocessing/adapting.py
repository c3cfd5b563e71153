"""What ``Standardise`` and ``Lookup`` share: a pass over data, and picking columns by name."""

from collections.abc import Iterator, Mapping
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np

from flux.core.box import fetched
from flux.core.frames import Table, frame_rows, is_frame, place_of
from flux.data.columns import matched
from flux.data.loader import DataLoader
from flux.data.observations import as_dataset, column_names, count_observations, select, sources
from flux.errors import ShapeError
from flux.layers.common import Builtin, as_setting
from flux.tree.buffer import Facts
from flux.tree.containers import COLUMNS
from flux.tree.leaves import Array, is_array

T = TypeVar("T")

_BATCH_ENTRIES = 2**20


class Layout(NamedTuple):
    """Where in its input a layer finds what it reads. Checkpoints hold it as JSON."""

    frame: list[str]
    """All columns of the frame that it was adapted to. An array has them in this order."""
    columns: str | list[str] | None
    """The one or several that it reads, or ``None`` for an input with no names."""

    @property
    def names(self) -> list[str]:
        return [self.columns] if isinstance(self.columns, str) else self.columns or []


class Adaptive(Builtin, Generic[T]):
    """A layer that learns something from data before training, and is saved with that."""

    def __init__(self, columns: Any) -> None:
        self.columns = as_setting(columns if np.ndim(columns) == 0 else [*map(str, columns)])
        if not (columns is None or (self.columns and isinstance(self.columns, str | tuple))):
            raise TypeError(self._needs("a name or a list of names for columns", columns))
        self.learned = Facts()

    def adapt(self, data: Any) -> Self:
        """Learn from ``data`` in one pass, in place of what was learned before, and return self.

        ``data`` is any data set that a ``DataLoader`` takes, or a loader. Of ``(input, target)``
        pairs, only the inputs count. Give it the training data alone.
        """
        trained_on = vars(self).get(COLUMNS, {})  # whose order the layers after this one rely on
        batches = _inputs(matched(as_dataset(data), trained_on, is_training=True))
        if (first := next(batches, None)) is None:
            raise ValueError(f"{type(self).__name__} cannot adapt to data with no observations.")
        frame = column_names(first)
        chosen = list(self.columns) if isinstance(self.columns, tuple) else self.columns
        if chosen and not (frame or isinstance(first, Mapping)):
            raise TypeError(f"{self!r} picks columns by name, so adapt it to a frame or a dict.")
        layout = Layout(frame, chosen or frame or (list(first) if type(first) is dict else None))

        def parts() -> Iterator[list[Array]]:
            yield self._parts(first, layout)
            yield from (self._parts(batch, layout) for batch in batches)

        self._keep(layout, self._learn(parts(), layout))
        return self

    @property
    def is_adapted(self) -> bool:
        """Whether it has learned from data, or been given or loaded what it would learn."""
        return self.learned.parsed(self._parsed) is not None

    def frame_columns(self) -> list[str]:
        """Return the columns of the frame that it was adapted to, which training then expects."""
        known = self.learned.parsed(self._parsed)
        return known[0].frame if known else []

    def _learn(self, batches: Iterator[list[Array]], layout: Layout) -> dict[str, Any]:
        """Return, as plain data, the facts about these ``_parts`` of each batch."""
        raise NotImplementedError

    def _ready(self, facts: dict[str, Any]) -> T:
        """Return those facts in the form that a call needs."""
        raise NotImplementedError

    def _keep(self, layout: Layout, facts: dict[str, Any]) -> None:
        self.learned = Facts(layout._asdict() | facts)

    def _parsed(self, facts: Any) -> tuple[Layout, T] | None:
        return facts and (Layout(facts["frame"], facts["columns"]), self._ready(facts))

    def _known(self) -> tuple[Layout, T]:
        if (known := self.learned.parsed(self._parsed)) is None:
            raise ValueError(
                f"{self!r} has learned nothing yet. Call its .adapt(x) on the training data, or "
                "flux.load a model that was saved after that."
            )
        return known

    def _parts(self, x: Any, layout: Layout) -> list[Array]:
        """Return each of the columns that it reads, or just ``x`` if it reads none by name."""
        if not layout.names:
            if isinstance(x, Mapping):
                raise self._misfit(
                    "an array", f"a dict of {list(x)}", "Pick from it with columns=."
                )
            return [_as_cells(x)]
        if is_frame(x) and x.ndim == 1 and all(isinstance(name, str) for name in x.index):
            x = x.to_dict()  # one row of a frame
        if isinstance(x, Mapping):
            return [_as_cells(x[[*x][place_of(name, [*x])]]) for name in layout.names]
        if is_frame(x) and x.ndim == 2:
            places = [place_of(name, column_names(x)) for name in layout.names]
            return [frame_rows(x.iloc[:, place]) for place in places]
        if isinstance(x, Table) and column_names(x):
            return [x[name] for name in layout.names]
        x = _as_cells(x)
        if not layout.frame or x.shape[-1:] != (len(layout.frame),):
            wanted = f"the columns {layout.frame or layout.names}, as it was adapted to,"
            raise self._misfit(wanted, f"an array of shape {x.shape}")
        return [x[..., place_of(name, layout.frame)] for name in layout.names]


def _as_cells(x: Any) -> Array:
    if is_array(x):
        return x
    if is_frame(x):
        return frame_rows(x)
    try:
        cells = np.asarray(x)
    except ValueError:
        raise ShapeError("The rows of a batch must be of one length. Pad the short ones.") from None
    return np.array(x, object) if cells.dtype.kind == "U" else cells  # or NaN would become "nan"


def _inputs(data: Any) -> Iterator[Any]:
    """Yield the inputs in batches of modest size, on the host. A frame's stay frames."""
    for batch in data if isinstance(data, DataLoader) else _batches(data):
        x = batch[0] if isinstance(batch, tuple) else batch
        yield x if column_names(x) or not is_array(x) else fetched(x)


def _batches(data: Any) -> Iterator[Any]:
    data = data[0] if isinstance(data, tuple) else data
    if type(data) is list and data and type(data[0]) is tuple and np.isscalar(data[0][0]):
        raise TypeError(
            f"adapt cannot tell whether {data[0]} is one input or an (input, target) pair. "
            "Pass the inputs alone, as lists or as an array."
        )
    start, size, count = 0, 1, count_observations(data)
    while start < count:
        rows = slice(start, start := min(start + size, count))
        try:
            batches = [data.iloc[rows] if is_frame(data) else select(data, rows)]
        except ShapeError:  # such as sentences of unequal length
            batches = [select(data, slice(i, i + 1)) for i in range(rows.start, start)]
        yield from batches
        held = sum(np.size(x) for _, x in sources(tuple(batches)))
        size = min(2 * size, _BATCH_ENTRIES * size // (held + 1) + 1)
