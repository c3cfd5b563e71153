"""Low-rank adapters (Hu et al., 2021): adding them to a model, finding them, folding them in."""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any, NoReturn

import numpy as np

from flux.core.box import fetched
from flux.dtypes import is_half, wide_dtype
from flux.functional.activations.common import identity
from flux.functional.arguments import is_count, positive
from flux.functional.initialisers import rand32
from flux.habits import knows_habits
from flux.layers.linear import Dense
from flux.layers.weight_norm import WeightNorm
from flux.ops.elementwise import cast
from flux.tree.buffer import Buffer
from flux.tree.containers import CONTAINERS, FLAGS, LAYER
from flux.tree.layer import Layer
from flux.tree.leaves import Array, OnDevice, Tree, briefly, is_array, is_parameter
from flux.tree.modes import freeze, thaw, was_thawed
from flux.tree.parameters import fmap
from flux.tree.unbuilt import refuse_unbuilt
from flux.tree.unreachable_layers import refuse_hidden_layers
from flux.tree.walking import layers_of, walk

Where = str | Iterable[str] | Callable[[str, Dense], bool] | None
Change = Callable[[Any], Any]


class LoRA(Layer):
    """``act(base(x) + scale * b(a(x)))``: a frozen ``Dense``, and a path of low rank beside it."""

    def __init__(self, dense: Dense, rank: int, alpha: float) -> None:
        weight = dense.weight
        (inputs, outputs), dtype = weight.shape, wide_dtype(weight.dtype)

        def beside_weight(array: Array) -> Array:
            return _beside(weight, np.asarray(array, dtype))

        self.base, self.act = _changed(dense, act=identity), dense.act
        drawn = (2 * rand32(inputs, rank) - 1) / math.sqrt(inputs)
        self.a = Dense(beside_weight(drawn), bias=False)
        self.b = Dense(beside_weight(np.zeros((rank, outputs))), bias=False)
        self.scale = Buffer(beside_weight(alpha / rank))  # so that it is saved with them

    def __call__(self, x: Array) -> Array:
        y = self.base(x)
        return self.act(y + cast(self.b(self.a(x) * self.scale.value), y.dtype))

    def __repr__(self) -> str:
        if self.a.weight is None or self.base.weight is None:  # in a gradient
            return super().__repr__()
        return f"LoRA({_changed(self.base, act=self.act)!r}, rank={self.a.weight.shape[1]})"

    @property
    def weight(self) -> NoReturn:
        raise AttributeError(
            "A layer with an adapter has no one weight. Call flux.merge_lora(model) first, or if "
            "the model reads this weight itself, leave the layer out with lora's where=."
        )

    def merged(self) -> Dense:
        old = self.base.weight
        a, b = (cast(part.weight, wide_dtype(old.dtype)) for part in (self.a, self.b))
        weight = cast(old + (a * self.scale.value) @ b, a.dtype)
        if is_half(old.dtype):
            weight = _beside(old, _rounded_without_bias(fetched(weight), old.dtype))
        return _changed(self.base, weight=weight, act=self.act)

    def _label(self, attribute: str) -> str:
        return "" if attribute == "base" else super()._label(attribute)  # its paths stay the same


