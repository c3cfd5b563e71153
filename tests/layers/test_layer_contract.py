"""What norms, tables and branching layers all promise: dtypes, copies, reprs and errors."""

import copy
import pickle
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.directions import assert_directions_agree
from support.tables.layers import LAYERS, NAMES, WITHOUT_PARAMETERS

import flux


def made(source, dtype=np.float32):
    return flux.fmap(lambda array: array.astype(dtype), eval(source, NAMES))


def input_for(layer, dtype=np.float32):
    rng = np.random.default_rng(0)
    if isinstance(layer, flux.Embedding | flux.EmbeddingBag):
        return rng.integers(5, size=(2, 3, 4))
    return rng.normal(size=(2, 3, 4)).astype(dtype)


def output(layer, x):
    y = layer(x)
    return y[-1] if isinstance(y, tuple) else y


def output_and_gradient(layer, x):
    y, back = flux.pullback(lambda layer: output(layer, x), layer)
    return y, back(np.cos(y))[0]


@pytest.mark.parametrize("source", LAYERS)
def test_two_derivatives_agree_with_finite_differences(source):
    layer = made(source)
    assert flux.gradcheck(output, layer, input_for(layer), order=2)


@pytest.mark.parametrize("source", LAYERS)
def test_forward_mode_agrees_with_the_backward_pass(source):
    layer = made(source, np.float64)
    assert_directions_agree(output, layer, input_for(layer, np.float64))


def test_compiled_values_and_gradients_equal_eager_ones(native):
    cases = [(layer, input_for(layer, np.float64)) for layer in map(made, LAYERS)]
    wanted = [output_and_gradient(*case) for case in copy.deepcopy(cases)]
    found = flux.compile(lambda cases: [output_and_gradient(*case) for case in cases])(cases)
    for source, ours, eager in zip(LAYERS, found, wanted, strict=True):
        for a, b in zip(flux.params(ours), flux.params(eager), strict=True):
            assert_allclose(a, b, rtol=1e-5, atol=1e-5, strict=True, err_msg=source)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("source", LAYERS + WITHOUT_PARAMETERS)
def test_outputs_gradients_and_statistics_keep_their_dtype(source, dtype):
    layer = made(source, dtype)
    x = input_for(layer, dtype)
    y, back = flux.pullback(output, layer, x)
    dtypes = set()
    flux.fmap(lambda a: dtypes.add(a.dtype) or a, [layer, y, back(y), output(layer, x)])
    assert dtypes == {np.dtype(dtype)}


def test_awkward_inputs_give_the_same_result_as_a_clean_one(staged):
    layers = [made(source) for source in LAYERS[5:] if "Embedding" not in source]
    x = input_for(None)
    forms = [x.astype(np.float64), x.tolist(), x.astype(">f4"), np.repeat(x, 2, -1)[..., ::2]]
    run = staged(lambda layers, x: [layer(x) for layer in layers])
    for form in forms:
        for layer, y in zip(layers, run(layers, form), strict=True):
            assert_allclose(y, layer(x), rtol=1e-5, atol=1e-6, strict=True, err_msg=repr(layer))


@pytest.mark.parametrize("source", LAYERS + WITHOUT_PARAMETERS)
def test_a_layer_prints_as_it_was_made_and_survives_copying(source):
    layer = made(source)
    x = input_for(layer)
    flux.pullback(output, layer, x)  # so that statistics have moved
    for twin in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert repr(twin) == source
        assert_array_equal(output(twin, x), output(layer, x))


@pytest.mark.parametrize("source", LAYERS)
def test_a_gradient_prints_whether_or_not_the_layer_is_frozen(source):
    layer = made(source)

    def printed():
        (grads, _) = flux.gradient(lambda m, k: k * output(m, input_for(m)).sum(), layer, 1.0)
        return repr(grads)

    assert printed().startswith(type(layer).__name__ + "(")
    flux.freeze(layer)
    assert printed().startswith(type(layer).__name__ + "(")


