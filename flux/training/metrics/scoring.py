"""Calling a user's loss and metrics: in which order, and on a batch or on a whole epoch."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from flux.core.capture import Loan
from flux.data.observations import as_dataset
from flux.devices.placement import delivered
from flux.losses.common import MEANS
from flux.numpy_api.one_hot import OneHotArray
from flux.training.step import lent
from flux.tree.flattening import Flattened, map_leaves
from flux.tree.leaves import Array, Tree, briefly, is_array

MOST_KEPT = 2**30
"""Bytes of predictions and targets that an epoch may keep for its metrics."""

Metric = Callable[[Any, Any], Any]
Chunk = list[Array]
"""Some rows of each array of the predictions and targets."""

_WORDS = {
    3: "true|truth|actual|gold|gt|obs|observed",
    2: "target|teacher",
    -1: "p|pred[a-z]*|hat|ŷ|score|prob[a-z]*|logit|out|output|input|forecast|hypothes[ei]s",
    1: "y|t|label|expected|ref|reference|real|test|val",
}
"""How surely a parameter is the target, by the first line that has a word of its name."""


def batchwise(metric: Metric) -> Metric:
    """Declare that ``metric`` is a mean over examples, so that no predictions are kept for it.

    It is called on each batch, and the results are averaged, weighted by the batches' sizes.
    """
    return _Batchwise(metric)


class _Batchwise(functools.partial[Any]):
    pass


def prediction_first(f: Metric) -> Metric:
    """Return ``f`` as a function of ``(prediction, target)``, whatever order its names show."""
    try:
        parameters = list(inspect.signature(f, follow_wrapped=False).parameters.values())
        if parameters and parameters[0].kind is inspect.Parameter.VAR_POSITIONAL:
            parameters = list(inspect.signature(f).parameters.values())
        first, second = parameters[:2]
    except (TypeError, ValueError):
        return f
    is_reversed = _is_reversed(first.name, second.name)
    if first.kind is inspect.Parameter.KEYWORD_ONLY:
        names = (second.name, first.name) if is_reversed else (first.name, second.name)
        by_name: Callable[..., Any] = f
        return lambda *pair: by_name(**dict(zip(names, pair, strict=True)))
    return (lambda prediction, target: f(target, prediction)) if is_reversed else f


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
        keeps_mean = f.keywords.keys() <= {"threshold", "delta", "eps", "gamma", "margin"}
        return isinstance(f, _Batchwise) or (keeps_mean and not f.args and _is_mean(f.func))
    return any(f is mean for mean in MEANS)


def _named(f: Any) -> tuple[str, Metric]:
    inner = f.func if isinstance(f, functools.partial) else f
    return getattr(inner, "__name__", type(inner).__name__), f


class Metrics:
    """Those that are means are given each batch, and the others the whole epoch."""

    def __init__(self, metrics: Any) -> None:
        """Take a function, a list of them or a dict of them."""
        self.named: dict[str, Metric] = {}
        self.whole: list[str] = []
        metrics = metrics if isinstance(metrics, Mapping | list | tuple) else [metrics]
        for name, f in metrics.items() if isinstance(metrics, Mapping) else map(_named, metrics):
            if not callable(f):
                raise TypeError(
                    "A metric is a function of the prediction and the target, such as "
                    f"flux.accuracy, but this is {briefly(f)}."
                )
            if name in (*self.named, "loss", "<lambda>"):
                raise ValueError(
                    f"The metric {name} needs a name of its own. Pass a dict: "
                    "metrics={'name': f}."
                )
            self.named[name] = prediction_first(f)
            if not _is_mean(f):
                self.whole.append(name)

    def of_batch(self, prediction: Tree, target: Tree) -> tuple[dict[str, Any], Chunk, Any]:
        """Return the figures, with 0 for the ``whole``, and for those a chunk and its scorer."""
        prediction, target = delivered((prediction, target), "cpu")
        pair = (prediction, as_dataset(target)) if self.whole else ()
        (target,) = lent(Loan(), [target])  # it may be a view of the data set
        figures = {
            n: 0 if n in self.whole else f(prediction, target) for n, f in self.named.items()
        }
        chunk = [_kept(leaf) for leaf in Flattened(pair).leaves if leaf is not None]
        return figures, chunk, functools.partial(self._of_epoch, pair)

    def _of_epoch(self, like: Tree, chunks: list[Chunk]) -> dict[str, Any]:
        # Each gets its own copy, which it may change.
        return {name: self.named[name](*_shaped(like, _joined(chunks))) for name in self.whole}


def append_chunk(chunks: list[Chunk], chunk: Chunk) -> None:
    """Keep the ``chunks`` of an epoch few and large, as a checkpoint stores each apart."""
    if chunks and (then := _shapes(chunks[0])) != (now := _shapes(chunk)):
        raise _unkept(f"one batch has rows of shapes {then} and another of {now}")
    if sum(map(_bytes, [*chunks, chunk])) > MOST_KEPT:
        raise _unkept(f"they take more than the limit of {MOST_KEPT / 2**30:g} GiB")
    chunks += [chunk] if chunk else []
    while len(chunks) > 1 and _bytes(chunks[-2]) < 2 * _bytes(chunks[-1]):
        chunks[-2:] = [_joined(chunks[-2:])]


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


def _joined(chunks: list[Chunk]) -> Chunk:
    return [np.concatenate(parts) for parts in zip(*chunks, strict=True)]


def _shapes(chunk: Chunk) -> list[tuple[int, ...]]:
    return [array.shape[1:] for array in chunk]


def _bytes(chunk: Chunk) -> int:
    return sum(array.nbytes for array in chunk)


def _unkept(reason: str) -> ValueError:
    return ValueError(
        f"A metric is given the whole epoch's predictions and targets, but {reason}. If it is a "
        "mean over examples, pass flux.batchwise(metric). Otherwise compute it in a callback."
    )
