"""The operators of SciPy's sparse matrices, for an operand of ours.

They have no hook, and convert any operand to a NumPy array. So they are wrapped, and for every
other operand do as before.
"""

import functools
import operator
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from flux.core.box import Box
from flux.numpy_api.sparse import Sparse, as_sparse

Operation = Callable[[Any, Any], Any]


def install(sparse: ModuleType) -> None:
    kinds = [x for x in vars(sparse).values() if isinstance(x, type) and hasattr(x, "tocoo")]
    for owner in {base for kind in kinds for base in kind.__mro__}:
        for name in vars(owner).keys() & _OPERATIONS.keys():
            setattr(owner, name, wrapped(vars(owner)[name], _OPERATIONS[name]))


def wrapped(method: Callable[..., Any], operation: Operation) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], Box | Sparse):
            return operation(self, args[0])
        return method(self, *args, **kwargs)

    return call


def _star(matrix: Any, other: Any) -> Any:
    ours = as_sparse(matrix)
    return ours @ other if _is_product(matrix, other) else ours.multiply(other)


def _reflected_star(matrix: Any, other: Any) -> Any:
    return other @ as_sparse(matrix) if _is_product(matrix, other) else _star(matrix, other)


def _is_product(matrix: Any, other: Any) -> bool:
    """For the older ``spmatrix``, ``*`` is the matrix product."""
    return bool(other.ndim) and isinstance(matrix, sys.modules["scipy.sparse"].spmatrix)


def _as_ours(operation: Operation) -> Operation:
    return lambda matrix, other: operation(as_sparse(matrix), other)


_OPERATIONS: dict[str, Operation] = {
    "__matmul__": _as_ours(operator.matmul),
    "dot": _as_ours(lambda matrix, other: matrix @ other if other.ndim else matrix * other),
    "__rmatmul__": _as_ours(Sparse.__rmatmul__),
    "__mul__": _star,
    "__rmul__": _reflected_star,
    "multiply": _as_ours(Sparse.multiply),
    "__add__": _as_ours(operator.add),
    "__radd__": _as_ours(operator.add),
    "__sub__": _as_ours(operator.sub),
    "__rsub__": _as_ours(Sparse.__rsub__),
    "__truediv__": _as_ours(operator.truediv),
}
