"""One training step that all ranks take together, or none does."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from flux.compiler.recording import Recording
from flux.core.box import fetched
from flux.core.budget import PlanBudget
from flux.core.effects import Effect
from flux.devices.placement import moved
from flux.dtypes import wide_dtype
from flux.jit.compile import call_borrowing
from flux.jit.plan_cache import cache_of
from flux.losses.denominators import Weighed
from flux.ops.checks import NonFinite
from flux.ops.elementwise import cast
from flux.optim.pending import Update
from flux.optim.states import OptimiserState
from flux.optim.updating import apply_gradients, not_finite
from flux.tracker.gradients import Function, loss_in
from flux.training.accumulation import Balance, Denominators, examples_to_weigh, has_one_window
from flux.training.batches import unpacked
from flux.training.distributed.batch_shares import Share
from flux.training.distributed.collectives import Flat, World, refuse_differences
from flux.training.distributed.randomness import Draws
from flux.training.distributed.replicas import Buffers, Changes
from flux.training.history import Means
from flux.training.step import differentiate
from flux.tree.leaves import Array, Tree
from flux.tree.parameters import Parameters
from flux.tree.transaction import Transaction

_OCCASION = "end of a step"


class _Report(NamedTuple):
    """What a rank tells the others of its rows, before their gradients are added up."""

    facts: dict[str, Any]
    """What a callback could have changed on one rank alone."""
    means: Means
    changes: Changes
    drew_from: list[int]
    budget: PlanBudget
    """Every rank keeps those of all, as only the first writes checkpoints."""


class SharedStep:
    def __init__(
        self, world: World, loss: Function, model: Tree, opt: OptimiserState, compile: bool
    ) -> None:
        self._world, self._loss, self._model, self._opt = world, loss, model, opt
        self._compile = compile
        self.draws = Draws(model, world.rank)
        self._buffers = Buffers(model)
        self._flat = Flat({})
        self._places: dict[int, Array] = {}
        """Where each gradient is written: in the flat array, or on its parameter's device."""

    def take(self, share: Share) -> Means:
        """Update the model by the gradient of the whole batch, and return that batch's figures."""
        opt = self._opt
        opt.check_fits(parameters := Parameters(self._model))
        trained = dict(zip(parameters.positions, parameters.trained, strict=True))
        self._make_room(trained)
        with Transaction() as writes:
            self.draws.enlist()
            job = self._loss, self._model, unpacked(share.batch), opt
            balance = Balance(job, has_one_window(opt), share.rows, self._denominators)
            own = self._differentiate(share, balance)
            facts = {
                "the list of parameters that are not frozen": list(trained),
                "the list of the optimiser's numbers": opt.numbers_at(opt.step),
            }
            changes = self._buffers.changes(writes.changes())
            budget = opt.budget(_gradient_on(self._world.rank))
            report = _Report(facts, own, changes, self.draws.used, budget)
            reports = self._world.gather(_OCCASION, report)
            if denominators := _denominators_in(reports):  # others have weights, and ask first
                balance.rates(denominators)
                reports = self._world.gather(_OCCASION, report)
            refuse_differences([report.facts for report in reports])
            opt.progress.budgets |= {_gradient_on(i): each.budget for i, each in enumerate(reports)}
            self._world.add_up(self._flat.memory)
            self._buffers.merge(self._world, (report.changes for report in reports), share.weight)
            self.draws.advance({i for report in reports for i in report.drew_from})
            means = Means().merge(*(report.means for report in reports))
            if not math.isfinite(means.values()["loss"]):
                raise not_finite(NonFinite(None), opt, parameters)
            examples = self._examples(share) if opt.windows else 0
            pending = Update(opt, list(trained), examples, balance.weight)
            self._compiled("apply", self._apply, pending, parameters)
        return means

    def _denominators(self, own: Denominators) -> list[Denominators]:
        """Exchange them in mid-step. A rank that has none is at the end of its step by then."""
        return _denominators_in(self._world.gather(_OCCASION, own))

    def _examples(self, share: Share) -> int:
        own = unpacked(share.batch)
        examples = share.weight and examples_to_weigh(
            self._loss, self._model, own, self._opt, share.rows
        )
        return int(self._world.from_first("trial of the loss", examples))

    def _make_room(self, trained: dict[int, Array]) -> None:
        if Flat.layout_of(trained) != self._flat.layout:
            self._flat = Flat(trained)
            self._places = self._flat.parts | {
                i: moved(np.zeros(x.shape, wide_dtype(x.dtype)), x.device)
                for i, x in trained.items()
                if x.device != "cpu"
            }

    def _differentiate(self, share: Share, balance: Balance) -> Means:
        """Fill the flat array with this rank's part of the batch's gradient."""
        means = Means()
        if share.batch is None:
            self._flat.memory.fill(0)
            self.draws.used = []
            return means
        with self.draws.own():
            result = self._compiled(
                _gradient_on(self._world.rank), self._write_gradients, share, balance
            )
            loss = loss_in(result.result if type(result) is Weighed else result)
            # A metric might raise on such predictions, and hide the error that names the step.
            means.add(result if np.isfinite(fetched(loss)).all() else loss, share.batch)
        for i, place in self._places.items():
            if place.device != "cpu":
                self._flat.parts[i][...] = fetched(place)
        return means

    def _compiled(self, purpose: str, f: Function, *args: Any) -> Any:
        cache = cache_of(self._opt, purpose) if self._compile else None
        return call_borrowing(cache, functools.partial(f, *args))

    def _write_gradients(self, share: Share, balance: Balance, recording: Recording | None) -> Any:
        found = differentiate(
            self._loss, self._model, unpacked(share.batch), self._opt, recording, balance
        )
        places = list(self._places.values())
        Effect(_scale, places, [()] * len(places), found.grads, [share.weight], _scale).perform()
        return found.result

    def _apply(self, pending: Update, parameters: Parameters, recording: Recording | None) -> None:
        grads = []
        for i, place in self._places.items():
            g = self._flat.parts[i]
            g = g if place.device == "cpu" else moved(g.astype(place.dtype), place.device)
            grads.append(g if recording is None else recording.borrow(g))
        apply_gradients(pending, parameters, grads)


def _gradient_on(rank: int) -> str:
    return f"differentiate on rank {rank}"


def _denominators_in(messages: list[Any]) -> list[Denominators]:
    return [message for message in messages if isinstance(message, Denominators)]


def _scale(places: Sequence[Array], _: Any, grads: Sequence[Array], weight: Array) -> None:
    for place, g in zip(places, grads, strict=True):
        place[...] = cast(g, place.dtype) * weight[0]
