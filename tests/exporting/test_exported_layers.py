"""Every layer and family of models gives flux's outputs in ONNX Runtime, at other sizes too."""

from functools import partial

import numpy as np
import pytest
from support.exporting import Exported, normal, tokens, trained
from support.tables.layers import FUNCTIONS, INPUT_SHAPES, NAMES, PREPROCESSING

import flux
from flux import BatchNorm, Chain, Conv, Dense, models, relu

SHAPES = INPUT_SHAPES | PREPROCESSING
WITH_A_SHAPE_OF_THEIR_OWN = "Scale(3, ", "LayerNorm(3, "
WITH_A_BATCH_OF_TWO = "grid_sample", "attention with lengths", "ctc_loss"


def made(source):
    layer = trained(eval(source, NAMES))
    if "track_stats=True" in source or source.startswith("BatchNorm(4, tanh"):
        with flux.trainmode(layer):
            layer(3 * normal(*SHAPES[source]) + 1)
    return layer


def check_a_layer(source, frees_space):
    draw = tokens if source.startswith(("Embedding", "Lookup")) else normal
    _, *space, features = SHAPES[source]
    frees_space &= not any(name in source for name in WITH_A_SHAPE_OF_THEIR_OWN)
    dynamic = range(1, 1 + len(space) * frees_space)
    exported = Exported(made(source), draw(1, *space, features), dynamic=dynamic)
    for batch, more in (1, 0), (13, 9), (10, 14):
        lengths = (n + (more + i) * frees_space for i, n in enumerate(space))
        exported.check(draw(batch, *lengths, features))


@pytest.mark.parametrize("source", SHAPES)
def test_a_layer_at_other_batch_sizes(source):
    check_a_layer(source, frees_space=False)


@pytest.mark.slow
@pytest.mark.parametrize("source", [source for source in SHAPES if len(SHAPES[source]) > 2])
def test_a_layer_at_other_lengths(source):
    check_a_layer(source, frees_space=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "ctc_loss"])
def test_a_function(name):
    batch = 2 if name in WITH_A_BATCH_OF_TWO else 13
    dynamic = {0: None} if batch == 2 else None
    Exported(FUNCTIONS[name], normal(2, 3, 4), dynamic=dynamic).check(3 * normal(batch, 3, 4))


@pytest.mark.parametrize(
    ("source", "operator"),
    [
        ("Conv((3, 2), 4, 6, stride=2, groups=2)", "Conv"),
        ("ConvTranspose((3, 3), 4, 2, stride=2, padding=1)", "ConvTranspose"),
        ("MaxPool((3, 3), stride=2, padding=1)", "MaxPool"),
        ("MeanPool((2, 2), padding=1, count_include_pad=False)", "AveragePool"),
        ("Upsample('bilinear', size=(7, 9))", "Resize"),
        ("BatchNorm(4, tanh, momentum=0.5)", "BatchNormalization"),
        ("GroupNorm(4, 2, tanh)", "GroupNormalization"),
        ("InstanceNorm(4)", "InstanceNormalization"),
        ("LayerNorm(3, 4, act=tanh, bias=False, eps=0.001)", "LayerNormalization"),
        ("RMSNorm(4)", "RMSNormalization"),
    ],
)
def test_a_layer_is_one_of_onnxs_own_operators(source, operator):
    exported = Exported(made(source), normal(*SHAPES[source]), dynamic={0: None})
    assert set(exported.operators) - {"Transpose", "Identity", "Tanh", "Add"} == {operator}


def test_layouts_cancel_between_the_first_convolution_and_the_last():
    network = trained(models.ResNet((1, 1), (8, 16), stem=8, classes=3))
    exported = Exported(network, normal(2, 16, 16, 3))
    assert exported.operators.count("Transpose") == 1
    assert exported.operators.count("BatchNormalization") == exported.operators.count("Conv") == 6
    assert {"Mul", "Reshape", "ReduceMean"}.isdisjoint(exported.operators)
    exported.check(normal(13, 16, 16, 3))


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: Conv((4,), 4, 3, stride=3, padding="same"),
        lambda: flux.ConvTranspose((2,), 4, 4, stride=3, padding="same", groups=2),
        lambda: flux.ConvTranspose((3,), 4, 2, stride=2, outpad=1, dilation=2),
        lambda: flux.MaxPool(3, stride=2, padding="same"),
        lambda: flux.MeanPool(3, stride=2, padding="same", count_include_pad=False),
        lambda: flux.AdaptiveMeanPool(3),
        lambda: flux.Upsample("linear", scale=1.5, align_corners=False),
        lambda: partial(flux.pad_reflect, pad=4),
        lambda: flux.Bidirectional(flux.LSTM(4, 3)),
    ],
)
def test_margins_and_windows_follow_the_length(make):
    exported = Exported(trained(make()), normal(2, 6, 4), dynamic=1)
    for length in 1, 2, 13, 14, 15:
        exported.check(normal(3, length, 4))


