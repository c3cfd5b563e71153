"""Finding the loops among a program's steps, which stay in one flat list for every pass."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from flux.compiler.program import EndLoop, Home, Loop, Storage

T = TypeVar("T")


def outermost(steps: Sequence[Any]) -> Iterator[range]:
    """Yield the position of each step outside the loops, and the positions of each whole loop."""
    depth = start = 0
    for position, step in enumerate(steps):
        depth += isinstance(step, Loop) - isinstance(step, EndLoop)
        if not depth:
            yield range(start, position + 1)
            start = position + 1


def listing(
    steps: Sequence[Any], source_of: Callable[[Any], str | None]
) -> list[tuple[str, str | None]]:
    """Return the name and source of each step. That of a loop's start or end is empty."""
    return [(s.name, "" if isinstance(s, Loop | EndLoop) else source_of(s)) for s in steps]


def earliest_places(steps: Sequence[Any], reads: Sequence[Storage | None]) -> list[int]:
    """Return how early each step could read a storage: before the loops that do not change it."""
    born: dict[Storage, int] = {}
    starts: list[int] = []
    found = []
    for position, (step, storage) in enumerate(zip(steps, reads, strict=True)):
        since = -1 if storage is None or storage.home is Home.INPUT else born.get(storage, position)
        found.append(next((start for start in starts if start > since), position))
        if isinstance(step, Loop):
            starts.append(position)
            born |= {cursor.storage: position for cursor in step.cursors}
        elif isinstance(step, EndLoop):
            starts.pop()
        for ref in step.refs:
            born.setdefault(ref.storage, position)
    return found


def with_lifetimes(steps: Sequence[T]) -> list[T]:
    """Let each ``EndLoop`` name all that its loop uses from before, so that no lap reuses that."""
    result: list[Any] = [*steps]
    first_use: dict[Storage, int] = {}
    starts = []
    for position, step in enumerate(result):
        if isinstance(step, Loop):
            starts.append(position)
        elif isinstance(step, EndLoop):
            start = starts.pop()
            refs = {ref.storage: ref for each in result[start:position] for ref in each.refs}
            older = (ref for storage, ref in refs.items() if first_use[storage] <= start)
            result[position] = step._replace(refs=tuple(older))
        for ref in step.refs:
            first_use.setdefault(ref.storage, position)
    return result
