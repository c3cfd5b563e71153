"""The public names that load with ``flux``. To import a name here is to export it."""

# mypy: implicit-reexport
# ruff: noqa: F401

from flux import data
from flux.core.randomness import seed
from flux.data.loader import DataLoader
from flux.data.one_hot_labels import onecold, onehot, onehotbatch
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
from flux.jit.compile import compile
from flux.layers.containers import Chain
from flux.layers.inferring import infers
from flux.layers.linear import Bilinear, Dense, Scale
from flux.layers.padded import Padded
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
from flux.losses.regression import huber_loss, mae, mse, msle, poisson_loss
from flux.numpy_api.one_hot import OneHotArray
from flux.optim.states import adjust, setup
from flux.optim.updating import update
from flux.system.ranks import process_rank
from flux.tracker.classic import back, param
from flux.tracker.custom_gradient import custom_gradient, hook
from flux.tracker.debug_nans import debug_nans
from flux.tracker.gradients import detach, gradient, pullback, withgradient
from flux.tracker.jacobians import hessian, hvp, jacobian, jvp
from flux.tracker.tape import TrackedArray
from flux.tracker.vmap import vmap
from flux.training.step import train_step
from flux.tree.buffer import Buffer
from flux.tree.layer import Layer
from flux.tree.modes import freeze, is_training, testmode, thaw, trainmode
from flux.tree.parameters import fmap, params
