"""PyTorch's names and array layouts for our layers. Nothing here imports PyTorch."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from flux.io.keys import Key, Place, array_in, array_places, dotted, holds_array, places
from flux.io.torch_flatten import flattened_channels
from flux.layers.convolutional import Conv
from flux.layers.linear import Bilinear, Dense
from flux.layers.norms import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from flux.layers.recurrent.cells import GRUCell, LSTMCell, RNNCell
from flux.layers.recurrent.sequences import Bidirectional, Recurrence
from flux.layers.transformer.attention import MultiHeadAttention
from flux.tree.leaves import Array, Tree

COUNTER = "num_batches_tracked"
"""PyTorch keeps this beside running statistics. It affects no result, so it is not loaded."""

_GPT2_HEADS = ("lm_head", "score", "classifier", "qa_outputs", "summary")
"""These are ``Linear`` in Hugging Face's GPT-2, whose other layers are ``Conv1D``."""
_CELLS = (RNNCell, LSTMCell, GRUCell)
_NORM_NAMES = {"gain": "weight", "bias": "bias", "mean": "running_mean", "variance": "running_var"}


class Entry(NamedTuple):
    """An array of a ``state_dict``: ours that it is joined from, and the way there and back."""

    arrays: list[Any]
    there: Callable[[Array], Array] = lambda array: array
    back: Callable[[Array], Array] = lambda array: array

    def exported(self) -> Array:
        parts = list(map(self.there, self.arrays))
        return np.concatenate(parts) if len(parts) > 1 else parts[0]

    def absorbed(self, given: Array) -> Iterator[tuple[Any, Array]]:
        """Yield each of ours with its new value."""
        ends = list(accumulate(len(self.there(array)) for array in self.arrays[:-1]))
        return zip(
            self.arrays, map(self.back, np.split(given, ends) if ends else [given]), strict=True
        )


Entries = dict[str, Entry]


def exported(model: Tree, layout: str) -> Iterator[Place]:
    """Yield the model's arrays as PyTorch's ``state_dict`` of the same model would hold them."""
    for place, entries in _parts(model, layout):
        for name, entry in entries.items():
            path = f"{place.path} ({name})" if name else place.path
            yield Place(_joined(place, name), path, entry.exported())


def absorbed(model: Tree, arrays: dict[str, Array], layout: str) -> Iterator[tuple[Place, Array]]:
    """Turn ``arrays``, named as by ``exported``, into the model's. The rest keep their values."""
    own = {id(place.content): place for place in array_places(model).values()}
    for place, entries in _parts(model, layout):
        names = {name: dotted(_joined(place, name)) for name in entries}
        given = {name: arrays[full] for name, full in names.items() if full in arrays}
        for suffix, cell in _cells(place.content).items():
            _merge_biases(place, cell, given, f"bias_ih{suffix}", f"bias_hh{suffix}")
        for name, array in given.items():
            pairs = entries[name].absorbed(array)
            yield from ((own[id(old)], new) for old, new in pairs if id(old) in own)


def is_in_out(name: str, layout: str) -> bool:
    """Tell whether the linear layer of this dotted name has its weight as ``Dense`` has."""
    return layout == "gpt2" and name.rstrip(".").rpartition(".")[2] not in _GPT2_HEADS


def _parts(model: Tree, layout: str) -> Iterator[tuple[Place, Entries]]:
    channels = flattened_channels(model)
    for place, entries in _parts_under(Place((), "model", model)):
        if isinstance(place.content, Dense) and is_in_out(dotted(place.key), layout):
            entries["weight"] = Entry([place.content.weight])
        elif place.key in channels:
            entries["weight"] = _after_flatten(place.content.weight, channels[place.key])
        yield place, entries


def _parts_under(top: Place) -> Iterator[tuple[Place, Entries]]:
    """Yield ``top`` if it converts, and whatever else it holds, such as a subclass's own arrays."""
    node = top.content
    entries = {n: e for n, e in entries_of(node).items() if all(a is not None for a in e.arrays)}
    covered = {id(array) for entry in entries.values() for array in entry.arrays}
    yield top, entries

    def is_separate(inner: Any) -> bool:
        converts = inner is not node and bool(entries_of(inner))
        return converts and not any(id(p.content) in covered for p in places(inner))

    for key, path, inner in places(node, stop=is_separate):
        if is_separate(inner):
            path = top.path + path.removeprefix("model")
            yield from _parts_under(Place(top.key + key, path, inner))


