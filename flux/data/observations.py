"""A data set is an array, or a tuple or dict of them, with one observation in each row."""

from typing import Any

import numpy as np

from flux.errors import ShapeError
from flux.ops.primitive import Box
from flux.tree.leaves import Array, Tree
from flux.tree.walking import map_leaves, walk


def as_dataset(data: Any) -> Tree:
    """Return ``data`` with an array for each list or data frame in it. Arrays are not copied."""
    if isinstance(data, dict):
        return {name: as_dataset(part) for name, part in data.items()}
    if isinstance(data, tuple):
        return tuple.__new__(type(data), map(as_dataset, data))
    if isinstance(data, np.ndarray | Box):
        return data
    try:
        return np.asarray(data)
    except ValueError as error:
        raise ShapeError(
            "A list is read as one observation for each entry, but these differ in shape. "
            "To pair inputs with targets, pass a tuple: (x, y)."
        ) from error


def count_observations(data: Tree) -> int:
    shapes = {path: x.shape for path, x, _ in walk(data, "data") if hasattr(x, "shape")}
    lengths = {shape[:1] for shape in shapes.values()}
    if len(lengths) != 1 or () in lengths:
        found = ", ".join(f"{path} has shape {shape}" for path, shape in shapes.items())
        raise ShapeError(
            f"Data must be arrays with the same number of rows, one for each observation, "
            f"but {found or 'there are none'}."
        )
    return int(lengths.pop()[0])


def select(data: Tree, rows: slice | Array) -> Tree:
    return map_leaves(lambda array: array[rows], data)
