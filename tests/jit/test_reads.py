"""Reading a value in a compiled call: nothing is computed twice, and the plans stay few."""

import gc
import tracemalloc
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import aliasing_programs, random_programs, sized_programs

import flux
from flux.compiler import interpreter
from flux.compiler.recording import Recording
from flux.core.joint import Joint, Result
from flux.core.primitive import Stackable
from flux.jit import plan_cache
from flux.ops.elementwise import UFUNCS


@pytest.fixture
def plans(native, monkeypatch):
    """Lists the graphs that are planned. They run on NumPy, which spares the C compiler."""

    def build(cache, graph, device):
        graphs.append(graph)
        return SimpleNamespace(run=partial(interpreter.interpret, graph))

    graphs = []
    monkeypatch.setattr(plan_cache.PlanCache, "build", build)
    monkeypatch.setattr("flux.tracker.gradients.params_alive", ())  # other tests may keep some
    return graphs


@pytest.fixture
def x():
    return np.array([[0.5, -1.0], [2.0, 0.25]])


def agree(f, *args):
    """Check that ``f`` returns, and leaves in its arguments, the same when it is compiled."""
    compiled = flux.compile(f)
    eager, *others = [
        flux.destructure((g(*(own := flux.detach(args))), own))[0] for g in (f, compiled, compiled)
    ]
    for other in others:
        assert_allclose(other, eager, rtol=1e-10, atol=1e-12)


def gradient_of(f):
    return lambda x, *rest: flux.withgradient(lambda x: f(x, *rest), x)


def slope_of(f):
    return lambda x, *rest: np.sum(np.sin(flux.gradient(lambda x: f(x, *rest), x)[0]))


def solve(w, y, accepts):
    """A solver that is told which steps to accept, and keeps them all."""
    path = [y]
    for is_accepted in accepts:
        slope = np.tanh(path[-1] @ w)
        new = path[-1] + 0.1 * np.tanh((path[-1] + 0.05 * slope) @ w)
        assert np.isfinite(abs(new - slope).max().item())
        if is_accepted:
            path.append(new)
    return np.sum(path[-1] ** 2)


def test_each_operation_runs_once_forward_and_backward(plans, monkeypatch, x):
    calls, tanh = [], UFUNCS[np.tanh]
    monkeypatch.setattr(tanh, "value", lambda x: calls.append(x) or np.tanh(x))
    flux.compile(gradient_of(solve))(x, x + 1, [True, False, True])
    assert len(calls) == 6


def test_what_is_read_is_computed_by_kernels(native, monkeypatch, x):
    def evaluate(nodes, *args, evaluate=interpreter.evaluate):
        assert all(node.primitive is not UFUNCS[np.tanh] for node in nodes)
        evaluate(nodes, *args)

    monkeypatch.setattr(interpreter, "evaluate", evaluate)
    monkeypatch.setattr("flux.compiler.stretches.builder.evaluate", evaluate)
    agree(gradient_of(solve), x, x + 1, [True, False, True, True])


@pytest.mark.parametrize("f", [solve, gradient_of(solve), gradient_of(slope_of(solve))])
def test_plans_do_not_grow_with_the_laps_or_their_pattern(plans, x, f):
    rng, compiled, counts = np.random.default_rng(0), flux.compile(f), []
    for laps in [*[6] * 12, 9, 14, 20]:
        args = x, x + 1, [True, *(rng.random(laps) < 0.6).tolist()]
        found = compiled(*args)
        counts.append(len(plans))
    assert counts[-1] == counts[-4] <= 24
    assert_allclose(flux.destructure(found)[0], flux.destructure(f(*args))[0], 1e-10)


def test_plans_do_not_grow_with_a_pattern_that_an_argument_holds(plans, x):
    def loss(w, flags):
        h = w
        for i in range(len(flags)):
            h = np.tanh(h @ w) if flags[i] else np.sin(h)
        return np.sum(h)

    rng, compiled, counts = np.random.default_rng(0), flux.compile(gradient_of(loss)), []
    for _ in range(30):
        flags = rng.random(12) < 0.5
        assert_allclose(compiled(x, flags)[1], gradient_of(loss)(x, flags)[1], 1e-10)
        counts.append(len(plans))
    assert counts[-1] == counts[20] <= 24


