"""``weights=`` and ``ignore_index=``."""

import functools

import numpy as np
import pytest
from support import optional

import flux

RNG = np.random.default_rng(0)
Z = RNG.normal(size=(5, 3, 4))
P, ROWS = np.array(flux.sigmoid(Z)), np.array(flux.softmax(Z))
LABELS = RNG.integers(0, 4, (5, 3))
YES = (RNG.random(Z.shape) < 0.5) * 1.0
W = np.array([2, 0, 0.5, 1, 3])
BY_POSITION = W[:, None] * [1, 0, 2]

MEANS = [
    (flux.mae, Z, YES),
    (flux.mse, Z, YES),
    (flux.msle, P, YES),
    (flux.huber_loss, Z, YES),
    (flux.poisson_loss, P, YES),
    (flux.binarycrossentropy, P, YES),
    (flux.logitbinarycrossentropy, Z, YES),
    (flux.binary_focal_loss, P, YES),
    (flux.hinge_loss, Z, 2 * YES - 1),
    (flux.squared_hinge_loss, Z, 2 * YES - 1),
    (flux.siamese_contrastive_loss, P, YES),
    (flux.logitcrossentropy, Z, LABELS),
    (flux.logitcrossentropy, Z, ROWS[::-1]),
    (flux.crossentropy, ROWS, LABELS),
    (flux.kldivergence, ROWS, ROWS[::-1]),
    (flux.focal_loss, ROWS, LABELS),
    (flux.focal_loss, ROWS, np.eye(4)[LABELS]),
]
OVERLAPS = [(flux.dice_coeff_loss, P, YES), (flux.tversky_loss, ROWS, LABELS)]


def value_and_slope(f, x):
    value, (slope,) = flux.withgradient(f, x)
    return np.append(slope, value)


@pytest.mark.parametrize("w", [W, BY_POSITION], ids=["examples", "positions"])
@pytest.mark.parametrize(("loss", "p", "y"), MEANS)
def test_a_loss_is_the_weighted_mean_of_its_terms(loss, p, y, w):
    each = loss(p, y, agg=flux.identity)
    spread = np.broadcast_to(w.reshape(*w.shape, *[1] * (each.ndim - w.ndim)), each.shape)
    assert loss(p, y, weights=w) == pytest.approx(np.average(each, weights=spread), rel=1e-12)
    assert loss(p, y, weights=w, agg=np.sum) == pytest.approx(np.sum(each * spread), rel=1e-12)
    assert loss(p.astype(np.float32), y, weights=w).dtype == np.float32


@pytest.mark.parametrize(("loss", "p", "y"), MEANS + OVERLAPS)
def test_what_has_no_weight_may_hold_anything(loss, p, y):
    bad_p, bad_y = p.copy(), y.copy()
    bad_p[BY_POSITION == 0], bad_y[BY_POSITION == 0] = np.nan, -7 if y is LABELS else np.nan
    clean = value_and_slope(lambda p: loss(p, y, weights=BY_POSITION), p)
    assert np.array_equal(
        value_and_slope(lambda p: loss(p, bad_y, weights=BY_POSITION), bad_p), clean
    )
    assert not value_and_slope(lambda p: loss(p, bad_y, weights=0 * W), bad_p).any()


@pytest.mark.parametrize(("loss", "p", "y"), [*OVERLAPS, (flux.ctc_loss, Z, LABELS[:, :1] % 3)])
def test_a_whole_weight_repeats_an_example(loss, p, y):
    counts = [2, 0, 1, 1, 3]
    repeated = loss(np.repeat(p, counts, 0), np.repeat(y, counts, 0))
    assert loss(p, y, weights=counts) == pytest.approx(repeated, rel=1e-12)


@pytest.mark.parametrize("ignored", [-100, 0, 255])
@pytest.mark.parametrize("rows", [1, 4, 5])
def test_class_weights_and_ignored_labels_equal_pytorch(rows, ignored):
    torch = optional("torch")
    by_class, labels = np.array([0.5, 2, 1, 4]), np.where([1, 1, 0], LABELS, ignored)[:rows]
    logits = torch.tensor(Z[:rows], requires_grad=True)
    expected = torch.nn.functional.cross_entropy(
        logits.movedim(-1, 1), torch.tensor(labels), torch.tensor(by_class), ignore_index=ignored
    )
    expected.backward()
    options = {"weights": by_class.take(labels, mode="clip"), "ignore_index": ignored}
    for loss in (
        lambda z: flux.logitcrossentropy(z, labels, **options),
        lambda z: flux.crossentropy(flux.softmax(z), labels, **options),
        lambda z: flux.logitcrossentropy(np.moveaxis(z, -1, 1), labels, axis=1, **options),
    ):
        found = value_and_slope(loss, Z[:rows])
        assert found == pytest.approx(np.append(logits.grad, expected.item()), abs=1e-12)


