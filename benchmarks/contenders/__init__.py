"""Who competes. Only a contender's own process imports its framework."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NamedTuple, SupportsFloat


class Trainer(NamedTuple):
    """What each module's ``prepare(workload, compiled=...)`` returns."""

    step: Callable[[Any, Any], SupportsFloat]  # gives the loss once the update has finished
    batches: list[tuple[Any, Any]]  # in the framework's own arrays


@dataclass(frozen=True)
class Contender:
    title: str
    module: str
    packages: tuple[str, ...]
    cache_variable: str | None = None  # names the folder for compiled code
    peer: bool = True

    @property
    def compiled(self) -> bool:
        return self.cache_variable is not None

    def missing_packages(self) -> list[str]:
        # flux is always there: it comes from this checkout.
        return [name for name in self.packages if name != "flux" and find_spec(name) is None]


CONTENDERS = {
    "flux": Contender("flux", "with_flux", ("flux",), "FLUX_CACHE", peer=False),
    "flux-eager": Contender("flux eager", "with_flux", ("flux",), peer=False),
    "torch": Contender("PyTorch", "with_torch", ("torch",)),
    "torch-compile": Contender(
        "`torch.compile`", "with_torch", ("torch",), "TORCHINDUCTOR_CACHE_DIR"
    ),
    "jax": Contender("`jax.jit`", "with_jax", ("jax", "optax"), "JAX_COMPILATION_CACHE_DIR"),
}