@pytest.mark.parametrize(
    ("source", "shape", "complaint"),
    [
        ("Scale(4)", (2, 3), "needs inputs that broadcast with (4,) but got (2, 3)"),
        ("Bilinear((4, 3), 2)", (2, 3), "needs inputs of shapes (..., 4) and (..., 3), with"),
        ("Embedding(5, 2)", (3,), "needs integer tokens or a flux.OneHotArray but got float32"),
        ("LayerNorm(3, 4)", (4,), "needs inputs of shape (..., 3, 4) but got (4,)"),
        ("RMSNorm(4)", (2, 1), "needs inputs of shape (..., 4) but got (2, 1)"),
        ("BatchNorm(4)", (4,), "needs inputs of shape (batch, ..., 4) but got (4,). Add the batch"),
        (
            "GroupNorm(4, 2)",
            (2, 4, 5),
            "needs inputs of shape (batch, ..., 4) but got (2, 4, 5). C",
        ),
        ("InstanceNorm(4)", (2, 4), "needs inputs of shape (batch, ..., 4) but got (2, 4). It"),
        ("InstanceNorm(4)", (2, 1, 4), "needs more than one value per channel in each example"),
        ("SkipConnection(Dense(3, 2), add)", (3,), "needs shapes that add can join but got (2,) a"),
        ("Maxout(Dense(3, 2), identity)", (3,), "needs outputs of one shape but got (2,)"),
    ],
)
def test_a_wrong_shape_names_the_layer_its_place_and_both_shapes(source, shape, complaint, staged):
    model = flux.Chain(flux.identity, flux.Parallel(np.add, main=made(source)))
    message = re.escape(f"{source} at model[1]['main'] {complaint}")
    with pytest.raises(flux.ShapeError, match=message):
        staged(lambda model, x: model(x))(model, flux.ones32(*shape))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("SkipConnection(Dense(3, 2), add)([1])", "Dense(3, 2) at model.layer needs"),
        ("Maxout(identity, Dense(3, 2))([1])", "Dense(3, 2) at model[1] needs"),
        ("PairwiseFusion(add, identity, Dense(3, 2))([1])", "Dense(3, 2) at model[1] needs"),
        ("Parallel(Bilinear(3, 2), tanh, tanh)([1])", "Bilinear(3, 2) at model.connection needs"),
        ("Parallel(add, tanh, tanh)(1, 2, 3)", "one for each of its 2 layers, but got 3"),
        ("PairwiseFusion(add, tanh, tanh, tanh)(1, 2)", "one for each of its 3 layers, but got 2"),
        ("Bilinear(1, 2)([[1]], [[1], [2]])", "same leading axes, but got (1, 1) and (2, 1)"),
        ("Embedding(5, 2)(OneHotArray([0], 4))", "inputs of shape (..., 5) but got (1, 4)"),
        ("EmbeddingBag(5, 2)(1)", "needs bags of shape (..., length) but got one token"),
        ("EmbeddingBag(5, 2)([[1]], [0])", "needs a vector of tokens"),
        ("Parallel(add)", "Parallel needs at least one layer"),
        (
            "Parallel(add, tanh, b=tanh)",
            "Parallel needs a name for each of its layers, or for none",
        ),
        ("Parallel(add, [tanh, tanh])", "for entry 0 but got a list. Unpack it"),
        ("Parallel(add, head=Dense)", "for entry 'head' but got a class. Pass Dense(...)"),
        ("Parallel('+', tanh)", "for its connection but got a str"),
        ("Parallel(np.concatenate, tanh)", "lambda *ys: np.concatenate(ys, axis=-1)"),
        ("SkipConnection(add, tanh)", "but tanh takes just one"),
        ("Maxout(Dense(2, 2), 3)", "needs a function that makes a new layer"),
        ("Maxout(lambda: tanh, 0)", "Maxout needs a positive integer for count but got 0"),
        ("Scale()", "Scale needs the sizes of the last axes"),
        ("Scale(2, bias=[1])", "Scale needs a bias of shape (2,) but got (1,)"),
        ("LayerNorm(4, relu)", "LayerNorm takes its activation by name: act=relu"),
        ("LayerNorm((3, 4))", "LayerNorm(*(3, 4))"),
        ("RMSNorm(4, 1e-6)", "RMSNorm needs a positive integer for size but got 1e-06"),
        ("RMSNorm(4, eps=-1)", "RMSNorm needs a number of at least 0 for eps but got -1"),
        ("Bilinear(2, 3, 4)", "((in1, in2), out) or (in, out) but got (2, 3, 4)"),
        ("Embedding(5)", "Embedding needs a positive integer for dim but got None"),
        ("Embedding([1.0])", "a weight of shape (vocab, dim), but got an array of shape (1,)"),
        ("Embedding(5, 2, padding_idx=-1)", "a token from 0 to 4 for padding_idx but got -1"),
        ("EmbeddingBag(5, 2, 'sum')", "EmbeddingBag needs a function for reduction"),
        ("BatchNorm(4, 1e-3)", "BatchNorm needs a function for act"),
        ("BatchNorm(4, momentum=None)", "a number from 0 to 1 for momentum but got None"),
        ("GroupNorm(2, 4)", "a multiple of groups but got 2 channels and 4 groups"),
        ("WeightNorm(tanh)", "WeightNorm needs a layer, such as a Dense, but got tanh"),
        ("WeightNorm(Dense(2, 3), 'w')", "which has ['weight', 'bias'], but got which='w'"),
        ("WeightNorm(Dense(2, 3), 'bias')", "the bias of Dense(2, 3) is all zeros"),
        ("WeightNorm(Dense(2, 3), axis=2)", "of shape (2, 3) but got axis=2"),
        ("AlphaDropout(1.5)", "AlphaDropout's p is a probability, from 0 to 1, but is 1.5"),
    ],
)
def test_a_wrong_call_is_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        eval(call, NAMES)
