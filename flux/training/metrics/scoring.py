"""Calling a user's loss and metrics: in which order, and on a batch or on a whole epoch."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from flux.core.capture import Loan
from flux.data.observations import as_dataset
from flux.devices.placement import delivered
from flux.losses import binary
from flux.losses.common import MEANS, weighted_mean
from flux.losses.denominators import Weighing, WeightedMean
from flux.numpy_api.one_hot import OneHotArray
from flux.system.notices import notify
from flux.training.batches import Output, lent
from flux.training.metrics.accuracy import accuracy
from flux.training.metrics.tallies import Chunk, Deferred, Tallied, bytes_in, join_latest, joined
from flux.tree.flattening import Flattened, map_leaves
from flux.tree.leaves import Array, Tree, briefly, is_array

MOST_KEPT = 2**30
"""Bytes of predictions and targets that an epoch may keep for its metrics."""

Metric = Callable[..., Any]

_THRESHOLDS: dict[Metric, float] = {
    binary.binarycrossentropy: 0.5,
    binary.binary_focal_loss: 0.5,
    binary.logitbinarycrossentropy: 0,
    binary.hinge_loss: 0,
    binary.squared_hinge_loss: 0,
}

_WORDS = {
    3: "true|truth|actual|gold|gt|obs|observed",
    2: "target|teacher",
    -1: "p|pred[a-z]*|hat|ŷ|score|prob[a-z]*|logit|out|output|input|forecast|hypothes[ei]s",
    1: "y|t|label|expected|ref|reference|real|test|val",
}
"""How surely a parameter is the target, by the first line that has a word of its name."""


def batchwise(metric: Metric) -> Metric:
    """Declare that ``metric`` is a mean over examples, so that no predictions are kept for it.

    It is called on each batch, and the results are averaged, weighted by the batches' sizes, or
    by their weights if it takes those.
    """
    return Batchwise(metric)


class Batchwise(functools.partial[Any]):
    pass


def _parameters(f: Any) -> list[inspect.Parameter]:
    try:
        parameters = list(inspect.signature(f, follow_wrapped=False).parameters.values())
        if parameters and parameters[0].kind is inspect.Parameter.VAR_POSITIONAL:
            parameters = list(inspect.signature(f).parameters.values())
    except (TypeError, ValueError):
        return []
    return parameters


def prediction_first(f: Metric) -> Metric:
    """Return ``f`` as a function of ``(prediction, target)``, whatever order its names show."""
    if len(parameters := _parameters(f)) < 2:
        return f
    first, second = parameters[:2]
    is_reversed = _is_reversed(first.name, second.name)
    if first.kind is inspect.Parameter.KEYWORD_ONLY:
        names = (second.name, first.name) if is_reversed else (first.name, second.name)
        return lambda *pair, **rest: f(**dict(zip(names, pair, strict=True)), **rest)
    return (lambda p, target, **rest: f(target, p, **rest)) if is_reversed else f


def weights_keyword(f: Metric) -> str | None:
    """Return the parameter that takes the examples' weights. In scikit-learn, both may exist."""
    return next((name for name in ("sample_weight", "weights") if _is_open(f, name)), None)


def _is_open(f: Metric, name: str) -> bool:
    """Tell whether ``f`` has an option of this name, which has not been given to it yet."""
    is_given = name in getattr(f, "keywords", ())
    return not is_given and any(parameter.name == name for parameter in _parameters(f)[2:])


class Reading(NamedTuple):
    """What a flux loss shows of an output and its target, and so need not be said again."""

    ignore_index: int | None = None
    threshold: float | None = None
    """Between no and yes, if each number of the output is a choice of its own."""
    axis: int = -1
    is_in_doubt: bool = False
    """Whether the loss ignores labels, but not just one label of the target as it was given."""

    @staticmethod
    def of(loss: Any) -> "Reading":
        given = loss.keywords if isinstance(loss, functools.partial) else {}
        threshold = next((t for f, t in _THRESHOLDS.items() if f is _inner(loss)), None)
        return Reading(given.get("ignore_index"), threshold, given.get("axis", -1))

    def having_seen(self, notes: list[tuple[int, Array]], target: Tree) -> "Reading":
        """Add what a call showed of a loss that hides its ``ignore_index``, as a lambda does."""
        if not notes or self.ignore_index is not None:
            return self
        labels = {label for label, _ in notes}
        if len(labels) > 1 or any(given is not target for _, given in notes):
            return self._replace(is_in_doubt=True)
        return self._replace(ignore_index=labels.pop())

    def lent_to(self, f: Metric) -> Metric:
        """Return a metric that reads as the loss does, wherever it has no setting of its own."""
        is_tallied = isinstance(f, Tallied)
        is_open = (
            vars(f).get("ignore_index", 0) is None if is_tallied else _is_open(f, "ignore_index")
        )
        if self.is_in_doubt and is_open:
            raise ValueError(
                f"The loss ignores some labels, but the metric {_named(f)[0]} cannot tell which, "
                "as the loss changes the target first or has several. Give the metric its own "
                "ignore_index=, with functools.partial if it is a function."
            )
        if isinstance(f, Tallied):
            per_output = None if self.threshold is None else True
            return f.with_defaults(**self._asdict(), per_output=per_output)
        if self.ignore_index is not None and is_open:
            f = functools.partial(f, ignore_index=self.ignore_index)
        if self.threshold == 0 and _inner(f) is accuracy and _is_open(f, "threshold"):
            return functools.partial(_accuracy_of_logits, f)
        return f


