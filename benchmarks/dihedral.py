"""Times the angles and gradients of a million dihedrals in float64 on the CPU, beside JAX."""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import machine
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # before any installed flux

TARGET = 1.0
PAUSE_SECONDS = 0.05
"""Between turns, so that the other contender's threads have stopped spinning."""


def dihedral(xp: ModuleType, p: Any) -> Any:
    a, b, c = p[1] - p[0], p[2] - p[1], p[3] - p[2]
    u, v = xp.cross(a, b), xp.cross(b, c)
    return xp.arctan2(xp.cross(u, v) @ b, (u @ v) * xp.linalg.norm(b))


def with_flux(points: np.ndarray) -> Callable[[], Any]:
    import flux

    f = flux.compile(flux.vmap(lambda p: flux.withgradient(partial(dihedral, np), p)))
    return lambda: f(points)


def with_jax(points: np.ndarray) -> Callable[[], Any]:
    os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": "1"}
    import jax

    f = jax.jit(jax.vmap(jax.value_and_grad(partial(dihedral, jax.numpy))))
    resident = jax.device_put(points)
    return lambda: jax.block_until_ready(f(resident))


CONTENDERS = {"flux": with_flux, "jax": with_jax}


@cache
def prepared(name: str, examples: int) -> Callable[[], Any]:
    return CONTENDERS[name](np.random.default_rng(0).normal(size=(examples, 4, 3)))


def results(name: str, examples: int) -> np.ndarray:
    """Each example's angle and gradient as a row. This first call also compiles."""
    angles, gradients = prepared(name, examples)()
    return np.column_stack([angles, np.reshape(gradients, (examples, 12))])


def turn(name: str, examples: int, clock: Callable[[], float]) -> float:
    call = prepared(name, examples)
    start = clock()
    call()
    return clock() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-r", "--rounds", type=int, default=21, help="turns each (default: 21)")
    parser.add_argument("--examples", type=int, default=1_000_000)
    parser.add_argument("--cpu-time", action="store_true", help="steadier on a busy machine")
    args = parser.parse_args()
    if min(args.rounds, args.examples) < 1:
        parser.error("--rounds and --examples must be at least 1")
    if not find_spec("jax"):
        parser.error('JAX is not installed: pip install ".[peers]"')
    clock = time.process_time if args.cpu_time else time.perf_counter

    times: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in CONTENDERS}
        ours, theirs = (w.submit(results, n, args.examples).result() for n, w in workers.items())
        gaps = np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)
        if not gaps.max() < 1e-9:
            sys.exit(f"error: the results of flux and JAX differ, by up to {gaps.max():.1e}.")
        for lap in range(args.rounds):
            for name in sorted(workers, reverse=lap % 2 == 0):
                time.sleep(PAUSE_SECONDS)
                times[name].append(
                    1e3 * workers[name].submit(turn, name, args.examples, clock).result()
                )
    ratio = statistics.median(times["flux"]) / statistics.median(times["jax"])

    print(f"{machine.hardware()}. {machine.versions(['numpy', *CONTENDERS])}.")
    print(f"Rounds: {args.rounds}, in {'CPU' if args.cpu_time else 'wall-clock'} time.\n")
    print(f"| {args.examples:,} angles and gradients | Median, ms | Range |\n|---|--:|--:|")
    for name, ms in times.items():
        print(f"| {name} | {statistics.median(ms):.1f} | {min(ms):.1f} to {max(ms):.1f} |")
    verdict = "met" if ratio <= TARGET else "missed"
    print(f"\nflux takes {ratio:.2f} of JAX's time. The target of {TARGET} is {verdict}.")


if __name__ == "__main__":
    main()
