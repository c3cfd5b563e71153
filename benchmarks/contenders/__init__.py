"""Who competes. Only a contender's own process imports its framework.

Each module has a function for each task that it enters: ``task(model, batches, entry)``. The tasks
of the research and the pretrained suites are in the folders of those names.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, NamedTuple


class Entry(NamedTuple):
    """How a contender is to run."""

    device: str
    compiled: bool
    channels_last: bool = True
    own_loop: bool = False  # the step is written out, in place of the framework's own
    bfloat16: bool = False


class Job(NamedTuple):
    step: Callable[..., Any]  # takes a batch, and returns once all its work has finished
    batches: list[tuple[Any, ...]]  # in the framework's own arrays, on the device
    arrays: Callable[[Any], list[Any]] = lambda result: [result]  # of a result, for NumPy to read


@dataclass(frozen=True)
class Contender:
    title: str
    module: str
    packages: tuple[str, ...]
    cache_variable: str | None = None  # names the folder for compiled code
    compiled: bool = True
    channels_last: bool = True
    own_loop: bool = False
    bfloat16: bool = False
    grace_seconds: float = 10  # a run is not cut off sooner, so that there is time to compile

    def missing_packages(self) -> list[str]:
        # flux is always there: it comes from this checkout.
        return [name for name in self.packages if name != "flux" and find_spec(name) is None]


_HUGGING_FACE = "torch", "transformers"

CONTENDERS = {
    "flux": Contender("flux", "with_flux", ("flux",), "FLUX_CACHE"),
    # Eager code compiles a few costly operations, so it has a cache too.
    "flux-eager": Contender("flux eager", "with_flux", ("flux",), "FLUX_CACHE", compiled=False),
    "flux-loop": Contender("`flux.compile`", "with_flux", ("flux",), "FLUX_CACHE", own_loop=True),
    "torch": Contender("PyTorch", "with_torch", ("torch",), compiled=False),
    # Without TF32, cuDNN may be faster with channels first. It enters only for images on a GPU.
    "torch-nchw": Contender(
        "PyTorch, NCHW", "with_torch", ("torch",), compiled=False, channels_last=False
    ),
    "torch-compile": Contender(
        "`torch.compile`", "with_torch", ("torch",), "TORCHINDUCTOR_CACHE_DIR", grace_seconds=90
    ),
    "jax": Contender("`jax.jit`", "with_jax", ("jax", "optax"), "JAX_COMPILATION_CACHE_DIR"),
    "numpy": Contender("NumPy, forward only", "with_numpy", ("numpy",), compiled=False),
    "transformers": Contender("transformers", "with_transformers", _HUGGING_FACE, compiled=False),
    "transformers-bf16": Contender(
        "transformers, bfloat16", "with_transformers", _HUGGING_FACE, compiled=False, bfloat16=True
    ),
    "onnxruntime": Contender(
        "ONNX Runtime", "with_onnxruntime", (*_HUGGING_FACE, "onnx", "onnxruntime")
    ),
}
