"""Residual networks (He et al., 2015), and their wide and grouped forms."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from flux.functional.activations.common import Activation, identity, relu
from flux.functional.initialisers import Initialiser, kaiming_normal
from flux.layers.containers import Chain, Composite
from flux.layers.convolutional import Conv
from flux.layers.linear import Dense
from flux.layers.norms import BatchNorm
from flux.layers.pools import GlobalMeanPool, MaxPool
from flux.models.common import checked_images
from flux.models.config import Config
from flux.models.weights import Names, Weights
from flux.tree.leaves import Array


class ResNet(Composite):
    """Stages of residual blocks, with ``depths`` blocks and ``widths`` channels. By default, 18.

    A block is two 3 by 3 convolutions. With a ``bottleneck`` it narrows the channels by that
    factor, convolves them in ``groups``, and widens them again: ResNet-50 is
    ``ResNet((3, 4, 6, 3), (256, 512, 1024, 2048), bottleneck=4)``. With ``classes=None`` it has no
    head.
    """

    def __init__(
        self,
        depths: Sequence[int] = (2, 2, 2, 2),
        widths: Sequence[int] = (64, 128, 256, 512),
        *,
        bottleneck: int | None = None,
        groups: int = 1,
        stem: int = 64,
        channels: int = 3,
        classes: int | None = 1000,
        init: Initialiser = kaiming_normal,
    ) -> None:
        if len(depths) != len(widths):
            raise ValueError(f"ResNet needs a width for each depth but got {depths} and {widths}.")
        self.stem = _convolution(7, channels, stem, relu, stride=2, init=init)
        self.pool = MaxPool((3, 3), stride=2, padding=1)
        block = partial(Residual, bottleneck=bottleneck, groups=groups, init=init)
        stages: list[Chain] = []
        inputs = stem
        for depth, width in zip(depths, widths, strict=True):
            first = block(inputs, width, stride=2 if stages else 1)
            stages.append(Chain(first, *(block(width, width, stride=1) for _ in range(depth - 1))))
            inputs = width
        self.stages, self.mean = Chain(*stages), GlobalMeanPool()
        self.head = Dense(inputs, classes, init=init) if classes else None

    def __call__(self, images: Array) -> Array:
        """Return the logits, or with no head the ``features``. Channels are the last axis."""
        x = self.features(images)
        return x if self.head is None else self.head(x)

    def features(self, images: Array) -> Array:
        """Return one vector for each image, which the head reads."""
        x = self.stem(checked_images(self, images, self.stem["conv"].channels[0]))
        return self.mean(self.stages(self.pool(x)))


class Residual(Composite):
    """``relu(path(x) + shortcut(x))``."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        stride: int,
        bottleneck: int | None,
        groups: int,
        init: Initialiser,
    ) -> None:
        conv = partial(_convolution, init=init)
        if bottleneck is None:
            self.path = Chain(
                conv(3, inputs, outputs, relu, stride=stride, groups=groups),
                conv(3, outputs, outputs),
            )
        else:
            narrow = outputs // bottleneck
            self.path = Chain(
                conv(1, inputs, narrow, relu),
                conv(3, narrow, narrow, relu, stride=stride, groups=groups),
                conv(1, narrow, outputs),
            )
        keeps_shape = stride == 1 and inputs == outputs
        self.shortcut = None if keeps_shape else conv(1, inputs, outputs, stride=stride)

    def __call__(self, x: Array) -> Array:
        return relu(self.path(x) + (x if self.shortcut is None else self.shortcut(x)))


