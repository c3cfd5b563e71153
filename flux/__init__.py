"""Flux.jl for Python: plain NumPy differentiates, and training steps compile to native code.

What this module and ``flux.data`` export is the public API. All else may change.
"""

from flux import data
from flux.data.encoding import onecold, onehot, onehotbatch
from flux.data.loader import DataLoader
from flux.devices.compiling import compile
from flux.devices.explaining import explain
from flux.devices.placement import cpu, device_of, gpu
from flux.errors import LostGradientError, NonFiniteError, ShapeError
from flux.functional.activations import identity, logsoftmax, relu, sigmoid, softmax
from flux.functional.attention import dot_product_attention
from flux.functional.convolution import conv
from flux.functional.fills import ones32, rand32, randn32, zeros32
from flux.functional.initialisers import glorot_uniform
from flux.functional.norms import normalise
from flux.functional.padding import (
    pad_circular,
    pad_constant,
    pad_reflect,
    pad_repeat,
    pad_symmetric,
    pad_zeros,
)
from flux.functional.pooling import maxpool, meanpool
from flux.functional.resampling import grid_sample
from flux.functional.reshaping import flatten
from flux.functional.scattering import gather, scatter
from flux.layers.alpha_dropout import AlphaDropout
from flux.layers.attention import MultiHeadAttention
from flux.layers.branching import Maxout, PairwiseFusion, Parallel, SkipConnection
from flux.layers.cells import GRUCell, GRUv3Cell, LSTMCell, RNNCell
from flux.layers.containers import Chain
from flux.layers.convolutional import Conv, ConvTranspose, DepthwiseConv
from flux.layers.dense import Dense
from flux.layers.dropout import Dropout
from flux.layers.embedding import Embedding, EmbeddingBag
from flux.layers.linear import Bilinear, Scale
from flux.layers.norms import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from flux.layers.pools import (
    AdaptiveMaxPool,
    AdaptiveMeanPool,
    GlobalMaxPool,
    GlobalMeanPool,
    MaxPool,
    MeanPool,
)
from flux.layers.recurrent import GRU, LSTM, RNN, Bidirectional, GRUv3, Recurrence
from flux.layers.upsampling import PixelShuffle, Upsample
from flux.layers.weight_norm import WeightNorm
from flux.losses import crossentropy, logitcrossentropy, mse
from flux.ops.onehot import OneHotArray
from flux.ops.random import seed
from flux.optim.rules import Adam, Descent
from flux.optim.state import adjust, setup
from flux.optim.updating import update
from flux.tracker.checking import gradcheck
from flux.tracker.classic import back, param
from flux.tracker.custom import custom_gradient
from flux.tracker.gradients import detach, gradient, pullback, withgradient
from flux.tracker.tape import TrackedArray
from flux.training.callbacks import throttle
from flux.training.history import History
from flux.training.inference import predict
from flux.training.loop import train
from flux.training.step import train_step
from flux.tree.buffer import Buffer
from flux.tree.flat import destructure, restructure
from flux.tree.layer import Layer
from flux.tree.modes import freeze, is_training, testmode, thaw, trainmode
from flux.tree.parameters import fmap, params

__version__ = "0.1.0"

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Adam",
    "AdaptiveMaxPool",
    "AdaptiveMeanPool",
    "AlphaDropout",
    "BatchNorm",
    "Bidirectional",
    "Bilinear",
    "Buffer",
    "Chain",
    "Conv",
    "ConvTranspose",
    "DataLoader",
    "Dense",
    "DepthwiseConv",
    "Descent",
    "Dropout",
    "Embedding",
    "EmbeddingBag",
    "GRUCell",
    "GRUv3",
    "GRUv3Cell",
    "GlobalMaxPool",
    "GlobalMeanPool",
    "GroupNorm",
    "History",
    "InstanceNorm",
    "LSTMCell",
    "Layer",
    "LayerNorm",
    "LostGradientError",
    "MaxPool",
    "Maxout",
    "MeanPool",
    "MultiHeadAttention",
    "NonFiniteError",
    "OneHotArray",
    "PairwiseFusion",
    "Parallel",
    "PixelShuffle",
    "RMSNorm",
    "RNNCell",
    "Recurrence",
    "Scale",
    "ShapeError",
    "SkipConnection",
    "TrackedArray",
    "Upsample",
    "WeightNorm",
    "adjust",
    "back",
    "compile",
    "conv",
    "cpu",
    "crossentropy",
    "custom_gradient",
    "data",
    "destructure",
    "detach",
    "device_of",
    "dot_product_attention",
    "explain",
    "flatten",
    "fmap",
    "freeze",
    "gather",
    "glorot_uniform",
    "gpu",
    "gradcheck",
    "gradient",
    "grid_sample",
    "identity",
    "is_training",
    "logitcrossentropy",
    "logsoftmax",
    "maxpool",
    "meanpool",
    "mse",
    "normalise",
    "onecold",
    "onehot",
    "onehotbatch",
    "ones32",
    "pad_circular",
    "pad_constant",
    "pad_reflect",
    "pad_repeat",
    "pad_symmetric",
    "pad_zeros",
    "param",
    "params",
    "predict",
    "pullback",
    "rand32",
    "randn32",
    "relu",
    "restructure",
    "scatter",
    "seed",
    "setup",
    "sigmoid",
    "softmax",
    "testmode",
    "thaw",
    "throttle",
    "train",
    "train_step",
    "trainmode",
    "update",
    "withgradient",
    "zeros32",
]
