"""Every loss against PyTorch, or its formula written in PyTorch; then edges and bad input."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import optional
from support.directions import assert_directions_agree
from support.tables.losses import DRAWS, LOSSES

import flux

INF = np.inf


WHOLE_BATCH = ["dice_coeff_loss", "tversky_loss"]
BY_CLASS = ["crossentropy", "logitcrossentropy", "kldivergence", "focal_loss"]
every_loss = pytest.mark.parametrize("name", LOSSES)


def drawn(name, seed, dtype=np.float64):
    """A configured loss, its prediction and target, and the setting. Targets stay float64."""
    rng = np.random.default_rng(seed)
    shape, setting = rng.integers(2, 5, rng.integers(2, 4)), np.float64(rng.uniform(0.2, 0.9))
    predictions, targets, keyword, _ = LOSSES[name]
    loss = partial(getattr(flux, name), **({keyword: setting} if keyword else {}))
    return loss, DRAWS[predictions](rng, shape).astype(dtype), DRAWS[targets](rng, shape), setting


def value_and_gradient(loss, prediction, target):
    value, (grad,) = flux.withgradient(lambda p: loss(p, target), prediction)
    return value, grad


def assert_all_match_pytorch(seed, dtype, staged):
    torch, tolerance = optional("torch"), {np.float32: 2e-5, np.float64: 1e-12}[dtype]
    cases = {name: drawn(name, seed, dtype) for name in LOSSES}
    run = staged(lambda pairs: [value_and_gradient(cases[n][0], *pairs[n]) for n in LOSSES])
    found = run({name: case[1:3] for name, case in cases.items()})
    for (name, (_, p, y, setting)), (value, grad) in zip(cases.items(), found, strict=True):
        p = torch.tensor(p, dtype=torch.float64, requires_grad=True)
        expected = LOSSES[name][-1](torch.nn.functional, p, torch.tensor(y), float(setting))
        expected.backward()
        assert value.dtype == grad.dtype == dtype, name
        assert_allclose(value, expected.item(), tolerance, err_msg=name)
        assert_allclose(grad, p.grad.numpy(), tolerance, tolerance / 100, err_msg=name)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("seed", range(8))
def test_losses_match_pytorch_in_value_and_gradient(seed, dtype):
    assert_all_match_pytorch(seed, dtype, lambda f: f)


def test_compiled_losses_match_pytorch_in_value_and_gradient(native):
    assert_all_match_pytorch(8, np.float32, flux.compile)


@every_loss
def test_a_loss_agrees_with_finite_differences_in_both_arguments_to_second_order(name):
    loss, p, y, _ = drawn(name, 1)
    assert flux.gradcheck(loss, p[:2], y[:2], order=2)
    assert_directions_agree(loss, p, y)


@every_loss
def test_a_loss_keeps_half_precision_and_passes_nan_on(name):
    loss, p, y, _ = drawn(name, 2, np.float16)
    assert_allclose(loss(p, y), np.float16(loss(np.float64(p), y)), 0.02, strict=True)
    p.flat[0] = np.nan
    assert np.isnan(loss(p, y))


@pytest.mark.parametrize("name", [name for name in LOSSES if name not in WHOLE_BATCH])
def test_agg_folds_the_losses_of_the_examples(name):
    loss, p, y, _ = drawn(name, 3)
    each = loss(p, y, agg=flux.identity)
    assert each.shape == (p.shape[:-1] if name in BY_CLASS else p.shape)
    assert_allclose([loss(p, y), loss(p, y, agg=np.sum)], [each.mean(), each.sum()])
    with pytest.raises(TypeError, match=f"^{name} needs a function for agg.* but got 'sum'"):
        loss(p, y, agg="sum")


@pytest.mark.parametrize("name", [name for name in LOSSES if name not in BY_CLASS])
def test_one_number_stands_for_a_whole_target(name):
    loss, p, _, _ = drawn(name, 4)
    assert loss(p, 1) == pytest.approx(loss(p, np.ones(p.shape, bool)))


@pytest.mark.parametrize("name", BY_CLASS + WHOLE_BATCH)
def test_labels_and_one_hot_targets_mean_the_same(name):
    loss, p, y, _ = drawn(name, 5)
    labels, classes = y.argmax(-1), y.shape[-1]
    value, grad = value_and_gradient(loss, p, np.eye(classes)[labels])
    for target in labels, labels.tolist(), flux.onehotbatch(labels, range(classes)):
        found = value_and_gradient(loss, p, target)
        assert_allclose(found[0], value)
        assert_allclose(found[1], grad)
    with pytest.raises(IndexError, match=f"Label {classes} is out of range"):
        loss(p, np.full_like(labels, classes))


@pytest.mark.parametrize("name", BY_CLASS)
def test_classes_may_lie_along_any_axis(name):
    loss, p, y, _ = drawn(name, 6)
    assert loss(p.T, y.T, axis=0) == pytest.approx(loss(p, y))
    assert loss(p.T, y.argmax(-1).T, axis=0) == pytest.approx(loss(p, y.argmax(-1)))


def test_losses_are_right_at_their_edges(staged):
    eps, exact = np.finfo(np.float32).eps, {"eps": 0}
    cases = [  # loss, options, prediction, target, value, gradient
        ("logitbinarycrossentropy", {}, [1e30, -1e4], [0, 1], 5e29, [0.5, -0.5]),
        ("logitbinarycrossentropy", {}, [INF, -INF], [1, 0], 0, [0, 0]),
        ("logitbinarycrossentropy", {}, [-50, -50], [0, 0], np.exp(-50), [np.exp(-50) / 2] * 2),
        ("binarycrossentropy", {}, [0, 1], [1, 0], -np.log(eps), [-0.5 / eps, 0.5 / eps]),
        ("binarycrossentropy", exact, [0, 1], [0, 1], 0, [0.5, -0.5]),
        ("binary_focal_loss", {"agg": np.sum}, [1, 1], [0, 1], -np.log(eps), [1 / eps, 0]),
        ("focal_loss", {"gamma": 0.5}, [0, 1], [0, 1], 0, [0, 0]),
        ("focal_loss", {"gamma": 0, "eps": 0}, [0, 1], [0, 1], 0, [0, -1]),
        ("kldivergence", exact, [0, 1], [0, 1], 0, [0, -1]),
        ("poisson_loss", {}, [0, 1], [0, 1], 0.5, [0.5, 0]),
        ("huber_loss", {}, [1e30, -1], [0, 0], 5e29, [0.5, -0.5]),
        ("mae", {}, [0, 1], [0, 0], 0.5, [0, 0.5]),
        ("hinge_loss", {}, [1, -INF], [1, -1], 0, [0, 0]),
        ("dice_coeff_loss", {}, [0, 0], [0, 0], 0, [0, 0]),
    ]
    losses = [partial(getattr(flux, name), **options) for name, options, *_ in cases]
    run = staged(lambda pairs: [value_and_gradient(f, *pairs[i]) for i, f in enumerate(losses)])
    found = run([(np.float32(case[2]), np.float32(case[3])) for case in cases])
    for (name, *_, value, grad), ours in zip(cases, found, strict=True):
        assert_allclose([ours[0], *ours[1]], [value, *grad], rtol=1e-5, err_msg=name)


def test_huber_loss_is_curved_at_zero_error():
    assert flux.gradient(lambda p: flux.gradient(flux.huber_loss, p, 0.0)[0], 0.0) == (1,)


def test_the_defaults_are_those_of_flux_jl():
    p, y = np.array([0.5, 0.25, 0.25]), np.array([1, 0, 0])
    assert flux.tversky_loss(p, y) == pytest.approx(1 - 1.5 / (1.5 + 0.7 * 0.5 + 0.3 * 0.5))
    assert flux.dice_coeff_loss(p, y) == pytest.approx(1 - 2 / 2.375)
    assert flux.focal_loss(p, y) == flux.binary_focal_loss(0.5, 1) == pytest.approx(np.log(2) / 4)
    assert flux.siamese_contrastive_loss(0.25, 1) == 0.75**2
    assert flux.huber_loss(3, 0) == 2.5
    assert flux.msle(np.float32(0), 1) == pytest.approx((23 * np.log(2)) ** 2)


def test_overlaps_of_large_half_precision_masks_do_not_overflow():
    p, y = np.full(300_000, 0.5, np.float16), np.ones(300_000, bool)
    assert flux.dice_coeff_loss(p, y) == np.float16(0.2)
    assert flux.tversky_loss(p, y) == np.float16(0.3 / 1.3)


def test_label_smoothing_matches_pytorch(staged):
    torch, (_, logits, y, _) = optional("torch"), drawn("logitcrossentropy", 1)
    labels = y.argmax(-1)
    target = staged(flux.label_smoothing)(flux.onehotbatch(labels, range(y.shape[-1])), 0.1)
    pair = torch.tensor(logits).movedim(-1, 1), torch.tensor(labels)
    expected = torch.nn.functional.cross_entropy(*pair, label_smoothing=0.1)
    assert target.dtype == np.float32
    assert flux.logitcrossentropy(logits, target) == pytest.approx(expected.item())


def test_label_smoothing_takes_any_axis_or_binary_labels():
    assert_allclose(flux.label_smoothing([[1], [0], [0]], 0.3, axis=0), [[0.8], [0.1], [0.1]], 1e-6)
    assert_allclose(flux.label_smoothing([1, 0, 1], 0.2, axis=None), [0.9, 0.1, 0.9], 1e-6)
    for labels in [2, 0, 1], [1, 0, 1]:
        with pytest.raises(ValueError, match=r"label_smoothing needs a one-hot .*onehotbatch"):
            flux.label_smoothing(labels, 0.1)


@every_loss
def test_a_target_of_the_wrong_shape_is_refused_by_name(name):
    def after_softmax(logits):
        return getattr(flux, name)(flux.softmax(logits), np.ones((4, 1)))

    for call in after_softmax, partial(flux.gradient, after_softmax):
        with pytest.raises(flux.ShapeError, match=rf"^{name} .*\(4, 3\).*\(4, 1\)"):
            call(np.ones((4, 3)))


@pytest.mark.parametrize("name", [name for name, case in LOSSES.items() if case[2]])
@pytest.mark.parametrize("value, error", [(-1, ValueError), ("2", TypeError)])
def test_a_bad_setting_is_refused_by_name(name, value, error):
    keyword, (_, p, y, _) = LOSSES[name][2], drawn(name, 0)
    with pytest.raises(error, match=f"^{name} needs .*{keyword}.* but got {value!r}"):
        getattr(flux, name)(p, y, **{keyword: value})


@pytest.mark.parametrize("alpha", [0, 1])
def test_label_smoothing_refuses_to_do_nothing_or_to_erase_the_labels(alpha):
    with pytest.raises(ValueError, match=f"label_smoothing needs 0 < alpha < 1 but got {alpha}"):
        flux.label_smoothing(np.eye(2), alpha)
