"""Times compiled products with a SciPy matrix, and their gradients, beside SciPy's own."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from targets import Comparison, check

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # before any installed flux
import flux

TARGET = 1.0
WIDTH, LAPS, CALLS = 16, 20, 3
Function = Callable[[Any], Any]


def matrices() -> dict[str, Any]:
    """Each has about a million entries."""
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(450, 450))
    rng, n = np.random.default_rng(0), 50_000
    places = rng.integers(n, size=(2, 20 * n), dtype=np.int32)
    graph = scipy.sparse.csr_array((rng.normal(size=20 * n), places), (n, n))
    return {"Grid": scipy.sparse.kronsum(line, line, "csr") / 8, "Random graph": graph / 5}


def cases(A: Any) -> dict[str, tuple[Function, Function]]:
    """Return each one for flux to compile, and as one would write it with SciPy alone."""

    def gradient(x: Any) -> Any:
        return flux.gradient(lambda x: np.sum((A @ x) ** 2), x)[0]

    def power(x: Any) -> Any:
        for _ in range(LAPS):
            x = A @ x
        return x

    return {
        "`A @ x`": (lambda x: A @ x,) * 2,
        "`x @ A`": (lambda x: x @ A,) * 2,
        "Gradient": (gradient, lambda x: A.T @ (2 * (A @ x))),
        "In a loop": (
            lambda x: flux.scan(lambda x, _: (A @ x, None), x, np.arange(LAPS))[0],
            power,
        ),
    }


def timed(f: Callable[[], Any]) -> float:
    f()  # which brings its arrays into the cache
    start = time.perf_counter()
    for _ in range(CALLS):
        f()
    return time.perf_counter() - start


def ratio(ours: Function, theirs: Function, x: Any, rounds: int) -> float:
    compiled, plain = partial(flux.compile(ours), x), partial(theirs, x)
    np.testing.assert_allclose(compiled(), plain(), atol=1e-10)
    return statistics.median(timed(compiled) / timed(plain) for _ in range(rounds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-r", "--rounds", type=int, default=7)
    parser.add_argument("--check-targets", action="store_true")
    args, rng, ratios = parser.parse_args(), np.random.default_rng(1), {}
    print("| Matrix | `x` |", " | ".join(cases(None)), "|\n" + "|---" * 6 + "|")
    for name, A in matrices().items():
        for kind, rest in {"Vector": (), f"{WIDTH} vectors": (WIDTH,)}.items():
            x, row = rng.normal(size=(A.shape[0], *rest)), []
            for case, pair in cases(A).items():
                row.append(ratio(*pair, x.T.copy() if case == "`x @ A`" else x, args.rounds))
                ratios[f"{name}, {kind}, {case}"] = Comparison(row[-1], TARGET)
            print(f"| {name} | {kind} |", " | ".join(f"{each:.2f}" for each in row), "|")
    if args.check_targets and not check(ratios):
        sys.exit(1)


if __name__ == "__main__":
    main()
