"""Ranges whose start, length or step may be a ``Size``, which Python's own ``range`` would pin."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from flux.core.sizes import HasSizes, Size


@dataclass(frozen=True, eq=False)
class _VaryingRange(HasSizes):
    start: Any
    length: Any
    step: Any

    @property
    def stop(self) -> Any:
        return self.start + self.length * self.step

    def with_sizes(self, f: Callable[[Any], Any]) -> "Span":
        return span_from(f(self.start), f(self.length), f(self.step))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SPANS):
            return False
        return bool((self.step, self.start, self.length) == (other.step, other.start, count(other)))

    def __hash__(self) -> int:
        return hash((self.start, self.length, self.step))

    def __bool__(self) -> bool:
        return bool(self.length)

    def __contains__(self, i: Any) -> bool:
        return bool((i - self.start) % self.step == 0 and 0 <= self.index(i) < self.length)

    def index(self, i: Any) -> Any:
        return (i - self.start) // self.step

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, slice):
            return self.start + (key if key >= 0 else key + self.length) * self.step
        picked = sliced(key, self.length)
        return span_from(
            self.start + picked.start * self.step, count(picked), picked.step * self.step
        )

    def __len__(self) -> int:
        return int(self.length)

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.start, self.stop, self.step))


Span: TypeAlias = range | _VaryingRange
SPANS = range, _VaryingRange


def span_from(start: Any, length: Any, step: Any = 1) -> Span:
    if Size in (type(start), type(length), type(step)):
        return _VaryingRange(start, length, step)
    return range(start, start + length * step, step)


def span(start: Any, stop: Any, step: Any = 1) -> Span:
    """As ``range``."""
    if Size not in (type(start), type(stop), type(step)):
        return range(start, stop, step)
    length = -((start - stop) // step)
    return span_from(start, length if length >= 0 else 0, step)


def count(entries: Span) -> Any:
    """As ``len``."""
    return len(entries) if isinstance(entries, range) else entries.length


def sliced(key: slice, size: Any) -> Span:
    """Return the positions that ``key`` picks from an axis."""
    if Size not in (type(size), type(key.start), type(key.stop), type(key.step)):
        picks = range(*key.indices(size))
        # Equal ranges are one primitive, which must not keep the step of whichever came first.
        return picks if len(picks) > 1 else range(picks[0], picks[0] + 1) if picks else range(0)
    step = 1 if key.step is None else key.step if type(key.step) is Size else int(key.step)
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def bound(given: Any, default: Any) -> Any:
        if given is None:
            return default
        return max(given + size, low) if given < 0 else min(given, high)

    first, last = (low, high) if step > 0 else (high, low)
    return span(bound(key.start, first), bound(key.stop, last), step)
