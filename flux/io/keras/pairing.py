"""Deciding which of a Keras file's layers each of the model's is."""

from collections.abc import Iterator
from itertools import takewhile
from operator import eq
from typing import Any

from flux.io.keras.saved import Saved
from flux.io.keras.weights import converted
from flux.io.keys import Key, Place, places
from flux.layers.branching import Parallel
from flux.layers.containers import Chain
from flux.tree.leaves import Tree


def pairs(model: Tree, layers: list[Place], stored: list[Saved]) -> Iterator[tuple[Place, Saved]]:
    """Pair layers of one kind and size by name, and else in order. Raise if that is a guess."""
    containers = dict(_containers((), model))
    waiting, unpaired = list(layers), list(stored)
    previous = None
    for layer in layers:
        waiting.remove(layer)
        alike = [saved for saved in unpaired if converted(layer.content, saved)]
        alike = [saved for saved in alike if not _is_claimed(saved, layer, waiting)]
        alike = _keeping_halves_together(alike, previous)
        if not alike:
            continue
        most = max(_likeness(layer, saved) for saved in alike)
        alike = [saved for saved in alike if _likeness(layer, saved) == most]
        rivals = (other for other in waiting if converted(other.content, alike[0]))
        forks = {type(containers.get(_fork(layer.key, other.key))) for other in rivals}
        # Without the graph, a file lists the layers of two branches in an order of its own.
        if alike[0].node or Parallel not in forks:
            alike = _earliest(alike, is_sequence=forks <= {Chain})
            alike = [saved for saved in alike if _is_ready(saved, unpaired)] or alike
        alike = [saved for saved in alike if saved.name in layer.key] or alike
        if len(alike) > 1:
            raise _ambiguous(layer, alike)
        unpaired.remove(alike[0])
        previous = alike[0].key
        yield layer, alike[0]


def _keeping_halves_together(alike: list[Saved], previous: Key | None) -> list[Saved]:
    """The second half of a separable convolution goes to the layer after the first half's."""
    second = [saved for saved in alike if previous and saved.first_half == previous]
    return second or [saved for saved in alike if saved.first_half is None] or alike


def _likeness(layer: Place, saved: Saved) -> int:
    return len(saved.labels.intersection(layer.key))


def _is_claimed(saved: Saved, layer: Place, others: list[Place]) -> bool:
    own = _likeness(layer, saved)
    return any(
        _likeness(other, saved) > own and converted(other.content, saved) for other in others
    )


def _is_ready(saved: Saved, unpaired: list[Saved]) -> bool:
    """Tell whether all that feeds a layer has been paired, as it has on the model's side."""
    return saved.node is None or not any(other.node in saved.node.ancestors for other in unpaired)


def _earliest(alike: list[Saved], is_sequence: bool) -> list[Saved]:
    first = [s for s in alike if not any(other.precedes(s, is_sequence) for other in alike)]
    return first or alike


def _fork(key: Key, other: Key) -> Key:
    return tuple(a for a, _ in takewhile(lambda pair: eq(*pair), zip(key, other, strict=False)))


def _containers(at: Key, node: Any) -> Iterator[tuple[Key, Any]]:
    def is_inner(part: Any) -> bool:
        return isinstance(part, Chain | Parallel) and part is not node

    yield at, node
    for key, _, part in places(node, is_inner):
        if is_inner(part):
            yield from _containers(at + key, part)


def _ambiguous(layer: Place, alike: list[Saved]) -> ValueError:
    names = [saved.label for saved in alike]
    if len(set(names)) < len(names):  # the same attribute of two layers
        names = [saved.name for saved in alike]
    advice = "" if alike[0].node else " Or load the model's .keras file, which has its graph."
    return ValueError(
        f"{layer.path} could be Keras's {' or '.join(map(repr, names))}, which have one size and "
        f"no certain order, so nothing was loaded. Give the model's layers those names, as "
        f"attributes or as in Chain({names[0]}=layer).{advice}"
    )
