"""Matrix products on the CPU: their results, their order of summation, and what they copy."""

import itertools
import tracemalloc
from functools import partial

import numpy as np
import pytest
from support.halves import HALVES
from support.kernel_checks import LAYOUTS, PRODUCTS, assert_identical, check_products, normal

import flux
from flux.backends.cpu import schedule
from flux.backends.cpu.products import summing
from flux.backends.cpu.products.blocking import Tile, blocking, parts_of, tasks_for
from flux.backends.cpu.source import SCRATCH_BYTES, VECTOR
from flux.backends.cpu.toolchain import Target, find_toolchain
from flux.compiler.kernels import Product
from flux.compiler.matrix_operands import Matrix, Run
from flux.dtypes import bfloat16
from flux.jit.precision import in_precision
from flux.ops import products

pytestmark = pytest.mark.usefixtures("native")


def kernel_names(f, *args):
    return [kernel.name for kernel in flux.explain(f, *args).kernels]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_products_are_exact_for_awkward_shapes_and_strides(dtype):
    check_products(PRODUCTS, dtype)


def test_an_epilogue_sees_each_element_of_its_product():
    def f(a, b):
        y = flux.relu(a @ b + b[..., :1, :]) * a[..., :1]
        return np.concatenate([np.where(y > 3, y, -1), y[..., :2]], axis=-1)

    check_products([case for case in PRODUCTS if min(*case[0], *case[1]) > 1][-14:], np.float32, f)


def test_nan_and_infinity_stay_in_their_rows_and_columns_of_a_product():
    a, b = np.ones((13, 9), np.float32), np.ones((9, 35), np.float32)
    a[12, 8], b[0, 34] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        assert_identical(flux.compile(np.matmul)(a, b), a @ b)


@pytest.mark.parametrize("target", [Target(16, 16), Target(16, 32), Target(32, 16), Target(64, 32)])
@pytest.mark.parametrize("dtype", [np.dtype("f4"), np.dtype("f8")])
def test_the_blocks_of_any_product_fit_the_scratch_space(target, dtype):
    sizes = [2, 9, 64, 65, 264, 270, 1024, 1031, 8192, 16_385, 10**6]
    for m, n, k, turned, threads in itertools.product(sizes, sizes, sizes, ["", "a", "b"], [1, 64]):
        a = Matrix.of(
            [(Run(m, 1),), (Run(k, m),)] if turned == "a" else [(Run(m, k),), (Run(k, 1),)], ()
        )
        b = Matrix.of(
            [(Run(k, 1),), (Run(n, k),)] if turned == "b" else [(Run(k, n),), (Run(n, 1),)], ()
        )
        tile = Tile.of(n, dtype, target)
        g = blocking(Product(a, b), n, tile, tasks_for(threads))
        packed = g.block_k * (g.width + g.packs_a * g.block_m)
        assert (2 * g.block_m * g.block_n + packed) * dtype.itemsize <= SCRATCH_BYTES
        assert g.block_m % 2 == g.block_n % g.width == 0
        assert g.block_n >= g.n or not 0 < g.n % g.block_n < VECTOR
        assert g.block_m >= n or not g.is_turned
        assert (tile.rows + 1) * tile.vectors + 1 <= target.registers


# The order of summation


