"""Applying gradients. The same code runs at once on NumPy, or as the last part of a plan."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from flux.core.box import Box
from flux.core.effects import Effect, recording
from flux.core.operands import as_array
from flux.core.randomness import claim_stream
from flux.dtypes import wide_dtype
from flux.errors import DeviceError, NonFiniteError, ShapeError
from flux.ops.checks import CheckFinite, NonFinite
from flux.ops.elementwise import cast
from flux.ops.gathering import Rows
from flux.optim.pending import Update
from flux.optim.rules import Slots
from flux.optim.sparse import SparseGradient, sparse_if_cheaper
from flux.optim.states import OptimiserState, require_state
from flux.system.interrupts import uninterrupted
from flux.tracker.classic import is_param
from flux.tree.leaves import Array, Tree, device_name
from flux.tree.parameters import Parameters, counterparts, refuse_overlaps
from flux.tree.transaction import settling


def update(opt: OptimiserState, model: Tree, grads: Tree) -> None:
    """Take one step of ``opt``'s rule, writing into the arrays of ``model``.

    ``grads`` has the model's structure. A frozen parameter, or one whose gradient is ``None``, is
    skipped. If any gradient is not finite, this raises and changes nothing. It then also takes
    back what the gradients since the last update wrote to the model's buffers, and what they drew.
    """
    uninterrupted(_update, opt, model, grads)


def _update(opt: OptimiserState, model: Tree, grads: Tree) -> None:
    require_state(opt)
    parameters, positions, found = _paired(model, grads)
    if not found:
        raise ValueError(
            "There is nothing to update: every parameter is frozen or has no gradient."
        )
    opt.check_fits(parameters)
    claim_stream()
    settling(parameters.stateful, apply_gradients, Update(opt, positions), parameters, found)


def apply_remainder(opt: OptimiserState, model: Tree) -> None:
    """Apply the gradients that ``AccumGrad`` holds back for a window that will not be filled."""
    if waiting := {i for i, windows in opt.windows.items() if any(w.batches for w in windows)}:
        parameters = Parameters(model)
        if positions := [i for i in parameters.positions if i in waiting]:
            apply_gradients(Update(opt, positions, is_remainder=True), parameters, [])


def _paired(model: Tree, grads: Tree) -> tuple[Parameters, Sequence[int], list[Array]]:
    """Return the parameters, the positions of those that are to be updated, and their gradients."""
    if (stage := recording.get()) is not None and id(grads) in stage.gradients:
        parameters, found, nodes = stage.gradients[id(grads)]
        flat = parameters.flat
        is_same_model = flat.tree is model and flat.is_intact(flat.leaves + flat.inner)
        if is_same_model and flat.is_intact(nodes):
            return parameters, parameters.positions, found
    if _is_one_tuple(grads) and not _is_one_tuple(model):
        raise TypeError(
            "update got the whole tuple that gradient returns. Open it first: "
            "(grads,) = flux.gradient(loss, model)."
        )
    parameters = Parameters(model)
    paired, positions, found = counterparts(parameters.flat, grads), [], []
    for i in parameters.positions:
        if (g := paired[id(parameters.arrays[i])]) is not None:
            positions.append(i)
            found.append(g if isinstance(g, Box) else as_array(g))
    return parameters, positions, found


def _is_one_tuple(tree: Tree) -> bool:
    return type(tree) is tuple and len(tree) == 1


def apply_gradients(
    pending: Update, parameters: Parameters, grads: list[Array], *loss: Array
) -> None:
    """Update ``parameters``, which fit the optimiser, if ``grads`` and ``loss`` are finite."""

    def step(
        arrays: Sequence[Array], slots: Sequence[Slots], given: Sequence[Array], numbers: Array
    ) -> None:
        rest = iter(given)
        found = [next(rest) if n == 0 else Rows([*islice(rest, n)], next(rest)) for n in depths]
        for x, g in zip(targets, found, strict=False):
            _require_match(x, g, parameters)
        for value in rest:
            CheckFinite(None)(value)
        with np.errstate(all="ignore"):  # an error after the checks would leave the step half taken
            checked = list(map(_checked, pending.positions, arrays, found))
            values = [x.concrete() if is_param(x) else x for x in arrays]
            # All steps are found before any is taken, as a gradient may be a view of a parameter.
            flows = pending.flows(iter(numbers), values, slots, checked)
            for x, own, flow in zip(arrays, slots, flows, strict=True):
                flow.write_into(x, own)

    refuse_overlaps(parameters.model, parameters.arrays)
    targets, state = [], []
    for i in pending.positions:
        targets.append(parameters.arrays[i])
        state.append(pending.opt.slots[i])
    key, depths = pending.key, [0] * len(grads)
    if Rows in map(type, grads):  # an effect's operands are arrays
        depths = [len(g.indices) if type(g) is Rows else 0 for g in grads]
        grads = [x for g in grads for x in ((*g.indices, g.values) if type(g) is Rows else (g,))]
        key = key, *depths
    effect = Effect(step, targets, state, [*grads, *loss], pending.numbers, key, pending.count)
    try:
        effect.perform()
    except NonFinite as failure:
        raise not_finite(failure, pending.opt, parameters) from None


def _checked(position: int, x: Array, g: Array) -> Array:
    """Return the gradient of ``x`` in the form and dtype that rules take, if it is finite."""
    g, dtype = sparse_if_cheaper(g, x.shape), wide_dtype(x.dtype)
    values = cast(g.values if isinstance(g, SparseGradient) else g, dtype)
    CheckFinite(position)(values)
    return g._replace(values=values) if isinstance(g, SparseGradient) else values


def _require_match(x: Array, g: Array, parameters: Parameters) -> None:
    if isinstance(g, Rows):
        g = g.values
    elif g.shape != x.shape:
        raise ShapeError(
            f"{parameters.path(x)} has shape {x.shape} but its gradient has {g.shape}."
        )
    if (name := device_name(g)) not in ("cpu", home := device_name(x)):
        raise DeviceError(
            f"{parameters.path(x)} is on {home}, but its step was computed on {name}. Move the "
            f"whole model with flux.gpu(model, {name!r}), or all the rest with flux.cpu."
        )


def not_finite(failure: NonFinite, opt: OptimiserState, parameters: Parameters) -> NonFiniteError:
    i = failure.subject
    what = "The loss" if i is None else f"The gradient of {parameters.path(parameters.arrays[i])}"
    return NonFiniteError(
        f"{what} is NaN or infinite at step {opt.step + 1}, so that step was not taken: the model "
        f"and the optimiser are as after step {opt.step}. Check the batch for NaN, lower lr, "
        "or find the cause with flux.debug_nans()."
    )