@pytest.mark.parametrize("wrap", [lambda f: f, gradient_of, lambda f: gradient_of(slope_of(f))])
@pytest.mark.parametrize("join", [np.stack, np.concatenate])
def test_joining_the_laps_needs_no_plan_for_each_number(plans, x, join, wrap):
    def loss(w, laps):
        path = [w]
        for _ in range(laps):
            path.append(read(np.sin(path[-1] @ w)))
        return np.sum(join([*path, path[-1] * 2]) ** 2) + np.sum(path[-1])

    compiled, counts = flux.compile(f := wrap(loss)), []
    for laps in range(5, 15):
        assert_allclose(*(flux.destructure(g(x, laps))[0] for g in (compiled, f)), 1e-9)
        counts.append(len(compiled._cache.plans))
    assert counts[-1] == counts[4]


def test_a_later_loop_over_the_laps_has_few_plans(plans, x):
    def loss(w, laps):
        h, scores = w[0], []
        for _ in range(laps):
            h = np.tanh(h @ w)
            scores.append(flux.logsoftmax(h)[np.array(int(h.argmax()))])
        return -sum(score * 0.9**i for i, score in enumerate(scores, 1))

    compiled, counts = flux.compile(f := gradient_of(loss)), []
    for laps in range(10, 36):
        assert_allclose(*(flux.destructure(g(x, laps))[0] for g in (compiled, f)), 1e-9)
        counts.append(len(compiled._cache.plans))
    assert counts[-1] == counts[15]


class Lengthened(Stackable):
    """Times its length. Only its derivative looks at that, and so ties a variable to one value."""

    def value(self, x):
        return x * len(x)

    def vjp(self, i, g, out, args):
        return g * float(len(g))


