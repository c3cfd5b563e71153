"""Cells, and the layers that run them along sequences."""

import copy
import inspect
import pickle
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import optional
from support.sequence_layers import assert_close, normal, randomised

import flux
from flux import GRU, LSTM, RNN, Bidirectional, Chain, Dense, GRUv3, Recurrence
from flux.jit.plan_cache import PlanCache

KINDS = [RNN, LSTM, GRU, GRUv3]
every_kind = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)


def arrays_in(tree):
    return [a for part in tree for a in arrays_in(part)] if isinstance(tree, tuple) else [tree]


def score(result):
    """One number that depends unevenly on every output. It takes PyTorch's tensors too."""
    return sum(((a + i) ** 3).sum() for i, a in enumerate(arrays_in(result)))


def result_and_gradients(layer, x, state=None, lengths=None):
    def loss(layer, x, state):
        result = layer(x, state, lengths=lengths)
        return score(result), result

    (_, result), grads = flux.withgradient(loss, layer, x, state)
    return result, grads


class Averager(flux.Layer):
    """A cell of a user's own, whose state is a dict."""

    def __init__(self):
        self.dense = Dense(3, 2, np.tanh)

    def __call__(self, x, state):
        total, count = (0, 0) if state is None else (state["total"], state["count"])
        total, count = total + self.dense(x), count + np.ones_like(x[..., :1])
        return total / count, {"total": total, "count": count}


# Values and gradients


def random_case(seed):
    rng = np.random.default_rng(seed)
    inputs, outputs, batch, steps = map(int, rng.integers(1, 5, 4))
    bias, both_ways, has_state, is_padded = map(bool, rng.integers(2, size=4))
    kind, options = [
        (LSTM, {}),
        (GRU, {"recurrent_bias": bias}),
        (RNN, {"act": flux.relu if seed % 2 else np.tanh}),
        (GRU, {}),
    ][seed % 7 % 4]

    def state():
        h, c = rng.normal(size=(2, batch, outputs))
        return (h.copy(), c.copy()) if kind is LSTM else h.copy()

    layer = kind(inputs, outputs, bias=bias, return_state=True, **options)
    return (
        randomised(Bidirectional(layer) if both_ways else layer, seed),
        rng.normal(size=(batch, steps, inputs)),
        ((state(), state()) if both_ways else state()) if has_state else None,
        rng.integers(1, steps + 1, batch) if is_padded else None,
    )


def in_pytorch(layer, x, state, lengths):
    """What ``result_and_gradients`` should give, as flat lists."""
    torch = optional("torch")
    both_ways = isinstance(layer, Bidirectional)
    layers = [layer.forward, layer.backward] if both_ways else [layer]
    cell, is_lstm = layers[0].cell, isinstance(layers[0], LSTM)
    sizes = len(cell.input_weight), len(cell.recurrent_weight)
    options = {"nonlinearity": cell.act.__name__} if hasattr(cell, "act") else {}
    peer = getattr(torch.nn, type(layers[0]).__name__)(
        *sizes, batch_first=True, bidirectional=both_ways, dtype=torch.float64, **options
    )
    names = {
        "input_weight": "weight_ih",
        "recurrent_weight": "weight_hh",
        "bias": "bias_ih",
        "recurrent_bias": "bias_hh",
    }
    weights = []
    for ours, suffix in zip(layers, ["_l0", "_l0_reverse"], strict=False):
        for name, their_name in names.items():
            array, theirs = getattr(ours.cell, name, None), getattr(peer, their_name + suffix)
            theirs.data[:] = 0 if array is None else torch.tensor(array.T)
            weights += [] if array is None else [theirs]

    inputs = [torch.tensor(a, requires_grad=True) for a in flux.params((x, state))]
    sequences, *starts = inputs
    if starts:
        starts = [torch.stack(starts[i :: 1 + is_lstm]) for i in range(1 + is_lstm)]
    if lengths is not None:
        sequences = torch.nn.utils.rnn.pack_padded_sequence(sequences, lengths, True, False)
    y, last = peer(sequences, (tuple(starts) if is_lstm else starts[0]) if starts else None)
    if lengths is not None:
        y, _ = torch.nn.utils.rnn.pad_packed_sequence(y, True, total_length=x.shape[1])
    result = y, *(part[way] for way in range(len(layers)) for part in arrays_in(last))
    score(result).backward()
    grads = [w.grad.numpy().T for w in weights] + [a.grad.numpy() for a in inputs]
    return [a.detach().numpy() for a in result], grads


