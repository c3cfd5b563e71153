"""The graph of layers that a ``.keras`` file's config describes."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from flux.io.keras.files import Config
from flux.io.keys import Key

Address = tuple[tuple[str, int], ...]
"""Where a layer's weights are: at each level its class, and how many of those come before it."""


@dataclass(eq=False)
class Node:
    """A layer or an operation. The layers of a nested model are nodes of the outer graph."""

    kind: str
    config: Config
    sources: list["Node"]
    readers: list["Node"] = field(default_factory=list)
    is_output: bool = False

    def __post_init__(self) -> None:
        for source in self.sources:
            source.readers.append(self)

    @cached_property
    def ancestors(self) -> set["Node"]:
        found, waiting = set(), [*self.sources]
        while waiting:
            if (node := waiting.pop()) not in found:
                found.add(node)
                waiting += node.sources
        return found


def plain(name: str) -> str:
    """Spell a class as its groups and its layers' default names are, less the underscores."""
    return re.sub(r"[\W_]", "", name).lower()


def numbered(name: str) -> tuple[str, int]:
    """Split a name such as ``dense_2``. The first of a class has no number."""
    stem, number = re.fullmatch(r"(.*?)(?:_(\d+))?", name, re.DOTALL).groups()  # type: ignore[union-attr]
    return plain(stem), int(number or 0)


def address_of(key: Key) -> Address:
    return tuple(map(numbered, key))


def nodes_of(config: Config) -> dict[Address, Node]:
    nodes: dict[Address, Node] = {}
    for output in _linked(config, (), [], nodes):
        output.is_output = True
    return nodes


def settings_of(layer: Config) -> Config:
    """Return a layer's settings, with the shape of its input if the file has that."""
    return {**(layer.get("build_config") or {}), **layer["config"]}


def _linked(
    layer: Config, at: Address, sources: list[Node], nodes: dict[Address, Node]
) -> list[Node]:
    """Add a layer that reads ``sources`` to ``nodes``, and return what holds its outputs."""
    kind, config = plain(layer["class_name"]), settings_of(layer)
    if kind == "inputlayer" and sources:
        return sources
    if not (kind == "sequential" or "output_layers" in config):
        nodes[at] = Node(kind, config, sources)
        return [nodes[at]]
    counts: Counter[str] = Counter()
    outputs: dict[str, list[Node]] = {}
    latest = sources
    for inner in config["layers"]:
        is_operation = ".ops." in (inner.get("module") or "")  # which has no group
        name = "." * is_operation + plain(inner["class_name"])
        if kind != "sequential":
            read = list(_names_in(inner["inbound_nodes"]))
            latest = [node for each in read for node in outputs.get(each, [])] if read else sources
        latest = _linked(inner, (*at, ("layers", 0), (name, counts[name])), latest, nodes)
        outputs[inner.get("name", "")] = latest
        counts[name] += 1
    if kind == "sequential":
        return latest
    return [node for name in _names_in(config["output_layers"]) for node in outputs[name]]


def _names_in(value: Any) -> Iterator[str]:
    """Yield the layer of each tensor in ``value``. A tensor is ``[layer, call, position]``."""
    if isinstance(value, list) and list(map(type, value)) == [str, int, int]:
        yield value[0]
    elif isinstance(value, list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _names_in(part)
