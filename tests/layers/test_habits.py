"""What a user of Keras or PyTorch writes gets flux's spelling, and no message shows our insides."""

import dataclasses
import inspect
import re

import numpy as np
import pytest

import flux
from flux.habits import SPELLINGS

NAMES = {name: getattr(flux, name) for name in flux.__all__} | {"np": np, "flux": flux}
NAMES |= {"x": flux.ones32(4, 3, 3), "model": flux.Chain(flux.Dense(np.full((3, 3), 0.4321)))}
PRIVATE = re.compile(r"(?<![\w.])_[A-Z]\w+|\.\_[A-Z]|<locals>")


def complaint(source):
    with pytest.raises((TypeError, ValueError, AttributeError)) as error:
        eval(source, NAMES)
    return str(error.value)


@pytest.mark.parametrize(
    ("source", "answer"),
    [
        ("model.fit(x, x)", "Chain has no fit. Call flux.fit(model, x, y, loss, opt)."),
        ("model.eval()", "flux.testmode(model)"),
        ("model.train()", "flux.trainmode(model)"),
        ("Dense(None, 2).summary()", "flux.summary(model)"),
        ("model.parameters()", "flux.params(model)"),
        ("model.to('cuda')", "flux.gpu(model)"),
        ("model(x, training=True)", "A call of Chain got an unexpected keyword argument 'train"),
        ("model[0](x, training=False)", "flux.testmode(model)"),
        ("Dropout(0.1)(x, training=True)", "flux.trainmode(model)"),
        ("BatchNorm(3)(x, training=True)", "flux.trainmode(model)"),
        ("LSTM(3, 2)(x, training=True)", "flux.trainmode(model)"),
        ("Parallel(np.add, relu)(x, training=True)", "flux.trainmode(model)"),
        ("model.generate(x)", "flux.models.generate(model"),
        ("flux.models.pretrained('name', num_labels=2)", "Write classes=."),
        ("flux.models.generate(model, x, 2, do_sample=True)", "A temperature above 0"),
        ("flux.models.BERT(4, 2, 1, nheads=1)(x, attention_mask=x)", "A call of BERT got"),
        ("Conv(32, 3)", "such as (3, 3) for images"),
        ("fit(model, [x, x], x, mse)", "Pass several as a tuple"),
        ("flux.Sequential", "flux.Chain(a, b)"),
        ("Embedding(5, 2, mask_zero=True)", "flux.Padded"),
        ("Dense(32, activation='relu')", "Dense() got an unexpected keyword argument 'activation'"),
        ("Dense(None, 32, activation=relu)", "act="),
        ("Conv((3, 3), None, 8, activation=relu)", "act="),
        ("DepthwiseConv((3, 3), 8, 8, strides=2)", "DepthwiseConv() got an unexpected keyword"),
        ("ConvTranspose((3, 3), None, 8, strides=2)", "Write stride=."),
        ("MaxPool(2, strides=2)", "MaxPool() got an unexpected keyword argument 'strides'. Write"),
        ("LSTM(None, 2, return_sequences=True)", "Every step is returned"),
        ("fit(model, x, x, mse, validation_data=(x, x))", "Write validation=(x, y)."),
        ("fit(model, x, x, mse, validation_split=0.1)", "validation=0.2"),
        ("fit(model, x, x, loss=mse, optimizer='adam')", "Write opt=."),
        ("fit(model, x, x, mse, learning_rate=0.1)", "flux.Adam(lr=1e-3)"),
        ("Adam(learning_rate=0.1)", "Adam() got an unexpected keyword argument 'learning_rate'. W"),
        ("adjust(setup(Adam(), model), learning_rate=0.1)", "Write lr="),
        ("Adam(params(model))", "flux.setup(flux.Adam(1e-3), model)"),
        ("Adam(params(model), lr=0.1)", "flux.setup(flux.Adam(1e-3), model)"),
        ("AdamW(iter(params(model)), 0.1)", "flux.setup(flux.Adam(1e-3), model)"),
        ("Descent(model)", "flux.setup(flux.Adam(1e-3), model)"),
        ("Adam(params=params(model))", "flux.setup(flux.Adam(1e-3), model)"),
        ("EarlyStopping(restore_best_weights=True)", "Write restore_best=."),
        ("Checkpoint('a.h5', save_best_only=True)", "monitor='val_loss'"),
    ],
)
def test_a_habit_is_answered(source, answer):
    assert answer in complaint(source)


