"""Choosing the products that gain from rounding their operands to bfloat16, as pairs.c does."""

from flux.backends.cpu.toolchain import Target
from flux.compiler.program import Launch, Step
from flux.dtypes import SINGLE

_SHORTEST_SIDE = 64
"""Of a product whose sums outweigh rounding and packing both operands."""


def with_coarse_products(steps: list[Step], target: Target) -> list[Step]:
    return list(map(_coarse, steps)) if target.has_pairs else steps


def _coarse(step: Step) -> Step:
    if not (isinstance(step, Launch) and (product := step.kernel.product)):
        return step
    sides = product.rows, product.depth, product.columns
    if step.kernel.operands[0].dtype != SINGLE or any(side < _SHORTEST_SIDE for side in sides):
        return step
    return step._replace(name=f"bfloat16 {step.name}", kernel=step.kernel._replace(is_coarse=True))