@pytest.mark.parametrize("encode", [np.eye(4).__getitem__, lambda y: flux.OneHotArray(y, 4)])
def test_a_class_of_one_hot_rows_can_be_ignored(encode):
    loss = functools.partial(flux.logitcrossentropy, Z)
    kept = flux.logitcrossentropy(Z[LABELS != 2], LABELS[LABELS != 2])
    assert loss(encode(LABELS), ignore_index=2) == pytest.approx(kept)
    with pytest.raises(ValueError, match="one-hot target has no such label"):
        loss(encode(LABELS), ignore_index=-100)


@pytest.mark.parametrize("loss", [flux.binarycrossentropy, flux.dice_coeff_loss])
def test_a_mask_may_have_pixels_to_ignore(loss):
    mask = np.where(Z > 1, 255, YES).astype(np.uint8)
    assert loss(P, mask, ignore_index=255) == pytest.approx(loss(P[Z <= 1], YES[Z <= 1]))


def test_a_weighted_loss_still_works_from_the_logits():
    z = np.float32([[200, 0], [0, 0]])
    assert flux.crossentropy(flux.softmax(z), [1, 0], weights=[1, 0]) == 200
    assert flux.binarycrossentropy(flux.sigmoid(z), 0, weights=[[1, 0], [0, 0]]) == 200
    with pytest.raises(ValueError, match="needs logits"):
        flux.logitbinarycrossentropy(flux.sigmoid(z), 0, weights=[1, 1])


def test_weights_have_slopes_even_at_zero_and_work_under_vmap():
    flux.gradcheck(lambda z, w: flux.logitcrossentropy(z, LABELS, weights=w), Z, W + 1)
    (slopes,) = flux.gradient(lambda w: flux.mse(Z, YES, np.sum, weights=w), 0 * W)
    assert slopes == pytest.approx(np.sum((Z - YES) ** 2, (1, 2)))
    each = flux.vmap(lambda z, y, w: flux.logitcrossentropy(z, y, weights=w))
    expected = [flux.logitcrossentropy(Z[i], LABELS[i], weights=BY_POSITION[i]) for i in range(5)]
    assert each(Z, LABELS, BY_POSITION) == pytest.approx(expected)


def test_many_half_precision_terms_do_not_overflow():
    p = np.full(70_000, 2, np.float16)
    loss = flux.mse(p, 0, weights=np.ones(len(p), np.float16))
    assert (loss, loss.dtype) == (4, np.float16)


def test_a_vector_of_weights_goes_by_example_even_if_the_classes_are_as_many():
    z, w = Z[:4, 0], np.array([1.0, 0, 0, 0])
    assert flux.logitcrossentropy(z, [3] * 4, weights=w) == flux.logitcrossentropy(z[:1], [3])
    assert flux.mse(z, 0, weights=w) == pytest.approx(np.mean(z[0] ** 2))
    assert flux.mse(z, 0, weights=w[:, None]) == pytest.approx(np.mean(z[0] ** 2))
    assert flux.mse(z, 0, weights=w[None]) == pytest.approx(np.mean(z[:, 0] ** 2))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"weights": np.ones(4)}, r"\(5,\) or \(5, 3\), but got \(4,\). To weigh classes"),
        ({"weights": np.ones(3)}, r"but got \(3,\)"),
        ({"weights": np.ones((5, 3, 4))}, "a weight for each example or position"),
        ({"weights": 2.0}, "a weight for each example or position"),
        ({"weights": W - 1}, "finite weights of 0 or more"),
        ({"weights": W * np.nan}, "finite weights of 0 or more"),
        ({"ignore_index": [0, 1]}, "one integer"),
    ],
)
def test_wrong_weights_are_named(options, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        flux.logitcrossentropy(Z, LABELS, **options)
