"""Running a model without training it."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from flux.core.capture import Loan
from flux.data.columns import inputs_to_predict
from flux.data.loader import DataLoader, borrowed_batches
from flux.data.observations import as_dataset, count_observations, select
from flux.devices.placement import delivered
from flux.errors import ShapeError
from flux.habits import knows_habits
from flux.jit.compile import call_compiled
from flux.jit.plain_models import call_model
from flux.jit.plan_cache import cache_of
from flux.layers.padded import call_with
from flux.losses.denominators import weighed_call
from flux.system.interrupts import uninterrupted
from flux.tracker.gradients import Function, call_clearly
from flux.training.batches import lent, unpacked
from flux.training.history import Means
from flux.tree.leaves import Tree, is_array
from flux.tree.modes import evaluating
from flux.tree.transaction import Trial


@knows_habits
def predict(model: Any, x: Any, batch_size: int = 256, compile: bool = True) -> Any:
    """Return ``model(x)`` in test mode, computed a batch at a time, and on the host.

    ``x`` is any data set that a ``DataLoader`` takes. A tuple gives the model several arguments.
    An explicit ``trainmode`` holds, as for Monte Carlo dropout, but no buffer changes.
    """
    if isinstance(x, DataLoader):
        raise TypeError(
            "predict takes the inputs themselves, as in predict(model, x), not a loader."
        )
    x = inputs_to_predict(model, as_dataset(x))
    count = count_observations(x)
    batches = DataLoader(x, min(batch_size, count)) if count else [select(x, slice(0))]
    cache = cache_of(model, "predict") if compile else None

    def run(batch: Any) -> Any:
        with evaluating(), Trial(keeps_draws=True):
            if cache is None:
                return _call(model, batch)
            return call_model(cache, _call, model, batch)

    results = (uninterrupted(run, batch) for batch in borrowed_batches(batches))
    sizes = [min(batch_size, count - start) for start in range(0, count, batch_size)]
    return _joined([delivered(result, "cpu") for result in results], sizes)


def mean_results(
    loss: Function, model: Tree, data: Iterable[Any], owner: Any, compile: bool
) -> Means:
    """Average what ``loss`` returns over ``data``, in test mode. ``owner`` keeps the plans."""
    cache = cache_of(owner, "evaluate" if owner is model else "validate") if compile else None

    def run(batch: Any) -> Any:
        with evaluating(), Trial(keeps_draws=True):
            if cache is None or not cache.compiles:
                return call_clearly(
                    partial(weighed_call, loss), model, *lent(Loan(), unpacked(batch))
                )
            return call_compiled(cache, weighed_call, (loss, model, *unpacked(batch)), {})

    means = Means()
    for batch in borrowed_batches(data):
        means.add(uninterrupted(run, batch), batch)
    return means


def _call(model: Any, inputs: Any) -> Any:
    return call_clearly(lambda model: call_with(model, inputs), model)


def _joined(parts: list[Any], sizes: list[int]) -> Any:
    first = parts[0]
    if isinstance(first, dict):
        return {name: _joined([part[name] for part in parts], sizes) for name in first}
    if isinstance(first, list | tuple):
        columns = [_joined(list(column), sizes) for column in zip(*parts, strict=True)]
        return columns if isinstance(first, list) else tuple.__new__(type(first), columns)
    if not (is_array(first) and first.ndim):
        raise ShapeError(
            f"predict joins batches along the first axis, but the model returned "
            f"{type(first).__name__}, which has none. Call the model directly."
        )
    is_fixed = len(parts) > 1 and all(len(part) == len(first) for part in parts)
    if is_fixed and (sizes[0] != sizes[-1] or len(first) % sizes[0]):
        raise ShapeError(
            f"predict joins batches along the first axis, but an output of shape {first.shape} "
            "has no row for each example. Put the batch first in it, or call the model directly."
        )
    return np.concatenate(parts)
