"""Matrix products in cuBLAS. It is called directly, as CuPy will not call it in a graph."""

import ctypes
from ctypes import c_double, c_float, c_int, c_longlong, c_size_t, c_void_p
from typing import Any, NamedTuple

import cupy
import numpy as np

from flux.compiler.program import MatrixProduct
from flux.errors import DeviceError
from flux.ops.shapes import Layout, Transpose

_WORKSPACE_BYTES = 32 * 2**20
"""What NVIDIA advises for its newest GPUs. With our own, cuBLAS allocates nothing in a graph."""

_AS_IS, _TRANSPOSED = 0, 1
_SINGLE, _DOUBLE = 0, 1
_IN_SINGLE, _IN_DOUBLE, _IN_BFLOAT16, _IN_TF32 = 68, 70, 75, 77
_ANY_ALGORITHM = -1
_ALLOCATION_FAILED = 3

_ONE_AND_ZERO: dict[int, Any] = {_SINGLE: (c_float * 2)(1, 0), _DOUBLE: (c_double * 2)(1, 0)}

_HEAD = [c_void_p, *[c_int] * 5, c_void_p]
_MATRIX, _STACK = [c_void_p, c_int, c_int], [c_void_p, c_int, c_int, c_longlong]
_SIGNATURES: dict[str, list[Any]] = {
    "cublasCreate_v2": [c_void_p],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasGemmEx": [*_HEAD, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX, c_int, c_int],
    "cublasGemmStridedBatchedEx": [*_HEAD, *_STACK, *_STACK, c_void_p, *_STACK, *[c_int] * 3],
}


class Matrices(NamedTuple):
    """A stack as cuBLAS sees it: columns that are dense, and ``leading`` elements apart."""

    operation: int
    leading: int
    stride: int

    @staticmethod
    def of(layout: Layout) -> "Matrices | None":
        (count, rows, columns), (stride, down, across), _ = layout
        for operation, length, others, step, leading in (
            (_AS_IS, rows, columns, down, across),
            (_TRANSPOSED, columns, rows, across, down),
        ):
            leading = leading if others > 1 else length
            if (step == 1 or length == 1) and length <= leading < 2**31 and stride >= 0:
                return Matrices(operation, leading, stride if count > 1 else 0)
        return None


class Gemm(NamedTuple):
    """One call. For a result that lies by rows, it is of the transposes in the other order."""

    is_swapped: bool
    sizes: tuple[int, int, int]
    count: int  # type: ignore[assignment]
    kind: int
    matrices: tuple[Matrices, Matrices, Matrices]
    is_coarse: bool

    @staticmethod
    def of(product: MatrixProduct) -> "Gemm | None":
        """Return the call for a product with one axis of stack, if its strides allow one."""
        given = [ref.layout for ref in product.refs]
        kind = _SINGLE if product.refs[2].dtype == np.float32 else _DOUBLE
        swapped = [Transpose((0, 2, 1)).layout(given[i]) for i in (1, 0, 2)]
        for is_swapped, layouts in (True, swapped), (False, given):
            a, b, c = map(Matrices.of, layouts)
            count, rows, columns = layouts[2].shape
            sizes = rows, columns, layouts[0].shape[2]
            if a and b and c and c.operation == _AS_IS and max(count, *sizes) < 2**31:
                return Gemm(
                    is_swapped, sizes, count, kind, (a, b, c), product.is_coarse and kind == _SINGLE
                )
        return None


def load_library() -> Any:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)


class Cublas:
    """A handle for the current device."""

    def __init__(self, library: Any, allows_tf32: bool) -> None:
        self._library = library
        for name, parameters in _SIGNATURES.items():
            getattr(library, name).argtypes = parameters
        self._precisions = {_SINGLE: _IN_TF32 if allows_tf32 else _IN_SINGLE, _DOUBLE: _IN_DOUBLE}
        self._workspace = cupy.cuda.alloc(_WORKSPACE_BYTES)
        handle = c_void_p()
        _check(library.cublasCreate_v2(ctypes.addressof(handle)))
        self._handle = handle.value
        self._stream: int | None = None

    def multiply(self, gemm: Gemm, first: int, second: int, result: int, stream: int) -> None:
        library, handle, kind, (a, b, c) = self._library, self._handle, gemm.kind, gemm.matrices
        if stream != self._stream:
            _check(library.cublasSetStream_v2(handle, stream))  # which forgets the workspace
            _check(library.cublasSetWorkspace_v2(handle, self._workspace.ptr, _WORKSPACE_BYTES))
            self._stream = stream
        if gemm.is_swapped:
            first, second = second, first
        one = ctypes.addressof(_ONE_AND_ZERO[kind])
        zero = one + (4 if kind == _SINGLE else 8)
        head = handle, a.operation, b.operation, *gemm.sizes, one
        tail = _IN_BFLOAT16 if gemm.is_coarse else self._precisions[kind], _ANY_ALGORITHM
        if gemm.count == 1:
            operands = first, kind, a.leading, second, kind, b.leading
            _check(library.cublasGemmEx(*head, *operands, zero, result, kind, c.leading, *tail))
        else:
            stacks = first, kind, a.leading, a.stride, second, kind, b.leading, b.stride
            into = result, kind, c.leading, c.stride, gemm.count
            _check(library.cublasGemmStridedBatchedEx(*head, *stacks, zero, *into, *tail))


def _check(status: int) -> None:
    if status == _ALLOCATION_FAILED:
        raise MemoryError("cuBLAS could not allocate")
    if status:
        raise DeviceError(f"cuBLAS failed with status {status}.")
