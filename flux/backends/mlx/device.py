"""The ``"mlx"`` device: Metal on a Mac, and elsewhere MLX's CPU build, under Metal's limits."""

import platform
from typing import Any

import mlx.core as mx
import numpy as np

from flux.backends.device import Device, Resident
from flux.backends.mlx.executable import Executable
from flux.backends.mlx.memory import TYPES, Cell, read, reporting_memory, to_mlx, to_numpy
from flux.backends.mlx.operations import has_operation
from flux.compiler.graph import Graph, Input, Node, Number, name_of
from flux.compiler.passes.halves import with_halves_widened
from flux.core.primitive import DType
from flux.dtypes import is_bfloat16
from flux.ops.elementwise import Elementwise
from flux.ops.shapes import Layout, View
from flux.tree.leaves import Array


class MlxDevice(Device):
    name = "mlx"

    def __init__(self) -> None:
        self.is_gpu = mx.default_device().type == mx.gpu
        version = getattr(mx, "__version__", "")
        hardware = "Metal" if mx.metal.is_available() else "a GPU" if self.is_gpu else "the CPU"
        self.description = f"MLX {version} on {hardware} ({platform.machine()})"

    def lacks(self, dtype: DType) -> bool:
        return dtype not in TYPES and not is_bfloat16(dtype)

    def runs(self, node: Node) -> bool:
        return has_operation(node)

    def upload(self, array: Array) -> Resident:
        # MLX refuses a negative stride even along an axis of one, which NumPy counts as dense.
        is_reversed = min(array.strides, default=0) < 0
        dense = np.array(array, order="C", copy=is_reversed or None)
        with reporting_memory():
            moved = to_mlx(dense)
        return Resident(self, Cell(moved), array.dtype, Layout.dense(array.shape))

    def download(self, resident: Resident) -> Array:
        with reporting_memory():
            return to_numpy(read(resident), resident.dtype)

    def build(self, graph: Graph) -> Executable:
        return Executable(self, with_halves_widened(graph, can_run=_is_better_widened))

    def describe(self, graph: Graph) -> list[tuple[str, str | None]]:
        """MLX fuses as it sees fit, so each operation is listed as a call of the library."""
        free: Any = Input, Number, View
        steps = (n for n in graph.nodes if not (n.weak or isinstance(n.primitive, free)))
        return [(f"{name_of(node)} over {node.shape}", None) for node in steps]


def _is_better_widened(node: Node) -> bool:
    """MLX rounds each step on halves as NumPy does, but would keep a sum in them too."""
    return not isinstance(node.primitive, Elementwise)
