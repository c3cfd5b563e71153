"""Building a model from a file's arrays, where no batch can: its first layers have yet to adapt."""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from flux.core.randomness import drawing_from
from flux.inspection.building import all_or_nothing, construct_in_place
from flux.io.keys import array_at, array_places, dotted, places
from flux.io.matching import Stored
from flux.layers.inferring import sized_constructor
from flux.layers.preprocessing.adapting import Adaptive
from flux.tree.leaves import Shape, Tree
from flux.tree.unbuilt import is_unbuilt
from flux.tree.walking import layers_of

_SMALL = 2**22


@contextmanager
def sized_by(model: Tree, stored: Mapping[str, Stored]) -> Iterator[None]:
    """Build each layer that just one size makes fit ``stored``. An error in the block undoes it."""
    layers = layers_of(model)
    if all(layer.is_adapted for layer in layers if isinstance(layer, Adaptive)):
        yield
        return
    with all_or_nothing(list(filter(is_unbuilt, layers))):
        for key, _, layer in places(model, is_unbuilt):
            if is_unbuilt(layer):
                with drawing_from(0):  # the weights that it draws are about to be replaced
                    sizes = list(_fitting_sizes(layer, _shapes_under(dotted((*key, "")), stored)))
                    if len(sizes) == 1:
                        construct_in_place(layer, sized_constructor(layer, sizes[0]))
        yield


def _shapes_under(prefix: str, stored: Mapping[str, Stored]) -> dict[str, Shape]:
    own = {name: entry.shape for name, entry in stored.items() if name.startswith(prefix)}
    return {name.removeprefix(prefix): shape for name, shape in own.items() if shape is not None}


def _fitting_sizes(layer: Any, shapes: dict[str, Shape]) -> Iterator[int]:
    """A constructor may do anything with its size, so try each length that the arrays have."""
    total, per_input = sum(map(math.prod, shapes.values())), 0.0
    for size in sorted({length for shape in shapes.values() for length in shape}):
        if size * per_input > max(2 * total, _SMALL):  # it cannot fit, and might fill the memory
            return
        twin = copy.deepcopy(layer)
        try:
            sized_constructor(twin, size)()
        except ValueError:  # such as a width that its heads do not divide
            continue
        held = {key: at for key, at in array_places(twin).items() if at.content is not None}
        found = {dotted(key): array_at(at).shape for key, at in held.items()}
        if found == shapes:
            yield size
        per_input = max(map(math.prod, found.values()), default=0) / size
