"""Matching a frame's columns and a folder's classes, by name, to those that a model knows."""

import copy
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from flux.core.frames import Table, is_frame
from flux.data.image_folders import ImageFolder
from flux.data.loader import DataLoader
from flux.data.observations import View, column_names, named_columns
from flux.tree.containers import COLUMNS
from flux.tree.flattening import Flattened
from flux.tree.layer import Layer
from flux.tree.leaves import Tree, is_array
from flux.tree.walking import layers_of

Columns = dict[str, list[str]]
"""The names in each frame, by its place in the data. Checkpoints hold this as JSON."""

_CLASSES = "the classes"
"""The place of the names of the labels, if those came from a folder of images."""
_ADAPTED = "adapted to"
"""Begins the place of each frame that a layer was adapted to. The layer itself keeps those."""


def columns_in(data: Any) -> Columns:
    found: Columns = {}

    def note(path: str, source: Any) -> Any:
        if isinstance(source, ImageFolder) and source.classes:
            found.setdefault(_CLASSES, source.classes)
        elif names := column_names(source):
            found.setdefault(path, names)
        return source

    _replaced(note, data)
    return found


def columns_of(model: Tree) -> Columns:
    """Return those that ``model`` or a part of it was last trained on, or its layers adapted to."""
    # As layers_of, in a tenth of the time: each step on frames asks.
    layers: list[Any] = [x for x in reversed(Flattened(model).inner) if isinstance(x, Layer)]
    notes = [vars(layer).get(COLUMNS, {}) for layer in layers]
    columns: Columns = dict(next(filter(None, notes), {}))
    if notes and _CLASSES not in notes[-1]:  # it has a new head
        columns.pop(_CLASSES, None)
    adapted: Columns = {}
    for layer in layers:
        if names := hasattr(type(layer), "frame_columns") and layer.frame_columns():
            first = adapted.setdefault(f"{_ADAPTED} {sorted(names)}", names)
            if first != names:
                raise ValueError(
                    f"One layer was adapted to the columns {first}, and another to {names}. "
                    "Adapt both to the same frame."
                )
    return columns | adapted


def remember(model: Tree, columns: Columns) -> None:
    """Note ``columns`` in every layer, so that they follow it into copies, slices and wrappers.

    Only the model, and the first entry of a chain, are sure to be given those frames. The other
    layers have them under paths that no data has, so that they refuse no frame.
    """
    columns = {path: names for path, names in columns.items() if not path.startswith(_ADAPTED)}
    inner = {
        path if path == _CLASSES else f"the whole model's {path}": names
        for path, names in columns.items()
    }
    layers = layers_of(model)
    entry = layers[0] if layers else None
    for layer in layers:
        vars(layer).pop(COLUMNS, None)
        if columns:
            vars(layer)[COLUMNS] = columns if layer is entry else inner
        if layer is entry and isinstance(layer, Iterable):
            entry = next(iter(layer), None)


def matched(data: Any, columns: Columns, is_training: bool = False) -> Any:
    """Return ``data`` with its frames' columns in the order of ``columns``, or itself if they are.

    Other names raise, but in training: there, new columns take the places of those that are gone.
    A folder's labels are numbered by the classes in ``columns``. It may have other classes only in
    training, and then keeps its own numbers.
    """
    classes = columns.get(_CLASSES)
    frames = [names for path, names in columns.items() if path != _CLASSES]
    adapted = [names for path, names in columns.items() if path.startswith(_ADAPTED)]

    def order(path: str, names: list[str]) -> list[str]:
        wanted = columns.get(path, [])
        for known in wanted, *frames:
            if sorted(known) == sorted(names):
                return known
        for known in filter(_are_named, adapted) if _are_named(names) else ():
            # A batch of numbers has no names, so the layer itself can check only its width.
            if len(known) == len(names) and (path == "data[0]" or set(known) & set(names)):
                raise ValueError(
                    f"A layer was adapted to the columns {known}, but this frame has {names}. "
                    "Select or rename its columns, or adapt the layer to it."
                )
        if not (_are_named(names) and _are_named(wanted)):
            return names
        if not is_training:
            raise ValueError(
                f"The model was trained on the columns {wanted}, but this frame has {names}. "
                "Select or rename its columns, or pass frame.to_numpy() to match them by position."
            )
        new = (name for name in names if name not in wanted)
        return [name if name in names else next(new, "") for name in wanted]

    def match(path: str, source: Any) -> Any:
        if not isinstance(source, ImageFolder):
            names = column_names(source)
            return _reordered(source, names, order(path, names)) if names else source
        if not classes or source.classes in ([], classes):
            return source
        is_new_task = is_training and not set(source.classes_present()) <= set(classes)
        return source if is_new_task else source.numbered_by(classes)

    return _replaced(match, data) if columns else data


def inputs_to_predict(model: Tree, x: Any) -> Any:
    """Return ``x`` with its columns matched, and for a folder of images just the images."""
    if not isinstance(x, ImageFolder):
        return matched((x,), columns_of(model))[0] if columns_in(x) else x
    classes = columns_of(model).get(_CLASSES, [])
    places = {name: i for i, name in enumerate(classes)}
    if any(places.get(name, i) != i for i, name in enumerate(x.classes)):
        raise ValueError(
            f"The model's outputs stand for the classes {classes}, but this folder's labels for "
            f"{x.classes}. Pass the model's to image_folder as classes=, or predict folder.images."
        )
    return x.images


def matched_for_step(model: Tree, batch: tuple[Any, ...]) -> Any:
    """Match and remember the frames of one batch, or the arrays that a loader read from frames."""
    if "pandas" in sys.modules and columns_in(batch):
        known = columns_of(model)
        columns = columns_in(batch := matched(batch, known, is_training=True))
        if not columns.items() <= known.items():
            remember(model, columns)
    return batch


def _are_named(names: list[str]) -> bool:
    """A frame that was made from an array only numbers its columns."""
    return names != [str(i) for i in range(len(names))]


def _reordered(frame: Any, names: list[str], wanted: list[str]) -> Any:
    if wanted == names or sorted(wanted) != sorted(set(names)):
        return frame
    if isinstance(frame, Table):
        return frame[wanted]
    key = slice(None), list(map(names.index, wanted))
    return frame.iloc[key] if is_frame(frame) else named_columns(frame[key], wanted)


def _replaced(f: Callable[[str, Any], Any], data: Any, path: str = "data") -> Any:
    """Replace each array, frame and folder by ``f`` of its path and it. Copy only what changes."""
    if is_array(data) or is_frame(data) or isinstance(data, ImageFolder):
        return f(path, data)
    if isinstance(data, DataLoader | View):
        inner = _replaced(f, data.data, f"{path}.data" if isinstance(data, View) else path)
        if inner is not data.data:
            data = copy.copy(data)
            data.data = inner
        return data
    if isinstance(data, Mapping):
        old = dict(data)
        new = {name: _replaced(f, part, f"{path}[{name!r}]") for name, part in old.items()}
        return data if all(new[name] is old[name] for name in old) else new
    if isinstance(data, tuple):
        parts = [_replaced(f, part, f"{path}[{i}]") for i, part in enumerate(data)]
    elif type(data) is list and data and columns_in(data[0]):  # of batches
        parts = [_replaced(f, part, path) for part in data]
    else:
        return data
    if all(a is b for a, b in zip(parts, data, strict=True)):
        return data
    return parts if type(data) is list else tuple.__new__(type(data), parts)
