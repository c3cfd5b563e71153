"""Loading into a model from ``lora``, whose frozen arrays are those of another model too."""

from collections.abc import Hashable

from flux.io.arrays import same
from flux.io.keys import Place, array_in, store_in
from flux.tree.layer import Layer
from flux.tree.leaves import Array, Tree, is_parameter
from flux.tree.modes import shared_by
from flux.tree.walking import walk


class Borrowed:
    """Copy on write: a layer gets an array of its own only where a value differs."""

    def __init__(self, model: Tree) -> None:
        nodes = list(walk(model))
        self._holders = {
            path + layer._label(name): (layer, name)
            for path, layer, _ in nodes
            if isinstance(layer, Layer)
            for name in shared_by(layer)
        }
        # The model that lends them may be loaded too, and its arrays are then written in place.
        self._lent = {
            id(x) for path, x, _ in nodes if is_parameter(x) and path not in self._holders
        }

    def __contains__(self, place: Place) -> bool:
        return place.path in self._holders

    def slot(self, place: Place) -> Hashable:
        """Return what is equal for the places that are one attribute of one layer."""
        layer, name = self._holders[place.path]
        return id(layer), name

    def kept(self, place: Place, value: Array) -> Array:
        """Return ``value``, or the array that has it already, so that memory holds it once."""
        held = array_in(place.content)
        return held if id(place.content) not in self._lent and same(held, value) else value

    def store(self, place: Place, value: Array) -> None:
        if not same(array_in(place.content), value):
            layer, name = self._holders[place.path]
            store_in(own := place.content.copy(), value)
            vars(layer)[name] = own
