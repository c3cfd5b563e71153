"""The rest of the tracker on a device: higher derivatives, ``vmap``, and rules of one's own."""

import numpy as np
import pytest
from support import optional

import flux
from conformance.comparing import assert_agrees, assert_close, lacks, normal

X, V = normal(3, 4), normal(3, 4, seed=1)


def energy(x):
    return np.sum(x * x * x)


@flux.custom_gradient
def straight_through(x):
    return np.rint(x), lambda g: (2 * g,)


def filled(x):
    out = np.zeros_like(x)
    for i in range(1, len(x)):
        out[i] = flux.softmax(out[i - 1] + x[i]) * x.max(0)
    return out @ x.T


TRANSFORMS = {
    "gradient of a sum": lambda x, v: flux.gradient(lambda x, unused: np.sum(x), x, v),
    "nested": lambda x, v: flux.gradient(lambda x: np.sum(flux.gradient(energy, x)[0] * v), x),
    "jacobian": lambda x, v: flux.jacobian(lambda x: v @ x, x[0]),
    "jacobian of a view": lambda x, v: flux.jacobian(lambda x: x[::-1], x[0]),
    "hessian": lambda x, v: flux.hessian(energy, x[0]),
    "jvp": lambda x, v: flux.jvp(np.square, x, v),
    "jvp of a loop": lambda x, v: flux.jvp(filled, x, v),
    "jvp of a custom_gradient": lambda x, v: flux.jvp(straight_through, x, v),
    "jvp of a jvp": lambda x, v: flux.jvp(lambda x: flux.jvp(energy, x, v)[1], x, v),
    "jacobian by columns": lambda x, v: flux.jacobian(lambda x: np.tanh(v * x), x[0]),
    "hvp": lambda x, v: flux.hvp(energy, x, v),
    "vmap": lambda x, v: flux.vmap(lambda x, v: flux.withgradient(energy, x * v))(x, v),
    "checkpoint": lambda x, v: flux.gradient(flux.checkpoint(energy), x),
    "custom_gradient": lambda x, v: flux.gradient(lambda x: energy(straight_through(x)), x),
    "hook": lambda x, v: flux.gradient(lambda x: energy(flux.hook(np.negative, x)), x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform(name, device, staged):
    assert flux.device_of(assert_agrees(device, staged, TRANSFORMS[name], X, V)) == device


def test_a_gradient_crosses_between_the_host_and_the_device(device, move):
    (towards,) = flux.gradient(lambda x: energy(move(x)), X)
    (away,) = flux.gradient(lambda x: energy(flux.cpu(x)), move(X))
    assert (flux.device_of(towards), flux.device_of(away)) == ("cpu", device)
    assert_close((towards, away), (3 * X**2, 3 * X**2))


def test_params_gather_gradients_and_move_with_them(device, move):
    p = flux.param(move(X))
    flux.back(np.sum(p))
    flux.back(p, V)
    assert flux.device_of(p.grad) == device
    assert_close(flux.cpu(p).grad, 1 + V)


def test_update_inside_a_compiled_function(device, staged):
    def two_steps(model, opt, x):
        for _ in range(2):
            flux.update(opt, model, flux.gradient(lambda m: energy(m(x)), model)[0])

    model = flux.Dense(4, 2)
    assert_agrees(device, staged, two_steps, model, flux.setup(flux.Momentum(), model), X)


def test_debug_nans_names_the_operation(move):
    with flux.debug_nans(), pytest.raises(flux.NonFiniteError, match="sqrt made a NaN"):
        flux.gradient(lambda x: np.sum(np.sqrt(x)), move(X))


def test_gradcheck_passes_a_right_rule_and_fails_a_wrong_one(device, move):
    if lacks(device, np.float64):
        with pytest.raises(flux.DeviceError, match="float64"):
            flux.gradcheck(energy, move(X[0]))
        return
    on_device = move(V[0])
    assert flux.gradcheck(lambda x: energy(x * on_device), move(X[0]))
    with pytest.raises(AssertionError, match="finite differences give 0"):
        flux.gradcheck(straight_through, move(X[0]))


def test_minimize(device, move, compiled):
    def loss(model, target):
        return np.sum((model[0] - target) ** 2)

    optional("scipy")
    model = move([X])
    if lacks(device, np.float64):
        with pytest.raises(flux.DeviceError, match="float64"):
            flux.minimize(loss, model, args=(V,), compile=compiled)
    else:
        flux.minimize(loss, model, args=(V,), compile=compiled)
        assert flux.device_of(model) == device
        assert_close(model, [V])
