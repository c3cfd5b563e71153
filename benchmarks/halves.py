"""Times bfloat16 and float16 beside float32: a few rows times large weights, and training steps."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import machine
import numpy as np
from networks import gpt, mlp, vgg
from targets import Comparison, check
from workloads import Workload

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # before any installed flux
from contenders.with_flux import build, loss

import flux

STREAM_TARGET = 1.25  # one row's products, over a plain read of the weights' bytes
COARSE_TARGET = 1.0  # a step with precision="bf16", over one without
WIDTH, HIDDEN, WEIGHTS = 576, 1536, 120
"""The feed-forward layers of a small language model, which are far larger than the cache."""
CONVERSIONS = {"float32": flux.f32, "bfloat16": flux.bf16, "float16": flux.f16}
STEPS = {
    "mlp_wide": Workload(*mlp(256, (1024, 1024))),
    "vgg": Workload(*vgg()),
    "gpt": Workload(*gpt()),
    "gpt_w512": Workload(*gpt(8, 512)),
}
COARSE = 'precision="bf16"'

Calls = dict[str, Callable[[], Any]]


def seconds(calls: Calls, rounds: int) -> dict[str, float]:
    """The calls take turns, so that all meet the same machine. The first round compiles."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def through(x: np.ndarray, weights: list[np.ndarray]) -> np.ndarray:
    for weight in weights:
        x = x @ weight
    return x


def compare_products(name: str, rounds: int) -> Comparison:
    drawn = CONVERSIONS[name](flux.randn32(WIDTH * HIDDEN) / (WIDTH * HIDDEN) ** 0.25)
    memory = np.tile(drawn, (WEIGHTS, 1))
    shapes = [(WIDTH, HIDDEN), (HIDDEN, WIDTH)] * (WEIGHTS // 2)
    plain = [*map(np.reshape, memory, shapes)]
    transposed = [row.reshape(shape[::-1]).T for row, shape in zip(memory, shapes, strict=True)]
    calls = {"read": partial(flux.compile(partial(np.max, axis=1)), memory.view(np.int32))}
    for rows in 1, 8:
        for layout, weights in ("plain", plain), ("transposed", transposed):
            x, f = flux.randn32(rows, WIDTH), flux.compile(lambda *args: through(*args))
            calls[f"{rows} {layout}"] = partial(f, x, weights)
            wanted = through(x[0], weights)
            np.testing.assert_allclose(f(x, weights)[0], wanted, 0, 0.01 * abs(wanted).max())
    times = seconds(calls, rounds)
    print(f"| {name} |", *(f"{1000 * each:.1f} |" for each in times.values()), flush=True)
    return Comparison(max(times["1 plain"], times["1 transposed"]) / times["read"], STREAM_TARGET)


def compare_steps(name: str, rounds: int) -> Comparison:
    def stepper(convert: Callable[[Any], Any], **options: Any) -> Callable[[], Any]:
        model = convert(build(workload.model, np.random.default_rng(0)))
        opt, batches = flux.setup(flux.Adam(), model), iter(data * (rounds + 2))
        return lambda: flux.train_step(loss, model, next(batches), opt, **options)

    workload = STEPS[name]
    data = workload.batches()
    calls = {title: stepper(convert) for title, convert in CONVERSIONS.items()}
    calls[COARSE] = stepper(flux.f32, precision="bf16")
    first, *others = (float(call()) for call in calls.values())
    np.testing.assert_allclose(others, first, 0.01)
    times = seconds(calls, rounds)
    single, *rest = times.values()
    ratios = (f"{each / single:.2f} |" for each in rest)
    print(f"| `{name}` | {1000 * single:.1f} |", *ratios, flush=True)
    return Comparison(times[COARSE] / single, COARSE_TARGET)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-r", "--rounds", type=int, default=11, help="turns each (default: 11)")
    parser.add_argument("--only", choices=["products", "steps"], help="by default, both")
    parser.add_argument("--check-targets", action="store_true", help="fail if a target is missed")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    print(f"{machine.hardware()}. {machine.versions(['numpy', 'ml_dtypes', 'flux'])}.")
    found = {}
    if args.only != "steps":
        print("\n| Weights, ms | Reading them | 1 row | Transposed | 8 rows | Transposed |")
        print("|---|--:|--:|--:|--:|--:|")
        for name in CONVERSIONS:
            found[f"one row in {name} ÷ reading"] = compare_products(name, args.rounds)
    if args.only != "products":
        print(f"\n| Step | float32, ms | `flux.bf16` | `flux.f16` | `{COARSE}` |")
        print("|---|--:|--:|--:|--:|")
        for name in STEPS:
            found[f"{name}, {COARSE} ÷ float32"] = compare_steps(name, args.rounds)
    if args.check_targets and not check(found):
        sys.exit(1)


if __name__ == "__main__":
    main()
