"""A look-up's gradient stays rows. No rule may notice, and some then touch nothing else."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import optional
from support.look_ups import LOSSES, ROWS, WIDTH, batches, dense_steps, table
from support.memory import peak_bytes
from support.tables.rules import RULES

import flux
from flux import ClipGlobalNorm, ClipNorm, Descent, LazyAdam, OptimiserChain, WeightDecay
from flux.optim.pipeline import has_master

CHAINS = [
    OptimiserChain(ClipNorm(0.5), flux.ClipGrad(0.01), Descent()),
    OptimiserChain(ClipGlobalNorm(0.5), flux.AdamW(0.1, weight_decay=0.1)),
    OptimiserChain(LazyAdam(0.1), WeightDecay(0.1)),
    OptimiserChain(flux.AccumGrad(2), LazyAdam(0.1)),
    flux.MixedPrecision(LazyAdam(0.1), np.float64),
]


def by_hand(loss, model, batch, opt):
    value, (grads,) = flux.withgradient(lambda w: loss(w, batch), model)
    flux.update(opt, model, grads)
    return value


def read_first(w, index):
    scale = np.sum(w[index[0]] ** 2).item()
    return np.sum(np.sin(w[index] * 0.1)) * (1 + np.sum(w[index[1]]).item() / scale)


def twice_with_reads(_, model, batch, opt):
    """The first gradient is still held while the second goes back through its reads."""
    value, (first,) = flux.withgradient(lambda w: LOSSES["once"](w, batch), model)
    assert value.item()
    (second,) = flux.gradient(lambda w: read_first(w, batch + 1), model)
    flux.update(opt, model, first)
    flux.update(opt, model, second)


def check(step, rule, loss, dtype=np.float32, tolerance=2e-5):
    model = table(dtype)
    opt = flux.setup(rule, model)
    for batch in batches():
        step(LOSSES[loss], model, batch, opt)
    expected, theirs = dense_steps(rule, LOSSES[loss], dtype)
    assert_allclose(model, expected, tolerance, tolerance, strict=True)
    first = int(has_master(rule, model))  # of which only the rows that took a step are filled in
    assert_allclose(opt.slots[0][first:], theirs.slots[0][first:], tolerance, tolerance)


def eager_step(*args):
    return flux.train_step(*args, compile=False)


@pytest.mark.parametrize("rule", [r for r in RULES + CHAINS if getattr(r, "eps", 1)], ids=repr)
def test_every_rule_keeps_its_dense_meaning(rule):
    """Those with no ``eps`` would divide zero by zero."""
    check(eager_step, rule, "twice")


@pytest.mark.parametrize("rule", CHAINS, ids=repr)
def test_chains_keep_it_when_compiled(native, rule):
    check(flux.train_step, rule, "twice")


@pytest.mark.parametrize("loss", LOSSES)
def test_any_mixture_of_look_ups_does(compiled, loss):
    check(flux.compile(by_hand) if compiled else eager_step, LazyAdam(0.1), loss)


def test_half_precision_rows_step_their_master_copy(compiled):
    check(flux.compile(by_hand) if compiled else eager_step, Descent(), "once", np.float16, 2e-3)


def test_a_rule_that_replaces_the_arithmetic_of_descent_gets_the_whole_gradient(compiled):
    class Shrinking(Descent):
        def apply(self, slots, x, g, t):
            return slots, self.lr * (g + x - np.mean(g, axis=0))

    check(lambda *args: flux.train_step(*args, compiled), Shrinking(), "once")


def test_lazy_adam_is_pytorchs_sparse_adam(compiled):
    torch = optional("torch")
    theirs = torch.nn.Embedding.from_pretrained(torch.tensor(table()), False, 3, sparse=True)
    their_opt = torch.optim.SparseAdam(theirs.parameters(), 0.1, (0.8, 0.9), 0.01)
    model = flux.Embedding(table(), padding_idx=3)
    opt = flux.setup(LazyAdam(0.1, (0.8, 0.9), 0.01), model)
    for batch in batches():
        flux.train_step(lambda m, i: np.sum(np.sin(m(i))), model, batch, opt, compiled)
        their_opt.zero_grad()
        theirs(torch.tensor(batch)).sin().sum().backward()
        their_opt.step()
    assert_allclose(model.weight, theirs.weight.detach(), 1e-5, 1e-6)


def test_lazy_adam_resumes_to_the_same_bits(compiled, tmp_path):
    def trained(model, opt, batches):
        for batch in batches:
            flux.train_step(lambda m, i: np.sum(np.sin(m(i))), model, batch, opt, compiled)
        return model.weight

    model, twin = flux.Embedding(table()), flux.Embedding(ROWS, WIDTH)
    opt, resumed = flux.setup(LazyAdam(0.1), model), flux.setup(LazyAdam(), twin)
    trained(model, opt, batches())
    flux.save(tmp_path / "table.h5", model, opt)
    flux.load(tmp_path / "table.h5", twin, resumed)
    assert_array_equal(trained(twin, resumed, batches()), trained(model, opt, batches()))


def test_a_tied_table_takes_one_step_and_a_failure_elsewhere_stops_it(compiled):
    weight = table()
    model = [flux.Embedding(weight), flux.Embedding(weight), np.ones(1, np.float32)]
    opt = flux.setup(Descent(1), model)

    def loss(model, index, shift):
        return np.sum(model[0](index) + model[1](index[:1])) + np.sum(np.sqrt(model[2] - shift))

    with pytest.raises(flux.NonFiniteError, match=r"gradient of model\[2\]"):
        flux.train_step(loss, model, (np.array([4, 2]), 1.0), opt, compiled)
    with pytest.raises(IndexError, match=f"Token {ROWS}"):
        flux.train_step(loss, model, (np.array([4, ROWS]), 0.0), opt, compiled)
    assert_array_equal(weight, table())
    flux.train_step(loss, model, (np.array([4, 2]), 0.0), opt, compiled)
    assert_allclose((table() - weight)[:6, 0], [0, 0, 1, 0, 3, 0], atol=1e-6)


def test_a_gradient_that_is_kept_past_its_update_is_whole_and_of_the_old_table(native):
    def step(model, opt, index):
        (grads,) = flux.gradient(once(index), model)
        flux.update(opt, model, grads)
        flux.update(opt, model, grads)
        return grads

    def once(index):
        return lambda w: LOSSES["once"](w, index)

    found, expected = (
        [f(model := table(), flux.setup(Descent(), model), batches()[0]), model]
        for f in (flux.compile(step), step)
    )
    assert_allclose(found, expected, 1e-5, 1e-6)


@pytest.mark.parametrize(
    ("step", "rule"),
    [
        (eager_step, Descent()),
        (eager_step, OptimiserChain(ClipGlobalNorm(), LazyAdam())),
        (flux.train_step, LazyAdam()),
        (flux.train_step, CHAINS[1]),
        (flux.train_step, flux.Momentum()),
        (flux.compile(by_hand), Descent()),
        (flux.compile(twice_with_reads), Descent()),
    ],
)
def test_no_array_of_the_tables_size_is_made(native, step, rule):
    model = np.ones((2**16, WIDTH), np.float32)
    opt = flux.setup(rule, model)
    largest = peak_bytes(step, LOSSES["twice"], model, batches()[0], opt)
    assert largest < model.nbytes


@pytest.mark.parametrize("rule", [Descent(), LazyAdam(0.1), flux.Momentum()], ids=repr)
def test_batches_of_any_length_share_a_plan(builds, rule):
    model, twin, rng = table(), table(), np.random.default_rng(0)
    opt, theirs = flux.setup(rule, model), flux.setup(rule, twin)
    for step, length in enumerate([5, 9, 7, 30, 12, 3, 21]):
        if step == 3:
            builds.clear()
        batch = rng.integers(0, 12, length)
        flux.train_step(LOSSES["once"], model, batch, opt)
        by_hand(LOSSES["once"], twin, batch, theirs)
    assert_allclose(model, twin, 2e-5, 2e-5)
    assert not builds


def test_lazy_adam_trains_a_param_of_the_classic_style():
    w, twin = flux.param(table()), table()
    (grads,) = flux.gradient(lambda w: LOSSES["once"](w, batches()[0]), twin)
    for model in w, twin:
        flux.update(flux.setup(LazyAdam(), model), model, grads)
    assert_array_equal(flux.detach(w), twin)


def test_rows_outlast_reads_in_tables_and_batches_of_any_size(native):
    compiled, rng = flux.compile(twice_with_reads), np.random.default_rng(0)
    for rows, length in (ROWS, 3), (200, 5), (230, 9), (180, 4):
        found, expected, batch = table()[:rows], table()[:rows], rng.integers(0, 12, (2, length))
        for model, step in (found, compiled), (expected, twice_with_reads):
            step(None, model, batch, flux.setup(Descent(), model))
        assert_allclose(found, expected, 2e-5, 2e-5)


def test_a_look_up_of_no_rows_has_a_gradient_of_zeros(compiled):
    model, index = table(np.float32), np.zeros(0, int)
    opt = flux.setup(OptimiserChain(WeightDecay(0.5), Descent(1)), model)
    flux.train_step(lambda w, index: w[index].sum(), model, index, opt, compile=compiled)
    assert_array_equal(model, table(np.float32) / 2)


def test_one_compiled_step_serves_tables_of_other_heights(native):
    """NumPy stores the rows of float16, through views that take their shapes from the plan."""
    fast = flux.compile(by_hand)
    for rows in 3000, 3100, 9000, 2900:
        models = [np.ones((rows, 8), np.float16) for _ in range(2)]
        for step, model in zip((fast, by_hand), models, strict=True):
            opt = flux.setup(flux.AdaGrad(0.5), model)
            for _ in range(2):
                step(lambda w, index: w[index].sum(), model, rows - np.arange(1, 5), opt)
        assert_allclose(*models, atol=1e-3)
