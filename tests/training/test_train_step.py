"""One training step. Compiled, it must do what it does eagerly."""

import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.models import LABELS, Centre, X, entropy, everything_in, mlp

import flux
from flux import Adam, Chain, Descent, Dropout
from flux.jit.plan_cache import cache_of


def plans_of(opt):
    return len(cache_of(opt, "train").plans)


def stepper(loss, compiled, rule=None):
    """Return a weight of ones, and a function that takes a step of ``loss(weight, *batch)``."""
    weight = np.ones(3, np.float32)
    opt = flux.setup(rule or Descent(1), weight)

    def step(*batch):
        return flux.train_step(loss, weight, batch, opt, compiled)

    step.opt = opt
    return weight, step


@pytest.fixture
def assert_as_eager(native):
    """Trains both ways from one seed, and compares the losses and the models."""

    def check(build=mlp, loss=entropy, rule=None, after_step=lambda *_: None, tolerance=1e-5):
        runs = []
        for compiled in False, True:
            flux.seed(0)
            model, losses = build(), []
            opt, before = flux.setup(rule or Adam(0.01), model), everything_in(model)
            for step in range(6):
                batch = np.roll(X, step, axis=0), LABELS
                losses.append(flux.train_step(loss, model, batch, opt, compiled))
                after_step(step, model, opt)
            assert not np.array_equal(everything_in(model), before)
            runs.append((np.array(losses), everything_in(model)))
        for eager, ours in zip(*runs, strict=True):
            assert_allclose(ours, eager, rtol=tolerance, atol=tolerance / 10, strict=True)
        return plans_of(opt)

    return check


def test_a_step_is_the_gradient_and_then_the_update(compiled):
    model = mlp()
    twin = flux.cpu(model)
    value = flux.train_step(entropy, model, (X, LABELS), flux.setup(Adam(), model), compiled)
    expected, (grads,) = flux.withgradient(lambda m: entropy(m, X, LABELS), twin)
    flux.update(flux.setup(Adam(), twin), twin, grads)
    assert type(value) is np.float32 and value == pytest.approx(expected)
    assert_allclose(everything_in(model), everything_in(twin), rtol=1e-5)


def test_dropout_draws_the_same_masks_both_ways_from_one_plan(assert_as_eager):
    assert assert_as_eager(lambda: mlp(Dropout(0.5))) == 1


def test_running_statistics_follow_the_same_course(assert_as_eager):
    assert assert_as_eager(lambda: mlp(Centre(3))) == 1


def test_a_schedule_needs_one_plan(assert_as_eager):
    assert assert_as_eager(rule=Adam(lambda step: 0.1 / (1 + step))) == 1


def test_adjusting_the_rule_needs_one_plan(assert_as_eager):
    def adjust(step, model, opt):
        flux.adjust(opt, lr=step % 2 * 0.1, betas=(step / 10, 0.9))

    assert assert_as_eager(after_step=adjust) == 1


def test_freezing_and_thawing_between_steps_needs_one_plan_for_each(assert_as_eager):
    def toggle(step, model, opt):
        (flux.thaw if step % 2 else flux.freeze)(model[0])

    assert assert_as_eager(after_step=toggle) == 2


def test_a_weight_that_is_replaced_between_steps_is_the_one_trained(assert_as_eager):
    def shrink(step, model, opt):
        model[0].weight = model[0].weight / 2

    assert assert_as_eager(after_step=shrink) == 1


def test_a_tied_weight_trains_as_one(assert_as_eager):
    def build():
        model = mlp()
        model[1].weight = model[0].weight
        return model

    assert assert_as_eager(build) == 1


@pytest.mark.parametrize(
    ("convert", "tolerance"),
    [
        (np.float16, 1e-2),
        (np.float64, 1e-12),
        (np.asfortranarray, 1e-5),
        (lambda x: np.repeat(x, 2, axis=0)[::-2], 1e-5),
    ],
    ids=["float16", "float64", "Fortran order", "strided"],
)
def test_parameters_of_any_dtype_and_layout_train(assert_as_eager, convert, tolerance):
    assert assert_as_eager(lambda: flux.fmap(convert, mlp()), tolerance=tolerance) == 1


