"""Float16 and bfloat16 give NumPy's numbers, with sums in float32."""

import numpy as np
import pytest
from support import halves
from support.halves import HALVES

import flux
from conformance.comparing import assert_agrees, lacks, normal, with_gradients

pytestmark = pytest.mark.parametrize("dtype", HALVES, ids=str)


@pytest.fixture
def run(device):
    return lambda f, *args: flux.cpu(flux.compile(f)(*flux.gpu(args, device)))


def test_conversions_are_exact(dtype, device, run):
    halves.check_conversions(dtype, run)
    if not lacks(device, np.float64):
        halves.check_conversions(dtype, run, np.float64)


def test_each_step_is_rounded(dtype, run):
    halves.check_arithmetic(dtype, run)


def test_sums_are_in_float32(dtype, run):
    halves.check_sums(dtype, run)


def test_products_with_a_weight(dtype, device):
    def f(few, many, weight):
        return few @ weight, many @ weight, few @ weight.T, weight @ few.T, few[0] @ weight

    args = normal(2, 70), normal(80, 70), normal(70, 70, dtype=dtype)
    assert_agrees(device, flux.compile, with_gradients(f), *args)


def test_a_model_trains(dtype, device):
    def trained(model, tokens):
        opt = flux.setup(flux.Descent(0.1), model)
        return flux.train_step(lambda m, x: np.mean(m(x) ** 2), model, tokens, opt)

    layers = flux.Embedding(9, 8), flux.Conv((3,), 8, 20, np.tanh), flux.LayerNorm(20)
    model = flux.Chain(*layers, flux.RNN(20, 6), flux.Dense(6, 2))
    model = flux.f16(model) if dtype == np.float16 else flux.bf16(model)
    assert_agrees(device, lambda f: f, trained, model, np.arange(20).reshape(4, 5) % 9)
