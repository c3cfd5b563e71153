"""A workload: a model, what to do with it, its seeded batches, and the targets flux is held to."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from models import Chain, Embedding, Model, Shape
from problems import Batch, Problem

LEARNING_RATE = 1e-3
WEIGHT_SEED, DATA_SEED = 0, 1
TOLERANCE = 1e-4

BATCHES = 64
DISTINCT_INPUTS = 8
INPUT_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Workload:
    package = "contenders"  # where the contenders have its task
    model: Model | None
    input_shape: Shape
    task: Literal["train", "predict", "pull_back", "dihedral"] = "train"
    step_target: float | None = None  # the suite's subject over the fastest of its rivals
    gpu_target: float = 1.0  # flux over eager PyTorch
    eager_target: float = 2.0  # eager flux over eager PyTorch
    cold_target: float = 3.0  # flux's first step over JAX's, both with an empty cache
    warm_target: float = 0.3  # the same, once flux's cache is filled
    memory_target: float = 1.0  # flux over eager PyTorch
    tolerance: float = TOLERANCE  # between the contenders' results, after their first
    without: tuple[str, ...] = ()  # contenders that are not run

    @property
    def flops(self) -> int:
        """Floating-point operations in the matrix products of one training step."""
        first, *rest = self.model.products(self.input_shape)
        return 2 * (2 * first + 3 * sum(rest))  # the model's input needs no gradient

    def batches(self) -> list[Batch]:
        """As many inputs as fit the budget, each recurring with new labels.

        Labels that conflict cannot be memorised, so the gradients never sink into denormals.
        """
        rng = np.random.default_rng(DATA_SEED)
        if self.task == "dihedral":
            return [(aligned_normal(rng, self.input_shape, np.float64),)]
        output_shape = self.model.output(self.input_shape)
        if self.task == "pull_back":
            return [(self.draw_input(rng), aligned_normal(rng, output_shape))]
        fit = INPUT_BYTES // (4 * math.prod(self.input_shape))
        count = max(1, min(fit, DISTINCT_INPUTS))
        inputs = [self.draw_input(rng) for _ in range(count)]
        if self.task == "predict":
            return [(x,) for x in inputs]
        labels = rng.integers(output_shape[-1], size=(BATCHES, *output_shape[:-1]))
        return [(inputs[i % count], labels[i]) for i in range(BATCHES)]

    def draw_input(self, rng: np.random.Generator) -> np.ndarray:
        match self.model:
            case Chain([Embedding(tokens), *_]):
                return rng.integers(tokens, size=self.input_shape)
        return aligned_normal(rng, self.input_shape)


@dataclass(frozen=True)
class Research:
    """A workload of the research suite. If it has ``runs``, they are timed instead of steps."""

    package = "contenders.research"
    model: Problem
    step_target: float | None = None  # flux over the fastest of its rivals, once both are warm
    whole_target: float | None = None  # the same for the first run, from an empty cache
    runs: int = 0  # the first is the whole run, and the others are steady
    tolerance: float = TOLERANCE
    without: tuple[str, ...] = ()

    @property
    def task(self) -> str:
        return self.model.task

    def batches(self) -> list[Batch]:
        """Those of every run, one run after another."""
        rng = np.random.default_rng(DATA_SEED)
        return [self.model.batch(rng) for _ in range(max(self.runs, 1) * self.model.steps)]


@dataclass(frozen=True)
class Pretrained(Research):
    """A workload of the pretrained suite."""

    package = "contenders.pretrained"
    memory_target: float | None = None  # flux's peak, in bytes


def aligned_normal(rng: np.random.Generator, shape: Shape, dtype: type = np.float32) -> np.ndarray:
    """Noise on a 64-byte boundary, which the peers use at full speed and without a copy."""
    size = np.dtype(dtype).itemsize * math.prod(shape)
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    out = raw[start : start + size].view(dtype).reshape(shape)
    return rng.standard_normal(dtype=dtype, out=out)


def time_first(batches: list[Batch]) -> list[Batch]:
    """Tokens and labels in the order that spares the peers' recurrences a transposition."""
    return [tuple(array.T.copy() for array in batch) for batch in batches]
