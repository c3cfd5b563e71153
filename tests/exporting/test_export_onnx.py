"""What goes into a file and comes out of it, what is refused, and how the file is written."""

import os
import sys
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import optional
from support.exporting import Exported, normal, tokens

import flux
from flux import Chain, Dense
from flux.core.randomness import stream_state
from flux.onnx import files


class Scores(NamedTuple):
    logits: object
    best: object


def test_names_come_from_parameters_keys_and_fields():
    def model(features, pair, *, scale, flag):
        y = features["age"][:, None] * features["rooms"] + pair[0] * pair[1] * scale
        return {"scores": Scores(y, y.argmax(1)), "age": features["age"], "flag": flag, "no": None}

    def example(n):
        features = {"age": normal(n), "rooms": tokens(n, 3).astype(np.int32)}
        return features, (normal(n, 3), normal(n, 1) > 0)

    exported = Exported(model, *example(2), scale=np.float32(2), flag=True)
    assert list(exported.inputs) == ["age", "rooms", "pair_0", "pair_1", "scale"]
    assert exported.outputs == {
        "scores_logits": ["batch", 3],
        "scores_best": ["batch"],
        "age_output": ["batch"],
        "flag": [],
    }
    arrays = *example(13), np.float32(-3)
    wanted = model(*arrays[:2], scale=arrays[2], flag=True)
    logits, best, age, flag = exported(*arrays)
    assert_allclose(logits, wanted["scores"].logits, 1e-6)
    assert_array_equal(best, wanted["scores"].best)
    assert_array_equal(age, wanted["age"])
    assert flag


def test_plain_results_are_numbered():
    assert list(Exported(Dense(2, 3), normal(1, 2)).outputs) == ["output"]
    assert list(Exported(lambda x: (x, x), normal(1)).outputs) == ["output_0", "output_1"]


def test_one_hot_inputs_are_their_indices():
    layer = Dense(5, 2)
    exported = Exported(layer, flux.onehotbatch([1, 2], range(5)))
    y = flux.onehotbatch(tokens(13), range(5))
    assert_allclose(exported(y.indices)[0], layer(y), 1e-5)


def test_a_frame_with_text_has_an_input_for_each_column():
    pd = optional("pandas")
    frame = pd.DataFrame({"town": ["Aix", None, "Besançon", "Aix"], "area": [3, 5, np.nan, 9]})
    numbers = flux.Standardise(columns=["area"], mark_missing=True).adapt(frame)
    words = flux.Lookup(columns=["town"], onehot=True).adapt(frame)
    model = flux.Parallel(lambda *parts: np.concatenate(parts, -1), numbers, words)
    exported = Exported(model, frame[:2])
    assert exported.inputs == {"town": ["batch"], "area": ["batch"]}
    others = pd.DataFrame({"town": ["Besançon", "Caen", None], "area": [np.nan, 1, 2]})
    (found,) = exported(others.town.fillna("").to_numpy(object), others.area.to_numpy())
    assert_allclose(found, model(others), 1e-6)


def test_a_tied_weight_is_stored_once():
    embedding = flux.Embedding(100, 30)
    model = Chain(embedding, Dense(embedding.weight.T.copy()), lambda x: x[..., :30])
    tied = Chain(embedding, flux.relu, Head(embedding.weight))
    for network, count in (model, 2), (tied, 1):
        exported = Exported(network, tokens(2, 3))
        large = [x.name for x in exported.graph.initializer if np.prod(x.dims) == 3000]
        assert len(large) == count
        assert large[0] == "model[0].weight"
        exported.check(tokens(13, 3, below=100))


class Head(flux.Layer):
    def __init__(self, weight):
        self.weight = weight

    def __call__(self, x):
        return x @ self.weight.T


def test_what_depends_on_weights_alone_is_done_in_advance():
    class Whitened(Head):
        def __call__(self, x):
            return x @ np.linalg.inv(self.weight) * (2 if self.weight.sum() > 0 else 3)

    Exported(Whitened(normal(40, 40) + 20 * np.eye(40)), normal(2, 40)).check(normal(13, 40))


def test_a_buffer_is_a_table_that_may_not_be_written():
    class Placed(flux.Layer):
        def __init__(self, remembers):
            self.table, self.remembers = flux.Buffer(normal(30, 4)), remembers

        def __call__(self, ids):
            y = self.table.value[ids] + self.table.value[: len(ids)]
            if self.remembers:
                self.table.value[0] = y[-1]
            return y

    Exported(Placed(remembers=False), tokens(2)).check(tokens(30))
    with pytest.raises(flux.ExportError, match="writes to a Buffer"):
        Exported(Placed(remembers=True), tokens(2))


def test_it_is_in_test_mode_and_changes_nothing():
    model = Chain(Dense(4, 4), flux.BatchNorm(4), flux.Dropout(0.5))
    x, wanted = normal(5, 4), flux.predict(model, normal(5, 4), compile=False)
    flux.trainmode(model)
    stream = stream_state()

    def in_place(x):
        x *= 2
        return x

    exported = Exported(Chain(model, in_place), x)
    assert stream_state() == stream
    assert_allclose(exported(x)[0], 2 * wanted, 1e-5, 1e-6)
    assert not model[1].mean.value.any()
    assert (model(x) == 0).any()


