"""Writes are seen through views and aliases as in NumPy, or they raise."""

from functools import partial

import numpy as np
import pytest
from support import aliasing_programs
from support.directions import assert_directions_agree

import flux
from flux.compiler.interpreter import interpret
from flux.errors import LostGradientError
from flux.jit import plan_cache

X = np.array([[0.3, 0.7, 0.5], [0.8, 0.1, 0.4]])
PROGRAMS = []


def program(f):
    PROGRAMS.append(f)
    return f


@program
def an_alias_sees_a_write(x):
    alias, same = x, np.asarray(x, like=x)
    x[0] = x[1] ** 2
    return alias, same


@program
def earlier_results_and_copies_keep_their_values(x):
    kept = x * x, x.copy(), x[0, 0], x[[0]], x.flatten(), x.astype(x.dtype), np.take(x, 0, 0)
    x[0] = 5
    return kept


@program
def views_see_a_write_to_their_parent(x):
    views = x[0], x.T, x[:, ::-1][1:], x.ravel(), np.broadcast_to(x, (2, 2, 3)), *np.split(x, 2)
    x *= x
    return views


@program
def a_write_to_a_view_reaches_its_parent_and_siblings(x):
    column, flat = x[:, 1], x.reshape(-1)
    x.T[1:][0][::-1] = x[0, :2] * 3
    flat[[0, 4]] *= 2
    return x, column, flat


@program
def a_reshape_that_must_copy_is_no_view(x):
    copies = x.T.reshape(-1), x[:, :2].ravel(), np.broadcast_to(x, (2, 2, 3)).reshape(-1)
    copies[0][0] = 9
    x[0] = 7
    return x, *copies


@program
def the_layout_survives_copies_and_writes(x):
    arrays = [np.copy(x.T), x.T * 2, np.zeros_like(x.T), np.take(x, [0, 1], 1)]
    for a in arrays:
        a[[0]] = x[0, 0]
        a.reshape(-1)[1] = 9
        a.T.reshape(-1)[2] = 8
    return arrays


@program
def overlapping_slices_are_read_before_they_are_written(x):
    x[:, 1:] += x[:, :-1]
    x[0, 0], x[1, 0] = x[1, 0], x[0, 0]
    return (x,)


@program
def rows_from_a_loop_are_views(x):
    for row in x:
        row /= row.sum()
    return (x,)


@program
def every_operator_works_in_place(x):
    alias = x
    x += x[0]
    x -= 0.1
    x *= x
    x /= x[:, :1] + 1
    x **= 2
    x @= x.T @ x
    x %= 0.37
    np.exp(x, out=x)
    x[0] //= 0.25
    return (alias,)


@program
def a_scalar_is_never_changed(x):
    total = first = x[0] @ x[1]
    boxed = first[None]
    total += x.sum()
    boxed[0] = 3
    return total, first, boxed


@program
def an_array_with_no_axes_is_changed(x):
    cell, total = x[0, 0, ...], np.zeros_like(x[0, 0])
    alias = total
    cell += x[1, 1]
    cell.ravel()[0] *= 2
    total += cell
    return x, alias


@program
def a_row_at_a_computed_position_is_a_view(x):
    best = np.argmax(x[:, 0])
    row, element = x[best], x[best, best]
    row[0] = x[0, 0] ** 2
    x[:, 1] = 4
    return x, row, element


@program
def the_parts_of_a_complex_array_are_views(x):
    z = x * (1 + 2j)
    real = z.real
    z.imag[0] = x[1]
    z *= z
    real[1] *= 2
    return z, real


@program
def an_array_is_filled_step_by_step(x):
    out = np.zeros((3, 3), like=x)
    for t in range(2):
        out[t + 1] = np.tanh(out[t] + x[t])
    out[out > 0.7] = x[0, 0]
    return (out,)


@program
def a_write_replaces_the_logits_of_a_softmax(x):
    p = flux.softmax(x)
    p[0][:] = flux.softmax(2 * x[1])
    return (flux.crossentropy(p, np.array([0, 1])),)


@program
def the_conjugate_of_a_real_array_is_itself(x):
    same, new = x.conj(), np.conj(x)
    x *= 3
    return same, new


@program
def any_function_writes_to_out(x):
    row, total = x[0], np.zeros((), like=x)
    assert np.cumsum(x, 1, out=x) is x
    np.median(x, 0, out=x[1])
    np.dot(x[1], np.outer(x[0], x[1]), row)
    np.concatenate([x[1, 1:], x[0, :1]], out=x[1])
    np.einsum("ij,ij->j", x, x, out=row)
    np.add.accumulate(x, out=x)
    np.clip(x, 0, 2, out=x, where=X > 0.45)
    x.mean(None, None, total)
    return x, row, total


@program
def a_dense_copy_of_a_reversed_array_stays_dense(x):
    y = np.ascontiguousarray(x[::-1, ::-1], like=x)
    y *= 2
    y.ravel()[0] = 0
    return x, y


