"""Numbering categories and words by a vocabulary."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from flux.core.box import Box, create, fetched
from flux.core.primitive import DType, Parametrised, Typed
from flux.core.trace import is_exporting
from flux.dtypes import kind_of
from flux.layers.preprocessing.adapting import Adaptive, Layout
from flux.ops.elementwise import cast
from flux.ops.gathering import gather
from flux.ops.shapes import Iota
from flux.tree.leaves import Array, Shape

Value = str | int | None
"""``None`` stands for every kind of missing value."""


class _Vocabulary:
    """The values of one column, numbered from ``start + 1``. Any other value gets ``start``."""

    def __init__(self, values: list[Value], start: int) -> None:
        self.values, self.start = values, start
        self.numbers = {value: i for i, value in enumerate(values, start + 1)}
        self.kinds = {type(value) for value in values if value is not None}

    def of_cells(self, cells: Array, where: str) -> Array:
        """Look each value up in Python. No plan can hold text, and needs only the numbers."""
        found = _values(cells, where)
        for value in found if len(self.kinds) == 1 else ():
            if value is not None and type(value) not in self.kinds:
                example = next(known for known in self.values if known is not None)
                raise TypeError(
                    f"Lookup knows values such as {example!r} for {where}, but got {value!r}. "
                    "Convert it to the type that it had when the layer was adapted."
                )
        numbers = [self.numbers.get(value, self.start) for value in found]
        return np.array(numbers, np.int64).reshape(cells.shape)

    def of_numbers(self, x: Array) -> Array:
        """Search by halves, in operations that every device has."""
        keys, numbers = self._sorted
        code = cast(np.where(np.abs(x) < 2.0**62, x, 0) if _is_float(x) else x, np.int64)
        place = np.zeros_like(code)
        for bit in reversed(range((len(keys) - 1).bit_length())):
            further = np.minimum(place + 2**bit, len(keys) - 1)
            place = np.where(gather(keys, further) <= code, further, place)
        found = np.where(gather(keys, place) == code, gather(numbers, place), self.start)
        if not _is_float(x):
            return found
        found = np.where(cast(code, x.dtype) == x, found, self.start)
        return np.where(np.isnan(x), self.numbers.get(None, self.start), found)

    @cached_property
    def _sorted(self) -> tuple[Array, Array]:
        keys = sorted(value for value in self.values if type(value) is int)
        arrays = np.array(keys, np.int64), np.array([self.numbers[key] for key in keys], np.int64)
        for array in arrays:
            array.flags.writeable = False  # so that a compiled call need not copy them
        return arrays


class Encode(Parametrised):
    """A vocabulary's numbers for text. Only an export records it, as no plan can hold text."""

    vocabulary: _Vocabulary
    differentiable = False

    def value(self, cells: Array) -> Array:
        return self.vocabulary.of_cells(cells, "its input")

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        return args[0].shape, np.dtype(np.int64)


