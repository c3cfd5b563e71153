"""``summary``: a table of a model's layers."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from flux.inspection.outputsize import outputsize, shapes_in
from flux.layers.containers import Holder
from flux.layers.recurrent.sequences import Recurrence
from flux.layers.transformer.attention import MultiHeadAttention
from flux.layers.weight_norm import WeightNorm
from flux.tree.buffer import Buffer, Facts
from flux.tree.containers import CONTAINERS
from flux.tree.flattening import map_leaves
from flux.tree.layer import Layer, Wrapped
from flux.tree.leaves import Tree, describe
from flux.tree.modes import is_frozen
from flux.tree.parameters import Parameters
from flux.tree.unbuilt import refuse_unbuilt
from flux.tree.walking import layers_of, walk

Outputs = dict[int, list[Any]]
"""The distinct output shapes of each layer that was called, by its id."""


_WHOLES = (Recurrence, MultiHeadAttention, WeightNorm)
"""Layers that count as one, though they hold others."""


class _Row(NamedTuple):
    path: str
    layer: str
    output: str
    parameters: str


def summary(model: Any, *shapes: Any, dtype: Any = None) -> None:
    """Print each layer's output shape and parameter count, for inputs of the given ``shapes``.

    A shape includes the batch axis, as for ``outputsize``. Nothing is computed. With no shape,
    only the counts are printed. A tied array counts once, where it first appears.
    """
    refuse_unbuilt(model)
    outputs: Outputs = {}
    twin = _observed(model, outputs)
    if shapes:
        outputsize(twin, *shapes, dtype=dtype)
    rows = [_Row("", "Layer", "Output" if shapes else "", "Parameters"), *_rows(twin, outputs)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row[:-1], widths, strict=False) if width]
        print("  ".join([*cells, row.parameters.rjust(widths[-1])]).rstrip())
    print(_totals(model))


class _Function(Wrapped):
    """A plain function among a container's layers, made observable."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.layer(*args, **kwargs)

    def __repr__(self) -> str:
        return describe(self.layer)


def _observed(model: Tree, outputs: Outputs) -> Tree:
    """Copy ``model`` into layers that note their output shapes, also when copied again."""

    @functools.cache
    def observing(kind: Any) -> type[Layer]:
        @functools.wraps(kind.__call__)  # so that it still shows whether it takes lengths
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            output = kind.__call__(self, *args, **kwargs)
            seen = outputs.setdefault(self._observed_as, [])
            seen += [shape for shape in [shapes_in(output)] if shape not in seen]
            return output

        return type(kind.__name__, (kind,), {"__call__": call})

    twin = map_leaves(lambda leaf: leaf, model)
    for layer in layers_of(twin):
        if isinstance(layer, Holder):
            vars(layer)["layers"] = _with_function_layers(vars(layer)["layers"])
    wholes = (layer for layer in layers_of(twin) if isinstance(layer, _WHOLES))
    hidden = {id(part) for whole in wholes for part in layers_of(whole)[1:]}
    for layer in layers_of(twin):
        if id(layer) in hidden:
            continue
        kind: Any = type(layer)
        vars(layer)["_observed_as"] = id(layer)
        object.__setattr__(layer, "__class__", observing(kind))
    return twin


def _with_function_layers(entries: Any) -> Any:
    container = CONTAINERS[type(entries)]
    assert container is not None
    children = container.children(entries).items()
    wrapped = {name: f if isinstance(f, Layer) else _Function(f) for name, f in children}
    return container.rebuild(entries, wrapped)


def _rows(model: Tree, outputs: Outputs) -> Iterator[_Row]:
    """Give a row to each layer that was called, or to every layer if none was."""
    nodes = list(walk(model))
    shown = {
        p: n for p, n, _ in nodes if isinstance(n, Layer) and (id(n) in outputs or not outputs)
    }
    counts = dict.fromkeys(shown, 0)
    uncounted = set(map(id, Parameters(model).arrays))
    for path, node, _ in nodes:
        if id(node) in uncounted and (above := [p for p in shown if _is_inside(path, p)]):
            uncounted.remove(id(node))
            counts[above[-1]] += node.size
    for path, layer in shown.items():
        holds_rows = any(_is_inside(other, path) for other in shown)
        name = _kind_of(layer) if holds_rows or "\n" in repr(layer) else repr(layer)
        shapes = " or ".join(map(str, outputs.get(id(layer), ())))
        count = f"{counts[path]:,}{' frozen' if is_frozen(layer) else ''}" if counts[path] else ""
        yield _Row(path, name, shapes, count)


def _kind_of(layer: Layer) -> str:
    return repr(layer).partition("(")[0] if isinstance(layer, Wrapped) else type(layer).__name__


def _is_inside(path: str, parent: str) -> bool:
    return path.startswith((f"{parent}.", f"{parent}["))


def _totals(model: Tree) -> str:
    parameters = Parameters(model)
    held = (node for _, node, _ in walk(model) if not isinstance(node, Facts))  # those are text
    buffers = {id(node): node.value for node in held if isinstance(node, Buffer)}
    frozen = sum(array.size for array in parameters.frozen)
    kept = sum(array.size for array in buffers.values())
    nbytes = sum(array.nbytes for array in (*parameters.arrays, *buffers.values()))
    parts = [f"{sum(array.size for array in parameters.arrays):,} parameters"]
    parts += [f"{frozen:,} of them frozen"] * bool(frozen) + [f"{kept:,} in buffers"] * bool(kept)
    size = f"{nbytes / 2**20:.1f} MiB" if nbytes >= 2**20 else f"{nbytes / 2**10:.1f} KiB"
    return f"Total: {', '.join(parts)}; {size}"
