"""What is peculiar to MLX."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import optional

import flux
from flux.devices.choosing import trace_of


@pytest.fixture
def mx(device):
    if device != "mlx":
        pytest.skip("for --device mlx")
    return optional("mlx.core")


def on_mlx(tree):
    return flux.gpu(tree, "mlx")


@pytest.mark.parametrize(
    "widen",
    [
        lambda x: x * np.sqrt(2),
        lambda x: x + np.eye(2),
        lambda x: x.astype(float),
        lambda x: np.mean(x > 0),
        lambda x: np.zeros(2, like=x),
    ],
)
def test_float64_is_refused_and_never_narrowed(widen, mx, staged):
    with pytest.raises(flux.DeviceError, match=r"mlx lacks float64, as Metal does.*flux\.f32"):
        staged(widen)(on_mlx(flux.ones32(2)))


def test_running_out_of_memory_is_explained_and_survived(mx):
    x = on_mlx(flux.ones32(2**23))
    with pytest.raises(flux.DeviceError, match="out of memory"):
        x[:, None] + x
    assert float(x[0] + 1) == 2


def test_a_step_that_mlx_compiles_still_heeds_new_numbers_and_checks(mx, monkeypatch):
    """On a GPU, a plan that keeps running is handed to ``mx.compile``."""

    def loss(model, rows):
        return np.sum(flux.gather(model[0], rows) ** 2)

    def trained(model):
        opt = flux.setup(flux.Descent(lambda step: 0.1 / (1 + step)), model)
        for step in range(12):
            flux.train_step(loss, model, np.array([step % 3, 0]), opt)
        with pytest.raises(IndexError, match="Index 3"):
            flux.train_step(loss, model, np.array([3, 0]), opt)
        return flux.cpu(model)

    compiled, compile = [], mx.compile
    monkeypatch.setattr(mx, "compile", lambda f: compiled.append(f) or compile(f))
    monkeypatch.setattr(trace_of("mlx").device, "is_gpu", True)
    assert_allclose(trained(on_mlx([flux.ones32(3)])), trained([flux.ones32(3)]), rtol=1e-6)
    assert compiled
