"""Choosing the products that sum in a way of their own.

That changes a result, so it is settled here from a product's whole sizes, before bands cut them.
Looking at a size that varies leaves a condition on it, so every plan chooses alike.
"""

from flux.backends.cpu.products.blocking import FEW_ROWS
from flux.compiler.kernels import Kernel, Product, Summing
from flux.compiler.program import Launch, Step
from flux.dtypes import SINGLE, is_half

_SHORTEST_SIDE = 64
"""Of a product whose sums outweigh rounding and packing both operands."""


def with_summing(step: Step, allows_coarse: bool) -> Step:
    if not (isinstance(step, Launch) and (product := step.kernel.product)):
        return step
    if allows_coarse and _is_large(step.kernel, product):
        kernel = step.kernel._replace(summing=Summing.COARSE)
        return step._replace(name=f"bfloat16 {step.name}", kernel=kernel)
    if is_half(step.refs[1].dtype) and _is_of_dots(product):
        return step._replace(kernel=step.kernel._replace(summing=Summing.DEALT))
    return step


def _is_large(kernel: Kernel, product: Product) -> bool:
    sides = product.rows, product.depth, product.columns
    return kernel.operands[0].dtype == SINGLE and all(side >= _SHORTEST_SIDE for side in sides)


def _is_of_dots(product: Product) -> bool:
    """Tell whether it has a few rows, and both operands lie along the inner axis."""
    a, b = product
    lies_along = a.columns[0].stride == 1 == b.rows[0].stride
    return product.is_even and lies_along and product.rows <= FEW_ROWS
