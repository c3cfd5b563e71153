"""Which layers are training, and which are frozen."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from flux.tree.layer import Layer
from flux.tree.leaves import Tree
from flux.tree.walking import layers_of

_evaluating: ContextVar[bool] = ContextVar("evaluating", default=False)


def is_training(layer: Layer) -> bool:
    """Tell whether ``layer`` should act as in training, as ``Dropout`` asks on each call.

    It does when the model that holds it is being differentiated and it is not frozen, unless
    ``trainmode`` or ``testmode`` says otherwise.
    """
    if layer._mode is not None:
        return layer._mode
    scope = layer._scope
    return scope is not None and scope.open and not layer._frozen and not _evaluating.get()


@contextmanager
def evaluating() -> Iterator[None]:
    """Within this block, being differentiated does not put a layer into training."""
    token = _evaluating.set(True)
    try:
        yield
    finally:
        _evaluating.reset(token)


class ModeChange:
    """A mode that is already set. Used in a ``with`` statement, it is undone at the end."""

    def __init__(self, model: Tree, mode: bool | None) -> None:
        self._model = model
        self._before = [(layer, layer._mode) for layer in layers_of(model)]
        for layer, _ in self._before:
            vars(layer)["_mode"] = mode

    def __enter__(self) -> Tree:
        return self._model

    def __exit__(self, *_: Any) -> None:
        for layer, mode in self._before:
            vars(layer)["_mode"] = mode


def trainmode(model: Tree, mode: bool | None = True) -> ModeChange:
    """Make every layer of ``model`` act as in training, for good or for a ``with`` block.

    A GAN needs this on the network that is not being updated. ``mode=None`` returns to the
    automatic choice.
    """
    return ModeChange(model, mode)


def testmode(model: Tree, mode: bool | None = True) -> ModeChange:
    """Make every layer of ``model`` act as in testing, for good or for a ``with`` block.

    ``mode=None`` returns to the automatic choice.
    """
    return ModeChange(model, None if mode is None else not mode)


testmode.__test__ = False  # type: ignore[attr-defined]  # or pytest collects it where imported


def freeze(part: Tree) -> None:
    """Stop training every layer under ``part``, before or after ``setup``."""
    _mark_frozen(part, True)


def thaw(part: Tree) -> None:
    """Undo ``freeze`` for every layer under ``part``."""
    _mark_frozen(part, False)


def _mark_frozen(part: Tree, frozen: bool) -> None:
    layers = layers_of(part)
    if not layers:
        raise TypeError(
            f"freeze and thaw mark layers, and this {type(part).__name__} holds none. Pass a "
            "layer or part of a model; keep a single fixed array in a flux.Buffer."
        )
    for layer in layers:
        Layer.__setattr__(layer, "_frozen", frozen)  # also on a dataclass that is immutable
