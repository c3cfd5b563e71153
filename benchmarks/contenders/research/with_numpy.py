"""Plain NumPy, which is timed on the forward pass alone."""

from typing import Any

import numpy as np
import problems
from problems import Batch

from contenders import Entry, Job

NUDGE = 1e-30


def scalar_loops(problem: problems.ScalarLoops, batches: list[Batch], _: Entry) -> Job:
    def arrays(result: tuple[Any, np.ndarray]) -> list[Any]:
        """Untimed, the gradient by complex steps, to check the others'."""
        value, x = result
        nudges = 1j * NUDGE * np.eye(x.size).reshape(-1, *x.shape)
        return [value, [problem.program(x + nudge).imag / NUDGE for nudge in nudges]]

    return Job(lambda x: (problem.program(x), x), batches, arrays)