def test_a_plain_dict_trains_with_layers_in_a_list_a_0d_and_an_unused_parameter(assert_as_eager):
    def build():
        return {"layers": list(mlp()), "heat": np.array(2, np.float32), "spare": np.ones(2, "f")}

    def loss(model, x, y):
        return flux.logitcrossentropy(Chain(*model["layers"])(x) / model["heat"], y)

    assert assert_as_eager(build, loss) == 1


def test_a_gradient_penalty_trains_as_it_does_eagerly(assert_as_eager):
    def loss(model, x, y):
        (slope,) = flux.gradient(lambda x: entropy(model, x, y), x)
        return np.sum(slope**2)

    assert assert_as_eager(loss=loss) == 1
    model = flux.fmap(np.float64, mlp())
    flux.gradcheck(lambda m: loss(m, X.astype(np.float64), LABELS), model)


def test_a_custom_back_function_runs_on_every_step(compiled):
    gains = iter([1, 2, 4])

    @flux.custom_gradient
    def amplified(x):
        return np.asarray(x) + 0, lambda g: g * next(gains)

    weight, step = stepper(lambda w: np.sum(amplified(w)), compiled)
    assert [step() for _ in range(3)] == [3, 0, -6]
    assert_array_equal(weight, -6)
    assert plans_of(step.opt) == compiled


def test_extra_outputs_are_plain_and_from_before_the_update(compiled):
    def loss(w, x):
        return np.sum(w * x), {"weight": w, "first": w[:1], "hits": np.sum(w > 0), "note": "kept"}

    weight, step = stepper(loss, compiled)
    value, extra = step(np.full(3, 2, np.float32))
    assert (value, extra["hits"], extra["note"]) == (6, 3, "kept")
    assert type(extra["weight"]) is type(extra["first"]) is np.ndarray
    assert_array_equal(weight, -1)
    assert_array_equal(extra["weight"], 1)
    assert_array_equal(extra["first"], 1)


def test_a_loss_that_is_a_bare_parameter_is_reported_from_before_the_update(compiled):
    weight = np.array(1, np.float32)
    assert flux.train_step(lambda w: w, weight, (), flux.setup(Descent(1), weight), compiled) == 1
    assert weight == 0


def test_a_parameter_that_is_also_in_the_batch_is_a_constant_there(compiled):
    weight, step = stepper(lambda w, x: np.sum(w * x), compiled)
    step(weight)
    assert_array_equal(weight, 0)


@pytest.mark.parametrize("kind", [float, int, np.float32, np.float64, np.array])
def test_a_number_that_changes_each_step_needs_no_new_plan(compiled, kind):
    weight, step = stepper(lambda w: np.sum(w * scale), compiled)
    for scale in map(kind, range(5)):  # noqa: B007  (the loss closes over it)
        step()
    assert_array_equal(weight, np.full(3, -9, np.float32), strict=True)
    assert plans_of(step.opt) == compiled


def test_the_loss_draws_new_random_numbers_on_each_step(compiled):
    rng = np.random.default_rng(0)
    weight, step = stepper(lambda w: np.sum(w * rng.random(3, np.float32)), compiled)
    for _ in range(4):
        step()
    assert_allclose(weight, 1 - np.random.default_rng(0).random((4, 3), "f").sum(0), rtol=1e-5)
    assert plans_of(step.opt) == compiled


def test_the_loss_may_branch_on_a_value_and_print_it(compiled, capsys):
    def loss(w):
        total = np.sum(w)
        print(f"{total:.1f}", total.item())
        return total if total > 0 else -2 * total

    _, step = stepper(loss, compiled, Descent(0.75))
    assert [step() for _ in range(4)] == [3, 0.75, 3, 3]
    assert capsys.readouterr().out.split()[:4] == ["3.0", "3.0", "0.8", "0.75"]


def test_the_loss_may_mask_by_value_and_index_a_plain_table_by_labels(compiled):
    table = np.float32([10, 20, 30])
    weight, step = stepper(lambda w, y: np.sum((w * table[y])[y > 0]), compiled)
    step(np.array([2, 0, 1]))
    step(np.array([0, 0, 2]))
    assert_array_equal(weight, [-29, 1, -49])