@pytest.mark.parametrize("dtype", [np.uint8, bool])
def test_windows_of_integers_follow_the_length(dtype):
    model = Chain(flux.MaxPool(3, stride=2, padding="same"), flux.Upsample(scale=3))
    exported = Exported(model, tokens(2, 6, 4).astype(dtype), dynamic=1)
    exported.check((tokens(3, 13, 4) // 3).astype(dtype))


def test_a_rule_that_would_freeze_a_length_is_refused():
    def model(x):
        return flux.functional.norms.by_groups(x, 1, 1e-5)

    with pytest.raises(flux.ExportError, match="along a free axis"):
        Exported(model, normal(2, 3, 4), dynamic=2)


@pytest.mark.slow
def test_lengths_are_an_input():
    model = Chain(
        flux.Embedding(5, 4),
        Conv((3,), 4, 4, relu, stride=2, padding="same"),
        flux.Bidirectional(flux.GRU(4, 2)),
        flux.MultiHeadAttention(4, nheads=2),
        flux.GlobalMeanPool(),
    )
    exported = Exported(trained(model), tokens(2, 6), lengths=[6, 3], dynamic={1: "time"})
    assert exported.inputs == {"x": ["batch", "time"], "lengths": ["batch"]}
    assert exported.operators.count("Scan") == 2
    exported.check(tokens(4, 13), lengths=np.array([13, 1, 6, 0]))
    exported.check(tokens(1, 1), lengths=np.array([1]))


def test_the_file_checks_lengths_and_tokens():
    model = Chain(flux.Embedding(5, 4), flux.GlobalMeanPool())
    exported = Exported(model, tokens(2, 4), lengths=[4, 3])
    with pytest.raises(Exception, match="lengths from 0 to the padded length"):
        exported(tokens(1, 4), lengths=np.array([5]))
    with pytest.raises(Exception, match="An index is out of range"):
        exported(-1 - tokens(1, 4), lengths=np.array([4]))


class Leaky(flux.Layer):
    def __init__(self):
        self.dense = Dense(4, 4)

    def __call__(self, x, state):
        state = self.dense(x) if state is None else np.tanh(self.dense(x) + state / 2)
        return 2 * state, state


class Counting(Leaky):
    count = 0

    def __call__(self, x, state):
        self.count += 1
        return super().__call__(x / self.count, state)


def test_a_cell_of_the_users_becomes_a_loop():
    layer = flux.Recurrence(Leaky(), return_state=True)
    exported = Exported(layer, flux.Padded(normal(2, 5, 4), [5, 2]), dynamic=1)
    assert "Scan" in exported.operators
    exported.check(normal(3, 13, 4), lengths=np.array([13, 0, 4]))
    exported.check(normal(3, 1, 4), lengths=np.array([1, 0, 1]))


@pytest.mark.slow
def test_a_cell_that_keeps_a_count_is_written_out_or_refused():
    exported = Exported(flux.Recurrence(Counting()), normal(2, 5, 4))
    assert "Scan" not in exported.operators
    exported.check(normal(13, 5, 4))
    with pytest.raises(flux.ExportError, match="Python loop over a free axis"):
        Exported(flux.Recurrence(Counting()), normal(2, 5, 4), dynamic=1)


@pytest.mark.slow
def test_a_window_holds_though_the_example_is_shorter():
    block = flux.TransformerBlock(4, nheads=2, causal=True, window=9, rotary=flux.Rotary(2))
    exported = Exported(trained(block), normal(2, 3, 4), dynamic=1)
    for length in 1, 9, 10, 70:
        exported.check(normal(2, length, 4))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "classes"), [("Llama", None), ("GPT2", 3), ("BERT", 3)])
def test_a_model_of_text(family, classes):
    model = trained(getattr(models, family)(5, 8, 1, nheads=2, context=50, classes=classes))
    exported = Exported(model, tokens(1, 4), mask=np.ones((1, 4), bool), dynamic=1)
    for batch, length in (13, 1), (3, 14), (1, 50):
        mask = np.arange(length) <= tokens(batch, 1, below=length)
        exported.check(tokens(batch, length), mask=mask)


@pytest.mark.slow
def test_a_vision_transformer_with_adapters():
    model = trained(flux.lora(models.ViT(8, 1, image=8, patch=4, nheads=2, classes=3), 2))
    Exported(model, normal(1, 8, 8, 3)).check(normal(13, 8, 8, 3))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("convert", "tolerance"), [(flux.f64, 1e-5), (flux.bf16, 1e-4), (flux.f16, 1e-2)]
)
def test_other_precisions(convert, tolerance):
    model = Chain(
        Conv((3,), 4, 40),
        BatchNorm(40, flux.gelu),
        flux.GroupNorm(40, 2),
        flux.InstanceNorm(40),
        flux.MaxPool(2),
        flux.LayerNorm(40),
        flux.GRU(40, 40),
        flux.RMSNorm(40),
        flux.GlobalMeanPool(),
        Dense(40, 3, flux.softplus),
    )
    exported = Exported(convert(trained(model)), normal(2, 9, 4), dynamic={0: None})
    exported.check(normal(2, 9, 4, seed=1), tolerance=tolerance)
