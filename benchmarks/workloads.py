"""The workloads: a model, its seeded batches, and the targets flux is held to."""

import math
from dataclasses import dataclass

import numpy as np
from models import Chain, Embedding, Model, Shape
from networks import gpt, lenet, lstm, mlp, ode, vgg

LEARNING_RATE = 1e-3
WEIGHT_SEED, DATA_SEED = 0, 1

BATCHES = 64
DISTINCT_INPUTS = 8
INPUT_BYTES = 64 * 2**20

# Adam's first steps magnify vgg's rounding: PyTorch's float32 losses stray by 9e-4 from its own
# float64 ones, which flux matches to 1e-14.
VGG_TOLERANCE = 5e-3

Batch = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Workload:
    model: Model
    input_shape: Shape
    step_target: float  # flux over the fastest peer
    eager_target: float = 2.0  # eager flux over eager PyTorch
    cold_target: float = 3.0  # flux's first step over JAX's, both with an empty cache
    warm_target: float = 0.3  # the same, once flux's cache is filled
    memory_target: float = 1.0  # flux over eager PyTorch
    tolerance: float = 1e-4  # between the contenders' losses, once they have taken a step
    without: tuple[str, ...] = ()  # contenders that are not run

    @property
    def flops(self) -> int:
        """Floating-point operations in the matrix products of one step."""
        first, *rest = self.model.products(self.input_shape)
        return 2 * (2 * first + 3 * sum(rest))  # the model's input needs no gradient

    def batches(self, *, time_major: bool = False) -> list[Batch]:
        """As many inputs as fit the budget, each recurring with new labels.

        Labels that conflict cannot be memorised, so the gradients never sink into denormals.
        """
        rng = np.random.default_rng(DATA_SEED)
        fit = INPUT_BYTES // (4 * math.prod(self.input_shape))
        count = max(1, min(fit, DISTINCT_INPUTS))
        inputs = [self.draw_input(rng) for _ in range(count)]
        *examples, classes = self.model.output(self.input_shape)
        labels = rng.integers(classes, size=(BATCHES, *examples))
        if time_major:
            inputs, labels = [x.T.copy() for x in inputs], labels.swapaxes(1, 2).copy()
        return [(inputs[i % count], labels[i]) for i in range(BATCHES)]

    def draw_input(self, rng: np.random.Generator) -> np.ndarray:
        match self.model:
            case Chain([Embedding(tokens), *_]):
                return rng.integers(tokens, size=self.input_shape)
        return aligned_normal(rng, self.input_shape)


def aligned_normal(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """Noise on a 64-byte boundary, which the peers use at full speed and without a copy."""
    size = 4 * math.prod(shape)
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    out = raw[start : start + size].view(np.float32).reshape(shape)
    return rng.standard_normal(dtype=np.float32, out=out)


WORKLOADS = {
    "mlp": Workload(*mlp(), step_target=0.6, eager_target=1.2, cold_target=1.5),
    "mlp_full": Workload(*mlp(60_000), step_target=0.85),
    "mlp_wide": Workload(*mlp(256, (1024, 1024)), step_target=1.0),
    "lenet": Workload(*lenet(), step_target=0.5),
    "vgg": Workload(*vgg(), step_target=1.0, tolerance=VGG_TOLERANCE),
    "lstm": Workload(*lstm(), step_target=0.8),
    "gpt": Workload(*gpt(), step_target=0.8),
    # torch.compile would unroll all 120 calls of the network.
    "ode": Workload(*ode(), step_target=1.25, eager_target=1.0, without=("torch-compile",)),
}
