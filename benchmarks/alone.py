"""Runs one contender on one workload in this process, for a quick look or under a profiler."""

import argparse
import cProfile
import pstats
import sys
from pathlib import Path
from statistics import mean, median

from contenders import CONTENDERS
from report import number
from suites import WORKLOADS
from worker import Worker

PROFILED_FUNCTIONS = 40


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS, metavar="workload", help="as for run.py")
    parser.add_argument("contender", choices=CONTENDERS, nargs="?", default="flux")
    parser.add_argument("-n", "--steps", type=int, default=20, help="in each half (default: 20)")
    parser.add_argument("-p", "--profile", action="store_true", help="cProfile the second half")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # this checkout's flux
    worker = Worker(args.contender, args.workload, "cpu")
    worker.prepare()

    def half(title: str, start: int) -> None:
        steps = [worker.take_step(i) for i in range(start, start + args.steps)]
        times = [1e3 * seconds for seconds, _ in steps]
        picks = {"total": sum, "mean": mean, "median": median, "fastest": min, "slowest": max}
        figures = ", ".join(f"{name} {number(pick(times))}" for name, pick in picks.items())
        results = ", ".join(f"{size:.7g}" for size in steps[-1][1])
        print(f"{title} {args.steps} steps, in ms: {figures}. The last gave {results}.", flush=True)

    half("The first", 0)
    if args.profile:
        with cProfile.Profile() as profile:
            half("The next", args.steps)
        pstats.Stats(profile).sort_stats("tottime").print_stats(PROFILED_FUNCTIONS)
    else:
        half("The next", args.steps)


if __name__ == "__main__":
    main()
