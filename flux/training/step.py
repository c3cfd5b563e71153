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
from flux.jit.precision import Precision, in_precision
from flux.losses.denominators import Weighed, Weighing
from flux.optim.pending import Update
from flux.optim.states import OptimiserState, require_state
from flux.optim.updating import apply_gradients
from flux.system.interrupts import allow_interrupts, uninterrupted
from flux.tracker.backward import backpropagate
from flux.tracker.gradients import Function, call_clearly, loss_in, unreached
from flux.tracker.tape import Tape
from flux.tracker.watching import Watched
from flux.training.accumulation import Balance, examples_to_weigh, has_one_window
from flux.training.batches import count_examples, lent, unpacked
from flux.training.metrics.tallies import Deferred
from flux.tree.leaves import Array, Tree
from flux.tree.parameters import Parameters
from flux.tree.transaction import Transaction

allow_interrupts(call_clearly, backpropagate, presses=2)  # the user's code may hang
# A terminal interrupts the C compiler too, which must not be mistaken for a broken one.
allow_interrupts(PlanCache.build, presses=1)


def train_step(
    loss: Function,
    model: Tree,
    batch: Any,
    opt: OptimiserState,
    compile: bool = True,
    precision: Precision = "f32",
) -> Any:
    """Call ``loss(model, *batch)``, update ``model`` by its gradient, and return what it returned.

    That is a number, or a tuple that starts with one. A batch that is not a tuple or a list is
    passed as one argument. The batch is read-only during the call. If the step fails, as on a
    loss or gradient that is not finite, the model, its buffers, ``opt`` and the random stream stay
    as they were. Ctrl-C takes effect when the step is whole; pressed again, it abandons a slow one.

    ``precision="bf16"`` lets a compiled step round the operands of its large products to bfloat16,
    on hardware where that is faster. Weights, sums and all else stay as they are.
    """
    batch = matched_for_step(model, unpacked(batch))
    result = uninterrupted(in_precision(precision, take_step), loss, model, batch, opt, compile)
    return _returned(result) if opt.windows else result


def take_step(
    loss: Function,
    model: Tree,
    batch: Any,
    opt: OptimiserState,
    compile: bool,
    in_loop: bool = False,
) -> Any:
    """Return the loss's result, which may be ``Weighed``. A loop averages it, and reads ahead."""

    def step(recording: Recording | None) -> Any:
        found = differentiate(
            loss, model, unpacked(batch), opt, recording, balance, weighs, keeps_rows=True
        )
        weight = balance.weight if balance else 1
        pending = Update(opt, found.parameters.positions, examples, weight)
        apply_gradients(pending, found.parameters, found.grads, found.loss)
        return found.result

    require_state(opt)
    claim_stream()
    examples, balance, weighs = 0, None, in_loop
    if opt.windows:
        job = loss, model, unpacked(batch), opt
        balance, weighs = Balance(job, in_loop and has_one_window(opt)), True
        examples = examples_to_weigh(*job, count_examples(batch))
    with Transaction():
        return call_borrowing(cache_of(opt, "train") if compile else None, step)


class Differentiated(NamedTuple):
    result: Any
    """What the loss returned, which may be ``Weighed``."""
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
    balance: Balance | None = None,
    weighs: bool = True,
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
            if weighs:
                with Weighing(tape) as call:
                    result = call.weighed(call_clearly(loss, watched.copy, *inputs))
            else:
                result = call_clearly(loss, watched.copy, *inputs)
        watched.refuse_writes()
        is_weighed = type(result) is Weighed
        value = tape.settled(loss_in(result.result if is_weighed else result))
        if is_weighed and balance is not None and "loss" in result.terms:
            value = balance.objective(value, result)
        if not tape.owns(value):
            raise not_differentiable() if is_differentiated(value) else unreached()
        total = value.inner if stage is None else tape.value_at(value.node)
        result = tape.unwrap(result)
        grads = tape.backward(value, watched.sources)
        if NoneType in map(type, grads):
            if all(g is None for g in grads):
                raise unreached()
            pairs = zip(map(tape.value_at, watched.sources), grads, strict=True)
            grads = [np.zeros_like(x) if g is None else g for x, g in pairs]
    finally:
        tape.release()
    return Differentiated(result, total, watched.parameters, grads)


def _returned(result: Any) -> Any:
    """Return what the loss did, with the figure of each metric that it has put off."""
    result = result.result if type(result) is Weighed else result
    if not isinstance(result, tuple):
        return result

    def scored(x: Any) -> Any:
        is_due = type(x) is dict and Deferred in map(type, x.values())
        return {n: f.figure() if type(f) is Deferred else f for n, f in x.items()} if is_due else x

    return tuple.__new__(type(result), map(scored, result))
