"""Times the gradient of a Poisson solve by each cell's conductivity, beside one SciPy spsolve."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse.linalg import spsolve
from targets import Comparison, check

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # before any installed flux
import flux

TIME_TARGET, GROWTH_TARGET = 1.5, 1.0


def operator(k: Any) -> Any:
    """Finite volumes for -div(k grad u), with harmonic means on the faces and u = 0 outside."""
    cells = np.arange(k.size).reshape(k.shape)
    a = np.concatenate([cells[:-1].ravel(), cells[:, :-1].ravel()])
    b = np.concatenate([cells[1:].ravel(), cells[:, 1:].ravel()])
    edge = np.concatenate([cells[0], cells[-1], cells[:, 0], cells[:, -1]])
    k = k.ravel()
    faces = 2 / (1 / k[a] + 1 / k[b])
    values = np.concatenate([faces, faces, -faces, -faces, 2 * k[edge]])
    places = np.concatenate([a, b, a, b, edge]), np.concatenate([a, b, b, a, edge])
    return flux.sparse(values, places, (k.size, k.size))


def energy(k: Any) -> Any:
    return np.mean(flux.solve(operator(k), np.full(k.size, 1 / k.size)) ** 2)


def timed(f: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = f(*args)
    return time.perf_counter() - start, result


def measure(side: int, rounds: int) -> tuple[float, float]:
    """Return flux's seconds and SciPy's. Each round has a new matrix, so none reuses factors."""
    rng, ours, theirs = np.random.default_rng(side), [], []
    for _ in range(rounds):
        k = rng.lognormal(0, 0.5, (side, side))
        seconds, (value, (slope,)) = timed(flux.withgradient, energy, k)
        ours.append(seconds)
        seconds, u = timed(spsolve, operator(k).tocsr().tocsc(), np.full(k.size, 1 / k.size))
        theirs.append(seconds)
        # The energy goes as 1 / k², which checks the gradient along k itself.
        np.testing.assert_allclose([value, np.sum(slope * k) / -2], np.mean(u**2), rtol=1e-8)
    return statistics.median(ours), statistics.median(theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=300, help="of the smaller grid")
    parser.add_argument("-r", "--rounds", type=int, default=5, help="on the smaller grid")
    parser.add_argument("--check-targets", action="store_true")
    args = parser.parse_args()
    measure(8, 1)  # which imports what both need
    times = {args.side: measure(args.side, args.rounds)}
    larger = round(args.side * 10**0.5)
    times[larger] = measure(larger, max(args.rounds // 2, 3))
    print("| Grid | flux, value and gradient | `spsolve` | Ratio |\n|---|---|---|---|")
    for side, (ours, theirs) in times.items():
        print(f"| {side}² | {ours:.3f} s | {theirs:.3f} s | {ours / theirs:.2f} |")
    small, large = times.values()
    growth = large[0] / small[0], large[1] / small[1]
    print(f"| Growth | {growth[0]:.1f} | {growth[1]:.1f} | {growth[0] / growth[1]:.2f} |")
    ratios = {
        "flux ÷ spsolve": Comparison(small[0] / small[1], TIME_TARGET),
        "flux's growth ÷ SciPy's": Comparison(growth[0] / growth[1], GROWTH_TARGET),
    }
    if args.check_targets and not check(ratios):
        sys.exit(1)


if __name__ == "__main__":
    main()
