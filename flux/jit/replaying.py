"""Adding again what a function recorded for the same shapes, in place of calling it."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from flux.compiler.builder import RecordedArray
from flux.compiler.graph import Node
from flux.compiler.recording import Recording
from flux.compiler.varying import Binding
from flux.indexing.write_log import settled
from flux.tree.flattening import Flattened
from flux.tree.leaves import Tree

_MOST_REPLAYS = 256
_MOST_BYTES = 2**17
"""Of the constants that one keeps, such as masks. Beside a call with more, Python costs little."""


class _Replay(NamedTuple):
    logs: list[list[Any]]
    sizes: Binding
    result: Flattened
    """With ``None`` for each of the ``outputs``."""
    outputs: list[Node]


def replayed(recording: Recording, key: Hashable, f: Callable[[], Tree]) -> Tree:
    """Return ``f()``, the first thing recorded. ``key`` decides all that it does, unless it reads.

    Unlike ``memoised``, it shows ``f`` no ``Size``, so code that pins one costs no more plans.
    """
    sizes, replays = recording.variables(), recording.table.setdefault(_Replay, {})
    logs: list[list[Any]] = [recording.nodes, recording.checks, recording.numbers, recording.arrays]
    replay = replays.get(key := (key, sizes))
    if replay is not None and all(v.admits(n) for v, n in replay.sizes.values.items()):
        for log, added in zip(logs, replay.logs, strict=True):
            log += added
        sizes.restore(replay.sizes)
        return replay.result.rebuilt(map(recording.box, replay.outputs))

    starts, result = list(map(len, logs)), Flattened(f())
    added = [log[start:] for log, start in zip(logs, starts, strict=True)]
    are_recorded = all(type(settled(leaf)) is RecordedArray for leaf in result.leaves)
    if recording.has_read or not are_recorded or sum(x.nbytes for x in added[-1]) > _MOST_BYTES:
        return result.tree
    if len(replays) >= _MOST_REPLAYS:
        replays.clear()
    outputs = recording.nodes_of(result.leaves)
    blank = Flattened(result.rebuilt([None] * len(outputs)))
    replays[key] = _Replay(added, sizes.saved(), blank, outputs)
    return blank.rebuilt(map(recording.box, outputs))
