"""What the body of a scan may do, and the errors for what it may not."""

import weakref
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.loops import operands, python_scan, recurrent
from support.memory import warm_peak_bytes
from support.optimising import native_from

import flux
from flux.system.garbage import without_collections

X = np.linspace(0.1, 0.6, 6, dtype=np.float32).reshape(3, 2)


def repeated(f, x, length=3, scan=flux.scan):
    return scan(lambda x, _: (f(x), None), x, length=length)[0]


def test_its_python_runs_once_in_every_call(staged):
    calls = []
    gradient = staged(
        partial(flux.gradient, lambda x: repeated(lambda x: calls.append(1) or 2 * x, x, 9).sum())
    )
    for count in 1, 2:
        assert_array_equal(gradient(X)[0], np.full_like(X, 512))
        assert len(calls) == count


def test_no_laps_give_the_carry_and_empty_stacks(staged):
    def run(x):
        last, ys = flux.scan(lambda c, row: (c * row, {"y": c[0] > 0}), x, np.ones((0, 2), "f"))
        return last.sum(), last, ys["y"]

    (_, last, ys), (grad,) = staged(partial(flux.withgradient, run))(X)
    assert_array_equal(last, X)
    assert (ys.shape, ys.dtype) == ((0, 2), bool)
    assert_array_equal(grad, np.ones_like(X))


def test_python_numbers_promote_as_in_a_python_loop(staged):
    def lap(carry, row):
        total, time, count = carry
        return (total + np.sum(row * time), time + 0.5, count + 1), (row * count, 1.5)

    (total, time, count), (rows, halves) = staged(lambda x: flux.scan(lap, (0, 0, 0), x))(X)
    assert_allclose(total, np.sum(X.T * np.float32([0, 0.5, 1])), strict=True)
    assert_array_equal(rows, X * np.float32([[0], [1], [2]]), strict=True)
    assert (time, count, count.dtype, [*halves]) == (1.5, 3, np.int64, [1.5] * 3)


def test_a_write_into_the_carry_leaves_the_first_one_alone(staged):
    def lap(table, i):
        table[i] = table[i - 1] + 1
        return table, None

    first = np.zeros((4, 2))
    assert staged(lambda x: flux.scan(lap, x, range(4))[0])(first)[:, 0].tolist() == [
        1,
        2,
        3,
        4,
    ]
    assert not first.any()


def test_a_closed_over_array_counts_as_it_was_when_used():
    def lap(x):
        offset[:] = 1
        x = x + offset
        offset[:] = 10
        return x + offset

    offset = np.zeros(2)
    assert repeated(lap, np.zeros(2)).tolist() == [33, 33]


def test_a_model_may_be_carried_or_scanned_and_keeps_its_ties():
    weight = flux.glorot_uniform(2, 2)
    model = flux.Chain(flux.Dense(weight, False, np.tanh), flux.Dense(weight))

    def adapted(scan, model, x):
        def lap(model, row):
            loss, (grads,) = flux.withgradient(lambda model: np.sum(model(row) ** 2), model)
            return flux.fmap(lambda p, g: p - 0.1 * g, model, grads), loss

        return np.sum(scan(lap, model, x)[0](x))

    def by_hand(lap, model, x):
        for row in x:
            model, _ = lap(model, row)
        return model, None

    found = flux.gradient(partial(adapted, flux.scan), model, X)
    wanted = flux.gradient(partial(adapted, by_hand), model, X)
    for ours, theirs in zip(flux.params(found), flux.params(wanted), strict=True):
        assert_allclose(ours, theirs, rtol=1e-4)
    stack = flux.fmap(lambda p: np.stack([p, 2 * p]), model[1])
    deep = flux.scan(lambda x, layer: (layer(x), None), X, stack)[0]
    assert_allclose(deep, X @ weight @ (2 * weight), rtol=1e-5)


def test_one_hot_rows_and_a_loss_that_finds_its_logits():
    logits, labels = 500 * operands(dtype=np.float32)[2], np.arange(21).reshape(7, 3) % 5

    def loss(scan, logits):
        def lap(total, row):
            return total + flux.crossentropy(flux.softmax(row[0]), row[1]), None

        return scan(lap, 0.0, (logits, flux.onehotbatch(labels, range(5))))[0]

    found, wanted = (flux.withgradient(partial(loss, s), logits) for s in (flux.scan, python_scan))
    assert_allclose(found[0], wanted[0], rtol=1e-6)
    assert_allclose(found[1], wanted[1], atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float16, np.complex128])
def test_other_dtypes(dtype, staged):
    def loss(scan, *args):
        return np.abs(recurrent(scan, *args))

    args = [(x * (1 + 0.3j) if dtype is np.complex128 else x).astype(dtype) for x in operands(3)]
    found = staged(partial(flux.gradient, partial(loss, flux.scan)))(*args)
    for ours, theirs in zip(found, flux.gradient(partial(loss, python_scan), *args), strict=True):
        assert_allclose(
            ours, theirs, atol=30 * np.finfo(dtype).eps * abs(theirs).max(), strict=True
        )


