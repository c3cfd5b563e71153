"""Shapes of results, found by recording a call and never running it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flux.core.frames import frame_rows, is_frame
from flux.errors import ShapeError
from flux.functional.arguments import is_count
from flux.jit.arguments import Mirror
from flux.jit.plan_cache import PlanCache
from flux.layers.padded import Padded, call_with
from flux.tracker.gradients import call_clearly
from flux.tree.flattening import map_leaves
from flux.tree.leaves import Tree, briefly, is_array
from flux.tree.modes import evaluating
from flux.tree.transaction import Trial


def outputsize(model: Any, *shapes: Any, padbatch: bool = False, dtype: Any = None) -> Any:
    """Return the shape of ``model``'s output for inputs of ``shapes``, without computing it.

    A shape includes the batch axis, unless ``padbatch`` adds one of length 1. An example array
    may stand in its place, and a dict of either for a dict. The inputs are float32, or integers
    if the model refuses floats, unless ``dtype`` says otherwise.
    """
    if padbatch:
        shapes = tuple(map(_with_batch, shapes))
    if dtype is not None:
        return _recorded(model, shapes, dtype)
    try:
        return _recorded(model, shapes, np.float32)
    except (TypeError, IndexError, ShapeError) as error:
        if "integer" not in str(error):
            raise
    return _recorded(model, shapes, np.int64)


def shapes_in(output: Tree) -> Tree:
    return map_leaves(lambda leaf: leaf.shape if is_array(leaf) else leaf, output)


def _recorded(model: Any, shapes: Sequence[Any], dtype: Any) -> Any:
    inputs: Any = [_example(shape, dtype) for shape in shapes]
    inputs = inputs[0] if len(inputs) == 1 and isinstance(inputs[0], tuple) else inputs
    with evaluating(), Trial(), PlanCache().recording(True) as recording:
        try:
            model, inputs = Mirror(recording, (model, inputs)).arguments
            return shapes_in(call_clearly(lambda model: call_with(model, inputs), model))
        except ShapeError as error:
            error.add_note("A shape given here starts with the batch axis, as in (1, 28, 28, 1).")
            raise
        finally:
            recording.boxes.clear()  # or a failure would compute their values


def _with_batch(shape: Any) -> Any:
    if isinstance(shape, Mapping):
        return {name: _with_batch(part) for name, part in shape.items()}
    return shape[None] if is_array(shape) else (1, *shape)


def _example(shape: Any, dtype: Any) -> Any:
    if is_array(shape):
        return shape
    if is_frame(shape):
        return frame_rows(shape)
    if hasattr(shape, "to_numpy") or (type(shape) is list and shape and isinstance(shape[0], str)):
        return np.array(shape)  # such as a column of text
    if isinstance(shape, Mapping):
        return {name: _example(part, dtype) for name, part in shape.items()}
    if isinstance(shape, Padded):
        return Padded(_example(shape.x, dtype), shape.lengths)
    if (
        isinstance(shape, tuple)
        and shape
        and all(isinstance(n, tuple) or is_array(n) for n in shape)
    ):
        return tuple(_example(part, dtype) for part in shape)
    if not isinstance(shape, tuple | list) or not all(n is None or is_count(n) for n in shape):
        raise TypeError(
            f"Expected an array or a shape, such as (1, 28, 28, 1), but got {briefly(shape)}."
        )
    return np.broadcast_to(np.zeros((), dtype), [1 if n is None else n for n in shape])
