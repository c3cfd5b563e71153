"""A function whose operations keep changing runs eagerly, and one that repeats gets its plans."""

import copy
import itertools
import sys
import weakref
from functools import partial
from subprocess import check_output
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import flux
from flux.compiler.interpreter import interpret
from flux.core import budget
from flux.jit import plan_cache


@pytest.fixture(autouse=True)
def always_compiled():
    """Here plans have their price."""


@pytest.fixture
def plans(native, monkeypatch):
    """Lists the graphs that are planned. They run on NumPy, which spares the C compiler."""

    def build(cache, graph, device):
        graphs.append(graph)
        return SimpleNamespace(run=partial(interpret, graph))

    graphs = []
    monkeypatch.setattr(plan_cache.PlanCache, "build", build)
    return graphs


@pytest.fixture
def short_rests(monkeypatch):
    """Plans cost a fortieth of their price, so that a short run turns eager and back many times."""
    monkeypatch.setattr(budget, "PRICE", 10)
    monkeypatch.setattr(budget, "SAVING", 1)
    monkeypatch.setattr(budget, "LASTING", 5)
    monkeypatch.setattr(budget, "MOST_DEBT", 20)


def spelt(x, word):
    """A different graph for each number."""
    for digit in f"{word:b}":
        x = np.sin(x) if digit == "1" else np.cos(x)
    return x


def watched(modes):
    def f(x, word):
        modes.append(type(x) is not np.ndarray)
        return spelt(x, word)

    return flux.compile(f)


def test_a_function_that_never_repeats_makes_few_plans_and_then_settles_on_one(plans):
    f, x = watched(modes := []), np.arange(3.0)
    for word in range(64, 1064):
        assert_array_equal(f(x, word), spelt(x, word))
    assert len(plans) == sum(modes) == 9  # six at first, and then one in 400 calls
    for _ in range(1000):
        f(x, 5)
    assert len(plans) == 10 and all(modes[-200:])


def test_a_setting_that_never_repeats_makes_few_plans(plans):
    f = flux.compile(np.linalg.pinv)
    for rcond in np.geomspace(1e-9, 1e-3, 50).tolist():
        assert_allclose(f(np.eye(2), rcond), np.eye(2))
    assert len(plans) == 7


def test_its_plans_do_not_pile_up(plans, short_rests):
    f, x, kept = watched([]), np.arange(3.0), []
    for word in range(1200):
        f(x, word)
        kept.append(len(f._cache.plans))
    assert len(plans) > 3 * budget.MANY_KNOWN and max(kept) <= budget.MANY_KNOWN + 1


def test_a_dozen_structures_in_any_order_all_get_plans(plans):
    f, x = watched(modes := []), np.arange(3.0)
    for word in np.random.default_rng(0).integers(16, 28, 2000).tolist():
        f(x, word)
    assert len(plans) == 12 and all(modes[-500:])


def test_a_rare_new_structure_or_a_large_one_is_always_compiled(plans):
    f, x = watched(modes := []), np.arange(3.0)
    for call in range(1000):
        f(x, 1 if call % 50 else call)
    g, x = watched(modes), np.zeros(2**20, np.float32)
    for word in range(2, 12):
        g(x, word)
    assert all(modes)


HEAVY = {
    "a product": (lambda x: x[:16] @ x, (2048, 2048)),
    "a convolution": (lambda x: flux.conv(x[:1], x[1:5].reshape(8, 8, 64, -1)), (17, 32, 32, 64)),
    "a loop": (lambda x: flux.scan(lambda c, _: (np.sin(c), None), x, length=300)[0], (64, 64)),
}


@pytest.mark.parametrize(("f", "shape"), HEAVY.values(), ids=HEAVY)
def test_long_work_on_small_arrays_is_always_compiled(native, monkeypatch, f, shape):
    def build(cache, graph, device):
        return SimpleNamespace(run=lambda *_: [np.zeros(n.shape, n.dtype) for n in graph.outputs])

    def step(x, word):
        modes.append(type(x) is not np.ndarray)
        return spelt(f(x), word)

    monkeypatch.setattr(plan_cache.PlanCache, "build", build)
    compiled, x, modes = flux.compile(step), np.zeros(shape, np.float32), []
    for word in range(2, 16):
        compiled(x, word)
    assert all(modes)


def random_tree(rng, leaves):
    if leaves == 1:
        return int(rng.integers(10))
    left = int(rng.integers(1, leaves))
    return random_tree(rng, left), random_tree(rng, leaves - left)


def encoded(model, tree, x):
    if isinstance(tree, int):
        return x * model["words"][tree]
    return model["join"](np.concatenate([encoded(model, branch, x) for branch in tree], axis=1))


def loss(model, tree, x):
    return np.mean(encoded(model, tree, x) ** 2)


def by_train_step(model, opt):
    return lambda *batch: flux.train_step(loss, model, batch, opt)


def own_step(model, opt, *batch):
    flux.update(opt, model, flux.gradient(lambda model: loss(model, *batch), model)[0])


def given_the_optimiser(model, opt):
    return partial(flux.compile(own_step), model, opt)


def closed_over_the_optimiser(model, opt):
    return partial(flux.compile(lambda model, *batch: own_step(model, opt, *batch)), model)


