"""What a cache of plans asks of a device, which is imported on first use, not with flux."""

from collections.abc import Sequence
from typing import Any, Protocol

from flux.compiler.graph import Graph
from flux.tree.leaves import Array


class Runnable(Protocol):
    def run(self, arrays: Sequence[Array], numbers: Sequence[float]) -> list[Array] | None:
        """Return the outputs, or ``None`` if a check failed, in which case nothing was written."""


class Backend(Protocol):
    """Builds the plans of one function, which may share memory."""

    works: bool = True
    takes_sizes: bool = False
    """Whether it can build a graph whose sizes vary."""

    def build(self, graph: Graph) -> Runnable | None:
        """Return the graph as native code, or say why not and return ``None``."""
        raise NotImplementedError


opened: dict[str, Any] = {}
"""The trace of each GPU that this process has used, by name."""


def native_backend() -> Backend | None:
    from flux.backends.cpu.executable import CpuBackend
    from flux.backends.cpu.toolchain import find_toolchain

    toolchain = find_toolchain()
    return CpuBackend(toolchain) if toolchain else None


def describe(graph: Graph) -> list[tuple[str, str | None]]:
    """Return the name and source of each step for ``graph``. A library call has no source."""
    from flux.backends.cpu.schedule import describe

    return describe(graph)
