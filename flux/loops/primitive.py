"""The primitive of a loop, and its rules. Each of them is a loop again."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from flux.core.box import Box
from flux.core.joint import Joint, Results
from flux.core.primitive import Operands, Tangents, Typed, repeated, total
from flux.core.services import services
from flux.loops.body import Body, Type
from flux.loops.custom import RecordedRule
from flux.loops.derivative import (
    Source,
    derived,
    read_by_gradient,
    tracked_slots,
    worth_keeping,
    zeros_of,
)
from flux.loops.outlines import WithBody
from flux.loops.staging import staged
from flux.loops.tracing import BodyTrace
from flux.ops.gathering import Rows, ScatterAdd
from flux.ops.shapes import Slice, along, move_axes
from flux.tracker.debug_nans import debugging
from flux.tracker.forward import Forward, with_tangents
from flux.tracker.tape import Tape
from flux.tracker.vmap import Batch
from flux.tree.leaves import Array, is_array

Lap = Callable[[list[Array], list[Array]], tuple[Sequence[Array], Sequence[Array]]]
"""Takes the carried arrays and this lap's rows; returns the next carried ones and the outputs."""

_MOST_KEPT = 1024
_kept: dict[Hashable, list[int]] = {}


class Scan(Joint, WithBody):
    """Runs ``body`` once for each row of its scanned operands, of which it has at least one.

    Its operands are those of the body's inputs. Its results are the last value of each carried
    input, and then the stacks. In ``reverse`` it takes the last row first, and stacks likewise.
    """

    __slots__ = ("is_check", "may_refuse")

    reverse: bool = False

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.is_check = bool(self.body.checks())
        steps = [step.primitive for step in self.body.steps]
        self.may_refuse = any(step.may_refuse or isinstance(step, RecordedRule) for step in steps)

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.body.outputs)

    def __repr__(self) -> str:
        return f"Scan({len(self.body.steps)} steps)"

    def laps(self, args: Sequence[Typed]) -> int:
        return args[self.body.carried].shape[0]

    def with_body(self, body: Body) -> "Scan":
        return Scan.of(body, self.reverse)

    def pruned(self, results: Collection[int]) -> tuple[Body, list[int], list[int]]:
        return self.body.pruned(results)

    def lap_types(self, args: Sequence[Typed]) -> tuple[Type, ...]:
        """Return the types of the body's inputs."""
        types = [x if type(x) is Type else Type(x.shape, x.dtype, x.weak) for x in args]
        for i in range(self.body.carried, self.body.carried + self.body.scanned):
            types[i] = types[i].row
        return tuple(types)

    def infer_all(self, *args: Typed) -> Sequence[Typed]:
        body, laps = self.body, self.laps(args)
        types = body.types(self.lap_types(args))
        stacks = (Type((laps, *types[slot].shape), types[slot].dtype) for slot in body.stacked)
        return [*types[: body.carried], *stacks]

    def __call__(self, *args: Array) -> Results:
        if debugging() is not None:
            return self.unrolled(*args)  # so that each operation is watched
        boxes = [arg for arg in args if isinstance(arg, Box)]
        if not boxes:
            return services.run_loop(self, args) or self.value(*args)
        trace, scan = max([box.trace_ for box in boxes], key=attrgetter("level")), self
        if isinstance(trace, Forward):
            if (results := self._with_duals(trace, args)) is not None:
                return results
        elif isinstance(trace, Tape) or (trace.is_lazy and not isinstance(trace, BodyTrace)):
            wanted = [i for i, x in enumerate(args) if isinstance(x, Box) and x.trace_ is trace]
            if wanted := [i for i in wanted if args[i].differentiated()]:
                scan = self.keeping(tuple(wanted), args)
        return Results(Joint.__call__(scan, *args).parts[: self.count])

    @np.errstate(all="ignore")  # as in a kernel
    def value(self, *args: Array) -> Results:
        body, types = self.body, _types_of(args)
        carries, scanned, fixed = body.parted(args)
        stacks = [np.empty(x.shape, x.dtype) for x in self.infer_all(*types)[body.carried :]]
        for lap in self._order(types):
            if not self._goes_on(carries):
                break
            outputs = body.evaluate([*carries, *[x[lap] for x in scanned], *fixed])
            carries = outputs[: body.carried]
            for stack, row in zip(stacks, outputs[body.carried :], strict=True):
                stack[lap] = row
        return Results([*(np.array(x, order="C") for x in carries), *stacks])

    def unrolled(self, *args: Array) -> Results:
        """Apply the steps of every lap in turn, where there is no way to repeat them."""
        body, types = self.body, _types_of(args)
        carries, scanned, fixed = body.parted(args)
        like, laps = next((x for x in args if isinstance(x, Box)), None), []
        for lap in self._order(types):
            if not self._goes_on(carries):
                break
            rows = [Slice(along(x.shape, 0, lap))(x) for x in scanned]
            outputs = body.replay([*carries, *rows, *fixed], like)
            carries = outputs[: body.carried]
            laps.append(outputs[body.carried :])
        laps += laps[-1:] * (self.laps(types) - len(laps))  # if it stopped early
        columns = zip(*(laps[::-1] if self.reverse else laps), strict=True)
        empty = (zeros_of(x, like) for x in self.infer_all(*types)[body.carried :])
        return Results([*carries, *(map(np.stack, columns) if laps else empty)])

    def _order(self, types: Sequence[Type]) -> Iterable[int]:
        return range(self.laps(types))[:: -1 if self.reverse else 1]

    def _goes_on(self, carries: Operands) -> bool:
        return True

    def keeping(self, wanted: tuple[int, ...], args: Operands) -> "Scan":
        """Return the loop that also stacks what the gradients of ``wanted`` operands will read."""
        # Sizes make no difference to that, and should a slot be missing, the loop only runs again.
        key = self.outline, wanted, *[getattr(x, "dtype", None) for x in args]
        if (slots := _kept.get(key)) is None:
            if len(_kept) > _MOST_KEPT:
                _kept.clear()
            slots = _kept[key] = read_by_gradient(
                self.body, self.lap_types(_types_of(args)), wanted
            )
        return self.also_stacking(slots)

    def also_stacking(self, slots: Sequence[int]) -> "Scan":
        missing = sorted({*slots} - {*self.body.stacked})
        outputs = *self.body.outputs, *missing
        return Scan(self.outline._replace(outputs=outputs), self.sizes, self.reverse)

    def vjp_all(
        self, wanted: tuple[int, ...], grads: dict[int, Array], outs: Operands, args: Operands
    ) -> dict[int, Any]:
        body, types = self.body, self.lap_types(_types_of(args))
        kept = tuple(slot for slot in worth_keeping(body, types) if slot in body.stacked)
        if (backward := derived(body, types, wanted, tuple(sorted(grads)), kept)) is None:
            return {}
        if (fuller := self.also_stacking(backward.stacks())) is not self:
            outs = fuller(*args).parts
        stacks = dict(zip(fuller.body.stacked, outs[body.carried :], strict=True))
        arrays: dict[str, Any] = {"operand": args, "stack": stacks, "gradient": grads}
        like = next(iter(grads.values()))

        def found(x: Any) -> Array:
            if type(x) is Source:
                return arrays[x.kind][x.position]
            return zeros_of(x, like) if type(x) is Type else x

        results = Scan.of(backward.body, not self.reverse)(*map(found, backward.operands)).parts
        arrays |= {"carry": results, "stacked": results[backward.body.carried :]}
        return {
            i: _added(args[i], [term.function(*map(found, term.args)) for term in terms])
            for i, terms in backward.terms.items()
        }

    def jvp(self, tangents: Tangents, out: Array, args: Operands) -> Results:
        return Results(self._with_tangents(tangents, args)[1])

    def _with_duals(self, trace: Forward, args: Operands) -> Results | None:
        """Spare a forward pass the loop for the values alone, if its tangents are all known."""
        own = {i: x for i, x in enumerate(args) if trace.owns(x)}
        tangents = {i: x.node.tangent for i, x in own.items() if x.node.tangent is not None}
        if not tangents or not all(map(is_array, tangents.values())):
            return None
        values, changes = self._with_tangents(
            tangents, [x.inner if i in own else x for i, x in enumerate(args)]
        )
        for k, change in enumerate(changes):
            if change is not None:
                values[k] = trace.watch(values[k], change)
        return Results(values)

    def _with_tangents(self, tangents: Tangents, args: Operands) -> tuple[list[Array], list[Array]]:
        """Return the results and their tangents, from one loop that carries both."""
        body, slots = self.body, [*range(self.body.carried), *self.body.stacked]
        moving = tracked_slots(body, self.lap_types(_types_of(args)), tuple(tangents))
        carries, scanned, fixed = body.parted(args)
        carried, rows_moved, fixed_moved = (
            [i for i in kind if i in moving] for kind in body.parted(range(len(args)))
        )
        moved = [*carried, *(k for k in range(body.carried, self.count) if slots[k] in moving)]
        like = next(iter(tangents.values()))

        def lap(own: list[Array], rows: list[Array]) -> tuple[list[Array], list[Array]]:
            inputs = [*own[: body.carried], *rows[: body.scanned], *fixed]
            changes = [*own[body.carried :], *rows[body.scanned :], *map(tangents.get, fixed_moved)]
            given = dict(zip([*carried, *rows_moved, *fixed_moved], changes, strict=True))
            like = (rows or own)[0]
            values, found = with_tangents(partial(body.replay, like=like), inputs, given)
            found = [
                zeros_of(Type.of(values[k]), like) if found[k] is None else found[k] for k in moved
            ]
            return (
                [*values[: body.carried], *found[: len(carried)]],
                [*values[body.carried :], *found[len(carried) :]],
            )

        firsts = [
            tangents[k] if k in tangents else zeros_of(Type.of(args[k]), like) for k in carried
        ]
        stacks = [*scanned, *map(tangents.get, rows_moved)]
        lasts, stacks = loop(lap, [*carries, *firsts], stacks, self.with_body)
        count = len(body.stacked)
        changes = dict(zip(moved, [*lasts[body.carried :], *stacks[count:]], strict=True))
        return [*lasts[: body.carried], *stacks[:count]], [*map(changes.get, range(self.count))]

    def batched(self, args: Operands, mapped: Sequence[bool], size: int) -> Results:
        return Results(staged(type(self)._batched, (self, tuple(mapped), size), args))

    def _batched(self, mapped: Sequence[bool], size: int, args: Operands) -> Sequence[Array]:
        body = self.body
        varying = body.influenced(i for i in range(len(args)) if mapped[i])
        carries, scanned, fixed = body.parted(args)
        carries = [
            repeated(x, size) if k in varying and not mapped[k] else x
            for k, x in enumerate(carries)
        ]
        scanned = [_swapped(x) if i in varying else x for i, x in enumerate(scanned, body.carried)]
        slots = [*range(body.carried), *body.stacked]

        def lap(carries: list[Array], rows: list[Array]) -> tuple[list[Array], list[Array]]:
            batch, inputs = Batch(size), enumerate([*carries, *rows, *fixed])
            boxes = [batch.box(x) if i in varying else x for i, x in inputs]
            outputs = body.replay(boxes, (rows or carries)[0])
            pairs = zip(slots, outputs, strict=True)
            outputs = [batch.stacked(x) if slot in varying else x for slot, x in pairs]
            return outputs[: body.carried], outputs[body.carried :]

        carries, stacks = loop(lap, carries, scanned, self.with_body)
        stacks = [
            _swapped(x) if s in varying else x for s, x in zip(body.stacked, stacks, strict=True)
        ]
        pairs = zip(slots, [*carries, *stacks], strict=True)
        return [x if slot in varying else repeated(x, size) for slot, x in pairs]


def loop(
    lap: Lap, carries: Operands, scanned: Operands, kind: Callable[[Body], Scan] = Scan.of
) -> tuple[list[Array], list[Array]]:
    """Scan a function of the library's own, whose carried arrays keep their types."""
    with BodyTrace() as trace:
        new, outputs = lap([*map(trace.carry, carries)], [*map(trace.row, scanned)])
        body, operands = trace.finish([*new, *outputs])
    results = kind(body)(*operands).parts
    return [*results[: body.carried]], [*results[body.carried :]]


def _types_of(args: Operands) -> list[Type]:
    return [*map(Type.of, args)]


def _swapped(x: Array) -> Array:
    return move_axes(x, (1,), 0)


def _added(operand: Array, terms: list[Any]) -> Any:
    """Add up the parts of a gradient. Rows that were looked up stay rows, if they are all of it."""
    if len(terms) == 1:
        return terms[0]
    scatter = ScatterAdd(operand.shape)
    return total(scatter(x.values, *x.indices) if isinstance(x, Rows) else x for x in terms)