def test_random_numbers_differ_on_each_lap_and_are_the_same_when_compiled(native):
    flux.trainmode(dropout := flux.Dropout(0.5))

    def draws(x, checkpoint=False):
        def inner(c, _):
            return c, (dropout(c), dropout(x), flux.randn32(64) + c)

        def outer(c, _):
            return flux.scan(inner, c, length=3)

        flux.seed(3)
        return np.stack(flux.scan(outer, x, length=6, checkpoint=checkpoint)[1])

    x = flux.ones32(64)
    eager = draws(x)
    assert len(np.unique(eager.reshape(-1, 64), axis=0)) == 3 * 6 * 3
    assert_array_equal(flux.compile(draws)(x), eager)
    (grad,) = flux.gradient(lambda x: draws(x, checkpoint=True)[:2].sum(), x)
    assert_array_equal(grad, eager[:2].sum((0, 1, 2)))
    assert len(np.unique(flux.vmap(draws)(np.stack([x, x])).reshape(-1, 64), axis=0)) == 108


@pytest.mark.parametrize("laps", [4, 4000], ids=["short", "long"])
def test_a_check_raises_its_own_error_even_if_nothing_reads_its_result(laps, staged):
    def run(table, indices):
        return flux.scan(lambda c, i: (c, flux.gather(table, i)), table[0], indices)[0]

    indices = np.arange(laps) % 3
    indices[-2] = 7
    with pytest.raises(IndexError, match="Index 7 is out of range"):
        staged(run)(X, indices)


def test_numpy_is_called_on_each_lap_for_what_has_no_kernel(staged):
    def run(a, scan=flux.scan):
        return repeated(lambda a: np.linalg.inv(a) + a @ a, a, scan=scan)

    a = np.eye(2) + X[:2]
    assert_allclose(staged(run)(a), run(a, python_scan))
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        staged(run)(np.ones((2, 2)))


def test_a_value_may_be_read_before_and_after_inside_a_gradient(staged):
    def loss(scan, w, h, xs):
        first = recurrent(scan, w, h, xs)
        return first * recurrent(scan, w * first.item() / 100, h, xs)

    found = staged(partial(flux.gradient, partial(loss, flux.scan)))(*operands())
    for ours, theirs in zip(
        found, flux.gradient(partial(loss, python_scan), *operands()), strict=True
    ):
        assert_allclose(ours, theirs)


@flux.custom_gradient
def cubed(x):
    return x**3, lambda g: 2 * g * x


def test_rules_of_ones_own(staged):
    def loss(scan, x):
        clipped = partial(flux.hook, lambda g: np.clip(g, -0.7, 0.7))
        return repeated(lambda x: cubed(clipped(x)) + 0.5, x, scan=scan).sum()

    for transform in (
        lambda f: partial(flux.gradient, f),
        lambda f: flux.vmap(partial(flux.gradient, f)),
        lambda f: lambda x: flux.jvp(f, x, x)[1],
    ):
        found = staged(transform(partial(loss, flux.scan)))(X)
        assert_allclose(found, transform(partial(loss, python_scan))(X), rtol=1e-5)
    with pytest.raises(flux.LostGradientError, match="no second derivative"):
        flux.hessian(partial(loss, flux.scan), X)


def test_debug_nans_sees_inside():
    with flux.debug_nans(), pytest.raises(flux.NonFiniteError, match="log made a NaN"):
        flux.gradient(lambda x: repeated(np.log, x).sum(), X)


def test_a_checkpoint_keeps_about_the_square_root_of_the_laps(monkeypatch):
    monkeypatch.setattr("flux.jit.eager_loops._MANY_CALLS", np.inf)  # NumPy's memory can be seen

    def loss(checkpoint, w, x):
        lap = lambda x, _: (np.tanh(x @ w), None)  # noqa: E731
        return flux.scan(lap, x, length=400, checkpoint=checkpoint)[0].sum()

    w, x = np.eye(32), np.ones((32, 32))
    whole, rooted = (warm_peak_bytes(flux.gradient, partial(loss, c), w, x) for c in (False, True))
    assert whole > 400 * x.nbytes and rooted < 8 * 20 * x.nbytes
    assert warm_peak_bytes(flux.jvp, partial(loss, False, w), x, x) < 30 * x.nbytes


def test_an_eager_native_loop_frees_its_operands_with_no_collection(native):
    xs = np.ones((400, 32))
    watched = weakref.ref(xs)
    with native_from(0), without_collections():
        flux.scan(lambda total, x: (total + x, None), np.zeros(32), xs)
        del xs
        assert watched() is None


