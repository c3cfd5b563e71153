import json

import numpy as np
import pytest
from support import optional
from support.zoo import Script

import flux
from flux.models.resnet import _timm_names


@pytest.fixture
def script(tmp_path, monkeypatch, capsys):
    optional("PIL")
    return Script("resnet_transfer", tmp_path, monkeypatch, capsys)


@pytest.fixture
def untrained(tmp_path):
    """A small ResNet's folder, as timm would write it, so that these tests need no network."""
    folder, sizes = tmp_path / "resnet", {"layers": [1], "channels": [64]}
    folder.mkdir()
    config = {"architecture": "resnet18", "num_classes": 1000, "model_args": sizes}
    (folder / "config.json").write_text(json.dumps(config))
    named = _timm_names(flux.models.ResNet([1], [64]))
    flux.save(folder / "model.safetensors", named, layout="torch")
    return folder


@pytest.fixture
def folder(tmp_path):
    Image = optional("PIL.Image")
    rng, root = np.random.default_rng(0), tmp_path / "images"
    for name, level, mode, suffix in ("dark", 0, "RGB", "JPG"), ("light", 190, "RGBA", "png"):
        (root / name).mkdir(parents=True)
        (root / name / "._0.jpg").write_text("what macOS leaves behind")
        (root / name / "notes.pdf").write_text("not an image")
        for i in range(10):
            pixels = level + rng.integers(60, size=(40 + i, 50, 3), dtype=np.uint8)
            Image.fromarray(pixels).convert(mode).save(root / name / f"{i}.{suffix}")
    return root


@pytest.mark.slow
def test_a_new_head_is_trained_on_a_folder_of_images(script, untrained, folder):
    flags = "--size", 32, "--batch-size", 10, "--out", "tuned.h5", "--device", "cpu"
    run = script.run("--data", folder, "--model", untrained, *flags)
    first, *progress, last = run.printed.splitlines()
    assert (first, last) == ("20 images of dark, light", "test accuracy: 1.0000")
    assert float(progress[-1].split()[-1]) < float(progress[0].split()[-1])
    tuned = flux.load("tuned.h5", flux.models.pretrained(untrained, classes=2))
    assert flux.onecold(tuned(np.stack([run.images[0], run.images[10]]))).tolist() == [0, 1]


def test_an_unreadable_image_is_named(script, untrained, folder):
    (folder / "dark" / "0.JPG").write_bytes(b"not an image")
    assert "0.JPG" in script.error("--data", folder, "--model", untrained, "--device", "cpu")


def test_a_folder_without_classes_is_refused_before_any_download(script, folder):
    assert "two or more subfolders" in script.error("--data", folder / "dark")
