"""No length of a free axis is frozen: the file is right at other lengths, or the export raises."""

import math
import re

import numpy as np
import pytest
from support import sized_programs
from support.exporting import Exported, normal

import flux

TABLE = normal(300, 4)


def sinusoids(n):
    angles = np.arange(n)[:, None] / 100 ** np.float32([0, 0.5])
    return np.concatenate([np.sin(angles), np.cos(angles)], 1)


def model_of(source):
    names = {"np": np, "flux": flux, "math": math, "TABLE": TABLE, "sinusoids": sinusoids}
    return eval(f"lambda x: (lambda b, n: ({source}))(len(x), x.shape[1])", names)


def check_at_other_sizes(source, example=(1, 4, 4)):
    exported = Exported(model_of(source), normal(*example), dynamic=1)
    for batch, length in (
        (1, 1),
        (4, 4),
        (13, 2),
        (10, 23),
        (2, 211),
    ):  # the last three are no probes
        with np.errstate(all="ignore"):
            exported.check(normal(batch, length, 4))


@pytest.mark.parametrize(
    "source",
    [
        "x.reshape(b, -1), x.reshape(b * n, 4), x.T.reshape(x.shape), b, x.size",
        "x * (1 / n), x / math.sqrt(n), x * np.sqrt(b), x * np.float32(2 / (n + 1)), b / n",
        "x + np.arange(n)[:, None], x[np.arange(b), -1], np.linspace(0, 1, n), np.full(b, 1 / n)",
        "x[:, n // 2], x[:, 1:], x[:, ::-2], x[:, :100], x[:, -20:], x[:, 1::3], x[b // 3 :]",
        "x[:, np.arange(n - 2, n)]",
        "np.tri(n, dtype=np.float32) @ x",
        "x[:, :-3].reshape(b, -1), x[:, :2:-1], x[:, -2::-2], np.hstack([x[:, -3:], x[:, :-3]])",
    ],
)
def test_what_follows_from_a_length(source):
    check_at_other_sizes(source)


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        "np.eye(n, dtype=bool), np.triu(np.full((n, n), -np.inf, np.float32), 1)",
        "np.tri(n, k=-1, dtype=bool) & ~np.tri(n, k=-150, dtype=bool)",
        "x + sinusoids(n), 1 / np.arange(1, n + 1)",
        "x + TABLE[:n]",
        "x + TABLE[-n:], 0.9 ** np.arange(n)[::-1], x[:, [0, n - 1]]",
        "np.stack(np.meshgrid(np.linspace(0, 1, b), np.arange(n), indexing='ij'), -1)",
        "x + np.zeros((b, n, 4)), np.arange(n)[::-1], np.arange(b * n).reshape(b, n)",
        "np.outer(np.arange(n), [1, 0.3]), np.arange(0, n, 2), np.arange(n) / n",
        "x * math.log(n + 1), x * min(n, 30), x * (n % 2), x * (b + n), x * n**2, max(b, n)",
        "np.pad(x, ((0, 0), (0, -n % 4), (0, 0))).reshape(b, -1, 4, 4).max(2)",
        "np.concatenate([x, x[:, :1], x], 1), np.tile(x, (2, 3, 1)), np.repeat(x, 2, 1)",
        "x.var(1), np.sort(x, 1), np.cumprod(x, 1), np.flip(x), np.einsum('bik,bjk->bij', x, x)",
        "flux.vmap(lambda row: row @ row.T / len(row))(x), np.convolve(x[0, :, 0], [1, 2, 3])",
        "flux.scan(lambda c, _: (c / 2 + 1, c), x[:, 0], length=n)",
    ],
)
def test_more_that_follows_from_a_length(source):
    check_at_other_sizes(source, example=(4, 4, 4))


@pytest.mark.slow
@pytest.mark.parametrize("step", [step for step in sized_programs.STEPS[::3] if "%" not in step])
def test_a_step_of_the_programs_for_any_size(step):
    program = sized_programs.Program((step,), "f4", "C")
    x, w, rows, t = program.inputs((7, 5))
    frees_columns = "[: len(x), :" not in step
    exported = Exported(lambda x: program.run(x, w, rows, t), x, dynamic=[1] * frees_columns)
    for shape in (19, 33), (131, 67), (3, 2):
        exported.check(program.inputs(shape if frees_columns else (shape[0], 5))[0])


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("sum(x[:, t] for t in range(n))", "Python loop over a free axis"),
        ("np.stack([row * 2 for row in x])", "Python loop over a free axis"),
        ("x * 2 if b == 1 else x", "other steps at batch=1"),
        ("np.tanh(x) if n > 600 else x", "other steps at batch=3, axis_1=1000"),
        ("np.clip(x, -10, 10) if b > 1 else x", "other steps at batch=1"),
        ("x[:, :2048] if n > 200 else x", "other steps"),
        ("x * (2 if n > 50000 else 3)", "a number from the length"),
        ("x * math.sin(n)", "a number from the length"),
        ("x[:, np.arange(n) * 7 % n]", "an array from the length"),
        ("x + np.hanning(n)[:, None]", "an array from the length"),
        ("x.reshape(1, 16)", "pass dynamic={'x': {0: None}}"),
        ("x + TABLE[:4]", "axis 1 of 'x' cannot be free"),
    ],
)
def test_what_no_file_can_follow_is_refused(source, reason):
    with pytest.raises(flux.ExportError, match=re.escape(reason)):
        Exported(model_of(source), normal(1, 4, 4), dynamic=1)


