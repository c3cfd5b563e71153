"""Compiling never changes what a function does, so most of these run both ways."""

import contextlib
import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.models import LABELS, Centre, X, entropy, everything_in, mlp

import flux
from flux import Adam, Dense, Descent, Dropout
from flux.jit import plan_cache


@pytest.fixture
def x():
    return np.float32([1, 2, 3])


def by_hand(model, opt, x, y):
    value, (grads,) = flux.withgradient(lambda m: entropy(m, x, y), model)
    flux.update(opt, model, grads)
    return value


def by_train_step(model, opt, x, y):
    return flux.train_step(entropy, model, (x, y), opt)


def twice_and_then_the_loss(model, opt, x, y):
    by_hand(model, opt, x, y)
    by_train_step(model, opt, x, y)
    return entropy(model, x, y)


@pytest.mark.parametrize("step", [by_hand, by_train_step, twice_and_then_the_loss])
def test_a_function_that_trains_does_so_as_eagerly_with_no_plans_after_the_first(step, builds):
    def run(step):
        flux.seed(0)
        model = mlp(Dropout(0.5), Centre(3))
        opt = flux.setup(Adam(lambda k: 0.01 * (1 + k)), model)
        losses = [step(model, opt, X, LABELS)]
        builds.clear()
        losses += [step(model, opt, X, LABELS) for _ in range(3)]
        return [*losses, opt.step, *everything_in(model)]

    assert_allclose(run(flux.compile(step)), run(step), rtol=1e-4, atol=1e-6)
    assert not builds


def test_a_weight_is_read_old_before_an_update_and_new_after_it(staged, x):
    def f(w, opt):
        tail, before = w[1:], w * 1
        flux.update(opt, w, np.ones_like(w))
        return before, w * 1, tail * 1, w[0].item(), x[0]

    before, after, tail, first, through_closure = staged(f)(x, flux.setup(Descent(1), x))
    assert (before.tolist(), after.tolist(), tail.tolist()) == ([1, 2, 3], [0, 1, 2], [1, 2])
    assert first == through_closure == 0


def test_a_closed_over_model_is_trained_too(staged, x):
    opt = flux.setup(Descent(1), x)
    step = staged(lambda c: flux.train_step(lambda w, c: np.sum(w * w * c), x, c, opt))
    assert [step(np.full(3, 0.25, np.float32)) for _ in range(2)] == [3.5, 0.875]
    assert_array_equal(x, [0.25, 0.5, 0.75])


@pytest.mark.parametrize("is_caught_inside", [False, True])
def test_a_failed_step_keeps_the_steps_before_it(staged, is_caught_inside):
    def fit(model, opt, batches):
        for x in batches:
            with contextlib.suppress(flux.NonFiniteError if is_caught_inside else ()):
                by_train_step(model, opt, x, LABELS)

    model = mlp(Centre(3))
    twin, opt = flux.cpu(model), flux.setup(Descent(), model)
    with contextlib.suppress(() if is_caught_inside else flux.NonFiniteError):
        staged(fit)(model, opt, [X, X * np.nan, X])
    assert opt.step == 1 + is_caught_inside
    fit(twin, flux.setup(Descent(), twin), [X] * opt.step)
    assert_allclose(everything_in(model), everything_in(twin), rtol=1e-5, atol=1e-7)
    assert type(model[1].mean.value) is np.ndarray


def test_nested_compiled_functions_become_one_plan(builds, x):
    inner = flux.compile(lambda x: x * 2)
    assert_array_equal(flux.compile(lambda x: inner(inner(x)) + 1)(x), [5, 9, 13])
    assert len(builds) == 1


def test_a_compiled_function_differentiates_in_its_arguments_and_its_closure(staged, x):
    assert_array_equal(flux.gradient(staged(lambda x: np.sum(x**2)), x)[0], 2 * x)
    (grad,) = flux.gradient(lambda w: staged(lambda c: np.sum(w * np.square(c)))(x), x)
    assert type(grad) is np.ndarray
    assert_array_equal(grad, x**2)


