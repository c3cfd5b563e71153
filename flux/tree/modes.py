"""Which layers are training, and which are frozen."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

from flux.tree.layer import Layer
from flux.tree.leaves import Tree, briefly, is_parameter
from flux.tree.walking import layers_of

_evaluating: ContextVar[bool] = ContextVar("evaluating", default=False)
is_evaluating = _evaluating.get


def is_training(layer: Layer) -> bool:
    """Tell whether ``layer`` should act as in training, as ``Dropout`` asks on each call.

    It does when the model that holds it is being differentiated and it is not frozen, unless
    ``trainmode`` or ``testmode`` says otherwise.
    """
    mode = _unexpired(layer._mode)
    mode = mode.mode if isinstance(mode, _BlockMode) else mode
    if mode is not None:
        return bool(mode)
    scope = layer._scope
    return scope is not None and scope.open and not layer._frozen and not is_evaluating()


@contextmanager
def evaluating() -> Iterator[None]:
    """Within this block, being differentiated does not put a layer into training."""
    token = _evaluating.set(True)
    try:
        yield
    finally:
        _evaluating.reset(token)


@dataclass
class _BlockMode:
    """A layer's mode in a ``with`` block. Copies of the layer share it, so it ends for them too."""

    mode: bool | None
    outside: Any
    is_open: bool = True

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> Any:
        return copy.copy, (self.outside,)  # a pickle cannot learn of the block's end


def _unexpired(mode: Any) -> Any:
    while isinstance(mode, _BlockMode) and not mode.is_open:
        mode = mode.outside
    return mode


class ModeChange:
    """A mode that is already set. A ``with`` statement undoes it at the end, in copies too."""

    def __init__(self, model: Tree, mode: bool | None) -> None:
        self._model, self._mode = model, mode
        self._before = [(layer, _unexpired(layer._mode)) for layer in layers_of(model)]
        for layer, _ in self._before:
            vars(layer)["_mode"] = mode

    def __enter__(self) -> Tree:
        self._blocks = [_BlockMode(self._mode, outside) for _, outside in self._before]
        for (layer, _), block in zip(self._before, self._blocks, strict=True):
            vars(layer)["_mode"] = block
        return self._model

    def __exit__(self, *_: Any) -> None:
        for (layer, outside), block in zip(self._before, self._blocks, strict=True):
            vars(layer)["_mode"], block.is_open = outside, False


def trainmode(model: Tree, mode: bool | None = True) -> ModeChange:
    """Make every layer of ``model`` act as in training, for good or for a ``with`` block.

    A GAN needs this on the network that is not being updated. ``mode=None`` returns to the
    automatic choice.
    """
    return ModeChange(model, _checked(mode))


def testmode(model: Tree, mode: bool | None = True) -> ModeChange:
    """Make every layer of ``model`` act as in testing, for good or for a ``with`` block.

    ``mode=None`` returns to the automatic choice.
    """
    return ModeChange(model, None if _checked(mode) is None else not mode)


testmode.__test__ = False  # type: ignore[attr-defined]  # or pytest collects it where imported


def _checked(mode: bool | None) -> bool | None:
    if mode not in (True, False, None):
        raise TypeError(
            f"A mode is True, False, or None for the automatic choice, not {briefly(mode)}."
        )
    return mode


def freeze(part: Tree) -> None:
    """Stop training every layer under ``part``, before or after ``setup``."""
    _mark_frozen(part, True)


def thaw(part: Tree) -> None:
    """Undo ``freeze`` for every layer under ``part``."""
    _mark_frozen(part, False)
    for layer in layers_of(part):
        state = vars(layer)
        state.update({name: state[name].copy() for name in shared_by(layer)})
        if "_shared" in state:
            state["_shared"] = None


def shared_by(layer: Layer) -> list[str]:
    """Name the arrays that ``layer`` shares with the model that ``lora`` took. Never write them."""
    state = vars(layer)
    return [name for name in state.get("_shared") or () if is_parameter(state.get(name))]


def was_thawed(layer: Layer) -> bool:
    """Tell whether ``layer`` has been thawed since ``lora`` froze it, even if it is frozen now."""
    return vars(layer).get("_shared", ()) is None


def is_frozen(layer: Layer) -> bool:
    return layer._frozen


def _mark_frozen(part: Tree, frozen: bool) -> None:
    layers = layers_of(part)
    if not layers:
        raise TypeError(
            f"freeze and thaw mark layers, and this {type(part).__name__} holds none. Pass a "
            "layer or part of a model; keep a single fixed array in a flux.Buffer."
        )
    for layer in layers:
        Layer.__setattr__(layer, "_frozen", frozen)  # also on a dataclass that is immutable
