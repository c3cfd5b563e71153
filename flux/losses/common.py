"""What the families of losses have in common: checks of their arguments, and ``y * log(p)``."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from flux.core.box import Box
from flux.core.operands import as_array
from flux.dtypes import SINGLE, is_bfloat16
from flux.errors import ShapeError
from flux.functional.activations.common import as_floats
from flux.functional.arguments import number
from flux.losses.denominators import mean_of_products
from flux.losses.weights import aligned, checked_weights, ignoring, masked, note_ignored
from flux.numpy_api.reductions_and_products import mean_
from flux.ops.elementwise import cast, chain
from flux.tree.leaves import Array, briefly

Aggregate = Callable[[Array], Array]
_Loss = TypeVar("_Loss", bound=Callable[..., Array])

MEANS: list[Callable[..., Array]] = []


def mean_over_examples(loss: _Loss) -> _Loss:
    """Declare that by default its value on a data set is the mean of those on the batches."""
    MEANS.append(loss)  # an attribute would pass to a wrapper, with functools.wraps
    return loss


def paired(loss: str, prediction: Array, target: Array) -> tuple[Array, Array]:
    """Return both in the prediction's dtype, if the target has its shape or is one number."""
    prediction, target = as_floats(prediction), as_array(target)
    if target.shape not in (prediction.shape, ()):
        raise ShapeError(
            f"{loss} got a prediction of shape {prediction.shape} and a target of shape "
            f"{target.shape}. They must be equal, as broadcasting would compare the wrong pairs: "
            "reshape one, for example with target[:, None], or end the model in lambda y: y[:, 0]."
        )
    return prediction, like(prediction, target)


def weighed_pair(
    loss: str, prediction: Array, target: Array, weights: Array, ignore_index: int | None = None
) -> tuple[Array, Array, Array | None]:
    """Return the ``paired`` arrays, with 1 wherever they do not count, and their weights."""
    p, y = paired(loss, prediction, target)
    note_ignored(loss, ignore_index, target)
    if weights is None and ignore_index is None:
        return p, y, None
    w = checked_weights(loss, weights, p.shape, p.dtype)
    w = ignoring(loss, w, np.broadcast_to(as_array(target), p.shape), ignore_index, p.dtype)
    return masked(w, p), masked(w, np.broadcast_to(y, p.shape)), w


def like(prediction: Array, target: Array) -> Array:
    return target if target.dtype.kind == "c" else cast(target, prediction.dtype)


def folded(loss: str, agg: Aggregate, losses: Array, weights: Array | None = None) -> Array:
    if weights is not None:
        products = weighted(aligned(weights, losses.ndim), losses)
        if agg is np.mean:
            return mean_of_products(products, weights, losses.dtype)
        losses = cast(products, losses.dtype)
    if agg is np.mean and isinstance(losses, Box):
        return mean_(losses)  # NumPy's dispatch would be a fiftieth of a small model's step
    if not callable(agg):
        raise TypeError(
            f"{loss} needs a function for agg, such as np.sum or flux.identity, "
            f"but got {briefly(agg)}."
        )
    if is_bfloat16(losses.dtype):  # which NumPy would round after each term of a sum
        return cast(as_array(agg(cast(losses, SINGLE))), losses.dtype)
    return agg(losses)


def weighted_mean(values: Array, weights: Array) -> Array:
    """Return the mean of ``values`` by ``weights``, which has their leading axes, as a loss does.

    What has a weight of 0 may be NaN, and if all do, the mean is 0. Training then counts each batch
    by the sum of its weights.
    """
    values = as_floats(values)
    w = checked_weights("weighted_mean", weights, values.shape, values.dtype)
    return folded("weighted_mean", np.mean, values, w)


def epsilon(loss: str, eps: float | None, prediction: Array) -> float:
    if eps is None:
        # That of float16 is as large as the probability of one class in a thousand.
        return float(np.finfo(np.promote_types(prediction.dtype, np.float32)).eps)
    return number(loss, "eps", eps, least=0)


def log(x: Array) -> Array:
    """``np.log``, for which 0 is no cause for a warning."""
    with np.errstate(divide="ignore"):
        return np.log(x)


def weighted(weights: Array, terms: Array) -> Array:
    """``weights * terms``, where a term of weight 0 adds nothing even if it is infinite."""
    with np.errstate(invalid="ignore"):
        return chain(weights, terms)