def test_a_constant_or_index_overwritten_after_use_gives_the_old_gradient(compiled):
    def loss(w):
        constant, index = np.float32([1, 2, 3]), np.array([0, 0, 2])
        value = np.sum(w[index] * constant)
        constant[:], index[:] = 100, 1
        return value

    weight, step = stepper(loss, compiled)
    assert step() == 6
    assert_array_equal(weight, [-2, 1, -2])


def test_the_batch_cannot_be_overwritten_in_a_step_but_can_between_steps(compiled):
    def loss(w, x, overwrite):
        value = np.sum(w * x)
        if overwrite:
            x[:] = 100
        return value

    (weight, step), buffer = stepper(loss, compiled), np.ones(3, np.float32)
    with pytest.raises(ValueError, match="read-only"):
        step(buffer, True)
    step(buffer, False)
    buffer += 1
    step(buffer, False)
    assert_array_equal(weight, -2)


def test_a_write_to_a_weight_inside_the_loss_is_refused(compiled):
    def loss(w):
        w[0] = 5
        return np.sum(w)

    weight, step = stepper(loss, compiled)
    with pytest.raises(TypeError, match="would be lost"):
        step()
    assert_array_equal(weight, 1)


def test_a_shorter_batch_and_a_second_model_of_the_same_shape_are_right(native):
    models = [mlp(), mlp()]
    twins = flux.cpu(models)
    for pair, compiled in (models, True), (twins, False):
        opt = flux.setup(Adam(), pair[0])
        for rows in 4, 2, 4:
            for model in pair:
                flux.train_step(entropy, model, (X[:rows], LABELS[:rows]), opt, compiled)
    assert_allclose(everything_in(models), everything_in(twins), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    "loss",
    [lambda w, other: np.sum(other), lambda w, _: np.sum(flux.detach(w)), lambda w, _: 1.0],
    ids=["another model", "detached", "constant"],
)
def test_a_loss_that_reaches_no_parameter_raises(loss, compiled):
    weight, step = stepper(loss, compiled)
    with pytest.raises(flux.LostGradientError, match="must call its own argument"):
        step(weight.copy())


def test_a_loss_that_calls_the_closed_over_model_raises(compiled):
    model = mlp()
    opt = flux.setup(Adam(), model)
    with pytest.raises(flux.LostGradientError, match="enclosing scope"):
        flux.train_step(lambda _, x, y: entropy(model, x, y), model, (X, LABELS), opt, compiled)


@pytest.mark.parametrize(
    ("loss", "complaint"),
    [
        (lambda w: w, r"one number but returned shape \(3,\)"),
        (lambda w: None, "returned NoneType"),
        (lambda w: float(np.sum(w)), "would lose its gradient"),
        (lambda w: np.sum(np.array([w[0], w[1]])), r"np\.stack"),
    ],
)
def test_a_mistake_in_the_loss_is_named(loss, complaint, compiled):
    with pytest.raises((TypeError, ValueError), match=complaint):
        stepper(loss, compiled)[1]()


def test_a_step_cannot_be_differentiated_through(compiled):
    weight, step = stepper(lambda w, x: np.sum(w * x), compiled)
    with pytest.raises(flux.LostGradientError, match="write in place"):
        flux.gradient(step, X[0])
    assert_array_equal(weight, 1)


def test_a_model_of_classic_params_is_refused_with_the_fix(compiled):
    w = flux.param(np.ones(3))
    with pytest.raises(TypeError, match=r"flux\.detach\(model\)"):
        flux.train_step(np.sum, w, (), flux.setup(Descent(), w), compiled)


@pytest.mark.parametrize("view", [np.transpose, np.ndarray.view])
def test_a_view_made_a_tie_after_the_first_step_raises(view, compiled):
    model = mlp()
    opt = flux.setup(Adam(), model)
    flux.train_step(entropy, model, (X, LABELS), opt, compiled)
    model[1].weight = view(model[0].weight)
    with pytest.raises(ValueError, match="views of the same memory"):
        flux.train_step(entropy, model, (X, LABELS), opt, compiled)


