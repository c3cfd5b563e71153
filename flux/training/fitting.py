"""``fit`` and ``evaluate``: short cuts for a model that maps inputs to targets."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from flux.core.frames import is_frame
from flux.core.operands import as_array
from flux.data.columns import columns_of, matched
from flux.data.image_folders import ImageFolder
from flux.data.loader import DataLoader
from flux.data.observations import as_dataset, count_observations, map_sources, sources
from flux.data.views import mapobs
from flux.errors import ShapeError
from flux.habits import knows_habits
from flux.inspection.building import build_from
from flux.jit.precision import Precision
from flux.losses.weights import checked_weights
from flux.optim.adams import Adam
from flux.optim.rules import Rule
from flux.optim.states import OptimiserState
from flux.tracker.gradients import Function
from flux.training.history import History
from flux.training.inference import mean_results
from flux.training.loop import train
from flux.training.objective import Objective
from flux.training.validation_split import held_out
from flux.tree.leaves import is_array

_BATCH_SIZE = 32


@knows_habits
def fit(
    model: Any,
    x: Any,
    y: Any,
    loss: Function | Mapping[Any, Function],
    opt: OptimiserState | Rule = Adam(),  # noqa: B008  # a rule is immutable
    *,
    epochs: int = 1,
    batch_size: int | None = None,
    shuffle: bool | None = None,
    validation: Any = None,
    metrics: Any = (),
    sample_weight: Any = None,
    class_weight: Any = None,
    loss_weights: Mapping[Any, float] | None = None,
    callbacks: Any = (),
    progress: bool | None = None,
    compile: bool = True,
    distributed: bool = False,
    precision: Precision = "f32",
) -> History:
    """Train ``model`` to lower ``loss(model(x), y)``, in shuffled batches of 32 by default.

    ``x`` and ``y`` are any data sets that a ``DataLoader`` takes; a tuple ``x`` gives the model
    several arguments. If ``x`` holds ``(input, target)`` pairs, or is a loader of them, ``y`` is
    ``None``. ``validation`` is ``(x, y)``, such a set or loader, or the share of the data to hold
    out from its end. ``metrics`` is a list or dict of functions of ``(prediction, target)``,
    each reported for the whole epoch. Parameters called ``y_true`` and ``y_pred`` go by name.
    ``opt`` is a rule, or a state such as ``history.opt`` to go on from. ``train`` has the rest.

    ``sample_weight`` has a weight for each example or position, for the loss and the metrics. It
    may also be a third part of ``validation``, or of a loader's batches. ``class_weight`` is a dict
    from label to weight, or ``"balanced"``, and weighs the loss alone, in validation too. For a
    model with several outputs, ``loss`` is a dict by output, and so are ``loss_weights`` and, where
    they differ by output, ``metrics`` and the weights.
    """
    objective = Objective(loss, metrics, class_weight, loss_weights)
    data = _paired(x, y, sample_weight)
    if isinstance(data, DataLoader) and (batch_size, shuffle) != (None, None):
        raise TypeError("x is a loader, so give batch_size and shuffle to it and not to fit.")
    _refuse_batches("x", data)  # before they give the model wrong sizes
    build_from(model, data)
    if isinstance(validation, Real):
        data, validation = held_out(model, data, validation)
    size = _BATCH_SIZE if batch_size is None else batch_size
    loader = _loader("x", data, size, shuffle=shuffle is None or shuffle)
    if validation is not None:
        validation = _loader("validation", _validation_set(validation), loader.batch_size)
    options = epochs, validation, callbacks, progress, compile, distributed, precision
    in_its_order = matched(loader, columns_of(model), is_training=True)
    return train(objective.function(model, in_its_order), model, loader, opt, *options)


@knows_habits
def evaluate(
    model: Any,
    x: Any,
    y: Any,
    loss: Function | Mapping[Any, Function],
    *,
    metrics: Any = (),
    sample_weight: Any = None,
    class_weight: Any = None,
    loss_weights: Mapping[Any, float] | None = None,
    batch_size: int = 256,
    compile: bool = True,
) -> dict[str, float]:
    """Return ``"loss"`` and each metric, in test mode.

    ``"loss"`` is the mean of the batches' losses, by their sizes or weights. A loss that is no mean
    over examples, such as RMSE, has its value for the whole set only as one of the ``metrics``.
    The arguments are as in ``fit``. A loader keeps its own batch size.
    """
    objective = Objective(loss, metrics, class_weight, loss_weights)
    loader = matched(_loader("x", _paired(x, y, sample_weight), batch_size), columns_of(model))
    means = mean_results(objective.function(model, loader), model, loader, model, compile)
    return means.settle().values()


def _paired(x: Any, y: Any, weights: Any = None) -> Any:
    """Return one data set, or loader, of inputs, targets and any weights."""
    if isinstance(x, DataLoader) and (y is not None or weights is not None):
        raise TypeError(
            "x is a loader, so it must give the targets too, and y must be None. So must "
            "sample_weight: let the loader give (input, target, weight)."
        )
    if isinstance(x, ImageFolder) and x.classes and y is not None:
        raise TypeError("x is a folder with labels, so y must be None. For others, pass x.images.")
    for name, own, other in ("x", x, y), ("y", y, x):
        if _is_list_of_columns(own, other):
            raise TypeError(f"{name} is a list of {len(own)} arrays. Pass several as a tuple.")
    data = x if y is None else (x, y)
    if weights is None:
        return data
    weights = _checked_weights(weights, count_observations(as_dataset(data)))
    if isinstance(data, tuple):
        return *data, weights
    return mapobs(lambda batch: (*batch[0], batch[1]), (data, weights), batched=True)


def _is_list_of_columns(data: Any, other: Any) -> bool:
    """Recognise Keras's ``[a, b]`` for several inputs or targets, which here is two examples."""
    if not (isinstance(data, list) and data and is_array(other) and other.ndim):
        return False
    rows = other.shape[0]
    return len(data) != rows and all(is_array(part) and part.shape[:1] == (rows,) for part in data)


def _checked_weights(weights: Any, count: int) -> Any:
    """Find a mistake before training starts, and not in some batch."""
    weights = as_dataset(weights)
    for path, part in sources(weights, "sample_weight"):
        is_number = isinstance(part, Real) or getattr(part, "shape", None) == ()
        if is_number or len(part) != count:
            found = f"is {part}" if is_number else f"has {len(part)}"
            raise ShapeError(
                f"{path} needs a weight for each of the {count} examples, but {found}. For a "
                "weight for each class, pass class_weight=."
            )
        if is_array(part) or is_frame(part):
            part = as_array(part)
            if not np.any(checked_weights(path, part, part.shape, np.float32)):
                raise ValueError(f"{path} is all zeros, so no example would count.")
    return map_sources(lambda part: as_array(part) if is_frame(part) else part, weights)


def _validation_set(given: Any) -> Any:
    """Tell ``(x, y)`` and ``(x, y, sample_weight)`` from a few observations."""
    is_short = isinstance(given, tuple | list) and len(given) in (2, 3)
    if not is_short or all(isinstance(part, tuple) for part in given):
        return given
    are_observations = len(given) == 3 and isinstance(given, list) and not is_array(given[2])
    return given if are_observations else _paired(*given)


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
