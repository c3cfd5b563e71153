"""``build``: one trial call of a model, in which each unbuilt layer learns its input size."""

import contextvars
import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import numpy as np

from flux.core.frames import is_frame
from flux.core.randomness import drawing_from
from flux.data.columns import columns_of, matched
from flux.data.loader import DataLoader
from flux.data.observations import as_dataset, count_observations, map_sources, select
from flux.devices.placement import gpu
from flux.errors import ShapeError
from flux.functional.arguments import is_count
from flux.layers.inferring import constructor_for, is_built
from flux.layers.padded import call_with
from flux.layers.precision import converted_to
from flux.tracker.gradients import call_clearly
from flux.tree.containers import FLAGS
from flux.tree.flattening import Flattened, children_at
from flux.tree.leaves import Array, Tree, device_name, is_array
from flux.tree.modes import testmode, trainmode
from flux.tree.shape_errors import LayerShapeError
from flux.tree.streams import stream_of
from flux.tree.transaction import Transaction, Trial
from flux.tree.unbuilt import builder, unbuilt_layers
from flux.tree.unreachable_layers import refuse_hidden_layers
from flux.tree.walking import layers_of

Model = TypeVar("Model")


def build(model: Model, x: Any, /, *more: Any, **keywords: Any) -> Model:
    """Fill in each input size of ``model`` that is ``None`` from the batch ``x``, and return it.

    The model is called on the batch, so keep that small. A tuple gives it several arguments, as
    in ``fit``, and keywords are passed on. Weights are drawn in the order in which the layers are
    called, with the dtype and on the device that the model was given. Nothing else changes, and
    after an error nothing at all. A model that has its sizes is not called.
    """
    if not unbuilt_layers(model):
        return model
    if isinstance(x, DataLoader):
        raise TypeError("build takes the inputs of one batch, as in build(model, x), not a loader.")
    if type(x) is tuple and all(n is None or is_count(n) for n in x):
        raise TypeError(f"build takes a batch, but {x} is a shape. Pass flux.zeros32(1, ...).")
    inputs = matched(x if isinstance(x, tuple) and not more else (x, *more), columns_of(model))
    batch = map_sources(lambda part: select(part, slice(None)) if is_frame(part) else part, inputs)
    _Builder(model, batch, keywords).run()
    return model


def build_from(model: Any, data: Any) -> None:
    """Build ``model`` from the first pairs of a data set or loader, whose order stays as it is."""
    if not unbuilt_layers(model):
        return
    if isinstance(data, DataLoader):
        loader = copy.copy(data)
        loader.shuffle, loader.num_workers, loader._rng = False, 0, None
    else:
        loader = DataLoader(data, min(count_observations(as_dataset(data)), 2) or 1)
    with drawing_from(0):
        batch = next(iter(loader), None)
    if isinstance(batch, tuple | list):  # else training says what is wrong with the data
        inputs = matched(batch, columns_of(model), is_training=True)[0]
        if is_array(inputs) and inputs.ndim == 1:
            _build_from_numbers(model, inputs)
        else:
            _Builder(model, inputs, {}).run()


def _build_from_numbers(model: Any, x: Array) -> None:
    """Each example is one number, so a layer might take the size of the batch for its own."""
    with all_or_nothing(list(unbuilt_layers(model).values())):
        _Builder(model, x, {}).run()
        try:
            with testmode(model), _undisturbed(model):
                model(np.concatenate([x, x]))
        except LayerShapeError:
            raise ShapeError(
                "x has one number for each example, but the model needs an axis of features to "
                "take its size from. Pass x[:, None]."
            ) from None


@contextmanager
def all_or_nothing(layers: list[Any]) -> Iterator[None]:
    before = [(layer, type(layer), dict(vars(layer))) for layer in layers]
    try:
        with Transaction():  # which takes back the draws of initial weights
            yield
    except BaseException:
        for layer, kind, attributes in before:
            object.__setattr__(layer, "__class__", kind)
            object.__setattr__(layer, "__dict__", attributes)
        raise


