"""``fit`` and ``evaluate``: short cuts for a model that maps inputs to targets."""

from collections.abc import Iterable
from numbers import Real
from typing import Any

from flux.data.columns import columns_of, matched
from flux.data.loader import DataLoader
from flux.data.observations import as_dataset, count_observations, sources
from flux.habits import knows_habits
from flux.inspection.building import build_from
from flux.layers.padded import call_with
from flux.optim.adams import Adam
from flux.optim.rules import Rule
from flux.optim.states import OptimiserState
from flux.tracker.gradients import Function
from flux.training.history import History, Unscored
from flux.training.inference import mean_results
from flux.training.loop import train
from flux.training.metrics.scoring import Metrics, prediction_first
from flux.training.validation_split import held_out
from flux.tree.leaves import briefly

_BATCH_SIZE = 32


@knows_habits
def fit(
    model: Any,
    x: Any,
    y: Any,
    loss: Function,
    opt: OptimiserState | Rule = Adam(),  # noqa: B008  # a rule is immutable
    *,
    epochs: int = 1,
    batch_size: int | None = None,
    shuffle: bool | None = None,
    validation: Any = None,
    metrics: Any = (),
    callbacks: Any = (),
    progress: bool | None = None,
    compile: bool = True,
    distributed: bool = False,
) -> History:
    """Train ``model`` to lower ``loss(model(x), y)``, in shuffled batches of 32 by default.

    ``x`` and ``y`` are any data sets that a ``DataLoader`` takes; a tuple ``x`` gives the model
    several arguments. If ``x`` holds ``(input, target)`` pairs, or is a loader of them, ``y`` is
    ``None``. ``validation`` is ``(x, y)``, such a set or loader, or the share of the data to hold
    out from its end. ``metrics`` is a list or dict of functions of ``(prediction, target)``,
    each reported for the whole epoch. Parameters called ``y_true`` and ``y_pred`` go by name.
    ``opt`` is a rule, or a state such as ``history.opt`` to go on from. ``train`` has the rest.
    """
    objective, data = _objective(loss, metrics), _paired(x, y)
    if isinstance(data, DataLoader) and (batch_size, shuffle) != (None, None):
        raise TypeError("x is a loader, so give batch_size and shuffle to it and not to fit.")
    build_from(model, data)
    if isinstance(validation, Real):
        data, validation = held_out(model, data, validation)
    size = _BATCH_SIZE if batch_size is None else batch_size
    loader = _loader("x", data, size, shuffle=shuffle is None or shuffle)
    if validation is not None:
        is_pair = isinstance(validation, tuple | list) and len(validation) == 2
        if is_pair and not all(isinstance(part, tuple) for part in validation):
            validation = _paired(*validation)
        validation = _loader("validation", validation, loader.batch_size)
    options = epochs, validation, callbacks, progress, compile, distributed
    return train(objective, model, loader, opt, *options)


@knows_habits
def evaluate(
    model: Any,
    x: Any,
    y: Any,
    loss: Function,
    *,
    metrics: Any = (),
    batch_size: int = 256,
    compile: bool = True,
) -> dict[str, float]:
    """Return ``"loss"`` and each metric, in test mode.

    ``"loss"`` is the mean of the batches' losses, weighted by their sizes. A loss that is no mean
    over examples, such as RMSE, has its value for the whole set only as one of the ``metrics``.
    The arguments are as in ``fit``. A loader keeps its own batch size.
    """
    batches: Iterable[Any] = matched(_loader("x", _paired(x, y), batch_size), columns_of(model))
    return mean_results(_objective(loss, metrics), model, batches, model, compile).settle().values()


def _objective(loss: Function, metrics: Any) -> Function:
    """Turn a loss of the prediction into a loss of the model, as ``train`` takes."""
    if not callable(loss):
        raise TypeError(
            "loss must be a function of the prediction and the target, such as flux.mse, "
            f"but is {briefly(loss)}."
        )
    ordered, scorer = prediction_first(loss), Metrics(metrics)

    def objective(model: Any, *batch: Any) -> Any:
        if len(batch) != 2:
            raise ValueError(
                f"Each batch must be a pair (inputs, targets), but this has {len(batch)} part(s). "
                "Pass y, and several inputs as one tuple: ((a, b), y)."
            )
        prediction = call_with(model, batch[0])
        result = ordered(prediction, batch[1])
        if not scorer.named:
            return result
        return (*(result if isinstance(result, tuple) else [result]), Unscored(prediction, scorer))

    objective.__qualname__ = f"The model with {getattr(loss, '__name__', 'its loss')}"
    return objective


def _paired(x: Any, y: Any) -> Any:
    if y is None:
        return x
    if isinstance(x, DataLoader):
        raise TypeError("x is a loader, so it must give the targets too, and y must be None.")
    return x, y


def _refuse_batches(name: str, data: Any) -> None:
    """Catch a list of batches, which would be stacked as if each were one observation."""
    if not (isinstance(data, list) and data and isinstance(data[0], tuple | list)):
        return
    shapes = [getattr(part, "shape", ()) for _, part in sources(tuple(data[0]))]
    if len(shapes) > 1 and len(shapes[0]) > 1 and len({shape[:1] for shape in shapes}) == 1:
        raise TypeError(
            f"{name} is a list of pairs with shapes {shapes}, which may be batches or "
            "observations. Give batches to flux.train, or join them with np.concatenate. For "
            "observations pass flux.DataLoader(pairs, batch_size)."
        )


def _loader(name: str, data: Any, batch_size: int, shuffle: bool = False) -> DataLoader:
    if not isinstance(data, DataLoader):
        _refuse_batches(name, data)
        data = as_dataset(data)
        data = DataLoader(data, min(batch_size, count_observations(data) or 1), shuffle)
    if not len(data):
        raise ValueError(f"{name} has no observations.")
    return data  # type: ignore[no-any-return]
