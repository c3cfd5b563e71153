"""Sizes that change from call to call."""

import numpy as np
import pytest
from support.sized_programs import STEPS, Program, check

import flux
from conformance.comparing import assert_close, normal
from flux.jit.plan_cache import PlanCache


@pytest.mark.parametrize("seed", range(0, len(STEPS), 4))
def test_a_random_program_takes_any_sizes(seed, move):
    sizes = [(7, 5), (19, 33), (131, 67), (1, 6), (0, 4)]
    check([Program.of(seed)._replace(dtype="f4")], move, sizes, afresh=sizes[2:3])


def test_a_new_batch_needs_no_new_plan(device, move, monkeypatch):
    def gradient(model, x):
        return flux.gradient(lambda model: np.mean(flux.softmax(model(x)) ** 2), model)[0][0].weight

    graphs, build = [], PlanCache.build
    monkeypatch.setattr(PlanCache, "build", lambda c, g, on: graphs.append(g) or build(c, g, on))
    model = flux.Chain(flux.Dense(5, 6, np.tanh), flux.Dense(6, 3))
    compiled, moved, counts = flux.compile(gradient), move(model), []
    for rows in 20, 33, 18, 61, 47, 25:
        x = normal(rows, 5)
        given = move(x)
        graphs.clear()
        got = compiled(moved, given)
        counts.append(len(graphs))
        assert_close(got, gradient(model, x))
    assert device == "mlx" or counts[2:] == [0] * 4  # MLX compiles for each shape itself
