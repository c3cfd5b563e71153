"""Comparing what follows a layer, up to the next one with weights: activations, pools and norms.

Either side may spell an activation as a setting or as a step of its own. The comparison stops at
the first step that it cannot read, such as a layer of the user's own or a fork.
"""

import operator
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, reduce
from itertools import groupby, takewhile, zip_longest
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from flux.dtypes import kind_of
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
from flux.layers.branching import Parallel, SkipConnection
from flux.layers.common import as_setting
from flux.layers.containers import Chain
from flux.layers.dropout import AlphaDropout, Dropout
from flux.layers.norms import GroupNorm, InstanceNorm, LayerNorm
from flux.layers.preprocessing.augmentation import RandomErasing, RandomFlip, RandomRotation
from flux.layers.recurrent.cells import Cell, RNNCell
from flux.layers.recurrent.sequences import Bidirectional, Recurrence
from flux.layers.upsampling import Upsample
from flux.system.origins import module_of
from flux.tree.leaves import Array, Tree, describe
from flux.tree.transaction import Trial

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
    """An activation's function, or else the settings. None if it cannot be read."""
    is_users: bool = False
    """Whether it is a function of the user's, which may do the work of several steps."""

    @property
    def is_activation(self) -> bool:
        return callable(self.meaning)

    def matches(self, other: "Step") -> bool:
        if self.is_activation and other.is_activation:
            return _are_close(self.meaning(_PROBE.copy()), other.meaning(_PROBE.copy()))
        return not (self.is_activation or other.is_activation) and self.meaning == other.meaning


_TRANSPARENT = re.compile(
    r"flatten|identity|inputlayer|\w*dropout(\dd)?|gaussiannoise|zeropadding\dd|random(?!crop)\w+"
)
_ONLY_IN_TRAINING = Dropout | AlphaDropout | RandomErasing | RandomFlip | RandomRotation
_WITHOUT_TWIN = re.compile(
    r"permute|cropping\dd|centercrop|resizing|repeatvector|unitnormalization|rescaling"
)
"""Layers that surely change their input, for which the model needs some function of its own."""
_UNREAD = Step("", None)
_NOTHING = Step("nothing", ())
_IDENTITY = Step("", common.identity)
_SUM = Step("a sum of branches", lambda x: x + 1)  # as an activation, it keeps its place among them
_LAST = Step("taking the last step, y[:, -1]", "last")
_BOTH_ENDS = Step("the forward half of y[:, -1] beside the backward half of y[:, 0]", "both ends")


def followers(model: Tree) -> dict[int, list[Any]]:
    """Return the steps after each layer in a chain, by its id. None is for any that are unknown."""
    found: dict[int, list[Any]] = {}

    def visit(node: Any, after: list[Any]) -> None:
        if type(node) is Chain:
            steps = _flattened(node)
            for position, step in enumerate(steps):
                visit(step, steps[position + 1 :] + after)
        elif isinstance(node, Bidirectional | Recurrence):
            for inner in places(node, lambda part: isinstance(part, Cell)):
                found[id(inner.content)] = after
        elif type(node) in (Parallel, SkipConnection) and node.connection in (np.add, operator.add):
            for branch in node._parts():
                visit(branch, [_SUM, *after])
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
        is_two_way = saved.node.kind == "bidirectional"
        after = [_ending(step, len(layer.recurrent_weight) * (1 + is_two_way)) for step in after]
        end = _BOTH_ENDS if is_two_way else _LAST
        own, their_own = _IDENTITY, _IDENTITY if saved.config.get("return_sequences", True) else end
    yield from _compared("is followed by", [own, *_steps(after)], [their_own, *_after(saved.node)])


def first_differences(model: Tree, stored: list[Saved]) -> Iterator[str]:
    """Compare what precedes the first weights. The model may do more, which Keras left to data."""
    nodes = {node for saved in stored if saved.node for node in saved.node.ancestors}
    inputs = [node for node in nodes if node.kind == "inputlayer"]
    if len(inputs) == 1 and (theirs := list(_after(inputs[0]))):
        yield from _compared("The model starts with", _steps(_flattened(model)), theirs)


def _compared(verb: str, ours: list[Step], theirs: list[Step]) -> Iterator[str]:
    """Activations are compared apart from the rest, as they may come before a pool or after it."""

    def among(steps: list[Step], activations: bool) -> list[Step]:
        chosen = (s for s in steps if s.is_activation == activations or s is _UNREAD)
        acting = (step for step in chosen if not step.matches(_IDENTITY))
        return [s for step, run in groupby(acting) for s in ([step] if step is _SUM else run)]

    is_read = not any(step is _UNREAD for step in ours + theirs)
    ours = [_UNREAD if step.is_users and not is_read else step for step in ours]
    for activations in True, False:
        both = among(ours, activations), among(theirs, activations)
        if activations and is_read and _composed(both[0]).matches(_composed(both[1])):
            continue
        for own, other in zip_longest(*both, fillvalue=_NOTHING):
            if own is _UNREAD or other is _UNREAD:
                break
            if not own.matches(other):
                yield f"{verb} {own.spelling or 'identity'}, where Keras has {other.spelling}"
                break


