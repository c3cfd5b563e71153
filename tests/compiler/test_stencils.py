"""The gradient of a stencil is summed in one pass, to the same bits."""

import numpy as np
import pytest

import flux
from flux.compiler.passes import stencils


def laplace(u):
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]


def lopsided(u):
    return u[3:, :-1] + u[:-3, :-1] + u[1:-2, 1:] + u[2:-1, :-1]


def slope(stencil):
    return lambda u: flux.gradient(lambda u: np.sum(np.square(stencil(u))), u)[0]


def scanned(u):
    def lap(u, _):
        new = np.zeros_like(u)
        new[1:-1, 1:-1] = laplace(u) / 9
        return new, None

    return flux.scan(lap, u, length=3)[0]


@pytest.mark.usefixtures("native")
@pytest.mark.parametrize("stencil", [laplace, lopsided, scanned])
def test_it_needs_no_pass_for_each_neighbour_and_keeps_its_bits(stencil, monkeypatch):
    def passes():
        return sum("unslice" in kernel.name for kernel in flux.explain(slope(stencil), u).kernels)

    u = np.random.default_rng(0).normal(size=(35, 40))
    found, few = flux.compile(slope(stencil))(u), passes()
    np.testing.assert_allclose(found, slope(stencil)(u), 1e-12, 1e-12)
    monkeypatch.setattr(stencils, "_FEWEST_ELEMENTS", np.inf)
    assert found.tobytes() == flux.compile(slope(stencil))(u).tobytes()
    assert few <= passes() - 4
