"""From the losses, weights and metrics of ``fit`` to a loss of the model, as ``train`` takes."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from flux.core.operands import as_array
from flux.core.randomness import drawing_from
from flux.data.image_folders import ImageFolder
from flux.data.loader import DataLoader, borrowed_batches, is_plain_loader
from flux.functional.arguments import number
from flux.layers.padded import Padded, call_with
from flux.losses.common import weighted_mean
from flux.losses.denominators import Weighed, Weighing, WeightedMean
from flux.losses.domains import require
from flux.losses.weights import ignored
from flux.numpy_api.reductions_and_products import mean_
from flux.system.origins import module_of
from flux.tracker.gradients import Function, call_clearly, loss_in
from flux.tracker.tape import open_tapes
from flux.tracker.vmap import vmap
from flux.training.batches import Output, count_examples, unpacked
from flux.training.class_weights import ClassWeights
from flux.training.history import Unscored
from flux.training.metrics.scoring import Metrics, Reading, prediction_first, weights_keyword
from flux.tree.flattening import map_leaves
from flux.tree.leaves import Array, Tree, briefly, is_array
from flux.tree.modes import evaluating
from flux.tree.transaction import Trial

_ASK_FOR_WEIGHTS = "Give it a parameter called weights, or let it return the loss of each example."


class _Head:
    """The loss of one output."""

    def __init__(self, output: Output, loss: Any, class_weight: Any, factor: Any = 1) -> None:
        if not callable(loss):
            raise TypeError(
                "loss must be a function of the prediction and the target, such as flux.mse, or "
                f"a dict of those by output, but is {briefly(loss)}."
            )
        self.output, self.reading = output, Reading.of(loss)
        self.factor = number("fit", "each of loss_weights", factor)
        self.classes = None if class_weight is None else ClassWeights(class_weight, self.reading)
        self._loss, self._keyword = prediction_first(loss), weights_keyword(loss)
        home = module_of(getattr(loss, "func", loss))
        self._is_by_position = home.startswith("flux.") and home != "flux.losses.ctc"
        self.may_divide = self._keyword is not None and not home.startswith("flux.")
        """Whether the user's code may divide by the sum of the weights, unseen by flux."""

    @property
    def is_to_be_counted(self) -> bool:
        return self.classes is not None and self.classes.is_to_be_counted

    def examine(self, prediction: Tree, target: Tree, weights: Array | None) -> None:
        """Keep ``may_divide`` only if the scale of the weights makes no difference."""
        ones = np.ones(count_examples(target) if weights is None else weights.shape, np.float32)
        self.may_divide = False
        with suppress(Exception):  # if the loss is at fault, the step will say so
            once, twice = (float(self(prediction, target, w)[0]) for w in (ones, 2 * ones))
            self.may_divide = abs(twice - once) < abs(once) / 10

    def refuse_padding(self, x: Tree, *given: Tree) -> None:
        """Raise if there is a target for each step of ``x``, and nothing marks the padded ones.

        The lengths of ``x`` cannot stand in, as a translation has others.
        """
        prediction, target, weights = self.output.of(*given)
        if not (self._is_by_position and all(map(is_array, (x, prediction, target)))):
            return
        has_steps = prediction.ndim > 2 and prediction.shape[:2] == target.shape[:2] == x.shape[:2]
        if has_steps and self.reading.ignore_index is None and np.ndim(weights) < 2:
            raise ValueError(
                "x is padded and y has a target for each step, so the loss would count the "
                "padding. Pass sample_weight=np.arange(steps) < lengths[:, None], or a loss such "
                "as functools.partial(flux.logitcrossentropy, ignore_index=-100)."
            )

    def __call__(self, prediction: Tree, target: Tree, weights: Array | None) -> tuple[Any, ...]:
        """Return the loss, and whatever was returned beside it."""
        if self.classes is not None:
            weights = self.classes.of(prediction, target, weights)
        given = {self._keyword: weights} if weights is not None and self._keyword else {}
        token = ignored.set(notes := list[tuple[int, Array]]())
        try:
            result = self._loss(prediction, target, **given)
        finally:
            ignored.reset(token)
        self.reading = self.reading.having_seen(notes, target)
        loss, *extras = result if isinstance(result, tuple) else (result,)
        if weights is not None and not self._keyword:
            if not np.ndim(loss):
                return self._weighed_apart(loss, prediction, target, as_array(weights)), *extras
            return weighted_mean(loss, weights), *extras
        if getattr(loss, "ndim", 0):
            loss = mean_(loss)
        elif weights is not None and self.may_divide and not isinstance(loss, WeightedMean):
            loss = weighted_mean(np.reshape(loss, 1), np.reshape(np.sum(weights), 1))
        return loss, *extras

    def _weighed_apart(self, whole: Array, prediction: Tree, target: Tree, weights: Array) -> Array:
        """Weigh a loss that knows of no weights, by giving it each example as a batch of one."""
        weights = weights[..., 0] if weights.shape[1:] == (1,) else weights
        axes = (None,) * weights.ndim

        def alone(*pair: Tree) -> tuple[Array, Array]:
            """Return the loss and what it counts for, which ``ignore_index`` may make nothing."""
            batch = map_leaves(lambda x: x[axes] if is_array(x) else x, pair)
            with Weighing(next(reversed(open_tapes()), None)) as call:
                found = call.weighed(loss_in(self._loss(*batch)))
            if not isinstance(found, Weighed):
                return found, np.ones((), np.float32)
            return found.result, found.terms["loss"][0].denominator

        each: Function = alone
        for _ in axes:
            each = vmap(each)
        try:
            losses, counts = each(prediction, target)
        except Exception as error:
            error.add_note(f"The loss was given each example, to weigh it. {_ASK_FOR_WEIGHTS}")
            raise
        slack = max(np.spacing(np.ones((), losses.dtype)).item() ** 0.5, 1e-6)
        total = np.sum(counts)
        mean = np.sum(losses * counts) / np.where(total > 0, total, 1)
        require(
            ~(np.abs(mean - whole) > slack * (np.mean(np.abs(losses)) + slack)) | (total == 0),
            f"The loss is not a mean over examples, so it cannot be weighed. {_ASK_FOR_WEIGHTS}",
        )
        return weighted_mean(losses, weights * counts)