def test_a_compiled_loss_trains(staged, compiled, x):
    flux.train_step(staged(np.sum), x, (), flux.setup(Descent(1), x), not compiled)
    assert_array_equal(x, [0, 1, 2])


def test_layers_methods_and_decorated_methods_follow_their_weights(staged, x):
    class Gain(flux.Layer):
        def __init__(self):
            self.gain = np.ones(3, np.float32)

        def scale(self, x):
            return x * self.gain

        __call__ = staged(scale)

    layer = Gain()
    calls = layer, staged(layer), staged(layer.scale)
    for gain in 1, 2:
        layer.gain = np.full(3, gain, np.float32)
        assert_array_equal([call(x) for call in calls], [gain * x] * 3)
    assert_array_equal(flux.gradient(lambda m: np.sum(m(x)), layer)[0].gain, x)


def test_compile_keeps_the_name_and_refuses_what_cannot_be_called():
    assert flux.compile(by_hand).__name__ == "by_hand"
    with pytest.raises(TypeError, match="a function or a layer, not a list"):
        flux.compile([Dense(1, 1)])


def test_results_are_plain_arrays_and_scalars_and_arguments_come_back_as_themselves(staged, x):
    layer, y, zero_d, outsider = Dense(1, 1), flux.onehot(0, range(2)), np.array(1.0), Dense(1, 1)

    def f(*given, scale):
        return (*given, outsider), {"twice": given[0] * scale, "total": np.sum(given[0]), "n": 1}

    given = x, layer, y, zero_d, [x], "text", None
    same, made = staged(f)(*given, scale=2)
    assert list(map(id, same)) == list(map(id, (*given, outsider)))
    assert list(map(type, made.values())) == [np.ndarray, np.float32, int]
    assert_array_equal(made["twice"], [2, 4, 6])


def test_results_share_no_memory_with_each_other_or_with_later_calls(staged, x):
    f = staged(lambda x: (x * 2, x * 2, x.copy()))
    arrays = [x, *f(x), *f(x)]
    for array in arrays:
        array += 1
    assert_array_equal(arrays, [[2, 3, 4]] + [[3, 5, 7], [3, 5, 7], [2, 3, 4]] * 2)


def test_a_returned_model_keeps_its_ties_and_its_0d_parameters(staged):
    layer = Dense(1, 1)
    model = {"layer": layer, "heat": np.array(1, np.float32), "again": layer.weight}
    for double in (
        lambda m: flux.fmap(lambda p: 2 * p, m),
        lambda m: flux.restructure(m, 2 * flux.destructure(m)[0]),
    ):
        doubled = staged(double)(model)
        assert doubled["again"] is doubled["layer"].weight
        assert_array_equal(everything_in(doubled), 2 * everything_in(model), strict=True)


def test_writes_reach_an_argument_also_through_views_and_in_order(staged, x):
    def f(x):
        before, tail = x * 2, x[1:]
        tail *= 2
        x[0] = 7
        np.add(x, 1, out=x)
        return before, tail * 2

    before, tail = staged(f)(x)
    assert (x.tolist(), before.tolist(), tail.tolist()) == ([8, 5, 7], [2, 4, 6], [10, 14])


def test_a_write_is_seen_through_another_argument_on_the_same_memory(staged, x):
    def f(whole, same, part):
        last = part[1:]
        whole *= 2
        return same + 0, part + 0, last + 0

    assert [a.tolist() for a in staged(f)(x, x, x[1:])] == [[2, 4, 6], [4, 6], [6]]


@pytest.mark.parametrize("dtype", ["=f4", ">f4"])
@pytest.mark.parametrize("shape", [(), (3,)])
def test_an_argument_of_any_byte_order_or_rank_is_updated_in_place(staged, dtype, shape):
    def f(x):
        x += 1
        return x * 2

    x = np.ones(shape, dtype)
    assert_array_equal(staged(f)(x), 4)
    assert_array_equal(x, 2)


