"""A loop that threads share by its batch gives the very bits that it gives unshared."""

from functools import partial

import numpy as np
import pytest
from support.loops import PROGRAMS, arrays_in, operands, recurrent

import flux
from flux.backends.cpu import banded_loops, schedule


@pytest.fixture
def chunked(native, monkeypatch):
    """Runs a function with its loops in so many chunks, and tells how many loops were."""
    monkeypatch.setattr(banded_loops, "_ENOUGH_WORK", 0)

    def run(chunks, f, *args):
        monkeypatch.setattr(schedule, "thread_count", lambda: chunks)
        return flux.compile(f)(*args), repr(flux.explain(f, *args)).count(
            f"laps in {chunks} chunks"
        )

    return run


def assert_same_bits(chunked, f, *args):
    (whole, _), (found, loops) = (chunked(chunks, f, *args) for chunks in (1, 3))
    for ours, theirs in zip(arrays_in(found), arrays_in(whole), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    return loops


def test_an_lstm_is_shared_in_both_directions(chunked):
    def gradient(model, x, lengths):
        return flux.withgradient(lambda model: np.sum(model(x, lengths=lengths) ** 2), model)

    args = flux.LSTM(3, 16), flux.randn32(12, 7, 3), np.arange(12) % 8
    assert assert_same_bits(chunked, gradient, *args) == 2


@pytest.mark.parametrize(
    "lap",
    [
        lambda h: h[::-1] * 0.5,
        lambda h: h - h.mean(0),
        lambda h: h * h[:1],
        lambda h: h @ h,
        lambda h: h.T + 1,
    ],
    ids=["reversed", "centred", "first row", "squared", "transposed"],
)
def test_rows_that_meet_are_not_shared(chunked, lap):
    def run(h):
        return flux.scan(lambda h, _: (np.tanh(lap(h)), None), h, length=5)[0]

    assert chunked(3, run, flux.randn32(12, 12))[1] == 0


@pytest.mark.slow
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda f: f.__name__)
def test_any_program(chunked, program):
    f = partial(flux.withgradient, partial(program, flux.scan))
    loops = assert_same_bits(chunked, f, *operands(rows=12, dtype=np.float32))
    assert loops == 2 or program is not recurrent