@knows_habits
def lora(model: Tree, rank: int, alpha: float | None = None, where: Where = None) -> Tree:
    """Return ``model`` with an adapter on each chosen ``Dense`` layer, and all else frozen.

    Such a layer acts as if its weight were ``weight + alpha / rank * a @ b``, where ``b`` starts as
    zeros and ``alpha`` is by default ``rank``. ``where`` is a part of a layer's dotted path, such
    as ``"attention"`` or ``"blocks.0"``, a list of those, or a function of the path and the layer.
    By default all are chosen. A new head from ``pretrained`` gets none, and is trained in full.
    The result shares its frozen weights with ``model``, which training or loading it never changes.
    Changing ``model`` does change the result, so pass a ``copy.deepcopy`` if both are to train.
    """
    if not (is_count(rank) and rank > 0):
        raise ValueError(f"lora needs a positive integer for rank but got {briefly(rank)}.")
    alpha = rank if alpha is None else positive("lora", "alpha", alpha)
    refuse_unbuilt(model)
    refuse_hidden_layers(model)
    for path, node, owner in walk(model):
        if isinstance(node, LoRA):
            raise ValueError(f"{path} has an adapter already. Call flux.merge_lora(model) first.")
        if is_parameter(node) and not isinstance(owner, Layer):
            raise TypeError(f"{path} is in no flux.Layer, so lora cannot freeze it. Put it in one.")
    chosen = {id(dense): dense for dense in _chosen(model, where) if not _is_new(dense)}
    if not chosen:
        raise ValueError(
            "lora found no Dense layer to adapt but a new head. To train that alone, call "
            "flux.freeze(model) and then flux.thaw(model.head)."
        )
    shared = _held_once(model)  # which thaw can copy without breaking a tie

    def kept(leaf: Any) -> Any:
        if isinstance(leaf, Buffer):
            return leaf.map_arrays(lambda array: array.copy())
        return leaf.copy() if is_parameter(leaf) and id(leaf) not in shared else leaf

    tuned = _replaced(model, dict.fromkeys(chosen, partial(LoRA, rank=rank, alpha=alpha)), kept)
    freeze(tuned)
    for layer in layers_of(tuned):
        vars(layer)["_shared"] = tuple(name for name, x in vars(layer).items() if id(x) in shared)
    for layer in layers_of(tuned):
        if isinstance(layer, LoRA):
            thaw([layer.a, layer.b])
            vars(layer)["_frozen"] = False
        elif _is_new(layer):
            thaw(layer)
    return tuned


def adapters(model: Tree) -> dict[str, Any]:
    """Return the arrays that tuning changes, by path: the adapters, and any layer that was thawed.

    They are the model's own, so ``flux.save(path, flux.adapters(model))`` saves them alone, and
    ``flux.load(path, model)`` loads them again.
    """
    parts = {id(x) for layer in _adapted("adapters", model) for x in (layer, layer.a, layer.b)}
    return {
        _dotted(path): node
        for path, node, owner in walk(model)
        if (is_parameter(node) or isinstance(node, Buffer))
        and (id(owner) in parts or not _is_fixed(owner))
    }


def merge_lora(model: Tree) -> Tree:
    """Return a copy of ``model`` with each adapter folded into its weight, and nothing frozen."""
    folding = dict.fromkeys(map(id, _adapted("merge_lora", model)), LoRA.merged)
    merged = _replaced(model, folding, lambda leaf: fmap(lambda array: array.copy(), leaf))
    thaw(merged)
    return merged


def part_to_load(model: Tree, names: Collection[str], source: str) -> Tree:
    """Return ``model``, or its ``adapters`` if a file with these ``names`` holds only those."""
    stems = [name.removesuffix("scale") for name in names if f".{name}".endswith(".scale")]
    stems = [stem for stem in stems if all(f"{stem}{x}.weight" in names for x in "ab")]
    if not stems:
        return model
    may_be_whole = all(f"{stem}weight" in names for stem in stems)
    paths = {_dotted(path) for path, x, _ in walk(model) if is_array(x) or isinstance(x, Buffer)}
    if not any(isinstance(layer, LoRA) for layer in layers_of(model)):
        if not may_be_whole and f"{stems[0]}weight" in paths and f"{stems[0]}scale" not in paths:
            raise ValueError(
                f"{source} holds adapters, and this model has none, so nothing was loaded. Call "
                "flux.lora with the rank and the where= that they were trained with."
            )
        return model
    own = adapters(model)
    frozen = [name for name in names if name in paths and name not in own]
    if may_be_whole and (frozen or paths <= own.keys()):  # else all adapted layers are thawed
        return model
    if frozen:
        raise ValueError(
            f"{source} holds adapters and {frozen[0]}, which is frozen in this model, so nothing "
            "was loaded. Call flux.thaw on the layers that were trained in full, and load again."
        )
    return own


