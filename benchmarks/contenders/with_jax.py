"""JAX: the whole step under ``jax.jit``, with Optax and donated buffers."""

from collections.abc import Callable
from functools import partial
from typing import Any, assert_never

import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
from jax import Array
from workloads import LEARNING_RATE, WEIGHT_SEED, Batch, time_first

from contenders import Entry, Job

ACTIVATIONS = {
    "identity": lambda x: x,
    "relu": jax.nn.relu,
    "tanh": jax.nn.tanh,
    "gelu": jax.nn.gelu,
}
EPS = 1e-5


def transposed(spec: models.Dense) -> bool:
    """XLA was measured to be faster when a weight's longer side is the contiguous one."""
    return spec.inputs > spec.outputs


def unroll() -> int:
    """On a GPU each lap of a loop costs launches. On the CPU, unrolling gained nothing."""
    return 1 if jax.default_backend() == "cpu" else 5


def draw(spec: models.Model, rng: np.random.Generator) -> Any:
    match spec:
        case models.Dense():
            weight, bias = spec.draw(rng)
            return weight.T.copy() if transposed(spec) else weight, bias
        case models.Conv() | models.Embedding() | models.LSTM():
            return spec.draw(rng)
        case models.MaxPool() | models.GlobalMeanPool() | models.Flatten():
            return None
        case models.BatchNorm(size) | models.LayerNorm(size):
            return np.ones(size, np.float32), np.zeros(size, np.float32)
        case models.Attention():
            *inward, outward = spec.draw(rng)
            return np.hstack(inward), outward
        case models.Residual(body, shortcut):
            return draw(body, rng), draw(shortcut, rng)
        case models.Chain(layers):
            return [draw(layer, rng) for layer in layers]
        case models.Ode(field):
            return draw(field, rng)
    assert_never(spec)


def convolve(spec: models.Conv, weight: Array, x: Array) -> Array:
    assert not spec.transposed, "no workload of JAX's has one"
    return jax.lax.conv_general_dilated(
        x,
        weight,
        window_strides=(spec.stride,) * 2,
        padding=[(spec.padding,) * 2] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=spec.groups,
    )


def max_pool(spec: models.MaxPool, x: Array) -> Array:
    """A reshape and a maximum, whose gradient was measured to be faster than reduce_window's."""
    assert spec.size == spec.stride and not spec.padding, "no workload of JAX's has another"
    batch, height, width, channels = spec.output(x.shape)
    return x.reshape(batch, height, spec.size, width, spec.size, channels).max((2, 4))


def normalise(gain: Array, bias: Array, x: Array, axes: tuple[int, ...]) -> Array:
    centred = x - x.mean(axes, keepdims=True)
    return centred * (jax.lax.rsqrt((centred**2).mean(axes, keepdims=True) + EPS) * gain) + bias


