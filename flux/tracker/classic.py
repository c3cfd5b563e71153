"""The classic style: ``param`` marks an array, and ``back`` adds into its ``.grad``."""

from collections import deque
from typing import Any

import numpy as np

from flux.core.box import Box, concrete, is_differentiated
from flux.core.operands import as_array, is_cuda_array
from flux.dtypes import kind_of
from flux.errors import LostGradientError, ShapeError
from flux.indexing.write_log import settled
from flux.tracker.backward import backpropagate, owned
from flux.tracker.gradients import as_seed, loss_in
from flux.tracker.nodes import Node
from flux.tracker.tape import Tape, TrackedArray, params_alive
from flux.tree.leaves import Array


class _Param(Node):
    __slots__ = ("__weakref__", "grad")

    def __init__(self, value: Array) -> None:
        super().__init__(None, value)
        self.grad: Array | None = None
        params_alive.add(self)


class _ClassicTape(Tape):
    """Always open, and below every ``gradient``. Its graphs live only as long as their results."""

    def __init__(self) -> None:
        self.level, self.open, self.nodes = 0, True, deque(maxlen=0)
        self.checkpoints = 0

    def is_source(self, box: Box) -> bool:
        return isinstance(box.node, _Param)

    def follows(self, box: TrackedArray) -> bool:
        return box.node.out is not None

    def rebind(self, box: Box, new: Array) -> None:
        if not self.is_source(box):
            return super().rebind(box, new)
        sources = _history(new.node) if self.owns(new) else None
        if sources is None or any(isinstance(n, _Param) and n is not box.node for n in sources):
            raise LostGradientError(
                "Storing a tracked value into a param would lose that value's gradient. "
                "Store flux.detach(value), or write into w.copy()."
            )
        box.inner = box.node.out = new.inner
        return None

    def duplicate(self, box: TrackedArray) -> Array:
        return param(box.inner) if self.is_source(box) else box.copy()

    def pickled(self, box: TrackedArray) -> Any:
        return (param, (box.inner,)) if self.is_source(box) else None


_TAPE = _ClassicTape()


def param(x: Array) -> TrackedArray:
    """Return a tracked copy of ``x``, whose ``.grad`` ``back`` fills. Integers become floats."""
    if is_differentiated(x):
        raise LostGradientError(
            "This value is tracked already. For a new, separate parameter, "
            "use flux.param(flux.detach(x))."
        )
    array = as_array(concrete(x) if isinstance(x, Box) or is_cuda_array(x) else np.asarray(x))
    value = array.astype(array.dtype if kind_of(array.dtype) in "fc" else np.float64)
    return TrackedArray(value, _Param(value), _TAPE)


def is_param(x: Any) -> bool:
    return _TAPE.owns(x) and _TAPE.is_source(x)


def back(loss: TrackedArray, seed: Array | None = None) -> None:
    """Add the gradient of ``loss`` into the ``.grad`` of each ``param`` that it depends on.

    An array needs a ``seed`` of its shape. The graph is freed, so each result serves once.
    """
    loss = _TAPE.settled(settled(loss))
    if not _TAPE.owns(loss):
        raise LostGradientError(
            "back needs a value that was computed from a flux.param, outside flux.gradient. "
            "To differentiate a function or a model, use flux.gradient(f, model)."
        )
    if seed is None and loss.size != 1:
        raise ShapeError(
            f"back needs one number but got shape {loss.shape}. Reduce it with np.sum or np.mean, "
            "or pass a seed of that shape."
        )
    seed = np.ones(loss_in(loss).shape) if seed is None else seed
    history = _history(loss.node)
    if any(node.out is None for node in history):
        raise LostGradientError(
            "back has already been through this graph and freed it. Compute the value again, "
            "add the losses before calling back, or flux.detach what is carried over."
        )
    handed_out: set[int] = set()
    for node, g in backpropagate(history, {loss.node: as_seed(seed, loss.inner)}).items():
        if isinstance(node, _Param):
            total = g if node.grad is None else node.grad + g
            node.grad = owned(total, node.out.dtype, handed_out)


def _history(result: Node) -> list[Node]:
    """List the nodes that ``result`` was made from, each after its parents."""
    order, seen = [], {result}
    trail = [(result, iter(result.parents))]
    while trail:
        _, parents = trail[-1]
        parent = next((parent for _, parent in parents if parent not in seen), None)
        if parent is None:
            order.append(trail.pop()[0])
        else:
            seen.add(parent)
            trail.append((parent, iter(parent.parents)))
    return order
