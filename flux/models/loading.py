"""``pretrained``: from a name or a folder to a model with its weights."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flux.dtypes import bfloat16
from flux.functional.arguments import is_count
from flux.habits import knows_habits
from flux.io import safetensors
from flux.layers.precision import converted_to
from flux.models import bert, gpt2, llama, resnet, vit
from flux.models.config import Config
from flux.models.weights import Names, Weights
from flux.tree.leaves import Array


class Family(NamedTuple):
    prefix: str
    """Of the names in the body of a model that has a head."""
    configured: Callable[..., tuple[Any, Callable[[Any], Names]]]
    """Builds the model, and returns it with a function that gives the stored names of its parts."""


_FAMILIES = {
    **dict.fromkeys(["llama", "mistral", "qwen2"], Family("model.", llama.configured)),
    "gpt2": Family("transformer.", gpt2.configured),
    "bert": Family("bert.", bert.configured),
    "distilbert": Family("distilbert.", bert.configured_distilled),
    "vit": Family("vit.", vit.configured),
    "resnet": Family("resnet.", resnet.configured),
}
_TIMM = Family("", resnet.configured_by_timm)
_DTYPES = "float16", "bfloat16", "float32", "float64"
_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_PEFT = "adapter_config.json"


@knows_habits
def pretrained(
    name_or_folder: str | os.PathLike[str],
    dtype: Any = np.float32,
    classes: int | None = None,
    *,
    revision: str | None = None,
) -> Any:
    """Return a published model with its weights, from the Hugging Face hub or from a folder.

    It reads ``config.json`` and safetensors files, and never runs code or a pickle. ``classes``
    replaces the head with a new one that has so many outputs. ``revision`` is a branch, tag or
    commit on the hub. An architecture or a setting that flux lacks raises a ``ValueError``, and so
    do weights that do not fill the model exactly.
    """
    dtype = _checked_dtype(dtype)
    if classes is not None and not (is_count(classes) and classes > 0):
        raise ValueError(f"pretrained needs a positive integer for classes but got {classes!r}.")
    source, folder = os.fspath(name_or_folder), Path(name_or_folder).expanduser()
    is_local = folder.exists() or not isinstance(name_or_folder, str) or _is_path(source)
    if is_local and revision is not None:
        raise ValueError(f"revision= is for a model on the hub, but {source} is a folder.")
    if not is_local:
        folder = _downloaded(source, revision, "config.json", _PEFT)
    if (folder / _PEFT).is_file():
        raise ValueError(
            f"{source} has adapters of PEFT's, which flux does not read. Merge them into the "
            "weights with that library, or load the base model alone."
        )
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"{source} is not a model's folder, with a config.json in it.")
    config = Config.read(source, folder / "config.json")
    family = _family_of(config)
    if not is_local:  # only now, as the weights may be large. The folder's name is its commit.
        folder = _downloaded(source, folder.name, _WHOLE, _INDEX, "model*-of-*.safetensors")
    with safetensors.tensors_in(_weights_in(folder, source), "torch") as (tensors, _):
        return _loaded(family, config, Weights(source, tensors, family.prefix), dtype, classes)


def _checked_dtype(dtype: Any) -> Any:
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype)
    if name not in _DTYPES:
        names = ", ".join(map(repr, _DTYPES))
        raise ValueError(f"pretrained needs one of {names} for dtype, or NumPy's, not {name}.")
    return bfloat16() if name == "bfloat16" else np.dtype(name)


def _loaded(
    family: Family, config: Config, weights: Weights, dtype: Any, classes: int | None
) -> Any:
    def blank(*shape: int) -> Array:
        return np.zeros(shape, dtype)  # which touches no page until it is filled

    outline, names_of = family.configured(config, weights, classes, blank)
    model = converted_to(outline, dtype, copy=False)
    new = None if classes is None else model.head
    weights.fill(model, {name: x for name, x in names_of(model).items() if x is not new}, new)
    if new is not None:
        new.is_new = True  # so that lora does not freeze it
        new.weight[...] = np.random.default_rng(0).normal(0, 0.02, new.weight.shape)
    return model


def _family_of(config: Config) -> Family:
    config.require(quantization_config=None, pruned_heads=None, per_layer_config=None)
    config.require(transformers_weights=None)
    if any(name.startswith("AutoModel") for name in config.get("auto_map") or ()):
        raise config.refusal("auto_map", "It names code of the model's own, which flux never runs.")
    if "model_type" not in config and "architecture" in config:
        config.choice("architecture", resnet.TIMM_SIZES)
        return _TIMM
    if config["model_type"] not in list(_FAMILIES):
        named = "".join(f"That is {name}. " for name in config.get("architectures") or ())
        raise config.refusal("model_type", f"{named}It supports {', '.join(_FAMILIES)}.")
    return _FAMILIES[config["model_type"]]


def _is_path(name: str) -> bool:
    """A name on the hub is ``owner/model``, or just ``model``."""
    return name.startswith((".", "~", "/")) or "\\" in name or name.count("/") > 1


def _downloaded(name: str, revision: str | None, *files: str) -> Path:
    try:
        from huggingface_hub import snapshot_download
    except ImportError as error:
        raise ImportError(
            f"There is no folder {name}, and fetching it from the hub needs huggingface_hub. "
            'Install it with: pip install "flux-nn[hub]"'
        ) from error
    return Path(snapshot_download(name, revision=revision, allow_patterns=list(files)))


def _weights_in(folder: Path, source: str) -> Path:
    for name in (_WHOLE, _INDEX):
        if (folder / name).is_file():
            return folder / name
    if not any(folder.glob("*.safetensors")):
        raise FileNotFoundError(
            f"{source} has no safetensors file. flux never opens pytorch_model.bin or another "
            "pickle, which can run code. If you trust it, load it with its own library and save "
            "it again as safetensors."
        )
    return folder
