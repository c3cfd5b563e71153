"""Comparing what follows a layer, up to the next one with weights: activations, pools and norms.

Either side may spell an activation as a setting or as a step of its own. The comparison stops at
the first step that it cannot read, such as a lambda or a junction.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile, zip_longest
from typing import Any, NamedTuple

import numpy as np

from flux.functional.activations import common, rectifiers, smooth
from flux.functional.geometry import Geometry
from flux.functional.resampling import flatten
from flux.io.keras.files import Config
from flux.io.keras.graph import Node
from flux.io.keras.saved import KINDS, Saved
from flux.io.keras.settings import with_zero_padding
from flux.io.keras.weights import is_converted
from flux.io.keys import places
from flux.layers import pools
from flux.layers.containers import Chain
from flux.layers.dropout import AlphaDropout, Dropout
from flux.layers.norms import GroupNorm, InstanceNorm, LayerNorm
from flux.layers.recurrent.cells import Cell, RNNCell
from flux.layers.recurrent.sequences import Bidirectional, Recurrence
from flux.tree.leaves import Array, Tree, describe

_PROBE = np.linspace(-9, 9, 74).reshape(2, -1)
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "celu": rectifiers.celu,
    "elu": rectifiers.elu,
    "exponential": np.exp,
    "gelu": smooth.gelu_erf,
    "hard_sigmoid": rectifiers.hardsigmoid,
    "hard_silu": rectifiers.hardswish,
    "hard_swish": rectifiers.hardswish,
    "hard_tanh": rectifiers.hardtanh,
    "leaky_relu": partial(rectifiers.leakyrelu, a=0.2),
    "linear": common.identity,
    "log_sigmoid": smooth.logsigmoid,
    "log_softmax": common.logsoftmax,
    "mish": smooth.mish,
    "relu": common.relu,
    "relu6": rectifiers.relu6,
    "selu": rectifiers.selu,
    "sigmoid": common.sigmoid,
    "silu": smooth.swish,
    "soft_shrink": rectifiers.softshrink,
    "softmax": common.softmax,
    "softplus": smooth.softplus,
    "softsign": smooth.softsign,
    "swish": smooth.swish,
    "tanh": np.tanh,
    "tanh_shrink": smooth.tanhshrink,
}


class Step(NamedTuple):
    spelling: str
    meaning: Any
    """An activation's values on the probe, or else the settings. None if it cannot be read."""

    @property
    def is_activation(self) -> bool:
        return isinstance(self.meaning, np.ndarray)

    def matches(self, other: "Step") -> bool:
        if self.is_activation and other.is_activation:
            is_alike = self.meaning.shape == other.meaning.shape
            return is_alike and np.allclose(self.meaning, other.meaning, rtol=1e-6, atol=1e-6)
        return not (self.is_activation or other.is_activation) and self.meaning == other.meaning


_TRANSPARENT = re.compile(
    r"flatten|identity|inputlayer|\w*dropout(\dd)?|gaussiannoise|zeropadding\dd"
)
_UNREAD = Step("", None)
_NOTHING = Step("nothing", ())
_IDENTITY = Step("", _PROBE)


def followers(model: Tree) -> dict[int, list[Any]]:
    """Return the steps after each layer in a chain, by its id. None is for any that are unknown."""
    found: dict[int, list[Any]] = {}

    def visit(node: Any, after: list[Any]) -> None:
        if type(node) is Chain:
            steps = list(_flattened(node))
            for position, step in enumerate(steps):
                visit(step, steps[position + 1 :] + after)
        elif isinstance(node, Bidirectional | Recurrence):
            for inner in places(node, lambda part: isinstance(part, Cell)):
                found[id(inner.content)] = after
        else:
            found[id(node)] = after if id(node) not in found else [None]
            chains = places(node, lambda part: part is not node and type(part) is Chain)
            for chain in (place.content for place in chains if type(place.content) is Chain):
                visit(chain, [None])

    visit(model, [])
    return found


def differences(layer: Any, after: list[Any], saved: Saved) -> Iterator[str]:
    if not saved.config or saved.node is None or saved.key[-1:] == ("part",):
        return
    own = _activation(getattr(layer, "act", common.identity))
    their_own = _named_activation(saved.config.get("activation", "linear"))
    if isinstance(layer, RNNCell):
        yield from _compared("has the activation", [own], [their_own])
    if isinstance(layer, Cell):
        is_whole = saved.config.get("return_sequences", True)
        own, their_own = _IDENTITY, _IDENTITY if is_whole else Step("taking the last step", "last")
    ours = [own, *(s for step in takewhile(_is_weightless, after) for s in _of_step(step))]
    yield from _compared("is followed by", ours, [their_own, *_after(saved.node)])


def _compared(verb: str, ours: list[Step], theirs: list[Step]) -> Iterator[str]:
    """Activations are compared apart from the rest, as they may come before a pool or after it."""

    def among(steps: list[Step], activations: bool) -> Iterator[Step]:
        chosen = (s for s in steps if s.is_activation == activations or s is _UNREAD)
        return (step for step in chosen if not step.matches(_IDENTITY))

    for activations in True, False:
        both = among(ours, activations), among(theirs, activations)
        for own, other in zip_longest(*both, fillvalue=_NOTHING):
            if own is _UNREAD or other is _UNREAD:
                break
            if not own.matches(other):
                yield f"{verb} {own.spelling or 'identity'}, where Keras has {other.spelling}"
                break


