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

import numpy as np
from contenders import CONTENDERS, Entry, Job
from networks import mlp
from suites import WORKLOADS
from workloads import Workload

FEWEST_STEPS = 3

Shapes = tuple[tuple[int, ...], ...]
Step = tuple[float, list[float]]  # its seconds, and the size of each of its results


class Worker:
    def __init__(self, contender: str, workload: str, device: str) -> None:
        details = CONTENDERS[contender]
        self.entry = Entry(device, *(getattr(details, name) for name in Entry._fields[1:]))
        self.workload = WORKLOADS[workload]
        self.module = import_module(f"{self.workload.package}.{details.module}")
        self.data = self.workload.batches()
        self.first_sights: dict[Shapes, float] = {}  # the seconds of each shape's first step

    def baseline_bytes(self) -> int:
        """The peak with the data in place, once a tiny model has loaded all that a step needs."""
        tiny = Workload(*mlp(batch=2, widths=(2,)))
        job = self.module.train(tiny.model, tiny.batches(), self.entry)
        job.step(*job.batches[0])
        return self.peak_bytes()

    def prepare(self) -> int:
        """Builds the model, and returns the number of batches."""
        task = getattr(self.module, self.workload.task)
        self.job: Job = task(self.workload.model, self.data, self.entry)
        self.stream = itertools.cycle(self.job.batches)
        self.shapes = [tuple(array.shape for array in batch) for batch in self.data]
        del self.data
        return len(self.shapes)

    def opening(self) -> tuple[float, list[float]]:
        """The seconds that the first step takes, and the size of each result of the first four."""
        self.prepare()
        # Ending on the first batch again shows what was learnt from it.
        steps = [self.take_step(i) for i in (0, 1, 2, 0)]
        return steps[0][0], [size for _, sizes in steps for size in sizes]

    def take_step(self, index: int) -> Step:
        batch = self.job.batches[index % len(self.job.batches)]
        start = time.perf_counter()
        result = self.job.step(*batch)
        seconds = time.perf_counter() - start
        return seconds, [norm(np.asarray(array)) for array in self.job.arrays(result)]

    def take_steps(self, start: int, stop: int, end: int, seconds: float) -> list[Step] | None:
        """Part of a run, or None once it is clear that ``seconds`` will not take it to ``end``.

        That is clear early if each new shape is compiled, even were all as quick as the quickest.
        """
        steps, unseen = [], {*self.shapes[start:end]} - {*self.first_sights}
        for i in range(start, stop):
            steps.append(self.take_step(i))
            seconds -= steps[-1][0]
            self.first_sights.setdefault(self.shapes[i], steps[-1][0])
            unseen.discard(self.shapes[i])
            sights = self.first_sights.values()
            if seconds < (len(unseen) * min(sights) if len(sights) > FEWEST_STEPS else 0):
                return None
        return steps

    def epoch(self, most_steps: float, seconds: float) -> list[float]:
        """The seconds of each step of a pass over the batches, which ends early at either bound."""
        steps = min(most_steps, max(self.prepare(), FEWEST_STEPS))
        times: list[float] = []
        while len(times) < steps and (len(times) < FEWEST_STEPS or sum(times[1:]) < seconds):
            times.append(self.time_step())
        return times

    def time_step(self) -> float:
        batch = next(self.stream)
        start = time.perf_counter()
        self.job.step(*batch)
        return time.perf_counter() - start

    def run_for(self, seconds: float) -> None:
        while seconds > 0:
            seconds -= self.time_step()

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


def norm(array: np.ndarray) -> float:
    """The same for any order of the axes. It avoids BLAS, whose threads would then spin."""
    return float(np.sqrt(np.sum(np.square(array, dtype=np.float64))))


def serve(contender: str, workload: str, device: str) -> None:
    # Keep the pipe for replies: whatever a framework prints goes to stderr.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    worker = Worker(contender, workload, device)
    for line in sys.stdin:
        method, *args = json.loads(line)
        print(json.dumps(getattr(worker, method)(*args)), file=replies, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
