"""Filling a model from a Keras file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from flux.io.keras import files, settings, tails
from flux.io.keras.pairing import pairs
from flux.io.keras.saved import Saved, saved_layers
from flux.io.keras.weights import converted, is_converted
from flux.io.keys import Key, Place, array_places, places
from flux.io.matching import Loading
from flux.layers.preprocessing.standardise import Standardise
from flux.tree.leaves import Tree, describe, is_parameter
from flux.tree.modes import evaluating
from flux.tree.walking import walk


def stage(loading: Loading, path: Path, model: Tree) -> None:
    with files.opened(path) as contents:
        try:
            stored = saved_layers(contents)
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"{path} does not describe a Keras 3 model ({error!r}).") from None
        wanted, after = array_places(model), tails.followers(model)
        readers: dict[Key, Any] = {}
        for layer, saved in _pairs(loading, model, stored):
            readers |= _matched(loading, wanted, layer, saved)
            faults = [*settings.differences(layer.content, saved)]
            with _probing():
                followers = after.get(id(layer.content), [None])
                faults += tails.differences(layer.content, followers, saved)
            loading.mismatches += [f"{_spelt(layer)} {fault}" for fault in faults]
            if saved.config.get("mask_zero"):
                loading.remarks.append(
                    "Keras's model skips token 0 as padding: pad on the right, and pass lengths="
                )
        with _probing():
            loading.mismatches += tails.first_differences(model, stored)
        loading.settle(readers)
        loading.write_all(wanted, readers)


@contextmanager
def _probing() -> Iterator[None]:
    """An activation may draw noise in training, and need not be defined for every number."""
    with evaluating(), np.errstate(all="ignore"):
        yield


def _pairs(loading: Loading, model: Tree, stored: list[Saved]) -> list[tuple[Place, Saved]]:
    """Pair the layers that both libraries have, and then the arrays that are left."""
    parts: dict[int, Place] = {}
    for part in places(model, is_converted):  # a tied one is paired once
        parts.setdefault(id(part.content), part)
    layers = [part for part in parts.values() if is_converted(part.content)]
    held = {id(node) for layer in layers for _, node, _ in walk(layer.content)}
    bare = [p for p in parts.values() if is_parameter(p.content) and id(p.content) not in held]

    found = list(pairs(model, layers, stored))
    used = {saved for _, saved in found}
    pieces = {saved: saved.split() for saved in stored if saved not in used}
    found += pairs(model, bare, [piece for each in pieces.values() for piece in each])
    filled, used = {part.key for part, _ in found}, {saved for _, saved in found}
    has_settings = any(saved.node for saved in stored)
    for part in layers + bare:
        # The constants that a Normalization was given are settings, and no weights.
        is_given = isinstance(part.content, Standardise) and part.content.is_adapted
        if part.key not in filled and (has_settings or not is_given):
            loading.mismatches.append(f"{_spelt(part)} is like nothing that is stored")
    for saved, each in pieces.items():
        if not used.issuperset(each):
            loading.mismatches.append(f"the stored {saved} has no place in the model")
    return found


def _matched(loading: Loading, wanted: dict[Key, Place], layer: Place, saved: Saved) -> Any:
    arrays = {layer.key + key: a for key, a in (converted(layer.content, saved) or {}).items()}
    own = {key: place for key, place in wanted.items() if key[: len(layer.key)] == layer.key}
    for key, array in list(arrays.items()):
        if array.shape and "".join(key[-1:]).endswith("bias") and _is_off(own.get(key)):
            loading.mismatches.append(
                f"{_spelt(layer)} has no {'.'.join(key[len(layer.key) :])}, but Keras's does. "
                f"Make it with {key[-1]}=True"
            )
            del arrays[key]
    return loading.match({k: place for k, place in own.items() if not _is_off(place)}, arrays)


def _is_off(place: Place | None) -> bool:
    return place is None or place.content is None


def _spelt(part: Place) -> str:
    return f"{describe(part.content)} at {part.path}"