@pytest.mark.parametrize("stepper", [by_train_step, given_the_optimiser, closed_over_the_optimiser])
def test_training_on_trees_resumes_to_the_bit(plans, short_rests, stepper, tmp_path):
    def begun():
        flux.seed(0)
        model = {"words": np.ones((10, 4), np.float32), "join": flux.Dense(8, 4, np.tanh)}
        opt = flux.setup(flux.Adam(0.01), model)
        return model, opt, stepper(model, opt)

    rng = np.random.default_rng(0)
    trees = [random_tree(rng, 6) for _ in range(8)]
    data = [(trees[rng.integers(8)], rng.random((2 + i % 3, 4), np.float32)) for i in range(60)]
    model, opt, step = begun()
    eager, its_opt = copy.deepcopy((model, opt))
    for i, batch in enumerate(data):
        if i == 31:
            flux.save(tmp_path / "half.h5", model, opt)
        step(*batch)
        flux.train_step(loss, eager, batch, its_opt, compile=False)
    assert_allclose(model["join"].weight, eager["join"].weight, atol=1e-5)
    assert not np.array_equal(model["join"].weight, eager["join"].weight)

    resumed, its_opt, step = begun()
    flux.load(tmp_path / "half.h5", resumed, its_opt)
    for batch in data[31:]:
        step(*batch)
    assert_array_equal(resumed["join"].weight, model["join"].weight)
    assert its_opt.progress.budgets == opt.progress.budgets


class Branching(flux.Layer):
    def __init__(self):
        self.dense = flux.Dense(3, 3)

    def __call__(self, x):
        return spelt(self.dense(x), x.shape[0])


USES = {
    "predict": lambda model: partial(flux.predict, model),
    "evaluate": lambda model: lambda x: flux.evaluate(model, x, x, loss=flux.mse),
    "a compiled model": flux.compile,
    "a compiled method": lambda model: flux.compile(model.__call__),
    "a function of it": lambda model: partial(flux.compile(lambda model, x: model(x)), model),
    "a partial": lambda model: flux.compile(partial(lambda model, x: model(x), model)),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_function_that_sees_only_the_model_resumes_alike(plans, short_rests, use, tmp_path):
    def run(words, resumes):
        model, planned = Branching(), []
        opt, f = flux.setup(flux.Descent(), model), use(model)
        if resumes:
            flux.load(tmp_path / "half.h5", model, opt)
        for word in words:
            if word == 25 and not resumes:
                flux.save(tmp_path / "half.h5", model, opt)
            before = len(plans)
            f(np.ones((word, 3), np.float32))
            planned.append(len(plans) > before)
        return planned[-15:]

    unbroken = run(range(20, 40), resumes=False)
    assert any(unbroken) and not all(unbroken)
    assert run(range(25, 40), resumes=True) == unbroken


def test_a_model_and_its_optimiser_do_not_keep_each_other_alive():
    model = flux.Dense(2, 2)
    opt = weakref.ref(flux.setup(flux.Descent(), model))
    assert opt() is None
    key, model = id(model), None
    assert key not in budget._keepers


def test_indices_that_are_equal_by_chance_give_the_same_bits_after_any_calls(plans, monkeypatch):
    def gradient(model, *batch):
        return flux.gradient(lambda model: loss(model, *batch), model)[0]["words"]

    monkeypatch.setattr(budget, "PRICE", 0)
    rng, used = np.random.default_rng(0), flux.compile(gradient)
    model = {"words": rng.random((10, 4), np.float32), "join": flux.Dense(8, 4, np.tanh)}
    for tree in (0, (1, 2)), (3, (1, 2)), (0, (1, 0)), (1, (4, 1)), (2, (2, 2)):
        x = rng.random((5, 4), np.float32)
        assert_array_equal(used(model, tree, x), flux.compile(gradient)(model, tree, x))


def layers():
    yield flux.Conv((3, 3), 2, 3, stride=2), lambda n: (n, n + 6, n + 7, 2)
    yield flux.Chain(flux.Conv((3,), 2, 3), flux.MaxPool((2,))), lambda n: (n, n + 8, 2)
    yield flux.Chain(flux.BatchNorm(4), flux.Dropout(0.1), flux.LayerNorm(4)), lambda n: (n, 4)
    yield flux.MultiHeadAttention(4, nheads=2), lambda n: (n, n + 1, 4)
    yield flux.LSTM(4, 3), lambda n: (n, n + 1, 4)


@pytest.mark.parametrize(("model", "shape"), list(layers()))
def test_a_call_costs_the_same_whether_its_sizes_are_constants_or_not(plans, model, shape):
    """Which they are depends on earlier calls, and a resumed run has had none."""

    def charged(*sizes):
        opt = flux.setup(flux.Descent(0.0), model)
        for n in sizes:
            opt.progress.budgets.clear()
            x = np.ones(shape(n), np.float32)
            flux.train_step(lambda model, x: np.mean(model(x) ** 2), model, x, opt)
        return opt.progress.budgets

    for before, n in itertools.permutations([20, 31], 2):
        assert charged(before, n) == charged(n)


def test_a_structure_has_the_same_number_in_another_process(native):
    program = (
        "import flux, numpy as np; f = flux.compile(lambda x: np.tanh(x).sum()); "
        "f._cache.build = lambda *_: None; f(np.ones(3)); print(f._cache.budget)"
    )
    first, second = (check_output([sys.executable, "-c", program], text=True) for _ in range(2))
    assert first == second and "known={}" not in first