def test_rnn_lstm_and_gru_agree_with_pytorch_in_value_and_gradient(staged, compiled):
    cases = [random_case(seed) for seed in range(4 if compiled else 70)]
    found = staged(lambda cases: [result_and_gradients(*case) for case in cases])(cases)
    for case, (result, grads) in zip(cases, found, strict=True):
        expected, expected_grads = in_pytorch(*case)
        assert_close(result, expected)
        assert_close(grads, expected_grads)


def test_gruv3_agrees_with_its_formula():
    layer, x = randomised(GRUv3(3, 2)), normal(4, 5, 3).astype(float)
    Wr, Wz, Wn = np.split(layer.cell.recurrent_weight, 3, axis=1)
    h, y = np.zeros((4, 2)), layer(x)
    for t in range(5):
        xr, xz, xn = np.split(x[:, t] @ layer.cell.input_weight + layer.cell.bias, 3, axis=1)
        r, z = 1 / (1 + np.exp(-xr - h @ Wr)), 1 / (1 + np.exp(-xz - h @ Wz))
        h = z * h + (1 - z) * np.tanh(xn + (r * h) @ Wn)
        assert_close(y[:, t], h)


@pytest.mark.parametrize("make", [*KINDS, lambda *_: Recurrence(Averager())])
def test_first_and_second_derivatives_agree_with_finite_differences(make):
    layer = make(3, 1)
    assert flux.gradcheck(lambda m, x: m(x, lengths=[1, 2]), layer, normal(2, 2, 3), order=2)


def penalty(layer, x):
    (slope,) = flux.gradient(lambda x: np.sum(layer(x, lengths=[1, 2]) ** 2), x)
    return np.sum(slope**2)


def test_a_gradient_penalty_agrees_with_finite_differences(staged):
    layer, x = randomised(Bidirectional(LSTM(3, 2), GRUv3(3, 2))), normal(2, 2, 3).astype(float)
    (grads,) = staged(lambda m, x: flux.gradient(lambda m: penalty(m, x), m))(layer, x)
    theta, rebuild = flux.destructure(layer)
    for step in 1e-6 * np.random.default_rng(0).normal(size=(3, len(theta))):
        change = penalty(rebuild(theta + step), x) - penalty(rebuild(theta - step), x)
        assert_allclose(flux.destructure(grads)[0] @ step, change / 2, rtol=1e-6)


@every_kind
def test_a_layer_is_its_cell_called_step_by_step(kind):
    layer, x = randomised(kind(3, 2, return_state=True)), normal(4, 5, 3)
    state, outputs = None, []
    for t in range(5):
        output, state = layer.cell(x[:, t], state)
        outputs.append(output)
    assert_close(layer(x), (np.stack(outputs, 1), state))
    assert_close(Recurrence(layer.cell, return_state=True)(x), layer(x))
    assert_close(layer.cell(x[0, 0])[0], outputs[0][0])


@every_kind
def test_a_state_carries_a_sequence_from_one_call_to_the_next(kind):
    layer, x = randomised(kind(3, 2, return_state=True)), normal(4, 5, 3)
    start, state = layer(x[:, :2])
    rest, state = layer(x[:, 2:], state)
    assert_close((np.concatenate([start, rest], 1), state), layer(x))


