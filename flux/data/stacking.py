"""Joining observations into a batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flux.core.foreign import is_sparse, scipy_module
from flux.errors import ShapeError
from flux.tree.leaves import Tree, is_array


def stack_observations(observations: Sequence[Any], path: str = "") -> Tree:
    """Stack along a new first axis. Tuples and dicts are stacked entry by entry."""
    if not observations:
        raise ValueError("There are no observations to make a batch of.")
    first, keys = observations[0], _keys(observations[0])
    for other in observations:
        if _keys(other) != keys:
            raise ValueError(
                f"The observations of a batch need one structure, but one{path} is "
                f"{_structure(first)} and another is {_structure(other)}."
            )

    def column(key: Any) -> Tree:
        return stack_observations([each[key] for each in observations], f"{path}[{key!r}]")

    if isinstance(first, tuple):
        return tuple.__new__(type(first), [column(i) for i in range(len(first))])
    if isinstance(first, Mapping):
        return {name: column(name) for name in first}
    if is_sparse(first):
        return scipy_module("sparse", "A sparse batch").vstack([x.tocsr() for x in observations])
    try:
        arrays = [each if is_array(each) else np.asarray(each) for each in observations]
    except ValueError as error:
        raise ShapeError(
            "An observation that is a list is read as one array, but its entries differ in shape. "
            "To pair an input with a target, use a tuple: (x, y)."
        ) from error
    refuse_unequal_shapes([array.shape for array in arrays], path)
    kinds = {array.dtype.kind for array in arrays if array.size}
    if "U" in kinds and len(kinds) > 1:  # or a gap, NaN, would become the text "nan"
        arrays = [array.astype(object) for array in arrays]
    return np.stack(arrays)


def refuse_unequal_shapes(shapes: Sequence[Any], path: str = "") -> None:
    if len(distinct := list(dict.fromkeys(shapes))) > 1:
        raise ShapeError(
            f"Observations{path and ' at ' + path} of shapes {distinct[0]} and {distinct[1]} "
            "cannot share a batch. Resize them with flux.mapobs, or give the loader a collate= "
            "that pads them. To pair inputs with targets, pass a tuple: (x, y)."
        )


def _keys(observation: Any) -> Any:
    if isinstance(observation, tuple):
        return range(len(observation))
    return set(observation) if isinstance(observation, Mapping) else None


def _structure(observation: Any) -> str:
    if isinstance(observation, tuple):
        return f"a tuple of {len(observation)}"
    if isinstance(observation, Mapping):
        return f"a dict of {list(observation)}"
    return f"a {type(observation).__name__}"