def _held_once(model: Tree) -> set[int]:
    """Return the ids of the parameters that are one layer's attribute, and nowhere else."""
    nodes = {id(node): node for _, node, _ in walk(model)}.values()
    held = (kind.children(node) for node in nodes if (kind := CONTAINERS[type(node)]))
    uses = Counter(id(x) for children in held for x in children.values())
    attributes = (x for layer in layers_of(model) for x in vars(layer).values())
    return {id(x) for x in attributes if is_parameter(x) and uses[id(x)] == 1}


def _is_fixed(owner: Any) -> bool:
    return isinstance(owner, Layer) and owner._frozen and not was_thawed(owner)


def _is_new(layer: Layer) -> bool:
    return getattr(layer, "is_new", False) is True


def _adapted(caller: str, model: Tree) -> list[LoRA]:
    if not (found := [layer for layer in layers_of(model) if isinstance(layer, LoRA)]):
        raise ValueError(f"{caller} needs a model with adapters: the one that flux.lora returns.")
    return found


def _chosen(model: Tree, where: Where) -> list[Dense]:
    # A subclass, or a weight norm, computes something else, which no merged weight would equal.
    layers = {
        _dotted(path): node
        for path, node, owner in walk(model)
        if type(node) is Dense and not isinstance(owner, WeightNorm)
    }
    if where is None or (callable(where) and not isinstance(where, Layer | type)):
        paths = [path for path, layer in layers.items() if where is None or where(path, layer)]
    else:
        names = where if isinstance(where, Iterable) and not isinstance(where, str) else [where]
        paths = [path for name in names for path in _named(name, layers)]
    if not paths:
        raise ValueError(f"lora found no Dense layer{' that where= chooses' if layers else ''}.")
    return [layer for path, layer in layers.items() if path in paths]


def _named(name: Any, paths: Iterable[str]) -> list[str]:
    if not isinstance(name, str):
        raise TypeError(
            "lora needs names for where, or a function of a path and a layer, but got a "
            f"{type(name).__name__}."
        )
    if not (found := [path for path in paths if f".{name}." in f".{path}."]):
        kinds = dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\.)", "0", path) for path in paths)
        raise ValueError(
            f"No Dense layer has {name!r} in its path. Their paths are like {', '.join(kinds)}."
        )
    return found


def _dotted(path: str) -> str:
    """Spell ``model.blocks[0]['mlp']`` as ``blocks.0.mlp``."""
    return re.sub(r"\['?(.*?)'?\]", r".\1", path).partition(".")[2]


def _beside(weight: Array, array: Array) -> Array:
    return weight.upload(array) if isinstance(weight, OnDevice) else array


def _rounded_without_bias(weight: Array, half: np.dtype[Any]) -> Array:
    """Round up or down by chance, as the nearest half would often be the old weight again."""
    step = 2**13 if half == np.float16 else 2**16  # between halves, in the bits of a float32
    noise = np.random.default_rng(0).integers(step, size=weight.shape, dtype=np.uint32)
    bits = weight.astype(np.float32).view(np.uint32) + noise
    return (bits - bits % step).view(np.float32).astype(half)


def _changed(dense: Dense, **attributes: Any) -> Dense:
    twin = object.__new__(Dense)
    vars(twin).update(vars(dense), **attributes)
    return twin


def _replaced(tree: Tree, changes: Mapping[int, Change], at_leaf: Change) -> Tree:
    """Copy ``tree`` with its ties. The copy of a layer whose id is in ``changes`` gets that."""
    copies: dict[int, Any] = {}

    def copied(node: Any) -> Any:
        if id(node) in copies:
            return copies[id(node)]
        container = CONTAINERS[type(node)]
        if container is None:
            return copies.setdefault(id(node), at_leaf(node))
        if container is not LAYER:
            return container.rebuild(
                node, {k: copied(x) for k, x in container.children(node).items()}
            )
        twin = copies[id(node)] = object.__new__(type(node))  # first, as a child may lead back
        vars(twin).update({k: x if k in FLAGS else copied(x) for k, x in vars(node).items()})
        if id(node) in changes:
            copies[id(node)] = changes[id(node)](twin)
        return copies[id(node)]

    return copied(tree)
