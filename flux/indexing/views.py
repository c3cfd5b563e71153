"""Assignment that is seen through views, as in NumPy, although values never change in place.

A view remembers its parent and the primitive that made it. A write travels up to the array that
owns the memory, and every view that is still alive is then derived again.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Never, Protocol

import numpy as np

from flux.core.box import Box, is_traced
from flux.core.primitive import Operands, Primitive
from flux.dtypes import is_bfloat16
from flux.fast_paths import fast_path
from flux.indexing.memory_order import doubt_about, is_doubted, strides_of
from flux.indexing.write_log import Pending, defer, settled
from flux.ops.shapes import Reshape, Slice, Transpose, laid_out_like
from flux.tree.leaves import Array, OnDevice

Probe = Callable[[Array], Array]


class Lens(Protocol):
    """A way to read part of an array, and to write it back."""

    def __call__(self, source: Array, /) -> Array: ...

    def write_back(self, source: Array, new: Array) -> Array: ...


@dataclass(slots=True)
class Links:
    """What a box knows of its relatives. Few boxes have any, so it is made on demand."""

    parent: Box | None = None
    view: Lens | None = None
    probe: Probe | None = None
    """For a reshape, which copies or not by the parent's layout: the NumPy call that decides."""
    doubt: str | None = None
    """If that call cannot decide: the function whose order in memory is not known."""
    strides: Callable[[], Array] | None = None
    """For an owner whose value is no longer laid out as NumPy's array: one that is."""
    is_ordered: bool = False
    """For an owner: whether its order in memory is beyond doubt."""
    is_dense: bool = False
    """For an owner: whether NumPy's has no gaps, though its value may be part of another."""
    children: list[weakref.ref[Box]] = field(default_factory=list)
    exports: tuple[weakref.ref[Any], ...] = ()
    """Plain arrays that show this box's memory, and that a write could not reach."""
    is_array: bool = False
    """For a box with no axes: whether NumPy would hold an array here, and not a scalar."""
    last_move: tuple[Any, Any] | None = None
    """If the latest write copied one slice of this box to another: the two views."""
    small_writes: int = 0
    """For an owner: counts up to where a log of them begins. See ``write_log.defer``."""


@fast_path
def links_of(box: Box) -> Links:
    if box.links is None:
        box.links = Links()
    return box.links  # type: ignore[no-any-return]


def is_scalar(box: Box) -> bool:
    """Tell whether NumPy would hold a scalar here, which nothing can change or be a view of."""
    return not (box.shape or (box.links and box.links.is_array) or box.trace_.is_source(box))


def writable(x: Array) -> Array:
    """Mark ``x`` as an array even if it has no axes, so that ``+=`` changes it in place."""
    if isinstance(x, Box) and not x.shape:
        links_of(x).is_array = True
    return x


def as_any_array(x: Array) -> Array:
    """Return ``x``, but for a scalar a new array with no axes, as ``np.asanyarray`` does."""
    return writable(x.snapshot()) if isinstance(x, Box) and is_scalar(x) else x


def ordered(x: Array) -> Array:
    """Mark a new array whose order in memory the user has chosen."""
    if is_traced(x) and len(x.shape) > 1:
        links_of(x).is_ordered = True
    return x


def released(x: Array, into: str) -> Array:
    """Return the numbers of ``x`` to store ``into`` an array, unless that would lose a gradient."""
    return x.released(f"part of {into}") if is_traced(x) else x


def exposed(box: Box) -> Array:
    """Return the numbers of ``box`` for NumPy's own code, which must not write to a live one."""
    array = box.concrete()  # this settles a draft
    if not (box.trace_.open and isinstance(array, np.ndarray)):
        return array
    # Through a buffer, since only then do views of the export keep the export itself alive.
    raw = array.view(np.uint16) if is_bfloat16(array.dtype) else array  # which buffers cannot name
    export = np.asarray(raw.data.toreadonly())
    links = links_of(lineage(box)[0])
    links.exports = (
        *(older for older in links.exports if older() is not None),
        weakref.ref(export),
    )
    return export if raw is array else export.view(array.dtype)


@fast_path
def view_of(x: Array, view: Lens, probe: Probe | None = None) -> Array:
    if isinstance(x, OnDevice):
        return x.viewed(view, probe)
    if isinstance(x, Box) and isinstance(x.trace_, _Stale):
        if direct := _from_parent(x, view):
            return view_of(x.links.parent, direct)
        settled(x)
    result = view(x)
    if result is x:  # as with windows along no axis
        return x
    if isinstance(x, Box) and isinstance(result, Box) and not is_scalar(x):
        result.links = Links(x, view, probe, is_array=True)
        links_of(x).children.append(weakref.ref(result))
    return result


