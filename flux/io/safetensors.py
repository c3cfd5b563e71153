"""Named arrays as safetensors: the length of a JSON header, that header, and the arrays' bytes.

The ``safetensors`` package would hold a whole file in memory, and its NumPy side lacks bfloat16.
"""

import json
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from flux.core.foreign import is_scipy_sparse
from flux.dtypes import is_bfloat16
from flux.io import shards
from flux.io.arrays import cast, checksum, plain, slabs, widened_bits
from flux.io.keys import Place, unmasked
from flux.io.matching import Damaged, Stored
from flux.tree.leaves import Array, Shape

_DTYPES = {"BOOL": "?", "C64": "<c8", "F16": "<f2", "F32": "<f4", "F64": "<f8"} | {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)
}
_CODES = {np.dtype(dtype).name: code for code, dtype in _DTYPES.items()}
_METADATA, _SUMS, COLUMNS = "__metadata__", "flux_crc32", "flux_columns"
_MOST_HEADER_BYTES = 10**8
_SLAB_SIZE = 2**16
"""Numbers in a slab, which can then be transposed within the processor's cache."""


def is_named_by(path: Path) -> bool:
    return path.suffix.lower() == shards.SUFFIX


def write(
    file: BinaryIO, places: Callable[[], Iterable[tuple[str, Place]]], layout: str, columns: Any
) -> None:
    """``places`` is called twice, so that only one array at a time is fetched or converted."""
    forms = {name: _form(place) for name, place in places() if place.content is not None}
    header: dict[str, Any] = {}
    end = 0
    for name in sorted(forms, key=lambda name: -forms[name][1].itemsize):  # which aligns them all
        code, dtype, shape = forms[name]
        offsets = [end, end := end + math.prod(shape) * dtype.itemsize]
        header[name] = {"dtype": code, "shape": shape, "data_offsets": offsets}
    sums = dict.fromkeys(header, 2**32 - 1)

    def text() -> bytes:
        origin = {"format": "flux" if layout == "flux" else "pt", _SUMS: json.dumps(sums)}
        origin |= {COLUMNS: json.dumps(columns)} if columns else {}
        return json.dumps({_METADATA: origin, **header}).encode()

    length = math.ceil(len(text()) / 8) * 8
    for name, place in (each for each in places() if each[0] in forms):
        file.seek(8 + length + header[name]["data_offsets"][0])
        sums[name] = 0
        for _, slab in slabs(unmasked(place), forms[name][1]):
            file.write(slab.reshape(-1).view(np.uint8))
            sums[name] = checksum(slab, sums[name])
    file.seek(0)
    file.write(length.to_bytes(8, "little") + text().ljust(length))


def _form(place: Place) -> tuple[str, np.dtype[Any], tuple[int, ...]]:
    array = unmasked(place)
    dtype = plain(array.dtype)
    if is_scipy_sparse(array) or dtype.name not in _CODES:
        what = "is sparse" if is_scipy_sparse(array) else f"holds {dtype}"
        raise TypeError(f"{place.path} {what}, which safetensors cannot store. Use an .h5 file.")
    if array.dtype.name == "bfloat16":
        return "BF16", array.dtype, array.shape
    return _CODES[dtype.name], dtype.newbyteorder("<"), array.shape


