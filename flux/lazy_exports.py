"""The public names that each load on first use, so ``import flux`` is within twice NumPy's."""

# mypy: implicit-reexport
# ruff: noqa: F401

import flux.linalg as linalg
import flux.models as models
from flux.data.batching import batch, batchseq, chunk, unbatch
from flux.data.splits import kfolds, splitobs
from flux.data.views import mapobs
from flux.functional.activations.rectifiers import (
    celu,
    elu,
    hardsigmoid,
    hardswish,
    hardtanh,
    leakyrelu,
    relu6,
    rrelu,
    selu,
    softshrink,
    trelu,
)
from flux.functional.activations.smooth import (
    gelu,
    gelu_erf,
    glu,
    lisht,
    logcosh,
    logsigmoid,
    mish,
    softplus,
    softsign,
    swish,
    tanhshrink,
)
from flux.functional.attention import dot_product_attention
from flux.functional.convolution import conv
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
from flux.functional.resampling import flatten, grid_sample
from flux.functional.scattering import gather, scatter
from flux.inspection.building import build
from flux.inspection.explain import explain
from flux.inspection.gradcheck import gradcheck
from flux.inspection.outputsize import outputsize
from flux.inspection.parts import activations, modules
from flux.inspection.profile import profile
from flux.inspection.summary import summary
from flux.io.checkpoints import load, save
from flux.io.state_dicts import loadmodel, state
from flux.layers.branching import Maxout, PairwiseFusion, Parallel, SkipConnection
from flux.layers.convolutional import Conv, ConvTranspose, DepthwiseConv
from flux.layers.dropout import AlphaDropout, Dropout
from flux.layers.embedding import Embedding, EmbeddingBag
from flux.layers.lora import adapters, lora, merge_lora
from flux.layers.norms import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from flux.layers.pools import (
    AdaptiveMaxPool,
    AdaptiveMeanPool,
    GlobalMaxPool,
    GlobalMeanPool,
    MaxPool,
    MeanPool,
)
from flux.layers.precision import bf16, f16, f32, f64
from flux.layers.preprocessing.augmentation import (
    RandomCrop,
    RandomErasing,
    RandomFlip,
    RandomRotation,
)
from flux.layers.preprocessing.lookup import Lookup
from flux.layers.preprocessing.standardise import Standardise
from flux.layers.recurrent.cells import GRUCell, GRUv3Cell, LSTMCell, RNNCell
from flux.layers.recurrent.sequences import GRU, LSTM, RNN, Bidirectional, GRUv3, Recurrence
from flux.layers.transformer.attention import MultiHeadAttention
from flux.layers.transformer.block import FeedForward, TransformerBlock
from flux.layers.transformer.cache import KVCache
from flux.layers.transformer.rotary import Rotary
from flux.layers.upsampling import PixelShuffle, Upsample
from flux.layers.weight_norm import WeightNorm
from flux.loops.scan import scan
from flux.loops.while_loop import while_loop
from flux.losses.common import weighted_mean
from flux.losses.ctc import ctc_loss
from flux.losses.overlap import dice_coeff_loss, tversky_loss
from flux.numpy_api.sparse import SparseArray, sparse
from flux.onnx.export import export_onnx
from flux.optim.adams import (
    AdaBelief,
    Adam,
    AdaMax,
    AdamW,
    AMSGrad,
    LazyAdam,
    Lion,
    NAdam,
    OAdam,
    RAdam,
)
from flux.optim.chains import AccumGrad, MixedPrecision, OptimiserChain
from flux.optim.clip_and_decay import ClipGlobalNorm, ClipGrad, ClipNorm, SignDecay, WeightDecay
from flux.optim.descents import AdaDelta, AdaGrad, Descent, Momentum, Nesterov, RMSProp, Rprop
from flux.optim.schedules import CosAnneal, Exp, OneCycle, Step, Warmup
from flux.solvers.linear import solve
from flux.solvers.ode.odeint import odeint
from flux.solvers.roots import fixed_point, root
from flux.tracker.checkpoint import checkpoint
from flux.training.callbacks.averaging import EMA
from flux.training.callbacks.files import Checkpoint, CSVLogger
from flux.training.callbacks.hooks import throttle
from flux.training.callbacks.plateau import EarlyStopping, ReduceLROnPlateau
from flux.training.callbacks.tensorboard import TensorBoard
from flux.training.callbacks.triggers import early_stopping, patience, plateau
from flux.training.fitting import evaluate, fit
from flux.training.history import History
from flux.training.inference import predict
from flux.training.loop import train
from flux.training.metrics.accuracy import accuracy
from flux.training.metrics.auc import AUC
from flux.training.metrics.classes import F1, Precision, Recall, TopK
from flux.training.metrics.confusion import confusion_matrix
from flux.training.metrics.r2 import R2
from flux.training.metrics.scoring import batchwise
from flux.training.minimize import minimize
from flux.tree.destructure import destructure, restructure