def test_a_custom_gradient_and_a_compiled_function_leave_their_values():
    clipped = flux.custom_gradient(lambda x: (np.tanh(x), lambda g: (g,)))
    layer = flux.compile(dense := Dense(4, 2))
    exported = Exported(lambda x: layer(clipped(x)), normal(2, 4))
    x = normal(13, 4)
    assert_allclose(exported(x)[0], dense(np.tanh(x)), 1e-4, 1e-5)


@pytest.mark.slow
def test_a_model_and_an_example_on_a_device():
    optional("pyopencl")
    model = Chain(flux.Conv((3,), 4, 2), flux.BatchNorm(2))
    on_device, x = flux.gpu((model, normal(2, 5, 4)), "opencl")
    for f in on_device, lambda x: on_device(x):
        (found,) = Exported(f, x)(normal(13, 5, 4))
        assert_allclose(found, model(normal(13, 5, 4)), 1e-4, 1e-5)


def branching(x):
    return x if x.sum() > 0 else -x


def catching(x):
    try:
        return x * float(x[0, 0])
    except Exception:
        return x


def masking(x):
    return x[x > 0]


def inverting(x):
    return np.linalg.inv(x.T @ x)


def drawing(x):
    return x + flux.randn32(*x.shape)


def drawing_with_numpy(x):
    return x * np.random.default_rng().random()


@pytest.mark.parametrize(
    ("f", "reason", "line"),
    [
        (branching, "needs the value", "return x if x.sum() > 0 else -x"),
        (catching, "needs the value", "return x * float(x[0, 0])"),
        (masking, "needs the value", "return x[x > 0]"),
        (inverting, "no operator for Inverse", "return np.linalg.inv(x.T @ x)"),
        (drawing, "draws random numbers", "return x + flux.randn32(*x.shape)"),
        (drawing_with_numpy, "draws random numbers", "return x * np.random.default_rng().random()"),
    ],
)
def test_a_refusal_shows_the_users_line_and_keeps_the_old_file(f, reason, line, tmp_path):
    optional("onnx")
    (path := tmp_path / "model.onnx").write_bytes(b"old")
    with pytest.raises(flux.ExportError, match=reason) as caught:
        flux.export_onnx(path, Chain(Dense(4, 4), f), normal(5, 4))
    assert f'File "{__file__}", line ' in str(caught.value)
    assert str(caught.value).endswith(f"\n    {line}")
    assert [(file, file.read_bytes()) for file in tmp_path.iterdir()] == [(path, b"old")]


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((flux.relu, "a.onnx", normal(2)), TypeError, "a path, a model and an example"),
        (("a.h5", flux.relu, normal(2)), ValueError, "a name for a checkpoint"),
        (("a.onnx", flux.relu), TypeError, "needs an example"),
        (("a.onnx", lambda x: None, normal(2)), flux.ExportError, "must return arrays"),
        (("a.onnx", abs, normal(2) * 1j), flux.ExportError, "'x' holds complex64"),
        (("a.onnx", lambda x: x == "a", np.array(["a"])), flux.ExportError, "only flux.Lookup"),
        (("a.onnx", Dense(3, 2), normal(2, 4)), flux.ShapeError, r"Dense\(3, 2\)"),
        (("a.onnx", Dense(None, 2), normal(2, 4)), Exception, r"flux\.build"),
    ],
)
def test_a_bad_call_is_named(args, error, message, tmp_path, monkeypatch):
    optional("onnx")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message):
        flux.export_onnx(*args)
    assert not list(tmp_path.iterdir())


def test_without_the_package_it_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r"pip install 'flux-nn\[onnx\]'"):
        flux.export_onnx(tmp_path / "a.onnx", flux.relu, normal(2))


def test_large_weights_lie_beside_the_file_and_are_replaced_with_it(monkeypatch, tmp_path):
    monkeypatch.setattr(files, "MOST_BYTES", 0)
    path, x = tmp_path / "new" / "model.onnx", normal(2, 40)
    first, second = (Chain(Dense(40, 50), Dense(50, 60)) for _ in range(2))
    Exported(first, x, path=path, dynamic={0: None}).check(x)
    old = {file: file.read_bytes() for file in path.parent.iterdir()}
    assert sorted(map(len, old.values()))[1] > 20_000 > len(old[path])

    def full_disk(*_):
        raise OSError(28, os.strerror(28))

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(files, "replace_file", full_disk)
        flux.export_onnx(path, second, x)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == old
    Exported(second, x, path=path, dynamic={0: None}).check(x)
    assert len(list(path.parent.iterdir())) == 2


def test_a_matrix_of_scipys_is_an_input_with_any_number_of_entries():
    sparse = optional("scipy.sparse")
    few, more = (sparse.csr_array(np.tri(3, k=k, dtype=np.float32)) for k in (-1, 1))
    exported = Exported(lambda x, a: x @ a, normal(3, 3), few)
    entries = {f"a_{part}": ["a_entries"] for part in ("values", "rows", "columns")}
    assert exported.inputs == {"x": ["batch", 3], **entries}
    x, more = normal(5, 3), more.tocoo()
    assert np.allclose(exported(x, more.data, more.row, more.col)[0], x @ more, atol=1e-5)
