"""The primitive of a loop that ends on a condition, and its rules. Each is such a loop again."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from flux.core.box import create
from flux.core.primitive import Operands, Typed, repeated
from flux.core.sizes import present
from flux.loops.body import Body, Type
from flux.loops.derivative import Source, derived, zeros_of
from flux.loops.primitive import Scan, loop
from flux.loops.staging import staged
from flux.loops.tracing import BodyTrace
from flux.ops.checks import INDEX
from flux.ops.elementwise import stop_gradient, where
from flux.ops.gathering import Gather, gather
from flux.ops.rows import SetDistinctRows
from flux.ops.shapes import Iota, broadcast, move_axes, reshape
from flux.system.interrupts import is_insistent
from flux.tracker.vmap import Batch
from flux.tree.leaves import Array

_BLOCK_BYTES = 2**22
_FEWEST_LAPS, _MOST_LAPS = 16, 256
"""In a block, all of whose laps a gradient keeps at once."""
_CHECKPOINTS = 20
"""They suffice for a million blocks."""


class While(Scan):
    """Runs ``body`` for as long as its first carried input is true. It has no scanned operands.

    If it stops after ``most`` laps at the latest, it may have stacks of so many rows. Those of laps
    that did not run hold anything.
    """

    __slots__ = ()

    most: int = 0
    is_harmless: bool = False
    """Whether one lap too many would fail no check, and have a finite derivative."""

    def __repr__(self) -> str:
        return f"While({len(self.body.steps)} steps)"

    def laps(self, args: Sequence[Typed]) -> int:
        return self.most

    def with_body(self, body: Body) -> "While":
        return While.of(body, False, self.most, self.is_harmless)

    def pruned(self, results: Collection[int]) -> tuple[Body, list[int], list[int]]:
        return self.body.pruned({0, *results})

    def _order(self, types: Sequence[Type]) -> Iterable[int]:
        return range(self.most) if self.most else count()

    def _goes_on(self, carries: Operands) -> bool:
        if is_insistent():
            raise KeyboardInterrupt
        return bool(carries[0])

    def keeping(self, wanted: tuple[int, ...], args: Operands) -> "While":
        return self  # there is no telling how much that would be

    def vjp_all(
        self, wanted: tuple[int, ...], grads: dict[int, Array], outs: Operands, args: Operands
    ) -> dict[int, Any]:
        body, types = self.body, tuple(map(Type.of, args))
        if (backward := derived(body, types, wanted, tuple(sorted(grads)), _kept(body))) is None:
            return {}
        outputs = *body.outputs[: body.carried], *backward.stacks()
        stacking = body._replace(outputs=outputs)
        forward, inputs, _ = stacking.pruned({0, *range(body.carried, len(outputs))})
        arrays: dict[str, Any] = {"operand": args, "gradient": grads}
        operands = [args[i] for i in inputs]
        for x in backward.operands:
            if type(x) is not Source:
                operands.append(zeros_of(x, next(iter(grads.values()))) if type(x) is Type else x)
            elif x.kind != "stack":
                operands.append(arrays[x.kind][x.position])
        results = staged(_rewound, (self.with_body(forward), backward.body), operands)
        terms = backward.terms.items()
        return {i: results[term.args[0].position] for i, own in terms for term in own}

    def _batched(self, mapped: Sequence[bool], size: int, args: Operands) -> Sequence[Array]:
        """Go on until the last example ends. Meanwhile the others keep their carries."""
        body = self.body
        if 0 not in body.influenced(i for i in range(len(args)) if mapped[i]):
            return super()._batched(mapped, size, args)
        carries, _, fixed = body.parted(args)
        carries = [x if m else repeated(x, size) for x, m in zip(carries, mapped, strict=False)]
        own = [i for i in range(len(args)) if i < body.carried or mapped[i]]

        def lap(carries: list[Array], _: list[Array]) -> tuple[list[Array], list[Array]]:
            batch, running, inputs = Batch(size), carries[1], [*carries[1:], *fixed]
            stand_in = None if self.is_harmless else _StandIn(body, batch, running, inputs, own)
            for i in own:
                inputs[i] = batch.box(stand_in.input(i) if stand_in else inputs[i])
            found = body.replay(inputs, running, stand_in.step if stand_in else None)
            outputs = [*map(batch.stacked, found)]
            new = [*map(partial(_for_each, running), outputs, carries[1:])]
            return [np.any(new[0]), *new], outputs[body.carried :]

        (_, *lasts), stacks = loop(lap, [np.any(carries[0]), *carries], [], self.with_body)
        return [*lasts, *(move_axes(x, (1,), 0) for x in stacks)]


def repeat(
    lap: Callable[[list[Array]], Sequence[Array]],
    carries: Operands,
    most: int = 0,
    is_harmless: bool = False,
) -> list[Array]:
    """Repeat a function of the library's own, while the first of its carries holds.

    It returns the next carries and then any rows to stack. So does this, for the whole loop.
    """
    with BodyTrace() as trace:
        body, operands = trace.finish(lap([*map(trace.carry, carries)]))
    return [*While.of(body, False, most, is_harmless)(*operands).parts]


class _StandIn:
    """Lets an example that has ended repeat the work of one that has not.

    Its own next lap might index out of range, or put NaN into the gradient of a shared weight.
    """

    def __init__(
        self, body: Body, batch: Batch, running: Array, inputs: Operands, mapped: Collection[int]
    ) -> None:
        self.body, self.batch, self.running, self.inputs = body, batch, running, [*inputs]
        examples = create(running, Iota(running.shape))
        self.chosen = np.max(where(running, examples, 0))
        self.examples = batch.box(where(running, examples, self.chosen))
        # A table that is only looked up in would take longer to copy than a lap takes.
        read = {x for step in body.steps for x in step.args[isinstance(step.primitive, Gather) :]}
        self.tables = {i for i in mapped if i >= body.carried} - read - {*body.outputs}

    def input(self, i: int) -> Array:
        x = self.inputs[i]
        if i in self.tables:
            return x
        return _for_each(self.running, x, stop_gradient(gather(x, self.chosen)))

    def step(self, slot: int) -> Callable[..., Array]:
        primitive, args = self.body.steps[slot - self.body.inputs]
        if args and args[0] in self.tables:
            return lambda _, *indices: gather(self.inputs[args[0]], self.examples, *indices)
        return primitive


def _for_each(flags: Array, a: Array, b: Array) -> Array:
    return where(reshape(flags, (*flags.shape, *[1] * (a.ndim - 1))), a, b)


def _kept(body: Body) -> tuple[int, ...]:
    """List what a gradient may keep of a lap: its carries, and what was detached, like a choice."""
    detached = (slot for slot, step in body.numbered() if step.primitive is stop_gradient)
    return *range(body.carried), *detached


def _rewound(forward: While, backward: Body, operands: Operands) -> Operands:
    """Return the last carries of ``backward``, which reads the stacks of ``forward``.

    The loop runs again, a block of laps at a time, and the last block is undone first. The way to
    block ``n`` leaves a checkpoint for each 1 in the binary digits of ``n``. So memory is constant,
    and for ``n`` blocks each runs about ``1 + log2(n) / 2`` times.
    """
    body = forward.body
    starts, _, fixed = body.parted(operands[: body.inputs])
    grads, others = (rest := operands[body.inputs :])[: backward.carried], rest[backward.carried :]
    given = backward.scanned - len(body.stacked)
    types = body.types([*map(Type.of, (*starts, *fixed))])
    most = forward.most or _block_length([types[slot] for slot in body.stacked])
    zero = np.zeros((), INDEX)

    def advance(carries: list[Array]) -> Operands:
        outputs = body.replay([*carries[:-1], *fixed], carries[0])
        return [*outputs[: body.carried], carries[-1] + 1, *outputs[body.carried :]]

    def run_block(starts: Operands) -> tuple[Operands, Array, Operands]:
        results = repeat(advance, [*starts, zero], most, forward.is_harmless)
        return results[: body.carried], results[body.carried], results[body.carried + 1 :]

    def undo(laps: Array, stacks: Operands, grads: Operands) -> Operands:
        def retreat(carries: list[Array]) -> Operands:
            lap = carries[1] - 1
            rows = [gather(x, lap) for x in (*stacks, *others[:given])]
            return [lap > 0, lap, *backward.replay([*carries[2:], *rows, *others[given:]], lap)]

        return repeat(retreat, [laps > 0, laps, *grads])[2:]

    if forward.most:
        return undo(*run_block(starts)[1:], grads)

    def visit(carries: list[Array]) -> Operands:
        _, block, wanted, *rest = carries
        saved, grads = rest[: body.carried], rest[body.carried :]
        ends, laps, stacks = run_block([gather(x, _ones_in(block)) for x in saved])
        turns = (block == wanted) | ~ends[0]
        place = reshape(where(turns, _CHECKPOINTS, _ones_in(block + 1)), (1,))
        return [
            ~turns | (block > 0),
            where(turns, block & (block - 1), block + 1),
            where(turns, block - 1, wanted),
            *map(partial(_with_row, place), saved, ends),
            *undo(where(turns, laps, 0), stacks, grads),
        ]

    saved = [broadcast(x, (_CHECKPOINTS + 1, *x.shape)) for x in starts]  # the last row is a spare
    return repeat(visit, [starts[0], zero, np.array(-1, INDEX), *saved, *grads])[3 + len(saved) :]


def _block_length(rows: Sequence[Type]) -> int:
    nbytes = sum(math.prod(present(x.shape)) * x.dtype.itemsize for x in rows)
    return min(
        max(1 << (_BLOCK_BYTES // max(nbytes, 1)).bit_length() >> 1, _FEWEST_LAPS), _MOST_LAPS
    )


def _ones_in(n: Array) -> Array:
    return np.sum((n & 2 ** np.arange(_CHECKPOINTS)) != 0)


def _with_row(place: Array, table: Array, row: Array) -> Array:
    return SetDistinctRows(tuple(range(table.ndim)))(table, reshape(row, (1, *row.shape)), place)
