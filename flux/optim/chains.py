"""Rules that arrange other rules. They are plain data, which ``pipeline`` acts on."""

from typing import Any

import numpy as np

from flux.dtypes import kind_of
from flux.optim.rules import Rule, Slots, require_rule, zeros
from flux.tree.leaves import Array


class AccumGrad(Rule):
    """Passes on the mean of every ``n`` gradients. In between, the rules after it are skipped.

    In training, each gradient counts by the size of its batch, or by the weights of a weighted
    loss, and an epoch's end closes a window.
    """

    n: int

    def init(self, x: Array) -> Slots:
        return zeros(x)


class OptimiserChain(Rule):
    """Applies ``rules`` from left to right: each one's step is the next one's gradient."""

    rules: tuple[Rule, ...]

    def __init__(self, *rules: Rule) -> None:
        for rule in rules:
            require_rule("OptimiserChain", rule)
            if isinstance(rule, MixedPrecision):
                raise ValueError("MixedPrecision must go around an OptimiserChain, not inside it.")
        self.rules = tuple(stage for rule in rules for stage in rule.stages)

    def __repr__(self) -> str:
        return f"OptimiserChain({', '.join(map(repr, self.rules))})"

    @property
    def stages(self) -> tuple[Rule, ...]:
        return self.rules


class MixedPrecision(Rule):
    """Lets ``rule`` train a master copy in ``dtype``, so that steps too small for a weight add up.

    Float16 and bfloat16 weights get a float32 copy without it.
    """

    rule: Rule
    dtype: Any = np.float32

    def __post_init__(self) -> None:
        require_rule("MixedPrecision", self.rule)
        vars(self)["dtype"] = np.dtype(self.dtype)
        if kind_of(self.dtype) != "f":
            raise ValueError(f"MixedPrecision needs a float dtype but got {self.dtype}.")

    @property
    def stages(self) -> tuple[Rule, ...]:
        return self.rule.stages
