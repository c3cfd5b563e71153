"""What the arguments of losses may hold. Each check joins a compiled plan, and lets NaN pass."""

import numpy as np

from flux.core.trace import pure
from flux.dtypes import kind_of
from flux.functional.activations.logits import squash_behind
from flux.functional.norms import widened
from flux.ops.checks import Require
from flux.ops.elementwise import cast
from flux.tree.leaves import Array

SLACK = 2e-3
"""How far rounding may take a number past its limit: two steps of half precision at 1."""
HIGHEST_FLOOR = 0.01
"""The most that probabilities are clipped to, or raised by, to keep their logarithms finite."""


def require(holds: Array, message: str) -> None:
    Require(ValueError, message)(holds)


def require_chances(loss: str, name: str, x: Array, fix: str) -> None:
    require(is_chance(x), f"{loss} needs {name} from 0 to 1 but got others. {fix}")


def require_binary_target(loss: str, target: Array) -> None:
    fix = "Compare labels with the one that means yes, as in y == 255, or scale pixels to [0, 1]."
    require_chances(loss, "targets", target, fix)


def require_logits(loss: str, prediction: Array) -> None:
    if made := squash_behind(prediction):
        instead = "binarycrossentropy" if made.classes is None else "crossentropy"
        raise ValueError(
            f"{loss} needs logits but got the probabilities from a {made.name}. "
            f"Remove that {made.name} from the model"
            + (f", or use flux.{instead}." if loss.startswith("logit") else ".")
        )


def require_once(loss: str, name: str, logits: Array) -> None:
    """Refuse the ``logits`` behind a softmax or sigmoid if they came from another."""
    if (made := squash_behind(logits)) and made.name == name:
        raise ValueError(f"{loss} got the {name} of a {name}. Remove one of the two.")


def require_choice(loss: str, p: Array) -> None:
    if (made := squash_behind(p)) and made.classes == 1:
        raise ValueError(
            f"{loss} got the softmax of one output, which is always 1. Use flux.sigmoid instead."
        )


def clamped(x: Array) -> Array:
    """Undo rounding below 0, with a slope of 1 at 0 itself."""
    return np.where(x < 0, 0, x)


@pure
def is_chance(x: Array) -> Array:
    return ~((x < -SLACK) | (x > 1 + SLACK))


@pure
def is_not_negative(x: Array) -> Array:
    return ~(x < -SLACK)


@pure
def is_sign(x: Array) -> Array:
    return ~(np.abs(np.abs(x) - 1) > SLACK)


@pure
def is_distribution(x: Array, axis: int) -> Array:
    """Tell the rows that are probabilities, or all zeros, as those of padding are.

    They may have been rounded, once been subnormal in half precision, or raised to a small floor.
    """
    x = widened(x) if kind_of(x.dtype) == "f" else cast(x, np.float32)
    classes, total, least = x.shape[axis], np.sum(x, axis), np.min(x, axis)
    slack, raised = 0.03 + 2e-7 * classes, classes * np.clip(least, 0, HIGHEST_FLOOR)
    is_off = (total > 1 + slack + raised) | ((total < 1 - slack) & (total != 0))
    return ~(is_off | (least < -SLACK))


@pure
def is_one_choice(x: Array, axis: int) -> Array:
    """Tell the rows that could be probabilities with any class weights, or one weighted label.

    That leaves several ones, a mask of 255, and negative numbers beside others, as logits have.
    """
    if x.dtype.kind == "b":
        return np.sum(x, axis) <= 1
    x = widened(x) if kind_of(x.dtype) == "f" else cast(x, np.float32)
    is_mask = (np.sum(x == 1, axis) > 1) | np.any(x == 255, axis)
    return ~(is_mask | ((np.min(x, axis) < -SLACK) & (np.sum(x != 0, axis) > 1)))
