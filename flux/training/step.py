"""One training step: forward, backward and update, all or nothing."""

from typing import Any

import numpy as np

from flux.compiler.graph import Node, Writes
from flux.compiler.recording import RecordedArray, Recording, current_recording
from flux.compiler.rewriting import differentiate
from flux.devices.mirror import recorded
from flux.devices.plans import Site, site_of
from flux.interrupts import allow_interrupts, uninterrupted
from flux.ops.capture import Loan, is_lendable
from flux.ops.checks import NonFinite
from flux.ops.onehot import OneHotArray
from flux.ops.primitive import is_differentiated
from flux.optim.state import OptimiserState, Parameters, require_state
from flux.optim.updating import (
    apply_gradients,
    feed_state,
    not_differentiable,
    not_finite,
    record_update,
)
from flux.tracker.gradients import (
    Function,
    Watched,
    backward_from,
    call_clearly,
    loss_in,
    unreached,
    unwrap,
)
from flux.tracker.tape import Tape
from flux.tree.buffer import Transaction
from flux.tree.containers import CONTAINERS
from flux.tree.leaves import Array, Tree
from flux.tree.parameters import map_parameters, path_to, refuse_overlaps
from flux.tree.walking import map_leaves

allow_interrupts(call_clearly, backward_from, differentiate, presses=2)  # the user's code may hang
# A terminal interrupts the C compiler too, which must not be mistaken for a broken one.
allow_interrupts(Site.build, presses=1)


def train_step(
    loss: Function, model: Tree, batch: Any, opt: OptimiserState, compile: bool = True
) -> Any:
    """Call ``loss(model, *batch)``, update ``model`` by its gradient, and return what it returned.

    That is a number, or a tuple that starts with one. A batch that is not a tuple or a list is
    passed as one argument. The batch is read-only during the call. If the step fails, as on a
    loss or gradient that is not finite, the model, its buffers and ``opt`` stay as they were.
    Ctrl-C takes effect when the step is whole; pressed again, it abandons a slow step.
    """
    return uninterrupted(take_step, loss, model, batch, opt, compile)


def take_step(loss: Function, model: Tree, batch: Any, opt: OptimiserState, compile: bool) -> Any:
    require_state(opt)
    site = site_of(opt, "train", loss) if compile and current_recording() is None else None
    with Transaction():
        if site is not None and site.compiles:
            return _compiled_step(site, loss, model, unpacked(batch), opt)
        return _eager_step(loss, model, unpacked(batch), opt)


def unpacked(batch: Any) -> tuple[Any, ...]:
    return tuple(batch) if isinstance(batch, (tuple, list)) else (batch,)


def lent(loan: Loan, batch: Tree) -> Tree:
    def lend_array(leaf: Any) -> Any:
        return loan.lend(leaf) if is_lendable(leaf) else leaf

    def lend(leaf: Any) -> Any:  # not recursive, as that cycle would keep the batch alive
        return leaf._map_arrays(lend_array) if isinstance(leaf, OneHotArray) else lend_array(leaf)

    return [lend(x) if CONTAINERS[type(x)] is None else map_leaves(lend, x) for x in batch]


def _eager_step(loss: Function, model: Tree, batch: tuple[Any, ...], opt: OptimiserState) -> Any:
    tape = Tape()
    try:
        with Loan() as loan:
            watched = Watched(tape, model, loan, numbers=False)
            trained = _trained(model, watched.parameters, opt)
            result = call_clearly(loss, watched.copy, *lent(loan, batch))
        value = loss_in(result)
        found = backward_from(tape, value)
        if not any(source in found for source in watched.sources):
            raise unreached()
        grads = {
            i: found[source] if source in found else np.zeros_like(source.out)
            for i, source in zip(trained, watched.sources, strict=True)
        }
        result = unwrap(tape, result)  # before the update, as it may hold a view of a weight
    finally:
        tape.release()
    apply_gradients(opt, model, watched.parameters, grads, value._value)
    return result


def _compiled_step(
    site: Site, loss: Function, model: Tree, batch: tuple[Any, ...], opt: OptimiserState
) -> Any:
    """Record the forward pass alone. The rest follows from it, and is recorded once a plan."""
    recording = Recording(site.table, flush=None)
    parameters: list[tuple[Array, bool]] = []
    sources: list[Node] = []

    def borrow(array: Array, frozen: bool) -> Array:
        if not isinstance(array, np.ndarray):
            raise TypeError(
                f"{path_to(array, model)} is a {type(array).__name__}, but a compiled step trains "
                "plain arrays. Pass flux.detach(model)."
            )
        parameters.append((array, frozen))
        box = recording.borrow(array, live=not frozen)
        if not frozen:
            sources.append(box._node)
        return box

    def backward_and_update() -> Writes:
        found = differentiate(recording, value._node, sources)
        if all(g is None for g in found):
            raise unreached()
        grads = {
            i: np.zeros_like(recording.box(source)) if g is None else g
            for i, source, g in zip(trained, sources, found, strict=True)
        }
        return record_update(
            recording, opt, feed, dict(zip(trained, sources, strict=True)), grads, value
        )

    with recording:
        copy = map_parameters(borrow, model, recording)
        trained = _trained(model, parameters, opt)
        if (arrays := {id(x): x for x, _ in parameters}).keys() != site.disjoint.keys():
            refuse_overlaps(model, list(arrays.values()))
            site.disjoint = arrays
        result = call_clearly(loss, copy, *[recorded(recording, x) for x in batch])
        value = loss_in(result)
        if not (isinstance(value, RecordedArray) and value._trace is recording):
            raise not_differentiable() if is_differentiated(value) else unreached()
        if result is not value or value._value is not None:
            result = map_leaves(_as_output, result)
        feed = feed_state(recording, opt, trained)
        try:
            if recording.rules:  # a user's derivative is Python, and so must run on every step
                writes = backward_and_update()
                recording.rules.clear()
                site.run(recording, writes, lambda: writes)
            else:
                label = value._node, opt._form, feed, *sources
                site.run(recording, label, backward_and_update)
        except NonFinite as failure:
            raise not_finite(failure, opt, model, parameters) from None
        opt._advance(trained)
    return _plain(result) if result is value else map_leaves(_plain, result)


def _as_output(leaf: Any) -> Any:
    """Have the plan copy a weight that the loss returns, as the update will overwrite it."""
    is_weight = isinstance(leaf, RecordedArray) and leaf._node.live and leaf._value is not None
    return leaf._snapshot() if is_weight else leaf


def _plain(leaf: Any) -> Any:
    return leaf._value[()] if isinstance(leaf, RecordedArray) else leaf


def _trained(model: Tree, parameters: Parameters, opt: OptimiserState) -> list[int]:
    """Return the positions of the parameters that this step will update."""
    opt._check_fits(model, parameters)
    trained = [i for i, (_, frozen) in enumerate(parameters) if not frozen]
    if not trained:
        raise ValueError("Every parameter of the model is frozen. Call flux.thaw on some part.")
    return trained
