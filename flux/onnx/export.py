"""``export_onnx``."""

import os
from pathlib import Path
from typing import Any

from flux.core.trace import exporting
from flux.devices.placement import delivered
from flux.tree.leaves import is_array
from flux.tree.modes import evaluating
from flux.tree.transaction import Trial
from flux.tree.walking import walk


def export_onnx(
    path: str | os.PathLike[str], model: Any, /, *example: Any, dynamic: Any = None, **named: Any
) -> None:
    """Write what ``model(*example, **named)`` does in test mode as an ONNX file.

    ``model`` is any function of arrays. Each array in the example becomes an input, and each in
    the result an output. The batch is free, and so are the axes in ``dynamic``: ``1``, ``(1, 2)``
    or ``{1: "time"}``, or those for each input, as in ``{"x": 1}``. ``{0: None}`` fixes the batch.

    A branch on a value, an operation that ONNX lacks, or a use of a free length that one file
    cannot follow raises an ``ExportError`` with its line, and leaves any earlier file as it was.
    """
    from flux.onnx import files, signature, translating  # they are slow to import
    from flux.onnx.sizes import generalising, probing

    if not (isinstance(path, str | os.PathLike) and callable(model)):
        raise TypeError(
            "export_onnx takes a path, a model and an example of its inputs, in that order, but "
            f"got a {type(path).__name__} and a {type(model).__name__}."
        )
    if Path(path).suffix.lower() in (".h5", ".safetensors"):
        raise ValueError(f"{path} is a name for a checkpoint, which flux.save writes. Use .onnx.")
    files.import_onnx()
    model = delivered(model, "cpu")
    inputs = signature.Inputs(model, example, named)
    token = exporting.set(True)
    try:
        with evaluating(), Trial():
            probes = probing.Probes(model, inputs, inputs.free_axes(dynamic))
            program, formulas = generalising.generalised(probes)
    finally:
        exporting.reset(token)
    names = {id(x): name for name, x, _ in [*walk(model, "model")][::-1] if is_array(x)}
    files.write(Path(path), *translating.translated(program, formulas, probes, names))
