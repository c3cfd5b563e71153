"""A process that trains with others."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any

from flux.data.loader import Sweep, borrowed_batches, own_generator
from flux.layers.norms import BatchNorm
from flux.system.notices import notify
from flux.training.data_randomness import Noise
from flux.training.distributed import replicas
from flux.training.distributed.batch_shares import Share, Sharing
from flux.training.distributed.collectives import World
from flux.training.distributed.separability import is_mean_over_rows
from flux.training.distributed.step import SharedStep
from flux.training.epochs import Epoch
from flux.training.history import Means
from flux.training.worker import Worker
from flux.tree.walking import layers_of


@dataclass(eq=False)
class Rank(Worker):
    """It goes through the same loop as the others, on its own rows of each batch."""

    world: World

    def begin(self) -> None:
        world, start = self.world, "start of training"
        self.is_first = world.rank == 0
        self._shared_step = SharedStep(world, self.loss, self.model, self.opt, self.compile)
        orders = filter(None, map(own_generator, (self.data, self.validation)))
        self._generators = [*self._shared_step.draws.generators, *orders]
        facts = {"epochs": self.epochs, "validation": self.validation is not None and "given"}
        world.require_same(start, facts)
        self._divides, self._steps = True, 0
        fewest = 2 if any(isinstance(layer, BatchNorm) for layer in layers_of(self.model)) else 1
        self._training = Sharing(world, "data", self.data, fewest)
        if self.validation is not None:
            self._validating = Sharing(world, "validation", self.validation, fewest)
        replicas.align_model(world, start, self.model)
        replicas.align_optimiser(world, start, self.opt)
        replicas.align_generators(world, start, self._generators)
        self.noise = Noise(self.opt.progress, self.data, self.validation, is_alone=False)

    def begin_epoch(self) -> Epoch:
        # A callback may have drawn numbers on one rank alone.
        replicas.align_generators(self.world, "start of an epoch", self._generators)
        return super().begin_epoch()

    def _read(self, epoch: Epoch) -> Generator[Share, None, None]:
        if self._training.loader is None or epoch.sweep is None:
            yield from self._training.split(epoch.batches())
        else:
            yield from self._training.read(epoch.sweep)
        replicas.refuse_drift(self.world, "end of an epoch", self.model)

    def settled(self, means: Means) -> Means:
        """Only the first rank is sure to have had rows, and so to know their structure."""
        if not self.is_first:
            means.drop_unsettled()
        means.sums |= self.world.from_first("scoring of an epoch", means.settle().sums)
        return means

    def validate(self, batches: Iterable[Any]) -> Means:
        replicas.align_generators(self.world, "start of validation", self._generators)
        if (loader := self._validating.loader) is not None:
            shares = self._validating.read(Sweep(loader))
        else:
            shares = self._validating.split(batch for batch in borrowed_batches(batches))
        return self._measured(shares)

    def stops(self, is_asked: bool) -> bool:
        return any(self.world.gather("end of the callbacks", is_asked or None))

    def finish(self) -> None:
        """Leave with one model, even if a callback restored the best on the first rank alone."""
        replicas.align_model(self.world, "end of training", self.model)
        self.world.gather("end of training")

    def _step(self, batch: Share, epoch: Epoch) -> float:
        self._steps += 1
        if self._divides and batch.rows > 1 and (not epoch.done or self._steps.bit_count() == 1):
            self._reconsider(batch)
        means = self._shared_step.take(self._assigned(batch))
        epoch.advance()
        epoch.means.merge(means)
        return means.values()["loss"]

    def _measured(self, batches: Iterable[Share]) -> Means:
        means = Means()
        with self._shared_step.draws.own():
            for share in map(self._assigned, batches):  # one by one, to keep the rows in order
                own = super()._measured([share.batch] if share.weight else [])
                means.merge(*self.world.gather("validation of a batch", own))
        return means

    def _reconsider(self, share: Share) -> None:
        """Find out whether the loss may be divided. It can change, so this is done now and then."""
        trial = self.loss, self.model, self.opt, share.read, share.rows
        is_mean = self.is_first and is_mean_over_rows(*trial)
        self._divides = self.world.from_first("trial of the loss", is_mean)
        if not self._divides:
            notify(
                "the loss, or what it writes to a buffer, is not a mean over the rows of its "
                "batch, so the first rank takes whole batches and the others wait. To share the "
                "work, give each row a loss of its own and take their mean, or flux.weighted_mean."
            )

    def _assigned(self, share: Share) -> Share:
        return share if self._divides else share.undivided(self.is_first)