class Objective:
    def __init__(self, loss: Any, metrics: Any, class_weight: Any, loss_weights: Any) -> None:
        self._has_outputs = isinstance(loss, Mapping) and bool(loss)
        if self._has_outputs:
            self._heads = _heads(loss, class_weight, loss_weights)
        elif loss_weights is not None:
            raise TypeError("loss_weights needs a dict of losses, with one for each output.")
        else:
            self._heads = [_Head(Output(), loss, class_weight)]
        self._given, self._readings = metrics, {head.output: head.reading for head in self._heads}
        self._metrics = Metrics(metrics, self._readings)
        self._name = getattr(loss, "__name__", "its loss")

    def function(self, model: Any, loader: DataLoader) -> Function:
        """Return the loss of the model, with any balanced classes counted over ``loader``."""
        if any(head.may_divide or head.is_to_be_counted for head in self._heads):
            with drawing_from(0), evaluating(), Trial():  # reading may draw
                _prepare(self._heads, model, loader)
        heads, metrics_now, has_outputs = self._heads, self._metrics_now, self._has_outputs

        def objective(model: Any, *batch: Any) -> Any:
            inputs, target, weights = _parts(batch)
            prediction = call_with(model, inputs)
            for head in heads if isinstance(inputs, Padded) else ():
                head.refuse_padding(inputs.x, prediction, target, weights)
            if has_outputs:
                result = _combined(heads, prediction, target, weights)
            else:
                result = heads[0](prediction, target, weights)
            if (metrics := metrics_now()).named:
                return (*result, Unscored(prediction, metrics))
            return result if len(result) > 1 else result[0]

        objective.__qualname__ = f"The model with {self._name}"
        return objective

    def _metrics_now(self) -> Metrics:
        """A call of a loss may have shown more of how to read its target."""
        if (readings := {head.output: head.reading for head in self._heads}) != self._readings:
            self._metrics, self._readings = Metrics(self._given, readings), readings
        return self._metrics


def _heads(losses: Mapping[Any, Any], class_weight: Any, loss_weights: Any) -> list[_Head]:
    names = tuple(losses)
    for what, given in ("class_weight", class_weight), ("loss_weights", loss_weights):
        if not isinstance(given, Mapping | None):
            raise TypeError(f"With a dict of losses, {what} is a dict by the same names.")
        Output(names=names).require_known(what, given or {})
    classes, factors = class_weight or {}, loss_weights or {}
    return [
        _Head(Output(name, names), loss, classes.get(name), factors.get(name, 1))
        for name, loss in losses.items()
    ]


def _parts(batch: tuple[Any, ...]) -> tuple[Any, ...]:
    if len(batch) not in (2, 3):
        raise ValueError(
            "Each batch must be a pair (inputs, targets), or those and weights, but this has "
            f"{len(batch)} part(s). Pass y, and several inputs as one tuple: ((a, b), y)."
        )
    return batch if len(batch) == 3 else (*batch, None)


def _combined(heads: list[_Head], *given: Tree) -> tuple[Any, ...]:
    """Return the total, and the loss of each output as an entry."""
    terms: list[Array] = []
    entries: dict[str, Any] = {}
    for head in heads:
        loss, *extras = head(*head.output.of(*given))
        terms.append(loss if head.factor == 1 else head.factor * loss)
        for figures in {"loss": loss}, *filter(lambda extra: isinstance(extra, Mapping), extras):
            entries |= {head.output.key(name): figure for name, figure in figures.items()}
    return sum(terms[1:], terms[0]), entries


def _prepare(heads: list[_Head], model: Any, loader: DataLoader) -> None:
    """Learn from the model's outputs for one batch, and from all the targets, what heads need."""
    in_order = copy.copy(loader)
    in_order.shuffle = in_order.drop_last = False
    inputs, *first = _parts(unpacked(next(iter(in_order))))
    prediction = call_clearly(call_with, model, inputs)
    if is_plain_loader(loader) and loader.collate is None:  # then no more inputs need be read
        if isinstance(data := loader.data, ImageFolder):
            in_order.data = data.labels, data.labels
        elif isinstance(data, tuple):
            in_order.data = data[1], *data[1:]
    for head in heads:
        own = head.output.of(prediction, *first)
        if head.classes is not None and head.is_to_be_counted:
            batches = (_parts(unpacked(batch))[1:] for batch in borrowed_batches(in_order))
            head.classes.count(own[0], (head.output.of(prediction, *b)[1:] for b in batches))
        if head.may_divide:
            head.examine(*own)