@pytest.mark.parametrize("f", PROGRAMS)
def test_a_tracked_program_gives_numpys_values_and_their_derivatives(f):
    for a, b in zip(flux.pullback(f, X)[0], f(X.copy()), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-13, strict=True)
    assert flux.gradcheck(lambda x: [y * y for y in f(x)], X, order=2)
    assert_directions_agree(f, X)


@pytest.mark.usefixtures("native")
@pytest.mark.parametrize("is_tracked", [False, True])
def test_recorded_programs_give_numpys_values(is_tracked):
    def run(x):
        return [flux.pullback(f, x)[0] if is_tracked else f(x.copy()) for f in PROGRAMS]

    for f, found in zip(PROGRAMS, flux.compile(run)(X), strict=True):
        for a, b in zip(found, f(X.copy()), strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-13, strict=True, err_msg=f.__name__)


def test_a_write_to_a_tracked_argument_leaves_the_callers_array_alone():
    def f(x):
        x[0] = 0
        return np.sum(x)

    x = np.ones(3)
    assert flux.gradient(f, x)[0].tolist() == [0, 1, 1]
    assert x.tolist() == [1, 1, 1]


@pytest.mark.usefixtures("native")
def test_numpys_own_code_cannot_write_into_a_recorded_array():
    x = np.ones(3)
    with pytest.raises(ValueError, match="read-only"):
        flux.compile(lambda x: np.copyto(np.asarray(x), 0))(x)
    assert x.tolist() == [1, 1, 1]


def test_a_write_in_an_inner_gradient_keeps_the_outer_one():
    def outer(x):
        total = x * 1

        def inner(y):
            total[0] = total[0] * y
            return total.sum()

        return flux.gradient(inner, 3.0)[0] + total.sum()

    assert flux.gradient(outer, np.ones(2))[0].tolist() == [4, 1]


@pytest.mark.parametrize(
    ("error", "message", "write"),
    [
        (ValueError, "read-only", lambda x: np.broadcast_to(x, (2, 2, 3)).fill(0)),
        (ValueError, "shape", lambda x: x[0].__iadd__(x)),
        (TypeError, "complex", lambda x: x.__imul__(1j)),
        (LostGradientError, "plain array", lambda x: np.median(x, 0, out=np.zeros(3))),
        (ValueError, "out= has shape", lambda x: np.sum(x, out=x[0])),
    ],
)
def test_a_write_that_cannot_be_done_raises(error, message, write, staged):
    with pytest.raises(error, match=message):
        staged(lambda x: flux.pullback(write, x))(X)


def test_working_in_place_keeps_the_dtype(staged):
    def f(x):
        x += X
        x[0] = X[1]
        return x

    found = staged(lambda x: flux.pullback(f, x)[0])(np.float32(X))
    np.testing.assert_array_equal(found, f(np.float32(X)), strict=True)


@pytest.mark.usefixtures("native")
@pytest.mark.parametrize(
    "export", [np.asarray, lambda y: y.view(float), lambda y: np.asarray(y.T)[0]]
)
def test_a_plain_view_of_a_recorded_array_is_never_left_stale(export):
    def f(x, keep):
        y = x + 1
        view = keep(export(y))
        y[0] = 0
        return view

    with pytest.raises(ValueError, match=r"\.copy\(\)"):
        flux.compile(f)(X, lambda view: view)
    np.testing.assert_array_equal(flux.compile(f)(X, np.copy), export(X + 1))


@pytest.mark.usefixtures("native")
def test_out_reaches_the_argument_of_a_compiled_function():
    x = np.array([1.0, 2.0, 3.0])
    assert flux.compile(lambda x: np.cumsum(x, out=x))(x) is x
    flux.compile(lambda x: np.add(x, x, out=x, casting="no"))(x)  # which is left to NumPy
    assert x.tolist() == [2, 6, 12]


def test_an_alias_with_no_axes_sees_a_write(staged):
    def f(x):
        v = x
        x *= 3
        return v * 1

    assert staged(lambda x: flux.withgradient(f, x))(np.array(2.0)) == (6, (3,))


def test_a_write_to_one_part_of_a_complex_array_leaves_the_other(staged):
    def f(x):
        z = x + 1j
        z.imag[:] = np.inf, -np.inf, np.nan
        z.real[0] = 5
        return z.real.copy(), z.imag.copy()

    np.testing.assert_array_equal(staged(lambda x: flux.pullback(f, x)[0])(X), f(X))


def test_a_returned_view_shares_its_memory(staged):
    x = X.copy()
    row, one, y, turned = staged(lambda x: (x[0], x[1, 1, ...], y := x * 1, y.T))(x)
    row[:], one[...], y[1] = 1, 2, 3
    assert x.tolist() == [[1, 1, 1], [0.8, 2, 0.4]]
    assert turned[:, 1].tolist() == [3, 3, 3]
    _, flat = staged(lambda x: (np.lib.stride_tricks.sliding_window_view(x, 1, 0), x.ravel()))(
        x[:, ::2]
    )
    assert not np.shares_memory(flat, x)


