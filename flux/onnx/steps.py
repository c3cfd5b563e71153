"""A call of a model as a list of steps, which can run on NumPy's arrays or on any box."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from flux.core.joint import Joint, Result
from flux.core.primitive import DType, Operands, Primitive, Typed
from flux.core.sized import Sized
from flux.core.sizes import present
from flux.loops.body import Type
from flux.onnx.origins import Origin
from flux.tree.leaves import Array, Shape


class Input(NamedTuple):
    ordinal: int


class Constant(NamedTuple):
    """A weight, any other plain array, or a Python number, which may be a ``Size``."""

    value: Any


class Table(NamedTuple):
    """An array that NumPy made from sizes, such as ``np.arange(n)``, and how to make it again."""

    make: Callable[..., Array]
    """Takes an array of the kind to make, and then the settings."""
    settings: tuple[Any, ...]


class Call(Sized):
    """A ``composite`` function. Its ``settings`` are its arguments, with ``...`` for each array."""

    function: Callable[..., Array]
    settings: tuple[Any, ...]
    shape: Shape
    dtype: DType
    sized = "settings", "shape"

    def value(self, *arrays: Array) -> Array:
        return self.function(*self.arguments(arrays))

    def arguments(self, arrays: Operands) -> list[Any]:
        given = iter(arrays)
        return [next(given) if x is ... else x for x in self.settings]

    def infer(self, *args: Typed) -> tuple[Shape, DType]:
        return self.shape, self.dtype


class Step(NamedTuple):
    operation: Primitive | Input | Constant | Table
    args: tuple[int, ...]
    type: Type
    origin: Origin


class Program(NamedTuple):
    steps: Sequence[Step]
    outputs: dict[str, int]

    def evaluated(self, inputs: Operands) -> dict[str, Array]:
        """Run on NumPy, with the values that the sizes have now."""
        last_use = {arg: i for i, step in enumerate(self.steps) for arg in step.args}
        last_use |= dict.fromkeys(self.outputs.values(), len(self.steps))
        values: dict[int, Array] = {}
        with np.errstate(all="ignore"):
            for i, step in enumerate(self.steps):
                values[i] = _value_of(step, [values[arg] for arg in step.args], inputs)
                for arg in {arg for arg in step.args if last_use[arg] == i}:
                    del values[arg]
        return {name: np.asarray(values[i]) for name, i in self.outputs.items()}


def _value_of(step: Step, args: Operands, inputs: Operands) -> Any:
    match operation := step.operation:
        case Input(ordinal):
            return inputs[ordinal]
        case Constant(value):
            return present(value)
        case Table(make, settings):
            return make(None, *present(settings))
    return computed_on_numpy(present(operation), args, step.type.weak)


def computed_on_numpy(primitive: Primitive, args: Operands, is_weak: bool) -> Any:
    if isinstance(primitive, Joint | Result):
        return primitive.value(*args)
    value = np.asarray(primitive.value(*args))
    return value.item() if is_weak else value
