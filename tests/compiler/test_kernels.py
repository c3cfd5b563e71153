"""What generated kernels compute, how they are fused, and where their memory lies."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
from support.kernel_checks import (
    SPECIALS,
    assert_identical,
    check_bad_indices,
    check_elementary_functions,
    normal,
)

import flux
from flux.backends.cpu import loops, schedule
from flux.compiler.program import ALIGNMENT, Home, Storage, plan_memory
from flux.optim.rules import Rule

pytestmark = pytest.mark.usefixtures("native")


# Accuracy


def test_float32_exp_log_and_tanh_are_right_to_the_last_digits():
    check_elementary_functions()


@pytest.mark.parametrize(("shape", "axis"), [((2**22,), 0), ((2**20, 3), 0), ((3, 2**20), 1)])
def test_a_long_float32_sum_stays_accurate(shape, axis):
    x = np.full(shape, 0.1, np.float32)
    got = flux.compile(lambda x: x.sum(axis))(x)
    assert_identical(got, x.sum(axis, np.float64).astype(np.float32))


@pytest.mark.parametrize(("shape", "axis"), [((2**22,), 0), ((2**20, 3), 0), ((3, 2**15), 1)])
def test_a_long_float64_sum_stays_accurate_and_keeps_an_infinity(shape, axis):
    x, total = np.full(shape, 0.1), flux.compile(lambda x: x.sum(axis))
    np.testing.assert_allclose(total(x), 0.1 * shape[axis], rtol=8 * np.finfo(float).eps)
    x.flat[0] = -np.inf
    assert np.ravel(total(x))[0] == -np.inf


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_constants_and_nan_act_exactly_as_in_numpy(dtype):
    def f(x):
        numbers = 0.1, 1 / 3, 1e-50, np.inf, -np.inf, np.nan, 2**24 + 1
        ufuncs = np.add, np.multiply, np.divide, np.maximum, np.minimum, np.equal
        results = [g(*pair) for g in ufuncs for c in numbers for pair in [(x, c), (c, x)]]
        return [*results, flux.relu(x), x.max(), x.min(), x.argmax(), x * 0.1 + 0.7]

    x = np.concatenate([normal(37), SPECIALS, [0.1]]).astype(dtype)
    with np.errstate(all="ignore"):
        for got, want in zip(flux.compile(f)(x), f(x), strict=True):
            assert_identical(got, want)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
def test_integers_wrap_as_in_numpy(dtype):
    def f(x):
        return x + x, x * x, -x, x - x[::-1], x + 1 > x, x.max(), x.min(), x.sum(dtype=dtype)

    x = np.array([np.iinfo(dtype).min, 0, 1, np.iinfo(dtype).max], dtype)
    for got, want in zip(flux.compile(f)(x), f(x), strict=True):
        assert_identical(got, want)


def test_any_byte_but_zero_is_true():
    flags = np.array([0, 1, 2, 255], np.uint8).view(bool)
    totals = flux.compile(lambda x, i: (x.sum(), x[i].sum()))(flags, np.arange(4))
    assert totals == (3, 3)


def test_a_ragged_fold_takes_each_element_once_and_in_one_order(monkeypatch):
    def f(table, rows, mask):
        x = np.where(mask, table[rows] * 3, 0)
        folds = x.sum(1), (x - 20).max(1), np.sum(x.astype(int), 1)
        return *folds, np.where(mask, np.ones((40, 9), np.float32) @ table, 0)

    any_size = flux.compile(f)
    for n in 37, 5, 16, 47:
        args = normal(9, n), np.arange(40) % 9, normal(40, n) > -1
        found = any_size(*args)
        for got, want in zip(found, f(*args), strict=True):
            np.testing.assert_allclose(got, want, 1e-5, 1e-5)
    one_size = flux.compile(f)(*args)
    monkeypatch.setattr(loops, "may_repeat", lambda kernel: False)  # as when it writes in place
    monkeypatch.setattr(schedule, "_render", schedule._render.__wrapped__)
    for got, *others in zip(found, one_size, flux.compile(f)(*args), strict=True):
        for other in others:
            assert_identical(got, other)


def test_a_short_fold_keeps_its_accumulators_aligned():
    """GCC 12 crashed here on AVX-512, with its accumulators in the red zone."""

    def f(x, y, mask):
        a = x * 0.5
        b = 1 / a
        c = y * x[::-1]
        d = c * b
        return a, b, c, d, np.where(mask, d, 0).sum(1)

    for width in 6, 10, 12:
        x = np.ones((2, 3, width))
        args = x, np.ones(()), x > 0
        for got, want in zip(flux.compile(f)(*args), f(*args), strict=True):
            assert_identical(got, want)


# Indices


def test_a_bad_index_is_named_and_never_followed():
    check_bad_indices()


def test_a_bad_index_is_found_by_whichever_task_meets_it():
    look_up, table = flux.compile(lambda table, i: table[i]), normal(5)
    for place in 0, 150_000, 300_006:
        indices = np.zeros(300_007, np.int32)
        indices[place] = 2**31 - 1
        with pytest.raises(IndexError, match="2147483647"):
            look_up(table, indices)


def test_no_index_fits_an_empty_table():
    with pytest.raises(IndexError, match="size 0"):
        flux.compile(lambda table, i: table[i])(normal(0, 3), np.array([0]))


def test_a_scatter_shared_among_tasks_counts_every_repeat():
    indices = np.random.default_rng(0).integers(7, size=5003)
    count = flux.compile(lambda table, i: flux.gradient(lambda t: t[i].sum(), table)[0])
    got = count(normal(7, 131), indices)
    assert_identical(got, np.repeat(np.float32(np.bincount(indices))[:, None], 131, axis=1))


# Fusion


def kernel_names(f, *args):
    return [kernel.name for kernel in flux.explain(f, *args).kernels]


def test_an_elementwise_chain_is_one_kernel():
    names = kernel_names(lambda x, b: np.tanh(x * 2 + b) - x, normal(8, 5), normal(5))
    assert names == ["multiply, add, tanh, subtract over (8, 5)"]


def test_a_chain_fuses_into_the_fold_that_it_feeds():
    names = kernel_names(lambda x, y: np.sum((x - y) ** 2), normal(8, 5), normal(8, 5))
    assert names == ["subtract, square, sum over (8, 5)"]


def test_bias_and_relu_finish_the_product():
    names = kernel_names(flux.Dense(5, 3, flux.relu), normal(8, 5))
    assert names == ["matmul, add, relu over (8, 3)"]


def test_views_cost_no_kernel():
    names = kernel_names(lambda x: -x.reshape(5, 8).T[::-2, None, 1:], normal(8, 5))
    assert names == ["negative over (4, 1, 4)"]


def test_no_kernel_fills_an_empty_array():
    assert not any("(0, 3)" in name for name in kernel_names(np.ones_like, normal(0, 3)))


def test_a_long_chain_is_cut_into_kernels_that_repeat():
    def f(x):
        for _ in range(1000):
            x = x * 0.999 + 0.001
        return x

    kernels = flux.explain(f, normal(5)).kernels
    assert len({kernel.source for kernel in kernels}) <= 2 < len(kernels)
    assert_identical(flux.compile(f)(normal(5)), f(normal(5)))


# Memory


def test_a_chain_of_temporaries_takes_turns_in_two_places():
    chain = [Storage(Home.TEMPORARY, nbytes=1024) for _ in range(100)]
    offsets, size = plan_memory([list(pair) for pair in itertools.pairwise(chain)])
    assert (set(offsets.values()), size) == ({0, 1024}, 2048)


@pytest.mark.parametrize("longest_life", [3, 40, 900])
def test_temporaries_that_live_at_once_never_overlap(longest_life):
    rng = np.random.default_rng(0)
    lives = {
        Storage(Home.TEMPORARY, nbytes=int(rng.integers(300))): (i, i + rng.integers(longest_life))
        for i in range(600)
    }
    uses = [[] for _ in range(600 + longest_life)]
    for storage, life in lives.items():
        for step in life:
            uses[step].append(storage)
    offsets, size = plan_memory(uses)
    assert all(at % ALIGNMENT == 0 and at + s.nbytes <= size for s, at in offsets.items())
    for a, b in itertools.combinations(lives, 2):
        if lives[b][0] <= lives[a][1]:
            assert offsets[a] + a.nbytes <= offsets[b] or offsets[b] + b.nbytes <= offsets[a]


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_write_reads_the_old_values_of_other_written_arrays(dtype):
    def step(model, opt):
        a, b, c = model
        flux.update(opt, model, [b + c.T, a * 2, c.T - a])

    model = [normal(3, 40, 40, dtype=dtype)[i].copy() for i in range(3)]
    twin = [x.copy() for x in model]
    flux.compile(step)(model, flux.setup(flux.Descent(0.5), model))
    step(twin, flux.setup(flux.Descent(0.5), twin))
    assert_identical(np.array(model), np.array(twin))


@dataclass(eq=False)
class Shuffle(Rule):
    """Steps each element by another element of the same parameter."""

    def apply(self, slots, x, g, t):
        return slots, x[np.arange(len(x))[::-1]]


def test_a_write_that_gathers_from_its_own_target_reads_the_old_values(staged):
    model, before = [normal(100)], normal(100)
    opt = flux.setup(Shuffle(), model)
    staged(lambda model: flux.update(opt, model, [np.zeros_like(model[0])]))(model)
    assert_identical(model[0], before - before[::-1])


@pytest.mark.parametrize(
    ("head", "loss"),
    [
        (flux.softmax, flux.crossentropy),
        (flux.softmax, flux.focal_loss),
        (flux.identity, flux.logitcrossentropy),
        (flux.sigmoid, flux.binarycrossentropy),
    ],
)
def test_a_classifiers_whole_step_is_kernels_with_no_call_of_numpy(head, loss):
    model = flux.Chain(flux.Conv((2,), 1, 2, flux.relu), flux.MaxPool(2), flux.flatten)
    model = flux.Chain(*model, flux.Dropout(0.1), flux.Dense(4, 3), head)
    opt, x, y = flux.setup(flux.Adam(), model), normal(4, 5, 1), flux.onehotbatch([0] * 4, range(3))
    plan = flux.explain(flux.train_step, lambda m, x, y: loss(m(x), y), model, (x, y), opt)
    assert plan.kernels and plan.library_calls == ()