@fast_path
def assign(box: Box, new: Array, view: Slice | None = None) -> None:
    """Give ``box``, or a ``view`` of it, and all that shares that memory, the value ``new``."""
    settled(new)  # first, as that may make it a living view of the same memory
    if isinstance(box, OnDevice):
        return box.assign(new, view)
    box.trace_.refuse_store(box, new)
    if box.links and is_doubted(box):
        _part_from_doubtful(box)
    if box.trace_.store(box, view or ..., new):
        return None
    write = _Write(box, view, new)
    while _shared_links(write.box) and not _inherits(write.box.links):
        write = write.in_parent()
    return write.commit()


class _Write(NamedTuple):
    """``view(box)[...] = new``, or with no view, ``box[...] = new``."""

    box: Box
    view: Lens | None
    new: Array

    def result(self) -> Array:
        """Return all of the box as this write leaves it."""
        return self.view.write_back(self.box, self.new) if self.view else self.new

    def in_parent(self) -> "_Write":
        """Return the same write, as one into the array that the box is a view of."""
        links = self.box.links
        if one_slice := _from_parent(self.box, self.view):  # which keeps a small write small
            return _Write(links.parent, one_slice, self.new)
        return _Write(links.parent, links.view, self.result())

    def commit(self) -> None:
        """Write into a box that owns its memory, and let its views see that."""
        owner, view, new = self
        views, is_source = living_views(owner), owner.trace_.is_source(owner)
        if not is_source:  # a source is written in place, so exports see it and its strides stay
            _refuse_exports(owner)
            _remember_strides(owner)
        if isinstance(view, Slice) and defer(owner, view, new):
            return _leave_stale(owner, views)
        whole = self.result()
        if not (is_source or isinstance(view, Slice)):  # which keeps the order by itself
            whole = laid_out_like(whole, owner)
        owner.trace_.rebind(owner, whole)
        return derive_again(owner, views)


def _remember_strides(owner: Box) -> None:
    """NumPy's array keeps its layout through a write, whatever that of our new value is."""
    if owner.shape and (links := links_of(owner)).strides is None:
        links.strides = strides_of(owner)
        links.is_ordered |= owner.trace_.is_argument(owner)


class _Stale(Pending):
    """The trace of a draft's view, which is derived again only when it is next used."""

    def apply(self, primitive: Primitive, args: Operands) -> Array:
        if isinstance(primitive, Slice) and (direct := _from_parent(args[0], primitive)):
            return direct(args[0].links.parent)
        return primitive(*map(settled, args))

    def settle(self, box: Box) -> None:
        links = box.links
        self.rebind(box, links.view(links.parent))
        if isinstance(links.parent.trace_, _Stale):  # or later writes would not find this view
            settled(links.parent)
        links.parent.links.children.append(weakref.ref(box))


class _Unknown(Pending):
    """The trace of an array that a write may or may not have reached. Any use of it raises."""

    def __init__(self, box: Box, doubt: str) -> None:
        super().__init__(settled(box))
        self.doubt = doubt

    def refuse_escape(self, *_: Any) -> Never:
        raise ValueError(
            "This array may have been changed by a write through a reshape, or to what it is a "
            f"reshape of. That depends on the order in memory that NumPy's {self.doubt} gives, "
            "which flux does not know. For a view, .copy() the array before reshaping it, and for "
            "a copy, after."
        )

    apply = settle = refuse_store = refuse_escape  # type: ignore[assignment]


def _part_from_doubtful(box: Box) -> None:
    """Before a write to ``box``, give up on the arrays that may or may not share its memory."""
    owner = lineage(box)[0]
    family = [owner, *living_views(owner)]
    if doubt := next((x.links.doubt for x in family if x.links.doubt), None):
        top = _sure_owner(box)
        for other in [x for x in family if _sure_owner(x) is not top]:
            _refuse_exports(other)
            _Unknown(other, doubt).take_over(other, is_draft=False)
            other.links = None
        top.links.parent = top.links.doubt = None


def _sure_owner(box: Box) -> Box:
    while box.links.parent is not None and not box.links.doubt:
        box = box.links.parent
    return box


