"""Generating and tuning, with a model that is on the device."""

import numpy as np

import flux
from conformance.comparing import assert_close

PROMPTS = [[3, 1, 4], [9]]


def tiny():
    options = {"nheads": 2, "kv_heads": 1, "window": 3, "tied": True}
    return flux.models.Llama(10, 8, 1, **options, init=flux.randn32)


def test_generating(move, compiled):
    model = tiny()
    wanted = flux.models.generate(model, PROMPTS, 3, 5.0, rng=0, compile=False)
    assert flux.models.generate(move(model), PROMPTS, 3, 5.0, rng=0, compile=compiled) == wanted


def test_adapters_train_load_and_merge(device, move, compiled, tmp_path):
    base, x = flux.Dense(4, 3, np.tanh), flux.randn32(5, 4)
    tuned, fresh = flux.lora(move(base), 2, alpha=3), flux.lora(base, 2)
    opt = flux.setup(flux.Descent(0.1), tuned)
    flux.train_step(lambda m, x: np.sum(m(x) ** 2), tuned, move(x), opt, compile=compiled)
    flux.save(tmp_path / "adapters.h5", flux.adapters(tuned))
    flux.load(tmp_path / "adapters.h5", flux.adapters(fresh))
    merged = flux.merge_lora(tuned)
    assert flux.device_of(merged) == device and not np.allclose(fresh(x), base(x))
    assert_close(merged(move(x)), fresh(x))
