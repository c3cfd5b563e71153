"""What each rank runs for test_distributed.py: python distributed_cases.py FOLDER CASE...

Starting MPI is slow, so one job takes many cases. Each rank writes how each of them went.
"""

import copy
import json
import logging
import os
import sys
import threading
import traceback
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import flux
from flux import BatchNorm, Chain, Dense, Dropout

RANK = flux.process_rank()
CASES = {}


def case(f):
    CASES[f.__name__] = f
    return f


def gathered(value):
    from mpi4py import MPI

    return MPI.COMM_WORLD.allgather(value)


def is_trial():
    """Tell whether the loss is being tried, to see if it may be shared, and not trained on."""
    return any(frame.name == "is_mean_over_rows" for frame in traceback.extract_stack())


def assert_same_on_all(*values):
    for theirs in gathered(values):
        np.testing.assert_equal(theirs, values)


def arrays(model):
    from flux.io.keys import array_in, array_places

    return [array_in(place.content).copy() for place in array_places(model).values()]


def assert_close(model, expected, tolerance=1e-12):
    for ours, theirs in zip(arrays(model), arrays(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def data(count=15):
    rng = np.random.default_rng(0)
    return rng.normal(size=(count, 3)), rng.normal(size=(count, 2))


def network(*middle, seed=0):
    flux.seed(seed)
    return flux.f64(Chain(Dense(3, 4, np.tanh), *middle, Dense(4, 2)))


def loss(model, x, y):
    return flux.mse(model(x), y)


def train(model, batches, rule=flux.Adam(0.05), f=loss, **options):  # noqa: B008
    return flux.train(f, model, batches, rule, **{"compile": False, "distributed": True} | options)


def compare(run, make=network, tolerance=1e-12):
    """``run(model, distributed)`` must do together what it does alone. Return the history."""
    alone = make()
    expected = run(alone, False)
    together = make()
    history = run(together, True)
    assert_close(together, alone, tolerance)
    assert not np.allclose(arrays(together)[-1], arrays(make())[-1])
    assert list(history) == list(expected)
    for name in expected:
        np.testing.assert_allclose(history[name], expected[name], rtol=tolerance)
    assert_same_on_all(arrays(together), dict(history))
    return history


@contextmanager
def notices():
    said, handler, logger = [], logging.Handler(), logging.getLogger("flux")
    handler.emit = lambda record: said.append(record.getMessage())
    logger.addHandler(handler)
    yield said
    logger.removeHandler(handler)


def fit_with_everything(model, distributed, compile=False, dtype=np.float64):
    """The batches have 7, 7 and 1 rows, so they split unevenly and the last leaves ranks idle."""
    x, y = (part.astype(dtype) for part in data(20))
    rule = flux.OptimiserChain(flux.ClipGlobalNorm(0.1), flux.Momentum(flux.Exp(0.5, 0.9)))
    options = {"epochs": 3, "batch_size": 7, "validation": 0.25, "metrics": [flux.mae]}
    return flux.fit(
        model, x, y, flux.mse, rule, **options, compile=compile, distributed=distributed
    )


@case
def ranks_end_with_the_weights_and_history_of_one_process():
    history = compare(fit_with_everything)
    assert list(history) == ["loss", "mae", "val_loss", "val_mae"]


@case
def the_compiled_step_does_too():
    from flux.jit import plan_cache

    def run(model, distributed):
        batches = flux.DataLoader(data(14), 7, shuffle=True)
        rule = flux.OptimiserChain(flux.ClipGlobalNorm(0.1), flux.Adam(0.05))
        return train(model, batches, rule, epochs=3, compile=distributed, distributed=distributed)

    opt = compare(run).opt
    for purpose in f"differentiate on rank {RANK}", "apply":
        (plan,) = plan_cache._caches[id(opt), purpose].plans.values()
        assert plan.executable is not None


@case
def a_rank_turns_eager_alone_and_all_keep_its_budget_for_a_checkpoint():
    def deep(model, x, y):
        laps = 2 if is_trial() else 1 + opt.step * RANK  # only the first rank's steps repeat
        y_hat = model(x)
        for _ in range(laps):
            y_hat = np.tanh(y_hat)
        return flux.mse(y_hat, y)

    model = network()
    train(model, [data(6)] * 12, opt := flux.setup(flux.Adam(0.05), model), deep, compile=True)
    assert_same_on_all(opt.progress.budgets)
    assert opt.budget("differentiate on rank 0").allows_plans()
    assert not opt.budget("differentiate on rank 1").allows_plans()


@case
def a_loss_that_is_no_mean_over_rows_ends_as_on_one_process():
    def masked(model, y, mask):
        return np.sum((model[0] - y) ** 2 * mask) / np.sum(mask)

    batch = np.array([[1.0] * 4, [-1] * 4]), np.array([[1.0] * 4, [1, 0, 0, 0]])
    for compile in False, True:
        model, options = [np.zeros(())], {"validation": [batch], "compile": compile}
        with notices() as said:
            history = train(model, [batch] * 3, flux.Descent(0.5), masked, **options)
        assert model[0] == pytest.approx(0.6) and history["val_loss"] == pytest.approx([0.64])
        assert sum("not a mean over the rows" in line for line in said) == (RANK == 0)

    def summed(model, distributed):
        f = lambda model, x, y: flux.mse(model(x), y, agg=np.sum)  # noqa: E731
        batches = flux.DataLoader(data(), 7, shuffle=True)
        return train(model, batches, flux.Descent(0.01), f, epochs=2, distributed=distributed)

    compare(summed)


@case
def no_call_of_mpi_carries_more_than_its_limit():
    from flux.training.distributed import collectives, startup

    class Limited:
        def __init__(self, ranks):
            self.Iallgather, self.ranks = ranks.Iallgather, ranks

        def Iallreduce(self, place, numbers):
            assert numbers.nbytes <= 96
            return self.ranks.Iallreduce(place, numbers)

        def Iallgatherv(self, ours, theirs):
            assert sum(theirs[1]) <= 96
            return self.ranks.Iallgatherv(ours, theirs)

    def run(model, distributed):
        flux.loadmodel(model, network(seed=RANK if distributed else 0))
        return train(model, [data()], distributed=distributed)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(collectives, "MOST_BYTES", 96)
        patch.setattr(startup.join(), "_ranks", Limited(startup.join()._ranks))
        compare(run)


@case
def a_metric_sees_the_rows_of_all_ranks_in_their_order():
    def roughness(y_true, y_pred):
        return np.std(np.diff(y_true - 2 * y_pred, axis=0))

    def run(model, distributed, size):
        options = {"batch_size": size, "validation": 0.5, "metrics": roughness, "compile": False}
        return flux.fit(model, *data(), flux.mse, epochs=2, distributed=distributed, **options)

    for size in 1, 5:
        history = compare(lambda model, distributed, size=size: run(model, distributed, size))
        assert list(history) == ["loss", "roughness", "val_loss", "val_roughness"]


@case
def a_metric_of_the_whole_epoch_resumes_from_the_first_ranks_file():
    def run(callback, resume=False):
        opt = flux.setup(flux.Adam(0.05), model := network())
        if resume and RANK == 0:
            flux.load("metric.h5", model, opt)
        options = {"metrics": {"spread": lambda p, y: np.std(p - y)}, "callbacks": callback}
        return flux.fit(
            model, *data(), flux.mse, opt, batch_size=4, compile=False, distributed=True, **options
        )

    straight = run(lambda r: (r.step, RANK) == (2, 0) and flux.save("metric.h5", r.model, r.opt))
    assert run(id, resume=True) == straight


@case
def batches_of_any_iterable_are_split():
    x, y = data()
    batches = [{"x": x[a:b], "y": y[a:b], "gain": 2.0} for a, b in [(0, 8), (8, 10), (10, 11)]]
    rows = []

    def run(model, distributed):
        def scaled(model, batch):
            rows.extend(batch["x"][:, 0].tolist() if distributed and not is_trial() else [])
            return batch["gain"] * loss(model, batch["x"], batch["y"])

        return train(model, batches, f=scaled, validation=iter(batches), distributed=distributed)

    compare(run)
    assert sorted(row for theirs in gathered(rows) for row in theirs) == sorted([*x[:11, 0]] * 2)


@case
def a_loader_reads_only_the_rows_of_its_rank():
    x, y = data(12)
    read = []

    def collate(observations):
        if threading.current_thread() is not threading.main_thread():  # which only takes a sample
            read.extend(row[0] for row, _ in observations)
        return flux.batch(observations)

    train(network(), flux.DataLoader((x, y), 6, shuffle=True, collate=collate, num_workers=1))
    assert len(read) == 12 // len(gathered(None))
    assert sorted(row for theirs in gathered(read) for row in theirs) == sorted(x[:, 0])


@case
def tied_frozen_complex_and_narrow_parameters_are_averaged():
    def make():
        model, wave = network(), np.array([1 + 1j, 2 - 1j], np.complex64)
        flux.freeze(model[0])
        return {"net": model, "tied": model[1], "half": np.ones(3, np.float16), "wave": wave}

    def f(model, x, y):
        output = model["net"](x * model["half"]) + model["tied"](np.ones(4))
        return np.mean(np.abs(output * model["wave"] - y) ** 2)

    batches = flux.DataLoader(data(), 7)
    compare(lambda m, d: train(m, batches, flux.Descent(0.02), f, distributed=d), make, 2e-3)


@case
def the_first_rank_gives_its_weights_optimiser_and_shuffles():
    def run(distributed):
        seed = RANK if distributed else 0
        model = network(seed=seed)
        model[0].table = flux.Buffer(np.full(2, seed + 0.1))
        opt = flux.setup(flux.Adam(0.05 + seed), model)
        for _ in range(seed + 1):
            flux.train_step(loss, model, data(), opt, compile=False)
        for rng in None, seed:
            batches = flux.DataLoader(data(), 4, shuffle=True, rng=rng)
            train(model, batches, opt, epochs=2, distributed=distributed)
        return model

    assert_close(together := run(True), run(False))
    assert together[0].table.value.tolist() == [0.1, 0.1]


@case
def data_that_was_shuffled_with_no_seed_is_taken_from_the_first_rank():
    for batched in lambda d: flux.DataLoader(d, 4, shuffle=True), lambda d: flux.chunk(d, size=4):

        def run(model, distributed, batched=batched):
            order = np.random.default_rng(RANK if distributed else 0).permutation(15)
            x, y = (part[order] for part in data())
            batches = [batched((x[rows], y[rows])) for rows in (slice(10), slice(10, None))]
            if isinstance(batches[0], list):
                batches = [[tuple(part[:] for part in b) for b in each] for each in batches]
            return train(model, batches[0], validation=batches[1], distributed=distributed)

        with notices() as said:
            compare(run)
        assert len(said) == (0 if RANK else 2)
        assert all("hold different numbers" in line for line in said)


@case
def random_augmentation_is_not_taken_for_other_data():
    noise = np.random.default_rng()
    x, y = data()
    noisy = flux.mapobs(lambda row: row + noise.normal(size=3), x)
    with notices() as said:
        train(model := network(), flux.DataLoader((noisy, y), 5))
    assert not said
    assert_same_on_all(arrays(model))


@case
def augmentation_does_not_hide_an_unseeded_split():
    noise, (x, y) = np.random.default_rng(), data(12)
    rows = np.arange(12)[RANK::3]
    noisy = flux.mapobs(lambda row: row + noise.normal(size=3), x[rows])
    blurred = flux.mapobs(lambda row: row + 1e-9 * noise.normal(size=2), y[rows])
    for targets in y[rows], blurred:
        seen = []

        def f(model, x, y, seen=seen):
            seen.extend([] if is_trial() else np.asarray(y)[:, 0])
            return loss(model, x, y)

        train(network(), flux.DataLoader((noisy, targets), 4), f=f)
        np.testing.assert_allclose(np.concatenate(gathered(seen)), y[::3, 0], atol=1e-6)


@case
def augmentation_by_our_generator_is_that_of_one_process():
    x, y = data()
    noisy = flux.mapobs(lambda row: row + flux.randn32(3), x)

    def collate(observations):
        x, y = flux.batch(observations)
        return x + flux.randn32(*x.shape), y

    for batches in flux.DataLoader((noisy, y), 4), flux.DataLoader((x, y), 4, collate=collate):
        compare(lambda m, d, batches=batches: train(m, batches, epochs=2, distributed=d))


@case
def weights_that_change_on_one_rank_are_refused():
    def halve(run):
        run.model[0].weight *= 0.5

    with pytest.raises(ValueError, match="rank 1 no longer has the weights"):
        train(network(), [data()], callbacks=[halve] if RANK == 1 else [])


@case
def ranks_that_differ_are_refused():
    x, y = data()
    odd = RANK == 1
    batch, wide = (x, y), flux.f64(Chain(Dense(3, 5), Dense(5, 2)))
    for complaint, model, batches, options in [
        (
            "15 observations.* rank 0 but .*14 obs",
            network(),
            flux.DataLoader(data(15 - odd), 5),
            {},
        ),
        ("batch_size=5.* but .*batch_size=4", network(), flux.DataLoader(batch, 5 - odd), {}),
        ("batch 2 of data is .* but absent|batch 2 .* missing", network(), [batch] * (2 - odd), {}),
        (r"batch 1 of data is \(15, 3\).* but \(14, 3\)", network(), [data(15 - odd)], {}),
        ("not a DataLoader", network(), flux.DataLoader(batch, 5) if odd else [batch], {}),
        (r"model\[0\].weight is float64", wide if odd else network(), [batch], {}),
        ("the optimiser is", network(), [batch], {"rule": flux.Descent()} if odd else {}),
        ("epochs is 1 on rank 0 but 2 on rank 1", network(), [batch], {"epochs": 1 + odd}),
        ("validation is", network(), [batch], {"validation": [batch] if odd else None}),
    ]:
        with pytest.raises(ValueError, match=f"The ranks differ: .*({complaint})"):
            train(model, batches, **options)


@case
def a_rate_that_changes_on_one_rank_is_refused():
    def lower(run):
        flux.adjust(run.opt, lr=0.01)

    with pytest.raises(ValueError, match="optimiser's numbers is"):
        train(network(), [data()] * 2, callbacks=[lower] if RANK == 0 else [])


@case
def a_batch_with_no_one_number_of_rows_is_refused():
    x, y = data()
    with pytest.raises(flux.ShapeError, match=r"splits a batch .* \(15, 3\), \(4, 2\)"):
        train(network(), [(x, y[:4])])


@case
def batchnorm_uses_its_own_rows_and_averages_its_statistics():
    x, y = data(10)
    model = flux.f64(Chain(BatchNorm(3, momentum=1), Dense(3, 2)))
    model.steps = flux.Buffer(np.array(0))

    def counting(model, x, y):
        model.steps.value = model.steps.value + 1
        return loss(model, x, y)

    train(model, [(x[:7], y[:7])], f=counting)
    shares = np.array_split(x[:7], len(gathered(None)))
    variance = sum(share.var(0, ddof=1) * len(share) / 7 for share in shares)
    np.testing.assert_allclose(model[0].mean.value, x[:7].mean(0), rtol=1e-12)
    np.testing.assert_allclose(model[0].variance.value, variance, rtol=1e-12)

    seen = []
    train(model, [(x[7:], y[7:])], f=counting, callbacks=lambda run: seen.append(arrays(model)))
    np.testing.assert_allclose(model[0].variance.value, x[7:].var(0, ddof=1), rtol=1e-12)
    assert model.steps.value == 2
    assert_same_on_all(seen)


@case
def each_rank_and_step_has_its_own_dropout_mask():
    for rng in None, 5, np.random.Generator(np.random.MT19937(5)):
        masks = []

        def f(model, x, y, masks=masks):
            if not is_trial():
                masks.append(np.asarray(model[1](np.ones(200))).tobytes())
            return loss(model, x, y)

        model = network(Dropout(0.5, rng=rng))
        for _ in range(2):
            train(model, [data()] * 2, f=f)
        every = [mask for theirs in gathered(masks) for mask in theirs]
        assert len(set(every)) == len(every) >= 8
        assert_same_on_all(arrays(model), flux.rand32(3))


@case
def a_stop_on_one_rank_stops_all():
    class AfterEpoch:
        def on_epoch(self, run):
            run.stop()

    for callback, steps in (lambda run: run.step == 2 and run.stop(), 2), (AfterEpoch(), 3):
        history = train(network(), [data()] * 3, epochs=4, callbacks=[callback] * (RANK == 1))
        assert (history.opt.step, len(history["loss"])) == (steps, 1)


@case
def early_stopping_agrees_with_one_process():
    x, y = data()

    def run(model, distributed):
        stopping = [flux.EarlyStopping(patience=2)] * (RANK == 0 or not distributed)
        options = {"validation": [(x, -y)], "callbacks": stopping, "distributed": distributed}
        return train(model, [(x, y)], epochs=50, **options)

    assert len(compare(run)["loss"]) < 50


@case
def only_the_first_rank_saves():
    folder = Path(f"rank{RANK}")
    callbacks = [flux.Checkpoint(folder / "last.h5", steps=1), flux.CSVLogger(folder / "log.csv")]
    train(model := network(), [data()], epochs=2, callbacks=callbacks)
    assert folder.exists() == (RANK == 0)
    assert len(Path("rank0/log.csv").read_text().splitlines()) == 3
    assert_close(flux.load("rank0/last.h5", network(seed=1)), model, 0)


@case
def the_first_rank_alone_may_load_the_checkpoint():
    batches = flux.DataLoader(data(), 4, shuffle=True)
    whole = network(Dropout(0.5))
    expected = train(whole, batches, epochs=2, callbacks=flux.Checkpoint("{step}.h5", steps=1))
    model = network(Dropout(0.5), seed=1)
    opt = flux.setup(flux.Adam(0.9), model)
    if RANK == 0:
        flux.load("2.h5", model, opt)
    assert train(model, batches, opt, epochs=2) == expected
    assert_close(model, whole, 0)


@case
def what_is_not_finite_on_one_rank_writes_nothing_anywhere():
    x, y = data(12)
    bad = y.copy()
    bad[-1] = np.nan

    def steep(model, x, y):
        output = model(x)[:, 0]
        return np.mean(np.sqrt(output - flux.detach(output) + (x[:, 0] != 7)))

    marked = x.copy()
    marked[-1, 0] = 7
    for what, f, batch in ("The loss", loss, (x, bad)), ("The gradient", steep, (marked, y)):
        model, seen = network(BatchNorm(4)), []
        opt = flux.setup(flux.Adam(), model)

        def note(run, seen=seen):
            seen.append(copy.deepcopy((arrays(run.model), run.opt.slots, run.opt.step)))

        complaint = pytest.raises(flux.NonFiniteError, match=f"{what}.* at step 2")
        with np.errstate(all="ignore"), complaint:
            train(model, [(x, y), batch], opt, f, callbacks=note)
        np.testing.assert_equal([(arrays(model), opt.slots, opt.step)], seen)

    options = {"metrics": [flux.accuracy], "compile": False, "distributed": True}
    inputs = np.where(np.isnan(bad[:, :1]), np.nan, x)
    with pytest.raises(flux.NonFiniteError, match="The loss"):
        flux.fit(network(), inputs, np.arange(12) % 2, flux.logitcrossentropy, **options)


@case
def an_error_on_one_rank_is_raised_on_all_and_they_can_go_on():
    class Local(Exception):
        """Cannot be pickled."""

    def fail(error):
        if RANK == 1:
            raise error

    def failing_loss(model, x, y):
        fail(KeyError("in the loss"))
        return loss(model, x, y)

    def batches():
        yield data()
        fail(OSError("in the data"))
        yield data()

    model = network(BatchNorm(4))
    before = arrays(model)
    with pytest.raises(KeyError, match="in the loss") as caught:
        train(model, [data()], f=failing_loss)
    assert RANK == 1 or "This happened on rank 1" in caught.value.__notes__[-1]
    np.testing.assert_equal(arrays(model), before)
    with pytest.raises(OSError, match="in the data"):
        train(model, batches())
    with pytest.raises(KeyboardInterrupt):
        train(model, [data()], callbacks=lambda run: fail(KeyboardInterrupt()))
    with pytest.raises(Local if RANK == 1 else RuntimeError, match="in a callback"):
        train(model, [data()], callbacks=lambda run: fail(Local("in a callback")))
    with pytest.raises(TypeError, match="opt must be a rule"):
        train(model, [data()], None if RANK == 1 else flux.Adam())
    compare(fit_with_everything)


def weighted_run(model, distributed, *rules, compile=False):
    """The last rank's rows, and the whole second batch, have no weight in one of the terms."""

    def two_terms(model, x, y, labels, w):
        p = model(x)
        rows_seen.append(0 if is_trial() else len(x))
        classes = flux.logitcrossentropy(p, labels, ignore_index=-100)
        metrics = {"f1": flux.F1(ignore_index=-100), "auc": flux.AUC(ignore_index=-100)}
        entries = {name: f(p, labels) for name, f in metrics.items()} | {"r2": flux.R2()(p, y, w)}
        total = classes + 0.5 * flux.mse(p, y, weights=w) + np.mean(p**2)
        return total, entries | {"classes": classes}

    rows_seen, (x, y) = [], data()
    labels = np.where(np.isin(np.arange(15), range(4, 14)), -100, y.argmax(1))
    batches = flux.DataLoader((x, y, labels, np.abs(x[:, 0]) * (x[:, 1] > -0.5)), 7)
    rule = flux.OptimiserChain(*rules, flux.Momentum(0.1))
    options = {"compile": compile and distributed, "distributed": distributed}
    history = train(model, batches, rule, two_terms, epochs=2, validation=batches, **options)
    assert (max(rows_seen) < 7) == distributed
    return history


@case
def weighted_means_are_shared_and_count_by_their_denominators():
    compare(weighted_run)
    compare(lambda *job: weighted_run(*job, flux.AccumGrad(2)))
    compare(lambda *job: weighted_run(*job, compile=True))


@case
def fit_shares_its_weights_and_metrics():
    def run(model, distributed):
        x, y = data(20)
        return flux.fit(
            model,
            x,
            y.argmax(1),
            flux.logitcrossentropy,
            flux.OptimiserChain(flux.AccumGrad(2), flux.Momentum(0.1)),
            epochs=2,
            batch_size=7,
            validation=0.25,
            sample_weight=np.abs(x[:, 0]) * (x[:, 1] > 0),
            class_weight="balanced",
            metrics=[flux.accuracy, flux.Precision(), flux.AUC(), flux.TopK(1)],
            compile=False,
            distributed=distributed,
        )

    with notices() as said:
        compare(run)
    assert not any("whole batches" in notice for notice in said)


@case
def ranks_share_the_cores():
    from threadpoolctl import threadpool_info

    from flux.system.cores import thread_count

    train(network(), [data()])
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    share = max(1, cores // len(gathered(None)))
    assert thread_count() == share
    assert all(library["num_threads"] <= share for library in threadpool_info())


def on_device(name):
    """A case for each device. Gradients and buffers go through the host."""

    def run(model, distributed):
        x, y = (part.astype(np.float32) for part in data(14))
        batches = flux.DataLoader((x, y), 6, shuffle=True)
        batches = flux.gpu(batches, name) if distributed else batches
        rule = flux.Momentum(0.1)
        history = train(
            model, batches, rule, epochs=2, compile=distributed, distributed=distributed
        )
        assert flux.device_of((model, history.opt)) == (name if distributed else "cpu")
        return history

    places = iter(["cpu", name, "cpu"])
    compare(run, lambda: flux.gpu(flux.f32(network()), next(places)), 1e-5)

    model = flux.gpu(flux.f32(network(BatchNorm(4), seed=RANK)), name)
    seen = []
    train(model, [flux.f32(data(8))], compile=True, callbacks=lambda _: seen.append(arrays(model)))
    assert flux.device_of(model) == name
    assert flux.cpu(model[1].mean.value).any()
    assert_same_on_all(seen)


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    outcomes = {}
    for name in sys.argv[2:]:
        try:
            CASES[name]() if name in CASES else on_device(name)
            outcomes[name] = "passed"
        except BaseException:
            outcomes[name] = traceback.format_exc()
            raise  # the ranks may be out of step now
        finally:
            Path(f"{RANK}.json").write_text(json.dumps(outcomes))
