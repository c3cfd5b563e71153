"""One training step: forward, backward and update, all or nothing."""

from types import NoneType
from typing import Any, NamedTuple

import numpy as np

from flux.compiler.recording import Recording
from flux.core import effects
from flux.core.box import is_differentiated
from flux.core.capture import Loan
from flux.core.effects import not_differentiable
from flux.core.randomness import claim_stream
from flux.data.columns import matched_for_step
from flux.jit.compile import call_borrowing
from flux.jit.plan_cache import PlanCache, cache_of
from flux.numpy_api.one_hot import OneHotArray
from flux.optim.pending import Update
from flux.optim.states import OptimiserState, require_state
from flux.optim.updating import apply_gradients
from flux.system.interrupts import allow_interrupts, uninterrupted
from flux.tracker.backward import backpropagate
from flux.tracker.gradients import Function, call_clearly, loss_in, unreached
from flux.tracker.tape import Tape
from flux.tracker.watching import Watched
from flux.training.accumulation import count_examples, examples_to_weigh
from flux.tree.flattening import map_leaves
from flux.tree.leaves import Array, Tree
from flux.tree.parameters import Parameters
from flux.tree.transaction import Transaction

allow_interrupts(call_clearly, backpropagate, presses=2)  # the user's code may hang
# A terminal interrupts the C compiler too, which must not be mistaken for a broken one.
allow_interrupts(PlanCache.build, presses=1)


def train_step(
    loss: Function, model: Tree, batch: Any, opt: OptimiserState, compile: bool = True
) -> Any:
    """Call ``loss(model, *batch)``, update ``model`` by its gradient, and return what it returned.

    That is a number, or a tuple that starts with one. A batch that is not a tuple or a list is
    passed as one argument. The batch is read-only during the call. If the step fails, as on a
    loss or gradient that is not finite, the model, its buffers, ``opt`` and the random stream stay
    as they were. Ctrl-C takes effect when the step is whole; pressed again, it abandons a slow one.
    """
    batch = matched_for_step(model, unpacked(batch))
    return uninterrupted(take_step, loss, model, batch, opt, compile)


def take_step(loss: Function, model: Tree, batch: Any, opt: OptimiserState, compile: bool) -> Any:
    def step(recording: Recording | None) -> Any:
        found = differentiate(loss, model, unpacked(batch), opt, recording, keeps_rows=True)
        pending = Update(opt, found.parameters.positions, examples)
        apply_gradients(pending, found.parameters, found.grads, found.loss)
        return found.result

    require_state(opt)
    claim_stream()
    examples = 0
    if opt.windows:
        examples = examples_to_weigh(loss, model, unpacked(batch), opt, count_examples(batch))
    with Transaction():
        return call_borrowing(cache_of(opt, "train") if compile else None, step)


class Differentiated(NamedTuple):
    result: Any
    """What the loss returned."""
    loss: Array
    parameters: Parameters
    grads: list[Array]
    """One for each parameter that is trained. If asked for, that of a table may be ``Rows``."""


def differentiate(
    loss: Function,
    model: Tree,
    batch: tuple[Any, ...],
    opt: OptimiserState,
    recording: Recording | None = None,
    keeps_rows: bool = False,
) -> Differentiated:
    """As ``withgradient``, but with no tree of gradients. A ``recording`` borrows the arrays."""
    stage = recording or effects.recording.get()
    loan: Any = recording or Loan()
    tape = Tape(keeps_rows) if stage is None else stage.tape()
    try:
        watched = Watched(tape, model, loan, numbers=False)
        opt.check_fits(watched.parameters)
        if not watched.sources:
            raise ValueError("Every parameter of the model is frozen. Call flux.thaw on some part.")
        inputs = lent(loan, batch)
        with loan.guarding(loss, model):
            result = call_clearly(loss, watched.copy, *inputs)
        watched.refuse_writes()
        value = tape.settled(loss_in(result))
        if not tape.owns(value):
            raise not_differentiable() if is_differentiated(value) else unreached()
        total, result = tape.value_at(value.node), tape.unwrap(result)
        grads = tape.backward(value, watched.sources)
        if NoneType in map(type, grads):
            if all(g is None for g in grads):
                raise unreached()
            pairs = zip(map(tape.value_at, watched.sources), grads, strict=True)
            grads = [np.zeros_like(x) if g is None else g for x, g in pairs]
    finally:
        tape.release()
    return Differentiated(result, total, watched.parameters, grads)


def unpacked(batch: Any) -> tuple[Any, ...]:
    return tuple(batch) if isinstance(batch, (tuple, list)) else (batch,)


def lent(loan: Loan, batch: Tree) -> Tree:
    def lend(leaf: Any) -> Any:  # not recursive, as that cycle would keep the batch alive
        return leaf.map_arrays(loan.lend) if isinstance(leaf, OneHotArray) else loan.lend(leaf)

    return [loan.lend(x) if type(x) is np.ndarray else map_leaves(lend, x) for x in batch]
