"""Research code under ``jax.jit``, with ``lax.scan`` for loops. Each new shape is compiled."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import problems
from jax import Array
from jax.lax import dynamic_update_slice_in_dim as write
from problems import Batch
from workloads import LEARNING_RATE, WEIGHT_SEED

from contenders import Entry, Job
from contenders.with_jax import apply, configure, cross_entropy, draw, placed, training

Cache = list[tuple[Array, Array]]  # each block's keys and values: (heads, time, features)


def drawn(parts: Iterable[models.Model]) -> list[Any]:
    rng = np.random.default_rng(WEIGHT_SEED)
    return [draw(part, rng) for part in parts]


def ragged(problem: problems.Ragged, batches: list[Batch], entry: Entry) -> Job:
    *_, blocks, head = parts = problem.parts()

    def loss(params: Any, tokens: Array, labels: Array) -> Array:
        x = apply(blocks, params[2], params[0][tokens] + params[1][: tokens.shape[1]])
        return cross_entropy(apply(head, params[3], x.mean(1)), labels)

    return training(loss, drawn(parts), batches, entry)


def ragged_lstm(problem: problems.RaggedLSTM, batches: list[Batch], entry: Entry) -> Job:
    _, stack, head = parts = problem.parts()

    def loss(params: Any, tokens: Array, lengths: Array, labels: Array) -> Array:
        last = apply(stack, params[1], params[0][tokens.T])[lengths - 1, np.arange(len(tokens))]
        return cross_entropy(apply(head, params[2], last), labels)

    return training(loss, drawn(parts), batches, entry)


def graphs(problem: problems.Graphs, batches: list[Batch], entry: Entry) -> Job:
    *rounds, head = parts = problem.parts()

    def loss(params: Any, x: Array, senders: Array, receivers: Array, labels: Array) -> Array:
        degrees = jnp.maximum(jnp.bincount(receivers, length=len(x)), 1)[:, None]
        for dense, own in zip(rounds, params[:-1], strict=True):
            x += jax.ops.segment_sum(apply(dense, own, x[senders]), receivers, len(x)) / degrees
        return cross_entropy(apply(head, params[-1], x), labels)

    return training(loss, drawn(parts), batches, entry)


def adaptive(problem: problems.Adaptive, batches: list[Batch], entry: Entry) -> Job:
    """Only a lap is under ``jit``: Python reads its error, and a while_loop has no gradient."""
    configure(entry)
    adam = optax.adam(LEARNING_RATE)
    (params,) = jax.device_put(drawn([problem.field]))
    state = adam.init(params)
    mse = jax.jit(lambda x, y: jnp.mean((x - y) ** 2))

    @jax.jit
    def attempt(params: Any, x: Array, dt: float) -> tuple[Array, Array]:
        new, error = problems.bogacki_shampine(partial(apply, problem.field, params), x, dt)
        return new, jax.lax.stop_gradient(error)

    @jax.value_and_grad
    def slope(params: Any, x: Array, y: Array) -> Array:
        return mse(problems.integrate(partial(attempt, params), x), y)

    @partial(jax.jit, donate_argnums=(0, 1))
    def update(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        changes, state = adam.update(grads, state)
        return optax.apply_updates(params, changes), state

    def step(x: Array, y: Array) -> Array:
        nonlocal params, state
        value, grads = slope(params, x, y)
        params, state = jax.block_until_ready(update(params, state, grads))
        return value

    return Job(step, placed(batches))


def decode(problem: problems.Decode, batches: list[Batch], entry: Entry) -> Job:
    configure(entry)
    rng, norm = np.random.default_rng(WEIGHT_SEED), models.LayerNorm(problem.width)
    attention, feed_forward = problem.block()
    _, up, down = feed_forward.layers
    tables = problem.tables(rng)
    # Every weight is (in, out): for one row, the other layout was measured to take twice as long.
    blocks = [
        (draw(norm, rng), draw(attention, rng), draw(norm, rng), up.draw(rng), down.draw(rng))
        for _ in range(problem.depth)
    ]
    params = jax.device_put((*tables, blocks, draw(norm, rng)))

    def block(own: Any, x: Array, keys: Array, values: Array, t: Array) -> Any:
        first, (inward, outward), second, (up, up_bias), (down, down_bias) = own
        q, k, v = (apply(norm, first, x) @ inward).reshape(3, problem.heads, 1, -1)
        if problem.in_place:
            keys, values = write(keys, k, t, axis=1), write(values, v, t, axis=1)
        else:
            keys, values = jnp.concatenate([keys, k], 1), jnp.concatenate([values, v], 1)
        scores = q @ keys.swapaxes(1, 2) * q.shape[-1] ** -0.5
        weights = jax.nn.softmax(jnp.where(np.arange(keys.shape[1]) <= t, scores, -np.inf))
        x += (weights @ values).reshape(x.shape) @ outward
        hidden = jax.nn.gelu(apply(norm, second, x) @ up + up_bias)
        return x + hidden @ down + down_bias, (keys, values)

    def advance(params: Any, state: tuple[Array, Cache], t: Array) -> Any:
        (embedding, positions, blocks, gains), (token, cache) = params, state
        x, new_cache = embedding[token] + positions[t], []
        for own, (keys, values) in zip(blocks, cache, strict=True):
            x, kept = block(own, x, keys, values, t)
            new_cache.append(kept)
        logits = (embedding @ apply(norm, gains, x)[0])[None]
        token = logits.argmax(-1)
        return (token, new_cache), (token, logits)

    @jax.jit
    def scanned(params: Any, state: tuple[Array, Cache], times: Array) -> list[Array]:
        _, (written, logits) = jax.lax.scan(partial(advance, params), state, times)
        return [written, logits[-1]]

    def looped(params: Any, state: tuple[Array, Cache], times: np.ndarray) -> list[Array]:
        """The carry of a scan cannot grow."""
        written = []
        for t in times:
            state, (token, logits) = one_token(params, state, t)
            written.append(token)
        return [np.concatenate(written), logits]

    def cached(rows: np.ndarray) -> np.ndarray:
        room = problem.context - len(rows) if problem.in_place else 0
        heads = rows.reshape(len(rows), problem.heads, -1).swapaxes(0, 1)
        return np.pad(heads, [(0, 0), (0, room), (0, 0)])

    def step(token: np.ndarray, prompt: np.ndarray) -> list[Array]:
        state = np.int32(token), [(cached(keys), cached(values)) for keys, values in prompt]
        times = prompt.shape[2] + np.arange(problem.tokens)
        return jax.block_until_ready(
            (scanned if problem.in_place else looped)(params, state, times)
        )

    one_token = jax.jit(advance)
    return Job(step, batches, list)


def wave(problem: problems.Wave, batches: list[Batch], entry: Entry) -> Job:
    configure(entry)

    @jax.jit
    @jax.value_and_grad
    def slope(speed: Array, u: Array) -> Array:
        def lap(shapes: tuple[Array, Array], _: None) -> tuple[Any, None]:
            new = jnp.zeros_like(u).at[1:-1, 1:-1].set(problems.leapfrog(*shapes, squares))
            return (shapes[1], new), None

        squares = speed[1:-1, 1:-1] ** 2
        (_, u), _ = jax.lax.scan(lap, (u, u), length=problem.laps)
        return jnp.mean(u**2)

    return Job(lambda *batch: jax.block_until_ready(slope(*batch)), placed(batches), list)


def laplacian(problem: problems.Laplacian, batches: list[Batch], entry: Entry) -> Job:
    def loss(params: Any, points: Array, source: Array) -> Array:
        hessian = jax.hessian(lambda x: apply(problem.network, params, x)[0])
        return jnp.mean((jax.vmap(lambda x: jnp.trace(hessian(x)))(points) - source) ** 2)

    return training(loss, *drawn([problem.network]), batches, entry)