def _flattened(chain: Chain) -> Iterator[Any]:
    for step in chain:
        yield from _flattened(step) if type(step) is Chain else [step]


def _is_weightless(step: Any) -> bool:
    return not (is_converted(step) or isinstance(step, Recurrence | Bidirectional))


def _of_step(step: Any) -> Iterator[Step]:
    function = step.func if isinstance(step, partial) else step
    home = str(getattr(function, "__module__", ""))
    if isinstance(function, np.ufunc) or home.startswith("flux.functional.activations"):
        yield _activation(step)
    elif isinstance(step, pools.MaxPool | pools.MeanPool):
        kind = "max" if isinstance(step, pools.MaxPool) else "average"
        counts = getattr(step, "count_include_pad", False)
        yield Step(repr(step), _pool(kind, step.window, step.stride, step.padding, counts))
    elif isinstance(step, pools.GlobalMaxPool | pools.GlobalMeanPool):
        yield Step(repr(step), "max" if isinstance(step, pools.GlobalMaxPool) else "average")
    elif isinstance(step, LayerNorm | GroupNorm | InstanceNorm):
        yield from (Step(repr(step), step.eps), _activation(step.act))
    elif not (step is flatten or isinstance(step, Dropout | AlphaDropout)):
        yield _UNREAD


def _after(node: Node) -> Iterator[Step]:
    while len(node.readers) == 1 and not node.is_output:
        (node,) = node.readers
        is_bare_norm = node.config.get("center") is node.config.get("scale") is False
        if is_bare_norm and node.kind in ("layernormalization", "groupnormalization"):
            yield Step(f"a norm with eps={node.config['epsilon']}", node.config["epsilon"])
        elif KINDS.fullmatch(node.kind) or node.kind == "bidirectional":
            yield from [_UNREAD] if node.kind == "prelu" else []
            return
        elif not _TRANSPARENT.fullmatch(node.kind):
            yield _of_node(node)
    if node.readers:
        yield _UNREAD


def _of_node(node: Node) -> Step:
    kind, config = node.kind, node.config
    if pool := re.fullmatch(r"(global)?(max|average)pooling\dd", kind):
        return Step(f"a global {pool[2]} pool", pool[2]) if pool[1] else _of_pool(pool[2], node)
    if kind == "activation":
        return _named_activation(config["activation"])
    if kind == "softmax" and config["axis"] == -1:
        return _named_activation("softmax")
    if kind == "elu":
        return Step(f"elu with alpha={config['alpha']}", rectifiers.elu(_PROBE, config["alpha"]))
    if kind in ("relu", "leakyrelu") and not config.get("threshold"):
        return _rectifier(config)
    return _UNREAD


def _rectifier(config: Config) -> Step:
    slope, top = config.get("negative_slope", 0), config.get("max_value")
    spelling = f"leakyrelu with a={slope}" if slope else "relu"
    spelling += "" if top is None else f" up to {top}"
    return Step(spelling, np.clip(rectifiers.leakyrelu(_PROBE, slope), -np.inf, top))


def _of_pool(kind: str, node: Node) -> Step:
    window, stride, padding = (node.config[name] for name in ("pool_size", "strides", "padding"))
    if padding == "valid":
        padding = with_zero_padding(((0, 0),) * len(window), node)
    counts = kind == "average" and padding != "same"
    spelling = f"{kind} pooling of {tuple(window)} with stride={tuple(stride)}, padding={padding!r}"
    spelling += ", count_include_pad=False" if kind == "average" and not counts else ""
    return Step(spelling, _pool(kind, window, stride, padding, counts))


def _pool(kind: str, window: Any, stride: Any, padding: Any, counts_padding: bool) -> Any:
    """Spell a pool's settings in one way, whether they were given once or for each axis."""
    stride = window if stride is None else stride
    rank = max(len(x) if isinstance(x, list | tuple) else 1 for x in (window, stride, padding))
    geometry = Geometry.of("pool", np.broadcast_to(window, rank).tolist(), stride, padding)
    varies = padding == "same" and max(geometry.stride) > 1
    axes = list(zip(geometry.size, geometry.stride, geometry.margins, strict=True))
    is_padded = varies or np.any(geometry.margins)
    return kind, axes[:1] if len(set(axes)) == 1 else axes, varies, counts_padding and is_padded


def _activation(f: Any) -> Step:
    return _IDENTITY if f is common.identity else Step(describe(f), np.asarray(f(_PROBE.copy())))


def _named_activation(name: Any) -> Step:
    if not (isinstance(name, str) and name in _ACTIVATIONS):
        return _UNREAD
    f = _ACTIVATIONS[name]
    return Step(name if name == describe(f) else f"{name!r}, which is {describe(f)}", f(_PROBE))
