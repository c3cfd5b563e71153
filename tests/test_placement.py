"""``gpu``, ``cpu`` and ``device_of``, with the CPU as the only device."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import run_python

import flux


@pytest.fixture(params=[flux.gpu, flux.cpu])
def move(request):
    return request.param


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64", "int8", "bool"])
def test_an_array_is_copied_with_its_dtype(move, dtype):
    x = np.ones(3, dtype)
    moved = move(x)
    assert_array_equal(moved, x, strict=True)
    assert not np.shares_memory(moved, x)
    assert flux.device_of(moved) == "cpu"


def test_a_one_hot_array_stays_compact(move):
    y = flux.onehotbatch([2, 0], range(3))
    moved = move(y)
    assert isinstance(moved, flux.OneHotArray) and moved.shape == (2, 3)
    assert_array_equal(moved.indices, [2, 0])
    assert not np.shares_memory(moved.indices, y.indices)


def test_a_moved_model_and_optimiser_go_on_as_the_originals_would_but_apart(move):
    model = flux.Dense(2, 1)
    opt = flux.setup(flux.Adam(), model)
    flux.update(opt, model, model)
    twin, twin_opt = move((model, opt))
    grads = flux.fmap(np.cos, model)
    flux.update(opt, model, grads)
    assert (opt.step, twin_opt.step) == (2, 1)
    flux.update(twin_opt, twin, grads)
    assert_array_equal(twin.weight, model.weight)


def test_a_moved_loader_gives_the_same_batches(move):
    loader = move(flux.DataLoader(np.arange(5), batch_size=2))
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3], [4]]


def test_a_buffer_in_two_places_stays_one(move):
    buffer = flux.Buffer(np.ones(2))
    first, second = move([buffer, buffer])
    assert first is second and first is not buffer


@pytest.mark.parametrize("name", ["cuda", "cuda:1", "opencl", "mlx", "abacus"])
def test_a_device_that_is_named_and_missing_raises(name, monkeypatch):
    with pytest.raises(ValueError, match=f"'{name}' is not available"):
        flux.gpu(np.ones(1), name)
    monkeypatch.setenv("FLUX_DEVICE", name)
    with pytest.raises(ValueError, match="from FLUX_DEVICE"):
        flux.gpu(np.ones(1))
    assert flux.device_of(flux.gpu(np.ones(1), "cpu")) == "cpu"


def test_falling_back_to_the_cpu_is_said_once_and_only_if_no_device_was_named():
    script = "import flux; flux.gpu(flux.gpu(flux.Dense(1, 1)))"
    assert run_python("-c", script).stderr.count("using the CPU") == 1
    assert run_python("-c", script, FLUX_DEVICE="cpu").stderr == ""