def _convolution(
    side: int, inputs: int, outputs: int, act: Activation = identity, **options: Any
) -> Chain:
    conv = Conv((side, side), inputs, outputs, padding=side // 2, bias=False, **options)
    return Chain(conv=conv, norm=BatchNorm(outputs, act))


def configured(
    config: Config, weights: Weights, classes: int | None, init: Initialiser
) -> tuple[ResNet, Callable[[ResNet], Names]]:
    task = config.task("ResNet", ["ForImageClassification", "Model"])
    config.require(hidden_act="relu", downsample_in_first_stage=False)
    config.require(downsample_in_bottleneck=False)
    if classes:
        weights.discard("classifier")
    model = ResNet(
        config["depths"],
        config["hidden_sizes"],
        bottleneck=None if config.choice("layer_type", ["basic", "bottleneck"]) == "basic" else 4,
        stem=config["embedding_size"],
        channels=config.get("num_channels", 3),
        classes=classes or (None if task == "Model" else config.labels),
        init=init,
    )
    return model, _names


def _names(model: ResNet) -> Names:
    units = {"embedder.embedder": model.stem}
    for i, j, block in _blocks(model):
        stem = f"encoder.stages.{i}.layers.{j}"
        units |= {f"{stem}.layer.{k}": unit for k, unit in enumerate(block.path)}
        units |= {f"{stem}.shortcut": block.shortcut} if block.shortcut else {}
    convs = {f"{name}.convolution": unit["conv"] for name, unit in units.items()}
    norms = {f"{name}.normalization": unit["norm"] for name, unit in units.items()}
    return convs | norms | {"classifier.1": model.head}


TIMM_SIZES = {  # the depths, the bottleneck and the groups
    "resnet18": ((2, 2, 2, 2), None, 1),
    "resnet34": ((3, 4, 6, 3), None, 1),
    "resnet26": ((2, 2, 2, 2), 4, 1),
    "resnet50": ((3, 4, 6, 3), 4, 1),
    "resnet101": ((3, 4, 23, 3), 4, 1),
    "resnet152": ((3, 8, 36, 3), 4, 1),
    "wide_resnet50_2": ((3, 4, 6, 3), 2, 1),
    "wide_resnet101_2": ((3, 4, 23, 3), 2, 1),
    "resnext50_32x4d": ((3, 4, 6, 3), 2, 32),
    "resnext101_32x4d": ((3, 4, 23, 3), 2, 32),
    "resnext101_32x8d": ((3, 4, 23, 3), 1, 32),
    "resnext101_64x4d": ((3, 4, 23, 3), 1, 64),
}
_TIMM_SETTINGS = "layers", "channels", "in_chans", "num_classes", "global_pool"


def configured_by_timm(
    config: Config, weights: Weights, classes: int | None, init: Initialiser
) -> tuple[ResNet, Callable[[ResNet], Names]]:
    depths, bottleneck, groups = TIMM_SIZES[config["architecture"]]
    changes = config.get("model_args") or {}
    if not changes.keys() <= set(_TIMM_SETTINGS):
        raise config.refusal("model_args", f"It supports {', '.join(_TIMM_SETTINGS)}.")
    config = Config(config.source, config | changes)
    config.require(global_pool="avg")
    if classes:
        weights.discard("fc")
    widths = changes.get("channels", (64, 128, 256, 512))
    model = ResNet(
        changes.get("layers", depths),
        [4 * width for width in widths] if bottleneck else widths,
        bottleneck=bottleneck,
        groups=groups,
        channels=changes.get(
            "in_chans", config.get("pretrained_cfg", {}).get("input_size", [3])[0]
        ),
        classes=classes or config["num_classes"],
        init=init,
    )
    return model, _timm_names


def _timm_names(model: ResNet) -> Names:
    names = {"conv1": model.stem["conv"], "bn1": model.stem["norm"]}
    for i, j, block in _blocks(model):
        stem = f"layer{i + 1}.{j}"
        for k, (conv, norm) in enumerate(block.path, 1):
            names |= {f"{stem}.conv{k}": conv, f"{stem}.bn{k}": norm}
        names |= {f"{stem}.downsample.{k}": part for k, part in enumerate(block.shortcut or ())}
    return names | {"fc": model.head}


def _blocks(model: ResNet) -> Iterator[tuple[int, int, Residual]]:
    for i, stage in enumerate(model.stages):
        for j, block in enumerate(stage):
            yield i, j, block
