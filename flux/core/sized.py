"""The base of primitives whose settings hold sizes of their operands."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

from flux.core.primitive import Parametrised
from flux.core.sizes import HasSizes


class Sized(Parametrised, HasSizes):
    sized: ClassVar[tuple[str, ...]] = ("shape",)
    """The settings whose integers and ranges may become a ``Size``, if they are seen to change."""

    def with_sizes(self, f: Callable[[Any], Any]) -> Self:
        return type(self)(*[f(x) if name in self.sized else x for name, x in vars(self).items()])
