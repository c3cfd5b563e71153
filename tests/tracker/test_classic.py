"""``param``, ``back`` and ``.grad``."""

import copy
import pickle

import numpy as np
import pytest

import flux
from flux import back, param
from flux.errors import LostGradientError, ShapeError


def test_back_adds_into_grad_until_it_is_cleared():
    w = param([1, 2])
    assert w.grad is None
    back(np.sum(w**2))
    back(np.sum(w))
    np.testing.assert_array_equal(w.grad, [3.0, 5.0], strict=True)
    w.grad = None
    back(w[0])
    assert w.grad.tolist() == [1, 0]


def test_a_param_is_a_copy_and_keeps_its_dtype():
    x = np.ones(2, np.float32)
    w = param(x)
    x[:] = 5
    back(np.sum(w * w * np.float64(2)))
    np.testing.assert_array_equal(w.grad, np.float32([4, 4]), strict=True)


def test_a_tracked_number_prints_as_in_flux():
    assert str(param(np.float32(1.393179))) == repr(param(1.393179)) == "1.393179 (tracked)"


def test_updating_in_place_fits_a_line():
    x = np.linspace(-1, 1, 9)
    slope, offset = param([0.0]), param(0.0)
    for _ in range(100):
        back(np.mean((slope * x + offset - (3 * x - 1)) ** 2))
        for p in (slope, offset):
            p -= 0.5 * p.grad
            p.grad = None
    assert (slope.item(), offset.item()) == pytest.approx((3, -1))


def test_a_graph_keeps_the_values_that_it_was_built_from():
    w = param([2.0, 3.0])
    loss, view = np.sum(w * w), w[::-1]
    view[0] = 7
    back(loss)
    assert (w.grad.tolist(), flux.detach(w).tolist()) == ([4, 6], [2, 7])


def test_a_view_of_a_param_follows_its_updates():
    w = param([[2.0, 3.0]])
    transposed = w.T
    for _ in range(2):
        back(np.sum(transposed[1] ** 2))
        w += 1
    assert w.grad.tolist() == [[0, 6 + 8]]


def test_grads_share_no_memory():
    a, b, seed = param([1.0]), param([1.0]), np.ones(1)
    back(a + b, seed)
    a.grad += 1
    assert (a.grad, b.grad, seed) == (2, 1, 1)


def test_an_array_needs_a_seed_of_its_shape():
    w = param([1.0, 2.0])
    with pytest.raises(ShapeError, match=r"np\.sum"):
        back(w * 2)
    with pytest.raises(ShapeError, match="seed"):
        back(w * 2, np.ones(3))


def test_a_graph_serves_once_and_its_result_is_then_plain():
    w = param(2.0)
    square = w * w
    back(square)
    assert float(square) == 4
    with pytest.raises(LostGradientError, match="again"):
        back(square + w)
    assert w.grad == 4


def test_a_state_may_be_reset_after_its_graph_is_freed():
    w = param([[2.0]])
    state = w * w
    back(state)
    back(np.zeros_like(state) + w)
    assert w.grad == 5


def test_back_goes_through_a_gradient():
    w = param(2.0)
    back(flux.gradient(lambda x: w * x**3, w)[0])
    assert w.grad == 36


def test_a_model_of_params_gets_the_gradients_of_the_plain_model():
    model, x = flux.Dense(2, 3, np.tanh), np.ones((4, 2), np.float32)
    tracked = flux.fmap(param, model)
    back(tracked(x).sum())
    (expected,) = flux.gradient(lambda m: m(x).sum(), model)
    np.testing.assert_array_equal(tracked.weight.grad, expected.weight, strict=True)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda w: pickle.loads(pickle.dumps(w))])
def test_a_deep_copy_is_a_separate_param(duplicate):
    w = param(2.0)
    twin = duplicate(w)
    back(twin * twin)
    assert (w.grad, twin.grad) == (None, 4)


@pytest.mark.slow
def test_100000_steps_need_no_recursion_to_differentiate_or_to_free():
    w = param(0.0)
    used = dropped = w
    for _ in range(100_000):
        used, dropped = used + 1, dropped + 1
    del dropped
    back(used)
    assert w.grad == 1


@pytest.mark.parametrize(
    ("error", "fix", "misuse"),
    [
        (AttributeError, "in place", lambda w: (w - 1).grad),
        (LostGradientError, "detach", lambda w: w.fill(param(1.0))),
        (LostGradientError, "detach", np.asarray),
        (LostGradientError, "flux.param", lambda w: back(flux.detach(w).sum())),
        (LostGradientError, "flux.gradient", lambda w: flux.gradient(back, 1.0)),
    ],
)
def test_a_misuse_is_told_its_fix(error, fix, misuse):
    with pytest.raises(error, match=fix):
        misuse(param([1.0, 2.0]))


def test_back_on_an_array_asks_for_a_seed():
    with pytest.raises(flux.ShapeError, match=r"shape \(3,\).*pass a seed"):
        flux.back(flux.param(np.ones(3)) * 2)