@pytest.mark.parametrize(
    ("source", "shortest"),
    [("np.pad(x, ((0, 0), (2, 2), (0, 0)), 'reflect')", 3), ("np.roll(x, 11, 1)", 12)],
)
def test_a_file_stops_at_a_length_below_a_margin(source, shortest, caplog):
    exported = Exported(model_of(source), normal(1, 20, 4), dynamic={1: "time"})
    assert f"takes time from {shortest} on" in caplog.text
    for length in shortest, 13, 211:
        exported.check(normal(1, length, 4))
    with pytest.raises(Exception, match=f"takes time from {shortest} on"):
        exported(normal(1, shortest - 1, 4))


@pytest.mark.slow
def test_each_side_of_a_square_example_gets_its_shortest_length(caplog):
    model = model_of("np.pad(x, ((0, 0), (3, 3), (3, 3)), 'reflect')")
    exported = Exported(model, normal(1, 8, 8), dynamic=(1, 2))
    assert "axis_1 from 4 on" in caplog.text and "axis_2 from 4 on" in caplog.text
    exported.check(normal(2, 4, 37))
    exported.check(normal(2, 11, 4))


def test_a_loop_over_a_fixed_axis_is_written_out():
    model = model_of("sum(x[:, t] / (t + 1) for t in range(n))")
    Exported(model, normal(4, 4, 4)).check(normal(13, 4, 4))


@pytest.mark.slow
def test_a_file_stops_at_a_length_beyond_those_that_could_be_checked():
    exported = Exported(lambda x: np.where(np.tri(len(x), dtype=bool), x, 0).sum(1), normal(3))
    exported.check(normal(2048))
    with pytest.raises(Exception, match="takes batch up to 2048"):
        exported(normal(2049))


@pytest.mark.slow
def test_a_table_reaches_as_far_as_the_model_does_or_else_stops_the_run():
    exported = Exported(lambda x: x + TABLE[: len(x)], normal(3, 4))
    exported.check(normal(300, 4))
    endless = Exported(lambda x: x.sum() * sinusoids(len(x)), normal(3))
    endless.check(normal(4096), tolerance=1e-3)
    with pytest.raises(Exception, match="Export it with a longer example"):
        endless(normal(2**16 + 1))


@pytest.mark.parametrize("batch", [1, 4])
def test_lengths_that_are_equal_by_chance_are_told_apart(batch):
    def model(x, weights, memory, square):
        return (x * weights[:, None]) @ memory.T / len(memory) + (x @ square).sum()

    exported = Exported(model, normal(batch, 4), normal(batch), normal(batch, 4), normal(4, 4))
    firsts = [shape[0] for shape in exported.inputs.values()]
    assert firsts == ["batch", "batch", "batch_2", 4]
    exported.check(normal(13, 4), normal(13), normal(10, 4), normal(4, 4))
    with pytest.raises(Exception, match="one length for batch"):
        exported(normal(13, 4), normal(1), normal(10, 4), normal(4, 4))


@pytest.mark.slow
@pytest.mark.parametrize("width", [5, 3])
def test_an_axis_is_free_in_each_input_that_can_take_it(width):
    lstm = flux.LSTM(4, width)

    def model(source, mask, target, state):
        return lstm(source * mask[..., None], (state, state)).mean(1) + target.mean((1, 2))[:, None]

    example = normal(2, 5, 4), normal(2, 5), normal(2, 5, 4), normal(2, width)
    exported = Exported(model, *example, dynamic=1)
    assert [shape[1] for shape in exported.inputs.values()] == ["axis_1"] * 2 + ["axis_1_2", width]
    exported.check(normal(3, 13, 4), normal(3, 13), normal(3, 10, 4), normal(3, width))


@pytest.mark.slow
def test_a_model_that_takes_only_multiples():
    model = flux.SkipConnection(flux.Chain(flux.MaxPool(8), flux.Upsample(scale=8)), np.add)
    exported = Exported(model, normal(2, 8, 8, 1), dynamic={1: "height", 2: "width"})
    exported.check(normal(13, 56, 72, 1))


@pytest.mark.parametrize(
    ("dynamic", "error", "message"),
    [
        (2, ValueError, r"asks for axis 2, but 'x' has shape \(3, 4\)"),
        ({"y": 1}, ValueError, r"names the input 'y', but the inputs are \['x'\]"),
        ({"x": {0: "n", 1: "n"}}, ValueError, "calls 'n' have unequal lengths"),
        ("time", TypeError, "dynamic= takes axes"),
        (True, TypeError, "dynamic= takes axes"),
    ],
)
def test_a_bad_dynamic_is_named(dynamic, error, message):
    with pytest.raises(error, match=message):
        Exported(flux.relu, normal(3, 4), dynamic=dynamic)
