"""Published models in flux, through ``pretrained``, ``generate``, ``lora`` and ``predict``."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import published
from problems import Batch
from workloads import LEARNING_RATE

import flux
from contenders import Entry, Job
from flux.models import generate, pretrained


def prompt(problem: published.Prompt, batches: list[Batch], entry: Entry) -> Job:
    model = pretrained(problem.name, problem.dtype)
    return Job(lambda tokens: generate(model, tokens, 1, compile=entry.compiled), batches)


def token(problem: published.Token, batches: list[Batch], entry: Entry) -> Job:
    model = pretrained(problem.name, problem.dtype)

    def endless(tokens: np.ndarray) -> Iterator[int]:
        while True:
            yield from generate(model, tokens, problem.tokens, stream=True, compile=entry.compiled)

    stream = endless(*batches[0])
    return Job(lambda _: next(stream), batches)


def tuning(problem: published.Tuning, batches: list[Batch], entry: Entry) -> Job:
    def loss(model: Any, tokens: np.ndarray, labels: np.ndarray) -> Any:
        return flux.logitcrossentropy(model(tokens), labels)

    model = flux.lora(pretrained(problem.name), problem.rank)
    for path, array in flux.adapters(model).items():
        if path.endswith(".a.weight"):
            array[...] = problem.first_factor(len(array))
    opt = flux.setup(flux.Adam(LEARNING_RATE), model)
    return Job(
        lambda *batch: flux.train_step(loss, model, batch, opt, compile=entry.compiled), batches
    )


def encoding(problem: published.Encoding, batches: list[Batch], entry: Entry) -> Job:
    encode = partial(flux.predict, pretrained(problem.name), compile=entry.compiled)
    # What a model gives for the padding is its own affair.
    return Job(
        lambda *batch: [encode(call)[:, 0] for call in published.calls_in(batch)], batches, list
    )


def classifying(problem: published.Classifying, batches: list[Batch], entry: Entry) -> Job:
    return Job(partial(flux.predict, pretrained(problem.name), compile=entry.compiled), batches)