class Tensor(NamedTuple):
    """An array in an open file."""

    file: BinaryIO
    lock: threading.Lock
    """Of the file's position, so that threads may read its arrays at once."""
    start: int
    code: str
    shape: Shape
    saved_sum: int | None

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of the array which ``read`` returns."""
        return np.dtype(_DTYPES.get(self.code, "f4"))

    def read(self) -> Array:
        (whole,) = self._parts([self.shape], self.dtype)
        return whole

    def slabs(self, dtype: np.dtype[Any]) -> Iterator[Array]:
        """Yield a few rows at a time, as ``dtype``."""
        length, *row = self.shape
        step = max(1, _SLAB_SIZE // max(1, math.prod(row)))
        shapes = [(min(step, length - start), *row) for start in range(0, length, step)]
        return self._parts(shapes, dtype)

    def _parts(self, shapes: list[Shape], dtype: np.dtype[Any]) -> Iterator[Array]:
        position, found_sum = self.start, 0
        for shape in shapes:
            part = np.empty(shape, _DTYPES.get(self.code, "<u2"))
            with self.lock:
                self.file.seek(position)
                count = self.file.readinto(part.reshape(-1).view(np.uint8))  # type: ignore[attr-defined]
            if count != part.nbytes:
                raise Damaged("it was cut short while it was being read. Nothing was loaded.")
            position += part.nbytes
            if self.saved_sum is not None:
                found_sum = checksum(part, found_sum)
            if self.code == "BF16" and is_bfloat16(dtype):
                part = part.view(dtype)
            elif self.code == "BF16":
                part = widened_bits(part)
            yield cast(part, dtype)
        if self.saved_sum not in (None, found_sum):
            raise Damaged("its checksum does not match. Nothing was loaded.")


@contextmanager
def opened(path: Path, layout: str | None) -> Iterator[tuple[dict[str, Stored], dict[str, Any]]]:
    """As ``tensors_in``, in the form that a load matches with a model."""
    with tensors_in(path, layout) as (tensors, metadata):
        stored = {id(each): Stored(each.shape, each.dtype, each.read) for each in tensors.values()}
        yield {name: stored[id(each)] for name, each in tensors.items()}, metadata


@contextmanager
def tensors_in(
    path: Path, layout: str | None
) -> Iterator[tuple[dict[str, Tensor], dict[str, Any]]]:
    """List the arrays of a file, or of an index's or a folder's shards, and give the metadata."""
    stored: dict[str, Tensor] = {}
    files, metadata = shards.files_of(path)
    with ExitStack() as stack:
        for shard, names in files.items():
            entries, notes = _listed(shard, stack.enter_context(shard.open("rb")))
            _check_layout(shard, notes.get("format"), layout)
            if missing := [name for name in names or () if name not in entries]:
                raise ValueError(f"{shard} lacks {missing[0]!r}, which its index promises.")
            stored |= {name: entries[name] for name in names or entries}
            metadata |= notes
        # save_model stores a tied array once, and notes that name under each of the others.
        ties = {name: stored.get(str(kept)) for name, kept in metadata.items()}
        yield {name: entry for name, entry in ties.items() if entry} | stored, metadata


def _check_layout(path: Path, origin: Any, layout: str | None) -> None:
    """A square weight would fit in the wrong layout too, transposed."""
    known = {"flux": "flux", "pt": "torch"}.get(str(origin))
    if known is None and layout is None:
        raise ValueError(f"{path} does not say whose it is. Pass layout='torch' or layout='flux'.")
    if known is not None and (known == "flux") != (layout in (None, "flux")):
        raise ValueError(f"{path} is in the {known} layout. Load it with layout={known!r}.")


def _listed(path: Path, file: BinaryIO) -> tuple[dict[str, Tensor], dict[str, Any]]:
    size, start = os.fstat(file.fileno()).st_size, file.read(8)
    length, lock = int.from_bytes(start, "little"), threading.Lock()
    if start == b"version ":
        raise ValueError(f"{path} is a Git LFS pointer. Fetch the weights with: git lfs pull")
    try:
        if length > min(size - 8, _MOST_HEADER_BYTES):
            raise ValueError("it has no whole header")
        header = dict(json.loads(file.read(length)))
        metadata = dict(header.pop(_METADATA, None) or {})
        sums, end, entries = dict(json.loads(metadata.get(_SUMS, "{}"))), 0, {}
        for name, tensor in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            code, shape = tensor["dtype"], tuple(tensor["shape"])
            if (dtype := "<u2" if code == "BF16" else _DTYPES.get(code)) is None:
                raise NotImplementedError(f"{name!r} as {code}")
            offsets = [end, end := end + math.prod(shape) * np.dtype(dtype).itemsize]
            if tensor["data_offsets"] != offsets or any(type(n) is not int or n < 0 for n in shape):
                raise ValueError(f"{name!r} does not fill its place")
            entries[name] = Tensor(file, lock, 8 + length + offsets[0], code, shape, sums.get(name))
        if 8 + length + end != size:
            raise ValueError(f"it has {size:,} bytes, not {8 + length + end:,}")
    except NotImplementedError as what:
        raise ValueError(
            f"{path} holds {what}, which NumPy lacks. Nothing was loaded. Use weights that are "
            "not quantised."
        ) from None
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is cut short, damaged or not a safetensors file, so nothing was loaded. "
            f"({error})"
        ) from None
    return entries, metadata
