"""Arrays in a device's memory, and the trace that runs each operation on them at once.

As with NumPy's own arrays, views share the memory and writes are in place.
"""

import zlib
from collections.abc import Sequence
from contextlib import closing
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from flux.backends.copy_on_write import Store, is_dense, shadows
from flux.backends.device import Device, Resident
from flux.backends.fallbacks import with_fallbacks
from flux.backends.host_prologue import hoist
from flux.compiler.builder import GraphBuilder
from flux.compiler.graph import Graph, Write
from flux.compiler.recording import Recording
from flux.core.box import Box, concrete
from flux.core.effects import Effect
from flux.core.joint import Joint, Results
from flux.core.operands import as_operand, unlabelled
from flux.core.primitive import Operands, Primitive
from flux.core.trace import Trace
from flux.devices.plans import DeviceBackend
from flux.indexing.views import Lens, Probe, is_scalar, released, swap_error, writable
from flux.jit.plan_cache import PlanCache
from flux.numpy_api.surface import NumpySurface
from flux.ops.elementwise import Copy, cast, copy
from flux.ops.rows import SetRows
from flux.ops.shapes import Arrange, Broadcast, Layout, Pattern, View, broadcast
from flux.ops.windows import Windows
from flux.tree.leaves import Array, OnDevice, Shape


class Flags(NamedTuple):
    writeable: bool
    c_contiguous: bool
    aligned: bool = True


