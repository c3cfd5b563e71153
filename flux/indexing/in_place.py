"""An assignment to a box, made in the array whose memory it shows, at the cost of its values."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from flux.core.box import Box
from flux.core.trace import Store
from flux.fast_paths import fast_path
from flux.indexing.keys import Deferred
from flux.indexing.views import Lens, released, view_of
from flux.ops.shapes import Reshape, Slice, Transpose, numpy_key
from flux.tree.leaves import Array, OnDevice


class Assignment(NamedTuple):
    """``how(view, key, values)``, for the view that ``lenses`` give of an array."""

    lenses: Sequence[Lens]
    key: Any
    values: Array
    how: Store

    def boxes(self) -> list[Box]:
        entries = self.key if type(self.key) is tuple else (self.key,)
        return [x for x in (self.values, *entries) if isinstance(x, Box)]

    def resolved(self, target: Array) -> "Assignment":
        """Return the same with numbers for its boxes, in a form that ``target`` takes."""
        lenses, key, values, how = self
        if lenses:
            lenses = [
                Deferred(_plain(lens.entries, target)) if isinstance(lens, Deferred) else lens
                for lens in lenses
            ]
        return Assignment(lenses, _plain(key, target), _plain_value(values, target), how)

    def make_in(self, array: Array) -> None:
        self.how(seen_through(array, self.lenses), self.key, self.values)


def is_writable(lens: Lens) -> bool:
    """Tell whether NumPy's own array gives a view through ``lens`` that takes writes."""
    return isinstance(lens, Slice | Reshape | Transpose | Deferred)


def seen_through(array: Array, lenses: Sequence[Lens]) -> Array:
    for lens in lenses:
        if isinstance(lens, Slice):  # without the dots, one element would be a scalar
            array = array[*numpy_key(lens.index), ...]
        else:
            array = view_of(array, lens)
    return array


def _plain(x: Any, target: Array) -> Any:
    if type(x) is tuple:
        return tuple([_plain_value(i, target) if isinstance(i, Box) else i for i in x])
    return _plain_value(x, target)


@fast_path
def _plain_value(x: Any, target: Array) -> Any:
    x = released(x, "a plain array")
    return x.fetched() if isinstance(x, OnDevice) and not isinstance(target, OnDevice) else x
