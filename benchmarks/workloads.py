"""The workloads: a model, its seeded batches, and the targets flux is held to."""

import math
from dataclasses import dataclass

import numpy as np
from models import Dense, Model, Ode, chain

LEARNING_RATE = 1e-3
WEIGHT_SEED, DATA_SEED = 0, 1

BATCHES = 64
DISTINCT_INPUTS = 8
INPUT_BYTES = 64 * 2**20

Batch = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Workload:
    model: Model
    input_shape: tuple[int, ...]
    classes: int
    step_target: float  # flux over the fastest peer
    eager_target: float = 2.0  # eager flux over eager PyTorch
    cold_target: float = 3.0  # flux's first step over JAX's, both with an empty cache
    warm_target: float = 0.3  # the same, once flux's cache is filled
    memory_target: float = 1.0  # flux over eager PyTorch
    without: tuple[str, ...] = ()  # contenders that are not run

    @property
    def flops(self) -> int:
        """Floating-point operations in the matrix products of one step."""
        return 2 * self.input_shape[0] * self.model.multiply_adds(first=True)

    def batches(self) -> list[Batch]:
        """As many inputs as fit the budget, each recurring with new labels.

        Labels that conflict cannot be memorised, so the gradients never sink into denormals.
        """
        rng = np.random.default_rng(DATA_SEED)
        fit = INPUT_BYTES // (4 * math.prod(self.input_shape))
        count = max(1, min(fit, DISTINCT_INPUTS))
        inputs = [aligned_normal(rng, self.input_shape) for _ in range(count)]
        labels = rng.integers(self.classes, size=(BATCHES, self.input_shape[0]))
        return [(inputs[i % count], labels[i]) for i in range(BATCHES)]


def aligned_normal(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Noise on a 64-byte boundary, which the peers use at full speed and without a copy."""
    size = 4 * math.prod(shape)
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    out = raw[start : start + size].view(np.float32).reshape(shape)
    return rng.standard_normal(dtype=np.float32, out=out)


MLP = chain(Dense(784, 32, "relu"), Dense(32, 10))

WORKLOADS = {
    "mlp": Workload(
        MLP, input_shape=(128, 784), classes=10, step_target=0.6, eager_target=1.2, cold_target=1.5
    ),
    "mlp_full": Workload(MLP, input_shape=(60_000, 784), classes=10, step_target=0.85),
    "mlp_wide": Workload(
        chain(Dense(784, 1024, "relu"), Dense(1024, 1024, "relu"), Dense(1024, 10)),
        input_shape=(256, 784),
        classes=10,
        step_target=1.0,
    ),
    "ode": Workload(
        Ode(chain(Dense(2, 50, "tanh"), Dense(50, 2)), steps=30),
        input_shape=(16, 2),
        classes=2,
        step_target=1.25,
        eager_target=1.0,
        without=("torch-compile",),  # it would unroll all 120 calls of the network
    ),
}
