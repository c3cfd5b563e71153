"""Weights in bfloat16 give what their float32 copies would, in half the memory."""

import zlib
from functools import partial

import h5py
import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal
from support.numpy_cases import X, Y
from support.tables.layers import FUNCTIONS, INPUT_SHAPES, NAMES, SEQUENCES
from support.tables.losses import DRAWS, LOSSES
from support.tables.numpy_functions import CASES

import flux
from flux.tree.walking import walk


def arrays_in(tree):
    return [np.asarray(x) for _, x, _ in walk(tree) if isinstance(x, np.ndarray | np.generic)]


def assert_near(found, exact, tolerance):
    for a, b in zip(arrays_in(found), arrays_in(exact), strict=True):
        assert_allclose(a.astype(b.dtype), b, 0, tolerance * np.max(abs(b), initial=1))


@pytest.mark.parametrize("source", INPUT_SHAPES)
def test_a_layer_computes_in_float32_and_gets_gradients_in_bfloat16(source):
    def value_and_gradient(layer):
        flux.seed(0)
        y, back = flux.pullback(lambda layer, x: layer(x), layer, x)
        return y, back(flux.fmap(np.cos, y))[0]

    layer, x = flux.bf16(eval(source, NAMES)), flux.randn32(*INPUT_SHAPES[source])
    x = np.arange(x.size).reshape(x.shape) % 5 if source.startswith("Embedding") else x
    (exact, exact_grads), (y, grads) = map(value_and_gradient, (flux.f32(layer), layer))
    assert {each.dtype for each in arrays_in(y)} == {np.dtype(np.float32)}
    assert [g.dtype for g in flux.params(grads)] == [p.dtype for p in flux.params(layer)]
    assert_near(y, exact, 1e-6)
    assert_near(flux.params(grads), flux.params(exact_grads), 2**-8)


@pytest.mark.parametrize("name", [*FUNCTIONS, *LOSSES])
def test_activations_and_losses_take_bfloat16(name):
    def value_and_gradient(x, *others):
        flux.seed(0)
        y, back = flux.pullback(lambda x: f(x, *others), x)
        return y, back(np.ones_like(y))

    rng = np.random.default_rng(0)
    if name in FUNCTIONS:
        f, args = FUNCTIONS[name], [rng.normal(size=SEQUENCES)]
    else:
        f, args = getattr(flux, name), [DRAWS[kind](rng, (3, 4)) for kind in LOSSES[name][:2]]
    args = [x.astype(bfloat16) for x in args]
    found = value_and_gradient(*args)
    assert_near(found, value_and_gradient(*flux.f32(args)), 0.04)
    assert found[0].dtype == f(*args).dtype
    assert found[1][0].dtype == bfloat16


LONG_SUMS = {
    "pool": flux.GlobalMeanPool(),
    "padded pool": partial(flux.GlobalMeanPool(), lengths=[2000]),
    "adaptive pool": flux.AdaptiveMeanPool((2,)),
    "window": flux.MeanPool((1500,)),
    "softmax": lambda x: 3000 * flux.softmax(x, 1),
    "norm": partial(flux.normalise, axis=1),
    "mean loss": lambda x: flux.mse(x, 0),
    "summed loss": lambda x: flux.mae(x, 0, agg=np.sum),
}


@pytest.mark.parametrize("f", LONG_SUMS.values(), ids=LONG_SUMS)
def test_plain_calls_sum_in_float32(f):
    x = (1 + flux.rand32(1, 3000, 2)).astype(bfloat16)
    assert_near(f(x), f(flux.f32(x)), 0.02)


@pytest.mark.filterwarnings("ignore")
def test_numpys_functions_give_the_dtypes_that_they_give_untracked():
    def dtypes(result):
        return [each.dtype for each in arrays_in(result)]

    x, y, differing = X.astype(bfloat16), Y.astype(bfloat16), []
    for name, f in CASES.items():
        try:
            plain = f(x, y)
        except (TypeError, ValueError):  # much of NumPy has no loop for it
            continue
        if dtypes(flux.pullback(f, x, y)[0]) != dtypes(plain):
            differing.append(name)
    assert differing == []


def test_ties_survive_and_norms_keep_their_statistics_in_float32():
    dense = flux.Dense(3, 3)
    model = flux.bf16(flux.Chain(dense, flux.BatchNorm(3), flux.Dense(dense.weight)))
    assert model[0].weight is model[2].weight
    assert (model[0].weight.dtype, model[1].mean.value.dtype) == (bfloat16, np.float32)
    assert flux.f32(model)[0].weight.dtype == np.float32
    assert flux.f16(model)[0].weight.dtype == np.float16


def test_a_scalar_and_a_large_argument_have_gradients():
    assert flux.gradient(lambda x: x * x, bfloat16(3)) == (6,)
    (g,) = flux.gradient(lambda x: np.sum(x * x), np.ones(50_000, bfloat16))
    assert_array_equal(g, np.full(50_000, 2, bfloat16), strict=True)


@pytest.mark.parametrize("compile", [False, True])
def test_master_weights_add_up_steps_that_bfloat16_would_lose(compile):
    model = [np.ones(2, bfloat16)]
    opt = flux.setup(flux.Descent(1e-3), model)
    for _ in range(250):
        flux.train_step(lambda m: np.sum(m[0]), model, (), opt, compile)
    assert_array_equal(model[0], np.full(2, 0.75, bfloat16), strict=True)


@pytest.mark.parametrize("suffix", [".h5", ".safetensors"])
def test_a_file_holds_every_number_in_two_bytes(suffix, tmp_path):
    every = np.arange(2**16, dtype=np.uint16).view(bfloat16)
    numbers = np.resize(every[~np.isnan(every.astype(np.float32))], (2, 600, 1000))
    saved, path = [numbers, numbers[0, :9].T.copy().T, every[9, ...]], tmp_path / f"model{suffix}"
    flux.save(path, saved)
    assert path.stat().st_size < 1.02 * numbers.nbytes
    if suffix == ".h5":  # as earlier releases read it, and as they wrote it
        with h5py.File(path) as file:
            assert_array_equal(file["model/0"][...], flux.f32(numbers), strict=True)
            assert file["model/0"].attrs["crc32"] == zlib.crc32(flux.f32(numbers))
    for dtype in bfloat16, np.float32:
        flux.load(path, loaded := [np.zeros(x.shape, dtype) for x in saved])
        assert [x.tobytes() for x in loaded] == [x.astype(dtype).tobytes() for x in saved]


def test_training_resumes_to_the_bit(tmp_path):
    def fit(model, opt):
        options = {"shuffle": False, "metrics": [flux.accuracy], "compile": False}
        return flux.fit(model, x, np.arange(40) % 2, flux.logitcrossentropy, opt, **options)

    x = flux.randn32(40, 3).astype(bfloat16)
    model, twin = (flux.bf16(flux.Dense(3, 2)) for _ in range(2))
    opt, twin_opt = (flux.setup(flux.Adam(), each) for each in (model, twin))
    fit(model, opt)
    flux.save(tmp_path / "run.h5", model, opt)
    flux.load(tmp_path / "run.h5", twin, twin_opt)
    assert fit(model, opt)["loss"] == fit(twin, twin_opt)["loss"]
    assert model.weight.tobytes() == twin.weight.tobytes()


def test_a_cell_starts_from_a_state_in_float32():
    cell = flux.bf16(flux.GRUCell(2, 3))
    state = cell._start(cell, None, (4,))
    assert_array_equal(state, np.zeros((4, 3), np.float32), strict=True)
