from pathlib import Path

import numpy as np
import pytest
from support import optional
from support.zoo import Script

import flux


@pytest.fixture
def script(tmp_path, monkeypatch, capsys):
    optional("matplotlib").use("agg")
    optional("PIL")
    return Script("image_classifier", tmp_path, monkeypatch, capsys)


def write_shapes(count=20):
    """Bars that lie or stand, in noise."""
    rng = np.random.default_rng(0)
    for name, turns in ("lying", 0), ("standing", 1):
        Path("bars", name).mkdir(parents=True)
        for i in range(count):
            pixels = rng.integers(60, size=(16, 16), dtype=np.uint8)
            pixels[(top := rng.integers(3, 9)) : top + 4] = 255
            optional("PIL.Image").fromarray(np.rot90(pixels, turns)).save(f"bars/{name}/{i}.JPG")


@pytest.mark.slow
def test_the_exported_model_tells_the_classes_of_a_folder(script, monkeypatch):
    runtime = optional("onnxruntime")
    monkeypatch.setenv("FLUX_CC", "none")
    write_shapes()
    done = script.run(
        "--data",
        "bars",
        "--size",
        8,
        "--batch-size",
        7,
        "--epochs",
        10,
        "--flip",
        "--out",
        "a/b.h5",
    )
    assert done.figure == 1
    assert Path("a/b.png").read_bytes().startswith(b"\x89PNG")
    assert Path("a/b.classes").read_text().splitlines() == ["lying", "standing"]
    images, labels = flux.data.image_folder("bars", 8)[:]
    session = runtime.InferenceSession("a/b.onnx")
    (logits,) = session.run(None, {session.get_inputs()[0].name: images})
    assert flux.accuracy(logits, labels) >= 0.95


def test_a_folder_that_cannot_be_used_is_named(script):
    assert "nowhere" in script.error("--data", "nowhere")
    write_shapes(5)
    assert "two or more subfolders" in script.error("--data", "bars/lying")
    for path in Path("bars").glob("*/*"):
        path.write_text("not found")
    assert ".JPG is not a readable image" in script.error("--data", "bars")


@pytest.mark.slow
def test_with_no_folder_it_learns_digits(script):
    optional("onnx")
    assert script.run("--epochs", 1, "--size", 16).figure > 0.9
