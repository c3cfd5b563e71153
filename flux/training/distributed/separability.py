"""Telling whether a loss is a mean over rows, as only then may ranks divide a batch between them.

Two tests complete each other. A trial compares the whole with its parts, by the figures of a batch
and the gradient of a few rows, and catches sums and losses that compare rows. A look at the
recorded graph catches a count or a weight that these rows happen to share and later ones may not.
Both leave out the denominators of flux's own weighted means, which the ranks add up in each step.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from itertools import pairwise, starmap
from math import prod

import numpy as np

from flux.compiler.graph import Node, ancestors
from flux.compiler.recording import Recording
from flux.core.box import Box, fetched
from flux.core.primitive import Operands, Primitive
from flux.dtypes import kind_of
from flux.functional.arguments import trusting_lengths
from flux.jit.arguments import Mirror
from flux.jit.plan_cache import PlanCache
from flux.layers.norms import BatchNorm
from flux.loops.primitive import Scan
from flux.losses.denominators import Weighing, is_linear, weighed_call
from flux.ops.shapes import Slice, View
from flux.optim.states import OptimiserState
from flux.tracker.gradients import Function, call_clearly, loss_in
from flux.tracker.tape import open_tapes
from flux.training.batches import unpacked
from flux.training.history import Means
from flux.training.step import differentiate
from flux.tree.buffer import Buffer
from flux.tree.leaves import Array, Tree
from flux.tree.modes import evaluating
from flux.tree.transaction import Trial
from flux.tree.walking import walk

_ROWS = 11
"""How many rows are tried. A prime, so that a size tells whether an array has an entry for each."""

_TRIALS = 12
_LONGEST = 2**17
"""In operations, of the loops that are looked into. A longer one is taken to mix its rows."""


def is_mean_over_rows(
    loss: Function, model: Tree, opt: OptimiserState, read: Callable[[range], Tree], rows: int
) -> bool:
    """Try ``loss`` on some of the ``rows`` that ``read`` gives, and leave no trace of it."""

    def undivided(*args: Tree) -> Tree:
        with Weighing(next(reversed(open_tapes()), None), divides=False):
            return loss(*args)

    def measured(part: range, f: Function = undivided) -> list[Array]:
        found = differentiate(f, model, unpacked(read(part)), opt)
        return [np.asarray(fetched(x)) for x in (found.loss, *found.grads)]

    def reported(part: range) -> list[Array]:
        means, batch = Means(), read(part)
        means.add(call_clearly(weighed_call, loss, model, *unpacked(batch)), batch)
        return [np.float32(sum(sums[::2]) / len(part)) for sums in means.sums.values()]

    def written(part: range) -> list[Array]:
        with Trial():
            measured(part, loss)
            return [np.array(fetched(buffer.value)) for buffer in buffers]

    whole, rows = rows, min(rows, _ROWS)
    held = (leaf for _, leaf, owner in walk(model) if not isinstance(owner, BatchNorm))
    buffers = [leaf for leaf in held if isinstance(leaf, Buffer)]
    # A loss that fails on a few rows is no mean of theirs. If it is at fault, the step will say so.
    with Trial(), suppress(Exception):
        if buffers and not _buffers_merge(written, rows):
            return False
        with evaluating():
            return (
                _parts_add_up(measured, rows, _value_and_gradient)
                and _parts_add_up(reported, whole, np.abs)
                and not _depends_on_totals(undivided, model, read(range(rows)), rows)
            )
    return False


def _parts(rows: int) -> list[range]:
    edges = [*range(0, rows - 1, max(2, rows // 3)), rows] if rows > 3 else range(rows + 1)
    return list(starmap(range, pairwise(edges)))


def _buffers_merge(written: Callable[[range], list[Array]], rows: int) -> bool:
    """Tell whether averaging floats, and taking any rank's integers, gives the whole's buffers."""
    weights = list(map(len, _parts(rows)))
    for whole, *parts in zip(written(range(rows)), *map(written, _parts(rows)), strict=True):
        if kind_of(whole.dtype) in "fc":
            tolerance = max(np.finfo(whole.dtype).eps ** 0.5, 1e-4) * np.abs(whole).max(initial=0)
            if np.any(np.abs(np.average(parts, 0, weights) - whole) > tolerance):
                return False
        elif not all(np.array_equal(part, whole) for part in parts):
            return False
    return True


def _parts_add_up(measured: Callable[[range], list[Array]], rows: int, norms: Function) -> bool:
    """Compare by ``norms``. A loss that draws noise need agree only on average."""
    total: list[Array] = []
    squares = 0.0
    for trial in range(_TRIALS):
        errors = whole = measured(range(rows))
        for part in _parts(rows):
            errors = [e - len(part) / rows * x for e, x in zip(errors, measured(part), strict=True)]
        rounding = max(float(np.finfo(x.dtype).eps) for x in whole)
        allowed = max(rounding**0.5, 1e-3) * norms(whole) + 100 * rounding
        if trial == 0 and not (norms(errors) > allowed).any():
            return True
        total = [t + e for t, e in zip(total, errors, strict=True)] if total else errors
        squares += norms(errors) ** 2
    bias = norms(total) / _TRIALS
    standard_error = np.sqrt(np.abs(squares / _TRIALS - bias**2) / (_TRIALS - 1))
    return not (bias > allowed + 8 * standard_error).any()


def _value_and_gradient(measurement: list[Array]) -> Array:
    """Return the size of the value, and that of the gradient."""
    squares = [np.sum(np.square(np.abs(x), dtype=float)) for x in measurement]
    return np.sqrt([squares[0], sum(squares[1:])])


class _Whole(Recording):
    """A recording that no read cuts, and whose loops are written out to show what they mix."""

    value_of = Recording.peek

    def apply(self, primitive: Primitive, args: Operands) -> Array:
        if type(scan := primitive) is Scan and scan.laps(args) * len(scan.body.steps) <= _LONGEST:
            return scan.unrolled(*args)
        return super().apply(primitive, args)


def _depends_on_totals(loss: Function, model: Tree, batch: Tree, rows: int) -> bool:
    """Tell whether the loss does more with a total over the rows than to scale it and add it up."""
    with _Whole({}, PlanCache().run, is_read_only=True) as recording, trusting_lengths():
        model, batch = Mirror(recording, (model, batch)).arguments
        inputs = [getattr(x, "indices", x).node for _, x, _ in walk(batch) if isinstance(x, Box)]
        result = loss_in(call_clearly(loss, model, *unpacked(batch)))
        read, nodes = _last_of(recording.peeked), ancestors([result.node, *recording.peeked])
        recording.boxes.clear()
    by_row = {node for node in inputs if node.shape[:1] == (rows,)}
    totals: set[Node] = set()
    of_data_alone = set(inputs)
    for node in nodes:
        if node.args and all(arg in of_data_alone or arg.weak for arg in node.args):
            of_data_alone.add(node)
        if summed := [i for i, arg in enumerate(node.args) if arg in totals]:
            if not by_row.isdisjoint(node.args) or not is_linear(node.primitive, summed):
                return True
            totals.add(node)
        elif not by_row.isdisjoint(node.args):
            picks = isinstance(node.primitive, Slice) and node.args[0].shape[0] == rows
            if prod(node.shape) % rows == 0 and not (picks and node.shape[:1] != (rows,)):
                by_row.add(node)
            elif not isinstance(node.primitive, View):
                totals.add(node)
    # Python has read the data or a mask, as for y[mask], and the graph does not show what for.
    return any(n in of_data_alone or n.dtype == bool for n in (by_row | totals).intersection(read))


def _last_of(nodes: Collection[Node]) -> set[Node]:
    return set(nodes).difference(*(node.args for node in nodes))
