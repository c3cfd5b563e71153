"""A table that is large beside its look-ups, and its training by dense gradients."""

import numpy as np

import flux

ROWS, WIDTH = 256, 128

LOSSES = {
    "once": lambda w, i: np.sum(np.sin(w[i])),
    "twice": lambda w, i: np.sum(w[i[:, :2]] * w[i[:, 1:] - 9]),
    "columns": lambda w, i: np.sum(np.sin(w[:, i])),
    "elements": lambda w, i: np.sum(np.sin(w[i, i[:, :1]])),
    "two depths": lambda w, i: np.sum(np.sin(w[i])) + np.sum(w[i, i] ** 2),
    "and whole": lambda w, i: np.mean(np.tanh(w[i] @ w.T / WIDTH)),
    "nothing": lambda w, i: np.sum(w[i[:0]]),
}


def table(dtype=np.float32):
    return np.random.default_rng(0).normal(size=(ROWS, WIDTH)).astype(dtype)


def batches():
    """Indices that repeat, within a batch and between some."""
    return list(np.random.default_rng(1).integers(0, 12, (3, 4, 3)))


def dense_steps(rule, loss, dtype=np.float32):
    model = table(dtype)
    opt = flux.setup(rule, model)
    for batch in batches():
        flux.update(opt, model, flux.gradient(lambda w: loss(w, batch), model)[0])  # noqa: B023
    return model, opt
