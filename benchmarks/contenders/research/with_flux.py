"""Research code in flux, as its author would write it: with no padding, and no hints."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import problems
from problems import Batch
from workloads import LEARNING_RATE, WEIGHT_SEED

import flux
from contenders import Entry, Job
from contenders.with_flux import build, built, compiled, filled, loss

Cache = list[tuple[np.ndarray, np.ndarray]]  # each block's keys and values


def training(
    loss: Callable[..., Any], model: Any, batches: list[Batch], entry: Entry, rule: Any = None
) -> Job:
    opt = flux.setup(rule or flux.Adam(LEARNING_RATE), model)

    def step(*batch: np.ndarray) -> Any:
        return flux.train_step(loss, model, batch, opt, compile=entry.compiled)

    return Job(step, batches)


def differentiating(f: Callable[..., Any], batches: list[Batch], entry: Entry) -> Job:
    """The value of ``f``, and its gradient with respect to its first argument."""

    def step(x: np.ndarray, *rest: np.ndarray) -> list[np.ndarray]:
        value, (grad,) = flux.withgradient(lambda x: f(x, *rest), x)
        return [value, grad]

    return Job(compiled(step, entry), batches, list)


class Classifier(flux.Layer):
    def __init__(self, problem: problems.Ragged, rng: np.random.Generator) -> None:
        embedding, positions, blocks, head = problem.parts()
        self.embedding = build(embedding, rng)
        self.positions = positions.draw(rng)
        self.blocks = build(blocks, rng)
        self.head = build(head, rng)

    def __call__(self, tokens: np.ndarray) -> np.ndarray:
        x = self.embedding(tokens) + self.positions[: tokens.shape[1]]
        return self.head(self.blocks(x).mean(axis=1))


def ragged(problem: problems.Ragged, batches: list[Batch], entry: Entry) -> Job:
    return training(loss, Classifier(problem, np.random.default_rng(WEIGHT_SEED)), batches, entry)


class Reader(flux.Layer):
    def __init__(self, problem: problems.RaggedLSTM, rng: np.random.Generator) -> None:
        embedding, stack, head = problem.parts()
        self.embedding = build(embedding, rng)
        first, second = stack.draw(rng)
        self.first = filled(flux.LSTM(stack.width, stack.width), *first)
        self.second = filled(flux.LSTM(stack.width, stack.width, return_state=True), *second)
        self.head = build(head, rng)

    def __call__(self, tokens: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        x = self.first(self.embedding(tokens), lengths=lengths)
        _, (h, _) = self.second(x, lengths=lengths)
        return self.head(h)


def ragged_lstm(problem: problems.RaggedLSTM, batches: list[Batch], entry: Entry) -> Job:
    def loss(model: Reader, tokens: np.ndarray, lengths: np.ndarray, labels: np.ndarray) -> Any:
        return flux.logitcrossentropy(model(tokens, lengths), labels)

    return training(loss, Reader(problem, np.random.default_rng(WEIGHT_SEED)), batches, entry)


class GraphNetwork(flux.Layer):
    def __init__(self, problem: problems.Graphs, rng: np.random.Generator) -> None:
        *self.rounds, self.head = (build(part, rng) for part in problem.parts())

    def __call__(self, x: np.ndarray, senders: np.ndarray, receivers: np.ndarray) -> np.ndarray:
        for dense in self.rounds:
            x = x + flux.scatter("mean", dense(flux.gather(x, senders)), receivers, len(x))
        return self.head(x)


def graphs(problem: problems.Graphs, batches: list[Batch], entry: Entry) -> Job:
    def loss(model: GraphNetwork, *batch: np.ndarray) -> Any:
        *graph, labels = batch
        return flux.logitcrossentropy(model(*graph), labels)

    return training(loss, GraphNetwork(problem, np.random.default_rng(WEIGHT_SEED)), batches, entry)


def trees(problem: problems.Trees, batches: list[Batch], entry: Entry) -> Job:
    def loss(model: list[Any], tokens: np.ndarray, ranks: np.ndarray, label: np.ndarray) -> Any:
        embedding, join, head = model
        words = embedding(tokens)

        def encoded(tree: Any) -> Any:
            if isinstance(tree, int):
                return words[tree : tree + 1]
            return join(np.concatenate([encoded(branch) for branch in tree], axis=1))

        return flux.logitcrossentropy(head(encoded(problems.parsed(ranks.tolist()))), label)

    rng = np.random.default_rng(WEIGHT_SEED)
    return training(loss, [build(part, rng) for part in problem.parts()], batches, entry)


def adaptive(problem: problems.Adaptive, batches: list[Batch], entry: Entry) -> Job:
    def loss(field: flux.Chain, x: np.ndarray, y: np.ndarray) -> Any:
        return flux.mse(problems.integrate(partial(problems.bogacki_shampine, field), x), y)

    return training(loss, built(problem.field, entry), batches, entry)


class Block(flux.Layer):
    def __init__(self, problem: problems.Decode, rng: np.random.Generator) -> None:
        attention, feed_forward = problem.block()
        self.norm = flux.LayerNorm(problem.width)
        self.query, self.key, self.value, self.output = (
            flux.Dense(weight, bias=False) for weight in attention.draw(rng)
        )
        self.feed_forward = build(feed_forward, rng)
        self.heads, self.in_place = problem.heads, problem.in_place

    def __call__(self, x: np.ndarray, keys: np.ndarray, values: np.ndarray, t: int) -> Any:
        h = self.norm(x)
        if self.in_place:
            keys[t], values[t] = self.key(h)[0], self.value(h)[0]
        else:
            keys = np.concatenate([keys, self.key(h)])
            values = np.concatenate([values, self.value(h)])
        seen = (keys[: t + 1], values[: t + 1]) if self.in_place else (keys, values)
        x = x + self.output(flux.dot_product_attention(self.query(h), *seen, nheads=self.heads))
        return x + self.feed_forward(x), (keys, values)


class LanguageModel(flux.Layer):
    def __init__(self, problem: problems.Decode, rng: np.random.Generator) -> None:
        self.embedding, self.positions = problem.tables(rng)
        self.blocks = [Block(problem, rng) for _ in range(problem.depth)]
        self.norm = flux.LayerNorm(problem.width)

    def __call__(self, token: np.ndarray, cache: Cache, t: int) -> tuple[np.ndarray, Cache]:
        x, new_cache = self.embedding[token] + self.positions[t], []
        for block, (keys, values) in zip(self.blocks, cache, strict=True):
            x, kept = block(x, keys, values, t)
            new_cache.append(kept)
        return self.norm(x) @ self.embedding.T, new_cache


def decode(problem: problems.Decode, batches: list[Batch], entry: Entry) -> Job:
    model = compiled(LanguageModel(problem, np.random.default_rng(WEIGHT_SEED)), entry)

    def step(token: np.ndarray, prompt: np.ndarray) -> list[np.ndarray]:
        start, written = prompt.shape[2], []
        room = [(0, problem.context - start if problem.in_place else 0), (0, 0)]
        cache = [(np.pad(keys, room), np.pad(values, room)) for keys, values in prompt]
        for t in range(start, start + problem.tokens):
            logits, cache = model(token, cache, t)
            token = logits.argmax(axis=-1)
            written.append(token)
        return [np.concatenate(written), logits]

    return Job(step, batches, list)


def table(problem: problems.Table, batches: list[Batch], entry: Entry) -> Job:
    def loss(embedding: flux.Embedding, rows: np.ndarray, targets: np.ndarray) -> Any:
        return np.sum((embedding(rows) - targets) ** 2)

    rule = flux.LazyAdam(problem.rate) if problem.rule == "adam" else flux.Descent(problem.rate)
    return training(loss, built(problem.embedding, entry), batches, entry, rule)


def wave(problem: problems.Wave, batches: list[Batch], entry: Entry) -> Job:
    def advance(old: np.ndarray, u: np.ndarray, squares: np.ndarray) -> tuple[Any, Any]:
        new = np.zeros(u.shape, u.dtype, like=squares)
        new[1:-1, 1:-1] = problems.leapfrog(old, u, squares)
        return u, new

    def looped(speed: np.ndarray, u: np.ndarray) -> Any:
        old, squares = u, speed[1:-1, 1:-1] ** 2
        for _ in range(problem.laps):
            old, u = advance(old, u, squares)
        return np.mean(u**2)

    def scanned(speed: np.ndarray, u: np.ndarray) -> Any:
        def lap(shapes: tuple[Any, Any], _: None) -> tuple[Any, None]:
            return advance(*shapes, squares), None

        squares = speed[1:-1, 1:-1] ** 2
        (_, u), _ = flux.scan(lap, (u, u), length=problem.laps)
        return np.mean(u**2)

    return differentiating(scanned if problem.scan else looped, batches, entry)


def laplacian(problem: problems.Laplacian, batches: list[Batch], entry: Entry) -> Job:
    def loss(network: flux.Chain, points: np.ndarray, source: np.ndarray) -> Any:
        def at(x: np.ndarray) -> Any:
            return np.trace(flux.hessian(lambda x: network(x)[0], x))

        return flux.mse(flux.vmap(at)(points), source)

    return training(loss, built(problem.network, entry), batches, entry)


def scalar_loops(problem: problems.ScalarLoops, batches: list[Batch], entry: Entry) -> Job:
    return differentiating(problem.program, batches, entry)