def test_a_state_without_a_batch_axis_is_shared_and_can_be_learned():
    layer, x, h = randomised(GRU(3, 2)), normal(4, 5, 3), np.array([0.5, -1.0])
    shared, (_, _, slope) = result_and_gradients(layer, x, h)
    tiled, (_, _, slopes) = result_and_gradients(layer, x, np.tile(h, (4, 1)))
    assert_close((shared, slope), (tiled, slopes.sum(0)))


def test_a_subclass_of_a_cell_keeps_its_own_call():
    class Doubled(flux.GRUCell):
        def __call__(self, x, state=None):
            output, state = super().__call__(x, state)
            return 2 * output, state

    layer, x = GRU(3, 2), normal(4, 5, 3)
    cell = Doubled(3, 2)
    vars(cell).update(vars(layer.cell))
    assert_close(Recurrence(cell)(x), 2 * layer(x), 1e-6)


def test_a_cell_of_ones_own_may_take_steps_of_any_shape():
    def accumulate(frame, total):
        total = frame if total is None else total + frame
        return total, total

    video = normal(2, 3, 4, 4, 1)
    y, total = Recurrence(accumulate, return_state=True)(video, lengths=[3, 1])
    assert_array_equal(y[0], np.cumsum(video[0], axis=0))
    assert_array_equal(total, [y[0, -1], video[1, 0]])


def test_bidirectional_trains_a_copy_of_a_lone_layer_apart_from_it():
    layer, x = Bidirectional(GRU(3, 2)), normal(4, 5, 3)
    assert len(flux.params(layer)) == 6
    assert_array_equal(layer(x)[..., 2:], layer.forward(x[:, ::-1])[:, ::-1])


# Padding


def padded_layers():
    layers = [kind(3, 2, return_state=True) for kind in KINDS]
    own = Recurrence(Averager(), return_state=True)
    return randomised([*layers, own, Bidirectional(layers[1], own)])


@pytest.mark.parametrize("layer", padded_layers(), ids=lambda layer: type(layer).__name__)
def test_a_padded_sequence_gives_what_it_gives_alone(layer):
    x, lengths = normal(3, 4, 3).astype(float), [2, 4, 1]
    y, state = layer(x, lengths=lengths)
    for i, length in enumerate(lengths):
        row = y[i], flux.fmap(lambda part, i=i: part[i], state)
        assert_close((row[0][:length], row[1]), layer(x[i, :length]))
        assert_close(row, layer(x[i], lengths=length))
        assert not y[i, length:].any()


def test_nan_in_the_padding_reaches_neither_results_nor_gradients(staged):
    layers, lengths = padded_layers()[3:], np.array([1, 2, 0])
    clean = normal(3, 2, 3).astype(float)
    dirty = clean.copy()
    dirty[0, 1], dirty[2] = np.nan, [[np.inf], [np.nan]]

    def run(layers, x, lengths):
        def loss(layers, x):
            results = [layer(x, lengths=lengths) for layer in layers]
            return score(tuple(y for y, _ in results)), results

        (_, results), grads = flux.withgradient(loss, layers, x)
        return results, grads

    results, grads = staged(run)(layers, dirty, lengths)
    assert_close((results, grads), run(layers, clean, lengths))
    assert not grads[1][np.arange(2) >= lengths[:, None]].any()


def test_a_sequence_of_no_steps_keeps_its_state():
    h = normal(2, 4)
    y, state = GRU(3, 4, return_state=True)(normal(2, 5, 3), h, lengths=[0, 5])
    assert_array_equal(state, [h[0], y[1, -1]])


def test_new_lengths_need_no_new_plan_and_bad_ones_change_nothing(native, monkeypatch):
    plans, build = [], PlanCache.build
    monkeypatch.setattr(PlanCache, "build", lambda *args: plans.append(args) or build(*args))
    model = {"encoder": Bidirectional(GRU(3, 2))}
    twin, x = copy.deepcopy(model), normal(2, 2, 3)
    opt, twin_opt = (flux.setup(flux.Descent(0.1), m) for m in (model, twin))

    def loss(model, x, lengths):
        return np.sum((model["encoder"](x, lengths=lengths) - 1) ** 2)

    for lengths in np.array([[2, 2], [1, 2], [2, 0]]):
        flux.train_step(loss, model, (x, lengths), opt)
        flux.train_step(loss, twin, (x, lengths), twin_opt, compile=False)
    with pytest.raises(flux.ShapeError, match=r"at model\['encoder'\] needs lengths from 0 to 2"):
        flux.train_step(loss, model, (x, np.array([1, 3])), opt)
    assert len(plans) == 1
    assert_close(model, twin, 1e-5)


