"""The gradient of a look-up stays rows, and every rule still does what it does with the whole."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.look_ups import LOSSES, batches, dense_steps, table

import flux
from flux import OptimiserChain
from flux.jit.plan_cache import PlanCache
from flux.ops.rows import Claim, SetRows
from flux.ops.shapes import View

RULES = {
    "Descent": flux.Descent(0.1),
    "LazyAdam": OptimiserChain(flux.ClipGlobalNorm(1), flux.LazyAdam(0.1)),
    "Momentum": flux.Momentum(0.1),
}


@pytest.mark.parametrize(
    ("rule", "loss", "dtype"),
    [
        *((rule, "twice", np.float32) for rule in RULES),
        ("Descent", "columns", np.float32),
        ("Descent", "elements", np.float32),
        ("Descent", "once", np.float16),
    ],
)
def test_a_table_trains_as_by_its_dense_gradient(move, compiled, rule, loss, dtype):
    rule, loss, model = RULES[rule], LOSSES[loss], move(table(dtype))
    opt = flux.setup(rule, model)
    for batch in batches():
        flux.train_step(loss, model, move(batch), opt, compiled)
    tolerance = 1e-5 if dtype == np.float32 else 2e-3
    assert_allclose(flux.cpu(model), dense_steps(rule, loss, dtype)[0], tolerance, tolerance)


def test_repeats_add_up_to_the_same_bits_in_any_order(gpu, move):
    rng = np.random.default_rng(0)
    index = rng.integers(0, 3, 900)
    weights = (rng.normal(size=(900, 4)) * 10.0 ** rng.integers(-6, 3, (900, 1))).astype(np.float32)

    def stepped(order):
        model = move(np.zeros((4096, 4), np.float32))
        batch, opt = move((index[order], weights[order])), flux.setup(flux.Descent(1), model)
        flux.train_step(lambda w, i, c: np.sum(w[i] * c), model, batch, opt)
        return flux.cpu(model)[:3]

    found = stepped(np.arange(900))
    assert_array_equal(stepped(rng.permutation(900)), found)
    assert_allclose(found, [-weights[index == i].sum(0, float) for i in range(3)], 1e-6, 1e-4)


def test_rows_whose_sum_is_not_finite_change_nothing(move, compiled):
    model = move(np.zeros((4096, 4), np.float32))
    opt, weights = flux.setup(flux.LazyAdam(), model), np.ones((3, 4), np.float32)
    weights[1:, 2] = 3e38

    def loss(w, index, weights):
        return np.sum(w[index] * weights)

    with pytest.raises(flux.NonFiniteError, match="gradient"), np.errstate(all="ignore"):
        flux.train_step(loss, model, move((np.array([5, 7, 7]), weights)), opt, compiled)
    assert not any(flux.cpu(x).any() for x in (model, *opt.slots[0]))


@pytest.mark.parametrize("holder", [lambda x: x, flux.Buffer], ids=["argument", "buffer"])
def test_a_write_into_a_cache_touches_only_its_rows(gpu, move, staged, holder, monkeypatch):
    def write(cache, k, t, at, rows):
        cache = getattr(cache, "value", cache)
        cache[0, t] = k * 2
        cache[:, at] = k
        cache[1][rows] += k

    def call(f, move, cache, t):
        f(cache, move(np.full(4, t, np.float32)), t, np.array(t + 1), move(np.array([t, 9, t])))

    def noting(cache, graph, device):
        made = (n for n in graph.nodes if n.args and not isinstance(n.primitive, View | SetRows))
        sizes.extend(math.prod(n.shape) for n in made if not isinstance(n.primitive, Claim))
        return build(cache, graph, device)

    sizes, build = [], PlanCache.build
    monkeypatch.setattr(PlanCache, "build", noting)
    expected = np.ones((2, 4096, 4), np.float32)
    cache, f = holder(move(expected)), staged(write)
    for t in range(4):
        call(f, move, cache, t)
        call(write, np.copy, expected, t)
    assert gpu == "mlx" or all(size < 100 for size in sizes)  # whose arrays never change in place
    assert_array_equal(flux.cpu(getattr(cache, "value", cache)), expected)


def test_look_ups_of_changing_lengths_train_as_by_the_dense_gradient(move):
    model, twin, rng = move(table()), table(), np.random.default_rng(0)
    opt, theirs = (flux.setup(flux.LazyAdam(0.1), each) for each in (model, twin))
    for length in 5, 9, 30, 1, 0, 21:
        batch = rng.integers(0, 12, length)
        flux.train_step(LOSSES["once"], model, move(batch), opt)
        flux.train_step(LOSSES["once"], twin, batch, theirs, compile=False)
    assert_allclose(flux.cpu(model), twin, 1e-5, 1e-5)