def test_a_read_only_argument_stays_so(staged, x):
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        staged(lambda x: x.fill(0))(x)


def test_changes_to_dicts_lists_and_layers_reach_the_caller_as_plain_arrays(staged, x):
    def f(state, queue, layer, empty):
        state["sum"] = state.pop("x") + 1
        queue.append(queue.pop(0) * 2)
        layer.bias = layer.bias + 1
        layer.calls = 1
        empty["twice"] = queue[-1]
        return empty

    state, queue, layer, empty = {"x": x}, [x, x], Dense(3, 3), {}
    weight = layer.weight
    assert staged(f)(state, queue, layer, empty) is empty
    assert list(state) == ["sum"] and queue[0] is x and empty["twice"] is queue[1]
    assert layer.weight is weight and layer.calls == 1
    changed = state["sum"], queue[1], layer.bias
    assert all(type(array) is np.ndarray for array in changed)
    assert_array_equal(changed, [[2, 3, 4], [2, 4, 6], [1, 1, 1]])


def test_freezing_a_layer_or_setting_its_mode_reaches_the_caller(staged):
    def f(model):
        flux.freeze(model[0])
        flux.trainmode(model[1])

    model = mlp(Dropout(0.5))
    staged(f)(model)
    assert len(flux.params(model)) == 2 and flux.is_training(model[1])


def test_python_may_ask_for_values_midway(staged, x, capsys):
    def f(x, labels):
        while np.sum(x) < 20:
            x = x * 2
        print(x, f"{x[0]:.1f}", x.tolist(), float(x[1]), int(x[2]))
        return x[x > 4] + np.float32([10, 20, 30])[labels] + np.median(x)

    assert_array_equal(staged(f)(x, np.array([2, 0])), [46, 30])
    assert capsys.readouterr().out == "[ 4.  8. 12.] 4.0 [4.0, 8.0, 12.0] 8.0 12\n"


def test_a_closed_over_array_is_read_as_it_was_at_each_use(staged, x):
    def f(x):
        first = x * constant
        constant[:] += 1
        return first + x * constant

    constant, f = np.ones(3, np.float32), staged(f)
    assert_array_equal([f(x), f(x)], [3 * x, 5 * x])


@pytest.mark.parametrize("number", [0.1, 1e-45, -0.0, np.inf, -np.inf, np.nan, 2**24 + 1])
def test_constants_and_nan_act_exactly_as_in_numpy(native, number):
    def f(x):
        return x * number, x + number, np.maximum(x, number), flux.relu(x + number), x < number

    x = np.float32([0.1, -3, np.nan])
    for ours, numpys in zip(flux.compile(f)(x), f(x), strict=True):
        assert_array_equal(ours, numpys, strict=True)


def test_new_numbers_need_no_new_plan_but_new_shapes_do(builds, x):
    f = flux.compile(lambda x, a, b: x * a + b)
    for n in range(50):
        assert_array_equal(f(x, n / 4, b=n), x * (n / 4) + n)
    assert len(builds) == 1
    assert_array_equal(f(x[:2], 1.0, b=1), [2, 3])
    assert len(builds) == 2


def test_a_value_that_outlives_the_call_acts_as_an_array(staged, x):
    kept = []
    f = staged(lambda x: kept.append(x * 2))
    f(x)
    f(x + 1)
    first, second = kept
    assert repr(first) == "array([2., 4., 6.], dtype=float32)"
    assert_array_equal(staged(np.add)(first, x), [3, 6, 9])
    assert_array_equal([copy.deepcopy(second), pickle.loads(pickle.dumps(second))], [[4, 6, 8]] * 2)
    first[0] = 0
    assert_array_equal(first + second, [4, 10, 14])


