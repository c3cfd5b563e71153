"""The method: check that the contenders agree, then time them in turns."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from machine import read_rate
from processes import BenchmarkError, Process, run_python
from published import LANGUAGE_MODEL
from suites import PEERS, WORKLOADS, larger
from workloads import TOLERANCE, Research

WAKE_SHARE = 1 / 8  # of a turn: it refills the caches that the previous contender emptied
FIRST_STEP_REPEATS = 3
EPSILON = 2**-23  # a float32 loss near zero is the log of a sum near one, and no finer than this
IMPORT_REPEATS = 11
EPOCH_SECONDS = 2  # of eager steps. A shorter epoch gives compiling less time to pay for itself
HOPELESS = 10  # on research code, a peer that is this many times slower than the best is left out

Samples = dict[str, list[float]]
Entrants = dict[str, list[str]]  # the contenders on each workload


def samples() -> Samples:
    return defaultdict(list)


@dataclass
class Result:
    """One workload's measurements by contender, in seconds and bytes."""

    step: Samples = field(default_factory=samples)  # the median of each round
    cold: Samples = field(default_factory=samples)
    warm: Samples = field(default_factory=samples)
    memory: Samples = field(default_factory=samples)
    epoch: Samples = field(default_factory=samples)  # each step of the first, from an empty cache
    read_rates: list[float] = field(default_factory=list)  # of memory, between the rounds
    cut_off: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


Measured = Iterator[tuple[str, Result]]


@dataclass(frozen=True)
class Method:
    device: str
    rounds: int
    turn_seconds: float

    def steps(self, entrants: Entrants) -> Measured:
        """With the usual caches. All start at once, and are frozen while any workload is timed."""
        with ExitStack() as stack:
            started = {
                workload: {
                    name: stack.enter_context(Process(name, workload, self.device))
                    for name in names
                }
                for workload, names in entrants.items()
            }
            everyone = [process for each in started.values() for process in each.values()]
            for process in everyone:
                process.send("opening")
            for workload, processes in started.items():
                result = Result()
                losses = {name: self.opening(each, result)[1] for name, each in processes.items()}
                for process in everyone:
                    process.freeze()
                self.compare(workload, processes, losses, result)
                for process in processes.values():
                    process.close()
                for process in everyone:
                    process.resume()
                yield workload, result

    def steps_and_starts(self, workload: str, contenders: list[str], warm: list[str]) -> Result:
        """One at a time, each from an empty cache. Those in ``warm`` keep their usual one."""
        result = Result()
        with TemporaryDirectory() as folder, ExitStack() as stack:
            processes, first, losses = {}, {}, {}
            for name in contenders:
                cache = None if name in warm else Path(folder, name)
                processes[name] = stack.enter_context(Process(name, workload, self.device, cache))
                processes[name].send("opening")
                first[name], losses[name] = self.opening(processes[name], result)
            self.compare(workload, processes, losses, result)
            for name in result.step:
                if name in warm:
                    result.warm[name] = [first[name]]
                elif name not in ("flux", "jax"):  # no target rests on these
                    result.cold[name] = [first[name]]
                else:
                    starts = self.first_steps(name, workload, Path(folder, name))
                    result.cold[name], result.warm[name] = starts
        return result

    def growth(self, workload: str) -> Result:
        """flux at two sizes, as two contenders. Memory is what the model and its steps add."""
        result = Result()
        with ExitStack() as stack:
            processes = {
                size: stack.enter_context(Process("flux", name, self.device))
                for size, name in (("small", workload), ("large", larger(workload)))
            }
            try:
                baselines = {size: each.ask("baseline_bytes") for size, each in processes.items()}
                for process in processes.values():
                    process.send("opening")
                for process in processes.values():
                    process.receive()
                self.warm_up(processes)
                result.step = self.take_turns(processes)
                for size, process in processes.items():
                    result.memory[size] = [process.ask("peak_bytes") - baselines[size]]
            except BenchmarkError as error:
                return Result(failures=[str(error)])
        return result

    def opening(self, process: Process, result: Result) -> tuple[float, list[float]]:
        try:
            return process.receive()
        except BenchmarkError as error:
            result.failures.append(str(error))
            return math.nan, []

    def compare(
        self, workload: str, processes: dict[str, Process], losses: Samples, result: Result
    ) -> None:
        """Times those that opened, provided that they agree."""
        opened = {name: process for name, process in processes.items() if losses[name]}
        try:
            check_agreement(workload, {name: losses[name] for name in opened})
            paces = self.warm_up(opened)
            if isinstance(WORKLOADS[workload], Research):
                result.cut_off = [peer for peer in PEERS if paces.get(peer, 0) > limit(paces)]
                opened = {name: opened[name] for name in opened if name not in result.cut_off}
            rates = result.read_rates if WORKLOADS[workload].task == "token" else None
            result.step = self.take_turns(opened, rates)
            result.memory = {name: [each.ask("peak_bytes")] for name, each in opened.items()}
        except BenchmarkError as error:
            result.failures.append(str(error))

    def warm_up(self, processes: dict[str, Process]) -> dict[str, float]:
        return {
            name: each.ask("median_step", self.turn_seconds) for name, each in processes.items()
        }

    def take_turns(
        self, processes: dict[str, Process], rates: list[float] | None = None
    ) -> Samples:
        """If there is a list of ``rates``, it gains the speed of memory in each round."""
        medians = samples()
        order = list(processes)
        for _ in range(self.rounds):
            for name in order:
                processes[name].ask("run_for", WAKE_SHARE * self.turn_seconds)
                medians[name].append(processes[name].ask("median_step", self.turn_seconds))
            if rates is not None:
                rates.append(read_rate())
            order = order[1:] + order[:1]
        return medians

    def first_steps(self, contender: str, workload: str, filled: Path) -> list[list[float]]:
        """First steps of new processes: with an empty cache, and with one that another filled."""
        seconds, losses = samples(), {}
        for repeat in range(FIRST_STEP_REPEATS):
            with TemporaryDirectory() as folder:
                # JAX has no disk cache unless asked, and writing one would slow its cold start.
                caches = {"cold": None if contender == "jax" else Path(folder)}
                if contender == "flux" or repeat == 0:  # no target rests on JAX's warm start
                    caches["warm"] = filled
                for state, cache in caches.items():
                    with Process(contender, workload, self.device, cache) as process:
                        first, losses[f"{contender}, {state}"] = process.ask("opening")
                    seconds[state].append(first)
            check_agreement(workload, losses)
        return [seconds["cold"], seconds["warm"]]

    def first_epochs(self, workload: str, subject: str, result: Result) -> None:
        """Eager flux and then compiled flux take the same steps, each from an empty cache."""
        bounds = math.inf, EPOCH_SECONDS
        for name in "flux-eager", subject:
            with (
                TemporaryDirectory() as cache,
                Process(name, workload, self.device, Path(cache)) as process,
            ):
                try:
                    result.epoch[name] = process.ask("epoch", *bounds)
                except BenchmarkError as error:
                    result.failures.append(str(error))
                    return
            bounds = len(result.epoch[name]), math.inf


