"""``save`` and ``load``. h5py is imported on first use, not with flux."""

import json
import os
import re
from contextlib import ExitStack
from pathlib import Path

from flux.data.columns import columns_of
from flux.io import migrations, safetensors, shards
from flux.io.keys import Place, array_places, dotted, refuse_sealed_arrays
from flux.io.matching import Loading
from flux.io.sizing import sized_by
from flux.io.state_dicts import is_torch, named, stage_columns, stage_named
from flux.layers.lora import part_to_load
from flux.optim.states import OptimiserState, require_state
from flux.system.atomic import replacing
from flux.tree.leaves import Tree
from flux.tree.unreachable_layers import refuse_hidden_layers

Where = str | os.PathLike[str]

_COLUMNS = ("columns",)
_OTHER_FORMATS = re.compile(
    r"\.(onnx|ort|keras|pb|pbtxt|tf|tflite|pt|pth|pt2|pte|ptl|torchscript|t7|bin|ckpt|gguf|ggml"
    r"|mlmodel|mlpackage|engine|trt|caffemodel|params|pdparams|msgpack|flax|eqx|bson|jld2?|jls"
    r"|npy|npz|pkl|pickle|dill|joblib|skops|mat|rds|zarr|parquet|json|ya?ml|toml|xml|csv|txt"
    r"|zip|7z|tar|tgz|gz|bz2|xz|zst)",
    re.IGNORECASE,
)


def save(path: Where, model: Tree, opt: OptimiserState | None = None, layout: str = "flux") -> None:
    """Write the parameters and buffers of ``model``, and with ``opt`` all that resuming needs.

    The file is HDF5, and replaces any earlier one atomically. A ``path`` that ends in
    ``.safetensors`` gets that format instead, which holds weights alone, and may hold them in
    PyTorch's names and layouts with ``layout="torch"``.
    """
    path = _as_path("save", path)
    refuse_other_formats(path)
    _check_options(path, safetensors.is_named_by(path), opt, layout)
    refuse_hidden_layers(model)
    refuse_sealed_arrays(model)
    places = {("model", *key): place for key, place in array_places(model).items()}
    if all(place.content is None for place in places.values()):
        raise ValueError(f"This {type(model).__name__} holds no arrays to save.")
    columns = columns_of(model)
    if safetensors.is_named_by(path):
        with replacing(path) as file:
            safetensors.write(file, lambda: named(model, layout), layout, columns)
        return

    from flux.io import hdf5, training_state

    others = training_state.entries(model, opt)
    others |= {_COLUMNS: hdf5.as_json(columns)} if columns else {}
    places |= {key: Place(key, dotted(key), array) for key, array in others.items()}
    with replacing(path) as file:
        hdf5.write(file, places, migrations.lowest_version(model, opt))


def refuse_other_formats(path: Path) -> None:
    if _OTHER_FORMATS.fullmatch(path.suffix):
        raise ValueError(
            f"flux does not write {path.suffix} files, so nothing was saved. Name it "
            f"{path.stem}.h5, or {path.stem}.safetensors, which PyTorch reads if you save it with "
            "layout='torch'."
        )


def load(
    path: Where,
    model: Tree,
    opt: OptimiserState | None = None,
    strict: bool = True,
    layout: str | None = None,
) -> Tree:
    """Fill ``model`` in place from a file of ``save``'s, or a safetensors file, and return it.

    With ``opt``, that is filled too, and so is the random state, so that training goes on as if
    it had never stopped. A file holds arrays only, and no code is ever run. All of it is checked
    before anything changes. ``strict=False`` loads what matches, and warns of the rest. Sharded
    safetensors are named by their folder or their index. ``layout="keras"`` reads Keras 3's
    ``.keras`` and ``.weights.h5`` files. A file of ``flux.adapters`` fills just those.
    """
    path = _as_path("load", path)
    loading = Loading(model, str(path), strict)
    if layout == "keras" or (layout is None and path.suffix.lower() == ".keras"):
        from flux.io.keras.staging import stage

        _check_options(path, True, opt, None)
        stage(loading, path, model)
    elif safetensors.is_named_by(path) or shards.is_named_by(path):
        _check_options(path, True, opt, layout)
        _stage_safetensors(loading, path, model, layout)
    else:
        _check_options(path, False, opt, layout)
        _stage_checkpoint(loading, path, model, opt)
    loading.commit()
    return model


def _stage_safetensors(loading: Loading, path: Path, model: Tree, layout: str | None) -> None:
    with safetensors.opened(path, layout) as (stored, metadata), sized_by(model, stored):
        model = part_to_load(model, stored, loading.source)
        if metadata in ({"format": "flux"}, {"format": "pt"}):  # with no checksums
            migrations.expect_version_1(loading, model, is_ours=metadata["format"] == "flux")
        stage_named(loading, model, stored, layout or "flux")
        stage_columns(loading, model, lambda: json.loads(metadata.get(safetensors.COLUMNS, "{}")))


def _stage_checkpoint(
    loading: Loading, path: Path, model: Tree, opt: OptimiserState | None
) -> None:
    from flux.io import hdf5, training_state

    with hdf5.opened(path) as (stored, version), ExitStack() as stack:
        weights = {key[1:]: entry for key, entry in stored.items() if key[0] == "model"}
        by_name = {dotted(key): entry for key, entry in weights.items()}
        stack.enter_context(sized_by(model, by_name))
        if opt is None:
            model = part_to_load(model, by_name, loading.source)
        if version == 1:
            migrations.expect_version_1(loading, model)
        wanted = array_places(model)
        readers = loading.match(wanted, weights)
        loading.settle(readers)
        noted = stored.get(_COLUMNS)
        stage_columns(loading, model, lambda: hdf5.from_json(noted) if noted else {})
        if opt is not None:
            training_state.stage(loading, model, opt, stored, readers, version)
        loading.settle(readers)
        loading.write_all(wanted, readers)


def _as_path(name: str, path: Where) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"The path comes first: flux.{name}(path, model), not a {type(path).__name__}."
        )
    return Path(path).expanduser()


def _check_options(
    path: Path, is_tensors: bool, opt: OptimiserState | None, layout: str | None
) -> None:
    if opt is not None:
        require_state(opt)
    if is_tensors and opt is not None:
        raise ValueError(f"{path.name} holds weights alone. For opt too, name an .h5 file.")
    if is_torch(layout) and not is_tensors:
        raise ValueError(
            f"layout={layout!r} is for .safetensors files, not {path.name}. For a state_dict from "
            f"torch.load, use flux.loadmodel(model, state_dict, layout={layout!r})."
        )
