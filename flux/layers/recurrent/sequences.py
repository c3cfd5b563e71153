"""Layers that run a cell along sequences, which may be padded to one length."""

import copy
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np

from flux.core.box import is_differentiated
from flux.core.operands import as_array
from flux.core.trace import is_exporting, pure
from flux.dtypes import kind_of
from flux.errors import ShapeError
from flux.functional.activations.common import Activation
from flux.functional.arguments import checked_lengths
from flux.functional.initialisers import Initialiser, glorot_uniform
from flux.layers.common import Builtin
from flux.layers.inferring import is_built, spelled_arguments
from flux.layers.recurrent.cells import (
    Cell,
    GRUCell,
    GRUv3Cell,
    LSTMCell,
    RNNCell,
    Step,
    holds_arrays,
    is_like_lengths,
    outline,
    pair_of_states,
    refuse_lengths,
)
from flux.loops.primitive import loop
from flux.loops.scan import scan
from flux.loops.trees import leaves_of, with_leaves
from flux.numpy_api.one_hot import OneHotArray
from flux.ops.checks import Require
from flux.ops.elementwise import cast
from flux.ops.shapes import move_axes
from flux.tree.containers import CONTAINERS
from flux.tree.flattening import Flattened
from flux.tree.leaves import Array, Shape, Tree, is_array
from flux.tree.shape_errors import LayerShapeError


class Recurrence(Builtin):
    """Runs a cell along ``(N, T, in)`` or ``(T, in)``, and stacks the outputs of all its steps.

    A cell is any ``cell(x, state)`` that returns ``(output, state)``. Its first state is the one
    given to the call, else ``None``. With ``return_state`` the result is ``(outputs, last state)``.

    ``lengths`` counts each sequence's real steps. What follows them is padding: it may hold
    anything, its outputs are zeros, and the last state is that of the last real step.
    """

    def __init__(self, cell: Step, /, *, return_state: bool = False) -> None:
        if not callable(cell) or isinstance(cell, type | Recurrence | Bidirectional):
            raise TypeError(self._needs("a cell, such as LSTMCell(8, 16),", cell))
        self.cell = cell
        self.return_state = bool(return_state)

    def __call__(self, x: Array, state: Tree = None, *, lengths: Array = None) -> Any:
        """Return every step's output; with ``return_state``, the last state too."""
        x = _sequences(self, x)
        cell, time = self._builtin_cell(), len(_batch_of(x))
        if cell is not None:
            state = self._first_state(cell, x, state)
        real = None
        if lengths is not None:
            real = np.arange(x.shape[time]).reshape(-1, *[1] * time) < _checked(self, lengths, x)
        x = _time_first(x, time)
        if real is not None and not isinstance(x, OneHotArray):
            x = _choose(real, x, None)  # before any product, as a gradient of zero passes NaN on
        step, x = (self._step, x) if cell is None else (cell._stepper(), cell._project(x))
        if cell is not None and cell._is_pure():
            y, state = _scanned(step, x, state, real)
        else:
            y, state = self._looped(step, x, state, real, time)
        y = _time_first(y if real is None else _choose(real, y, None), time).copy()
        return (y, state) if self.return_state else y

    def _builtin_cell(self) -> Cell | None:
        """Return the cell if it has flux's own call, so that all steps can be projected at once."""
        cell = self.cell
        return cell if isinstance(cell, Cell) and type(cell).__call__ is Cell.__call__ else None

    def _first_state(self, cell: Cell, x: Array, state: Tree) -> Tree:
        features = len(cell.input_weight)
        if x.ndim > 3 or x.shape[-1] != features:
            wanted = f"inputs of shape (batch, time, {features}) or (time, {features})"
            raise self._misfit(wanted, x.shape, _hint(features, x))
        if getattr(cell, "act", np.tanh) is np.tanh:
            _refuse_float_lengths(self, state, x)
        return cell._start(self, state, _batch_of(x))

    def _looped(
        self, step: Step, xs: Array, state: Tree, real: Array | None, time: int
    ) -> tuple[Array, Tree]:
        """Call a user's Python at every step, since it may branch, read values or keep a count."""
        batch, outputs = xs.shape[1 : 1 + time], []
        before = Flattened(self.cell) if is_exporting() else None  # a count would change it
        for t, x in enumerate(xs):
            output, new = step(x, state)
            if t == 0 and not is_like_lengths(new, batch):  # a cell's own state may be tokens
                refuse_lengths(self, state, batch)
            state = new if real is None else self._advance(real[t], new, state)
            if t == 0 and before and before.is_intact(before.leaves + before.inner):
                with suppress(TypeError, ValueError):  # scan cannot take every cell
                    return self._as_scan(step, xs, output, state, real)
            outputs.append(output)
        return np.stack(outputs), state

    def _as_scan(
        self, step: Step, xs: Array, first: Array, state: Tree, real: Array | None
    ) -> tuple[Array, Tree]:
        """Go on from the first step in one loop, as a file must for any number of steps.

        Its first lap only repeats that step's results, since runtimes refuse a loop of no laps.
        """

        def lap(old: Tree, row: Tree) -> tuple[Tree, Array]:
            x, t, running = row
            output, new = step(x, old)
            new = new if running is None else self._advance(running, new, old)
            olds, news = leaves_of(old, "state"), leaves_of(new, "state")
            if olds.keys() != news.keys():
                raise TypeError("the state has changed its structure")
            kept = {path: np.where(t == 0, olds[path], news[path]) for path in news}
            return with_leaves(new, "state", kept), np.where(t == 0, first, output)

        state, outputs = scan(lap, state, (xs, np.arange(len(xs)), real))
        return outputs, state

    def _step(self, x: Array, state: Tree) -> tuple[Array, Tree]:
        result = self.cell(x, state)
        if not isinstance(result, tuple) or len(result) != 2:
            raise self._misfit("its cell to return (output, state)", outline(result))
        return result

    def _advance(self, running: Array, new: Tree, old: Tree) -> Tree:
        """Return the new state for the sequences that are running, and the old for the rest."""
        if is_array(new):
            if new.shape[: running.ndim] != running.shape:
                wanted = f"a state with a row for each of {len(running)} sequences, to use lengths,"
                raise self._misfit(wanted, f"{outline(new)} from its cell")
            return _choose(running, new, old)
        container = CONTAINERS[type(new)]
        if container is None:
            return new
        before = {} if old is None else container.children(old)
        parts = container.children(new).items()
        return container.rebuild(
            new, {key: self._advance(running, part, before.get(key)) for key, part in parts}
        )