@pytest.mark.parametrize(
    ("lengths", "complaint"),
    [
        ([1, 6], "lengths from 0 to 5 for inputs of shape (2, 5, 3) but got 6."),
        ([-1, 2], "lengths from 0 to 5 for inputs of shape (2, 5, 3) but got -1."),
        ([1, 2, 3], "of shape (2,) for inputs of shape (2, 5, 3) but got int64 of shape (3,)."),
        ([1.0, 2.5], "but got float64 of shape (2,)."),
        (np.ones((2, 5), bool), "but got bool of shape (2, 5)."),
    ],
)
@pytest.mark.parametrize("layer", [LSTM(3, 4), Bidirectional(RNN(3, 4))], ids=repr)
def test_bad_lengths_are_named(layer, lengths, complaint, staged):
    run = staged(lambda layer, x, lengths: layer(x, lengths=lengths))
    with pytest.raises(flux.ShapeError, match=f"^{re.escape(repr(layer))} needs") as error:
        run(layer, normal(2, 5, 3), np.array(lengths))
    assert str(error.value).endswith(complaint)


# Kinds of input


@every_kind
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_results_and_gradients_keep_the_dtype_of_the_weights(kind, dtype):
    layer = flux.fmap(lambda p: p.astype(dtype), Bidirectional(kind(3, 2, return_state=True)))
    h = np.ones((2, 2))
    state = ((h, h) if kind is LSTM else h), None
    result, (grads, _, _) = result_and_gradients(layer, np.ones((2, 3, 3)), state, [1, 3])
    assert {a.dtype for a in flux.params((result, grads))} == {np.dtype(dtype)}


def test_any_array_like_input_gives_the_same_float32_result(staged):
    layer, x = LSTM(3, 2), normal(2, 2, 3)
    strided, big_endian = np.repeat(x, 2, axis=1)[:, ::2], x.astype(">f4")
    forms = [x.astype(float), x.tolist(), np.asfortranarray(x), strided, big_endian]
    lengths = [np.array([1, 2], np.uint8), [1, 2], np.array([1, 2], np.uint64), (1, 2), range(1, 3)]
    run = staged(lambda m, xs, ns: [m(x, lengths=n) for x, n in zip(xs, ns, strict=True)])
    for y in run(layer, forms, lengths):
        assert_close(y, layer(x, lengths=[1, 2]), 1e-6)


def test_rrelu_draws_anew_at_each_step(staged):
    layer = RNN(1, 1, flux.rrelu, init_kernel=flux.ones32, init_recurrent_kernel=flux.zeros32)
    flux.seed(0)
    y = staged(lambda layer, x: layer(x))(layer, -np.ones((6, 1), np.float32))
    assert len(np.unique(y)) == 6


@pytest.mark.parametrize("name", ["dawsn", "signbit", "sin"])
def test_any_ufunc_serves_as_an_activation(name):
    act = getattr(np, name, None) or getattr(pytest.importorskip("scipy.special"), name)
    flux.seed(0)
    layer, x = RNN(3, 4, act), flux.randn32(2, 300, 3)
    layer.cell.recurrent_weight /= 4
    by_steps = Recurrence(lambda x, h: layer.cell(x, h))(x)
    assert layer(x).dtype == by_steps.dtype
    assert_allclose(layer(x), by_steps, atol=1e-5)


