"""Exporting a model, and comparing what ONNX Runtime then gives with what flux does."""

import tempfile
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose

import flux
from flux.loops.trees import leaves_of
from flux.tree.modes import evaluating
from support import optional


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def tokens(*shape, below=5):
    return np.random.default_rng(shape).integers(below, size=shape)


def trained(model):
    """Return the model with no weight at the 0 or 1 that would hide a mistake."""
    rng = np.random.default_rng(0)
    return flux.fmap(lambda p: p + rng.normal(0, 0.1, p.shape).astype(p.dtype), model)


class Exported:
    def __init__(self, model, *example, path=None, **options):
        onnx, runtime = optional("onnx"), optional("onnxruntime")
        self.model, settings = model, runtime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = 1, 4
        with tempfile.TemporaryDirectory() as folder:
            path = path or Path(folder) / "model.onnx"
            flux.export_onnx(path, model, *example, **options)
            onnx.checker.check_model(path, full_check=True)
            self.graph = onnx.load(path).graph
            self.session = runtime.InferenceSession(path, settings)
        self.inputs = {x.name: x.shape for x in self.session.get_inputs()}
        self.outputs = {x.name: x.shape for x in self.session.get_outputs()}
        self.operators = [node.op_type for node in self.graph.node]

    def __call__(self, *args, **kwargs):
        arrays = [x for x in leaves_of((args, kwargs), "").values() if hasattr(x, "shape")]
        return self.session.run(None, dict(zip(self.inputs, map(np.asarray, arrays), strict=True)))

    def check(self, *args, tolerance=1e-4, **kwargs):
        found = self(*args, **kwargs)
        with evaluating():
            wanted = leaves_of((self.model(*args, **kwargs),), "").values()
        for a, b in zip(found, wanted, strict=True):
            assert_allclose(a, np.asarray(flux.cpu(b)), tolerance, tolerance, strict=True)
