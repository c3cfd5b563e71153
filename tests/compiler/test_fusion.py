"""How few passes a plan makes: windows in place, bands, recomputation, and loops."""

import tracemalloc

import numpy as np
import pytest
from support.optimising import (
    MODELS,
    assert_close,
    at_any_size,
    case,
    check_compiled,
    native_from,
    results,
)
from support.random_programs import (
    OPERATIONS,
    check_compiled_derivatives,
    check_values,
    random_program,
)

import flux
from flux import Chain, Conv, Dense, relu
from flux.backends.cpu import frames
from flux.jit import eager_kernels
from flux.loops.primitive import Scan

pytestmark = pytest.mark.usefixtures("native")


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def kernel_names(f, *args):
    return [kernel.name for kernel in flux.explain(f, *args).kernels]


def gradients(model, x):
    return flux.gradient(lambda model, x: np.sum(model(x) ** 2), model, x)


@pytest.fixture
def arena_bytes(monkeypatch):
    """Lists the memory for temporaries that each run of a plan asks for."""
    sizes, reserve = [], frames.Arena.reserve
    monkeypatch.setattr(frames.Arena, "reserve", lambda a, n: sizes.append(n) or reserve(a, n))
    return sizes


@pytest.mark.parametrize("name", MODELS)
def test_models_keep_their_values_and_gradients(name):
    check_compiled(name)


@pytest.mark.slow
def test_random_programs_keep_their_values_and_gradients():
    seeds = range(0, len(OPERATIONS), 3)
    with at_any_size():
        check_values([random_program(1000 + seed) for seed in seeds])
        check_compiled_derivatives([random_program(1000 + seed, True) for seed in seeds[::2]])


# Convolution


@pytest.mark.parametrize("options", [{}, {"stride": 2}, {"dilation": 2}])
def test_a_convolution_with_its_bias_and_activation_is_one_kernel(options):
    (name,) = kernel_names(Conv((3, 3), 4, 8, relu, **options), normal(2, 9, 9, 4))
    assert name.startswith("matmul, add, relu over")


@pytest.mark.parametrize("kernel", [(5,), (3, 4), (2, 2, 3)])
@pytest.mark.parametrize(("dilation", "padding"), [(1, 0), (2, 3), (1, "same")])
def test_a_narrow_convolution_equals_part_of_a_wide_one(staged, kernel, dilation, padding):
    x, weight = normal(2, *[9] * len(kernel), 16), normal(*kernel, 16, 12)

    def first_three(x, weight):
        return np.sum(flux.conv(x, weight, padding=padding, dilation=dilation)[..., :3] ** 2)

    narrow = staged(flux.withgradient)(first_three, x, weight[..., :3])
    value, (dx, dw) = flux.withgradient(first_three, x, weight)
    for got, wanted in zip([narrow[0], *narrow[1]], [value, dx, dw[..., :3]], strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5 * np.abs(wanted).max())


@pytest.mark.parametrize("width", [4, 6, 13, 37, 100, 130])
def test_ragged_rows_are_computed_and_updated_once(width):
    def step(w, x):
        w -= 0.5 * x.sum((0, 2))
        return np.maximum(x @ np.eye(width, dtype=x.dtype), w[:, None]), x.max(2)

    w, x = normal(3, width), normal(40, 3, 6, width)
    expected_w = w.copy()
    for got, wanted in zip(flux.compile(step)(w, x), step(expected_w, x), strict=True):
        np.testing.assert_allclose(got, wanted, atol=2e-5)
    np.testing.assert_allclose(w, expected_w, atol=2e-5)


@pytest.mark.parametrize("layer", [Conv, flux.ConvTranspose, flux.DepthwiseConv])
@pytest.mark.parametrize("stride", [1, 2])
def test_no_pass_of_a_convolution_copies_its_windows(arena_bytes, layer, stride):
    model, x = layer((7, 7), 8, 8, stride=stride, padding=3), normal(2, 40, 40, 8)
    flux.compile(gradients)(model, x)
    assert max(arena_bytes) < 5 * max(x.nbytes, model(x).nbytes)  # windows would take 12 or 49


# Reductions


