"""What the scripts of the zoo refuse alike, before they train."""

from pathlib import Path

import pytest
from support import optional
from support.zoo import ZOO, Script

from flux.data.datasets.mnist import NAMES

ALL = sorted(path.stem for path in ZOO.glob("*.py"))
MNIST = [name for name in ALL if name.startswith("mnist")]
WITHOUT_OUT = {"chat", "dihedral", "mnist_mlp"}
WITHOUT_BATCHES = {"chat", "dihedral", "inverse_heat", "neural_ode", "pinn"}
REQUIRED = {"tabular": ("--data", "t.csv", "--target", "y"), "resnet_transfer": ("--data", "pets")}


@pytest.fixture
def error(name, tmp_path, monkeypatch, capsys):
    script = Script(name, tmp_path, monkeypatch, capsys)
    for module in "PIL", "matplotlib", "pandas", "scipy", "huggingface_hub":
        if module in script.path.read_text():
            optional(module)
    if "common.chatting" in script.path.read_text():
        for module in "huggingface_hub", "jinja2", "tokenizers":
            optional(module)
    return lambda *flags: script.error(*REQUIRED.get(name, ()), *flags)


@pytest.mark.parametrize("name", [name for name in ALL if name not in WITHOUT_OUT])
def test_out_must_be_a_file_of_the_right_kind(error):
    Path("folder.h5").mkdir()
    Path("folder.png").mkdir()
    for out in "t.txt", "x.safetensors", ".", "folder.h5", "folder.png":
        assert "--out must be a file that ends in" in error("--out", out)


@pytest.mark.parametrize("name", ALL)
def test_a_negative_seed_is_refused(error):
    assert "--seed" in error("--seed", -1)


@pytest.mark.parametrize("name", [name for name in ALL if name not in WITHOUT_BATCHES])
def test_there_must_be_something_to_train_on(error):
    assert "--batch-size" in error("--batch-size", 0)
    assert "--epochs" in error("--epochs", 0)


@pytest.mark.parametrize("name", MNIST)
def test_missing_mnist_is_explained_in_flags(error):
    assert error("--data", "nowhere").endswith("Pass --download to fetch it (12 MB)\n")


@pytest.mark.parametrize("name", MNIST)
def test_damaged_mnist_is_an_error_and_not_the_sample(error, monkeypatch):
    Path("mnist").mkdir()
    for file in NAMES:
        Path("mnist", file).write_bytes(b"damaged")
    assert "-ubyte" in error("--data", "mnist")
    monkeypatch.setenv("FLUX_DATA", ".")
    assert "-ubyte" in error()


@pytest.mark.parametrize("name", ["dihedral"])
def test_a_device_without_float64_points_to_the_flag(error):
    optional("mlx.core")
    assert "pass --float32" in error("--device", "mlx", "--examples", 5)
