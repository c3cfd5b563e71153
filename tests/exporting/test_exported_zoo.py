"""The model of each script in the zoo, taken as the script starts to train it."""

import traceback
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import optional
from support.exporting import Exported, normal, tokens, trained
from support.zoo import ZOO, Script

import flux

PRETRAINED = {"chat", "finetune_lora", "resnet_transfer"}
"""Their models are those of ``flux.models``, which are tested with the layers."""


def digits(n):
    return [normal(n, 28, 28, 1)]


def vae(v):
    model = trained(v.model)
    return lambda x: model.decoder(model.mean(model.encoder(x)))


def classifier(v):
    return flux.build(v.model, normal(1, 8, 8, 3))


def graph(n):
    rows, columns = tokens(2, n, below=6)
    words = flux.sparse(normal(n), (rows, columns), (6, 6))
    return [words, words.T + words]


# For each script: its model, from its variables; the inputs for a batch of n; and the free axes.
MODELS = {
    "char_rnn": (lambda v: v.model, lambda n: [tokens(n, n + 2)], 1),
    "cora_gcn": (lambda v: v.model, graph, None),
    "dihedral": (lambda v: v.each, lambda n: [normal(n, 4, 3).astype(float)], None),
    "gpt": (lambda v: v.model, lambda n: [tokens(n, min(n + 1, 6))], 1),
    "image_classifier": (classifier, lambda n: [normal(n, 8, 8, 3)], None),
    "inverse_heat": (
        lambda v: v.simulate,
        lambda n: [0.05 + normal(41, seed=n) ** 2 / 50],
        {"conductivity": {0: None}},
    ),
    "mnist_conv": (lambda v: v.model, digits, None),
    "mnist_dcgan": (
        lambda v: flux.Parallel(
            lambda *both: both, v.generator, flux.Chain(v.generator, v.discriminator)
        ),
        lambda n: [normal(n, 64)],
        None,
    ),
    "mnist_diffusion": (
        lambda v: v.model,
        lambda n: [*digits(n), tokens(n, below=99), tokens(n)],
        None,
    ),
    "mnist_mlp": (lambda v: v.model, digits, None),
    "mnist_vae": (vae, digits, None),
    "neural_ode": (lambda v: partial(v.solve, v.network, steps=3), lambda n: [normal(n, 2)], None),
    "pinn": (
        lambda v: v.derivative(partial(v.solution, v.network)),
        lambda n: [normal(n, 1).astype(float)],
        None,
    ),
}
FLAGS = {
    **dict.fromkeys(["char_rnn", "gpt"], ("--width", 8, "--context", 6)),
    "dihedral": ("--examples", 3),
    "image_classifier": ("--size", 8),
}


class Training(BaseException):
    pass


@pytest.fixture
def before_training(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def stop(*_, **__):
        raise Training

    def variables(name, *flags):
        script = Script(name, tmp_path, monkeypatch, capsys)
        for module in "PIL", "matplotlib", "pandas", "scipy":
            if module in script.path.read_text():
                optional(module)
        with monkeypatch.context() as patch, pytest.raises(Training) as caught:
            for step in "fit", "train", "setup", "explain":
                patch.setattr(flux, step, stop)
            script.run("--device", "cpu", *flags)
        frames = [frame for frame, _ in traceback.walk_tb(caught.tb)]
        *_, own = (frame for frame in frames if frame.f_code.co_filename == str(script.path))
        return SimpleNamespace(**own.f_globals | dict(own.f_locals))

    return variables


def test_every_script_has_a_case():
    assert {path.stem for path in ZOO.glob("*.py")} == {*MODELS, *PRETRAINED, "tabular"}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_model_at_other_sizes(name, before_training, monkeypatch):
    edges, splits = np.array([[0, 1], [1, 0]]), np.split(np.arange(6), 3)
    cora = np.ones((6, 6), np.float32), np.arange(6) % 2, edges, splits
    monkeypatch.setattr(flux.data, "cora", lambda *_, **__: cora)
    sample = np.float32(normal(130, 28, 28, 1) > 0), np.arange(130) % 10
    monkeypatch.setattr(flux.data, "mnist_sample", lambda: (sample, sample))
    model_in, inputs, dynamic = MODELS[name]
    model = trained(model_in(before_training(name, *FLAGS.get(name, ()))))
    exported = Exported(model, *inputs(2), dynamic=dynamic)
    for batch in 1, 13:
        exported.check(*inputs(batch))


@pytest.mark.slow
def test_the_model_of_a_table(before_training):
    rows = (f"{['Aix', 'Caen', 'Dax'][i % 3]},{i * 7 % 31},{i * i}.5" for i in range(60))
    Path("houses.csv").write_text("\n".join(["town,area,price", *rows]))
    v = before_training("tabular", "--data", "houses.csv", "--target", "price")
    exported = Exported(v.model, v.x[:2])
    (found,) = exported(*(v.x[name].to_numpy() for name in exported.inputs))
    assert_allclose(found, flux.predict(v.model, v.x, compile=False), 1e-4, 1e-4)
