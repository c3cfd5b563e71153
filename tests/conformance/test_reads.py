"""Reading values in the middle of a call, on a device."""

import numpy as np
import pytest

import flux
from conformance.comparing import assert_agrees, normal

X, W = normal(3, 4), normal(4, 4) / 2


def shrunk(x, w):
    while np.sum(x * x) > 1:
        x = np.tanh(x @ w) / 2
    return np.sum(x * x)


def looked_up(table):
    h = table[0]
    for _ in range(2):
        h = np.tanh(h + table[np.array([int(h.argmax())])][0] + table[3])
    return np.sum(h)


def stacked(x, w):
    path = [x]
    while len(path) < 6 and np.sum(path[-1]) < 99:
        path.append(np.tanh(path[-1] @ w))
    return np.sum(np.stack(path) ** 2)


def with_a_host_array(x, host):
    scaled = host * 2
    x = x * 3 if x.sum() > 0 else x
    return x * float(np.asarray(scaled).sum()) + scaled


FUNCTIONS = {
    "gradient": lambda x, w: flux.withgradient(shrunk, x, w),
    "second": lambda x, w: flux.gradient(lambda w: np.sum(flux.gradient(shrunk, x, w)[0] ** 2), w),
    "stack": lambda x, w: flux.withgradient(stacked, x, w),
    "rows": lambda x, w: flux.gradient(looked_up, np.tile(w, (1024, 1))),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_loop_that_reads(device, staged, name):
    assert_agrees(device, staged, FUNCTIONS[name], X, W)


def test_what_comes_from_the_host_alone_can_be_read_after_a_read(move, staged):
    found = staged(with_a_host_array)(move(X), W[0])
    np.testing.assert_allclose(flux.cpu(found), with_a_host_array(X, W[0]), 1e-5)