@pytest.mark.parametrize(
    "layer", [flux.logsoftmax, flux.LayerNorm(128), flux.MultiHeadAttention(128, nheads=4)]
)
def test_work_on_rows_is_one_pass_that_stores_no_intermediate(arena_bytes, layer):
    x = normal(32, 64, 128)
    names = [name for name in kernel_names(layer, x) if not name.startswith("pack")]
    assert len(names) == 1
    with native_from(np.inf):
        np.testing.assert_allclose(flux.compile(layer)(x), layer(x), 1e-4, 1e-5)
    assert max(arena_bytes) < x.nbytes / 2


def test_batch_norm_stores_nothing_of_full_size_for_its_gradient(arena_bytes):
    x, layer = normal(32, 16, 16, 16), flux.BatchNorm(16, relu)
    flux.compile(gradients)(layer, x)
    assert max(arena_bytes) < 1.1 * x.nbytes  # that of the square of the output


def test_a_check_that_fails_in_one_chunk_stops_the_plan():
    look_up = flux.compile(lambda table, i: flux.softmax(table[i] * (i[..., None] > 0)))
    tokens = np.ones((64, 64), np.int64)
    assert any("chunks" in name for name in kernel_names(look_up, normal(9, 64), tokens))
    tokens[40, 3] = 9
    with pytest.raises(IndexError, match="index 9"):
        look_up(normal(9, 64), tokens)


def test_rows_that_read_their_neighbours_wait_for_them():
    def f(x):
        y = np.exp(x)
        return (y[1:] - y[:-1]).sum(1), y[::-1] * y, y + y.T

    x = normal(513, 513)
    for found, wanted in zip(flux.compile(f)(x[1:, 1:]), f(x[1:, 1:]), strict=True):
        np.testing.assert_allclose(found, wanted, 1e-4, 1e-3)


# Loops


def test_an_lstm_takes_five_kernels_a_step_at_any_length():
    for length in 20, 60:
        lines = repr(flux.explain(gradients, flux.LSTM(8, 16), normal(4, length, 8))).splitlines()
        first, second, third, fourth = (i for i, line in enumerate(lines) if "loop" in line)
        assert second - first - 1 + fourth - third - 1 <= 5


def test_a_weight_used_on_every_lap_gets_its_gradient_from_one_product():
    def loop(model, x):
        for _ in range(12):
            x = model(x)
        return np.sum(x)

    model, x = Dense(5, 5, np.tanh), normal(3, 5)
    names = kernel_names(flux.gradient, loop, model, x)
    assert names.count("matmul over (5, 5)") == 1 and not any("add over (5, 5)" in n for n in names)
    assert sum(name.startswith("sum") for name in names) == 1


@pytest.mark.parametrize("rows", [1, 500])
def test_merged_shares_add_up_as_the_separate_ones_did(rows):
    def loop(model, x):
        total = np.sum(model.weight**2)
        for lap in range(21):
            x = model(x) if lap != 7 else x @ model.weight.T
            total = total + np.sum(x)
        return total + np.sum(model.bias**3)

    model, x = flux.f64(Dense(5, 5, np.tanh)), normal(rows, 5).astype(float)
    found = flux.compile(lambda model, x: flux.gradient(loop, model, x))(model, x)
    assert_close(flux.params(found), flux.params(flux.gradient(loop, model, x)))


def test_parts_are_computed_where_they_are_joined():
    def f(x):
        parts = [np.sin(x + i) for i in range(6)]
        return np.stack(parts, 1), [part.sum(0) for part in parts]

    assert not any("concatenate" in name for name in kernel_names(f, normal(4, 5)))
    np.testing.assert_allclose(flux.compile(f)(normal(4, 5))[0], f(normal(4, 5))[0], atol=1e-6)


# Memory


def test_predict_keeps_no_activations(arena_bytes):
    x = normal(31, 64)
    for depth in 4, 40:
        flux.predict(Chain(*(Dense(64, 64, relu) for _ in range(depth))), x)
    assert arena_bytes[0] == arena_bytes[1] <= 2 * x.nbytes


def test_a_steady_step_allocates_nothing_large():
    model = Chain(Conv((3, 3), 3, 16, padding=1), flux.BatchNorm(16, relu), flux.GlobalMeanPool())
    opt, batch = flux.setup(flux.Adam(), model), (normal(16, 32, 32, 3), np.arange(16))

    def step():
        flux.train_step(lambda m, x, y: flux.logitcrossentropy(m(x), y), model, batch, opt)

    step()
    tracemalloc.start()
    step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < batch[0].nbytes / 4


