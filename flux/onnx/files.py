"""Checking a graph with the ``onnx`` package, and writing it so that a failure loses nothing."""

import glob
import hashlib
import importlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from flux.loops.body import Type
from flux.onnx.graph import SMALL, Node, Subgraph
from flux.onnx.signature import unused
from flux.system.atomic import replace_file, replacing
from flux.tree.leaves import Array

OPSET = 20
_LATER_OPSETS = {"GroupNormalization": 21, "RMSNormalization": 23}
"""A file asks for a later version only if it has one of these."""
_ML, _ML_DOMAIN, _ML_OPSET = {"LabelEncoder"}, "ai.onnx.ml", 2

MOST_BYTES = 2**31 - 2**26
"""Protocol buffers stop at 2 GiB. With more weights than this, they get a file of their own."""
_DIGITS = 16
_ALIGNMENT = 2**16  # so that a runtime can map them, on any system


def import_onnx() -> Any:
    try:
        return importlib.import_module("onnx")
    except ImportError:
        raise ImportError("export_onnx needs a package: pip install 'flux-nn[onnx]'") from None


def write(path: Path, graph: Subgraph, constants: dict[str, Array]) -> None:
    onnx = import_onnx()
    weights = {name: x for name, x in constants.items() if x.size > SMALL}
    model = _checked_model(onnx, graph, constants, weights)
    earlier = _files_of_weights(path)
    try:
        if sum(x.nbytes for x in weights.values()) <= MOST_BYTES:
            stored = (onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
            model.graph.initializer.extend(stored)
            current = set()
        else:
            current = {_write_apart(onnx, path, weights, model.graph.initializer)}
        replace_file(path, model.SerializeToString())
    except OSError:
        _delete(_files_of_weights(path) - earlier)
        raise
    _delete(earlier - current)


def _files_of_weights(path: Path) -> set[Path]:
    return set(path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * _DIGITS}.data"))


def _delete(files: set[Path]) -> None:
    for file in files:
        with suppress(OSError):
            file.unlink()


def _checked_model(
    onnx: Any, graph: Subgraph, constants: dict[str, Array], weights: dict[str, Array]
) -> Any:
    """Return the model without its ``weights``, which the checker would copy."""
    inputs = graph.inputs | {name: Type.of(x) for name, x in weights.items()}
    proto = _graph(onnx, graph._replace(inputs=inputs), "flux", labels=set())
    small = (
        onnx.numpy_helper.from_array(x, name)
        for name, x in constants.items()
        if name not in weights
    )
    proto.initializer.extend(small)
    version = max(_LATER_OPSETS.get(node.operator, OPSET) for node in _all_nodes(graph))
    opsets = [onnx.helper.make_opsetid("", version)]
    if any(node.operator in _ML for node in _all_nodes(graph)):
        opsets.append(onnx.helper.make_opsetid(_ML_DOMAIN, _ML_OPSET))
    model = onnx.helper.make_model_gen_version(proto, opset_imports=opsets, producer_name="flux")
    onnx.checker.check_model(model, full_check=True)
    del model.graph.input[len(graph.inputs) :]
    return model


def _write_apart(onnx: Any, path: Path, weights: dict[str, Array], stored: Any) -> Path:
    """Name the file after its content, so that an old model keeps its own until it is replaced."""
    digest = hashlib.sha256()
    for x in weights.values():
        digest.update(_bytes_of(x))
    data = path.with_name(f"{path.name}.{digest.hexdigest()[:_DIGITS]}.data")
    with replacing(data) as file:
        for name, x in weights.items():
            file.write(bytes(-file.tell() % _ALIGNMENT))
            tensor = stored.add(name=name, dims=x.shape, data_type=_element_type(onnx, x.dtype))
            tensor.data_location = tensor.EXTERNAL
            for key, value in (
                ("location", data.name),
                ("offset", file.tell()),
                ("length", x.nbytes),
            ):
                tensor.external_data.add(key=key, value=str(value))
            file.write(_bytes_of(x))
    return data


def _bytes_of(x: Array) -> memoryview:
    return np.ascontiguousarray(x).reshape(-1).view(np.uint8).data


def _all_nodes(graph: Subgraph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        if body := node.attributes.get("body"):
            yield from _all_nodes(body)


def _element_type(onnx: Any, dtype: np.dtype[Any]) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(dtype)  # type: ignore[no-any-return]


def _graph(onnx: Any, graph: Subgraph, name: str, labels: set[str]) -> Any:
    def declared(name: str, kind: Type) -> Any:
        shape = [n if isinstance(n, int | str) else None for n in kind.shape]
        return onnx.helper.make_tensor_value_info(name, _element_type(onnx, kind.dtype), shape)

    def attribute(node: Node, value: Any) -> Any:
        if isinstance(value, Subgraph):
            return _graph(onnx, value, f"{node.outputs[0]}_body", labels)
        return _element_type(onnx, value) if isinstance(value, np.dtype) else value

    nodes = []
    for node in graph.nodes:
        labels.add(label := unused(node.label, labels) if node.label else node.outputs[0])
        settings = {key: attribute(node, value) for key, value in node.attributes.items()}
        settings |= {"domain": _ML_DOMAIN} if node.operator in _ML else {}
        nodes.append(
            onnx.helper.make_node(node.operator, node.inputs, node.outputs, label, **settings)
        )
    inputs, outputs = (
        [declared(*pair) for pair in own.items()] for own in (graph.inputs, graph.outputs)
    )
    return onnx.helper.make_graph(nodes, name, inputs, outputs)
