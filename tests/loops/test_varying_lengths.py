"""A new length or batch size needs no new plan."""

from functools import partial

import numpy as np
import pytest
from support.loops import (
    PROGRAMS,
    arrays_in,
    check_random_program,
    checkpointed,
    leapfrog,
    operands,
    python_scan,
    recurrent,
)
from support.optimising import native_from

import flux

SIZES = [(9, 3), (14, 6), (23, 4), (11, 7), (17, 9), (30, 10), (12, 3), (21, 11), (13, 13)]
OTHERS = [program for program in PROGRAMS if program not in (leapfrog, checkpointed)]
SETTLING = 4
"""Calls in which a plan may be made, since a size is a constant until it is seen to change."""


def assert_settles(builds, call):
    for sizes in SIZES[:SETTLING]:
        call(*sizes)
    assert builds
    builds.clear()
    for sizes in SIZES[SETTLING:]:
        call(*sizes)
    assert not builds


def assert_same(found, wanted):
    for ours, theirs in zip(arrays_in(found), arrays_in(wanted), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-8, atol=1e-10, strict=True)


def slow(cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


@pytest.mark.parametrize("program", [leapfrog, *slow(OTHERS)], ids=lambda f: f.__name__)
def test_a_compiled_gradient(program, builds):
    compiled = flux.compile(partial(flux.withgradient, partial(program, flux.scan)))

    def call(laps, rows):
        args = operands(laps, rows)
        assert_same(compiled(*args), flux.withgradient(partial(program, python_scan), *args))

    assert_settles(builds, call)


@pytest.mark.slow
def test_a_checkpoint_needs_plans_only_as_its_stretches_grow(builds):
    compiled = flux.compile(partial(flux.withgradient, partial(checkpointed, flux.scan)))
    for laps in range(40, 200, 3):
        args = operands(laps)
        assert_same(compiled(*args), flux.withgradient(partial(checkpointed, python_scan), *args))
    assert len(builds) < 10


@pytest.mark.slow
def test_an_eager_gradient(builds):
    def call(laps, rows):
        args = operands(60 * laps, rows)
        found, wanted = (
            flux.gradient(partial(recurrent, s), *args) for s in (flux.scan, python_scan)
        )
        assert_same(found, wanted)

    assert_settles(builds, call)


@pytest.mark.parametrize("kind", [flux.LSTM, *slow([flux.GRU, flux.GRUv3, flux.RNN])])
def test_a_recurrent_layer_with_lengths(kind, builds):
    model = flux.f64(flux.Bidirectional(kind(5, 8)))

    def gradient(model, x, lengths):
        return flux.withgradient(lambda model: np.mean(model(x, lengths=lengths) ** 2), model)

    compiled = flux.compile(gradient)

    def call(laps, rows):
        args = model, operands(rows, laps)[2], np.arange(rows) * 5 % (laps + 1)
        with native_from(np.inf):
            wanted = gradient(*args)
        assert_same(compiled(*args), wanted)

    assert_settles(builds, call)


@pytest.mark.parametrize("seed", slow(range(40)))
def test_a_random_loop(seed, native):
    check_random_program(seed)
