"""The method: check that the contenders agree, then time them in turns."""

import math
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from processes import BenchmarkError, Process, run_python
from workloads import WORKLOADS

FIRST_TOLERANCE = 1e-4
WARM_UP_SECONDS = 0.5
WAKE_SECONDS = 0.05  # refills the caches that the previous contender emptied
TURN_SECONDS = 0.4
FIRST_STEP_REPEATS = 3
IMPORT_REPEATS = 11

Samples = dict[str, list[float]]


def samples() -> Samples:
    return defaultdict(list)


@dataclass
class Result:
    """One workload's measurements by contender, in seconds and bytes."""

    step: Samples = field(default_factory=samples)  # the median of each round
    cold: Samples = field(default_factory=samples)
    warm: Samples = field(default_factory=samples)
    memory: Samples = field(default_factory=samples)


def measure(workload: str, contenders: list[str], rounds: int, *, startup: bool) -> Result:
    result = Result()
    with TemporaryDirectory() as folder, ExitStack() as stack:
        # When first steps are not wanted, the usual caches save time.
        caches = {name: Path(folder, name) for name in contenders if startup}
        processes, opening, losses = {}, {}, {}
        for name in contenders:
            processes[name] = stack.enter_context(Process(name, workload, caches.get(name)))
            opening[name], losses[name] = processes[name].ask("opening")
        check_agreement(workload, losses)

        result.step = take_turns(processes, rounds)
        result.memory = {name: [process.ask("peak_bytes")] for name, process in processes.items()}

        for name, cache in caches.items():
            if name in ("flux", "jax"):
                result.cold[name], result.warm[name] = first_steps(name, workload, cache)
            else:  # no target rests on the others, and torch.compile is too slow to repeat
                result.cold[name] = [opening[name]]
    return result


def check_agreement(workload: str, losses: Samples) -> None:
    for steps, values in enumerate(zip(*losses.values(), strict=True)):
        tolerance = WORKLOADS[workload].tolerance if steps else FIRST_TOLERANCE
        if not all(math.isclose(value, values[0], rel_tol=tolerance) for value in values):
            lines = "".join(f"\n  {name}: {each}" for name, each in losses.items())
            raise BenchmarkError(f"the losses on {workload} differ after 0 to 3 steps:{lines}")


def take_turns(processes: dict[str, Process], rounds: int) -> Samples:
    for process in processes.values():
        process.ask("median_step", WARM_UP_SECONDS)
    medians = samples()
    order = list(processes)
    for _ in range(rounds):
        for name in order:
            processes[name].ask("median_step", WAKE_SECONDS)
            medians[name].append(processes[name].ask("median_step", TURN_SECONDS))
        order.append(order.pop(0))
    return medians


def first_steps(contender: str, workload: str, filled: Path) -> tuple[list[float], list[float]]:
    """First steps of new processes: with an empty cache, and with one an earlier process filled."""
    seconds, losses = samples(), {}
    for _ in range(FIRST_STEP_REPEATS):
        with TemporaryDirectory() as folder:
            # JAX has no disk cache unless asked, and writing one would slow its cold start.
            empty = None if contender == "jax" else Path(folder)
            for state, cache in ("cold", empty), ("warm", filled):
                with Process(contender, workload, cache) as process:
                    first, losses[f"{contender}, {state}"] = process.ask("opening")
                seconds[state].append(first)
        check_agreement(workload, losses)
    return seconds["cold"], seconds["warm"]


def measure_imports(*modules: str) -> Samples:
    code = "from time import perf_counter as now; t = now(); import {}; print(now() - t)"
    for module in modules:
        run_python(code.format(module))  # writes the bytecode and fills the file cache
    seconds = samples()
    for module in modules * IMPORT_REPEATS:
        seconds[module].append(float(run_python(code.format(module))))
    return seconds