def test_one_hot_input_acts_as_its_dense_form(staged):
    layer, lengths = randomised(Bidirectional(RNN(3, 2), GRU(3, 2))), np.array([2, 1])
    x = flux.OneHotArray([[0, 2], [2, 1]], 3)

    def run(layer, x, lengths):
        (_, y), grads = flux.withgradient(lambda m: (score(y := m(x, lengths=lengths)), y), layer)
        return y, grads

    assert_close(staged(run)(layer, x, lengths), run(layer, np.array(x, float), lengths))


@every_kind
def test_one_hot_input_is_never_expanded(kind, monkeypatch):
    layer, x = Bidirectional(kind(3, 2)), flux.OneHotArray([[0, 2], [2, 1]], 3)

    def run(x):
        return layer(x), layer(x, lengths=[2, 1]), layer(x[0]), layer.forward.cell(x[:, 0])[0]

    expected = run(np.array(x))
    monkeypatch.delattr(flux.OneHotArray, "unwrapped")
    assert_close(run(x), expected, 1e-6)


def test_an_empty_batch_gives_an_empty_result():
    assert Bidirectional(LSTM(3, 2))(normal(0, 5, 3), lengths=[]).shape == (0, 5, 4)


# Errors


@pytest.mark.parametrize(
    ("x", "complaint"),
    [
        (normal(2, 5, 7), "(batch, time, 3) or (time, 3) but got (2, 5, 7)."),
        (normal(2, 3, 5), "but got (2, 3, 5). Features are the last axis"),
        (normal(2, 5, 4, 3), "but got (2, 5, 4, 3)."),
        (np.ones((2, 5), int), "but got (2, 5). Pass tokens through flux.Embedding"),
        (normal(3), "with at least one step, but got (3,)."),
        (normal(2, 0, 3), "with at least one step, but got (2, 0, 3)."),
        ([normal(2, 3), normal(5, 3)], "Pad them, and pass lengths=."),
        ((normal(5, 3), normal(5, 3)), "but got a tuple of 2."),
    ],
)
def test_a_wrong_input_names_the_layer_and_its_place(x, complaint, staged):
    with pytest.raises(flux.ShapeError, match=r"^LSTM\(3, 4\) at model\[1\] needs") as error:
        staged(Chain(flux.identity, LSTM(3, 4)))(x)
    assert complaint in str(error.value)


X, H = normal(2, 5, 3), normal(2, 4)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: GRU(3, 4)(X, H.T), "GRU(3, 4) needs a state of shape (2, 4) or (4,) but got an"),
        (lambda: GRU(3, 4)(X, (H[0], H[1])), "(2, 4) or (4,) but got a tuple of 2."),
        (lambda: LSTM(3, 4)(X, H), "LSTM(3, 4) needs a pair (h, c) for state but got an array"),
        (lambda: Bidirectional(RNN(3, 4))(X, H), "needs a pair (forward, backward) for state"),
        (lambda: Chain(Bidirectional(RNN(3, 4), GRU(2, 4)))(X), "GRU(2, 4) at model[0].backward"),
        (lambda: flux.RNNCell(3, 4)(H), "RNNCell(3, 4) needs inputs of shape (..., 3) but got (2,"),
        (lambda: Recurrence(lambda x, h: x)(X), "needs its cell to return (output, state)"),
        (
            lambda: Recurrence(lambda x, h: (x, x[0]))(X, lengths=[1, 2]),
            "needs a state with a row for each of 2 sequences",
        ),
        (lambda: flux.GRUCell(3, 0), "GRUCell needs a positive integer for outputs but got 0."),
        (lambda: RNN(3, 4, "tanh"), "RNNCell needs a function for act"),
        (lambda: LSTM(3, 4, bias=np.zeros(4)), "LSTMCell needs a bias of shape (16,) but got (4,)"),
        (lambda: Recurrence(LSTM(3, 4)), "Recurrence needs a cell, such as"),
        (lambda: Bidirectional(flux.GRUCell(3, 4)), "Recurrence(cell), but got GRUCell(3, 4)."),
        (lambda: Bidirectional(RNN(3, 4), RNN(3, 4, return_state=True)), "both of its layers"),
    ],
)
def test_a_wrong_state_or_argument_is_named(call, complaint):
    with pytest.raises((TypeError, ValueError), match=re.escape(complaint)):
        call()


