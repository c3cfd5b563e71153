"""Recurrent cells: one step, from an input and a state to an output and the next state."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from flux.core.operands import as_array
from flux.core.trace import pure
from flux.dtypes import working_dtype
from flux.functional.activations.common import Activation
from flux.functional.activations.rectifiers import rrelu
from flux.functional.arguments import is_count
from flux.functional.fusing import fused
from flux.functional.initialisers import Initialiser, glorot_uniform
from flux.layers.common import Builtin, cast_like
from flux.layers.inferring import infers
from flux.numpy_api.one_hot import OneHotArray
from flux.ops.elementwise import UFUNCS, cast, sigmoid
from flux.ops.products import weighted
from flux.tree.leaves import Array, Shape, Tree, describe, is_array
from flux.tree.shape_errors import LayerShapeError
from flux.tree.unreachable_layers import is_inert

Step = Callable[[Array, Tree], tuple[Array, Tree]]
"""Takes an input and a state; returns the output and the next state."""


class Cell(Builtin):
    """A cell in two halves, so that a whole sequence can be projected before its loop."""

    _blocks: ClassVar[int]
    _sized_by = "input_weight"

    @infers("inputs")
    def __init__(
        self,
        inputs: int | None,
        outputs: int,
        /,
        *,
        bias: bool | Array = True,
        init_kernel: Initialiser = glorot_uniform,
        init_recurrent_kernel: Initialiser = glorot_uniform,
    ) -> None:
        self._draw(inputs, outputs, bias, init_kernel, init_recurrent_kernel)

    def __call__(self, x: Array, state: Tree = None) -> tuple[Array, Tree]:
        x, features = as_array(x), len(self.input_weight)
        if x.shape[-1:] != (features,):
            raise self._misfit(f"inputs of shape (..., {features})", x.shape)
        return self._stepper()(self._project(x), self._start(self, state, x.shape[:-1]))

    def _shown(self, shape: Shape) -> tuple[Any, ...]:
        return shape[0], len(self.recurrent_weight)

    def _draw(
        self, inputs: Any, outputs: int, bias: Any, init: Initialiser, init_recurrent: Initialiser
    ) -> None:
        self._require_sizes(inputs=inputs, outputs=outputs)
        width = self._blocks * outputs
        self.input_weight = weight = self._drawn(init, inputs, width)
        self.recurrent_weight = cast(self._drawn(init_recurrent, outputs, width), weight.dtype)
        self.bias = self._bias_for(bias, weight.dtype, width)

    def _project(self, x: Array) -> Array:
        weight = self.input_weight
        return _affine(x if isinstance(x, OneHotArray) else cast_like(weight, x), weight, self.bias)

    def _stepper(self) -> Step:
        """Return the step from a projected input. Its output is the first array of its state."""
        raise NotImplementedError

    def _is_pure(self) -> bool:
        """Tell whether a step need be seen only once, as it is flux's own and draws nothing."""
        act = getattr(self, "act", np.tanh)
        if type(act) is np.ufunc:
            return act in UFUNCS and "f->f" in act.types
        return is_inert(act) and ".activations." in act.__module__ and act is not rrelu

    def _start(self, caller: Builtin, state: Tree, batch: Shape) -> Tree:
        """Return ``state``, or zeros, with a row for each example. A misfit is the caller's."""
        weight = self.recurrent_weight
        shape = (*batch, len(weight))
        if state is None:
            return np.zeros_like(weight, working_dtype(weight.dtype), shape=shape)
        refuse_lengths(caller, state, batch)
        if holds_arrays(state) or np.shape(state) not in (shape, shape[-1:]):
            shared = f" or {shape[-1:]}" if batch else ""
            raise caller._misfit(f"a state of shape {shape}{shared}", outline(state))
        return np.broadcast_to(cast_like(weight, state), shape)


class RNNCell(Cell):
    """``h = act(x @ input_weight + bias + h @ recurrent_weight)``.

    ``cell(x, h)`` returns ``(h, h)``: the output and the next state. The state starts as zeros.
    """

    _blocks = 1

    @infers("inputs")
    def __init__(
        self,
        inputs: int | None,
        outputs: int,
        /,
        act: Activation = np.tanh,
        *,
        bias: bool | Array = True,
        init_kernel: Initialiser = glorot_uniform,
        init_recurrent_kernel: Initialiser = glorot_uniform,
    ) -> None:
        self._draw(inputs, outputs, bias, init_kernel, init_recurrent_kernel)
        self.act = self._checked_act(act)

    def _stepper(self) -> Step:
        def step(x: Array, h: Array) -> tuple[Array, Array]:
            h = self.act(_affine(h, self.recurrent_weight, x))
            return h, h

        return step


class LSTMCell(Cell):
    """Long short-term memory. ``cell(x, (h, c))`` returns ``(h, (h, c))``, starting from zeros.

    The weights hold four blocks of columns, in PyTorch's order:

        i, f, g, o = split(x @ input_weight + bias + h @ recurrent_weight)
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h = sigmoid(o) * tanh(c)
    """

    _blocks = 4

    def _stepper(self) -> Step:
        def step(x: Array, state: Tree) -> tuple[Array, Tree]:
            h, c = state
            gates = _affine(h, self.recurrent_weight, x)
            c = _lstm_memory(gates, c)
            h = _lstm_output(gates, c)
            return h, (h, c)

        return step

    def _start(self, caller: Builtin, state: Tree, batch: Shape) -> Tree:
        refuse_lengths(caller, state, batch)
        h, c = pair_of_states(caller, state, "(h, c)")
        return super()._start(caller, h, batch), super()._start(caller, c, batch)


