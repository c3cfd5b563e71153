"""Sizes that change from call to call: one plan, NumPy's results, and the bits of a first call."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.resuming import everything
from support.sized_programs import SIZES, STEPS, Program, check

import flux
from flux.backends.backend import describe
from flux.backends.cpu.toolchain import Toolchain
from flux.compiler.interpreter import interpret
from flux.compiler.passes.specialise import variables_of
from flux.jit.plan_cache import PlanCache

rng = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return rng.normal(size=shape).astype(dtype)


@pytest.fixture
def builds(native, monkeypatch):
    """Lists the graphs that get built."""
    graphs, build = [], PlanCache.build
    monkeypatch.setattr(PlanCache, "build", lambda c, g, on: graphs.append(g) or build(c, g, on))
    return graphs


@pytest.mark.parametrize("seed", [9, 20, 37])
def test_a_random_program_takes_any_sizes(native, seed):
    check([Program.of(seed)], sizes=SIZES[:7])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(len(STEPS), 2 * len(STEPS)))
def test_every_step_of_the_random_programs_takes_any_sizes(native, seed):
    check([Program.of(seed)], sizes=SIZES[:7])


class Tagger(flux.Layer):
    def __init__(self):
        self.embedding, self.positions = flux.Embedding(30, 8), normal(300, 8)
        self.attention, self.norm = flux.MultiHeadAttention(8, nheads=2), flux.LayerNorm(8)
        self.head = flux.Chain(flux.Dropout(0.1), flux.Dense(8, 3))

    def __call__(self, tokens):
        x = self.embedding(tokens) + self.positions[: tokens.shape[1]]
        return self.head(self.norm(x + self.attention(x)).mean(axis=1))


def sentences(batch, length):
    own = np.random.default_rng([batch, length])
    return own.integers(30, size=(batch, length)), own.integers(3, size=batch)


def entropy(model, x, y):
    return flux.logitcrossentropy(model(x), y)


def test_new_lengths_and_batches_need_no_plan_and_resume_to_the_bit(builds, monkeypatch, tmp_path):
    model = Tagger()
    opt = flux.setup(flux.Adam(), model)
    for size in (5, 21), (7, 30):
        flux.train_step(entropy, model, sentences(*size), opt)
    with monkeypatch.context() as patch:
        patch.setattr(Toolchain, "build", lambda *_: pytest.fail("the C compiler ran"))
        for batch, length in rng.integers(2, [20, 120], (30, 2)).tolist():
            flux.train_step(entropy, model, sentences(batch, length), opt)
    assert len(builds) == 2

    flux.save(tmp_path / "run.h5", model, opt)
    flux.train_step(entropy, model, sentences(40, 290), opt)
    twin = Tagger()
    twin_opt = flux.setup(flux.Adam(), twin)
    flux.load(tmp_path / "run.h5", twin, twin_opt)
    flux.train_step(entropy, twin, sentences(40, 290), twin_opt)
    assert not variables_of(builds[-1])
    assert everything(twin, twin_opt) == everything(model, opt)


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.slow)])
def test_folds_give_the_same_bits_for_constant_and_varying_sizes(native, dtype):
    def folds(x):
        y = np.exp(x - x.mean(0))
        return [y.sum(axes) for axes in (0, 1, 2, (0, 1), (1, 2), (0, 2), None)]

    general = flux.compile(folds)
    for shape in (3, 4, 5), (6, 7, 9):
        general(normal(*shape, dtype=dtype))
    for shape in (64, 96, 48), (3001, 17, 10):  # the first has bands, and the second uneven parts
        x = normal(*shape, dtype=dtype)
        for a, b, c in zip(general(x), flux.compile(folds)(x), folds(np.float64(x)), strict=True):
            assert a.tobytes() == b.tobytes()
            assert_allclose(a, c, rtol=1e-5)


def test_a_growing_cache_and_a_moving_offset_have_one_plan(builds):
    @flux.compile
    def step(cache, table, t):
        cache = np.concatenate([cache, table[t : t + 1] * 2])
        return cache, cache.sum(0) + table[t] + table[: t + 1].mean(0)

    table = normal(60, 4)
    cache = table[:2] * 2
    for t in range(2, 60):
        cache, y = step(cache, table, t)
        assert_allclose(y, cache.sum(0) + table[t] + table[: t + 1].mean(0), atol=1e-5)
    assert_array_equal(cache, table * 2)
    assert len(builds) == 2


def test_python_sees_plain_sizes_and_branches_on_them(native):
    seen, kept = [], []

    @flux.compile
    def f(x):
        kept.append(y := np.concatenate([x, x]))
        seen.append((y.shape, type(y.shape[0]), type(y.size), len(y)))
        return y / len(x) if len(x) % 2 else -y

    for n in range(2, 9):
        assert_array_equal(f(np.ones(n)), np.full(2 * n, 1 / n if n % 2 else -1))
    assert seen == [((2 * n,), int, int, 2 * n) for n in range(2, 9)]
    assert [y.shape for y in kept] == [(2 * n,) for n in range(2, 9)]


def test_sizes_that_were_equal_by_chance_may_part(builds):
    f = flux.compile(lambda a, b: a[:, None] * b)
    for n, m in (3, 3), (4, 4), (5, 7), (9, 2), (6, 6), (2, 8):
        a, b = normal(n), normal(m)
        assert_array_equal(f(a, b), np.outer(a, b))
    assert len(builds) == 3


def test_errors_name_the_sizes_of_their_own_call(native):
    add, pick = flux.compile(lambda a, b: a + b), flux.compile(lambda x, i: x[i])
    for n in 4, 5, 6:
        add(normal(n), normal(n))
        pick(normal(n), np.array([n - 1]))
    with pytest.raises(ValueError, match=r"\(7,\).*\(8,\)"):
        add(normal(7), normal(8))
    with pytest.raises(IndexError, match="index 3 is out of bounds for an axis of size 3"):
        pick(normal(3), np.array([3]))
    call = flux.compile(lambda layer, x: layer(x))
    for n in 4, 5:
        call(flux.Dense(n, 2), normal(3, n))
    with pytest.raises(flux.ShapeError, match=r"\(..., 6\) but got \(3, 7\)"):
        call(flux.Dense(6, 2), normal(3, 7))


def test_the_usual_size_gets_its_constants_back(builds):
    f = flux.compile(lambda x: x.sum(0))
    for n in [16] * 50 + [5] + [16] * 50 + [5] + [16] * 50 + [7]:
        assert_array_equal(f(np.ones((n, 3))), [n] * 3)
    assert [bool(variables_of(graph)) for graph in builds] == [False, True, False]


def test_two_threads_run_one_function_on_sizes_of_their_own(native):
    f = flux.compile(lambda x: (x[1:] * 2).mean() * x.size)
    sizes = rng.integers(2, 5000, 1000).tolist()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda n: f(np.ones(n)), sizes)) == [2 * n for n in sizes]


@pytest.mark.slow
def test_ten_thousand_shapes_take_no_more_memory(builds):
    model = flux.Chain(flux.Dense(4, 6, np.tanh), flux.Dense(6, 4))
    opt, x = flux.setup(flux.Adam(), model), np.ones((150, 150, 4), np.float32)

    def loss(model, x):
        return flux.mse(model(x[1:]).reshape(-1, 4), x[:-1].reshape(-1, 4))

    def in_use_after(shapes):
        for n, m in shapes:
            flux.train_step(loss, model, x[:n, :m].copy(), opt)
        gc.collect()
        return sys.getallocatedblocks()

    shapes = [(n, m) for n in range(3, 150) for m in range(2, 150)]
    shapes = rng.permutation(shapes).tolist()
    before = in_use_after([(149, 148), (150, 150), *shapes[:11_000]])  # bounded caches fill
    assert in_use_after(shapes[11_000:21_000]) - before < 2000  # one object a shape would be 10,000
    assert len(builds) <= 4


@pytest.fixture
def schedules(native, monkeypatch):
    """Lists the graphs that get planned, which then run on NumPy, with no wait for a compiler."""
    graphs = []

    def build(cache, graph, device):
        graphs.append(describe(graph))
        return SimpleNamespace(run=partial(interpret, graph))

    monkeypatch.setattr(PlanCache, "build", build)
    return graphs


def image(n):
    return normal(2, 30 + n, 60 - n // 3, 2, dtype=float)


def gram(x):
    return x @ x.T + np.eye(len(x))


KERNEL = normal(3, 3, 2, 2, dtype=float)
SPREADS = {
    "a window of a large array": (
        lambda x, n: flux.softmax(flux.normalise(x[n : n + 512], -1)),
        lambda n: normal(600, 128, dtype=float),
    ),
    "pools": (lambda x, n: flux.maxpool(flux.meanpool(x, (2, 2)), (3, 3), 1, 2), image),
    "a stride": (lambda x, n: flux.conv(x, KERNEL, stride=2, padding=1), image),
    "same padding": (lambda x, n: flux.conv(x, KERNEL, stride=2, padding="same"), image),
    "diagonals": (
        lambda x, n: np.diag(np.diag(gram(x))) / np.trace(gram(x)),
        lambda n: normal(n, 3, dtype=float),
    ),
    "factors": (
        lambda x, n: np.linalg.cholesky(gram(x)) + np.linalg.slogdet(gram(x))[1],
        lambda n: normal(n, 3, dtype=float),
    ),
    "eigenvectors": (
        lambda x, n: np.linalg.eigh(gram(x) + np.diag(np.cumsum(x[:, 0] ** 2)))[1][:, -1] ** 2,
        lambda n: normal(n, 3, dtype=float),
    ),
    "singular vectors": (
        lambda x, n: np.linalg.svd(x, full_matrices=False)[0] ** 2,
        lambda n: normal(n, 3, dtype=float),
    ),
    "least squares": (
        lambda x, n: np.linalg.lstsq(x[:, :3], x[:, 3])[0],
        lambda n: normal(n, 4, dtype=float),
    ),
    "the largest three": (
        lambda x, n: x[np.argpartition(x, -3)[-3:]].sum() * np.partition(x, n // 2)[n // 2],
        lambda n: normal(n, dtype=float),
    ),
    "a transform": (
        lambda x, n: np.fft.irfft(np.fft.rfft(x) ** 2, n) / n,
        lambda n: normal(3, n, dtype=float),
    ),
    "ctc": (lambda x, n: flux.ctc_loss(x, [0, 1, 1]), lambda n: normal(n, 3, dtype=float)),
}


@pytest.mark.parametrize(("f", "make"), SPREADS.values(), ids=SPREADS)
def test_new_sizes_soon_need_no_plan(schedules, f, make):
    def both(x, n):
        value, (g,) = flux.withgradient(lambda x: np.sum(np.sin(f(x, n))), x)
        return value, g

    compiled = flux.compile(both)
    for i, n in enumerate([10, 15, 12, 19, 14, 17, 16, 11, 22, 27, 18, 21, 25, 20]):
        x, before = make(n), len(schedules)
        for got, wanted in zip(compiled(x, n), both(x, n), strict=True):
            assert_allclose(got, wanted, 1e-9, 1e-9)
        assert i < 6 or len(schedules) == before


def test_an_adaptive_pool_has_a_plan_for_sizes_that_it_divides_and_one_for_others(schedules):
    def gradient(x):
        return flux.gradient(lambda x: np.sum(flux.AdaptiveMeanPool((3,))(x) ** 2), x)[0]

    compiled = flux.compile(gradient)
    for n in np.random.default_rng(0).permutation(np.arange(6, 40)):
        x = normal(2, n, 2, dtype=float)
        assert_allclose(compiled(x), gradient(x), 1e-12)
    assert len(schedules) <= 3


def test_a_formula_that_failed_is_not_guessed_again(schedules):
    """Each guess that fails costs a plan, and would start the guessing afresh after it."""
    pool, own = flux.compile(flux.AdaptiveMeanPool((3,))), np.random.default_rng(1)
    for n in (n for n in own.integers(20, 60, 60).tolist() if n % 3):
        x = normal(2, n, 2)
        assert_allclose(pool(x), flux.AdaptiveMeanPool((3,))(x), 1e-5, 1e-6)
    assert len(schedules) <= 7


@pytest.mark.parametrize("axis", [0, 1])
def test_a_large_array_from_outside_may_change_its_size(schedules, axis):
    data, ones = normal(600, 600), np.ones(600, np.float32)
    product = flux.compile(lambda v, part: part() @ v)
    for n in range(550, 580):
        part, before = data[:n] if axis == 0 else data[:, :n], len(schedules)
        got = product(ones[: part.shape[1]], lambda: part)  # noqa: B023
        assert_allclose(got, part.sum(1), atol=1e-3)
        assert n < 562 or len(schedules) == before


def test_batches_sorted_by_length_earn_few_plans_of_their_own(schedules):
    total = flux.compile(lambda x: np.sum(x * x))
    for n in np.repeat(np.arange(2, 12), 100):
        assert total(np.ones(n)) == n
    assert len(schedules) <= 4


def test_a_vmap_of_small_steps_reads_its_inputs_at_any_place(builds):
    def f(x, picks, start):
        return flux.vmap(lambda rows, i: flux.softmax(rows[i] * rows[-1]))(x[start:][:8], picks)

    compiled = flux.compile(f)
    for start, length in [(1, 4), (3, 7), (2, 9), (7, 5), (9, 30), (5, 12)]:
        args = normal(20, length, 3), rng.integers(length, size=8), start
        assert_allclose(compiled(*args), f(*args), 1e-5)
    assert len(builds) == 2 and "for each example" in describe(builds[-1])[0][0]
    with pytest.raises(IndexError, match="size 6"):
        compiled(normal(20, 6, 3), np.full(8, 6), 4)
