"""What attention remembers between calls."""

from dataclasses import dataclass, field

import numpy as np

from flux.errors import ShapeError
from flux.tree.leaves import Array


@dataclass(eq=False)
class KVCache:
    """The keys and values that one attention layer has seen, so that a call needs only new tokens.

    Pass it as ``cache=``. It holds ``length`` positions. It first makes room for ``capacity`` of
    them, and doubles that when it is full, so a call costs only what it adds.
    """

    capacity: int = 0
    length: int = field(default=0, init=False)
    keys: Array = field(default=None, init=False, repr=False)
    values: Array = field(default=None, init=False, repr=False)

    def extend(self, keys: Array, values: Array) -> tuple[Array, Array]:
        """Add arrays of shape ``(..., time, features)``, and return all keys and values so far."""
        start, stop = self.length, self.length + keys.shape[-2]
        if self.keys is not None:
            _require_alike(self.keys[..., :start, :], keys)
            _require_alike(self.values[..., :start, :], values)
        if self.keys is None or stop > self.capacity:
            self.capacity = max(stop, self.capacity if self.keys is None else 2 * self.capacity)
            self.keys = self._grown(self.keys, keys)
            self.values = self._grown(self.values, values)
        else:
            self.keys[..., start:stop, :] = keys
            self.values[..., start:stop, :] = values
        self.length = stop
        return self.keys[..., :stop, :], self.values[..., :stop, :]

    def reserve(self, count: int) -> None:
        """Make room for ``count`` more positions, in a cache that holds some."""
        if self.length + count > self.capacity:
            self.capacity = max(self.length + count, 2 * self.capacity)
            self.keys = self._grown(self.keys, self.keys[..., :0, :])
            self.values = self._grown(self.values, self.values[..., :0, :])

    def _grown(self, held: Array | None, new: Array) -> Array:
        *batch, count, features = new.shape
        room = np.zeros_like(new, shape=(*batch, self.capacity - self.length - count, features))
        earlier = [] if held is None else [held[..., : self.length, :]]
        return np.concatenate([*earlier, new, room], axis=-2)


def _require_alike(held: Array, new: Array) -> None:
    if (held.shape[:-2], held.shape[-1], held.dtype) != (new.shape[:-2], new.shape[-1], new.dtype):
        raise ShapeError(
            f"This KVCache holds {held.dtype} of shape {held.shape}, which {new.dtype} of shape "
            f"{new.shape} cannot continue. Make a new cache for each layer and each batch."
        )