def test_a_plan_has_the_body_once_and_the_weights_product_after_the_loop():
    gradient = partial(flux.gradient, partial(recurrent, flux.scan))
    lines = repr(flux.explain(gradient, *operands(1000))).splitlines()
    last_end = max(i for i, line in enumerate(lines) if "end of the loop" in line)
    assert len(lines) < 24 and sum("loop of 1000 laps" in line for line in lines) == 2
    assert [i > last_end for i, line in enumerate(lines) if "matmul" in line] == [
        False,
        False,
        True,
    ]


def test_a_profile_counts_the_work_of_every_lap(native):
    kernels = flux.profile(partial(recurrent, flux.scan), *operands(10, width=32)).kernels
    assert [k.flops for k in kernels if k.name.startswith("loop of 10")] == [10 * 2 * 3 * 32 * 32]


READS = [bool, float, np.asarray, lambda x: x.item(), lambda x: X[x.astype(int)]]


@pytest.mark.parametrize("read", READS)
def test_reading_a_value_is_refused(read, staged):
    with pytest.raises(TypeError, match="this array has a value for each lap"):
        staged(partial(repeated, lambda x: [read(x.sum()), x][1]))(X)


def test_an_array_may_not_leave_by_another_way():
    kept = []
    repeated(lambda x: kept.append(x) or x, X)
    with pytest.raises(TypeError, match="a scan that has ended"):
        kept[0] + 1


def test_a_buffer_may_be_read_and_not_written(staged):
    norm, count = flux.BatchNorm(2), flux.Buffer(np.zeros(1))
    assert_allclose(staged(repeated)(norm, X), norm(norm(norm(X))), rtol=1e-6)
    with pytest.raises(TypeError, match="may not write to a Buffer"):
        staged(partial(flux.gradient, lambda norm, x: repeated(norm, x).sum()))(norm, X)
    with pytest.raises(TypeError, match="may not write to a Buffer"):
        repeated(lambda x: setattr(count, "value", count.value + 1) or x, X)
    with pytest.raises(ValueError, match="may not write to a Buffer"):
        repeated(lambda x: count.value.fill(1) or x, X)
    assert not count.value.any()


def test_a_generator_may_not_draw_once_for_all_laps():
    rng = np.random.default_rng(0)
    with pytest.raises(TypeError, match="a generator drew once"):
        repeated(lambda x: x + rng.random(2, np.float32), X)


@pytest.mark.parametrize(
    ("f", "options", "error", "complaint"),
    [
        (lambda c, _: (c[1:], None), {}, flux.ShapeError, r"carry starts with \(3, 2\).*\(2, 2\)"),
        (lambda c, _: (c * np.ones(2), None), {}, TypeError, "starts as float32.*returns float64"),
        (lambda c, _: ((c, c), None), {}, TypeError, r"structure.*carry\[0\], carry\[1\]"),
        (lambda c, _: c, {}, TypeError, r"must return a pair \(carry, y\)"),
        (None, {}, TypeError, "takes a function"),
        (max, {"length": None}, TypeError, "needs arrays in xs, or else a length"),
        (max, {"length": -1}, ValueError, "at least 0"),
        (max, {"xs": (X, X[:2])}, flux.ShapeError, r"xs\[1\] has shape \(2, 2\)"),
        (max, {"xs": [1.0, 2.0]}, flux.ShapeError, r"xs\[0\] is one number"),
    ],
)
def test_a_mistake_is_named(f, options, error, complaint):
    with pytest.raises(error, match=complaint):
        flux.scan(f, X, **{"length": 3} | options)


@pytest.mark.parametrize("key", [lambda i: i, lambda i: (slice(None), i), lambda i: 3])
def test_a_write_into_the_carry_costs_what_it_writes(key, native):
    def lap(table, i):
        table[key(i)] = np.cos(i) + np.arange(8)
        return table, table[i]

    def run(table, scan=flux.scan):
        return scan(lap, table, np.arange(8))

    table = flux.randn32(8, 8)
    assert_allclose(flux.compile(run)(table), run(table, python_scan), rtol=1e-6)
    inside = repr(flux.explain(run, table)).split("loop")[1]
    assert "(8, 8)" not in inside and "NumPy" not in inside


def test_the_loop_reads_its_arrays_as_the_body_left_them(staged):
    def total(x):
        def lap(total, row):
            x[0] = 3
            return total + row, None

        return flux.scan(lap, x[0], x)[0]

    wanted = 6 + X[1:].sum(axis=0)
    assert_allclose(staged(total)(X.copy()), wanted, rtol=1e-6)
    value, (grad,) = staged(partial(flux.withgradient, lambda x: total(1 * x).sum()))(X)
    assert_allclose(value, wanted.sum(), rtol=1e-6)
    assert_array_equal(grad, [[0, 0], [1, 1], [1, 1]])
