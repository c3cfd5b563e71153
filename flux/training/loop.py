"""The training loop."""

import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any

from flux.core.randomness import claim_stream
from flux.data.columns import columns_in, columns_of, matched, remember
from flux.errors import require_count
from flux.habits import knows_habits
from flux.jit.precision import Precision, in_precision
from flux.optim.rules import Rule
from flux.optim.states import OptimiserState, setup
from flux.optim.updating import apply_remainder
from flux.system.interrupts import uninterrupted
from flux.system.notices import notify
from flux.system.ranks import process_count
from flux.tracker.gradients import Function
from flux.training.callbacks.hooks import Run, hooks
from flux.training.data_randomness import Noise
from flux.training.epochs import unreported_epoch
from flux.training.history import History, Means
from flux.training.worker import Worker
from flux.tree.leaves import Tree, briefly, is_array
from flux.tree.transaction import Trial


@knows_habits
def train(
    loss: Function,
    model: Tree,
    data: Iterable[Any],
    opt: OptimiserState | Rule,
    epochs: int = 1,
    validation: Iterable[Any] | None = None,
    callbacks: Any = (),
    progress: bool | None = None,
    compile: bool = True,
    distributed: bool = False,
    precision: Precision = "f32",
) -> History:
    """Take a ``train_step`` on each batch of ``data``, ``epochs`` times over.

    The history has ``"loss"``, the entries of a dict that ``loss`` returns beside it, and the
    same with ``"val_"`` in front for ``validation``. A callback is a function, called after each
    step, or an object with ``on_step`` and ``on_epoch``. It is given one object, with ``.model``,
    ``.opt``, ``.epoch``, ``.step``, ``.loss``, ``.history`` and ``.stop()``. ``progress`` shows a
    bar; by default it does so on a terminal. ``precision`` is that of ``train_step``, and
    does not apply to validation.

    After ``flux.load(path, model, opt)``, the first epoch is the rest of the one that was saved.

    With ``distributed``, the processes that ``mpiexec`` started split each batch between them and
    train one model. Give each the whole data. Only a loss that is a mean can be shared.
    """
    with _world(distributed) as world:
        require_count("epochs", epochs, least=0)
        _check_batches("data", data, epochs)
        _check_batches("validation", [] if validation is None else validation, epochs)
        state = _as_state(opt, model)
        data, validation = _by_name(model, data, validation)
        job = loss, model, data, state, epochs, validation, compile
        if world is None:
            return _run(Worker(*job), callbacks, progress, precision)
        from flux.training.distributed.worker import Rank

        return _run(Rank(*job, world), callbacks, progress, precision)


def _world(distributed: bool) -> AbstractContextManager[Any]:
    """Return the ranks that train together, or nothing for a process that is alone."""
    if not distributed:
        if process_count() > 1:
            _say_that_ranks_train_alone()
        return nullcontext()
    from flux.training.distributed.startup import join

    return world if (world := join()).size > 1 else nullcontext()


@functools.cache
def _say_that_ranks_train_alone() -> None:
    notify(f"each of {process_count()} processes trains alone. distributed=True would join them.")


