"""The public names that load on first use, which keeps ``import flux`` within twice NumPy's."""

# mypy: implicit-reexport
# ruff: noqa: F401

import flux.linalg as linalg
import flux.models as models
from flux.inspection.explain import explain
from flux.inspection.gradcheck import gradcheck
from flux.inspection.profile import profile
from flux.inspection.summary import summary
from flux.io.checkpoints import load, save
from flux.io.state_dicts import loadmodel, state
from flux.layers.lora import adapters, lora, merge_lora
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
from flux.layers.transformer.block import FeedForward, TransformerBlock
from flux.layers.transformer.cache import KVCache
from flux.layers.transformer.rotary import Rotary
from flux.loops.scan import scan
from flux.loops.while_loop import while_loop
from flux.losses.common import weighted_mean
from flux.losses.ctc import ctc_loss
from flux.numpy_api.sparse import SparseArray, sparse
from flux.onnx.export import export_onnx
from flux.optim.chains import AccumGrad, MixedPrecision, OptimiserChain
from flux.optim.clip_and_decay import ClipGlobalNorm, ClipGrad, ClipNorm, SignDecay, WeightDecay
from flux.optim.descents import AdaDelta, AdaGrad, Descent, Momentum, Nesterov, RMSProp, Rprop
from flux.optim.schedules import CosAnneal, Exp, OneCycle, Step, Warmup
from flux.solvers.linear import solve
from flux.solvers.ode.odeint import odeint
from flux.solvers.roots import fixed_point, root
from flux.training.callbacks.averaging import EMA
from flux.training.callbacks.files import Checkpoint, CSVLogger
from flux.training.callbacks.plateau import EarlyStopping, ReduceLROnPlateau
from flux.training.callbacks.tensorboard import TensorBoard
from flux.training.metrics.auc import AUC
from flux.training.metrics.classes import F1, Precision, Recall, TopK
from flux.training.metrics.confusion import confusion_matrix
from flux.training.metrics.r2 import R2
from flux.training.minimize import minimize
