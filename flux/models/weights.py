"""Filling a model from published weights, a few rows at a time, with nothing left over."""

import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from flux.dtypes import kind_of
from flux.io.keys import array_in, array_places
from flux.io.matching import Damaged
from flux.io.safetensors import Tensor
from flux.io.torch_layout import COUNTER, entries_of
from flux.layers.embedding import Embedding
from flux.layers.linear import Dense
from flux.system.cores import thread_count
from flux.system.notices import notify
from flux.tree.layer import Layer
from flux.tree.leaves import Array

_MOST_LISTED = 8
_MOST_READERS, _BYTES_EACH = 4, 2**25
"""Each thread holds slabs of its own, which must stay small beside the model."""
_CONSTANTS = re.compile(
    rf"(.+\.)?({COUNTER}|position_ids|rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias)"
)
"""Counters and tables that follow from the settings, which older files hold."""


class SideBySide(NamedTuple):
    """Layers that are stored as one, with ``(in, out)`` weights: GPT-2's ``Conv1D``."""

    layers: list[Dense]


Names = Mapping[str, Any]
"""Each stored name, less ``.weight`` or ``.bias``, and its layer. Or a whole name and its array."""


class Weights:
    """The stored arrays by name, less the ``prefix`` that a model with a head gives to its body."""

    def __init__(self, source: str, tensors: Mapping[str, Tensor], prefix: str) -> None:
        self.source = source
        self._tensors: dict[str, Tensor] = {}
        for name, tensor in tensors.items():
            short = name.removeprefix(prefix).replace("LayerNorm.gamma", "LayerNorm.weight")
            short = short.replace("LayerNorm.beta", "LayerNorm.bias")
            if not _CONSTANTS.fullmatch(short):
                self._tensors[f"a second {short}" if short in self._tensors else short] = tensor

    def has(self, stem: str) -> bool:
        return bool(self._under(stem))

    def discard(self, *stems: str) -> None:
        """Leave out a head that the user has asked to replace."""
        for name in [name for stem in stems for name in self._under(stem)]:
            del self._tensors[name]

    def leave_out(self, stem: str, what: str) -> None:
        if self.has(stem):
            notify(f"{self.source} also holds {what}, {stem}, which this model does not use.")
            self.discard(stem)

    def tie(self, name: str, twin: str) -> bool:
        """Keep two arrays as one, under ``name``, unless they are both stored and differ."""
        kept, other = self._tensors.get(name), self._tensors.get(twin)
        if kept is not None and other is not None and not _are_equal(kept, other):
            return False
        if other is not None:
            self._tensors[name] = self._tensors.pop(twin)
        return True

    def fill(self, model: Layer, names: Names, new: Layer | None) -> None:
        """Give a value to every array of ``model`` but those of a ``new`` layer."""
        views = {name: view for stem, part in names.items() for name, view in _views(stem, part)}
        self._check(model, views, new)
        # Most of the time goes on faults of fresh pages, which each core can take.
        nbytes = sum(part.nbytes for parts in views.values() for part in parts)
        count = min(thread_count(), _MOST_READERS, 1 + nbytes // _BYTES_EACH)
        with ThreadPoolExecutor(count) as readers:
            list(readers.map(self._read, views, views.values()))

    def _read(self, name: str, parts: list[Array]) -> None:
        try:
            _stream(self._tensors[name], parts)
        except Damaged as damage:
            raise ValueError(f"{self.source} is damaged at {name}: {damage}") from None
        except OverflowError as lost:
            raise ValueError(
                f"{self.source} holds {lost} in {name}, which does not fit {parts[0].dtype}. "
                "Load it with a wider dtype."
            ) from None

    def _check(self, model: Layer, views: dict[str, list[Array]], new: Layer | None) -> None:
        faults = [f"{name} has no place in it" for name in self._tensors if name not in views]
        for name, parts in views.items():
            shape = (*parts[0].shape[:-1], sum(part.shape[-1] for part in parts))
            if (tensor := self._tensors.get(name)) is None:
                faults.append(f"{name} is not stored")
            elif tensor.shape != shape:
                faults.append(f"{name} has shape {tensor.shape}, not {shape}")
            elif kind_of(tensor.dtype) != "f":
                faults.append(f"{name} holds {tensor.dtype}, as a quantised weight does")
        filled = {_address(part) for parts in views.values() for part in parts}
        filled |= set(_paths(new))
        faults += [f"{path} has no name" for at, path in _paths(model).items() if at not in filled]
        if faults:
            more = [f"and {len(faults) - _MOST_LISTED} more"] if faults[_MOST_LISTED:] else []
            raise ValueError(
                f"The weights of {self.source} do not fit the model that its config.json "
                "describes, so nothing was loaded.\n  " + "\n  ".join(faults[:_MOST_LISTED] + more)
            )

    def _under(self, stem: str) -> list[str]:
        return [name for name in self._tensors if f"{name}.".startswith(f"{stem}.")]


def _views(stem: str, part: Any) -> list[tuple[str, list[Array]]]:
    """Return each stored name with views of the arrays that it fills, in the file's layout."""
    if isinstance(part, SideBySide):
        fields = "weight", "bias"
        return [(f"{stem}.{f}", [getattr(layer, f) for layer in part.layers]) for f in fields]
    if not isinstance(part, Layer):
        return [] if part is None else [(stem, [part])]
    if isinstance(part, Embedding):
        return [(f"{stem}.weight", [part.weight])]
    return [
        (f"{stem}.{name}", [entry.there(array_in(entry.arrays[0]))])
        for name, entry in entries_of(part).items()
        if name != COUNTER and entry.arrays[0] is not None
    ]


def _stream(tensor: Tensor, parts: list[Array]) -> None:
    start = 0
    if len(tensor.shape) == 1:  # as one row, whose columns the parts share out
        tensor, parts = tensor._replace(shape=(1, *tensor.shape)), [part[None] for part in parts]
    for slab in tensor.slabs(parts[0].dtype):
        for part, columns in zip(parts, np.split(slab, len(parts), axis=-1), strict=True):
            part[start : start + len(slab)] = columns
        start += len(slab)


def _are_equal(a: Tensor, b: Tensor) -> bool:
    dtype = np.promote_types(a.dtype, b.dtype)
    return a.shape == b.shape and all(map(np.array_equal, a.slabs(dtype), b.slabs(dtype)))


def _paths(model: Layer | None) -> dict[int, str]:
    places = [place for place in array_places(model).values() if place.content is not None]
    return {_address(array_in(place.content)): place.path for place in places}


def _address(array: Any) -> int:
    return int(array.ctypes.data)