def _composed(steps: list[Step]) -> Step:
    return Step("", lambda x: reduce(lambda y, step: step.meaning(y), steps, x))


def _are_close(a: Array, b: Array) -> bool:
    return a.shape == b.shape and np.allclose(a, b, rtol=1e-6, atol=1e-6, equal_nan=True)


def _flattened(layer: Any) -> list[Any]:
    return [s for step in layer for s in _flattened(step)] if type(layer) is Chain else [layer]


def _steps(layers: list[Any]) -> list[Step]:
    return [step for layer in takewhile(_is_weightless, layers) for step in _of_step(layer)]


def _is_weightless(step: Any) -> bool:
    return not (is_converted(step) or isinstance(step, Recurrence | Bidirectional))


def _of_step(step: Any) -> Iterator[Step]:
    function = step.func if isinstance(step, partial) else step
    home = module_of(function)
    if isinstance(step, Step):
        yield step
    elif isinstance(function, np.ufunc) or home.startswith("flux.functional.activations"):
        yield _activation(step)
    elif isinstance(step, pools.MaxPool | pools.MeanPool):
        kind = "max" if isinstance(step, pools.MaxPool) else "average"
        counts = getattr(step, "count_include_pad", False)
        yield Step(repr(step), _pool(kind, step.window, step.stride, step.padding, counts))
    elif isinstance(step, pools.GlobalMaxPool | pools.GlobalMeanPool):
        yield Step(repr(step), "max" if isinstance(step, pools.GlobalMaxPool) else "average")
    elif isinstance(step, LayerNorm | GroupNorm | InstanceNorm):
        yield from (Step(repr(step), step.eps), _activation(step.act))
    elif isinstance(step, Upsample) and step.scale is not None:
        yield Step(repr(step), _upsampling(step.mode, step.scale, step.align_corners))
    elif not (step is flatten or isinstance(step, _ONLY_IN_TRAINING)):
        yield _elementwise(step) if isinstance(step, FunctionType) else _UNREAD


def _ending(step: Any, features: int) -> Any:
    """Recognise a function of the user's that takes the end of a sequence. Leave any other."""
    if not isinstance(step, FunctionType):
        return step
    y, half = np.arange(15.0 * features).reshape(3, 5, features), features // 2
    with suppress(Exception), Trial():  # it may be written for one shape alone
        if _are_close(found := step(y.copy()), y[:, -1]):
            return _LAST
        if _are_close(found, np.concatenate([y[:, -1, :half], y[:, 0, half:]], axis=-1)):
            return _BOTH_ENDS
    return step


def _elementwise(f: FunctionType) -> Step:
    """Read a function of the user's as an activation, if it acts on each number alone."""
    with suppress(Exception), Trial():
        values, moved = f(_PROBE.copy()), f(np.flip(_PROBE).reshape(-1, 1, 2).copy())
        if kind_of(values.dtype) == "f" and _are_close(moved, np.flip(values).reshape(-1, 1, 2)):
            return Step(describe(f), f, is_users=True)
    return _UNREAD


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
        alpha = config["alpha"]
        return Step(f"elu with alpha={alpha}", lambda x: rectifiers.elu(x, alpha))
    if kind in ("relu", "leakyrelu") and not config.get("threshold"):
        return _rectifier(config)
    if kind == "add" and len(node.sources) > 1:
        return _SUM
    if kind == "rescaling" and all(isinstance(config[k], int | float) for k in ("scale", "offset")):
        scale, offset = config["scale"], config["offset"]
        return Step(f"Rescaling, x * {scale:.6g} + {offset:.6g}", lambda x: x * scale + offset)
    if kind.startswith("upsampling"):
        mode, scale = config.get("interpolation", "nearest"), as_setting(config["size"])
        corners = "" if mode == "nearest" else ", align_corners=False"
        return Step(f"Upsample({mode!r}, scale={scale}{corners})", _upsampling(mode, scale, False))
    return Step(f"its layer {config['name']!r}", kind) if _WITHOUT_TWIN.fullmatch(kind) else _UNREAD


def _upsampling(mode: str, scale: Any, aligns_corners: bool) -> Any:
    scales = np.ravel(scale).tolist()
    return (
        mode,
        scales[:1] if len(set(scales)) == 1 else scales,
        aligns_corners and mode != "nearest",
    )


def _rectifier(config: Config) -> Step:
    slope, top = config.get("negative_slope", 0), config.get("max_value")
    spelling = f"leakyrelu with a={slope}" if slope else "relu"
    spelling += "" if top is None else f" up to {top}"
    return Step(spelling, lambda x: np.clip(rectifiers.leakyrelu(x, slope), -np.inf, top))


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
    return _IDENTITY if f is common.identity else Step(describe(f), f)


def _named_activation(name: Any) -> Step:
    if not (isinstance(name, str) and name in _ACTIVATIONS):
        return _UNREAD
    f = _ACTIVATIONS[name]
    return Step(name if name == describe(f) else f"{name!r}, which is {describe(f)}", f)
