"""The method for work whose steps differ: time whole runs, a stretch at a time and in turns."""

import itertools
import math
from contextlib import ExitStack
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

from contenders import CONTENDERS
from measure import Result, check_agreement, limit
from processes import PATIENCE_SECONDS, BenchmarkError, OutOfTime, Process
from suites import PEERS, WORKLOADS
from worker import Step

QUICK_SHARE = 1 / 10  # of a run's steps
FAR_BEHIND = 1.5  # so much slower that the rest of a steady run would change no verdict
CHECKED_STEPS = 4
DRIFT = 1e-2  # between the contenders' mean results, as training magnifies their rounding

Run = dict[str, list[Step]]  # the steps that each contender has taken


class Race:
    """One workload's whole run, and then its steady ones, among those that keep up."""

    def __init__(self, workload: str, rounds: int, quick: bool) -> None:
        self.workload, self.quick = workload, quick
        steps = WORKLOADS[workload].model.steps
        self.steps = math.ceil(QUICK_SHARE * steps) if quick else steps
        self.stretches = min(rounds, self.steps)
        self.processes: dict[str, Process] = {}
        self.result = Result()

    def measure(self, contenders: list[str], warm: list[str]) -> Result:
        """Those in ``warm`` keep their usual cache, as all do in a quick race."""
        with TemporaryDirectory() as folder, ExitStack() as stack:
            # PyTorch goes first, to set a time limit for the others.
            for name in sorted(contenders, key=lambda name: name != "torch"):
                # JAX has no disk cache unless asked, and writing one would slow it.
                cache = None if self.quick or name in ("jax", *warm) else Path(folder, name)
                process = stack.enter_context(Process(name, self.workload, "cpu", cache))
                self.processes[name] = process
                process.send("prepare")
            for name in contenders:
                self.answer(name)
            whole, *steady = [self.run(number) for number in range(WORKLOADS[self.workload].runs)]

        try:
            self.check(whole, steady)
        except BenchmarkError as error:
            return Result(failures=[*self.result.failures, str(error)])
        for name in contenders:
            if name in whole and not self.quick:
                self.result.epoch[name] = [seconds for seconds, _ in whole[name]]
            if name in self.processes:
                self.result.step[name] = [pace(run[name]) for run in steady]
        return self.result

    def run(self, number: int) -> Run:
        """Run 0 is the whole one."""
        run: Run = {name: [] for name in self.processes}
        first, order = number * self.steps, list(self.processes)
        bounds = [first + self.steps * i // self.stretches for i in range(self.stretches + 1)]
        for start, stop in itertools.pairwise(bounds):
            for name in order:
                left = self.allowance(name, run) - elapsed(run[name])
                self.processes[name].send("take_steps", start, stop, bounds[-1], left)
                run[name] += self.answer(name, left) or []
            run = {name: run[name] for name in self.processes}
            order = [name for name in order[1:] + order[:1] if name in run]
            if number:
                order = [name for name in order if not is_far_behind(name, run)]
        return run

    def allowance(self, name: str, run: Run) -> float:
        """The seconds for this run, going by the best peer's pace so far. flux is waited for."""
        if name == "flux":
            return math.inf
        wholes = {each: self.steps * pace(steps) for each, steps in run.items() if steps}
        return max(limit(wholes), CONTENDERS[name].grace_seconds)

    def answer(self, name: str, seconds: float = math.inf) -> list[Step] | None:
        """A contender that gives none takes no further part."""
        try:
            reply = self.processes[name].receive(max(min(seconds, PATIENCE_SECONDS), 0))
            if reply is not None:
                return reply
            self.result.cut_off.append(name)
        except BenchmarkError as error:
            if isinstance(error, OutOfTime) and seconds < PATIENCE_SECONDS:
                self.result.cut_off.append(name)
            else:
                self.result.failures.append(str(error))
        self.processes.pop(name).close()
        return None

    def check(self, whole: Run, steady: list[Run]) -> None:
        """The first steps must agree closely, and each run that was finished must on average."""
        openings = {name: sizes(steps[:CHECKED_STEPS]) for name, steps in whole.items()}
        check_agreement(self.workload, openings)
        for run in whole, *steady:
            means = {
                name: mean(sizes(each)) for name, each in run.items() if len(each) == self.steps
            }
            if means and not math.isclose(min(means.values()), max(means.values()), rel_tol=DRIFT):
                raise BenchmarkError(
                    f"the mean results of a run of {self.workload} differ: {means}"
                )


def is_far_behind(name: str, run: Run) -> bool:
    """A peer is measured against the best peer, and eager flux against compiled flux."""
    others = PEERS if name in PEERS else ("flux",)
    return any(pace(run[name]) > FAR_BEHIND * pace(run[each]) for each in others if each in run)


def elapsed(steps: list[Step]) -> float:
    return sum(seconds for seconds, _ in steps)


def pace(steps: list[Step]) -> float:
    return elapsed(steps) / len(steps)


def sizes(steps: list[Step]) -> list[float]:
    return [size for _, each in steps for size in each]
