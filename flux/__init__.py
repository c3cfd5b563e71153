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
from flux.inspection.parts import activations, modules
from flux.inspection.shapes import outputsize
from flux.inspection.table import summary
from flux.io.checkpoints import load, save
from flux.io.weights import loadmodel, state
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
from flux.layers.precision import f16, f32, f64
from flux.layers.recurrent import GRU, LSTM, RNN, Bidirectional, GRUv3, Recurrence
from flux.layers.upsampling import PixelShuffle, Upsample
from flux.layers.weight_norm import WeightNorm
from flux.losses import crossentropy, logitcrossentropy, mse
from flux.ops.onehot import OneHotArray
from flux.ops.random import seed
from flux.optim.adams import AdaBelief, Adam, AdaMax, AdamW, AMSGrad, Lion, NAdam, OAdam, RAdam
from flux.optim.chains import AccumGrad, MixedPrecision, OptimiserChain
from flux.optim.descents import AdaDelta, AdaGrad, Descent, Momentum, Nesterov, RMSProp, Rprop
from flux.optim.limits import ClipGlobalNorm, ClipGrad, ClipNorm, SignDecay, WeightDecay
from flux.optim.schedules import CosAnneal, Exp, OneCycle, Step, Warmup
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
    "AMSGrad",
    "AccumGrad",
    "AdaBelief",
    "AdaDelta",
    "AdaGrad",
    "AdaMax",
    "Adam",
    "AdamW",
    "AdaptiveMaxPool",
    "AdaptiveMeanPool",
    "AlphaDropout",
    "BatchNorm",
    "Bidirectional",
    "Bilinear",
    "Buffer",
    "Chain",
    "ClipGlobalNorm",
    "ClipGrad",
    "ClipNorm",
    "Conv",
    "ConvTranspose",
    "CosAnneal",
    "DataLoader",
    "Dense",
    "DepthwiseConv",
    "Descent",
    "Dropout",
    "Embedding",
    "EmbeddingBag",
    "Exp",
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
    "Lion",
    "LostGradientError",
    "MaxPool",
    "Maxout",
    "MeanPool",
    "MixedPrecision",
    "Momentum",
    "MultiHeadAttention",
    "NAdam",
    "Nesterov",
    "NonFiniteError",
    "OAdam",
    "OneCycle",
    "OneHotArray",
    "OptimiserChain",
    "PairwiseFusion",
    "Parallel",
    "PixelShuffle",
    "RAdam",
    "RMSNorm",
    "RMSProp",
    "RNNCell",
    "Recurrence",
    "Rprop",
    "Scale",
    "ShapeError",
    "SignDecay",
    "SkipConnection",
    "Step",
    "TrackedArray",
    "Upsample",
    "Warmup",
    "WeightDecay",
    "WeightNorm",
    "activations",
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
    "f16",
    "f32",
    "f64",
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
    "load",
    "loadmodel",
    "logitcrossentropy",
    "logsoftmax",
    "maxpool",
    "meanpool",
    "modules",
    "mse",
    "normalise",
    "onecold",
    "onehot",
    "onehotbatch",
    "ones32",
    "outputsize",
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
    "save",
    "scatter",
    "seed",
    "setup",
    "sigmoid",
    "softmax",
    "state",
    "summary",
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
