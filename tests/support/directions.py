"""Comparing forward mode with the backward pass."""

from unittest import mock

import numpy as np

import flux
from flux.tracker.forward import linearised
from flux.tracker.tape import Tape
from flux.tree.leaves import is_parameter
from flux.tree.walking import walk


def noise(like, seed=0):
    real, imaginary = np.random.default_rng(seed).normal(size=(2, *np.shape(like)))
    return np.asarray(real + 1j * imaginary if np.iscomplexobj(like) else real, like.dtype)


def joined(result):
    """Return all the floats in a tree as one vector."""
    floats = (x for _, x, _ in walk(result) if is_parameter(x) or isinstance(x, np.inexact))
    return np.concatenate([np.zeros(1), *map(np.ravel, floats)])


def assert_directions_agree(f, *args):
    """Compare ``<u, J v>`` with ``<Jᵀ u, v>``, on tapes that free every value that they may.

    ``J v`` comes from dual numbers, and again from a finished tape as a Jacobian's columns do.
    """
    flat, rebuild = flux.destructure(list(args))
    flux.testmode(args)

    def of_flat(flat):
        return joined(f(*rebuild(flat)))

    v = noise(flat, 1)
    with mock.patch.object(Tape, "is_frugal", True):
        y, back = flux.pullback(of_flat, flat)
        value, tangent = flux.jvp(of_flat, flat, v)
        expected = np.vdot(back(u := noise(y, 2))[0], v).real
        if back.outputs:
            push, _ = linearised(
                back.nodes, back.tape.segments, *back.sources, back.outputs[0][1].node
            )
            column = push(v)
            np.testing.assert_allclose(0 if column is None else column, tangent, 1e-9, 1e-11)
    np.testing.assert_array_equal(value, y, strict=True)
    assert (tangent.shape, tangent.dtype) == (y.shape, y.dtype)
    np.testing.assert_allclose(np.vdot(u, tangent).real, expected, 1e-9, 1e-11)
