"""Checks of generated kernels, which are repeated for each compiler and processor."""

import itertools

import numpy as np
import pytest

import flux


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def assert_identical(got, want):
    np.testing.assert_array_equal(got, want, strict=True)


LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.mT.copy().mT,
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "spaced": lambda x: np.repeat(x, 3, axis=-1)[..., ::3],
    "one row": lambda x: np.broadcast_to(x[..., :1, :].copy(), x.shape),
    "one column": lambda x: np.broadcast_to(x[..., :1].copy(), x.shape),
}
PRODUCTS = [
    *(((13, 9), (9, 35), *pair) for pair in itertools.product(LAYOUTS, repeat=2)),
    *(((m, 5), (5, n), "dense", "dense") for m in (2, 7, 49) for n in (2, 32, 64, 65)),
    ((301, 270), (270, 523), "dense", "transposed"),  # several blocks each way
    ((301, 270), (270, 523), "transposed", "dense"),
    ((512, 70), (70, 140), "transposed", "dense"),  # both operands packed
    ((5, 20_011), (20_011, 7), "dense", "dense"),  # the inner axis in parts
    ((33, 9001), (9001, 130), "transposed", "reversed"),
    ((1001, 601), (601, 10), "dense", "dense"),  # streamed by rows
    ((61, 10_007), (10_007, 10), "transposed", "dense"),  # streamed by columns
    ((1031, 601), (601, 10), "transposed", "dense"),
    ((2, 515, 1030), (2, 1030, 19), "transposed", "spaced"),  # turned, with no parts
    *(((m, 300), (300, 1111), "dense", right) for m in (3, 8) for right in ("dense", "transposed")),
    *(((1, 70), (70, 99), "dense", right) for right in ("dense", "transposed", "spaced")),
    *(((99, 70), (70, 1), left, "dense") for left in ("dense", "transposed")),
    *(((5, 1, k), (5, k, n), "dense", "transposed") for k, n in [(64, 3), (3, 64)]),  # one query
    ((3, 1, 7, 5), (4, 5, 9), "reversed", "transposed"),  # stacks that broadcast
    ((2, 3, 9001), (2, 9001, 3), "dense", "spaced"),
    *(((m, k), (k, n), "dense", "dense") for m, k, n in [(1, 9, 35), (9, 1, 35), (35, 9, 1)]),
    *(((m, k), (k, n), "dense", "dense") for m, k, n in [(0, 3, 4), (3, 0, 4), (1, 0, 1)]),
]


def check_products(cases, dtype, f=np.matmul):
    """Small whole numbers make every sum exact, so one term too few or too many shows."""
    rng = np.random.default_rng(0)

    def whole(shape, layout):
        return LAYOUTS[layout](rng.integers(-4, 5, shape).astype(dtype))

    pairs = [(whole(a, left), whole(b, right)) for a, b, left, right in cases]
    results = flux.compile(lambda pairs: [f(*pair) for pair in pairs])(pairs)
    for case, pair, got in zip(cases, pairs, results, strict=True):
        np.testing.assert_array_equal(got, f(*pair), err_msg=str(case), strict=True)


SPECIALS = [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 1e-45, -1e-45, 1e-38, 3.4e38, -3.4e38]
MOST_ULPS = {np.exp: 1.5, np.log: 1.5, np.tanh: 3}


def check_elementary_functions():
    x = np.arange(0, 2**32, 4099).astype(np.uint32).view(np.float32)
    edges = np.concatenate([np.linspace(-105, -86, 10**4), np.linspace(88, 89.5, 10**4)])
    x = np.concatenate([x, np.float32(edges), np.float32(SPECIALS)])
    results = flux.compile(lambda x: [f(x) for f in MOST_ULPS])(x)
    for (f, most), got in zip(MOST_ULPS.items(), results, strict=True):
        with np.errstate(all="ignore"):
            want = f(x.astype(np.float64))
            rounded = want.astype(np.float32)
        finite, number = np.isfinite(rounded), ~np.isnan(rounded)
        assert_identical(got[~finite], rounded[~finite])
        assert_identical(np.signbit(got[number]), np.signbit(rounded[number]))
        ulp = np.spacing(np.minimum(abs(rounded[finite]), np.float32(3e38)))
        assert (abs(got[finite] - want[finite]) / ulp).max() <= most, f


def check_bad_indices():
    def store(table, i):
        table = table.copy()
        table[i] = 0
        return table

    uses = [
        lambda table, i: table[i],
        lambda table, i: np.sin(table[i, i]).sum(),
        lambda table, i: flux.gradient(lambda t: t[i].sum(), table),
        lambda table, i: flux.gradient(lambda t: flux.logitcrossentropy(t, i), table),
        store,
    ]
    for use in map(flux.compile, uses):
        for bad in 5, -6, 2**40, 2**63 - 1, -(2**63):
            with pytest.raises(IndexError, match=str(bad)):
                use(normal(5, 5), np.array([0, 1, bad, 2, 3]))
