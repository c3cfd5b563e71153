"""A write into an argument or a buffer costs what it writes, and a large array is not copied."""

import tracemalloc
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import flux

SHAPE = 4, 2**17, 4


@contextmanager
def allocating_little():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 2**19
    finally:
        tracemalloc.stop()


def large():
    return np.ones(SHAPE, np.float32)


WRITES = [
    "cache[0, t] = k * 2",
    "cache[:, at] = k * 2",
    "cache[:, at] += k",
    "cache[1][rows] += k",
    "first, *_ = cache; first[t] = k * 2; first.T[:, t + 1] = first[at] + 1",
    "cache[0, rows] = k * np.arange(3)[:, None]",
    "np.add.at(cache[2], rows, k)",
    "cache[k > 1, t, 0] = 5",
    "view = cache[3]; k.sum().item(); view[t] = k; cache[3, t, :2] = view[at][2:]",
]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("holder", [lambda x: x, flux.Buffer], ids=["argument", "buffer"])
def test_a_write_copies_nothing_and_needs_no_plan_for_a_new_index(write, holder, builds):
    def f(cache, k, t, at, rows):
        cache = getattr(cache, "value", cache)
        exec(write, {"np": np}, locals())
        return np.sum(cache[:, :16])

    def call(f, cache, t):
        return f(cache, np.arange(4, dtype=np.float32) + t, t, np.array(t), np.array([t, 1, t]))

    ours, numpys, compiled = holder(large()), holder(large()), flux.compile(f)
    assert call(compiled, ours, 2) == call(f, numpys, 2)
    assert call(compiled, ours, 3) == call(f, numpys, 3)
    builds.clear()
    with allocating_little():
        assert call(compiled, ours, 5) == call(f, numpys, 5)
    assert not builds
    assert_array_equal(*(getattr(x, "value", x) for x in (ours, numpys)))


def test_the_laps_of_a_loop_that_writes_share_a_plan(builds):
    def fill(out, x):
        for t in range(100):
            out[t] = x = np.sin(x)

    ours, numpys = np.zeros((2, 100, 3))
    flux.compile(fill)(ours, np.ones(3))
    fill(numpys, np.ones(3))
    assert_allclose(ours, numpys)
    assert len(builds) <= 3


def test_a_write_is_seen_at_once_by_another_name_and_a_bad_one_writes_nothing(staged):
    def f(x, rows):
        x[1] = x[0] * 3
        assert cache[1] == 3
        with pytest.raises(IndexError, match="index 4 is out of bounds"):
            x[rows] = 7
        with pytest.raises(ValueError, match="shape"):
            x[rows[:1]] = x[:2]
        return x + 0

    cache = np.ones(4)
    assert_array_equal(staged(f)(cache, np.array([0, 4])), [1, 3, 1, 1])


def test_a_gradient_reads_what_was_there_before_a_write_within_it(native):
    def f(w, cache):
        def loss(w):
            total = np.sum(w * cache[0, 0])
            cache[0, 0] = flux.detach(w) * 5
            return total + np.sum(w * cache[0, 0])

        return flux.gradient(loss, w)[0]

    assert_array_equal(flux.compile(f)(np.ones(4, np.float32), large()), 6)


class Bank(flux.Layer):
    def __init__(self):
        self.gain, self.memory = np.ones(4, np.float32), flux.Buffer(large()[0])


def remember(bank, rows, x):
    loss = np.sum(bank.memory.value[rows] * bank.gain * x)
    bank.memory.value[rows] = flux.detach(bank.gain * x)
    return loss


def remember_and_look(bank, rows, x):
    memory = bank.memory.value
    before = np.sum(memory[:3] * bank.gain)
    memory[rows] = flux.detach(bank.gain * x)
    bank.memory.value[2] += 1
    memory[0] = 7
    return before + np.sum(memory[:3] * bank.gain * x) + np.sum(bank.memory.value[0] * bank.gain)


