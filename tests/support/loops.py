"""Programs with a loop, each written for any function with the signature of ``flux.scan``."""

from functools import partial

import numpy as np

import flux
from flux.tree.flattening import Flattened, map_leaves


def python_scan(f, carry, xs=None, length=None, checkpoint=False):
    """What ``flux.scan`` means."""
    outputs = []
    for lap in range(len(arrays_in(xs)[0]) if length is None else length):
        carry, y = f(
            map_leaves(_copied, carry),
            map_leaves(lambda x, lap=lap: x[lap], xs) if arrays_in(xs) else xs,
        )
        outputs.append(Flattened(y))
    columns = zip(*(each.leaves for each in outputs), strict=True)
    return carry, outputs[0].rebuilt(c[0] if c[0] is None else np.stack(c) for c in columns)


def _copied(x):
    return x.copy() if hasattr(x, "copy") else x


def arrays_in(tree):
    return [leaf for leaf in Flattened(tree).leaves if hasattr(leaf, "shape")]


def recurrent(scan, w, h, xs):
    def lap(h, x):
        h = np.tanh(h @ w + w[0] + x)
        return h, 2 * h

    h, ys = scan(lap, h, xs)
    return np.sum(h) + np.sum(ys**2)


def leapfrog(scan, w, h, xs):
    """It has no rows, one carry that is only passed on, and a write."""

    def lap(pair, _):
        old, u = pair
        new = np.zeros_like(u)
        new[:, 1:-1] = u[:, 1:-1] - old[:, 1:-1] + w[1, 1:-1] * (u[:, 2:] - u[:, :-2])
        return (u, new), None

    (old, u), _ = scan(lap, (h, xs[0]), length=len(xs))
    return np.sum(old * u)


def with_trees(scan, w, h, xs):
    """Numbers start the carry, and outputs repeat each other, the carry and the rows."""

    def lap(carry, x):
        state = np.sin(carry["state"] * x["a"] + 0.1 * carry["count"]) @ w.T
        total = carry["total"] + np.mean(state * x["b"][0])
        new = {"count": carry["count"] + 1, "total": total, "state": state}
        return new, (state, state, carry["state"], x["a"], w, state > 0)

    first = {"state": h, "total": 0.0, "count": 0}
    last, ys = scan(lap, first, {"a": xs, "b": [xs[::-1, 0]]})
    return last["total"] + sum(np.sum(y * y) * (i + 1) for i, y in enumerate(ys[:-1])) * 0.1


def looking_up(scan, w, h, xs):
    def lap(h, i):
        return np.cos(h + flux.gather(w, i) * flux.gather(w, i % 2)), np.max(h)

    h, ys = scan(lap, h, np.arange(len(xs)) % len(w))
    return np.sum(h) + np.sum(ys)


def filling(scan, w, h, xs):
    """The carry is a cache, which each lap reads, and then writes a row of."""

    def lap(cache, x):
        row, t = x
        cache[:, t] = np.tanh(cache[:, t - 1] @ w + row + 0.1 * cache.sum(1))
        return cache, cache[0, t]

    cache, ys = scan(lap, np.swapaxes(xs * h, 0, 1), (xs, np.arange(len(xs))))
    return np.sum(cache**2) + np.sum(ys)


def nested(scan, w, h, xs):
    def outer(h, x):
        def inner(v, row):
            v = np.tanh(w @ v + row * h[0])
            return v, v * x[0]

        v, ys = scan(inner, h[-1], x)
        return 0.5 * h + ys, v

    h, vs = scan(outer, h, xs)
    return np.sum(h * h) + np.sum(vs)


def with_a_gradient_inside(scan, w, h, xs):
    def lap(h, x):
        (force,) = flux.gradient(lambda h: np.sum(np.cos(h @ w + x)), h)
        return h - 0.3 * force, None

    return np.sum(scan(lap, h, xs)[0] ** 2)