class GRUCell(Cell):
    """The gated recurrent unit. ``cell(x, h)`` returns ``(h, h)``, starting from zeros.

    The weights hold three blocks of columns, in PyTorch's order:

        xr, xz, xn = split(x @ input_weight + bias)
        hr, hz, hn = split(h @ recurrent_weight + recurrent_bias)
        r, z = sigmoid(xr + hr), sigmoid(xz + hz)
        h = z * h + (1 - z) * tanh(xn + r * hn)

    Flux.jl has no ``recurrent_bias``, so it is off by default. PyTorch's weights need it.
    """

    _blocks = 3

    @infers("inputs")
    def __init__(
        self,
        inputs: int | None,
        outputs: int,
        /,
        *,
        bias: bool | Array = True,
        recurrent_bias: bool | Array = False,
        init_kernel: Initialiser = glorot_uniform,
        init_recurrent_kernel: Initialiser = glorot_uniform,
    ) -> None:
        self._draw(inputs, outputs, bias, init_kernel, init_recurrent_kernel)
        self.recurrent_bias = self._bias_for(recurrent_bias, self.input_weight.dtype, 3 * outputs)

    def _stepper(self) -> Step:
        return lambda x, h: (_gru(x, h, self.recurrent_weight, self.recurrent_bias),) * 2


class GRUv3Cell(Cell):
    """The variant of ``GRUCell`` that resets the state before its product, not after.

    ``cell(x, h)`` returns ``(h, h)``, starting from zeros:

        xr, xz, xn = split(x @ input_weight + bias)
        Wr, Wz, Wn = split(recurrent_weight)
        r, z = sigmoid(xr + h @ Wr), sigmoid(xz + h @ Wz)
        h = z * h + (1 - z) * tanh(xn + (r * h) @ Wn)
    """

    _blocks = 3

    def _stepper(self) -> Step:
        weights = np.split(self.recurrent_weight, [2 * len(self.recurrent_weight)], axis=1)
        return lambda x, h: (_gru_v3(x, h, *weights),) * 2


@fused
@pure
def _affine(x: Array, weight: Array, offset: Array | None) -> Array:
    return weighted(x, weight) if offset is None else weighted(x, weight) + offset


@fused
@pure
def _lstm_memory(gates: Array, c: Array) -> Array:
    i, f, g = _leading_blocks(gates, 3, like=c)
    return sigmoid(f) * c + sigmoid(i) * np.tanh(g)


@fused
@pure
def _lstm_output(gates: Array, c: Array) -> Array:
    o = gates[..., -c.shape[-1] :]
    return sigmoid(o) * np.tanh(c)


@fused
@pure
def _gru(x: Array, h: Array, weight: Array, bias: Array | None) -> Array:
    xr, xz, xn = _leading_blocks(x, 3, like=h)
    hr, hz, hn = _leading_blocks(_affine(h, weight, bias), 3, like=h)
    r, z = sigmoid(xr + hr), sigmoid(xz + hz)
    return z * h + (1 - z) * np.tanh(xn + r * hn)


@fused
@pure
def _gru_v3(x: Array, h: Array, gate_weight: Array, candidate_weight: Array) -> Array:
    xr, xz, xn = _leading_blocks(x, 3, like=h)
    hr, hz = _leading_blocks(weighted(h, gate_weight), 2, like=h)
    r, z = sigmoid(xr + hr), sigmoid(xz + hz)
    return z * h + (1 - z) * np.tanh(xn + weighted(r * h, candidate_weight))


def _leading_blocks(x: Array, count: int, like: Array) -> list[Array]:
    width = like.shape[-1]
    return [x[..., i * width : (i + 1) * width] for i in range(count)]


def pair_of_states(caller: Builtin, state: Tree, names: str) -> tuple[Tree, Tree]:
    if state is None:
        return None, None
    if not isinstance(state, tuple | list) or len(state) != 2:
        raise caller._misfit(f"a pair {names} for state", outline(state))
    return state[0], state[1]


def refuse_lengths(caller: Builtin, state: Tree, batch: Shape) -> None:
    if is_like_lengths(state, batch):
        raise LayerShapeError(
            "takes a state as its second argument, but got an integer for each sequence. Pass "
            "lengths by name, as in layer(x, lengths=lengths), or a state as floats.",
            caller,
        )


def is_like_lengths(x: Any, batch: Shape) -> bool:
    if isinstance(x, list | tuple):
        return (len(x),) == batch and all(map(is_count, x))
    return len(batch) == 1 and getattr(x, "shape", None) == batch and x.dtype.kind in "iu"


def holds_arrays(x: Any) -> bool:
    """Tell a tuple of arrays from an array's numbers: NumPy would quietly stack it."""
    return isinstance(x, tuple) and any(is_array(part) and part.ndim for part in x)


def outline(x: Any) -> str:
    if isinstance(x, tuple | list):
        return f"a {type(x).__name__} of {len(x)}"
    return f"an array of shape {x.shape}" if is_array(x) else describe(x)
