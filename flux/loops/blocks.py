"""Working on a block of rows at a time, so that only one block's intermediate values exist."""

from collections.abc import Callable
from typing import Any

import numpy as np

from flux.loops.scan import scan
from flux.ops.gathering import gather
from flux.ops.shapes import counted
from flux.tree.leaves import Array, Tree


def scan_blocks(
    f: Callable[[Tree, list[Array]], tuple[Tree, Array]], carry: Tree, xs: list[Array], size: int
) -> tuple[Tree, Array]:
    """Call ``carry, y = f(carry, blocks)`` on ``size`` rows of ``xs`` at a time. Join all ``y``.

    Rows lie along the last axis but one. The last block is filled up with repeats of the last row.
    A gradient keeps only the blocks, and computes the rest again.
    """
    count = xs[0].shape[-2]
    laps = (count + size - 1) // size
    rows = np.minimum(counted(xs[0], laps * size), count - 1).reshape(laps, 1, size)

    def block(carry: Tree, parts: list[Array]) -> tuple[Tree, Array]:
        carry, y = f(carry, [np.moveaxis(part, 0, -2) for part in parts])
        return carry, np.moveaxis(y, -2, 0)

    def lap(carry: Tree, parts: list[Array]) -> Any:
        return scan(block, carry, parts)  # of one lap, as a gradient keeps nothing of an inner loop

    carry, ys = scan(lap, carry, [gather(np.moveaxis(x, -2, 0), rows) for x in xs])
    return carry, np.moveaxis(ys.reshape(laps * size, *ys.shape[3:])[:count], 0, -2).copy()
