import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import optional

import flux

SOURCES = [
    "RandomFlip(direction='both', p=0.4)",
    "RandomCrop((6, 5), padding=2, fill=0.5)",
    "RandomRotation(30)",
    "RandomErasing(p=0.9)",
]


def made(source):
    return eval(f"flux.{source}")


def copies(count, height=6, width=5):
    image = np.arange(1, height * width * 2 + 1, dtype=np.float32).reshape(height, width, 2)
    return np.repeat(image[None], count, axis=0)


def training(layer):
    flux.trainmode(layer)
    return layer


@pytest.fixture(params=SOURCES)
def layer(request):
    return made(request.param)


def test_it_acts_only_in_training_and_on_each_image_apart(layer):
    x = copies(40)
    assert repr(layer) in SOURCES
    assert_array_equal(layer(x), x)
    y, _ = flux.pullback(lambda layer, x: layer(x), layer, x)
    assert (y.shape, y.dtype) == (x.shape, x.dtype)
    assert len(np.unique(y, axis=0)) >= 4
    assert len(np.unique(flux.vmap(training(layer))(x), axis=0)) >= 4
    assert layer(x[:0]).shape == (0, 6, 5, 2)


def test_two_derivatives_agree_with_finite_differences(layer):
    def f(x):
        flux.seed(0)
        return training(layer)(x) ** 2

    assert flux.gradcheck(f, copies(2) / 60, order=2)


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.uint8])
def test_the_dtype_is_the_same_in_both_modes(layer, dtype):
    is_interpolated = isinstance(layer, flux.RandomRotation) and dtype == np.uint8
    x = copies(3).astype(dtype)
    assert layer(x).dtype == training(layer)(x).dtype == (np.float32 if is_interpolated else dtype)


def test_compiled_draws_equal_eager_ones_as_the_sizes_change(native):
    model = training(flux.Chain(flux.RandomFlip(), *map(made, SOURCES)))
    compiled = flux.compile(model)
    for shape in (4, 6, 5), (3, 7, 9), (5, 9, 6):
        flux.seed(1)
        eager = model(x := copies(*shape))
        flux.seed(1)
        assert_allclose(compiled(x), eager, atol=1e-4)


def test_a_flip_mirrors_the_axis_that_it_names():
    x = copies(2000)
    assert_array_equal(training(flux.RandomFlip("vertical", p=1))(x), x[:, ::-1])
    y = training(flux.RandomFlip(p=0.25))(x)
    is_flipped = (y == x[:, :, ::-1]).all((1, 2, 3))
    assert_array_equal(y[~is_flipped], x[~is_flipped])
    assert is_flipped.mean() == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize(("size", "padding"), [((4, 4), 0), ((6, 5), 1), ((8, 4), 2)])
def test_a_crop_takes_every_window_equally_often_and_else_the_middle(size, padding):
    x, layer = copies(3000), flux.RandomCrop(size, padding=padding, fill=-1)
    padded = np.pad(x[0], [(padding, padding)] * 2 + [(0, 0)], constant_values=-1)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (*size, 2))[:, :, 0]
    assert_array_equal(layer(x[0]), windows[(len(windows) - 1) // 2, (windows.shape[1] - 1) // 2])
    counts = (training(layer)(x)[:, None, None] == windows).all((3, 4, 5)).sum(0)
    assert counts.sum() == 3000
    assert_allclose(counts, counts.mean(), rtol=0.35)


def test_a_rotation_equals_scipys():
    x = np.random.default_rng(0).random((2, 9, 12, 3), np.float32)
    options = {"reshape": False, "order": 1, "mode": "grid-constant", "cval": 0.5}
    wanted = optional("scipy.ndimage").rotate(x, 25, (1, 2), **options)
    assert_allclose(training(flux.RandomRotation((25, 25), fill=0.5))(x), wanted, atol=1e-5)


def test_angles_fill_their_range():
    ramp = np.broadcast_to(np.arange(-2.0, 3)[:, None], (2000, 5, 5, 1))
    angles = np.degrees(np.arcsin(training(flux.RandomRotation(20))(ramp)[:, 1, 2, 0]))
    assert_allclose(np.quantile(angles, [0, 0.25, 0.5, 1]), [-20, -10, 0, 20], atol=1.5)


def test_erasing_covers_one_rectangle_of_the_right_size():
    layer = training(flux.RandomErasing(0.7, area=(0.08, 0.08), ratio=(2, 2), fill=-1))
    is_erased = (layer(copies(2000, 20, 20)) == -1).all(-1)
    hit = is_erased[is_erased.any((1, 2))]
    assert len(hit) == pytest.approx(1400, abs=70)
    assert {(m.any(1).sum(), m.any(0).sum(), m.sum()) for m in hit} == {(8, 4, 32)}
    assert hit.any(0).all()


@pytest.mark.parametrize("rng", [None, 3])
def test_a_resumed_run_draws_what_an_unbroken_one_would(tmp_path, rng):
    changes = flux.RandomFlip(rng=rng), flux.RandomRotation(9, rng=rng), flux.RandomErasing(rng=rng)
    model = flux.Chain(*changes, flux.RandomCrop(4, rng=rng), flux.flatten, flux.Dense(32, 1))
    fresh, opt = copy.deepcopy(model), flux.setup(flux.Adam(), model)

    def epoch(model, opt):
        return flux.fit(model, copies(8), np.ones((8, 1)), flux.mse, opt, compile=False)["loss"]

    epoch(model, opt)
    flux.save(tmp_path / "run.h5", model, opt)
    wanted = epoch(model, opt)
    flux.load(tmp_path / "run.h5", fresh, opt := flux.setup(flux.Adam(), fresh))
    assert epoch(fresh, opt) == wanted


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("RandomFlip(0.5)", "any probability as p="),
        ("RandomFlip()(copies(2)[..., 0])", "Grey images need an axis"),
        ("RandomCrop(7)(copies(2))", "at least 7 by 7 pixels"),
        ("RandomCrop((4, 4, 3))", "a side or"),
        ("RandomCrop(4, padding=-1)", "pixels for padding"),
        ("RandomRotation(0.1)", "as in Keras. Multiply it by 360"),
        ("RandomRotation((-0.2, 0.3))", "as in Keras"),
        ("RandomRotation((5, -5))", "lowest, highest"),
        ("RandomErasing(2)", "0 <= p <= 1"),
        ("RandomErasing(area=0.2)", "for area"),
    ],
)
def test_a_wrong_call_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        eval(f"flux.{call}")