def limit(seconds: dict[str, float]) -> float:
    """The most that a contender may take, given what those so far have taken."""
    return HOPELESS * min((seconds[name] for name in PEERS if name in seconds), default=math.inf)


def check_agreement(workload: str, losses: Samples) -> None:
    for steps, values in enumerate(zip(*losses.values(), strict=True)):
        tolerance = WORKLOADS[workload].tolerance
        tolerance = tolerance if steps else min(tolerance, TOLERANCE)
        if not all(math.isclose(v, values[0], rel_tol=tolerance, abs_tol=EPSILON) for v in values):
            lines = "".join(f"\n  {name}: {each}" for name, each in losses.items())
            raise BenchmarkError(f"the results on {workload} differ after 0 to 3 steps:{lines}")


def measure_first_token() -> list[float]:
    """Seconds from starting Python, with the files and the kernels in their caches."""
    code = (
        "import os, flux\n"
        f"model = flux.models.pretrained({LANGUAGE_MODEL!r})\n"
        "print(flux.models.generate(model, list(range(1000, 1032)), 1), flush=True)\n"
        "os._exit(0)"
    )
    seconds = []
    for _ in range(1 + FIRST_STEP_REPEATS):
        start = time.perf_counter()
        run_python(code)
        seconds.append(time.perf_counter() - start)
    return seconds[1:]


def measure_imports(*modules: str) -> Samples:
    code = "from time import perf_counter as now; t = now(); import {}; print(now() - t)"
    for module in modules:
        run_python(code.format(module))  # writes the bytecode and fills the file cache
    seconds = samples()
    for module in modules * IMPORT_REPEATS:
        seconds[module].append(float(run_python(code.format(module))))
    return seconds