TRACED = {
    "tracked": lambda f, x: flux.pullback(f, x)[0],
    "compiled": lambda f, x: flux.compile(f)(x),
}


@pytest.mark.usefixtures("native")
@pytest.mark.parametrize("run", TRACED.values(), ids=TRACED)
def test_a_write_through_a_reshape_never_guesses(run):
    def f(x, prepare, keep=lambda y, flat: y):
        y = prepare(x)
        flat = y.reshape(-1)
        flat[:2] = 0
        return keep(y, flat)

    for unknown in (
        lambda x: np.delete(x.T, 0, 0),
        lambda x: np.pad(x.T, 1) * 2,
        lambda x: np.sin(np.lib.stride_tricks.sliding_window_view(x.T, 2, 1)),
    ):
        with pytest.raises(ValueError, match=r"NumPy's (delete|pad|sliding\w+) gives.*\.copy\(\)"):
            run(partial(f, prepare=unknown), X)
        for g in (
            partial(f, prepare=unknown, keep=lambda y, flat: flat),  # the same for view or copy
            partial(f, prepare=lambda x, unknown=unknown: unknown(x).copy()),
        ):
            np.testing.assert_array_equal(run(g, X), g(X))
    for known in lambda x: np.delete(x, 0, 1), lambda x: np.delete(x, [], 1), lambda x: x.T * 2:
        np.testing.assert_array_equal(run(partial(f, prepare=known), X), f(X, known))


@pytest.mark.parametrize("make", [np.zeros_like, np.copy, lambda x: x * 2])
def test_an_array_made_from_the_batch_takes_no_tracked_value(make, compiled, staged):
    def loss(model, x, start):
        y = model(x)
        out = start(x, y)
        out[0] = y[0]
        return out[0].sum()

    model = flux.Scale(3)
    opt = flux.setup(flux.Descent(1), model)
    bad = partial(loss, start=lambda x, y: make(x))
    with pytest.raises(LostGradientError, match="like=x"):
        flux.train_step(bad, model, X, opt, compile=compiled)
    with pytest.raises(LostGradientError, match="like=x"):
        staged(lambda m, x: flux.gradient(lambda m: bad(m, x), m))(model, X)
    flux.train_step(partial(loss, start=lambda x, y: make(y)), model, X, opt, compile=compiled)
    assert model.bias.tolist() == [-1, -1, -1]


@pytest.mark.parametrize(
    ("check", "count"),
    [
        (aliasing_programs.check_gradient, 400),
        (aliasing_programs.check_tangent, 150),
        (aliasing_programs.check_compiled, 30),
        (aliasing_programs.check_compiled_gradient, 10),
    ],
)
def test_random_programs_of_views_and_writes_agree_with_numpy(native, check, count):
    refused = [
        aliasing_programs.is_refused(check, aliasing_programs.random_program(seed))
        for seed in range(count)
    ]
    assert sum(refused) <= 0.04 * count


@pytest.mark.parametrize(
    "check", [aliasing_programs.check_compiled, aliasing_programs.check_compiled_gradient]
)
def test_more_of_them_agree_when_their_plans_run_on_numpy(native, monkeypatch, check):
    monkeypatch.setattr(plan_cache.PlanCache, "build", lambda cache, graph, device: None)
    monkeypatch.setattr(plan_cache, "interpret", interpret)
    refused = [
        aliasing_programs.is_refused(check, aliasing_programs.random_program(seed))
        for seed in range(150)
    ]
    assert sum(refused) <= 0.04 * 150


MADE_LIKE = {
    "array": lambda x, w: np.array(x, like=w),
    "asarray": lambda x, w: np.asarray(x, like=w),
    "ascontiguousarray": lambda x, w: np.ascontiguousarray(x, like=w),
    "entries": lambda x, w: np.array([x[0], x[1]], like=w),
    "full": lambda x, w: np.full(2, x[1], like=w),
    "full_like": lambda x, w: np.full_like(w, x[1]),
    "one-hot": lambda x, w: np.array(flux.OneHotArray(np.argmax(x), 2), float, like=w) * x,
}


@pytest.mark.parametrize("make", MADE_LIKE.values(), ids=MADE_LIKE)
def test_an_untracked_argument_made_like_another_array_takes_its_values(make, staged):
    def loss(x, w):
        y = make(x, w)
        y[0] = w[0]
        return np.sum(y * y)

    x, w = np.array([1.0, 2.0]), np.array([3.0, 5.0])
    value, (slope,) = staged(lambda x, w: flux.withgradient(lambda w: loss(x, w), w))(x, w)
    assert (value, slope.tolist()) == (13, [6, 0])
    each = staged(lambda x, ws: flux.vmap(lambda w: loss(x, w))(ws))(x, np.stack([w, 2 * w]))
    assert (each.tolist(), x.tolist()) == ([13, 40], [1, 2])
