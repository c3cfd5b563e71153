"""Every layer, as the source that makes it, and the functions that act as layers do."""

from functools import partial

import numpy as np

import flux

NAMES = {name: getattr(flux, name) for name in flux.__all__}
NAMES |= {"np": np, "add": np.add, "tanh": np.tanh, "sum": np.sum}

# Norms, tables and branching layers. Each is its own repr, and takes inputs of shape (2, 3, 4).
LAYERS = [
    "Parallel(add, Dense(4, 2), Dense(4, 2, tanh), Dense(4, 2))",
    "Parallel(add, left=Dense(4, 4, tanh), right=identity)",
    "SkipConnection(Dense(4, 4, tanh), add)",
    "Maxout(Dense(4, 2), Dense(4, 2))",
    "PairwiseFusion(add, Dense(4, 4), Dense(4, 2, tanh))",
    "Scale(4)",
    "Scale(3, 1, act=tanh, bias=False)",
    "Bilinear(4, 2, tanh, bias=False)",
    "Embedding(5, 2, padding_idx=0)",
    "EmbeddingBag(5, 2, reduction=sum)",
    "LayerNorm(3, 4, act=tanh, bias=False, eps=0.001)",
    "RMSNorm(4)",
    "GroupNorm(4, 2, tanh)",
    "BatchNorm(4, tanh, momentum=0.5)",
    "BatchNorm(4, track_stats=False)",
    "InstanceNorm(4, affine=True, track_stats=True)",
    "WeightNorm(Dense(4, 2, tanh))",
    "WeightNorm(Scale(3, 4), which='gain', axis=1)",
]
WITHOUT_PARAMETERS = [
    "LayerNorm(4, affine=False)",
    "RMSNorm(4, affine=False)",
    "GroupNorm(4, 2, affine=False)",
    "BatchNorm(4, affine=False)",
    "InstanceNorm(4)",
    "AlphaDropout(0.25)",
]

SEQUENCES, IMAGES = (2, 3, 4), (2, 6, 5, 4)
INPUT_SHAPES = {
    **dict.fromkeys(LAYERS + WITHOUT_PARAMETERS, SEQUENCES),
    "Dense(4, 3, tanh)": SEQUENCES,
    "Dropout(0.5, axis=-1)": SEQUENCES,
    "Chain(Dense(4, 5, relu), Dropout(0.5), Dense(5, 2), softmax)": SEQUENCES,
    "MultiHeadAttention(4, nheads=2, bias=True, dropout_prob=0.25)": SEQUENCES,
    "Rotary(2)": SEQUENCES,
    "FeedForward(4, 6, swish, gated=True)": SEQUENCES,
    "TransformerBlock(4, nheads=2, kv_heads=1, causal=True, window=2, rotary=Rotary(2))": SEQUENCES,
    "RNN(4, 3)": SEQUENCES,
    "LSTM(4, 3, return_state=True)": SEQUENCES,
    "GRU(4, 3, recurrent_bias=True)": SEQUENCES,
    "GRUv3(4, 3)": SEQUENCES,
    "Bidirectional(RNN(4, 3))": SEQUENCES,
    "Recurrence(RNNCell(4, 3))": SEQUENCES,
    **{f"{cell}Cell(4, 3)": (2, 4) for cell in ("RNN", "LSTM", "GRU", "GRUv3")},
    "Conv((2,), 4, 3, dilation=2, flip=True)": SEQUENCES,
    "Conv((3, 3), 4, 6, relu, padding='same')": IMAGES,
    "Conv((3, 2), 4, 6, stride=2, groups=2)": IMAGES,
    "Conv((2, 2, 2), 2, 3)": (2, 3, 4, 3, 2),
    "ConvTranspose((3, 3), 4, 2, stride=2, padding=1)": IMAGES,
    "DepthwiseConv((3, 3), 4, 8)": IMAGES,
    "MaxPool((2, 2))": IMAGES,
    "MaxPool((3, 3), stride=2, padding=1)": IMAGES,
    "MeanPool((2, 2), padding=1, count_include_pad=False)": IMAGES,
    "AdaptiveMaxPool((4, 2))": IMAGES,
    "AdaptiveMeanPool((4, 2))": IMAGES,
    "GlobalMaxPool()": IMAGES,
    "GlobalMeanPool()": IMAGES,
    "Upsample(scale=2)": IMAGES,
    "Upsample('bilinear', size=(7, 9))": IMAGES,
    "PixelShuffle(2)": IMAGES,
}
PREPROCESSING = {
    "RandomFlip('both')": IMAGES,
    "RandomCrop((4, 3), padding=1)": IMAGES,
    "RandomRotation(30)": IMAGES,
    "RandomErasing(0.9)": IMAGES,
    "Standardise([1, 2, 3, 4], [4, 3, 2, 1])": SEQUENCES,
    "Lookup([3, 1, 4], onehot=True)": SEQUENCES,
}

ACTIVATIONS = """
    celu elu gelu gelu_erf glu hardsigmoid hardswish hardtanh leakyrelu lisht logcosh logsigmoid
    logsoftmax logsumexp mish normalise relu relu6 rrelu selu sigmoid softmax softplus softshrink
    softsign swish tanhshrink trelu flatten
"""
PADS = "circular constant reflect repeat symmetric zeros"
FUNCTIONS = {
    **{name: getattr(flux, name) for name in ACTIVATIONS.split()},
    **{f"pad_{how}": partial(getattr(flux, f"pad_{how}"), pad=1) for how in PADS.split()},
    "grid_sample": lambda x: flux.grid_sample(x[..., None], x.reshape(2, 3, 2, 2) / 3),
    "causal attention": lambda x: flux.dot_product_attention(x, x, x, nheads=2, causal=True),
    "attention with lengths": lambda x: flux.dot_product_attention(x, x, x, lengths=[3, 1]),
    "label_smoothing": lambda x: flux.label_smoothing(flux.softmax(x), 0.1),
    "weighted_mean": lambda x: flux.weighted_mean(x, np.abs(x[:, 0, 0])),
    "ctc_loss": lambda x: flux.ctc_loss(x, np.array([[0, 1], [2, 2]]), target_lengths=[2, 1]),
}