def summed_in_order(a, b):
    """Add the terms of each segment, then the segments of each part, then the parts."""
    (m, k), n = a.shape, b.shape[1]
    part = -(-k // parts_of(1, m, n, k))

    def segment(start, stop):
        terms = np.multiply(a.T[start:stop, :, None], b[start:stop, None], order="C")
        return terms.sum(axis=0)  # NumPy adds along an outer axis one by one

    bounds = [(start, min(start + part, k)) for start in range(0, k, part)]
    return sum(sum(segment(i, min(i + 512, j)) for i in range(at, j, 512)) for at, j in bounds)


def test_the_order_of_summation_depends_on_the_sizes_alone(monkeypatch):
    few_rows = [(1, 600, 270), (3, 1023, 270), (8, 5000, 150), (5, 70_001, 3), (20, 700, 150)]
    pairs, wanted = [], []
    for m, k, n in [*few_rows, (700, 1100, 10), (50, 700, 150), (61, 9001, 30)]:
        # With eleven bits each, their products are exact, so fusing a multiply changes nothing.
        a, b = (x.astype(np.float16).astype(np.float32) for x in (normal(m, k), normal(k, n)))
        layouts = itertools.product(["dense", "transposed"], repeat=2)
        pairs += [(LAYOUTS[left](a), LAYOUTS[right](b)) for left, right in layouts]
        wanted += [summed_in_order(a, b)] * 4
    for most_tasks in 2, tasks_for(64):
        monkeypatch.setattr(schedule, "tasks_for", lambda threads, n=most_tasks: n)
        results = flux.compile(lambda pairs: [a @ b for a, b in pairs])(pairs)
        for got, want in zip(results, wanted, strict=True):
            assert_identical(got, want)


def test_every_tile_rounds_alike():
    a, b = normal(21, 700), normal(700, 64)
    widths = [64, 48, 32, 16, 8]
    whole, *narrower = flux.compile(lambda a, b: [a @ b[:, :n] for n in widths])(a, b)
    for got in narrower:
        assert_identical(got, whole[:, : got.shape[1]])


@pytest.mark.parametrize(("m", "k", "is_cut"), [(1024, 1100, False), (512, 2048, True)])
def test_bands_and_packing_change_no_bit_of_a_product(m, k, is_cut, monkeypatch):
    def f(a, b):
        y = (a * 2) @ b.T
        return y, y.max(1)

    args = normal(m, k), normal(20, k)
    names = kernel_names(f, *args)
    assert any(name.startswith("pack") for name in names) or is_cut
    assert any("chunks" in name and "matmul" in name for name in names) != is_cut
    want = flux.compile(f)(*args)[0]
    monkeypatch.setattr(schedule, "with_bands", list)
    monkeypatch.setattr(schedule, "with_packing", lambda steps, *_: steps)
    assert_identical(flux.compile(f)(*args)[0], want)


def test_a_long_inner_axis_stays_accurate():
    a, b = np.full((2, 2**20), 0.1, np.float32), np.ones((2**20, 2), np.float32)
    np.testing.assert_allclose(flux.compile(np.matmul)(a, b), 0.1 * 2**20, rtol=1e-5)


@pytest.mark.parametrize("right", ["dense", "transposed"])
def test_a_plan_for_any_size_gives_the_bits_of_a_plan_for_one(right):
    any_size = flux.compile(lambda a, b: a @ b)
    for m, k, n in [(40, 50, 60), (41, 52, 63), (3, 900, 333), (2, 7, 5), (300, 2100, 17)]:
        a, b = normal(m, k), LAYOUTS[right](normal(k, n))
        assert_identical(any_size(a, b), flux.compile(lambda a, b: a @ b)(a, b))


# Zeros in the left operand


def mostly_zeros(*shape, dtype=np.float32):
    return np.maximum(normal(*shape, dtype=dtype) - 0.8, 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_passing_over_zeros_changes_no_bit_of_a_product(dtype):
    sizes = [(61, 1100, 300), (9, 33, 128), (1500, 100, 270), (49, 4613, 520), (300, 700, 1030)]
    rights = [LAYOUTS["dense"], LAYOUTS["transposed"]]
    pairs = [
        (mostly_zeros(m, k, dtype=dtype), lay(normal(k, n, dtype=dtype)))
        for m, k, n in sizes
        for lay in rights
    ]
    spaced = [(LAYOUTS["spaced"](a), b) for a, b in pairs]  # which is never looked at for zeros
    found, wanted = flux.compile(lambda *lists: [[a @ b for a, b in each] for each in lists])(
        pairs, spaced
    )
    for got, want, (a, b) in zip(found, wanted, pairs, strict=True):
        assert_identical(got, want)
        np.testing.assert_allclose(got, a @ b, 1e-4, 1e-4)


def test_a_convolution_passes_over_zeros_within_each_row_of_its_window():
    x, kernel = np.rint(4 * mostly_zeros(2, 15, 15, 27)), np.rint(normal(3, 3, 27, 256))
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))
    wanted = np.einsum("nyxcij,ijco->nyxo", windows, kernel, optimize=True)
    assert_identical(flux.compile(flux.conv)(x, kernel), wanted)


def test_a_zero_times_a_weight_that_is_not_finite_is_nan():
    a, b = np.zeros((301, 200), np.float32), np.ones((200, 1024), np.float32)
    a[5, 7], a[300, 199], a[40, 0] = 2, np.nan, -np.inf
    b[0, 0], b[63, 127], b[70, 200], b[199, 1023] = np.inf, np.nan, -np.inf, np.nan
    with np.errstate(invalid="ignore"):
        assert_identical(flux.compile(np.matmul)(a, b), a @ b)


# Half precision


def check_against_float32(dtype, cases, layouts=("dense", "transposed")):
    """Each case has the sizes m, k and n. A product with tiles, in float32, is the measure."""
    layouts = [LAYOUTS[name] for name in layouts]
    pairs = [(normal(m, k), lay(normal(k, n, dtype=dtype))) for m, k, n in cases for lay in layouts]
    wide = [(a, LAYOUTS["spaced"](b.astype(np.float32))) for a, b in pairs]
    found, wanted = flux.compile(lambda *lists: [[a @ b for a, b in each] for each in lists])(
        pairs, wide
    )
    for got, want in zip(found, wanted, strict=True):
        assert_identical(got, want)


ONE_ROW = [(1, 577, 270), (1, 5000, 33), (1, 40, 33)]


def test_one_row_gives_the_bits_that_tiles_do():
    check_against_float32(np.float32, ONE_ROW)
    check_against_float32(bfloat16(), ONE_ROW, ["dense"])