def lstm(input_weight: Array, recurrent_weight: Array, bias: Array, x: Array) -> Array:
    """Takes time first, and projects the whole input before the loop."""

    def step(state: tuple[Array, Array], projected: Array) -> tuple[tuple[Array, Array], Array]:
        h, c = state
        i, f, g, o = jnp.split(projected + h @ recurrent_weight, 4, axis=-1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    zeros = jnp.zeros_like(x[0])
    return jax.lax.scan(step, (zeros, zeros), x @ input_weight + bias, unroll=unroll())[1]


def attend(spec: models.Attention, inward: Array, outward: Array, x: Array) -> Array:
    """Heads first, which was measured to be faster than ``jax.nn.dot_product_attention``."""
    batch, tokens, _ = x.shape
    parts = jnp.split(product(x, inward), 3, axis=-1)
    q, k, v = (part.reshape(batch, tokens, spec.heads, -1).swapaxes(1, 2) for part in parts)
    scores = q @ k.swapaxes(2, 3) * q.shape[-1] ** -0.5
    if spec.causal:
        scores = jnp.where(np.tri(tokens, dtype=bool), scores, -np.inf)
    mixed = jax.nn.softmax(scores) @ v
    return product(mixed.swapaxes(1, 2).reshape(x.shape), outward)


def product(x: Array, weight: Array) -> Array:
    """XLA was measured to be faster on one matrix than on a stack of them."""
    return (x.reshape(-1, x.shape[-1]) @ weight).reshape(*x.shape[:-1], -1)


def apply(spec: models.Model, params: Any, x: Array) -> Array:
    match spec:
        case models.Dense(act=act):
            weight, bias = params
            return ACTIVATIONS[act](product(x, weight.T if transposed(spec) else weight) + bias)
        case models.Conv(act=act):
            weight, bias = params
            y = convolve(spec, weight, x)
            return ACTIVATIONS[act](y if bias is None else y + bias)
        case models.MaxPool():
            return max_pool(spec, x)
        case models.GlobalMeanPool():
            return x.mean((1, 2))
        case models.Flatten():
            return x.reshape(len(x), -1)
        case models.BatchNorm(act=act):  # spared the running statistics, which the others keep
            return ACTIVATIONS[act](normalise(*params, x, (0, 1, 2)))
        case models.LayerNorm():
            return normalise(*params, x, (-1,))
        case models.Embedding():
            return params[x]
        case models.LSTM():
            for own in params:
                x = lstm(*own, x)
            return x
        case models.Attention():
            return attend(spec, *params, x)
        case models.Residual(body, shortcut, act):
            return ACTIVATIONS[act](apply(body, params[0], x) + apply(shortcut, params[1], x))
        case models.Chain(layers):
            for layer, own in zip(layers, params, strict=True):
                x = apply(layer, own, x)
            return x
        case models.Ode(field, steps):
            advance = partial(models.runge_kutta, partial(apply, field, params), dt=1 / steps)
            return jax.lax.scan(lambda x, _: (advance(x), None), x, length=steps, unroll=unroll())[
                0
            ]
    assert_never(spec)


def configure(entry: Entry) -> None:
    assert entry.compiled, "JAX competes only under jit"
    if entry.device == "cuda":
        jax.config.update("jax_default_matmul_precision", "highest")  # not TF32
    # Each step is waited for, so handing it to another thread only adds delay.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    # By default the disk cache, where there is one, skips whatever compiles within a second.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def placed(batches: list[Batch]) -> list[tuple[Array, ...]]:
    """An array that recurs is moved once."""
    distinct = {id(array): array for batch in batches for array in batch}
    moved = jax.block_until_ready(jax.device_put(distinct, may_alias=True))
    return [tuple(moved[id(array)] for array in batch) for batch in batches]


def cross_entropy(logits: Array, labels: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def training(loss: Callable[..., Array], params: Any, batches: list[Batch], entry: Entry) -> Job:
    configure(entry)
    adam = optax.adam(LEARNING_RATE)
    params = jax.device_put(params)
    state = adam.init(params)

    @partial(jax.jit, donate_argnums=(0, 1))
    def update(params: Any, state: Any, *batch: Array) -> tuple[Any, Any, Array]:
        value, grads = jax.value_and_grad(loss)(params, *batch)
        changes, state = adam.update(grads, state)
        return optax.apply_updates(params, changes), state, value

    def step(*batch: Array) -> Array:
        nonlocal params, state
        params, state, value = update(params, state, *batch)
        return value.block_until_ready()  # the outputs of one call become ready together

    jax.block_until_ready(state)
    return Job(step, placed(batches))


def train(spec: models.Model, batches: list[Batch], entry: Entry) -> Job:
    def loss(params: Any, x: Array, labels: Array) -> Array:
        return cross_entropy(apply(spec, params, x), labels)

    batches = time_first(batches) if models.is_recurrent(spec) else batches
    return training(loss, draw(spec, np.random.default_rng(WEIGHT_SEED)), batches, entry)


def dihedral(_: None, batches: list[Batch], entry: Entry) -> Job:
    configure(entry)
    jax.config.update("jax_enable_x64", True)
    each = jax.jit(jax.vmap(jax.value_and_grad(partial(models.dihedral, jnp))))
    return Job(lambda points: jax.block_until_ready(each(points)), placed(batches), list)