@pytest.mark.parametrize(
    "layer",
    [
        "MaxPool(2)",
        "GlobalMeanPool()",
        "Embedding(3,2)",
        "EmbeddingBag(3,2)",
        "Scale(3)",
        "Bilinear(3,2)",
        "LSTMCell(3,2)",
        "RandomFlip()",
        "Upsample(scale=2)",
        "Standardise()",
        "FeedForward(3,3)",
        "LayerNorm(3)",
        "TransformerBlock(3,nheads=1)",
        "Rotary(2)",
        "Maxout(relu)",
        "Conv((1,),3,2)",
    ],
)
def test_every_layer_answers_training(layer):
    message = complaint(f"{layer}(x, training=True)")
    assert message.startswith(f"A call of {layer.partition('(')[0]} got")
    assert "flux.trainmode(model)" in message


def test_the_table_names_only_what_exists():
    for name in re.findall(r"flux\.(\w+)", " ".join(SPELLINGS.values())):
        assert name in NAMES


def test_those_names_stay_free_for_a_users_own_layer():
    class Saving:
        def save(self):
            return "saved"

    @dataclasses.dataclass
    class Mine(flux.Layer, Saving):
        forward: int

        def fit(self):
            return "fitted"

    layer = Mine(3)
    assert (layer.forward, layer.fit(), layer.save()) == (3, "fitted", "saved")
    assert not hasattr(layer, "predict")
    assert {"forward", "fit", "save", "predict"} & {*dir(layer)} == {"forward", "fit", "save"}


def test_a_type_error_from_inside_is_left_alone():
    assert "takes 0 positional" in complaint("Dense(3, 2, init=lambda: 0)")


CLASSES = [name for name, x in NAMES.items() if inspect.isclass(x) and not issubclass(x, Exception)]


def test_no_wrong_call_of_a_class_or_a_layer_shows_a_private_name():
    layers = ["BatchNorm(3)", "LayerNorm(3)", "GlobalMaxPool()", "MaxPool(2)", "LSTM(3, 3)"]
    messages = []
    for callee in CLASSES + layers:
        for arguments in "", "*range(1, 12)", "3, 3, unheard_of=1":
            try:
                eval(f"{callee}({arguments})", NAMES)
            except Exception as error:
                messages.append(str(error))
    assert len(messages) > 2 * len(CLASSES)
    assert [message for message in messages if PRIVATE.search(message)] == []


@pytest.mark.parametrize(
    "source",
    ["compile(model).fit", "checkpoint(model)[0]", "compile(relu)[0]", "mapobs(relu, x).T"],
)
def test_what_a_function_returns_has_no_private_name(source):
    assert not PRIVATE.search(complaint(source))


def test_no_misplaced_weights_are_dumped_into_a_message(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    calls = [
        "fit(model, x, x, ?)",
        "fit(model, x, x, mse, ?)",
        "fit(model, x, x, mse, callbacks=[?])",
        "fit(model, x, x, mse, metrics=[?])",
        "setup(Adam(), model, [(model, ?)])",
        "OptimiserChain(?)",
        "Adam(betas=?)",
        "Dropout(?)",
        "Dense(3, 2, ?)",
        "LSTM(?, 2)",
        "Recurrence(?)",
        "Bidirectional(?)",
        "WeightNorm(?)",
        "EarlyStopping(?)",
        "EMA(?)",
        "CosAnneal(1, ?)",
        "patience(?, 2)",
        "DataLoader(x, collate=?)",
        "mse(x, x, agg=?)",
        "testmode(model, ?)",
    ]
    for call in calls:
        for weights in "params(model)", "state(model)":
            assert "4321" not in complaint(call.replace("?", weights)), call


def test_a_layer_prints_no_weights_and_summary_no_private_class(capsys):
    class Mine(flux.Layer):
        def __init__(self):
            self.tables = {"a": [np.full(2, 0.4321)]}

        def __call__(self, batch):
            return batch["a"] + batch["b"]

    assert repr(Mine()) == "Mine(tables={'a': [float64[2]]})"
    model = flux.Chain(Mine(), flux.compile(NAMES["model"]), flux.checkpoint(flux.Dense(3, 2)))
    for inputs in {"a": (5, 3), "b": (None, 1)}, {"a": flux.ones32(5, 3), "b": flux.ones32(5, 3)}:
        flux.summary(model, inputs)
        table = capsys.readouterr().out
        assert re.search(r"Dense\(3, 2\) +\(5, 2\)", table)
        assert not PRIVATE.search(table)
