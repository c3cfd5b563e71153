"""The CUDA device. All its work is on CUDA's default stream, as CuPy's and PyTorch's is."""

import functools
import math
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import cupy
import numpy as np

from flux.backends.backend import Backend
from flux.backends.cuda import cublas
from flux.backends.cuda.building import build, refuse_if_unbuildable
from flux.backends.cuda.cupy_ops import version_of, view
from flux.backends.cuda.graphs import CudaBackend
from flux.backends.cuda.merged_launches import bundled
from flux.backends.cuda.stream import Stream
from flux.backends.device import Resident, out_of_memory
from flux.backends.gpu.device import GpuDevice
from flux.backends.gpu.driver import Place
from flux.backends.gpu.products import small_product, stacked, widened_first
from flux.backends.gpu.source import THREADS, Hardware, Routine, Task
from flux.compiler.graph import Node
from flux.compiler.program import Launch, MatrixProduct
from flux.core.primitive import DType
from flux.dtypes import is_half
from flux.errors import DeviceError
from flux.ops.shapes import Layout
from flux.system.notices import notify
from flux.tree.leaves import Array

_DLPACK_CUDA = 2
_DEFAULT_STREAM = 1
"""As the CUDA array interface names it."""
_OUT_OF_MEMORY = 2
"""The status, from the driver and from the runtime."""

_WORTH_A_CALL = 2**27
"""Multiply-adds. A stack that cuBLAS would take in smaller calls is one launch of our own."""

_PAUSE = Routine("KERNEL NAME() { for (i64 end = clock64() + 100000; clock64() < end;); }", 1)
"""Keeps the GPU busy while the host issues a step, so that the host's time is not counted."""


