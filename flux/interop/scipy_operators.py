"""SciPy's ``LinearOperator``, whose products would convert an operand of ours to a NumPy array.

Its own functions get that operand instead, so they differentiate as any others do.
"""

from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from flux.interop.scipy_sparse import wrapped
from flux.tree.leaves import Array


def install(linalg: ModuleType) -> None:
    kind, of_matrix = linalg.LinearOperator, type(linalg.aslinearoperator(np.eye(1)))
    for name in "matvec", "matmat", "rmatvec", "rmatmat":
        setattr(kind, name, wrapped(getattr(kind, name), partial(_product, name)))
    kind.dot = wrapped(kind.dot, lambda own, x: own.matvec(x) if x.ndim == 1 else own.matmat(x))
    of_matrix._matmat = wrapped(of_matrix._matmat, lambda own, x: own.A @ x)


def _product(name: str, operator: Any, x: Array) -> Array:
    height, depth = operator.shape[:: -1 if name.startswith("r") else 1]
    if x.ndim not in (1, 2) or x.shape[0] != depth:
        raise ValueError(f"dimension mismatch: {operator!r} cannot multiply shape {x.shape}")
    try:
        y = getattr(operator, f"_{name}")(x)
    except TypeError as error:
        error.add_note("For flux, a LinearOperator must be written in NumPy and sparse products.")
        raise
    return np.reshape(y, (height, *x.shape[1:]))