class _WithOwnCell(Recurrence):
    """A recurrence that makes its own cell, and so is spelled with the cell's arguments."""

    _cell_type: ClassVar[type[Cell]]

    def __init__(
        self,
        inputs: int | None,
        outputs: int,
        /,
        *,
        bias: bool | Array = True,
        init_kernel: Initialiser = glorot_uniform,
        init_recurrent_kernel: Initialiser = glorot_uniform,
        return_state: bool = False,
    ) -> None:
        inits = {"init_kernel": init_kernel, "init_recurrent_kernel": init_recurrent_kernel}
        cell = self._cell_type(inputs, outputs, bias=bias, **inits)
        super().__init__(cell, return_state=return_state)

    def __repr__(self) -> str:
        cell = self.cell
        if not is_built(cell):
            words = spelled_arguments(cell) + ["return_state=True"] * self.return_state
            return f"{type(self).__name__}({', '.join(words)})"
        if not isinstance(cell, Cell) or cell.input_weight is None:
            return self._spelled(cell)  # as in the gradient of a frozen layer
        return self._spelled(len(cell.input_weight), len(cell.recurrent_weight), **vars(cell))


class RNN(_WithOwnCell):
    """Runs an ``RNNCell`` along each sequence, as ``Recurrence`` describes."""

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
        return_state: bool = False,
    ) -> None:
        inits = {"init_kernel": init_kernel, "init_recurrent_kernel": init_recurrent_kernel}
        cell = RNNCell(inputs, outputs, act, bias=bias, **inits)
        Recurrence.__init__(self, cell, return_state=return_state)


class LSTM(_WithOwnCell):
    """Runs an ``LSTMCell`` along each sequence, as ``Recurrence`` describes."""

    _cell_type = LSTMCell


class GRU(_WithOwnCell):
    """Runs a ``GRUCell`` along each sequence, as ``Recurrence`` describes."""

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
        return_state: bool = False,
    ) -> None:
        inits = {"init_kernel": init_kernel, "init_recurrent_kernel": init_recurrent_kernel}
        cell = GRUCell(inputs, outputs, bias=bias, recurrent_bias=recurrent_bias, **inits)
        Recurrence.__init__(self, cell, return_state=return_state)


class GRUv3(_WithOwnCell):
    """Runs a ``GRUv3Cell`` along each sequence, as ``Recurrence`` describes."""

    _cell_type = GRUv3Cell


class Bidirectional(Builtin):
    """Runs one recurrent layer forward in time and another backward, and joins their features.

    Without ``backward``, a copy of ``forward`` is trained apart from it. With ``lengths``, the
    backward layer starts at each sequence's last real step. The state is a pair ``(forward,
    backward)``, and is returned if the two layers return theirs.
    """

    def __init__(self, forward: Recurrence, backward: Recurrence | None = None) -> None:
        backward = copy.deepcopy(forward) if backward is None else backward
        for layer in forward, backward:
            if not isinstance(layer, Recurrence):
                wanted = "recurrent layers, such as LSTM(8, 16) or Recurrence(cell),"
                raise TypeError(self._needs(wanted, layer))
        if forward.return_state != backward.return_state:
            wanted = "return_state on both of its layers or on neither,"
            raise ValueError(self._needs(wanted, (forward, backward)))
        self.forward = forward
        self.backward = backward

    def __call__(self, x: Array, state: Tree = None, *, lengths: Array = None) -> Any:
        """Return each step's forward features, and after them its backward ones."""
        x = _sequences(self, x)
        lengths = None if lengths is None else _checked(self, lengths, x)
        refuse_lengths(self, state, _batch_of(x))
        first, last = pair_of_states(self, state, "(forward, backward)")
        ahead = self.forward(x, first, lengths=lengths)
        behind = self.backward(_reversed(x, lengths, _batch_of(x)), last, lengths=lengths)
        if self.forward.return_state:
            (ahead, behind), state = zip(ahead, behind, strict=True)
        y = np.concatenate([ahead, _reversed(behind, lengths, _batch_of(x))], axis=-1)
        return (y, state) if self.forward.return_state else y

    def __repr__(self) -> str:
        return self._spelled(self.forward, self.backward)