# As objects

SPELLINGS = [
    "RNNCell(3, 4, act=relu, bias=False)",
    "LSTMCell(3, 4)",
    "GRUCell(3, 4, recurrent_bias=True)",
    "GRUv3Cell(3, 4)",
    "RNN(3, 4)",
    "LSTM(3, 4, bias=False, return_state=True)",
    "GRU(3, 4, recurrent_bias=True)",
    "GRUv3(3, 4)",
    "Recurrence(LSTMCell(3, 4), return_state=True)",
    "Bidirectional(LSTM(3, 4), GRU(3, 2))",
]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_layer_prints_as_its_constructor_and_survives_copying(spelling):
    layer = eval(spelling, dict(vars(flux)))
    for twin in pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer):
        assert repr(twin) == spelling
        assert_close(twin(X), layer(X), 0)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_gradient_of_a_frozen_layer_prints(spelling):
    model = Chain(Dense(3, 3), eval(spelling, dict(vars(flux))))
    flux.freeze(model[1])
    (grads,) = flux.gradient(lambda m: score(m(X)), model)
    assert "input_weight=None, recurrent_weight=None" in repr(grads)


def test_each_weight_comes_from_its_own_initialiser():
    cell = GRU(
        3, 4, init_kernel=lambda *s: np.ones(s), init_recurrent_kernel=lambda *s: np.full(s, 2.0)
    ).cell
    assert_array_equal(cell.input_weight, np.ones((3, 12)), strict=True)
    assert_array_equal(cell.recurrent_weight, np.full((4, 12), 2.0), strict=True)
    assert_array_equal(cell.bias, np.zeros(12), strict=True)
    assert cell.recurrent_bias is None


@pytest.mark.parametrize("form", [np.array, list, tuple])
@pytest.mark.parametrize(
    "layer",
    [
        flux.RNN(3, 2),
        flux.GRU(3, 2),
        flux.GRU(3, 4),
        flux.LSTM(3, 2),
        flux.Bidirectional(flux.GRU(3, 2)),
        flux.Recurrence(lambda x, h: (x[:, :2] + h,) * 2),
    ],
)
def test_lengths_in_the_place_of_the_state_are_refused(layer, form, staged):
    with pytest.raises(flux.ShapeError, match="lengths=lengths"):
        staged(lambda m, *args: m(*args))(layer, flux.randn32(2, 5, 3), form([5, 2]))


def test_a_cell_of_ones_own_may_have_tokens_for_its_state():
    layer = flux.Recurrence(lambda x, tokens: (x[:, 0] + tokens, tokens + 1))
    assert layer(np.zeros((2, 2, 1)), np.array([5, 2])).tolist() == [[5, 6], [2, 3]]


@pytest.mark.parametrize("kind", [flux.GRU, flux.GRUv3, flux.RNN])
def test_float_lengths_are_not_taken_for_a_shared_state(kind, staged):
    layer, x = kind(3, 2), flux.randn32(2, 5, 3)
    call = staged(lambda layer, x, state: layer(x, state))
    with pytest.raises(flux.ShapeError, match="lengths by name"):
        call(layer, x, np.array([5.0, 2.0]))
    for state in np.float32([[0, 0], [1, 1], [0.5, 2]]):
        np.testing.assert_allclose(
            call(layer, x, state), layer(x, np.stack([state] * 2)), 1e-4, 1e-6
        )


@pytest.mark.parametrize("name", ["RNN", "LSTM", "GRU", "GRUv3"])
def test_a_layers_signature_shows_its_cells_options(name):
    layer, cell = (inspect.signature(getattr(flux, n)).parameters for n in (name, f"{name}Cell"))
    assert {"bias", "init_kernel", "init_recurrent_kernel"} <= cell.keys()
    assert list(layer.values())[:-1] == list(cell.values())
    assert list(layer)[-1] == "return_state"
