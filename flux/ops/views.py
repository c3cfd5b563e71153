"""Assignment that is seen through views, as in NumPy, although values never change in place.

A view remembers its parent and the primitive that made it. A write travels up to the array that
owns the memory, and every view that is still alive is then derived again.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from flux.ops.primitive import Box, concrete
from flux.ops.shapes import View
from flux.tree.leaves import Array

Probe = Callable[[Array], Array]


@dataclass(slots=True)
class Links:
    """What a box knows of its relatives. Few boxes have any, so it is made on demand."""

    parent: Box | None = None
    view: View | None = None
    probe: Probe | None = None
    """For a reshape, which copies or not by the parent's layout: the NumPy call that decides."""
    children: list[weakref.ref[Box]] = field(default_factory=list)
    logits: tuple[Array, int] | None = None
    """For a softmax: its input and axis."""


def links_of(box: Box) -> Links:
    if box._links is None:
        box._links = Links()
    return box._links  # type: ignore[no-any-return]


def view_of(x: Array, view: View, probe: Probe | None = None) -> Array:
    result = view(x)
    if isinstance(x, Box) and isinstance(result, Box):
        result._links = Links(x, view, probe)
        links_of(x).children.append(weakref.ref(result))
    return result


def assign(box: Box, new: Array) -> None:
    """Give ``box``, and all that shares its memory, the value ``new``."""
    while (links := _shared_links(box)) is not None:
        assert links.view is not None and links.parent is not None
        box, new = links.parent, links.view.write_back(links.parent, new)
    views = living_views(box)
    box._trace.rebind(box, new)
    derive_again(box, views)


def living_views(box: Box) -> list[Box]:
    """List the views of ``box`` and of those views, parents first."""
    family = [box]
    for member in family:
        if member._links is not None:
            children = (reference() for reference in member._links.children)
            sharing = [child for child in children if child is not None and _shared_links(child)]
            member._links.children = list(map(weakref.ref, sharing))
            family += sharing
    return family[1:]


def derive_again(box: Box, views: list[Box]) -> None:
    if box._links is not None:
        box._links.logits = None
    for view in views:
        view._trace.rebind(view, view._links.view(view._links.parent))
        view._links.logits = None


def _shared_links(box: Box) -> Links | None:
    """Return the links of ``box`` if NumPy would have made it a view of its parent."""
    links: Links | None = box._links
    if links is None or links.parent is None:
        return None
    if links.probe is not None:
        source = concrete(links.parent)
        if not np.may_share_memory(source, links.probe(source)):
            links.parent = None
            return None
        links.probe = None
    return links