@pytest.mark.parametrize(
    ("fault", "error", "complaint"),
    [
        ({"x": X * np.nan}, flux.NonFiniteError, "The loss is NaN or infinite at step 51"),
        ({"root": 0.0}, flux.NonFiniteError, r"gradient of model\[1\].gain .* at step 51"),
        ({"y": LABELS + 1}, IndexError, "Label 3 is out of range"),
        ({"root": None}, TypeError, "dtype object|NoneType"),
    ],
    ids=["loss", "gradient", "label", "exception"],
)
def test_a_step_that_fails_leaves_model_statistics_and_optimiser(fault, error, complaint, compiled):
    def loss(model, batch):
        value, gain = entropy(model, batch["x"], batch["y"]), model[1].gain
        return value + np.sum(np.sqrt(gain - flux.detach(gain) + batch["root"]))

    model, good = mlp(Centre(3)), {"x": X, "y": LABELS, "root": 1.0}
    opt = flux.setup(Adam(), model)
    for _ in range(50):
        flux.train_step(loss, model, good, opt, compiled)
    twin, twin_opt = flux.cpu((model, opt))
    with pytest.raises(error, match=complaint):
        flux.train_step(loss, model, good | fault, opt, compiled)
    assert_array_equal(everything_in(model), everything_in(twin))
    flux.train_step(loss, model, good, opt, compiled)
    flux.train_step(loss, twin, good, twin_opt, compiled)
    assert_array_equal(everything_in(model), everything_in(twin))
    assert opt.step == 51


def test_a_write_into_a_buffer_in_place_commits_with_the_step(compiled):
    def loss(model, x):
        model["count"].value += 1
        model["seen"].value[0] += 1
        return np.sum(model["w"] * x)

    model = {"w": np.ones(3, "f"), "count": flux.Buffer(0), "seen": flux.Buffer([0, 0])}
    opt = flux.setup(Descent(), model)
    flux.train_step(loss, model, X[0], opt, compiled)
    with pytest.raises(flux.NonFiniteError):
        flux.train_step(loss, model, X[0] * np.nan, opt, compiled)
    assert_array_equal(model["count"].value, np.array(1), strict=True)
    assert_array_equal(model["seen"].value, [1, 0])


def test_a_one_hot_buffer_stays_compact(compiled):
    table = flux.Buffer(flux.onehotbatch([2, 2], range(3)))
    weight, step = stepper(lambda w: np.sum(table.value @ w), compiled)
    step()
    assert_array_equal(weight, [1, 1, -1])
    assert isinstance(table.value, flux.OneHotArray)


@pytest.mark.slow
def test_10000_kept_losses_hold_their_values_and_not_their_steps(compiled):
    def loss(w, x):
        kept.append(np.sum(w * x))
        return kept[-1]

    kept, x = [], np.full((1000, 3), 2**-20, np.float32)  # each step's copy would be 12 kB
    _, step = stepper(loss, compiled)
    returned = [step(x.copy()) for _ in range(9_000)]
    gc.collect()
    tracemalloc.start()
    try:
        returned += [step(x.copy()) for _ in range(1_000)]
        gc.collect()
        grown, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert grown / 1_000 < 1_000
    assert list(map(float, kept)) == returned and len(set(returned)) == 10_000


def test_an_index_that_keeps_changing_is_an_argument_of_one_plan(native):
    table = np.ones((64, 3), np.float32)
    weight, step = stepper(lambda w, rows, i: np.sum(w * rows[i]), compiled=True)
    for i in range(len(table)):
        step(table, i)
    assert_array_equal(weight, 1 - len(table))
    assert plans_of(step.opt) == 2


def test_two_threads_train_their_own_models(compiled):
    def fit(model):
        opt = flux.setup(Adam(), model)
        for _ in range(100):
            flux.train_step(entropy, model, (X, LABELS), opt, compiled)
        return everything_in(model)

    models = [mlp(Centre(3)), mlp(Centre(3))]
    alone = [fit(flux.cpu(model)) for model in models]
    with ThreadPoolExecutor(2) as pool:
        assert_array_equal(list(pool.map(fit, models)), alone)