def remember_through_a_view(bank, rows, x):
    part = bank.memory.value[:8]
    before = np.sum(part * bank.gain)
    part[rows] = flux.detach(bank.gain * x)
    return before + np.sum(part * bank.gain * x)


def by_hand(loss, bank, batch, opt):
    value, (grads,) = flux.withgradient(lambda bank: loss(bank, *batch), bank)
    flux.update(opt, bank, grads)
    return value


@pytest.mark.parametrize("step", [flux.train_step, flux.compile(by_hand)])
@pytest.mark.parametrize("loss", [remember, remember_and_look, remember_through_a_view])
def test_a_write_to_a_large_buffer_stands_or_falls_with_its_step(native, loss, step):
    def trained(step):
        bank, losses = Bank(), []
        opt = flux.setup(flux.Descent(0.01), bank)
        for rows, x in ([1, 2], 2), ([2, 5], np.inf), ([1, 2**17], 3), ([0, 2], 4):
            with suppress(flux.NonFiniteError, IndexError), np.errstate(all="ignore"):
                losses.append(step(loss, bank, (np.array(rows), np.full(4, x, np.float32)), opt))
        flux.predict(lambda x: x * loss(bank, np.array([3]), x[0]), np.ones((1, 4), np.float32))
        assert type(bank.memory.value) is np.ndarray and len(losses) == 2
        return np.concatenate([losses, bank.gain, bank.memory.value[:8]], None)

    assert_allclose(trained(step), trained(by_hand), 1e-5)


def test_a_step_does_not_copy_a_buffer_to_write_some_rows(native):
    bank, batch = Bank(), (np.array([1, 2]), np.full(4, 2, np.float32))
    opt = flux.setup(flux.Descent(), bank)
    flux.train_step(remember, bank, batch, opt)
    with allocating_little():
        flux.train_step(remember, bank, batch, opt)


def test_explain_leaves_a_large_buffer(native):
    bank, batch = Bank(), (np.array([1, 2]), np.full(4, 2, np.float32))
    flux.explain(remember_and_look, bank, *batch)
    flux.explain(flux.train_step, remember, bank, batch, flux.setup(flux.Descent(), bank))
    assert_array_equal(bank.memory.value, 1)


def test_a_closed_over_array_is_read_at_once_and_not_copied(native):
    def f(x, tokens):
        first = x @ weight + embedding(tokens)
        weight[0] += 1
        return first, x @ weight

    weight = np.ones((512, 512), np.float32)
    embedding, compiled = flux.Embedding(weight), flux.compile(f)
    compiled(*(args := (np.ones(512, np.float32), np.array(0))))
    with allocating_little():
        first, second = compiled(*args)
    assert_array_equal([first, second], [[515] * 512, [514] * 512])


def test_a_gradient_borrows_a_closed_over_array_only_if_it_is_read_only(native):
    def loss(w):
        total = np.sum(data @ w)
        with suppress(ValueError):
            data[...] = 0
        return total

    data, w = np.ones((512, 512), np.float32), np.ones(512, np.float32)
    gradient = flux.compile(lambda w: flux.gradient(loss, w)[0])
    assert_array_equal(gradient(w), 512)
    data[...] = 2
    data.flags.writeable = False
    gradient(w)
    with allocating_little():
        assert_array_equal(gradient(w), 1024)


def test_batches_of_any_size_meet_a_closed_over_array_in_the_same_plans(builds):
    weight = np.random.default_rng(0).normal(size=(512, 512))
    f = flux.compile(lambda x: np.tanh(np.sin(x) @ weight))
    for call, rows in enumerate([3, 5, 8, 6, 11, 9]):
        if call == 3:
            builds.clear()
        x = np.linspace(0, 0.1, rows * 512).reshape(rows, 512)
        assert_allclose(f(x), np.tanh(np.sin(x) @ weight), atol=1e-12)
    assert not builds
