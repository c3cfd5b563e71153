"""The networks at any size. Each function gives a model and the shape of its input."""

import itertools

from models import (
    LSTM,
    Activation,
    Attention,
    BatchNorm,
    Conv,
    Dense,
    Embedding,
    Flatten,
    GlobalMeanPool,
    LayerNorm,
    MaxPool,
    Model,
    Ode,
    Residual,
    Shape,
    chain,
)

Network = tuple[Model, Shape]

CLASSES = 10
TOKENS = 65


def mlp(batch: int = 128, widths: Shape = (32,)) -> Network:
    hidden = (Dense(*sizes, "relu") for sizes in itertools.pairwise((784, *widths)))
    return chain(*hidden, Dense(widths[-1], CLASSES)), (batch, 784)


def lenet(batch: int = 128, channels: Shape = (6, 16), widths: Shape = (120, 84)) -> Network:
    model = chain(
        Conv(5, 1, channels[0], "relu"),
        MaxPool(),
        Conv(5, *channels, "relu"),
        MaxPool(),
        Flatten(),
        Dense(4 * 4 * channels[1], widths[0], "relu"),
        Dense(*widths, "relu"),
        Dense(widths[1], CLASSES),
    )
    return model, (batch, 28, 28, 1)


def vgg(batch: int = 32, widths: Shape = (64, 128), depth: int = 2, stride: int = 1) -> Network:
    """Each stage has ``depth`` convolutions. With a ``stride``, its last one replaces the pool."""
    layers: list[Model] = []
    for before, width in itertools.pairwise((3, *widths)):
        for i in range(depth):
            step = stride if i == depth - 1 else 1
            layers += [*normed_conv(3, width if i else before, width, step, "relu")]
        layers += [MaxPool()] if stride == 1 else []
    shape = (batch, 32, 32, 3)
    body = chain(*layers, Flatten())
    return chain(*body.layers, Dense(body.output(shape)[-1], CLASSES)), shape


def conv_stack(depth: int) -> Network:
    """Equal layers, so that the work is in proportion to the depth."""
    body = normed_conv(3, 32, 32, act="relu") * depth
    return chain(*body, GlobalMeanPool(), Dense(32, CLASSES)), (32, 32, 32, 32)


def lstm(batch: int = 50, width: int = 128, steps: int = 50, depth: int = 2) -> Network:
    return chain(Embedding(TOKENS, width), LSTM(width, depth), Dense(width, TOKENS)), (batch, steps)


def feed_forward(width: int) -> Model:
    return chain(LayerNorm(width), Dense(width, 4 * width, "gelu"), Dense(4 * width, width))


def transformer_block(width: int, causal: bool = True) -> Model:
    attention = chain(LayerNorm(width), Attention(width, heads=4, causal=causal))
    return chain(Residual(attention), Residual(feed_forward(width)))


def gpt(batch: int = 32, width: int = 128, tokens: int = 64, depth: int = 2) -> Network:
    block = transformer_block(width)
    model = chain(
        Embedding(TOKENS, width), *[block] * depth, LayerNorm(width), Dense(width, TOKENS)
    )
    return model, (batch, tokens)


def ode(batch: int = 16, width: int = 50, steps: int = 30, scan: bool = False) -> Network:
    return Ode(vector_field(width), steps, scan), (batch, 2)


def vector_field(width: int) -> Model:
    return chain(Dense(2, width, "tanh"), Dense(width, 2))


def resnet18(batch: int) -> Network:
    def block(inputs: int, outputs: int) -> Model:
        stride = outputs // inputs
        body = *normed_conv(3, inputs, outputs, stride, "relu"), *normed_conv(3, outputs, outputs)
        shortcut = normed_conv(1, inputs, outputs, stride) if stride > 1 else ()
        return Residual(chain(*body), chain(*shortcut), "relu")

    widths = 64, 64, 64, 128, 128, 256, 256, 512, 512
    model = chain(
        *normed_conv(7, 3, 64, 2, "relu"),
        MaxPool(3, stride=2, padding=1),
        *itertools.starmap(block, itertools.pairwise(widths)),
        GlobalMeanPool(),
        Dense(512, 1000),
    )
    return model, (batch, 224, 224, 3)


def normed_conv(
    size: int, inputs: int, outputs: int, stride: int = 1, act: Activation = "identity"
) -> tuple[Conv, BatchNorm]:
    """The convolution has no bias, since the norm would subtract it again."""
    conv = Conv(size, inputs, outputs, stride=stride, padding=size // 2, bias=False)
    return conv, BatchNorm(outputs, act)