class DeviceArray(NumpySurface, OnDevice):
    """An array on a GPU, which ``flux.gpu`` makes and ``flux.cpu`` brings back."""

    __slots__ = ("_is_read_only",)
    inner: Resident
    node: Store
    trace_: "DeviceTrace"

    def __init__(self, resident: Resident, store: Store, trace: "DeviceTrace") -> None:
        self.inner, self.node, self.trace_, self.links = resident, store, trace, None
        self._is_read_only = False

    shape = property(attrgetter("inner.layout.shape"))
    device = property(attrgetter("inner.device.name"))

    @property
    def strides(self) -> Shape:
        return tuple(step * self.itemsize for step in self.inner.layout.strides)

    @property
    def flags(self) -> Flags:
        return Flags(not self._is_read_only, is_dense(self.inner.layout))

    def __getitem__(self, key: Any) -> Array:
        if type(key) is tuple and not key and not self.shape:  # every step does this to its loss
            return self.snapshot()
        return super().__getitem__(key)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        raise TypeError(
            f"This array is on {self.device}, and NumPy can read only the host's memory. Bring it "
            "back with flux.cpu(x), or move the other array with flux.gpu."
        )

    def __repr__(self) -> str:
        numbers = np.array2string(self.fetched(), separator=", ", prefix="DeviceArray(")
        return f"DeviceArray({numbers}, dtype={self.dtype}, device={self.device!r})"

    def __reduce__(self) -> Any:
        return self.trace_.upload, (self.fetched(),)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if not self.device.startswith("cuda"):
            raise AttributeError(f"An array on {self.device} has no __cuda_array_interface__.")
        return self.inner.device.cuda_array_interface(self._exported())

    def __dlpack__(self, **options: Any) -> Any:
        return self.inner.device.dlpack(self._exported(), **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.inner.device.dlpack_device()

    def resident(self) -> Resident:
        """Return where the numbers are now, as the store may have moved out."""
        resident, store = self.inner, self.node
        if resident.memory is not store.whole.memory:
            layout = resident.layout._replace(offset=resident.layout.offset + store.shift)
            self.inner = store.whole.seen_as(layout)
        return self.inner

    def claimed(self, writes: int = 1) -> Resident:
        """Return the resident for a write, which no copy will see."""
        if self._is_read_only:
            raise ValueError("assignment destination is read-only: write into a .copy() of it")
        self.node.writes += writes
        if self.node.sharers is not None:
            self.node.stop_sharing(self.trace_.copied)
        return self.resident()

    def _exported(self) -> Resident:
        """Other libraries heed no read-only flag, so of such an array they get a copy."""
        source = self.copy() if self._is_read_only else self
        resident: Resident = source.claimed(writes=0)
        source.node.is_exported = True
        return resident

    def unwrapped(self) -> Array:
        return self

    concrete = unwrapped

    def differentiated(self) -> bool:
        return False

    def fetched(self) -> Array:
        return self.inner.device.download(self.resident())

    def upload(self, array: Array) -> Array:
        return self.trace_.upload(array)

    def lacks(self, dtype: Any) -> bool:
        return self.inner.device.lacks(np.dtype(dtype))

    def snapshot(self) -> "DeviceArray":
        resident = self.resident()
        if self.node.is_exported:
            return self.trace_.array(self.trace_.copied(resident))
        twin = DeviceArray(resident, self.node.lend(resident), self.trace_)
        twin._is_read_only = self._is_read_only
        return twin

    def _copied(self) -> "DeviceArray":
        """Return a dense copy, put off if that keeps no other memory alive."""
        if is_dense(self.inner.layout) and len(self.node.whole.layout.span()) == self.size:
            twin = self.snapshot()
            twin._is_read_only = False
            return twin
        return self.trace_.array(self.trace_.copied(self.resident()))

    def read_only(self) -> "DeviceArray":
        view = self._seen_as(self.resident().layout, read_only=True)
        view.links = self.links
        return view

    def _seen_as(self, layout: Layout, read_only: bool = False) -> "DeviceArray":
        view = DeviceArray(self.resident().seen_as(layout), self.node, self.trace_)
        view._is_read_only = self._is_read_only or read_only
        return view

    def seen_like(self, view: Array) -> Array:
        layout = view.resident().layout
        shift = self.resident().layout.offset - view.node.whole.layout.offset
        return self._seen_as(layout._replace(offset=layout.offset + shift))

    def _through(self, view: View) -> "DeviceArray":
        layout = view.layout(self.resident().layout)
        if layout is None:
            return self._copied()._through(view)
        return self._seen_as(layout, isinstance(view, Broadcast | Windows))

    def viewed(self, lens: Lens, probe: Probe | None) -> Array:
        if is_scalar(self) or (probe is np.ravel and not self.flags.c_contiguous):
            return writable(lens(self._copied()))
        if isinstance(lens, View):
            return writable(self._through(lens))
        (shadow,) = shadows(resident := self.resident())
        seen = lens(shadow)
        if seen.dtype != self.dtype or not np.may_share_memory(seen, shadow):
            return writable(lens(self).read_only())  # a write would not reach this array
        offset = resident.layout.offset + (seen.ctypes.data - shadow.ctypes.data) // self.itemsize
        layout = Layout(seen.shape, tuple(step // self.itemsize for step in seen.strides), offset)
        return writable(self._seen_as(layout, not getattr(lens, "writeable", seen.flags.writeable)))

    def assign(self, new: Array, view: Lens | None) -> None:
        new = released(new, "a device array")
        target = self if view is None else view(self)
        store, place = self.node, target.inner.layout
        source = new.inner.layout if isinstance(new, DeviceArray) and new.node is store else None
        if source != place and store.last_move == (place, source):
            raise swap_error()
        store.last_move = source, place
        broadcast(np.broadcast_to(False, new.shape), target.shape)  # raises unless it fits
        # Memory that has been through another library may have come back under a second store.
        is_shared = store.is_exported and isinstance(new, DeviceArray) and new.node.is_exported
        if target.claimed() and target.size:
            self.trace_.write(target, new._copied() if source is not None or is_shared else new)

    def set_rows(self, rows: Array, indices: list[Array]) -> None:
        self.node.last_move = None
        if self.claimed() and rows.size:
            self.trace_.write(self, rows, indices)

    def blank(self) -> Array:
        return shadows(self.inner)[0]

    def shares_memory(self, other: Any) -> bool:
        if not (isinstance(other, DeviceArray) and other.node is self.node):
            return False
        return bool(np.shares_memory(*shadows(self.resident(), other.resident())))

    def write_mark(self, most_bytes: int) -> object:
        """Only the numbers themselves show another library's write."""
        if not self.node.is_exported:
            return self.node.writes
        sample = tuple(slice(None, None, size // 4 | 1) for size in self.shape)
        seen = self if self.nbytes <= most_bytes else self[sample].copy()
        return self.node.writes, zlib.crc32(seen.fetched().tobytes())

    def owner(self) -> object:
        return self.node


class DeviceTrace(Trace):
    """The trace of one device's arrays. It ranks below every other, as NumPy itself does."""

    def __init__(self, device: Device) -> None:
        super().__init__(-2)
        self.device = device
        self.name = device.name
        self._cache = PlanCache()

    def array(self, resident: Resident) -> DeviceArray:
        return DeviceArray(resident, Store(resident), self)

    def upload(self, array: Array) -> DeviceArray:
        return writable(self.array(self.device.upload(array)))  # type: ignore[no-any-return]

    def apply(self, primitive: Primitive, args: Operands) -> Array:
        if higher := self.outranked_by(args):
            return higher.apply(primitive, args)
        if isinstance(primitive, View):
            return args[0]._through(primitive)
        if isinstance(primitive, Copy):
            return args[0]._copied()
        if isinstance(primitive, Joint):
            return self._all_computed(primitive, args)
        if primitive.per_call or isinstance(primitive, Pattern | Arrange):
            return args[0]
        return self._computed(primitive, args)

    def create(self, like: Box, primitive: Primitive, args: Operands) -> Array:
        return self._computed(primitive, args)

    def copied(self, resident: Resident) -> Resident:
        return self._computed(copy, [self.array(resident)]).inner

    def write(self, target: DeviceArray, new: Array, indices: Sequence[Array] = ()) -> None:
        recording = self._recording()
        place, value = recording.borrow(target), cast(_operand(recording, new), target.dtype)
        if indices:
            at = [_operand(recording, index) for index in indices]
            value = SetRows(tuple(range(target.ndim)))(place, value, *at)
        write = Write(place.node, broadcast(value, place.shape).node)
        self._cache.run(recording, (), ((write,),))

    def perform(self, effect: Effect) -> None:
        recording = self._recording()
        operands = [_operand(recording, concrete(x)) for x in effect.operands]
        recording.perform(effect._replace(operands=operands))

    def adapted(self, graph: Graph, builder: GraphBuilder) -> Graph:
        return with_fallbacks(graph, builder, self.device)

    def describe(self, graph: Graph) -> list[tuple[str, str | None]]:
        return self.device.describe(hoist(graph, self.device)[1])

    def backend(self) -> DeviceBackend:
        return DeviceBackend(self.device, self.array)

    def _computed(self, primitive: Primitive, args: Operands) -> DeviceArray:
        with closing(self._recording()) as recording:
            result = recording.apply(primitive, [_operand(recording, arg) for arg in args])
            value: DeviceArray = self._cache.run(recording, (result.node,), ())[0]
        value.links = None  # with no axes it is a scalar, as in NumPy
        return value

    def _all_computed(self, primitive: Joint, args: Operands) -> Results:
        with closing(self._recording()) as recording:
            results = primitive(*[_operand(recording, arg) for arg in args]).parts
            values = self._cache.run(recording, tuple(result.node for result in results), ())
        for value in values:
            value.links = None
        return Results(values)

    def _recording(self) -> Recording:
        recording = self._cache.recording()
        # Unrelated operations meet here, so no size is taken to vary. Their kernels suit any.
        recording.device, recording.is_symbolic = self, True
        return recording


def _operand(recording: Recording, arg: Any) -> Any:
    arg = as_operand(unlabelled(arg))
    return recording.borrow(arg) if isinstance(arg, np.ndarray | DeviceArray) else arg
