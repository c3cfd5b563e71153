"""The public names that load with ``flux``. To import a name here is to export it."""

# mypy: implicit-reexport
# ruff: noqa: F401

from flux import data
from flux.core.randomness import seed
from flux.data.batching import batch, batchseq, chunk, unbatch
from flux.data.loader import DataLoader
from flux.data.one_hot_labels import onecold, onehot, onehotbatch
from flux.data.splits import kfolds, splitobs
from flux.data.views import mapobs
from flux.devices.placement import cpu, device_of, gpu
from flux.errors import (
    DeviceError,
    ExportError,
    LostGradientError,
    NonFiniteError,
    ShapeError,
    SolverError,
)
from flux.functional.activations.common import (
    identity,
    logsoftmax,
    logsumexp,
    relu,
    sigmoid,
    softmax,
)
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
from flux.functional.initialisers import (
    glorot_normal,
    glorot_uniform,
    identity_init,
    kaiming_normal,
    kaiming_uniform,
    lecun_normal,
    ones32,
    orthogonal,
    rand32,
    randn32,
    sparse_init,
    truncated_normal,
    zeros32,
)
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
from flux.inspection.outputsize import outputsize
from flux.inspection.parts import activations, modules
from flux.jit.compile import compile
from flux.layers.branching import Maxout, PairwiseFusion, Parallel, SkipConnection
from flux.layers.containers import Chain
from flux.layers.convolutional import Conv, ConvTranspose, DepthwiseConv
from flux.layers.dropout import AlphaDropout, Dropout
from flux.layers.embedding import Embedding, EmbeddingBag
from flux.layers.inferring import infers
from flux.layers.linear import Bilinear, Dense, Scale
from flux.layers.norms import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from flux.layers.padded import Padded
from flux.layers.pools import (
    AdaptiveMaxPool,
    AdaptiveMeanPool,
    GlobalMaxPool,
    GlobalMeanPool,
    MaxPool,
    MeanPool,
)
from flux.layers.precision import bf16, f16, f32, f64
from flux.layers.transformer.attention import MultiHeadAttention
from flux.layers.upsampling import PixelShuffle, Upsample
from flux.layers.weight_norm import WeightNorm
from flux.losses.binary import (
    binary_focal_loss,
    binarycrossentropy,
    hinge_loss,
    logitbinarycrossentropy,
    siamese_contrastive_loss,
    squared_hinge_loss,
)
from flux.losses.categorical import (
    crossentropy,
    focal_loss,
    kldivergence,
    label_smoothing,
    logitcrossentropy,
)
from flux.losses.overlap import dice_coeff_loss, tversky_loss
from flux.losses.regression import huber_loss, mae, mse, msle, poisson_loss
from flux.numpy_api.one_hot import OneHotArray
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
from flux.optim.states import adjust, setup
from flux.optim.updating import update
from flux.system.ranks import process_rank
from flux.tracker.checkpoint import checkpoint
from flux.tracker.classic import back, param
from flux.tracker.custom_gradient import custom_gradient, hook
from flux.tracker.debug_nans import debug_nans
from flux.tracker.gradients import detach, gradient, pullback, withgradient
from flux.tracker.jacobians import hessian, hvp, jacobian, jvp
from flux.tracker.tape import TrackedArray
from flux.tracker.vmap import vmap
from flux.training.callbacks.hooks import throttle
from flux.training.callbacks.triggers import early_stopping, patience, plateau
from flux.training.fitting import evaluate, fit
from flux.training.history import History
from flux.training.inference import predict
from flux.training.loop import train
from flux.training.metrics.accuracy import accuracy
from flux.training.metrics.scoring import batchwise
from flux.training.step import train_step
from flux.tree.buffer import Buffer
from flux.tree.destructure import destructure, restructure
from flux.tree.layer import Layer
from flux.tree.modes import freeze, is_training, testmode, thaw, trainmode
from flux.tree.parameters import fmap, params
