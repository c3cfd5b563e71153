"""What a device reports of one step of a plan, for ``profile``."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from flux.compiler.graph import Node
from flux.compiler.kernels import distinct_elements
from flux.compiler.program import Launch, Loop, MatrixProduct, Ref, Step
from flux.core.sizes import present


class Timing(NamedTuple):
    name: str
    node: Node | None
    """What the step is chiefly there to compute."""
    seconds: float
    flops: int
    """In matrix products."""
    nbytes: int
    """Read and written."""

    @staticmethod
    def of(steps: Sequence[Step], seconds: float) -> "Timing":
        """Describe the time that ``steps`` took together."""
        heaviest = max(steps, key=lambda step: (_flops(step), _traffic(step)))
        flops, nbytes = sum(map(_flops, steps)), sum(map(_traffic, steps))
        name = heaviest.name + (f" and {len(steps) - 1} more" if steps[1:] else "")
        return Timing(name, heaviest.node, seconds, flops, nbytes)

    @staticmethod
    def of_loop(loop: Loop, lap: Sequence["Timing"], seconds: float) -> "Timing":
        flops, nbytes = sum(step.flops for step in lap), sum(step.nbytes for step in lap)
        name = f"{loop.name}, {len(lap)} kernels each"
        return Timing(name, loop.node, seconds, *present((loop.laps * flops, loop.laps * nbytes)))


def bytes_in(refs: Sequence[Ref]) -> int:
    return sum(ref.dtype.itemsize * distinct_elements(ref.layout) for ref in refs)


def _flops(step: Step) -> int:
    if isinstance(step, MatrixProduct):
        a, _, out = (ref.layout.shape for ref in step.refs)
        return 2 * math.prod(out) * a[-1]
    product = step.kernel.product if isinstance(step, Launch) else None
    return 2 * product.stacks * product.rows * product.depth * product.columns if product else 0


def _traffic(step: Step) -> int:
    return step.kernel.traffic() if isinstance(step, Launch) else bytes_in(step.refs)
