"""The layers with weights that a Keras file holds, and what it says of their order."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from flux.dtypes import kind_of
from flux.io.keras.files import Config, Contents
from flux.io.keras.graph import Address, Node, address_of, nodes_of, numbered, plain, settings_of
from flux.io.keys import Key
from flux.io.matching import Stored

KINDS = re.compile(
    r"dense|embedding|(depthwise|separable)?conv\dd(transpose)?|(simplernn|lstm|gru)(cell)?"
    r"|(batch|layer|rms|group)?normalization|multiheadattention|prelu"
)
_OF_TRAINING = re.compile(r".*(optimizer|metric|tracker).*")
_WRAPPED = {"forward_layer": "layer", "backward_layer": "backward_layer", "layer": "layer"}
_WRAPPED |= {"cell": "cell"}
"""For each attribute in which a wrapper holds a layer, the setting that describes that layer."""


@dataclass(eq=False)
class Saved:
    key: Key
    name: str
    kind: str
    """Its class, if that is one of Keras's own and the file shows it. A cell has its layer's."""
    arrays: dict[str, Stored]
    """By position, as in "0". Attention has those of its parts, as in "key_dense/0"."""
    labels: set[str]
    """The names that the Keras program gave to it, and to whatever holds it."""
    lists: set[int]
    """The places in ``key`` that are entries of a list, named after their class. The rest are
    attributes."""
    offset: tuple[int, int]
    config: Config
    node: Node | None

    @property
    def label(self) -> str:
        """A name by which a layer of the model can ask for this one."""
        attribute = "".join(self.key[-2:-1] if self.key[-1:] == ("cell",) else self.key[-1:])
        return attribute if attribute in self.labels else self.name or attribute

    @property
    def first_half(self) -> Key | None:
        """The key of the depthwise part, if this is the rest of a separable convolution."""
        return (*self.key[:-1], "part") if self.key[-1:] == ("part_1",) else None

    def __str__(self) -> str:
        shapes = ", ".join(str(array.shape) for array in self.arrays.values())
        return f"{self.label!r} at /{'/'.join(self.key)}, of shapes {shapes},"

    def precedes(self, other: "Saved", is_sequence: bool) -> bool:
        """Tell whether this is surely called first. In a sequence, one feeds the other."""
        if self.node and other.node and self.node is not other.node:
            return self.node in other.node.ancestors
        pairs = list(zip(self.key, other.key, strict=False))
        fork = next((depth for depth, (a, b) in enumerate(pairs) if a != b), None)
        if fork is None:
            return False
        mine, theirs = pairs[fork]
        if "forward_layer" in (mine, theirs):
            return mine == "forward_layer"
        is_first = _is_earlier(mine, theirs)
        if fork in self.lists:
            is_first = self.offset < other.offset if is_first is None else is_first
            if is_sequence:
                return is_first
        # These may be on two branches, so they must also have been made in this order.
        return bool(is_first) and _is_earlier(self.name, other.name) is not False

    def split(self) -> list["Saved"]:
        """Return each array as if it were a layer, to be paired with the model's bare arrays."""
        return [
            replace(self, key=(*self.key, f"vars_{i}"), kind="", arrays={"0": array}, config={})
            for i, array in enumerate(self.arrays.values())
        ]


def saved_layers(contents: Contents) -> list[Saved]:
    groups: dict[Key, dict[str, Stored]] = defaultdict(dict)
    for key, array in sorted(contents.arrays.items(), key=lambda item: address_of(item[0])):
        owner = key[:-2]
        if key[-2:-1] != ("vars",) or any(map(_OF_TRAINING.fullmatch, owner)):
            continue
        if array.dtype.kind in "iu" and array.dtype.itemsize > 1:  # a count, or a seed
            continue
        if (*owner[:-1], "query_dense", "vars", "0") in contents.arrays:
            groups[owner[:-1]][f"{owner[-1].lstrip('_')}/{key[-1]}"] = array
        else:
            groups[owner][key[-1]] = array
    nodes = nodes_of(contents.config) if contents.config else {}
    for key in contents.names:
        node = nodes.get(address_of(key))
        if node and node.kind == "normalization" and node.config.get("mean") is not None:
            given = (np.array(node.config[name], float) for name in ("mean", "variance"))
            groups[key] = dict(zip("01", map(Stored.of, given), strict=True))
    layers = (_described(key, arrays, contents, nodes) for key, arrays in groups.items())
    return [part for layer in layers for part in _parts(layer)]


def _described(
    key: Key, arrays: dict[str, Stored], contents: Contents, nodes: dict[Address, Node]
) -> Saved:
    depth = next(n for n in range(len(key), -1, -1) if not n or address_of(key[:n]) in nodes)
    node = nodes.get(address_of(key[:depth]))
    kind, config = (node.kind, node.config) if node else ("", {})
    for attribute in key[depth:]:
        if isinstance(inner := config.get(_WRAPPED.get(attribute, "")), dict):
            kind, config = plain(inner["class_name"]), config | settings_of(inner)
            config |= {"go_backwards": False} if attribute == "backward_layer" else {}
        elif attribute != "cell":  # within a layer of the user's own, whose settings are its own
            kind, config = "", {}
    own = key[:-1] if key[-1:] == ("cell",) else key
    name = contents.names.get(own, "")
    lists = {depth for depth in range(len(key)) if key[:depth] not in contents.names}
    signs = kind, numbered(own[-1])[0] if len(own) - 1 in lists else "", numbered(name)[0]
    kind = next((sign for sign in signs if KINDS.fullmatch(sign)), "").removesuffix("cell")
    *part, position = max(arrays, key=lambda name: len(arrays[name].shape or ())).split("/")
    offset = contents.offsets.get((*key, *part, "vars", position), (0, 0))
    return Saved(
        key, name, kind, arrays, set(_labels(own, contents.names)), lists, offset, config, node
    )


def _labels(key: Key, names: dict[Key, str]) -> Iterator[str]:
    for depth, group in enumerate(key):
        if key[:depth] in names and group not in (*_WRAPPED, "layers"):
            yield group
        name = names.get(key[: depth + 1], "")
        if not (KINDS.fullmatch(stem := numbered(name)[0]) or stem == numbered(group)[0]):
            yield name


def _parts(layer: Saved) -> list[Saved]:
    """A separable convolution is two layers in flux."""
    if any(kind_of(array.dtype) != "f" for array in layer.arrays.values()):
        raise ValueError(f"The stored {layer} is quantised. Save the model before quantize().")
    if not layer.kind.startswith("separable"):
        return [layer]
    depthwise, *pointwise = layer.arrays.values()
    kind = layer.kind.removeprefix("separable")
    first = replace(layer, key=(*layer.key, "part"), kind=f"depthwise{kind}")
    second = replace(layer, key=(*layer.key, "part_1"), kind=kind)
    first.arrays, second.arrays = {"0": depthwise}, dict(zip("01", pointwise, strict=False))
    second.config = layer.config and layer.config | {"strides": 1, "dilation_rate": 1, "padding": 0}
    return [first, second]


def _is_earlier(name: str, other: str) -> bool | None:
    """Compare names such as ``dense`` and ``dense_2``, or ``fc1`` and ``fc2``. None if unlike."""
    spaced = (re.sub(r"(?<=[a-zA-Z])(?=\d+$)", "_", each) for each in (name, other))
    (stem, number), (other_stem, other_number) = map(numbered, spaced)
    return number < other_number if stem == other_stem and number != other_number else None