def with_a_map_inside(scan, w, h, xs):
    def lap(h, x):
        h = flux.vmap(lambda row, own: flux.softmax(w @ row) + own)(h, x)
        return h, np.cumsum(h, axis=1)

    return np.sum(scan(lap, h, xs)[1] ** 2)


def checkpointed(scan, w, h, xs):
    return recurrent(lambda *args: scan(*args, checkpoint=True), w, h, xs)


PROGRAMS = [
    *(recurrent, leapfrog, with_trees, looking_up, filling, nested),
    *(with_a_gradient_inside, with_a_map_inside, checkpointed),
]


def operands(laps=7, rows=3, width=5, dtype=np.float64, seed=0):
    rng = np.random.default_rng(seed)
    shapes = (width, width), (rows, width), (laps, rows, width)
    return [(0.4 * rng.normal(size=shape)).astype(dtype) for shape in shapes]


def random_program(seed):
    """Return a program whose carries and outputs are tangled: swapped, repeated and passed on."""

    def program(scan, w, h, xs):
        rng = np.random.default_rng(seed)
        count = rng.integers(1, 4)
        steps = [(rng.choice(STEPS), *rng.integers(99, size=2)) for _ in range(rng.integers(7))]
        carried, stacked = rng.integers(99, size=count), rng.integers(99, size=rng.integers(4))

        def lap(carry, x):
            values = [*carry, x[0], x[1], h]
            for step, i, j in steps:
                values.append(step(values[~(i % 3)], values[j % len(values)], w))
            picks = ([values[~(i % len(values))] for i in each] for each in (carried, stacked))
            return tuple(picks)

        first = [h * (k + 1) if k % 2 else h for k in range(count)]
        last, ys = scan(lap, first, (xs, xs[::-1, :, ::-1]), checkpoint=rng.random() < 0.2)
        read = [x for x in (*last, *ys) if rng.random() < 0.7]
        return sum((np.sum(np.sin(x * (i + 1))) for i, x in enumerate(read)), np.sum(last[0]))

    return program


def _written(a, b, w):
    a = a.copy()
    a[:, 1:] = b[:, :-1]
    return a


def _written_at_an_index(a, b, w):
    a, i = a.copy(), np.argmax(b[0])
    a[:, i] = 0.5 * b[:, i - 1]
    a[0, i] = w[0, 0]
    return a


STEPS = [
    lambda a, b, w: np.tanh(a @ w + b),
    lambda a, b, w: np.sin(a) * b,
    lambda a, b, w: 0.5 * (a - b[::-1]),
    lambda a, b, w: a[:, ::-1],
    lambda a, b, w: flux.softmax(a + w[0]),
    lambda a, b, w: np.where(a > b, a, w[1]),
    lambda a, b, w: np.broadcast_to(b.mean(0), a.shape),
    lambda a, b, w: (w @ a.T).T / 2,
    lambda a, b, w: flux.detach(a) + b / 3,
    lambda a, b, w: np.cumsum(a, axis=1) / 5,
    lambda a, b, w: np.ones_like(a),
    _written,
    _written_at_an_index,
]


def check_random_program(seed, sizes=((5, 3), (2, 4), (8, 12), (1, 1)), move=lambda tree: tree):
    program = random_program(seed)
    compiled = flux.compile(lambda *args: flux.withgradient(partial(program, flux.scan), *args))
    for laps, rows in sizes:
        args = operands(laps, rows, seed=seed)
        found = flux.cpu(compiled(*move(args)))
        wanted = flux.withgradient(partial(program, python_scan), *args)
        for ours, theirs in zip(arrays_in(found), arrays_in(wanted), strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-8, 1e-10, err_msg=f"seed {seed}")


def python_while(condition, body, state):
    while condition(state):
        state = body(state)
    return state


def settling(while_loop, x, w):
    """It takes more laps for a larger ``x``."""

    def lap(state):
        x, total = state
        return 0.4 * x + 0.2 * np.tanh(x @ w), total + np.sum(np.sin(x))

    x, total = while_loop(lambda state: np.sum(state[0] ** 2) > 0.01, lap, (x, 0.0))
    return total + np.sum(x)