def _scanned(step: Step, xs: Array, state: Tree, real: Array | None) -> tuple[Array, Tree]:
    """Run a built-in cell as one native loop. Past its end, a sequence repeats its last output."""
    is_pair = isinstance(state, tuple)

    def lap(old: list[Array], rows: list[Array]) -> tuple[list[Array], list[Array]]:
        _, state = step(rows[0], tuple(old) if is_pair else old[0])
        new = [*state] if is_pair else [state]
        if real is not None:
            new = [_choose(rows[1], *pair) for pair in zip(new, old, strict=True)]
        return new, new[:1]

    parts = state if is_pair else [state]
    firsts = [cast(part, np.promote_types(part.dtype, xs.dtype)) for part in parts]
    lasts, (y,) = loop(lap, firsts, [xs] if real is None else [xs, real])
    return y, tuple(lasts) if is_pair else lasts[0]


def _time_first(x: Array, time: int) -> Array:
    """Swap the axis of time with that of the batch, if there is one. Doing so again undoes it."""
    if isinstance(x, OneHotArray):
        return x.map_arrays(lambda indices: _time_first(indices, time))
    return move_axes(x, (time,), 0)


@pure
def _choose(condition: Array, new: Array, old: Array | None) -> Array:
    """``where``, with a condition on the leading axes, and zeros for a missing ``old``."""
    condition = condition.reshape(condition.shape + (1,) * (new.ndim - condition.ndim))
    return np.where(condition, new, np.zeros_like(new, shape=()) if old is None else old)


def _reversed(x: Array, lengths: Array | None, batch: Shape) -> Array:
    """Reverse the real steps of each sequence, and leave its padding at the end."""
    if lengths is None:
        return x[:, ::-1] if batch else x[::-1]
    steps, ends = np.arange(x.shape[len(batch)]), lengths[..., None]
    source = np.where(steps < ends, ends - 1 - steps, steps)
    return x[np.arange(len(x))[:, None], source] if batch else x[source]


def _batch_of(x: Array) -> Shape:
    return x.shape[:1] if x.ndim > 2 else ()


def _sequences(layer: Builtin, x: Any) -> Array:
    wanted = "one array of shape (batch, time, features) or (time, features)"
    if holds_arrays(x):
        raise LayerShapeError(
            f"needs {wanted} but got {outline(x)}. A Chain passes a state on with the outputs, in "
            "one tuple: to handle states, call the layers from a layer of your own.",
            layer,
        )
    try:
        x = as_array(x)
    except ValueError:
        hint = "Pad them, and pass lengths=."
        raise layer._misfit(wanted, "sequences of unequal shapes", hint) from None
    if x.ndim < 2 or x.shape[len(_batch_of(x))] == 0:
        raise layer._misfit(f"{wanted}, with at least one step,", x.shape)
    return x


def _checked(layer: Builtin, lengths: Any, x: Array) -> Array:
    lengths, batch, context = as_array(lengths), _batch_of(x), f" for inputs of shape {x.shape}"
    steps = x.shape[len(batch)]
    layer._blaming(checked_lengths, "Recurrence", lengths, batch, steps, "lengths", context)
    return cast(lengths, np.int64)


def _refuse_float_lengths(layer: Builtin, state: Tree, x: Array) -> None:
    """These cells keep their state within 1, so whole numbers of steps above that are no state."""
    if x.ndim != 3 or not (is_array(state) or isinstance(state, list)):
        return
    if (isinstance(state, list) and not all(map(np.isscalar, state))) or is_differentiated(state):
        return
    state = as_array(state)
    if state.shape == x.shape[:1] and kind_of(state.dtype) == "f":
        are_counts = np.all((state == np.floor(state)) & (state >= 0) & (state <= x.shape[1]))
        Require(
            ShapeError,
            f"{type(layer).__name__} takes a state as its second argument, but got a number of "
            "steps for each sequence. Pass lengths by name, as integers. If this is a state, "
            "give it a row for each sequence.",
        )(~(are_counts & np.any(state > 1)))


def _hint(features: int, x: Array) -> str:
    if x.ndim == 2 and features == 1:
        return "Add an axis of features, with x[..., None]."
    if x.ndim == 2 and x.dtype.kind in "iu":
        return "Pass tokens through flux.Embedding or flux.onehotbatch first."
    if x.ndim == 3 and x.shape[1] == features:
        return "Features are the last axis, so swap the last two."
    return ""
