"""Numbers at the ends of their ranges, long sums, and functions that have no gradient."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.halves import HALVES, assert_same_numbers

import flux
from conformance.comparing import assert_agrees, lacks, normal


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("dtype", [*HALVES, np.float32], ids=str)
def test_neighbouring_floats_are_numpys(dtype, move):
    limits = np.finfo(dtype)
    x = np.array([0, 1, 2, 0.3, limits.tiny, limits.max, np.inf, np.nan], dtype)
    x = np.concatenate([x, -x])
    for f in np.spacing, lambda x: np.nextafter(x[:, None], x), lambda x: np.nextafter(x, 1):
        assert_same_numbers(flux.cpu(f(move(x))), f(x))


@pytest.mark.parametrize("dtype", ["i1", "u1", "i4", "i8", "f4"])
def test_quotients_and_remainders_do_not_overflow(dtype, device):
    if dtype == "f4":
        edges = [np.inf, -np.inf, 0.5]
    else:
        edges = [np.iinfo(dtype).min, np.iinfo(dtype).min + 1, np.iinfo(dtype).max // 4 * 3]
    x = np.concatenate([np.array(edges, dtype), np.array([0, 1, -1, 3, -7]).astype(dtype)])

    def divided(x):
        return [f(x[:, None], x) for f in (np.floor_divide, np.remainder, np.fmod)]

    assert_agrees(device, flux.compile, divided, x)


def test_a_huge_power_of_two_may_scale_a_tiny_number(move):
    x, n = np.float32([1e-30, 0, 1e30, 3]), np.int32([150, 200, -150, 2])
    assert_allclose(flux.cpu(np.ldexp(move(x), move(n))), np.ldexp(x, n), rtol=1e-6)


def test_an_integer_to_a_negative_power_raises(move, staged):
    with pytest.raises(ValueError, match="negative integer powers"):
        staged(np.power)(*move((np.int32([2, 2]), np.int32([3, -1]))))


@pytest.mark.parametrize("axis", [None, 0, (0, 2)], ids=str)
def test_a_long_sum_keeps_its_digits(axis, move):
    x = np.full((300_001, 3, 2), 0.1, np.float32)
    found = flux.compile(lambda x: np.mean(x, axis))(move(x))
    assert_allclose(flux.cpu(found), np.mean(x, axis, np.float64), rtol=2e-5)


def test_a_number_is_added_at_places_with_no_wider_dtype(device, staged):
    def counted(x):
        np.add.at(x, [0, 0, 2], 1)

    assert_agrees(device, staged, counted, normal(3))


def test_functions_with_no_gradient(device, staged):
    def stepwise(x, labels):
        gaps = np.where(x > 1, np.nan, x)
        bins = np.float32([-1, 0, 0.5])
        return [
            *(np.isin(labels, known) for known in ([3, 9, 0], labels[:2], labels[:0])),
            np.isin([0, 1], labels, invert=True),
            *(np.digitize(x, bins), np.digitize(x, bins[::-1], right=True)),
            *(np.nanargmax(gaps), np.nanargmin(gaps, 1, keepdims=True), np.nanargmax(labels)),
            *(np.isreal(x), np.iscomplex(x), np.lexsort((x[0], labels))),
            *(np.array_equiv(x, other) for other in (x[None], x[0], x.T)),
        ]

    assert_agrees(device, staged, stepwise, normal(3, 4), np.array([3, 0, 3, 2]))


def test_the_rank_of_a_matrix(device, move):
    x = normal(2, 4, 3)
    x[0, :, 0] = x[0, :, 1]
    if device in ("opencl", "mlx"):
        with pytest.raises(flux.DeviceError, match="lacks"):
            np.linalg.matrix_rank(move(x))
    else:
        assert flux.cpu(np.linalg.matrix_rank(move(x))).tolist() == [2, 3]


@pytest.mark.parametrize("n", [6, 7, 20])
def test_real_transforms_of_a_view_and_of_any_spectrum(n, device, staged):
    if lacks(device, np.complex64):
        pytest.skip(f"{device} has no complex numbers")

    def transformed(x):
        return np.fft.irfft(np.fft.rfft(x[1:]) * (1 + 2j), n)

    assert_agrees(device, staged, transformed, normal(9))