def test_a_few_rows_meet_a_tied_weight_alike_in_every_plan():
    sizes = [*ONE_ROW, (3, 577, 270), (8, 9, 33)]
    cases = [((m, k), (k, n), "dense", "transposed") for m, k, n in sizes]
    check_products([*cases, ((3, 1, 70), (3, 70, 5), "dense", "transposed")], bfloat16())
    any_size = flux.compile(lambda x, table: x @ table.T)
    for m, k, n in [(2, 50, 60), (3, 5000, 33), (8, 577, 270), (9, 577, 270), (5, 70, 99)]:
        args = normal(m, k), normal(n, k, dtype=bfloat16())
        assert_identical(any_size(*args), flux.compile(lambda x, table: x @ table.T)(*args))


@pytest.mark.slow
def test_threads_that_share_a_loop_s_rows_change_no_bit_with_a_tied_weight(monkeypatch):
    def looped(threads, rows):
        def f(x, table):
            return flux.scan(lambda h, _: (np.tanh(h @ table.T), None), x, length=200)[0]

        monkeypatch.setattr(schedule, "thread_count", lambda: threads)
        return flux.compile(f)(x[:rows], table)

    x, table = normal(16, 70), normal(70, 70, dtype=bfloat16())
    for rows in 6, 16:
        assert_identical(looped(16, rows), looped(1, rows))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_any_product_with_halves_gives_the_bits_of_float32(dtype):
    check_against_float32(dtype, [(2, 9, 3), (2, 1100, 70), (8, 600, 99)], ["dense"])
    check_against_float32(dtype, [(20, 700, 150), (1200, 70, 99)])  # the last is packed ahead
    check_products(PRODUCTS, dtype)


@pytest.mark.parametrize("run", [flux.compile, flux.identity], ids=["compiled", "eager"])
def test_a_few_rows_make_no_wider_copy_of_a_weight(run):
    def f(dense, tied, x):
        return tied(dense(x))

    weight = normal(577, 2048, dtype=bfloat16())
    args, f = (*(flux.Dense(w, bias=False) for w in (weight, weight.T)), normal(1, 577)), run(f)
    f(*args)
    tracemalloc.start()
    try:
        f(*args)
        assert tracemalloc.get_traced_memory()[1] < weight.nbytes / 10
    finally:
        tracemalloc.stop()
    assert all(name.startswith("matmul") for name in kernel_names(f, *args))


def test_with_no_compiler_a_weight_is_widened_in_blocks(monkeypatch):
    monkeypatch.setattr(products, "_WIDENED_AT_ONCE", 50)
    a, b = normal(3, 2, 7), normal(3, 7, 9, dtype=bfloat16())
    np.testing.assert_allclose(products.product(a, b), a @ b, 1e-5, 1e-6, strict=True)


@pytest.fixture
def pairs():
    if not find_toolchain().target.has_pairs:
        pytest.skip("this processor gains nothing from bfloat16")


@pytest.mark.slow
def test_coarse_products_are_exact_for_small_whole_numbers(pairs, monkeypatch):
    monkeypatch.setattr(summing, "_SHORTEST_SIDE", 5)
    in_precision("bf16", check_products)(PRODUCTS, np.float32)
    x, kernel = (np.rint(2 * normal(*shape)) for shape in [(5, 9, 11, 21), (3, 3, 21, 70)])
    f = partial(
        flux.gradient, lambda x, kernel: np.sum(flux.conv(x, kernel, 2, 1) * kernel[0, 0, 0])
    )
    for got, want in zip(
        in_precision("bf16", flux.compile(f))(x, kernel), f(x, kernel), strict=True
    ):
        assert_identical(got, want)


def test_a_step_in_bfloat16_rounds_the_operands_of_products_and_nothing_else(pairs):
    x, g = normal(2, 130, 130)
    weight = np.zeros_like(x)
    opt = flux.setup(flux.Descent(1.0), weight)
    for precision, narrowed in ("bf16", flux.bf16), ("f32", flux.f32):
        weight[:] = 0
        flux.train(lambda w, x, g: np.sum(x @ w * g), weight, [(x, g)], opt, precision=precision)
        np.testing.assert_allclose(-weight, narrowed(x).T @ narrowed(g), 0, 1e-4, strict=True)


def test_an_unknown_precision_is_refused():
    with pytest.raises(ValueError, match="precision must be 'f32' or 'bf16', not 'f16'"):
        flux.fit(flux.Dense(2, 2), np.eye(2), np.eye(2), flux.mse, precision="f16")


# Inference


@pytest.mark.parametrize("rows", [1, 5])
def test_a_few_rows_read_each_weight_once_where_it_lies(rows):
    def f(x, w, table):
        h = np.tanh(x @ w.astype(x.dtype) + 1)
        return np.einsum("bi,oi->bo", h, table), h @ table.T[:, 100:], w @ h[0]

    names = kernel_names(f, normal(rows, 300), normal(300, 200), normal(900, 200))
    operations = sorted(name.partition(" over ")[0] for name in names)
    assert operations == ["matmul", "matmul", "matmul", "matmul, add, tanh"]


def test_one_query_meets_its_cache_in_two_products():
    def attend(query, keys, values):
        return flux.dot_product_attention(query, keys, values, nheads=2)

    names = kernel_names(attend, normal(1, 128), normal(40, 128), -normal(40, 128))
    assert sum("matmul" in name for name in names) == 2