def test_what_was_done_before_an_exception_stands(staged, x):
    def f(x, state, buffer):
        kept.append(x * 2)
        state["x"] = buffer.value = x + 1
        x[0] = 0
        raise KeyError

    kept, state, buffer = [], {"x": x}, flux.Buffer(x)
    with pytest.raises(KeyError):
        staged(f)(x, state, buffer)
    assert_array_equal([x, *kept], [[0, 2, 3], [2, 4, 6]])
    assert_array_equal([state["x"], buffer.value], [[2, 3, 4]] * 2)
    assert_array_equal(staged(lambda x: x * 2)(x), [0, 4, 6])


def test_a_bad_index_raises_even_if_unused_and_no_later_write_happens(staged, x):
    def f(x, index, state, buffer):
        x[index]
        x += 1

    def g(x, index, state, buffer):
        buffer.value = state["x"] = x[index]

    state, buffer = {"x": x}, flux.Buffer(x)
    for function in f, g:
        with pytest.raises(IndexError, match="index 3 is out of bounds"):
            staged(function)(x, np.array([0, 3]), state, buffer)
        assert_array_equal([x, state["x"], buffer.value], [[1, 2, 3]] * 3)


@flux.compile
def decorated(x, gain=2):
    return x * gain


class Doubler:
    @flux.compile
    def apply(self, x):
        return x * 2


@pytest.mark.parametrize("f", [decorated, flux.compile(np.add.accumulate), Doubler().apply])
def test_a_compiled_function_can_be_pickled_and_copied(f, x):
    expected = f(x)
    for twin in pickle.loads(pickle.dumps(f)), copy.deepcopy(f):
        assert_array_equal(twin(x), expected)


def test_two_threads_share_one_compiled_function(native, x):
    f = flux.compile(lambda x, n: np.sum(x * n))
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(f, [x] * 2000, range(2000))) == list(range(0, 12000, 6))


def test_an_index_that_keeps_changing_is_an_argument_of_one_plan(builds):
    table, f = np.arange(100, dtype=np.float32), flux.compile(lambda table, i: table[i] * 2)
    assert [f(table, i) for i in range(100)] == list(range(0, 200, 2))
    assert len(builds) == 2


def test_one_long_call_cannot_fill_the_cache_without_bound(native, monkeypatch, x):
    def f(x):
        for _ in range(20):
            x += 1

    monkeypatch.setattr(plan_cache, "MOST_PLANS", 5)
    monkeypatch.setattr("flux.jit.compile.PlanCache", lambda: cache)
    cache = plan_cache.PlanCache()
    flux.compile(f)(x)
    assert_array_equal(x, [21, 22, 23])
    assert len(cache.plans) <= 5


def test_without_a_compiler_everything_runs_on_numpy(monkeypatch, x):
    monkeypatch.setattr(plan_cache, "native_backend", lambda: None)
    assert flux.compile(lambda x: type(x))(x) is np.ndarray
    assert flux.train_step(np.sum, x, (), flux.setup(Descent(1), x)) == 6
    assert_array_equal(x, [0, 1, 2])


def test_explain_shows_a_fused_kernel_with_its_source(x):
    plan = flux.explain(lambda x: np.tanh(x * 2 + 1), x)
    (kernel,) = plan.kernels
    assert "tanh" in kernel.source and kernel.name in str(plan)
    assert str(plan).startswith("1 kernel, 0 library calls\n")


@pytest.mark.parametrize("step", [by_hand, by_train_step, flux.compile(twice_and_then_the_loss)])
def test_explain_leaves_weights_statistics_optimiser_and_random_state(step):
    def run(is_explained):
        flux.seed(0)
        model = mlp(Dropout(0.5), Dropout(0.5, rng=1), Centre(3))
        opt = flux.setup(Adam(), model)
        if is_explained:
            assert flux.explain(step, model, opt, X, LABELS).kernels
        by_hand(model, opt, X, LABELS)
        return [opt.step, *everything_in(model)]

    assert_array_equal(run(True), run(False))


