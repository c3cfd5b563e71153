"""Seeded random programs that run on any sizes, and the checks that they must pass.

Run this file as ``python tests/support/sized_programs.py FIRST LAST [DEVICE]`` for more seeds.
"""

import sys
import warnings
from typing import NamedTuple

import numpy as np

import flux

# Each takes and gives a float array ``x`` of two axes. ``w`` is a constant matrix that is larger
# than any, ``rows`` holds some indices, and ``t`` is a Python integer.
STEPS = [
    "np.tanh(x) * 2 + x",
    "np.exp(-x * x)",
    "x.T",
    "x[1:] - x[:-1]",
    "x[:, ::-1]",
    "x[::2]",
    "x[t:]",
    "x[:, : t + 1]",
    "x + x[t % len(x)]",
    "x * x[:, -1:]",
    "x - x.mean(0)",
    "x - x.mean(1, keepdims=True)",
    "x / (1 + np.sum(x * x))",
    "x - x.max(1, keepdims=True)",
    "x + x.argmax(0).astype(x.dtype) * 0",
    "x * np.prod(1 + x / 64, 0)",
    "x / np.sqrt(x.var(1, keepdims=True) + 1)",
    "flux.softmax(x)",
    "flux.logsoftmax(x, 0)",
    "flux.normalise(x, -1, 1)",
    "x @ w[: x.shape[1], :5] + w[0, :5]",
    "np.tanh(x @ w[: x.shape[1], :32])",
    "w[:3, : len(x)] @ x",
    "x @ x.T / 8",
    "x.T @ x / 64",
    "x + w[: len(x), : x.shape[1]]",
    "np.concatenate([x, x[:1] * 2])",
    "np.concatenate([x, -x], 1)",
    "np.stack([x, x * x], 1).sum(1)",
    "np.stack([x, -x], -1).reshape(len(x), 2 * x.shape[1])",
    "x.T.reshape(x.shape)",
    "np.broadcast_to(x[:1], x.shape) + x",
    "np.pad(x, ((1, 2), (0, 1)))",
    "np.roll(x, 1, 0)",
    "np.where(x > 0.3, x, np.zeros_like(x))",
    "x[rows % len(x)]",
    "x[:, rows % x.shape[1]]",
    "flux.scatter('add', x[rows % len(x)], rows % len(x), len(x))",
    "flux.scatter('mean', x[rows % len(x)], rows % len(x), len(x))",
    "stored(x, np.s_[t % len(x)], x[0] * 3)",
    "stored(x, np.s_[1:, :-1], x[:-1, 1:] * 2)",
    "x + flux.logitcrossentropy(x[rows % len(x)], rows % x.shape[1])",
    "flux.conv(x[None, :, :, None], w[:3, :6].reshape(3, 3, 1, 2), padding=1).sum(-1)[0]",
    "flux.meanpool(np.pad(x, 1)[None, :, :, None], (2, 2))[0, :, :, 0]",
    "flux.dot_product_attention(x @ w[: x.shape[1], :8], w[:9, :8], w[9:18, :8], nheads=2)",
    "flux.vmap(lambda row: row * row.sum())(x)",
]
SIZES = [(7, 5), (19, 33), (40, 18), (1, 6), (9, 1), (0, 4), (5, 0), (64, 16), (3, 2), (131, 67)]
SIZES += [(7, 5), (2, 2), (1, 1), (33, 21)]


def stored(x, key, values):
    x = x.copy()
    x[key] = values
    return x


class Program(NamedTuple):
    steps: tuple[str, ...]
    dtype: str
    order: str

    @staticmethod
    def of(seed):
        """Consecutive seeds feature each step in turn."""
        rng = np.random.default_rng(seed)
        steps = [*rng.choice(STEPS, rng.integers(0, 3)), STEPS[seed % len(STEPS)]]
        steps = tuple(map(str, rng.permutation(steps)))
        return Program(steps, rng.choice(["f4", "f4", "f8"]), rng.choice(["C", "C", "F"]))

    def inputs(self, shape):
        rng = np.random.default_rng(shape)
        x = rng.normal(size=shape).astype(self.dtype, self.order)
        w = np.random.default_rng(0).normal(0, 0.2, (540, 540)).astype(self.dtype)
        return x, w, rng.integers(1000, size=2 * shape[0] + shape[1] // 2 + 2), shape[0] // 3

    def run(self, x, w, rows, t):
        for step in self.steps:
            x = eval(step, {"np": np, "flux": flux, "stored": stored}, locals())
        return x

    def with_gradient(self, x, *rest):
        def loss(x):
            y = self.run(x, *rest)
            return np.sum(np.sin(y)), y

        (_, y), (g,) = flux.withgradient(loss, x)
        return y, g


def outcome(f, args):
    """Return the results, or ``None`` for sizes that the program cannot take."""
    with warnings.catch_warnings(action="ignore"):
        try:
            return [np.asarray(flux.cpu(y)) for y in f(*args)]
        except (ValueError, IndexError, ZeroDivisionError):
            return None


def check(programs, move=lambda x: x, sizes=SIZES, afresh=SIZES[2:3]):
    """Insist on NumPy's results, and at the sizes ``afresh`` on the bits of a first call."""
    for program in programs:
        compiled = flux.compile(program.with_gradient)
        for shape in sizes:
            args, where = program.inputs(shape), f"{program} at {shape}"
            wanted, got = outcome(program.with_gradient, args), outcome(compiled, move(args))
            assert (got is None) == (wanted is None), where
            for a, b in zip(got or (), wanted or (), strict=True):
                assert (a.shape, a.dtype) == (b.shape, b.dtype), where
                scale = np.max(abs(b), initial=1, where=np.isfinite(b))
                tolerance = scale * (2e-4 if program.dtype == "f4" else 1e-11)
                np.testing.assert_allclose(a, b, 0, tolerance, err_msg=where)
            if got and shape in afresh:
                first = outcome(flux.compile(program.with_gradient), move(args))
                assert [x.tobytes() for x in got] == [x.tobytes() for x in first], where


if __name__ == "__main__":
    move = (lambda x: flux.gpu(x, sys.argv[3])) if sys.argv[3:] else lambda x: x
    check(map(Program.of, range(*map(int, sys.argv[1:3]))), move, afresh=SIZES[2::7])
