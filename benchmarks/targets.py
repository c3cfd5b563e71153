"""The ratios that flux is judged by. A ratio is None when either side was not measured."""

from statistics import median
from typing import NamedTuple

from contenders import CONTENDERS
from measure import Result, Samples
from workloads import WORKLOADS

IMPORT_TARGET = 2.0


class Comparison(NamedTuple):
    ratio: float | None
    target: float

    @property
    def met(self) -> bool:
        return self.ratio is not None and self.ratio <= self.target


def compare(ours: list[float] | None, theirs: list[float] | None, target: float) -> Comparison:
    return Comparison(median(ours) / median(theirs) if ours and theirs else None, target)


def comparisons(name: str, result: Result) -> dict[str, Comparison]:
    workload = WORKLOADS[name]
    step, cold, warm, memory = result.step, result.cold, result.warm, result.memory
    peers = [times for contender, times in step.items() if CONTENDERS[contender].peer]
    fastest = min(peers, key=median, default=None)
    return {
        "flux ÷ fastest peer": compare(step.get("flux"), fastest, workload.step_target),
        "Eager ÷ PyTorch": compare(
            step.get("flux-eager"), step.get("torch"), workload.eager_target
        ),
        "Cold ÷ JAX cold": compare(cold.get("flux"), cold.get("jax"), workload.cold_target),
        "Warm ÷ JAX cold": compare(warm.get("flux"), cold.get("jax"), workload.warm_target),
        "Memory ÷ PyTorch": compare(
            memory.get("flux"), memory.get("torch"), workload.memory_target
        ),
    }


def import_comparison(seconds: Samples) -> Comparison:
    return compare(seconds.get("flux"), seconds.get("numpy"), IMPORT_TARGET)