def construct_in_place(layer: Any, construct: Callable[[], None]) -> None:
    """Give what ``construct`` makes the flags, the dtype and the device of the unbuilt layer."""
    like, given = layer._like, Flattened(layer)
    construct()
    for part in layers_of(layer):
        if all(part is not old for old in given.inner):
            vars(part).update({flag: vars(layer)[flag] for flag in FLAGS & vars(layer).keys()})
    _place_new_arrays(layer, like, given.leaves)


class _StartAgain(BaseException):
    """A transform, such as ``compile``, holds a copy of the model that is now out of date."""


class _Builder:
    def __init__(self, model: Any, batch: Any, keywords: dict[str, Any]) -> None:
        self._model, self._batch, self._keywords = model, batch, keywords
        # Constructors run as if the user called them: with the real random stream, and no trace.
        self._outside = contextvars.copy_context()

    def run(self) -> None:
        if not callable(self._model):
            raise TypeError(
                f"build calls the model, but this is a {type(self._model).__name__}. Build each "
                "of its layers from the batch that it takes."
            )
        with all_or_nothing(list(unbuilt_layers(self._model).values())):
            self._reach_all()

    def _reach_all(self) -> None:
        for mode in testmode, trainmode:  # some layers are called only in training
            while unbuilt_layers(self._model) and not self._call_once(mode):
                pass
        for path, layer in unbuilt_layers(self._model).items():
            raise ValueError(
                f"The batch never reaches {layer!r} at {path}, so nothing was built. Give it its "
                f"size, or first build it alone, from its own inputs: flux.build({path}, x)."
            )

    def _call_once(self, mode: Any) -> bool:
        """Tell whether the call came to its end."""
        token = builder.set(self._build)
        try:
            with suppress(_StartAgain), mode(self._model), _undisturbed(self._model):
                call_clearly(lambda m: call_with(m, self._batch, **self._keywords), self._model)
                return True
        finally:
            builder.reset(token)
        return False

    def _build(self, called: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        layer = self._original_of(called)
        shown, construct = repr(layer), constructor_for(layer, args, kwargs)
        try:
            self._outside.run(construct_in_place, layer, construct)
        except Exception as error:
            error.add_note(f"flux.build met this while giving {shown} its size.")
            raise
        if layer is not called:
            raise _StartAgain

    def _original_of(self, called: Any) -> Any:
        layers = [layer for layer in layers_of(self._model) if not is_built(layer)]
        twins = [layer for layer in layers if layer._unbuilt is called._unbuilt]
        if not twins:
            refuse_hidden_layers(self._model)
            raise LayerShapeError(
                "is called by the model but is no part of it, so flux.build cannot build it and "
                "it would not be trained. Keep it in an attribute of a flux.Layer.",
                called,
            )
        return next((layer for layer in twins if layer is called), twins[0])


@contextmanager
def _undisturbed(model: Tree) -> Iterator[None]:
    """Keep the trial call from changing buffers, flux's random stream, or a layer's own."""
    held = (value for layer in layers_of(model) for value in vars(layer).values())
    states = [(stream, stream.state) for stream in map(stream_of, held) if stream]
    try:
        with Trial(keeps_draws=True), drawing_from(0):
            yield
    finally:
        for stream, state in states:
            stream.state = state


def _place_new_arrays(layer: Any, like: Array, given: list[Any]) -> None:
    """Give what the constructor made the dtype and the device of ``like``, in place."""
    if like.dtype == np.float32 and device_name(like) == "cpu":
        return
    twin = layer if like.dtype == np.float32 else converted_to(layer, like.dtype)
    flat, kept = Flattened(layer), set(map(id, given))
    placed = Flattened(gpu(twin, device_name(like))).leaves
    nodes = [old if id(old) in kept else new for old, new in zip(flat.leaves, placed, strict=True)]
    nodes += flat.inner
    for container, place, keys, places in flat.layout:
        children = children_at(nodes, keys, places)
        nodes[place] = (container.refill or container.rebuild)(nodes[place], children)
