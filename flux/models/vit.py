"""The vision transformer (Dosovitskiy et al., 2020)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from flux.functional.activations.common import Activation
from flux.functional.activations.smooth import gelu_erf
from flux.functional.geometry import per_axis
from flux.functional.initialisers import Initialiser
from flux.layers.containers import Chain, Composite
from flux.layers.convolutional import Conv
from flux.layers.dropout import Dropout
from flux.layers.linear import Dense
from flux.layers.norms import LayerNorm
from flux.layers.transformer.block import TransformerBlock
from flux.models.common import checked_images, small_normal
from flux.models.config import Config
from flux.models.weights import Names, Weights
from flux.tree.leaves import Array


class ViT(Composite):
    """A transformer over the patches of an image, and one more token, which the head reads.

    ``image`` and ``patch`` are a side in pixels, or a height and a width. With ``classes=None``
    it has no head. The other options are ``TransformerBlock``'s.
    """

    def __init__(
        self,
        size: int,
        depth: int,
        *,
        image: int | tuple[int, int] = 224,
        patch: int | tuple[int, int] = 16,
        channels: int = 3,
        nheads: int = 12,
        hidden: int | None = None,
        act: Activation = gelu_erf,
        eps: float = 1e-12,
        dropout_prob: float = 0,
        attention_dropout_prob: float = 0,
        classes: int | None = 1000,
        init: Initialiser = small_normal,
    ) -> None:
        block = partial(
            TransformerBlock,
            nheads=nheads,
            hidden=hidden,
            act=act,
            norm=partial(LayerNorm, eps=eps),
            dropout_prob=dropout_prob,
            attention_dropout_prob=attention_dropout_prob,
            init=init,
        )
        self.image, kernel = per_axis("ViT", "image", image, 2), per_axis("ViT", "patch", patch, 2)
        count = (self.image[0] // kernel[0]) * (self.image[1] // kernel[1])
        self.patches = Conv(kernel, channels, size, stride=kernel, init=init)
        self.class_token, self.positions = init(1, size), init(1 + count, size)
        self.dropout = Dropout(dropout_prob)
        self.blocks = Chain(*(block(size) for _ in range(depth)))
        self.norm = LayerNorm(size, eps=eps)
        self.pooler: Dense | None = None
        self.head = Dense(size, classes, init=init) if classes else None

    def __call__(self, images: Array) -> Array:
        """Return the logits, or with no head the ``features``. Channels are the last axis."""
        x = self.features(images)
        return x if self.head is None else self.head(x[:, 0])

    def features(self, images: Array) -> Array:
        """Return the hidden state of the class token, and then of each patch."""
        x = self.patches(checked_images(self, images, self.patches.channels[0], self.image))
        batch, rows, columns, size = x.shape
        first = np.broadcast_to(self.class_token, (batch, 1, size))
        x = np.concatenate([first, x.reshape(batch, rows * columns, size)], axis=1)
        return self.norm(self.blocks(self.dropout(x + self.positions)))


def configured(
    config: Config, weights: Weights, classes: int | None, init: Initialiser
) -> tuple[ViT, Callable[[ViT], Names]]:
    task = config.task("ViT", ["ForImageClassification", "Model"])
    config = config.with_defaults(hidden_act="gelu", pooler_act="tanh")
    size = config["hidden_size"]
    model = ViT(
        size,
        config["num_hidden_layers"],
        image=config["image_size"],
        patch=config["patch_size"],
        channels=config.get("num_channels", 3),
        nheads=config["num_attention_heads"],
        hidden=config["intermediate_size"],
        act=config.activation("hidden_act"),
        eps=config.get("layer_norm_eps", 1e-12),
        dropout_prob=config.get("hidden_dropout_prob", 0),
        attention_dropout_prob=config.get("attention_probs_dropout_prob", 0),
        classes=classes or (None if task == "Model" else config.labels),
        init=init,
    )
    if classes:
        weights.discard("classifier", "pooler")
    elif weights.has("pooler"):
        outputs = config.get("pooler_output_size") or size
        model.pooler = Dense(size, outputs, config.activation("pooler_act"), init=init)
    if not config.get("qkv_bias", True):
        for attention in (block.attention for block in model.blocks):
            attention.query.bias = attention.key.bias = attention.value.bias = None
    return model, _names


def _names(model: ViT) -> Names:
    names: dict[str, Any] = {
        "embeddings.patch_embeddings.projection": model.patches,
        "embeddings.cls_token": model.class_token[None],
        "embeddings.position_embeddings": model.positions[None],
    }
    for i, block in enumerate(model.blocks):
        parts = {
            "layernorm_before": block.attention_norm,
            "attention.attention.query": block.attention.query,
            "attention.attention.key": block.attention.key,
            "attention.attention.value": block.attention.value,
            "attention.output.dense": block.attention.output,
            "layernorm_after": block.feedforward_norm,
            "intermediate.dense": block.feedforward.up,
            "output.dense": block.feedforward.down,
        }
        names |= {f"encoder.layer.{i}.{name}": part for name, part in parts.items()}
    return names | {"layernorm": model.norm, "pooler.dense": model.pooler, "classifier": model.head}
