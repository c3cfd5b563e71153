"""The types of a carry, which must be the same on every lap."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from flux.core.box import Box, widest_float
from flux.core.operands import as_array, unlabelled
from flux.core.primitive import DType, Primitive
from flux.errors import ShapeError
from flux.loops.body import Body, Step, Type
from flux.loops.primitive import Scan
from flux.ops.elementwise import Cast, Pointwise
from flux.tree.leaves import Array


def as_carried(x: Any) -> Array:
    return x if type(x) in (int, float) or isinstance(x, Box) else as_array(unlabelled(x))


def steadied(body: Body, operands: list[Array], paths: list[str]) -> tuple[Body, list[Array]]:
    """Return the loop with a dtype for each number in its carry. Raise if the carry changes."""
    types = Scan.of(body).lap_types([*map(Type.of, operands)])
    box = next((x for x in operands if isinstance(x, Box) and x.device != "cpu"), None)
    body, dtypes = _steadied(body, types, tuple(paths), widest_float(box))
    pairs = zip(operands, dtypes, strict=False)
    firsts = (np.asarray(x, dtype) if type(x) in (int, float) else x for x, dtype in pairs)
    return body, [*firsts, *operands[body.carried :]]


@functools.lru_cache(maxsize=256)
def _steadied(
    body: Body, given: tuple[Type, ...], paths: tuple[str, ...], widest: DType
) -> tuple[Body, list[DType]]:
    types = body.types(given)
    if any(types[slot].weak for slot in (*range(body.carried), *body.outputs)):
        body, firsts = _without_numbers(body, given, paths, widest)
        types = body.types([*firsts, *given[body.carried :]])
    for k, path in enumerate(paths):
        before, after = types[k], types[body.outputs[k]]
        if before.shape != after.shape:
            raise ShapeError(
                f"The carry of a loop must keep its shape, but {path} starts with {before.shape} "
                f"and the body returns {after.shape}. Start with an array of that shape. To "
                "collect a value from each lap, return it as an output of flux.scan."
            )
        if before.dtype != after.dtype:
            raise _other_dtype(path, before, after)
    return body, [kind.dtype for kind in types[: body.carried]]


def _promoted(body: Body, given: tuple[Type, ...]) -> Sequence[Type]:
    """Return the type of each slot, once the numbers in the carry have met all that they will.

    As in a Python loop, a total that starts as ``0.0`` takes the dtype of what is added to it.
    """
    types = body.types(given)
    for _ in range(2 * body.carried):  # each may go from int to float, and on to an array's dtype
        firsts = [*types[: body.carried]]
        for k, last in enumerate(types[slot] for slot in body.outputs[: body.carried]):
            if given[k].weak and not (last.weak and last.dtype.kind == "i"):
                firsts[k] = last._replace(shape=())
        types = body.types([*firsts, *given[body.carried :]])
    return types


def _without_numbers(
    body: Body, given: tuple[Type, ...], paths: tuple[str, ...], widest: DType
) -> tuple[Body, list[Type]]:
    """Return a body whose carry is all arrays, and their types. A counter still widens nothing."""
    recorded, types = body.types(given), _promoted(body, given)
    varying = body.influenced(range(body.carried))
    steps: list[Step] = []
    slots = list(range(body.inputs))

    def added(primitive: Primitive, *args: int) -> int:
        steps.append(Step(primitive, args))
        return body.inputs + len(steps) - 1

    def held(dtype: DType) -> DType:
        return widest if dtype == np.float64 else dtype

    for primitive, args in body.steps:
        new = [slots[arg] for arg in args]
        if isinstance(primitive, Pointwise):
            dtypes = primitive.signature(*(types[arg] for arg in args))
            for i, arg in enumerate(args):
                if types[arg].weak and arg in varying and held(dtypes[i]) != held(types[arg].dtype):
                    new[i] = added(Cast(held(dtypes[i])), new[i])
        elif changed := [arg for arg in args if types[arg].dtype != recorded[arg].dtype]:
            k = min(k for k in body.needed(changed) if k < body.carried and given[k].weak)
            raise _other_dtype(paths[k], given[k], types[k])
        slots.append(added(primitive, *new))
    outputs = []
    for k, slot in enumerate(body.outputs):
        dtype = held(types[k if k < body.carried else slot].dtype)
        fits = types[slot].weak and np.can_cast(types[slot].dtype, dtype, "same_kind")
        outputs.append(added(Cast(dtype), slots[slot]) if fits else slots[slot])
    firsts = [Type(x.shape, held(x.dtype) if x.weak else x.dtype) for x in types[: body.carried]]
    return body._replace(steps=tuple(steps), outputs=tuple(outputs)), firsts


def _other_dtype(path: str, before: Type, after: Type) -> TypeError:
    return TypeError(
        f"The carry of a loop must keep its dtype, but {path} starts as {before.dtype} and the "
        f"body returns {after.dtype}. Start with {after.dtype}, or convert the result with .astype."
    )