def _joined(place: Place, name: str) -> Key:
    return (*place.key, name) if name else place.key


def entries_of(node: Any) -> Entries:
    """Return what PyTorch holds for ``node``, if that is an array or a layer that it has too."""
    if holds_array(node):
        return {"": Entry([node])}
    if isinstance(node, Dense | Bilinear):
        return {"weight": _outputs_first(node.weight), "bias": Entry([node.bias])}
    if isinstance(node, Conv):
        flipped = tuple(range(node.weight.ndim - 2)) if node.flip else ()
        weight = Entry(
            [node.weight],
            lambda w: np.moveaxis(np.flip(w, flipped), (-1, -2), (0, 1)),
            lambda w: np.flip(np.moveaxis(w, (0, 1), (-1, -2)), flipped),
        )
        return {"weight": weight, "bias": Entry([node.bias])}
    if isinstance(node, BatchNorm | InstanceNorm | GroupNorm | LayerNorm | RMSNorm):
        held = {theirs: getattr(node, ours, None) for ours, theirs in _NORM_NAMES.items()}
        held[COUNTER] = None if held["running_mean"] is None else np.zeros((), np.int64)
        return {name: Entry([array]) for name, array in held.items()}
    if isinstance(node, MultiHeadAttention):
        return _of_attention(node)
    cells = _cells(node).items()
    return {name + suffix: e for suffix, cell in cells for name, e in _of_cell(cell).items()}


def _outputs_first(*weights: Array) -> Entry:
    return Entry([*weights], lambda w: np.moveaxis(w, -1, 0), lambda w: np.moveaxis(w, 0, -1))


def _after_flatten(weight: Array, channels: int) -> Entry:
    """PyTorch flattens an image channel by channel, and ``flatten`` pixel by pixel."""
    return Entry(
        [weight],
        lambda w: w.reshape(-1, channels, w.shape[1]).T.reshape(w.shape[::-1]),
        lambda w: w.reshape(len(w), channels, -1).T.reshape(w.shape[::-1]),
    )


def _of_attention(layer: MultiHeadAttention) -> Entries:
    parts = {"q": layer.query, "k": layer.key, "v": layer.value}
    if len({part.weight.shape for part in parts.values()}) == 1:
        entries = {"in_proj_weight": _outputs_first(*(part.weight for part in parts.values()))}
    else:
        entries = {f"{x}_proj_weight": _outputs_first(part.weight) for x, part in parts.items()}
    entries["in_proj_bias"] = Entry([part.bias for part in parts.values()])
    return entries | {f"out_proj.{name}": e for name, e in entries_of(layer.output).items()}


def _cells(node: Any) -> dict[str, Any]:
    """Return the cells of a recurrent layer that PyTorch has too, by the suffix of their names."""
    if isinstance(node, Bidirectional):
        halves = {"_l0": node.forward, "_l0_reverse": node.backward}
        cells = {suffix: getattr(half, "cell", None) for suffix, half in halves.items()}
    else:
        cells = {"_l0": node.cell} if isinstance(node, Recurrence) else {"": node}
    return cells if all(isinstance(cell, _CELLS) for cell in cells.values()) else {}


def _of_cell(cell: Any) -> Entries:
    first, second = cell.bias, getattr(cell, "recurrent_bias", None)
    if (first is None) != (second is None):  # PyTorch has two biases, or none
        zeros = np.zeros_like(second if first is None else first)
        first, second = (zeros if bias is None else bias for bias in (first, second))
    return {
        "weight_ih": _outputs_first(cell.input_weight),
        "weight_hh": _outputs_first(cell.recurrent_weight),
        "bias_ih": Entry([first]),
        "bias_hh": Entry([second]),
    }


def _merge_biases(
    place: Place, cell: Any, given: dict[str, Array], first: str, second: str
) -> None:
    """Add PyTorch's ``second`` bias to its ``first``, for a cell that has only one."""
    layer = f"{place.content!r} at {place.path}"
    if cell.bias is None and first in given and given[first].any():
        raise ValueError(f"{layer} has no bias, but PyTorch's weights do. Make it with bias=True.")
    if second in given and getattr(cell, "recurrent_bias", None) is None:
        if isinstance(cell, GRUCell) and np.split(given[second], 3)[-1].any():
            raise ValueError(
                f"{layer} cannot hold PyTorch's second bias. Make it with recurrent_bias=True."
            )
        given[first] = given.get(first, array_in(cell.bias)) + given[second]
