"""Loops on a device: repeated launches, or else its laps written out."""

from functools import partial

import numpy as np
import pytest
from support.loops import PROGRAMS, check_random_program, operands, recurrent, settling

import flux
from conformance.comparing import assert_agrees, lacks


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda f: f.__name__)
def test_values_and_gradients(device, staged, program):
    f = partial(flux.withgradient, partial(program, flux.scan))
    assert_agrees(device, staged, f, *operands(5, dtype=np.float32), looser=4)


@pytest.mark.parametrize("laps", [0, 1])
def test_few_laps(device, staged, laps):
    f = partial(flux.withgradient, partial(recurrent, flux.scan))
    assert_agrees(device, staged, f, *operands(laps, dtype=np.float32))


def test_float16(device, staged):
    if not lacks(device, np.float16):
        f = partial(flux.withgradient, partial(recurrent, flux.scan))
        assert_agrees(device, staged, f, *operands(3, dtype=np.float16))


def test_a_plan_that_runs_again_sees_its_new_inputs(device):
    f = partial(flux.withgradient, partial(recurrent, flux.scan))
    compiled = flux.compile(f)
    for seed in range(4):
        assert_agrees(device, lambda _: compiled, f, *operands(dtype=np.float32, seed=seed))


def test_dropout_has_the_masks_of_the_cpu(device, staged):
    def masks(x):
        flux.trainmode(layer := flux.Dropout(0.5))
        return flux.scan(lambda x, _: (x, layer(x)), x, length=4)[1]

    assert_agrees(device, staged, masks, flux.ones32(3, 20))


def test_a_check_inside_raises_its_error(move, staged):
    def looked_up(table, indices):
        return flux.scan(lambda total, i: (total + flux.gather(table, i), None), table[0], indices)

    with pytest.raises(IndexError, match="Index 7 is out of range"):
        staged(looked_up)(*move((flux.ones32(4, 3), np.array([0, 3, 7, 1], np.int32))))


@pytest.mark.parametrize("seed", range(3))
def test_a_random_loop_whose_sizes_change(device, move, seed):
    if not lacks(device, np.float64):
        check_random_program(seed, move=move)


def test_while_loop(device, staged):
    def total(xs, w):
        return np.sum(flux.vmap(lambda x: settling(flux.while_loop, x, w))(xs))

    xs, w = np.float32([[1, -2], [0, 0], [9, 5]]), np.float32([[0.5, -1], [0.3, 0.2]])
    assert_agrees(device, staged, partial(flux.withgradient, total), xs, w, looser=4)


def test_while_loop_with_a_step_that_has_no_kernel(device, staged):
    def f(x):
        return flux.while_loop(lambda x: x[0] < 9, lambda x: np.cumsum(np.sort(x))[::-1], x)

    assert_agrees(device, staged, f, np.float32([1, 0.5, 2]))


@pytest.mark.slow
def test_odeint(device, staged):
    def loss(w, y0):
        return np.sum(flux.odeint(lambda t, y: np.tanh(y @ w), y0, [0, 0.3, 1], rtol=1e-4) ** 2)

    w, y0 = np.float32([[0.5, -1], [0.3, 0.2]]), np.float32([[1, -2], [0.5, 0]])
    assert_agrees(device, staged, partial(flux.withgradient, loss), w, y0, looser=20)
