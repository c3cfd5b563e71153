"""JAX: the whole step under ``jax.jit``, with Optax and donated buffers."""

from functools import partial
from typing import Any, assert_never

import jax
import models
import numpy as np
import optax
from jax import Array
from workloads import LEARNING_RATE, WEIGHT_SEED, Workload

from contenders import Trainer

ACTIVATIONS = {"identity": lambda x: x, "relu": jax.nn.relu, "tanh": jax.nn.tanh}


def transposed(spec: models.Dense) -> bool:
    """XLA was measured to be faster when a weight's longer side is the contiguous one."""
    return spec.inputs > spec.outputs


def draw(spec: models.Model, rng: np.random.Generator) -> Any:
    match spec:
        case models.Dense():
            weight, bias = spec.draw(rng)
            return weight.T.copy() if transposed(spec) else weight, bias
        case models.Chain(layers):
            return [draw(layer, rng) for layer in layers]
        case models.Ode(field):
            return draw(field, rng)
    assert_never(spec)


def apply(spec: models.Model, params: Any, x: Array) -> Array:
    match spec:
        case models.Dense(act=act):
            weight, bias = params
            return ACTIVATIONS[act](x @ (weight.T if transposed(spec) else weight) + bias)
        case models.Chain(layers):
            for layer, own in zip(layers, params, strict=True):
                x = apply(layer, own, x)
            return x
        case models.Ode(field, steps):
            advance = partial(models.runge_kutta, partial(apply, field, params), dt=1 / steps)
            return jax.lax.scan(lambda x, _: (advance(x), None), x, length=steps)[0]
    assert_never(spec)


def prepare(workload: Workload, *, compiled: bool) -> Trainer:
    assert compiled, "JAX competes only under jit"
    # Each step is waited for, so handing it to another thread only adds delay.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    # By default the disk cache, where there is one, skips whatever compiles within a second.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    adam = optax.adam(LEARNING_RATE)
    params = jax.device_put(draw(workload.model, np.random.default_rng(WEIGHT_SEED)))
    state = adam.init(params)

    def loss(params: Any, x: Array, labels: Array) -> Array:
        logits = apply(workload.model, params, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @partial(jax.jit, donate_argnums=(0, 1))
    def update(params: Any, state: Any, x: Array, labels: Array) -> tuple[Any, Any, Array]:
        value, grads = jax.value_and_grad(loss)(params, x, labels)
        changes, state = adam.update(grads, state)
        return optax.apply_updates(params, changes), state, value

    def step(x: Array, labels: Array) -> Array:
        nonlocal params, state
        params, state, value = update(params, state, x, labels)
        return value.block_until_ready()  # the outputs of one call become ready together

    batches = jax.device_put(workload.batches(), may_alias=True)
    return Trainer(step, jax.block_until_ready((batches, state))[0])