class CudaDevice(GpuDevice):
    is_gpu = True

    def __init__(self, ordinal: int = 0) -> None:
        super().__init__()
        self.ordinal = ordinal
        self.name = f"cuda:{ordinal}" if ordinal else "cuda"
        runtime = cupy.cuda.runtime
        try:
            count = runtime.getDeviceCount()
        except runtime.CUDARuntimeError as error:
            raise DeviceError(
                f"CUDA found no GPU that it can use ({error}). Check that nvidia-smi shows one, "
                "and a CUDA version at least that of the installed CuPy."
            ) from None
        if not 0 <= ordinal < count:
            raise DeviceError(f"There is no {self.name}: the GPUs here are 0 to {count - 1}.")
        properties = runtime.getDeviceProperties(ordinal)
        major, minor = divmod(runtime.driverGetVersion() // 10, 100)
        self.description = f"{properties['name'].decode()}, CUDA {major}.{minor}"
        refuse_if_unbuildable(self.description, 10 * properties["major"] + properties["minor"])
        self.hardware = Hardware(properties["multiProcessorCount"])
        self.handle = cupy.cuda.Device(ordinal)
        self.at_work = _AtWork(self)
        self._tf32 = os.environ.get("FLUX_TF32") or "0"
        if self._tf32 not in ("0", "1"):
            raise ValueError(f"FLUX_TF32 must be 0 or 1, not {self._tf32!r}.")
        with self.at_work:
            self.stream = Stream()

    def lacks(self, dtype: DType) -> bool:
        return dtype not in (np.complex64, np.complex128) and super().lacks(dtype)

    def library_function(self, node: Node | None) -> Callable[..., Array] | None:
        return version_of(node.primitive, node.shape) if node else lambda x: x

    def backend(self) -> Backend:
        return CudaBackend(self, self.stream)

    def allocate(self, nbytes: int) -> Any:
        return cupy.cuda.alloc(nbytes)

    def store(self, dense: Array) -> Any:
        memory = self.allocate(dense.nbytes)
        if dense.size:
            self.stream.send(memory.ptr, dense.ctypes.data, dense.nbytes)
        return memory

    def fetch(self, place: Place, into: Array) -> None:
        self.stream.receive(into.ctypes.data, place[0].ptr + place[1], into.nbytes)

    def compile(self, sources: list[str]) -> dict[str, Any]:
        return build(sources, self.handle)

    def launch(self, function: Any, routine: Routine, arrays: Sequence[Place]) -> None:
        # CuPy passes a Python integer in 64 bits, which is what every parameter has.
        addresses = [memory.ptr + offset for memory, offset in arrays]
        function((routine.groups,), (THREADS,), (*addresses, *routine.sizes))

    def timed(self, steps: Sequence[Callable[[], object]]) -> list[float]:
        pause, spans = self.functions([_PAUSE.source])[_PAUSE.source], []
        for step in steps:
            start, end = cupy.cuda.Event(), cupy.cuda.Event()
            self.launch(pause, _PAUSE, ())
            start.record()
            step()
            end.record()
            spans.append((start, end))
        self.stream.wait()
        return [cupy.cuda.get_elapsed_time(start, end) / 1000 for start, end in spans]

    def multiply(self, product: MatrixProduct) -> list[Launch | Task]:
        if small := small_product(product, self.hardware):
            return [small]
        if is_half(product.refs[1].dtype):  # which cuBLAS does not take beside float32
            steps = widened_first(product)
            return (
                super().multiply(product) if steps is None else [steps[0], *self.multiply(steps[1])]
            )
        calls = list(stacked(product, 1))
        a, _, c = calls[0].refs
        is_worthwhile = (
            len(calls) == 1 or math.prod(c.layout.shape) * a.layout.shape[-1] >= _WORTH_A_CALL
        )
        if is_worthwhile and cublas.Gemm.of(calls[0]) and self._has_cublas:
            return [*calls]
        return super().multiply(product)

    def arranged(self, tasks: list[Task]) -> list[Task]:
        return bundled(tasks, self.hardware)

    def cuda_array_interface(self, resident: Resident) -> dict[str, Any]:
        (shape, strides, offset), size = resident.layout, resident.dtype.itemsize
        is_dense = strides == Layout.dense(shape).strides
        return {
            "version": 3,
            "shape": shape,
            "typestr": resident.dtype.str,
            "strides": None if is_dense else tuple(step * size for step in strides),
            "data": (0 if 0 in shape else resident.memory.ptr + offset * size, False),
            "stream": _DEFAULT_STREAM,
        }

    def dlpack(self, resident: Resident, **options: Any) -> Any:
        place = resident.memory, resident.layout.offset * resident.dtype.itemsize
        with self.at_work:  # CuPy makes the consumer's stream wait for the current one
            return view(place, resident.layout, resident.dtype).__dlpack__(**options)

    def dlpack_device(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self.ordinal

    def adopt(self, foreign: Any) -> Resident:
        if isinstance(foreign, cupy.ndarray):
            array = foreign
            with ExitStack() as switch:
                _switch_to(array.device, switch)
                if (stream := cupy.cuda.get_current_stream()).ptr:
                    cupy.cuda.Stream.null.wait_event(stream.record())
        else:
            with self.at_work:  # either protocol orders the producer's work before the stream's
                has_dlpack = hasattr(foreign, "__dlpack__")
                array = cupy.from_dlpack(foreign) if has_dlpack else cupy.asarray(foreign)
        if array.size and array.device.id != self.ordinal:
            raise DeviceError(
                f"This array is on cuda:{array.device.id}, and not on {self.name}. Move it with "
                "its own library, or through the host."
            )
        size = array.dtype.itemsize
        if self.lacks(array.dtype) or any(n % size for n in (array.data.ptr, *array.strides)):
            raise DeviceError(
                f"flux cannot use this array of {array.dtype}, with strides {array.strides}, in "
                "place. Copy it into a new array of a NumPy number type first."
            )
        layout = Layout(array.shape, tuple(step // size for step in array.strides))
        return Resident(self, array.data, array.dtype, layout)

    @functools.cached_property
    def _has_cublas(self) -> bool:
        try:
            library = cublas.load_library()
        except (OSError, RuntimeError):
            notify(
                "cuBLAS was not found, so matrix products use a slower kernel. Install CuPy with "
                "its [ctk] extra."
            )
            return False
        with self.at_work:
            self.stream.cublas = self.stream.cublas or cublas.Cublas(library, self._tf32 == "1")
        return True


def _switch_to(device: Any, until: ExitStack) -> None:
    """A thread that had no GPU stays on this one: going back would make a context on GPU 0."""
    if cupy.cuda.driver.ctxGetCurrent():
        until.enter_context(device)
    else:
        device.use()


class _AtWork:
    """Makes the device and its default stream current, whatever the caller's are."""

    def __init__(self, device: CudaDevice) -> None:
        self._device, self._lock = device, threading.RLock()
        self._switches: list[ExitStack | None] = []

    def __enter__(self) -> None:
        cuda, switch = cupy.cuda, None
        if cuda.runtime.getDevice() != self._device.ordinal or cuda.get_current_stream().ptr:
            switch = ExitStack()
            _switch_to(cuda.Device(self._device.ordinal), switch)
            switch.enter_context(cuda.Stream.null)
        self._lock.acquire()
        self._switches.append(switch)

    def __exit__(self, _: Any, error: BaseException | None, *__: Any) -> None:
        switch = self._switches.pop()
        self._lock.release()
        if switch is not None:
            switch.close()
        if error is None:
            return
        failures = cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError
        is_full = isinstance(error, failures) and error.status == _OUT_OF_MEMORY
        if is_full or isinstance(error, MemoryError):
            raise out_of_memory(self._device.name, error) from None
        if isinstance(error, (*failures, cupy.cuda.compiler.CompileException)):
            raise DeviceError(f"CUDA failed on {self._device.description}: {error}") from error
