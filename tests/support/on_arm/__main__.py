"""``python -m support.on_arm CHECK ...``: compares native code on Arm with NumPy here."""

import sys

import numpy as np

import flux
from flux import Chain, Conv, Dense, relu
from flux.backends.cpu.toolchain import find_toolchain
from support import halves, kernel_checks, optimising, random_programs, small_functions
from support.on_arm import THREADS, emulated


def check_training(make, x):
    """Take three steps of Adam both ways, from one seed, so that the dropout masks agree too."""

    def loss(model, x, labels):
        return flux.logitcrossentropy(model(x), labels)

    def trained(compiled):
        flux.seed(0)
        model = make()
        opt, batch = flux.setup(flux.Adam(0.01, eps=1e-3), model), (x, np.arange(len(x)) % 10)
        losses = [flux.train_step(loss, model, batch, opt, compile=compiled) for _ in range(3)]
        return [np.array(losses), *flux.params(model)]

    with optimising.native_from(np.inf):
        wanted = trained(False)
    assert wanted[0][-1] < wanted[0][0]
    for got, want in zip(trained(True), wanted, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, strict=True)


def mlp():
    def make():
        return Chain(Dense(70, 50, np.tanh), flux.Dropout(0.2), Dense(50, 10))

    check_training(make, flux.randn32(201, 70))


def convnet():
    def make():
        features = Conv((3, 3), 3, 8, padding=1), flux.BatchNorm(8, relu), flux.MaxPool(2)
        return Chain(*features, Conv((3, 3), 8, 20, relu), flux.flatten, Dense(320, 10))

    check_training(make, flux.randn32(64, 12, 12, 3))


def attention():
    def make():
        return Chain(flux.Embedding(50, 8), optimising.transformer(), flux.flatten, Dense(128, 10))

    check_training(make, np.random.default_rng(0).integers(50, size=(64, 16)))


def bands():
    for name in optimising.MODELS:
        optimising.check_compiled(name)


def products():
    for dtype in np.float32, np.float64:
        kernel_checks.check_products(kernel_checks.PRODUCTS, dtype)


def programs():
    """Every operation, in all dtypes: signed bytes, NaN, casts, reductions and scatters too."""
    seeds = range(len(random_programs.OPERATIONS))
    random_programs.check_values([random_programs.random_program(seed) for seed in seeds])


def integers():
    """Here Arm and x86 differ: a plain char is unsigned, and dividing by zero does not trap."""

    def f(small, wide):
        return small * 0.5, small.max(), small < 0, small * small, wide // small, wide % small

    small = np.arange(-128, 128).astype(np.int8)
    wide = np.resize([-(2**63), 2**63 - 1, -7, 7, 0], 256)
    with np.errstate(all="ignore"):
        wanted = f(small, wide)
    for got, want in zip(flux.compile(f)(small, wide), wanted, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def one_kernel():
    f, points = (
        small_functions.per_example(small_functions.dihedral),
        small_functions.examples(2001),
    )
    (angles, (grads,)), (want, (want_grads,)) = flux.compile(f)(points), f(points)
    np.testing.assert_allclose(angles, want, rtol=1e-11)
    np.testing.assert_allclose(grads, want_grads, rtol=1e-9, atol=1e-11)


CHECKS = {f.__name__: f for f in (mlp, convnet, attention, bands, products, programs)}
CHECKS |= {"integers": integers, "one_kernel": one_kernel}
CHECKS |= {"curves": kernel_checks.check_elementary_functions}
CHECKS |= {"halves": halves.check_kernels}
CHECKS |= {"indices": kernel_checks.check_bad_indices}

with emulated() as guest:
    idle = guest.threads
    for name in sys.argv[1:]:
        calls = guest.calls
        flux.seed(0)
        CHECKS[name]()
        assert guest.calls > calls, f"nothing of {name} ran on Arm"
    assert guest.threads == idle + THREADS - 1, "the pool never started"
print(find_toolchain().target)
