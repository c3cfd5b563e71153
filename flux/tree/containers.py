"""How each kind of container is taken apart and put together again."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from types import MethodType, SimpleNamespace
from typing import Any, NamedTuple

from flux.tree.leaves import Scope

Children = dict[Any, Any]


class LayerBase:
    """What a walk knows of a layer. ``Layer`` adds the rest, some of which needs the walk."""

    _frozen: bool = False
    _mode: Any = None
    _scope: Scope | None = None

    def _label(self, attribute: str) -> str:
        """Return how a path spells the step to ``attribute``."""
        return f".{attribute}"


COLUMNS = "_columns"  # of the data frames that a layer was trained on
FLAGS = frozenset({"_frozen", "_mode", "_scope", "_shared", COLUMNS})
"""Attributes that are carried along with a layer but are not its children."""


class Container(NamedTuple):
    children: Callable[[Any], Children]
    rebuild: Callable[[Any, Children], Any]
    label: Callable[[Any, Any], str]
    refill: Callable[[Any, Children], Any] | None = None
    """Replaces a node's children in place, where the container allows it."""


def _refill_layer(layer: LayerBase, children: Children) -> LayerBase:
    state = vars(layer)
    for name in state.keys() - FLAGS - children.keys():
        del state[name]
    state.update(children)
    return layer


def _refill_list(node: list[Any], children: Children) -> list[Any]:
    node[:] = children.values()
    return node


def _refill_dict(node: dict[Any, Any], children: Children) -> dict[Any, Any]:
    node.clear()
    node.update(children)
    return node


def _refill_record(node: Any, children: Children) -> Any:
    for name, child in children.items():
        object.__setattr__(node, name, child)  # a dataclass may be frozen
    return node


def _record_children(node: Any) -> Children:
    fields = dataclasses.fields(node) if dataclasses.is_dataclass(node) else ()
    children = {f.name: getattr(node, f.name) for f in fields if hasattr(node, f.name)}
    return children | getattr(node, "__dict__", {})


def _mutable(
    children: Callable[[Any], Children],
    refill: Callable[[Any, Children], Any],
    label: Callable[[Any, Any], str],
) -> Container:
    return Container(children, lambda node, new: refill(copy.copy(node), new), label, refill)


def _numbered(node: Any) -> Children:
    return dict(enumerate(node))


def _subscript(node: Any, key: Any) -> str:
    return f"[{key!r}]"


def _attribute(node: Any, key: str) -> str:
    return f".{key}"


LAYER = _mutable(
    lambda layer: {name: child for name, child in vars(layer).items() if name not in FLAGS},
    _refill_layer,
    lambda layer, name: layer._label(name),
)
RECORD = _mutable(_record_children, _refill_record, _attribute)
LIST = _mutable(_numbered, _refill_list, _subscript)
DICT = _mutable(dict, _refill_dict, _subscript)
TUPLE = Container(_numbered, lambda node, new: tuple.__new__(type(node), new.values()), _subscript)

# A layer's bound method, or a partial call of it, must follow the layer into a copy.
METHOD = Container(
    lambda method: {"__self__": method.__self__} if isinstance(method.__self__, LayerBase) else {},
    lambda method, new: MethodType(method.__func__, new["__self__"]),
    _attribute,
)
PARTIAL = Container(
    lambda call: {"func": call.func, "args": call.args, "keywords": call.keywords},
    lambda call, new: functools.partial(new["func"], *new["args"], **new["keywords"]),
    _attribute,
)

_BY_BASE = {
    LayerBase: LAYER,
    list: LIST,
    dict: DICT,
    tuple: TUPLE,
    SimpleNamespace: RECORD,
    MethodType: METHOD,
    functools.partial: PARTIAL,
}


class _ContainerByType(dict[type, Container | None]):
    def __missing__(self, kind: type) -> Container | None:
        if hasattr(kind, "tocoo"):  # one of SciPy's sparse formats is a dict
            return self.setdefault(kind, None)
        fallback = RECORD if dataclasses.is_dataclass(kind) else None
        found = (container for base, container in _BY_BASE.items() if issubclass(kind, base))
        return self.setdefault(kind, next(found, fallback))


CONTAINERS = _ContainerByType()
"""The container for each type, or ``None`` for a leaf."""
