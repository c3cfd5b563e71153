"""The generators, other than flux's, that reading the data may draw from, kept for resuming."""

import random
import zlib
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from flux.core.box import fetched
from flux.core.foreign import is_sparse
from flux.core.randomness import drawing_from
from flux.data.loader import DataLoader, is_plain_loader, may_draw, read_rows
from flux.data.observations import is_computed
from flux.numpy_api.one_hot import OneHotArray
from flux.optim.progress import Progress
from flux.system.notices import notify
from flux.tree.containers import CONTAINERS
from flux.tree.leaves import Tree, is_array
from flux.tree.streams import LegacyStream, stream_of
from flux.tree.unreachable_layers import used_by
from flux.tree.walking import walk

_MOST_ENTRIES = 64
"""Of a collection that is searched for generators. A longer one is data."""
_SAMPLE = 1024
"""How many of an array's numbers make its checksum."""


class Noise:
    """NumPy's and Python's global generators, and those that the loaders' functions hold."""

    def __init__(self, progress: Progress, *data: Any, is_alone: bool) -> None:
        self._progress = progress
        self._loaders = [each for each in data if is_plain_loader(each) and may_draw(each)]
        held = _streams_in([(loader.data, loader.collate) for loader in self._loaders])
        self._streams = [LegacyStream(np.random), _Python(random), *held] if self._loaders else []
        if progress.is_loaded:
            self._resume(is_alone)

    def note(self) -> None:
        """Put their states where a checkpoint finds them."""
        self._progress.noise = self._states() or None

    def _resume(self, is_alone: bool) -> None:
        """Go back to the noted states, and say so if the data would still come out otherwise."""
        saved, states = self._progress.noise or [], self._states()
        then, now = ([state["bit_generator"] for state in each] for each in (saved, states))
        fits = is_alone and then == now
        states = saved if fits else states
        for loader in self._loaders:
            self._set(states)
            first = _trial(loader)
            if fits and not loader.num_workers:  # which would have drawn ahead of the checkpoint
                self._set(states)
            if first != _trial(loader):
                notify(
                    "reading the data draws random numbers that cannot be repeated, so this run "
                    "may differ from one that never stopped. Draw with flux.rand32 or flux.randn32."
                )
                break
        self._set(states)

    def _states(self) -> list[Any]:
        return [stream.state for stream in self._streams]

    def _set(self, states: list[Any]) -> None:
        for stream, state in zip(self._streams, states, strict=True):
            stream.state = state


class _Python(LegacyStream):
    @property
    def state(self) -> Any:
        return {"bit_generator": "random.Random", "state": self.rng.getstate()}

    @state.setter
    def state(self, state: Any) -> None:
        version, words, gaussian = state["state"]
        self.rng.setstate((version, tuple(words), gaussian))


def _streams_in(root: Any) -> list[Any]:
    """Search functions, and the attributes of objects, in an order that another process repeats."""
    streams, pending, seen = [], [root], set()
    for node in pending:
        if id(node) in seen or isinstance(node, type | ModuleType):
            continue
        seen.add(id(node))
        if stream := _Python(node) if type(node) is random.Random else stream_of(node):
            streams.append(stream)
        elif isinstance(node, FunctionType):
            pending += used_by(node)
        elif hasattr(type(node), "__self__"):  # a bound method, such as rng.normal
            pending += node.__self__, getattr(node, "__func__", None)
        elif container := CONTAINERS[type(node)]:
            is_data = isinstance(node, list | tuple | dict) and len(node) > _MOST_ENTRIES
            pending += () if is_data else container.children(node).values()
        elif is_computed(node) and (callable(node) or hasattr(node, "__getitem__")):
            code = (getattr(type(node), name, None) for name in ("__call__", "__getitem__"))
            pending += *getattr(node, "__dict__", {}).values(), *code
    return streams


def _trial(loader: DataLoader) -> list[int]:
    """Return checksums of enough batches to show the toss of a coin."""
    size = loader.batch_size
    starts = range(0, min(32, len(loader) * size), size)
    with drawing_from(0):
        return checksums([read_rows(loader, None, slice(i, i + size)) for i in starts])


def checksums(tree: Tree) -> list[int]:
    """Return one for each text, number and array, from a sample if that is large."""
    found = []
    for _, x, _ in walk(tree):
        if is_sparse(x):
            x = x.tocsr()
            found += checksums((x.data, x.indices, x.indptr))
        elif is_array(x) or hasattr(x, "__array__") or isinstance(x, str | bytes | int | float):
            x = np.asarray(fetched(x.indices if isinstance(x, OneHotArray) else x))
            sample = x.reshape(-1)[:: x.size // _SAMPLE | 1]
            content = repr(sample.tolist()).encode() if x.dtype.hasobject else sample.tobytes()
            found.append(zlib.crc32(content, zlib.crc32(repr(x.shape).encode())))
    return found