class Lookup(Adaptive[list[_Vocabulary]]):
    """Turns strings or whole numbers into their positions in a vocabulary, for an ``Embedding``.

    ``adapt`` finds the vocabulary, commonest value first, or it may be given. Its positions count
    from 1, and 0 is for any other value. A missing value is a value like another. ``adapt`` keeps
    those that occur ``min_count`` times, and at most ``max_values`` of them.

    Each column of a frame or a dict has a vocabulary of its own, and numbers that follow those of
    the column before. ``columns`` picks some, by a name or a list of names. With ``onehot``, the
    output is instead ``size`` features, with a 1 at each of those numbers, for a ``Dense``.
    """

    def __init__(
        self,
        vocabulary: Iterable[Any] | None = None,
        *,
        columns: Any = None,
        onehot: bool = False,
        min_count: int = 1,
        max_values: int | None = None,
    ) -> None:
        super().__init__(columns)
        self._require_sizes(min_count=min_count, max_values=1 if max_values is None else max_values)
        self.onehot, self.min_count, self.max_values = bool(onehot), min_count, max_values
        if vocabulary is None:
            return
        if isinstance(vocabulary, str | set | int) or columns is not None:
            raise TypeError(
                "Lookup takes a list of values as its vocabulary, or it learns one: "
                "Lookup(columns=...).adapt(x)."
            )
        values = [_value(entry, "the vocabulary") for entry in vocabulary]
        if repeats := [value for value, count in Counter(values).items() if count > 1]:
            raise ValueError(f"Lookup's vocabulary lists {repeats[0]!r} more than once.")
        self._keep(Layout([], None), {"values": [values]})

    @property
    def size(self) -> int:
        """How many different numbers it gives, with those for unknown values."""
        last = self._known()[1][-1]
        return last.start + 1 + len(last.values)

    @property
    def vocabulary(self) -> Any:
        """The values in their order, or for several columns a dict of such lists."""
        layout, vocabularies = self._known()
        lists = [list(each.values) for each in vocabularies]
        is_several = isinstance(layout.columns, list)
        return dict(zip(layout.names, lists, strict=True)) if is_several else lists[0]

    def __call__(self, x: Any) -> Array:
        layout, vocabularies = self._known()
        columns = []
        for part, known, where in zip(
            self._parts(x, layout), vocabularies, _places(layout), strict=True
        ):
            if known.kinds == {int} and (isinstance(part, Box) or kind_of(part.dtype) in "biuf"):
                found = known.of_numbers(part)
            elif is_exporting():
                found = Encode(known)(part)
            else:
                found = known.of_cells(np.asarray(fetched(part)), where)
            if self.onehot:
                numbers = create(found, Iota((len(known.values) + 1,))) + known.start
                found = cast(found[..., None] == numbers, np.float32)
            columns.append(found)
        if not isinstance(layout.columns, list):
            return columns[0]
        return np.concatenate(columns, axis=-1) if self.onehot else np.stack(columns, axis=-1)

    def _ready(self, facts: dict[str, Any]) -> list[_Vocabulary]:
        starts = accumulate((len(values) + 1 for values in facts["values"]), initial=0)
        return list(map(_Vocabulary, facts["values"], starts))

    def _learn(self, batches: Iterator[list[Array]], layout: Layout) -> dict[str, Any]:
        counts: dict[str, Counter[Value]] = {where: Counter() for where in _places(layout)}
        for parts in batches:
            for part, (where, count) in zip(parts, counts.items(), strict=True):
                count.update(_values(np.asarray(fetched(part)), where))
        return {"values": [self._commonest(count) for count in counts.values()]}

    def _commonest(self, counts: Counter[Value]) -> list[Value]:
        """Ties go by value, so that the order of the data makes no difference."""
        kept = [value for value, count in counts.items() if count >= self.min_count]
        kept.sort(key=lambda value: (-counts[value], type(value).__name__, value))
        return kept[: self.max_values]


def _places(layout: Layout) -> list[str]:
    return [f"the column {name!r}" for name in layout.names] or ["its input"]


def _is_float(x: Array) -> bool:
    return kind_of(x.dtype) == "f"


def _values(cells: Array, where: str) -> list[Value]:
    entries = cells.flat if kind_of(cells.dtype) in "fmM" else cells.ravel().tolist()
    return [cell if type(cell) is str else _value(cell, where) for cell in entries]


def _value(cell: Any, where: str) -> Value:
    if isinstance(cell, str | bytes):
        return cell.decode() if isinstance(cell, bytes) else str.__str__(cell)
    if isinstance(cell, int | np.integer | np.bool_):
        return int(cell)
    if cell is None or type(cell).__name__ == "NAType" or np.all(cell != cell):
        return None
    is_float = isinstance(cell, float | np.floating)
    if is_float and float(cell).is_integer() and np.spacing(abs(cell)) <= 1:  # else it was rounded
        return int(cell)
    raise TypeError(
        f"Lookup takes strings and exact whole numbers, but {where} holds {cell}, a "
        f"{type(cell).__name__}. Pick the categories with columns=, or make them strings."
    )
