"""The ratios that flux is judged by. A ratio is None when either side was not measured."""

import sys
from statistics import geometric_mean, median
from typing import NamedTuple

from measure import Result, Samples
from suites import GROWTH_TARGET, MAIN, PEERS, PRETRAINED, RESEARCH, SCALING, Suite

IMPORT_TARGET = 2.0
COMPILED_TARGET = 1.0  # a compiled step over an eager one
EPOCH_TARGET = 2.0  # the seconds that compiling may add to a first epoch
HEADLINES = {
    PEERS: "flux ÷ fastest peer",
    RESEARCH.rivals: "flux ÷ fastest peer",
    PRETRAINED.rivals: "flux ÷ fastest peer",
    ("torch",): "flux ÷ PyTorch",
    ("jax",): "flux ÷ JAX",
    ("flux",): "`flux.compile` ÷ `train_step`",
}


class Comparison(NamedTuple):
    ratio: float | None
    target: float | None = None

    @property
    def met(self) -> bool:
        return self.ratio is not None and (self.target is None or self.ratio <= self.target)


def compare(
    ours: list[float] | None, theirs: list[float] | None, target: float | None = None
) -> Comparison:
    if not ours or not theirs or median(theirs) == 0:  # a quick run may see memory grow by nothing
        return Comparison(None, target)
    return Comparison(median(ours) / median(theirs), target)


def comparisons(suite: Suite, name: str, result: Result, device: str) -> dict[str, Comparison]:
    """The first is the suite's headline."""
    return with_rivals(suite, name, result, device) | with_eager(suite, result, device)


def with_eager(suite: Suite, result: Result, device: str) -> dict[str, Comparison]:
    """What compiling gains and costs. The second is a difference in seconds, and not a ratio."""
    pair = suite.subject, "flux-eager"
    epochs = [result.epoch.get(name, []) for name in pair]
    steps = [result.step.get(name) for name in pair]
    if suite is SCALING:  # eager steps of that size are too slow to take turns
        steps = [times[1:] for times in epochs]
    delay = sum(epochs[0]) - sum(epochs[1]) if all(epochs) else None
    return {
        "Compiled ÷ eager": compare(*steps, COMPILED_TARGET if device == "cpu" else None),
        "Seconds added to the first epoch": Comparison(
            delay, EPOCH_TARGET if device == "cpu" else None
        ),
    }


def with_rivals(suite: Suite, name: str, result: Result, device: str) -> dict[str, Comparison]:
    workload = suite.workloads[name]
    step, cold, warm, memory = result.step, result.cold, result.warm, result.memory

    def against(rivals: tuple[str, ...], target: float | None = None) -> Comparison:
        times = (step[rival] for rival in rivals if rival in step)
        return compare(step.get(suite.subject), min(times, key=median, default=None), target)

    if suite is SCALING:
        return {
            title: compare(each.get("large"), each.get("small"), GROWTH_TARGET)
            for title, each in (("Time", step), ("Memory", memory))
        }
    if suite is MAIN and device != "cpu":
        return {
            "flux ÷ PyTorch": against(("torch", "torch-nchw"), workload.gpu_target),
            "flux ÷ fastest peer": against((*PEERS, "torch-nchw")),
        }
    target = (workload.step_target or suite.step_target) if device == "cpu" else None
    found = {HEADLINES[suite.rivals]: against(suite.rivals, target)}
    if suite is PRETRAINED and workload.memory_target is not None:
        peak = max(memory["flux"]) / 1e6 if "flux" in memory else None
        found["flux's peak in MB"] = Comparison(peak, workload.memory_target / 1e6)
        floor = [workload.model.weight_bytes / rate for rate in result.read_rates]
        found["Reading the weights ÷ flux"] = compare(floor, step.get("flux"))
    if suite is RESEARCH:
        whole = {name: [sum(times)] for name, times in result.epoch.items()}
        best = min((whole[peer] for peer in PEERS if peer in whole), default=None)
        return found | {
            "Whole ÷ fastest peer": compare(whole.get("flux"), best, workload.whole_target)
        }
    if suite is not MAIN:
        others = set(PEERS).intersection(step).difference(suite.rivals)
        return found | ({"flux ÷ fastest peer": against(PEERS)} if others else {})
    return found | {
        "Eager ÷ PyTorch": compare(
            step.get("flux-eager"), step.get("torch"), workload.eager_target
        ),
        "Cold ÷ JAX cold": compare(cold.get("flux"), cold.get("jax"), workload.cold_target),
        "Warm ÷ JAX cold": compare(warm.get("flux"), cold.get("jax"), workload.warm_target),
        "Memory ÷ PyTorch": compare(
            memory.get("flux"), memory.get("torch"), workload.memory_target
        ),
    }


def headlines(suite: Suite, results: dict[str, Result], device: str) -> dict[str, float]:
    found = {name: comparisons(suite, name, result, device) for name, result in results.items()}
    first = {name: next(iter(each.values())) for name, each in found.items()}
    return {name: each.ratio for name, each in first.items() if each.ratio is not None}


def mean_comparison(suite: Suite, results: dict[str, Result], device: str) -> Comparison:
    """Only a whole suite has one."""
    ratios = list(headlines(suite, results, device).values())
    if suite.mean_target is None or len(ratios) < len(suite.workloads):
        return Comparison(None)
    return Comparison(geometric_mean(ratios), suite.mean_target if device == "cpu" else None)


def import_comparison(seconds: Samples) -> Comparison:
    return compare(seconds.get("flux"), seconds.get("numpy"), IMPORT_TARGET)


def all_comparisons(suite: Suite, results: dict[str, Result], device: str) -> dict[str, Comparison]:
    found = {
        f"{name}, {title}": each
        for name, result in results.items()
        for title, each in comparisons(suite, name, result, device).items()
    }
    return found | {f"{suite.title}, geometric mean": mean_comparison(suite, results, device)}


def check(found: dict[str, Comparison]) -> bool:
    """Whether every target that was measured is met. Stdout is left to the manual's tables."""
    judged = {name: each for name, each in found.items() if None not in each}
    for name, each in judged.items():
        verdict = "met" if each.met else "MISSED"
        print(f"{verdict:6} {name}: {each.ratio:.2f}, target {each.target:g}", file=sys.stderr)
    if not judged:
        print("Nothing that has a target was measured.", file=sys.stderr)
    return bool(judged) and all(each.met for each in judged.values())
