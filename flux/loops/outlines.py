"""Primitives that hold a body, with its sizes set apart so that they may vary as any others do."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from flux.core.sized import Sized
from flux.loops.body import Body, Step


class _Blank(NamedTuple):
    """A primitive but for its sizes."""

    kind: type[Sized]
    settings: tuple[tuple[str, Any], ...]

    def filled(self, sizes: Iterator[Any]) -> Sized:
        return self.kind(
            *(next(sizes) if name in self.kind.sized else x for name, x in self.settings)
        )


class WithBody(Sized):
    """Make one with ``of``."""

    __slots__ = ("body",)
    sized = ("sizes",)

    outline: Body
    """The body with a blank for each primitive that holds sizes."""
    sizes: tuple[Any, ...]

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        sizes = iter(self.sizes)
        steps = (
            Step(p.filled(sizes) if isinstance(p, _Blank) else p, slots)
            for p, slots in self.outline.steps
        )
        self.body: Body = self.outline._replace(steps=tuple(steps))

    @classmethod
    @functools.lru_cache(maxsize=1024)
    def of(cls, body: Body, *others: Any) -> Self:
        sizes, steps = [], []
        for primitive, slots in body.steps:
            blank: Any = primitive
            if isinstance(primitive, Sized):
                settings = vars(primitive).items()
                sizes += [x for name, x in settings if name in primitive.sized]
                rest = ((name, None if name in primitive.sized else x) for name, x in settings)
                blank = _Blank(type(primitive), tuple(rest))
            steps.append(Step(blank, slots))
        return cls(body._replace(steps=tuple(steps)), tuple(sizes), *others)