def _run(worker: Worker, callbacks: Any, progress: bool | None, precision: Precision) -> History:
    from tqdm import tqdm

    step = in_precision(precision, worker.step)
    at_start, on_step, on_epoch = hooks(callbacks)
    claim_stream()
    worker.begin()
    data, opt, epochs = worker.data, worker.opt, worker.epochs
    run = Run(
        worker.model,
        opt,
        History(),
        _is_resumed=opt.progress.is_loaded,
        _writes_files=worker.is_first,
    )
    run.history.opt = opt
    if not run._is_resumed:
        opt.progress.patience = {}
    for hook in at_start:
        hook(run)
    is_shown = sys.stderr is not None and sys.stderr.isatty() if progress is None else progress
    is_shown = is_shown and worker.is_first
    steps = epochs * len(data) if isinstance(data, Sized) else None
    figures: dict[str, float] = {}

    def scores(means: Means) -> dict[str, float]:
        found = _figures("data", worker.settled(means), run.epoch)
        if worker.validation is not None:
            with Trial():  # a resumed run could not repeat its draws
                validated = worker.settled(worker.validate(worker.validation))
            found |= _figures("validation", validated, run.epoch, prefix="val_")
        return found

    if epochs and (unreported := unreported_epoch(data, opt.progress)):
        uninterrupted(apply_remainder, opt, worker.model)
        _end_epoch(run, worker.noise, scores(unreported), on_epoch)
        run.history.clear()  # it has a value for each epoch of this call
    with tqdm(total=steps, unit="step", disable=not is_shown, dynamic_ncols=True) as bar:
        while run.epoch < epochs and not worker.stops(run._is_stopped):
            run.epoch += 1
            epoch = worker.begin_epoch()
            bar.set_description(f"epoch {run.epoch}/{epochs}", refresh=False)
            bar.update(epoch.done)
            with closing(worker.batches(epoch)) as batches:
                for batch in batches:
                    run.loss = step(batch, epoch)
                    run.step += 1
                    if is_shown:
                        bar.set_postfix_str(_summary(epoch.means.values()), refresh=False)
                        bar.update()
                    for hook in on_step:
                        hook(run)
                    if worker.stops(run._is_stopped):
                        break
            if not worker.stops(run._is_stopped) or epoch.is_over:
                uninterrupted(apply_remainder, opt, worker.model)
            figures = dict.fromkeys(figures, math.nan) | scores(epoch.means)
            bar.set_postfix_str(_summary(figures), refresh=False)
            _end_epoch(run, worker.noise, figures, on_epoch)
    for finish in run._at_end:
        uninterrupted(finish)
    worker.finish()
    return run.history


def _as_state(opt: Any, model: Tree) -> OptimiserState:
    if isinstance(opt, OptimiserState):
        return opt
    if isinstance(opt, Rule):
        return setup(opt, model)
    name = opt.__name__ if isinstance(opt, type) and issubclass(opt, Rule) else "Adam"
    raise TypeError(
        f"opt must be a rule, or the state from flux.setup(rule, model), but is {briefly(opt)}. "
        f"Pass flux.{name}()."
    )


def _by_name(model: Tree, data: Any, validation: Any) -> tuple[Any, Any]:
    """Put the columns of frames in the model's order, which its first training sets."""
    if (ordered := matched(data, columns_of(model), is_training=True)) is not data:
        notify(
            "the data's columns or classes are taken in the order in which the model knows them."
        )
    validation = matched(validation, columns := columns_in(ordered))
    remember(model, columns)
    return ordered, validation


def _end_epoch(
    run: Run, noise: Noise, figures: dict[str, float], on_epoch: list[Callable[[Run], Any]]
) -> None:
    for name, figure in figures.items():
        run.history.setdefault(name, [math.nan] * (run.epoch - 1)).append(figure)
    progress = run.opt.progress
    progress.epochs += 1
    progress.sums = progress.kept = progress.tallies = None
    noise.note()  # validation may have drawn
    try:
        for hook in on_epoch:
            hook(run)
    finally:
        noise.note()
        while run._saves:
            run._saves.pop(0)()
    run._earlier = {name: (values, len(values)) for name, values in run.history.items()}


def _check_batches(name: str, batches: Any, epochs: int) -> None:
    is_arrays = isinstance(batches, tuple) and batches and all(map(is_array, batches))
    if is_arrays or isinstance(batches, Mapping):
        raise TypeError(
            f"{name} must be an iterable of batches, but this looks like one batch. Pass "
            "flux.DataLoader((x, y), batch_size=...), or [(x, y)]."
        )
    if isinstance(batches, Iterator) and epochs > 1:
        raise TypeError(
            f"{name} is an iterator, which would be empty after the first of {epochs} epochs. "
            "Pass a list or a flux.DataLoader."
        )


def _figures(name: str, means: Means, epoch: int, prefix: str = "") -> dict[str, float]:
    if not (figures := means.values(prefix)):
        raise ValueError(f"{name} gave no batches in epoch {epoch}.")
    return figures


def _summary(figures: dict[str, float]) -> str:
    return ", ".join(f"{name}={figure:.4g}" for name, figure in figures.items())