# Eager code


@pytest.fixture
def eager_plans(monkeypatch):
    monkeypatch.setattr(eager_kernels, "_fixed", {})
    monkeypatch.setattr(eager_kernels._caches, "functions", caches := {})
    return caches


@pytest.mark.parametrize("name", MODELS)
def test_eager_gradients_are_the_same_through_native_kernels(eager_plans, name):
    model, x, wanted = case(name)
    with native_from(0):
        assert_close(results(model, x), wanted)
    assert eager_plans
    for cache in (cache for places in eager_plans.values() for cache in places.values()):
        assert cache.plans and all(plan.executable for plan in cache.plans.values())


@pytest.mark.slow
def test_long_eager_products_are_native_in_a_gradient(native, eager_plans, monkeypatch):
    def results():
        first = flux.gradient(lambda model: np.sum(model(x) ** 2), model)[0]
        return [*flux.params(first), flux.jvp(model, x, x)[1]]

    model, x = Chain(flux.RNN(3, 4), Dense(4, 2, np.tanh)), np.ones((2, 3, 3), np.float32)
    wanted = results()
    monkeypatch.setattr("flux.ops.products._LONG_PRODUCT", 0)
    monkeypatch.setattr("flux.functional.fusing.LARGE", 24)
    assert_close(results(), wanted)
    assert {"_affine", "_flipped_product"} <= {f.__name__ for f, _ in eager_plans}


def has_loop(graph):
    return any(isinstance(node.primitive, Scan) for node in graph.nodes)


@pytest.mark.parametrize("shape", [(2, 23, 3), (10, 3), (2, 1, 3)])
@pytest.mark.parametrize("kind", [flux.LSTM, flux.GRU, flux.GRUv3])
def test_an_eager_recurrence_gives_natively_what_numpy_gives(builds, kind, shape):
    layer, x = flux.f64(kind(3, 4, return_state=True)), normal(*shape).astype(float)
    with native_from(np.inf):
        _, state = layer(x)

    def loss(layer, x, state):
        y, last = layer(x, state)
        return np.sum(np.sin(y)) + sum(np.sum(np.exp(part)) for part in last), y

    def everything():
        (value, y), grads = flux.withgradient(loss, layer, x, state)
        return [value, y, *flux.params(grads)]

    with native_from(np.inf):
        wanted = everything()
    with native_from(0):
        assert_close(everything(), wanted)
    assert any(map(has_loop, builds))


def test_an_eager_recurrence_needs_no_new_plan_for_a_new_length(builds):
    layer, counts = flux.LSTM(3, 4), []
    with native_from(0):
        for length in 20, 30, 50, 70:
            gradients(layer, normal(2, length, 3))
            counts.append(sum(map(has_loop, builds)))
    assert 0 < counts[1] == counts[2] == counts[3]


def test_native_kernels_compose_with_the_transforms():
    layers = Conv((2,), 2, 3, flux.gelu), flux.LSTM(3, 3), flux.LayerNorm(3), flux.softmax
    model = flux.f64(Chain(*layers))
    x = normal(2, 4, 2).astype(float)

    def everything():
        w, back = flux.param(x), flux.pullback(model, x)[1]
        flux.back(np.sum(model(w) ** 2))
        return [
            flux.jacobian(model, x),
            flux.hessian(lambda x: np.sum(model(x) ** 2), x),
            flux.jvp(model, x, x)[1],
            *gradients(flux.checkpoint(model), x)[1:],
            *(back(np.cos(model(x) * k))[0] for k in (1, 2)),
            w.grad,
        ]

    wanted = everything()
    with native_from(0):
        assert_close(everything(), wanted)


def test_only_a_convolution_is_native_outside_a_gradient(eager_plans):
    Chain(Conv((3,), 4, 4, flux.gelu), flux.LayerNorm(4), flux.softmax)(normal(8, 1024, 4))
    assert [function.__name__ for function, _ in eager_plans] == ["_convolved"]


def test_shapes_without_end_stop_being_built(eager_plans):
    layer = Conv((1,), 2, 2)
    with native_from(0):
        for n in range(1, 12):
            x = normal(n, 3, 2)
            np.testing.assert_allclose(layer(x), x @ layer.weight[0], atol=1e-6)
    ((cache,),) = (places.values() for places in eager_plans.values())
    assert len(cache.plans) == 2
