"""Checks of float16 and bfloat16, for any compiler or device. ``run`` calls a function there."""

import numpy as np

import flux
from flux.dtypes import bfloat16
from flux.jit.precision import in_precision
from support.kernel_checks import check_products

HALVES = [np.dtype(np.float16), bfloat16()]


def compiled(f, *args):
    return flux.compile(f)(*args)


def assert_same_numbers(got, want):
    """NaN equals NaN, and the two zeros differ."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    got, want = got.astype(np.float64), want.astype(np.float64)
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got) & (got == 0), np.signbit(want) & (want == 0))


def every(dtype):
    return np.arange(2**16, dtype=np.uint16).view(dtype)


@np.errstate(all="ignore")
def check_conversions(dtype, run=compiled, wide=np.float32):
    """Widen every half, and round each point midway between two, with its neighbours."""
    halves = every(dtype)
    exact = halves.astype(wide)
    midway = exact[:-1] + (exact[1:] - exact[:-1]) / 2
    beyond = np.geomspace(float(np.finfo(dtype).max), 3.4e38 if dtype == np.float16 else 3.402e38)
    near = [np.nextafter(midway, side * np.inf) for side in (1, -1)]
    given = np.concatenate([exact, midway, *near, beyond.astype(wide), wide([65520, 3.4e38])])
    widened, rounded = run(lambda h, x: (h.astype(wide), x.astype(dtype)), halves, given)
    assert_same_numbers(widened, exact)
    assert_same_numbers(rounded, given.astype(dtype))


@np.errstate(all="ignore")
def check_arithmetic(dtype, run=compiled):
    """Each step is rounded, as NumPy rounds it, however many share a kernel."""

    def f(x, y, rows):
        z = np.maximum((x * y + 0.1) / 3 - x, -y)
        joined = np.concatenate([z[rows], np.pad(x, ((1, 0), (0, 0)))])
        return joined, np.where(x > 0.3, z, 2), z * (rows[0] > 0), z.max(1), z.argmax(0), x + y[0]

    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 37, 50)).astype(dtype)
    args = x, y, rng.integers(37, size=9)
    for got, want in zip(run(f, *args), f(*args), strict=True):
        assert_same_numbers(got, want)


def check_sums(dtype, run=compiled):
    """In half precision itself, adding ones would get no further than 256 or 2,048."""

    def f(x):
        groups = flux.scatter("add", x, np.zeros(len(x), int), 1)
        return x.sum(0), x.mean(0) * 4096, np.cumsum(x, 0)[-1], groups[0], np.dot(x[:, 0], x)

    for total in run(f, np.ones((4096, 2), dtype)):
        assert_same_numbers(total, np.full(2, 4096, dtype))


def check_kernels():
    """All that a compiler or a processor has instructions of its own for."""
    layouts = "dense", "transposed"
    cases = [((m, 70), (70, 99), "dense", right) for m in (1, 65) for right in layouts]
    for dtype in HALVES:
        check_conversions(dtype)
        check_products(cases, dtype)
    in_precision("bf16", check_products)([((65, 71), (71, 99), a, a) for a in layouts], np.float32)
