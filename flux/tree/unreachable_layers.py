"""Layers that a model uses but that a walk cannot reach, so that they would never train."""

import dis
import functools
from collections.abc import Collection, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from flux.fast_paths import fast_path
from flux.system.origins import is_ours
from flux.tree.containers import CONTAINERS
from flux.tree.layer import Layer
from flux.tree.leaves import Tree, is_parameter
from flux.tree.walking import Owner, walk

_INERT = (int, float, str, bytes, type, ModuleType, np.ufunc, np.generic, range, type(None))
_MOST_ENTRIES = 8
"""Of a collection. Layers would be at its start, and it may be a whole data set."""


def refuse_hidden_layers(model: Tree) -> None:
    for path, leaf, owner in walk(model):
        if (layer := hidden_layer(leaf, owner)) is None:
            continue
        if isinstance(leaf, FunctionType):
            what, fix = "a function that uses", "Make the function a flux.Layer that holds it"
        else:
            what = f"a {type(leaf).__name__} that holds"
            fix = "Keep layers in a flux.Layer, a dataclass, a list, a tuple or a dict"
        raise TypeError(
            f"{path} is {what} a {type(layer).__name__}, where flux cannot reach it: it would not "
            f"be trained, moved or saved. {fix}, or flux.freeze it if that is what you mean."
        )


@fast_path
def is_inert(f: Any) -> bool:
    """Tell quickly the commonest settings that are no number and lead nowhere: activations."""
    if type(f) is FunctionType:
        return f.__qualname__ == f.__name__ and is_ours(f)
    return type(f) is np.ufunc


def hidden_layer(leaf: Any, owner: Owner) -> Layer | None:
    """Return a trainable layer that lies just behind this leaf of a layer, if there is one."""
    if not isinstance(owner, Layer) or isinstance(leaf, _INERT) or CONTAINERS[type(leaf)]:
        return None
    for held in _contents(leaf):
        for _, node, holder in walk(held) if CONTAINERS[type(held)] else ():
            if is_parameter(node) and isinstance(holder, Layer) and not holder._frozen:
                return holder
    return None


def _contents(leaf: Any) -> Iterator[Any]:
    if isinstance(leaf, FunctionType):
        yield from used_by(leaf)
    elif isinstance(leaf, np.ndarray):
        yield from leaf.flat[:_MOST_ENTRIES] if leaf.dtype == object else ()
    elif type(leaf).__module__ in ("builtins", "collections") and isinstance(leaf, Collection):
        yield from (entry for entry, _ in zip(leaf, range(_MOST_ENTRIES), strict=False))
    elif callable(leaf):
        yield from getattr(leaf, "__dict__", {}).values()


def used_by(f: FunctionType) -> Iterator[Any]:
    """Yield the globals, enclosed variables and defaults of ``f``."""
    if is_inert(f):
        return
    names = set(names_in(f.__code__))
    found = [f.__globals__[name] for name in _globals_in(f.__code__) if name in f.__globals__]
    found += [cell.cell_contents for cell in f.__closure__ or () if _is_filled(cell)]
    for value in (*found, *(f.__defaults__ or ())):
        attributes = names & vars(value).keys() if isinstance(value, Layer) else ()
        if attributes and not any(hasattr(type(value), name) for name in names):
            # Such as self.scale: only those attributes matter, which may be mere settings.
            yield _part_of(value, attributes)
        elif not isinstance(value, list | tuple | dict) or len(value) <= 1024:
            yield value


def _is_filled(cell: CellType) -> bool:
    try:
        return cell.cell_contents is not None
    except ValueError:
        return False


def _part_of(layer: Layer, attributes: Collection[str]) -> Layer:
    part = object.__new__(type(layer))
    vars(part).update({name: vars(layer)[name] for name in attributes}, _frozen=layer._frozen)
    return part


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def names_in(code: CodeType) -> Iterator[str]:
    return (name for inner in _codes_in(code) for name in inner.co_names)


@functools.lru_cache(maxsize=1024)
def _globals_in(code: CodeType) -> tuple[str, ...]:
    steps = (step for inner in _codes_in(code) for step in dis.get_instructions(inner))
    return tuple(dict.fromkeys(step.argval for step in steps if step.opname == "LOAD_GLOBAL"))
