"""``einops``, which looks for a back end among the subclasses of its own base."""

from types import ModuleType
from typing import Any

from flux.core.box import Box

_backends: list[type] = []
"""A base class refers to its subclasses only weakly."""


def install(backends: ModuleType) -> None:
    class FluxBackend(backends.NumpyBackend):  # type: ignore[name-defined, misc]
        framework_name = "flux"

        def is_appropriate_type(self, tensor: Any) -> bool:
            return isinstance(tensor, Box)

    _backends.append(FluxBackend)
