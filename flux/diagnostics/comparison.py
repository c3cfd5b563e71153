"""A quick comparison of one device with NumPy, which meets each kind of kernel."""

from collections.abc import Callable
from typing import Any

import numpy as np

import flux
from flux.core.box import fetched, widest_float
from flux.devices.choosing import chosen_device
from flux.devices.placement import moved
from flux.diagnostics.survey import describe
from flux.dtypes import kind_of
from flux.tree.leaves import Array, Tree

Move = Callable[[Tree], Tree]
Trial = Callable[[Move, bool], list[Array]]
"""Takes the way to move arrays, and whether to compile."""

TOLERANCES = {4: 1e-4, 8: 1e-10}
"""By a float's bytes, as a fraction of an array's largest entry."""


def check(device: str | None) -> bool:
    """Print a line for each trial, and tell whether all agreed."""
    name = chosen_device(device)
    print(f"{name}: {describe(name)}")
    trials = dict(TRIALS)
    if widest_float(moved(flux.zeros32(1), name)) != np.float64:
        del trials["float64"]
    failures = 0
    for title, trial in trials.items():
        complaint = _complaint(trial, name)
        print(f"{title:<20}{f'FAILED: {complaint}' if complaint else 'ok'}", flush=True)
        failures += bool(complaint)
    print(f"{len(trials) - failures} of {len(trials)} agree with NumPy.")
    return not failures


def _complaint(trial: Trial, device: str) -> str | None:
    def run(device: str, compile: bool) -> list[Array]:
        flux.seed(0)
        return [np.asarray(fetched(x)) for x in trial(lambda x: flux.gpu(x, device), compile)]

    expected = run("cpu", compile=False)
    try:
        found = run(device, compile=True)
    except Exception as error:  # a driver may raise anything, and the other trials still tell
        return f"{type(error).__name__}: {error}"
    for i, (a, b) in enumerate(zip(found, expected, strict=True)):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return f"result {i} is {a.dtype}{a.shape}, not {b.dtype}{b.shape}"
        gap = np.max(abs(a.astype(np.float64) - b))
        allowed = TOLERANCES[b.itemsize] * np.max(abs(b)) if kind_of(b.dtype) == "f" else 0
        if not gap <= allowed:
            return f"result {i} is off by {gap:.3g}, where {allowed:.3g} is allowed"
    return None


def _of_arrays(f: Callable[..., Any], *shapes: tuple[int, ...], dtype: Any = np.float32) -> Trial:
    def trial(move: Move, compile: bool) -> list[Array]:
        arrays = [move(flux.randn32(*shape).astype(dtype)) for shape in shapes]
        return list((flux.compile(f) if compile else f)(*arrays))

    return trial


def _formulas(x: Array, y: Array) -> list[Array]:
    return [np.tanh(x) * y + np.exp(-x * x), np.sqrt(abs(x.T)) / (2 + np.sin(x.T))]


def _scatters(x: Array) -> list[Array]:
    index = np.arange(len(x)) ** 2 % 7
    return [*(flux.scatter(op, x, index, 7, 0) for op in ("add", "max")), flux.gather(x, index)]


def _eager_calls(move: Move, compile: bool) -> list[Array]:
    x = move(flux.randn32(5, 7))
    x[1:, ::2] += flux.randn32(4)
    return [x, x.T[::-1]]


def _training(make: Callable[[], Tree], *shape: int) -> Trial:
    def trial(move: Move, compile: bool) -> list[Array]:
        model, x, labels = move(make()), flux.randn32(*shape), np.arange(shape[0]) % 3
        opt = flux.setup(flux.Momentum(0.05), model)
        losses = [flux.train_step(_loss, model, (x, labels), opt, compile) for _ in range(10)]
        return [*losses, *flux.params(model)]

    return trial


def _refusal(move: Move, compile: bool) -> list[Array]:
    model, batch = move(flux.Dense(20, 3)), (flux.randn32(2, 20), np.array([0, 3]))
    try:
        flux.train_step(_loss, model, batch, flux.setup(flux.Descent(), model), compile)
    except IndexError:
        return list(flux.params(model))
    raise AssertionError("a label out of range was accepted")


def _loss(model: Tree, x: Array, labels: Array) -> Array:
    return flux.logitcrossentropy(model(x), labels)


def _mlp() -> Tree:
    return flux.Chain(flux.Dense(20, 32, np.tanh), flux.Dropout(0.25), flux.Dense(32, 3))


def _convnet() -> Tree:
    features = flux.Conv((3, 3), 2, 4, np.tanh), flux.MeanPool((2, 2)), flux.flatten
    return flux.Chain(*features, flux.Dense(36, 3))


TRIALS: dict[str, Trial] = {
    "views and writes": _eager_calls,
    "formulas": _of_arrays(_formulas, (300, 70), (70,)),
    "float64": _of_arrays(_formulas, (300, 70), (70,), dtype=np.float64),
    "reductions": _of_arrays(lambda x: (np.sum(x * x), x.max(0), x.argmax(1)), (300, 700)),
    "matrix products": _of_arrays(lambda a, b: (a @ b, a.mT @ a), (3, 70, 130), (130, 33)),
    "scatter and gather": _of_arrays(_scatters, (5000, 3)),
    "dense training": _training(_mlp, 16, 20),
    "conv training": _training(_convnet, 6, 8, 8, 2),
    "a bad label": _refusal,
}