def _accuracy_of_logits(f: Metric, p: Array, target: Array, weights: Array = None) -> Array:
    is_single = np.ndim(p) == 1 or np.shape(p)[-1] == 1
    return f(p, target, threshold=0 if is_single else None, weights=weights)


def _is_reversed(first: str, second: str) -> bool:
    """Some call the prediction y, as in (y, t), and a target may be another model's prediction."""
    one, other = _sureness(first), _sureness(second)
    is_y_pred = other < 0 and second[0] == "y"
    return other < one == 3 or other < 0 < one or (is_y_pred and one == 0)


def _sureness(name: str) -> int:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    found = (n for n, words in _WORDS.items() if re.search(rf"(^y?|_)({words})s?\d*(_|$)", name))
    return next(found, 0)


def _is_mean(f: Any) -> bool:
    """Tell whether ``f`` is known to be a plain mean over examples."""
    if isinstance(f, functools.partial):
        keeps_mean = f.keywords.keys() <= {
            "threshold",
            "delta",
            "eps",
            "gamma",
            "margin",
            "ignore_index",
        }
        return isinstance(f, Batchwise) or (keeps_mean and not f.args and _is_mean(f.func))
    return any(f is mean for mean in MEANS)


def _inner(f: Any) -> Any:
    return f.func if isinstance(f, functools.partial) else f


class _Entry(NamedTuple):
    """A metric, as it is called for one output."""

    f: Metric
    keyword: str | None
    output: Output
    axis: int
    """Where the loss has the classes, which flux's metrics want last."""

    def __call__(self, name: str, *given: Tree) -> Any:
        prediction, target, weights = self.output.of(*given)
        if self.axis != -1:
            has_classes = np.ndim(target) == np.ndim(prediction)
            target = np.moveaxis(target, self.axis, -1) if has_classes else target
            prediction = np.moveaxis(prediction, self.axis, -1)
        if weights is None:
            return self.f(prediction, target)
        if self.keyword is None:
            _say_that_it_is_unweighted(name)
            return self.f(prediction, target)
        return self.f(prediction, target, **{self.keyword: weights})


@functools.cache
def _say_that_it_is_unweighted(name: str) -> None:
    notify(f"the metric {name} has no parameter weights or sample_weight, so it is unweighted.")