def _leave_stale(draft: Box, views: list[Box]) -> None:
    for box in draft, *views:
        if box.links is not None:
            box.links.children = []
    for view in views:
        _Stale(view).take_over(view)


def _from_parent(box: Box, view: Any) -> Slice | None:
    """Return a slice of a slice as one slice of the parent of ``box``."""
    if not (isinstance(view, Slice) and isinstance(box.links.view, Slice)):
        return None
    return _then(box.links.view, view)


_then = functools.lru_cache(maxsize=4096)(Slice.then)


def _inherits(links: Links) -> bool:
    """Let a reshape or transpose own its memory, if nothing else can reach the array that did."""
    assert links.parent is not None
    is_whole = isinstance(links.view, Reshape | Transpose) and links.parent.links.parent is None
    if not is_whole or links.parent.links.exports or links.parent.trace_.is_source(links.parent):
        return False
    theirs = links.parent.links
    # Let go of the parent for a moment: it comes back only if something else keeps it alive.
    parent, links.parent = weakref.ref(links.parent), None
    links.parent = parent()
    links.is_ordered, links.is_dense = theirs.is_ordered, theirs.is_dense or bool(theirs.strides)
    return links.parent is None


@fast_path
def assign_slice(box: Box, target: Slice, values: Array) -> None:
    """Assign, but raise on ``x[i], x[j] = x[j], x[i]`` for rows, which in NumPy too loses one.

    NumPy's ``shuffle`` does that to anything but its own arrays.
    """
    if (links := box.links) is not None:
        theirs = values.links if isinstance(values, Box) else None
        source = theirs.view if theirs and theirs.parent is box else None
        if source is not target and links.last_move == (target, source):
            raise swap_error()
        links.last_move = source and (source, target)
        if source is target and links.strides is not None:  # so it is known to be writable
            return  # as after ``x[i] += y``, where the view has made the write
    assign(box, values, target)


def swap_error() -> ValueError:
    return ValueError(
        "Swapping rows through views would lose one of them. To shuffle, use "
        "x[rng.permutation(len(x))], and to swap, x[[i, j]] = x[[j, i]]."
    )


def _refuse_exports(box: Box) -> None:
    if box.links and any(export() is not None for export in box.links.exports):
        raise ValueError(
            "A plain view of this array, from np.asarray for one, is still in use and would miss "
            "this write. Take a .copy() of that view."
        )


def living_views(box: Box) -> list[Box]:
    """List the views of ``box`` and of those views, parents first."""
    family = [box]
    for member in family:
        if member.links is not None:
            children = (reference() for reference in member.links.children)
            sharing = [child for child in children if child is not None and _shared_links(child)]
            member.links.children = list(map(weakref.ref, sharing))
            family += sharing
    return family[1:]


def derive_again(box: Box, views: list[Box]) -> None:
    """Bring the living ``views`` of ``box`` up to date with its new value."""
    for view in views:
        view.trace_.rebind(view, view.links.view(view.links.parent))


def _shared_links(box: Box) -> Links | None:
    """Return the links of ``box`` if NumPy would have made it a view of its parent."""
    links: Links | None = box.links
    if links is None or links.parent is None:
        return None
    if links.probe is not None:
        probe, links.probe = links.probe, None
        owner, lenses = lineage(links.parent)
        if not (owner.links.is_ordered or owner.trace_.is_argument(owner)):
            links.doubt = doubt_about(owner)
        source = _as_laid_out(owner, lenses)
        if not (links.doubt or np.may_share_memory(source, copy := probe(source))):
            links.parent, links.strides, links.is_ordered = None, lambda: copy, True
    return links if links.parent is not None else None


def lineage(box: Box) -> tuple[Box, list[Lens]]:
    """Return the array that owns the memory of ``box``, and the views that lead from it."""
    lenses = []
    while (links := _shared_links(box)) is not None:
        assert links.view is not None and links.parent is not None
        lenses.append(links.view)
        box = links.parent
    return box, lenses[::-1]


def _as_laid_out(owner: Box, lenses: list[Lens]) -> Array:
    """Return a plain array with the strides of a view, or inside a ``vmap``, of one example's."""
    array = (owner.links.strides or strides_of(owner))()
    array = array.blank() if isinstance(array, OnDevice) else np.asarray(array)
    array = np.empty_like(array) if owner.links.is_dense else array
    array = array[(0,) * (array.ndim - owner.ndim) + (...,)]
    for lens in lenses:
        array = lens(array)
    return array
