"""Named arrays as a safetensors file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from flux.io.matching import Stored
from flux.tree.leaves import Array

SUFFIX = ".safetensors"
_DTYPES = {"BOOL": "?", "C64": "<c8"} | {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "FIU" for size in (1, 2, 4, 8)
}


def encode(arrays: Mapping[str, Array], is_torch: bool) -> bytes:
    packed = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    return _library().numpy.save(packed, {"format": "pt" if is_torch else "flux"})  # type: ignore[no-any-return]


def listed(path: Path, layout: str | None) -> dict[str, Stored]:
    library = _library()
    try:
        tensors = library.deserialize(path.read_bytes())
        with library.safe_open(path, "np") as file:
            origin = (file.metadata() or {}).get("format")
    except library.SafetensorError as error:
        raise ValueError(
            f"{path} is cut short, damaged or not a safetensors file, so nothing was loaded. "
            f"({error})"
        ) from None
    # A square weight would fit in the wrong layout too, transposed.
    known = {"flux": "flux", "pt": "torch"}.get(origin or "")
    if known is None and layout is None:
        raise ValueError(f"{path} does not say whose it is. Pass layout='torch' or layout='flux'.")
    if known not in (None, layout or "flux"):
        raise ValueError(f"{path} is in the {known} layout. Load it with layout={known!r}.")
    return {name: Stored.of(_array(path, name, **tensor)) for name, tensor in tensors}


def _array(path: Path, name: str, dtype: str, shape: list[int], data: bytes) -> Array:
    if dtype == "BF16":  # the upper half of a float32
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32).reshape(shape)
    if dtype not in _DTYPES:
        raise ValueError(
            f"{path} holds {name!r} as {dtype}, which NumPy lacks. Nothing was loaded."
        )
    return np.frombuffer(data, _DTYPES[dtype]).reshape(shape)


def _library() -> Any:
    try:
        import safetensors.numpy
    except ImportError:
        raise ImportError("A .safetensors file needs a package: pip install safetensors") from None
    return safetensors
