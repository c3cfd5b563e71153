"""cuBLAS, behind C function pointers with the parameters of cublas_api.h."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_double, c_float, c_int, c_longlong, c_size_t, c_void_p
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from support.cuda_stand_in.driver import insist

_TYPES = {0: (np.float32, c_float), 1: (np.float64, c_double)}
_COMPUTE_TYPES = {0: (68, 75, 77), 1: (70,)}
BFLOAT16, TF32 = 75, 77
_INVALID_VALUE = 7

_HEAD = c_void_p, c_int, c_int, c_int, c_int, c_int, c_void_p
_MATRIX = c_void_p, c_int, c_int
_STACK = *_MATRIX, c_longlong


@dataclass
class _Handle:
    device: int
    stream: int = 0
    workspace: tuple[int, int] | None = None


class Library:
    def __init__(self, gpu):
        self._gpu, self._handles, self._callbacks = gpu, {}, []
        self._export("cublasCreate_v2", self._create, POINTER(c_void_p))
        self._export("cublasSetStream_v2", self._set_stream, c_void_p, c_void_p)
        self._export("cublasSetWorkspace_v2", self._set_workspace, c_void_p, c_void_p, c_size_t)
        operands = *_MATRIX, *_MATRIX, c_void_p, *_MATRIX
        self._export("cublasGemmEx", self._multiply, *_HEAD, *operands, c_int, c_int)
        stacks = *_STACK, *_STACK, c_void_p, *_STACK, c_int
        self._export("cublasGemmStridedBatchedEx", self._stacked, *_HEAD, *stacks, c_int, c_int)

    def _export(self, name, function, *parameters):
        def with_status(*args):
            try:
                function(*args)
            except Exception as error:  # it cannot cross the C call
                print(f"{name}: {error!r}")
                return _INVALID_VALUE
            return 0

        self._callbacks.append(CFUNCTYPE(c_int, *parameters)(with_status))
        address = ctypes.cast(self._callbacks[-1], c_void_p).value
        setattr(self, name, ctypes.CDLL(None)._FuncPtr(address))  # untyped, as from a library

    def _create(self, into):
        self._gpu.refuse_in_capture("a new handle")
        into[0] = 2**41 + len(self._handles)  # which would not survive being passed as an int
        self._handles[into[0]] = _Handle(self._gpu.current.device)

    def _set_stream(self, handle, stream):
        self._handles[handle].stream, self._handles[handle].workspace = stream or 0, None

    def _set_workspace(self, handle, address, nbytes):
        insist(address % 256 == 0, "a workspace must be aligned")
        self._handles[handle].workspace = address, nbytes

    def _multiply(self, *args):
        head, a, b, c, tail = args[:7], args[7:10], args[10:13], args[13:17], args[17:]
        self._stacked(*head, *a, 0, *b, 0, *c, 0, 1, *tail)

    def _stacked(self, handle, flips_a, flips_b, m, n, k, alpha, *args):
        a, b, beta, c, (count, compute, algorithm) = (
            args[:4],
            args[4:8],
            args[8],
            args[9:13],
            args[13:],
        )
        gpu, handle, kind = self._gpu, self._handles[handle], c[1]
        dtype, scalar = _TYPES[kind]
        alpha, beta = (scalar.from_address(address).value for address in (alpha, beta))
        insist(handle.device == gpu.current.device, "a handle of another device")
        insist(a[1] == b[1] == kind and compute in _COMPUTE_TYPES[kind], "mismatched types")
        insist(algorithm == -1 and min(m, n, k, count) > 0, "a bad algorithm or size")
        insist(handle.workspace or not gpu.captures, "with no workspace it allocates in a capture")

        def stack(address, _, leading, stride, rows, columns, flips):
            insist(flips in (0, 1) and leading >= (columns if flips else rows), "a bad matrix")
            insist(gpu.holds(address) and address % dtype().itemsize == 0, "a bad address")
            steps = (stride, leading, 1) if flips else (stride, 1, leading)
            strides = [step * dtype().itemsize for step in steps]
            return gpu.view(address, (count, rows, columns), dtype, strides)

        operands = stack(*a, m, k, flips_a), stack(*b, k, n, flips_b), stack(*c, m, n, 0)

        def work():
            left, right, result = (gpu.checked(each, handle.device) for each in operands)
            insist(not any(np.shares_memory(x, result) for x in (left, right)), "an overlap")
            if compute == TF32:
                left, right = _with_ten_bits(left), _with_ten_bits(right)
            if compute == BFLOAT16:
                left, right = (x.astype(ml_dtypes.bfloat16).astype(dtype) for x in (left, right))
            with np.errstate(all="ignore"):
                result[...] = alpha * (left @ right) + (beta * result if beta else 0)

        gpu.submit("gemm", work, handle.stream)


def _with_ten_bits(x):
    return ((x.copy().view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)