class Metrics:
    """Means and tallies are given each batch, and the others the whole epoch."""

    def __init__(self, metrics: Any, outputs: Mapping[Output, Reading]) -> None:
        """Take a function, a list of them, or a dict of them by their names or by output."""
        self.named: dict[str, _Entry] = {}
        self.whole: list[str] = []
        self._losses = ["loss", *(output.key("loss") for output in outputs)]
        by_name = {output.name: output for output in outputs if output.names}
        if not isinstance(metrics, Mapping):
            for output, reading in outputs.items():
                self._add_all(metrics, output, reading)
            return
        for name, f in metrics.items():
            if name in by_name:
                self._add_all(f, by_name[name], outputs[by_name[name]])
            elif by_name and (
                isinstance(f, list | tuple | Mapping | Tallied) or _inner(f) in MEANS
            ):
                Output(names=tuple(by_name)).require_known("the metrics", {name: f})
            else:
                self._add(name, f, Output(), outputs.get(Output(), Reading()))

    def _add_all(self, metrics: Any, output: Output, reading: Reading) -> None:
        metrics = metrics if isinstance(metrics, Mapping | list | tuple) else [metrics]
        for name, f in metrics.items() if isinstance(metrics, Mapping) else map(_named, metrics):
            self._add(name, f, output, reading)

    def _add(self, name: str, f: Any, output: Output, reading: Reading) -> None:
        if isinstance(f, type) and issubclass(f, Tallied):
            raise TypeError(f"{f.__name__} is a class. Pass flux.{f.__name__}().")
        if not callable(f):
            raise TypeError(
                "A metric is a function of the prediction and the target, such as "
                f"flux.accuracy, but this is {briefly(f)}."
            )
        if name == "<lambda>" or (name := output.key(name)) in (*self.named, *self._losses):
            raise ValueError(
                f"The metric {name} needs a name of its own. Pass a dict: metrics={{'name': f}}."
            )
        if isinstance(f, Tallied) and vars(f).get("average", "") is None:
            raise ValueError(f"A history holds one number for {name}, so give it an average.")
        suited = reading.lent_to(f)
        ordered = prediction_first(suited)
        if isinstance(f, Batchwise) and weights_keyword(f):
            ordered = functools.partial(_by_weight, ordered)
        axis = reading.axis if isinstance(f, Tallied) or _inner(f) is accuracy else -1
        self.named[name] = _Entry(ordered, weights_keyword(suited), output, axis)
        if not (isinstance(f, Tallied) or _is_mean(f)):
            self.whole.append(name)

    def of_batch(self, *given: Tree) -> tuple[Any, Chunk, Any]:
        """Score a prediction, its target and any weights.

        Return the figures as a loss would, with 0 for the ``whole``, and for those a chunk and its
        scorer.
        """
        prediction, *parts = delivered(given, "cpu")
        kept = (prediction, *as_dataset(tuple(parts))) if self.whole else ()
        parts = lent(Loan(), parts)  # they may be views of the data set
        with Weighing() as call:
            figures = {
                name: 0 if name in self.whole else entry(name, prediction, *parts)
                for name, entry in self.named.items()
            }
            result = call.weighed((0, figures))
        chunk = [_kept(leaf) for leaf in Flattened(kept).leaves if leaf is not None]
        return result, chunk, functools.partial(self._of_epoch, kept)

    def _of_epoch(self, like: Tree, chunks: list[Chunk]) -> dict[str, Any]:
        # Each gets its own copy, which it may change.
        return {name: self.named[name](name, *_shaped(like, joined(chunks))) for name in self.whole}


def _named(f: Any) -> tuple[str, Metric]:
    inner = _inner(f)
    name = getattr(inner, "__name__", type(inner).__name__)
    return name.lower() if isinstance(inner, Tallied) else name, f


def _by_weight(f: Metric, prediction: Tree, target: Tree, **weights: Array) -> Any:
    """Call a user's mean, and count it by its weights unless a flux function has seen to that."""
    if not weights:
        return f(prediction, target)
    (given,) = weights.values()
    total = np.sum(given, dtype=np.float64)
    figure = f(prediction, target, **weights) if total else 0.0
    is_counted = isinstance(figure, WeightedMean | Deferred)
    return figure if is_counted else weighted_mean(np.reshape(np.mean(figure), 1), [total])


def append_chunk(chunks: list[Chunk], chunk: Chunk) -> None:
    if chunks and (then := _shapes(chunks[0])) != (now := _shapes(chunk)):
        raise _unkept(f"one batch has rows of shapes {then} and another of {now}")
    if sum(map(bytes_in, [*chunks, chunk])) > MOST_KEPT:
        raise _unkept(f"they take more than the limit of {MOST_KEPT / 2**30:g} GiB")
    chunks += [chunk] if chunk else []
    join_latest(chunks)


def _kept(leaf: Any) -> Array:
    if not (is_array(leaf) or isinstance(leaf, np.generic)):
        raise _unkept(f"they hold a {type(leaf).__name__}, which is no array")
    return np.array(leaf.indices if isinstance(leaf, OneHotArray) else leaf, ndmin=1, subok=True)


def _shaped(like: Tree, chunk: Chunk) -> Tree:
    """Put the arrays of ``chunk`` back in the places that they were kept from."""
    arrays = iter(chunk)

    def fill(leaf: Any) -> Any:
        if isinstance(leaf, OneHotArray):
            return leaf.map_arrays(lambda _: next(arrays))
        return None if leaf is None else next(arrays)

    return map_leaves(fill, like)


def _shapes(chunk: Chunk) -> list[tuple[int, ...]]:
    return [array.shape[1:] for array in chunk]


def _unkept(reason: str) -> ValueError:
    return ValueError(
        f"A metric is given the whole epoch's predictions and targets, but {reason}. If it is a "
        "mean over examples, pass flux.batchwise(metric). Otherwise compute it in a callback."
    )