def test_explain_leaves_its_arguments_but_the_function_sees_its_own_writes(x):
    def f(x, state, opt):
        state["x"] = x * 2
        x += 1
        seen.append(x.tolist())
        flux.update(opt, x, np.ones_like(x))
        seen.append(x.tolist())

    seen, state = [], {"x": x}
    flux.explain(f, x, state, flux.setup(Descent(3), x))
    assert seen == [[2, 3, 4], [-1, 0, 1]]
    assert state["x"] is x and x.tolist() == [1, 2, 3]


def test_explain_leaves_params_of_the_classic_style(x):
    w = flux.param(x)
    opt = flux.setup(Descent(), w)
    flux.explain(lambda g: flux.update(opt, w, g), x)
    with pytest.raises(TypeError, match="no plan to look at"):
        flux.explain(flux.update, opt, w, x)
    assert_array_equal(flux.detach(w), x)


def halve_a_gradient(model, grads):
    grads.weight = grads.weight / 2


def drop_a_gradient(model, grads):
    grads.bias = None


def freeze_the_model(model, grads):
    flux.freeze(model)


def swap_the_weights(model, grads):
    model.weight, model.other = model.other, model.weight


@pytest.mark.parametrize(
    "change", [halve_a_gradient, drop_a_gradient, freeze_the_model, swap_the_weights]
)
def test_update_sees_what_was_done_to_either_tree_since_the_gradient(native, change):
    def step(model, opt):
        (grads,) = flux.gradient(lambda m: np.sum(m[0](X) ** 2) + np.sum(m[1].bias), model)
        change(model[0], grads[0])
        flux.update(opt, model, grads)

    def trained(step):
        flux.seed(0)
        model = [Dense(X.shape[1], 2), Dense(1, 1)]
        model[0].other = np.ones_like(model[0].weight)
        step(model, flux.setup(Descent(0.1), model))
        return model[0].weight, model[0].bias, model[0].other, model[1].bias

    for found, expected in zip(trained(flux.compile(step)), trained(step), strict=True):
        assert_allclose(found, expected, rtol=1e-5)


def test_a_gradient_that_was_let_go_is_not_computed(native):
    def bias_gradient(model):
        return flux.gradient(lambda m: np.sum(m(X)), model)[0].bias

    assert "matmul" not in repr(flux.explain(bias_gradient, Dense(X.shape[1], 2)))


def test_the_gradient_of_an_array_with_no_axes_is_an_array(staged):
    def step(model, opt):
        (grads,) = flux.gradient(lambda model: model[0] ** 2, model)
        for g in flux.params(grads):
            g *= 0.5
        flux.update(opt, model, grads)
        return grads[0]

    model = [np.array(2.0)]
    assert type(staged(step)(model, flux.setup(Descent(0.1), model))) is np.ndarray
    assert model[0] == pytest.approx(1.8)


def test_a_layer_with_a_mode_keeps_what_was_set_through_another_name(staged):
    layer, log = Dense(1, 1), []
    flux.testmode(layer)

    def note(_, log):
        layer.calls = 1
        log.append(1)

    staged(note)(layer, log)
    assert (layer.calls, log) == (1, [1])


def test_every_view_of_a_borrowed_array_is_writeable_again(staged):
    owner = np.ones(6)
    part, whole = owner[:2], owner.reshape(2, 3)
    staged(lambda *args: flux.gradient(lambda a, b: a.sum() + b.sum(), *args))(part, whole)
    assert all(x.flags.writeable for x in (owner, part, whole))


def test_a_detached_array_with_no_axes_is_an_array(staged):
    def halved(model):
        model = flux.detach(model)
        for x in flux.params(model):
            x *= 0.5
        return model

    assert staged(halved)([np.array(2.0)]) == [1.0]
