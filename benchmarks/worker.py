"""The process that runs one contender on one workload, answering a line of JSON with another."""

import itertools
import json
import os
import resource
import statistics
import sys
import time
from importlib import import_module
from pathlib import Path

from contenders import CONTENDERS, Trainer
from workloads import WORKLOADS

FEWEST_STEPS = 3


class Worker:
    def __init__(self, contender: str, workload: str) -> None:
        self.contender = CONTENDERS[contender]
        module = import_module(f"contenders.{self.contender.module}")
        trainer: Trainer = module.prepare(WORKLOADS[workload], compiled=self.contender.compiled)
        self.step, self.batches = trainer
        self.stream = itertools.cycle(self.batches)

    def time_step(self) -> float:
        batch = next(self.stream)
        start = time.perf_counter()
        self.step(*batch)
        return time.perf_counter() - start

    def opening(self) -> tuple[float, list[float]]:
        """The seconds that the first step takes, and the losses before and after three steps."""
        start = time.perf_counter()
        first = float(self.step(*self.batches[0]))
        seconds = time.perf_counter() - start
        # Ending on the first batch again shows what was learnt from it.
        return seconds, [first, *(float(self.step(*self.batches[i])) for i in (1, 2, 0))]

    def median_step(self, seconds: float) -> float:
        deadline = time.perf_counter() + seconds
        times: list[float] = []
        while len(times) < FEWEST_STEPS or time.perf_counter() < deadline:
            times.append(self.time_step())
        return statistics.median(times)

    def peak_bytes(self) -> int:
        if sys.platform == "darwin":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        # Linux's ru_maxrss starts from the parent's peak, so it would overstate a small process.
        status = Path("/proc/self/status").read_text()
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def serve(contender: str, workload: str) -> None:
    # Keep the pipe for replies: whatever a framework prints goes to stderr.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    worker = Worker(contender, workload)
    for line in sys.stdin:
        method, *args = json.loads(line)
        print(json.dumps(getattr(worker, method)(*args)), file=replies, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