@pytest.mark.parametrize("wrap", [gradient_of, lambda f: gradient_of(slope_of(f))])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "lap",
    [
        lambda x, t: np.sum(np.sin(x[:t]) * x[0]),
        lambda x, t: np.mean(Lengthened()(np.tanh(x[:t] @ x[t // 2 :].T))),
        lambda x, t: np.sum(
            flux.gradient(lambda y: np.sum(read(Lengthened()(y) ** 3) * y), x[:t] * 2)[0]
        ),
    ],
)
def test_one_laps_backward_pass_sets_no_condition_on_the_sizes_of_another(plans, lap, order, wrap):
    def loss(x):
        total = 0.0
        for t in range(1, len(x) + 1)[::order]:
            total = read(np.sin(total) + lap(x, t))
        return total

    compiled, rng = flux.compile(f := wrap(loss)), np.random.default_rng(0)
    for rows in 6, 6, 4, 7:
        x = rng.normal(size=(rows, 2)) / 3
        assert_allclose(compiled(x)[1], f(x)[1], 1e-8, 1e-10)


def test_a_scan_before_a_read_is_not_run_again(plans, x):
    def loss(w, xs):
        h, ys = flux.scan(lambda h, row: (np.tanh(h @ w + row), np.sum(h)), xs[0], xs)
        return np.sum(read(h)) + np.sum(ys)

    agree(gradient_of(loss), x, x + 1)
    loops = [node for graph in plans for node in graph.nodes if isinstance(node.primitive, Joint)]
    assert [loop.primitive.reverse for loop in loops] == [False, True]


def test_plans_do_not_grow_with_the_sizes_either(plans):
    rng, f, counts = np.random.default_rng(0), gradient_of(solve), []
    compiled = flux.compile(f)
    for rows in rng.permutation(np.arange(2, 42)):
        args = np.eye(3), rng.normal(size=(rows, 3)), [True, *(rng.random(8) < 0.6).tolist()]
        assert_allclose(flux.destructure(compiled(*args))[0], flux.destructure(f(*args))[0])
        counts.append(len(plans))
    assert counts[-1] == counts[10] <= 20


@pytest.mark.parametrize("wrap", [lambda f: f, gradient_of])
def test_a_cache_that_grows_between_reads_has_few_plans(plans, wrap):
    def decode(table, count):
        cache, token = table[:2] * 2, 0
        for _ in range(count):
            cache = np.concatenate([cache, np.tanh(table[token] + cache[-1])[None]])
            h = flux.softmax(cache @ cache[-1]) @ cache
            token = int(np.argmax(np.sin(9 * table @ h)))
        return np.sum(h)

    table, f, counts = np.random.default_rng(0).normal(size=(9, 4)), wrap(decode), []
    compiled = flux.compile(f)
    for count in 12, 40, 90:
        assert_allclose(*(flux.destructure(g(table, count))[0] for g in (compiled, f)))
        counts.append(len(plans))
    assert counts[-1] == counts[1] <= 16


def test_a_gradient_in_each_lap_is_the_same_graph(plans):
    def newton(x, tolerance):
        while True:
            value, (slope,) = flux.withgradient(lambda x: np.exp(x) - 2, x)
            if abs(value) < tolerance:
                return x
            x = x - value / slope

    compiled = flux.compile(newton)
    compiled(np.array(1.0), 1e-3)
    count = len(plans)
    assert_allclose(compiled(np.array(9.0), 1e-12), np.log(2))
    assert len(plans) == count


def test_greedy_decoding_has_one_plan_for_all_tokens(plans):
    def decode(table, w, count):
        h, token, scores = np.zeros_like(w[0]), np.array(0), []
        for _ in range(count):
            h = np.tanh(h @ w + table[token])
            scores.append(table @ h)
            token = np.array(int(scores[-1].argmax()))
        return scores

    table, w = np.split(np.random.default_rng(0).normal(size=(8, 3)), [5])
    assert_allclose(flux.compile(decode)(table, w, 30), decode(table, w, 30))
    assert len(plans) == 2


def test_a_loop_of_updates_has_few_plans(plans, x):
    def fit(model, x):
        opt = flux.setup(flux.Adam(0.01), model)
        for _ in range(12):
            flux.train_step(lambda m, x: np.sum(m(x) ** 2), model, x, opt)

    agree(fit, flux.Dense(x + 1), x)
    assert len(plans) <= 2


def test_a_printed_loss_takes_a_plan_each_way(plans, x, capsys):
    def loss(model, x):
        value = np.mean(model(x) ** 2)
        print(f"{value:.6f}")
        return value

    models = [flux.Dense(x + 1, act=np.tanh) for _ in range(2)]
    for model, compile in zip(models, (False, True), strict=True):
        opt = flux.setup(flux.Adam(0.1), model)
        for _ in range(3):
            flux.train_step(loss, model, x, opt, compile=compile)
    lines = capsys.readouterr().out.split()
    assert lines[:3] == lines[3:]
    assert_allclose(models[1].weight, models[0].weight)
    assert len(plans) == 2


def test_arguments_and_masks_of_them_are_read_without_a_plan(plans, x):
    def f(x, labels):
        y = np.tanh(x)
        return y[labels > 0] * float(x[0, 0]) + int(labels.sum())

    agree(f, x, np.array([0, 3]))
    assert len(plans) == 1


@pytest.mark.parametrize("pick", [lambda x, i: x[np.array([i, 7])], lambda x, i: x[5:7]])
@pytest.mark.parametrize("made", [lambda x: x, np.sin])
def test_a_lap_that_reads_a_row_does_not_pay_for_the_table(plans, pick, made):
    def loss(table):
        table, h = made(table), np.ones(64)
        for i in range(5):
            h = read(np.tanh(h * pick(table, i)))
        return np.sum(h)

    table = np.random.default_rng(0).normal(size=(300, 64))
    assert_allclose(flux.compile(gradient_of(loss))(table)[1], gradient_of(loss)(table)[1], 1e-10)
    whole = [g for g in plans if any(node.shape == (300, 64) and node.args for node in g.nodes)]
    assert len(whole) <= (2 if made is np.sin else 1)


def read(x):
    np.sum(flux.detach(x) * 2).item()
    return x


@flux.custom_gradient
def cube(x):
    return x**3, lambda g: 3 * x**2 * g


def with_custom_gradients(x):
    for _ in range(3):
        x = flux.hook(lambda g: g if np.sum(g * g) < 1e9 else 0 * g, np.sin(cube(x)) + x)
    return np.sum(x)


def with_checkpoints(x):
    inner = flux.checkpoint(lambda y: np.sin(read(np.cos(y) * x)) * y)
    outer = flux.checkpoint(lambda y: inner(np.exp(y)) * flux.checkpoint(np.sin)(y))
    return np.sum(read(flux.checkpoint(np.tanh)(outer(x * x))) * outer(x))


def with_vmap(x):
    scale = np.sum(x**2)
    return np.sum(flux.vmap(lambda row: np.sin(row) * read(scale) * row)(x))


def with_assignment(x):
    out = np.zeros_like(x, shape=(300, 2))
    for i in range(1, 4):
        out[i] = read(np.sin(out[i - 1] @ x + x[0]))
    return np.sum(out**2)


def with_an_inner_gradient(x):
    y = read(np.sin(x))
    return np.sum(read(flux.gradient(lambda z: np.sum(read(z * y) * np.cos(z) * x), y * x)[0]) * y)


def with_an_early_exit(x):
    loss = np.sum(x**2)
    return loss if loss > 1 else loss * 2


def with_complex_numbers(x):
    return np.sum(np.abs(read(np.exp(1j * x) + x) * read(x * (2 - 1j)) + 1))


def with_a_root_at_zero(x):
    gap = x - flux.detach(x)
    return np.sum(read(np.sqrt(gap)) ** 2 + np.square(read(np.abs(gap))) + read(x.T) * x)


def with_a_pullback(x):
    value, back = flux.pullback(lambda y: read(np.sin(y)) * y, x)
    return np.sum(read(back(value)[0]) * x)


@pytest.mark.parametrize("derivative", [gradient_of, lambda f: gradient_of(slope_of(f))])
@pytest.mark.parametrize("f", [f for name, f in [*globals().items()] if name.startswith("with_")])
def test_derivatives_keep_their_meaning(plans, x, f, derivative):
    agree(derivative(f), x)


def test_an_unused_source_gets_zeros_and_a_source_may_be_the_loss(plans, x):
    agree(lambda x: flux.withgradient(lambda a, b: read(a), np.sum(x), np.sin(x)), x)


def test_a_write_to_a_parameter_is_still_refused(plans, x):
    def loss(model, x):
        model.weight[0] = read(model(x))[0]
        return np.sum(read(model(x)))

    with pytest.raises(TypeError, match="assigned into"):
        flux.compile(gradient_of(loss))(flux.Dense(x), x)


@pytest.mark.parametrize("wrap", [lambda f: f, gradient_of])
def test_a_loss_finds_its_logits_behind_a_read(plans, x, wrap):
    def loss(x):
        p, q = read(flux.softmax(x * 1000)), read(flux.sigmoid(x * 1000))
        return flux.crossentropy(read(p[::-1]), np.array([1, 1])) + flux.binarycrossentropy(
            q, x < 0
        )

    agree(wrap(loss), x)


def test_a_blend_of_softmaxes_is_still_refused_by_a_loss_of_logits(plans, x):
    def loss(x):
        p = read(flux.softmax(x)) + read(flux.softmax(2 * x))
        return flux.logitcrossentropy(read(p / 2), np.array([1, 1]))

    for f in gradient_of(loss), flux.compile(gradient_of(loss)):
        with pytest.raises(ValueError, match="softmax"):
            f(x)


def test_a_matrix_function_at_repeated_values_is_still_refused(plans, x):
    def loss(a, x):
        values, vectors = np.linalg.eigh(read(a * 2))
        return np.sum(vectors * read(np.exp(values)) @ vectors.T * x)

    agree(gradient_of(loss), x + x.T, x)
    for f in gradient_of(loss), flux.compile(gradient_of(loss)):
        with pytest.raises(flux.LostGradientError, match="a matrix function"):
            f(np.eye(2), x)


def test_an_argument_may_be_written_to_between_reads(plans, x):
    def loss(w, state):
        total, before = 0, state.T.copy()
        for _ in range(3):
            total = read(total + np.sum(np.sin(w * state.T) * read(state[0])))
            state[...] = state * 2 + flux.detach(w)
        return total + np.sum(before * w * state)

    agree(gradient_of(loss), x, x + 1)
    agree(gradient_of(slope_of(loss)), x, x + 1)
    agree(loss, x, x + 1)


def test_a_view_of_a_weight_is_read_old_by_the_update(native, x):
    def f(model):
        flipped = model.weight.T
        read(model.weight)
        flux.update(flux.setup(flux.Descent(1), model.weight), model.weight, flipped * 2)

    agree(f, flux.Dense(x))


def test_the_order_in_memory_lasts_through_reads(plans, x):
    def f(x):
        flipped, straight = read(read(x.T * 2) + 1), read(x @ x.T)
        for y in flipped, straight:
            y.reshape(-1)[0] = 7  # which reaches only an array in C order
        return flipped, straight

    agree(f, x)


def test_results_from_before_a_read_share_no_memory(plans, x):
    def f(x):
        results = [x * 2, x * 2, flux.gradient(lambda y: np.sum(read(y * x)), x)[0]]
        read(x)
        return results

    results = flux.compile(f)(x)
    assert not any(np.shares_memory(a, b) for a in results for b in [x, *results] if a is not b)


def test_a_failed_check_is_raised_by_the_read_and_cannot_be_swallowed(plans, x):
    def f(x, index):
        kept.append(read(x * 2))
        x[index]
        with pytest.raises(IndexError, match="index 2 is out of bounds"):
            read(x)
        x += 1

    kept, before = [], x.copy()
    with pytest.raises(IndexError, match="index 2 is out of bounds"):
        flux.compile(f)(x, np.array([2]))
    assert_array_equal([x, *kept], [before, before * 2])


def test_a_long_loop_has_flat_memory(plans):
    def f(x):
        for lap in range(300):
            x = read(np.tanh(x) @ x)
            sizes[lap == 299] = (
                tracemalloc.get_traced_memory()[0] if lap in (100, 299) else sizes[0]
            )

    sizes, compiled = [0, 0], flux.compile(f)
    tracemalloc.start()
    try:
        compiled(np.eye(32))
    finally:
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 20_000


@pytest.fixture(params=[range(6), pytest.param(range(6, 100), marks=pytest.mark.slow)], ids=str)
def seeds(request):
    return request.param


@pytest.fixture
def cuts_anywhere(plans, monkeypatch):
    """Cuts before one operation in four, and so also inside the library's own functions."""

    def apply(recording, primitive, args, apply=Recording.apply):
        if recording.open and not (is_kept or type(primitive) is Result) and rng.random() < 0.35:
            recording.cut()
        return apply(recording, primitive, args)

    def memoised(recording, *args, memoised=Recording.memoised):
        is_kept.append(True)
        try:
            return memoised(recording, *args)
        finally:
            is_kept.pop()

    rng, is_kept = np.random.default_rng(0), []
    monkeypatch.setattr(Recording, "apply", apply)
    monkeypatch.setattr(Recording, "memoised", memoised)


def test_random_programs_may_be_cut_anywhere(cuts_anywhere, plans, seeds):
    for seed in seeds:
        random_programs.check_values([random_programs.random_program(seed)])
        random_programs.check_compiled_derivatives([random_programs.random_program(seed, True)])
    assert len(plans) > 10 * len(seeds)


@pytest.mark.parametrize("check", ["check_compiled", "check_compiled_gradient"])
def test_random_views_and_writes_may_be_cut_anywhere(cuts_anywhere, check, seeds):
    check, programs = (
        getattr(aliasing_programs, check),
        map(aliasing_programs.random_program, seeds),
    )
    assert sum(aliasing_programs.is_refused(check, program) for program in programs) <= 0.2 * len(
        seeds
    )


def test_programs_of_any_size_may_be_cut_anywhere(cuts_anywhere, seeds):
    programs = map(sized_programs.Program.of, seeds)
    sized_programs.check(programs, sizes=sized_programs.SIZES[:7], afresh=())


class Reading(sized_programs.Program):
    def run(self, x, *rest):
        """Take the first step twice, so that one stretch meets two sizes in a call."""
        for step in self.steps[0], *self.steps:
            x = read(sized_programs.Program((step,), self.dtype, self.order).run(x, *rest))
        return x


def test_programs_of_any_size_may_read_between_their_steps(plans, seeds):
    programs = (Reading(*sized_programs.Program.of(seed)) for seed in seeds)
    sized_programs.check(programs, sizes=sized_programs.SIZES[:7], afresh=())


def test_a_function_that_changes_without_end_keeps_few_plans_even_if_they_pay(
    plans, monkeypatch, x
):
    def f(x, laps):
        for _ in range(laps):
            x = np.sin(x)
        return x

    monkeypatch.setattr(plan_cache, "MANY_CALLS", 4)
    monkeypatch.setattr(plan_cache, "MOST_NODES", 10)
    compiled = flux.compile(f)
    for laps in range(1, 30):
        assert_array_equal(compiled(x, laps), f(x, laps))
    assert len(plans) == 29
    assert len(compiled._cache.plans) <= 4


def test_buffers_draws_and_a_failed_step_are_as_in_eager_code(plans):
    def loss(model, x, scale):
        return np.sum(read(model[2](read(model[:2](x)))) ** 2) * scale

    def trained(compile):
        flux.seed(0)
        model = flux.fmap(
            np.float64, flux.Chain(flux.BatchNorm(2), flux.Dropout(0.3), flux.Dense(2, 2))
        )
        opt, x = flux.setup(flux.Adam(0.1), model), np.arange(12.0).reshape(6, 2)
        flux.train_step(loss, model, (x, 1.0), opt, compile=compile)
        with pytest.raises(flux.NonFiniteError):
            flux.train_step(loss, model, (x * 2, np.inf), opt, compile=compile)
        flux.train_step(loss, model, (x * 3, 1.0), opt, compile=compile)
        flux.testmode(model)
        return model(x)

    assert_allclose(trained(True), trained(False), 1e-6)


def test_a_loss_finds_its_logits_through_a_look_up_before_a_read(plans, x):
    def loss(x, rows):
        p = read(flux.softmax(x * 1000)[rows])
        value = flux.crossentropy(p, np.array([1, 1]))
        rows[...] = 0
        return value + np.sum(x[rows])

    agree(gradient_of(loss), x, np.array([1, 0]))


def test_the_bits_do_not_depend_on_earlier_calls(native):
    rng, f = np.random.default_rng(0), gradient_of(solve)
    w, y = rng.normal(size=(2, 3, 3)).astype(np.float32)
    first = (compiled := flux.compile(f))(w, y, accepts := [True, False, True, True])
    compiled(w, y[:2], [False, True])
    assert_array_equal(compiled(w, y, accepts)[1], first[1])


def test_a_step_leaves_no_cycles_that_hold_its_arrays(plans):
    compiled, args = (
        flux.compile(gradient_of(solve)),
        (np.eye(99), np.ones((99, 99)), [True, False] * 4),
    )
    compiled(*args)
    gc.disable()
    tracemalloc.start()
    try:
        compiled(*args)
        assert tracemalloc.get_traced_memory()[0] < args[0].nbytes
    finally:
        tracemalloc.stop()
        gc.enable()


def test_explain_lists_the_work_on_both_sides_of_a_read(x):
    kernels = flux.explain(lambda x: np.sin(read(np.exp(x))), x).kernels
    assert [sum(name in k.name for k in kernels) for name in ("exp", "sin")] == [1, 1]
