"""A flat mapping of arrays, as an HDF5 file with checksums. docs/saving.md gives the format."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote, unquote

import h5py
import numpy as np

from flux.core.foreign import is_scipy_sparse
from flux.dtypes import is_bfloat16
from flux.io.arrays import NUMBERS, checksum, plain, slabs, widened_bits
from flux.io.keys import Key, Place, unmasked
from flux.io.matching import Damaged, Stored
from flux.system.interrupts import uninterrupted
from flux.tree.leaves import Array

VERSION = 2
_SIGNATURE = b"\x89HDF"
_BUILT_IN_FILTERS = {h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32}
_TEXT_AND_TIMES = "USMm"
_MOST_JSON_BYTES = 2**24
_NOT_AN_ARRAY = "holds something other than numbers, strings and times"
_HDF5_ERRORS = (OSError, KeyError, RuntimeError, TypeError, UnicodeError)

# A float that HDF5 can describe by its fields, so any reader takes it, and widens it to float32.
_BFLOAT16 = h5py.h5t.IEEE_F32LE.copy()
_BFLOAT16.set_fields(15, 7, 8, 0, 7)
_BFLOAT16.set_precision(16)
_BFLOAT16.set_size(2)


def write(file: BinaryIO, places: Mapping[Key, Place], version: int) -> None:
    """Write the arrays to an empty ``file``, a slab at a time."""
    sink = _Sink(file)
    try:
        uninterrupted(_write_all, sink, places, version)
    finally:
        sink.check()


class _Sink:
    """A file that keeps its error for later, as HDF5 cannot close one whose writes have failed."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._error: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._file, name)

        def guarded(*args: Any) -> Any:
            try:
                return 0 if self._error else method(*args)
            except OSError as error:
                self._error = error.with_traceback(None)  # whose frames hold HDF5's memory
                return 0

        return guarded

    def check(self) -> None:
        if self._error:
            raise self._error


def _write_all(sink: _Sink, places: Mapping[Key, Place], version: int) -> None:
    # From version 1.8 of the format, HDF5 checksums its own structures.
    with h5py.File(sink, "w", libver=("v108", "v108")) as file:
        file.attrs.update(format=np.bytes_("flux"), version=version, writer_version=VERSION)
        written: dict[int, str] = {}
        for key, place in places.items():
            name = "/".join(map(_escaped, key))
            if place.content is None:
                file[name] = h5py.Empty("f4")
            elif (first := written.setdefault(id(place.content), name)) != name:
                file[name] = file[first]  # a tie, as a hard link
            else:
                _write_array(file, name, place)
            sink.check()


def _write_array(file: Any, name: str, place: Place) -> None:
    array, attributes = unmasked(place), {}
    if is_scipy_sparse(array):
        array, attributes = _as_records(array.tocoo()), {"sparse_shape": array.shape}
    elif array.dtype.kind in "OT" and all(isinstance(entry, str) for entry in array.flat):
        array = array.astype(object).astype(str)
    dtype = plain(array.dtype).newbyteorder("<")
    if dtype.kind in _TEXT_AND_TIMES:
        dtype = dtype if dtype.kind == "S" else h5py.opaque_dtype(dtype)
    elif dtype.kind not in NUMBERS and not attributes:
        raise TypeError(
            f"{place.path} holds {array.dtype}, but a file holds only numbers, strings and times. "
            "Keep its parts as such arrays, or use .tolist() to make it a setting."
        )
    is_short = is_bfloat16(array.dtype)
    dataset = file.create_dataset(
        name, array.shape, h5py.Datatype(_BFLOAT16.copy()) if is_short else dtype
    )
    total = 0
    for index, slab in slabs(array, dtype):
        if is_short:
            _write_bfloat16(dataset, index, slab)
        else:
            dataset[index] = slab.view(dtype)
        total = checksum(slab, total)
    dataset.attrs.update(attributes, crc32=np.uint32(total))


def _write_bfloat16(dataset: Any, index: Any, slab: Array) -> None:
    """Write the upper halves of float32 numbers. HDF5's own conversion goes bit by bit."""
    bits = np.asarray(slab.view("<u4") >> 16, "<u2")
    source = h5py.h5s.create_simple(bits.shape)
    part = dataset.id.get_space()
    if index is not ...:
        *outer, rows = index
        start = (*outer, rows.start) + (0,) * (bits.ndim - 1)
        part.select_hyperslab(start, (1,) * len(outer) + bits.shape)
    dataset.id.write(source, part, bits, _BFLOAT16)


def _read(dataset: Any) -> Array:
    if dataset.id.get_type() != _BFLOAT16:
        return np.asarray(dataset[...])
    bits = np.empty(dataset.shape, "<u2")
    dataset.id.read(h5py.h5s.ALL, h5py.h5s.ALL, bits, _BFLOAT16)
    return widened_bits(bits)


def _as_records(matrix: Any) -> Array:
    fields = [("index", "<i8", (matrix.ndim,)), ("value", matrix.dtype)]
    records = np.empty(matrix.nnz, fields)
    coordinates = getattr(matrix, "coords", None) or (matrix.row, matrix.col)
    records["index"], records["value"] = np.transpose(coordinates), matrix.data
    return records


def _as_sparse(records: Array, shape: tuple[int, ...]) -> Any:
    from scipy.sparse import coo_array

    return coo_array((records["value"].copy(), tuple(records["index"].T.copy())), shape)


@contextmanager
def opened(path: Path) -> Iterator[tuple[dict[Key, Stored], int]]:
    """List what the file holds, without reading any array, and the version its writer knew."""
    entries: dict[Key, Stored] = {}

    def add(key: Key, member: Any) -> None:
        if not key:
            _check_version(path, member)
        elif not isinstance(member, h5py.Group):
            entries[tuple(map(_unescaped, key))] = _stored(member)

    # By name, HDF5 would refuse a file that this process has open with other options.
    with path.open("rb") as raw, parsed(path, raw) as file:
        visit(path, file, add)
        yield entries, int(file.attrs.get("writer_version", file.attrs["version"]))


def parsed(path: Path, raw: BinaryIO) -> Any:
    start = raw.read(len(_SIGNATURE))
    try:
        return h5py.File(raw, "r")
    except (OSError, OverflowError, ValueError) as error:
        if start != _SIGNATURE:
            what = "is empty" if not start else "is not an HDF5 file"
            raise ValueError(
                f"{path} {what}. load reads what flux.save wrote, .safetensors files and Keras's. "
                "For PyTorch's, use flux.loadmodel(model, torch.load(path), layout='torch')."
            ) from None
        what = "cut short" if "truncated" in str(error) else "damaged"
        raise ValueError(f"{path} is {what}, so nothing was loaded. ({error})") from None


def as_json(value: Any) -> Array:
    text = json.dumps(value, default=lambda numbers: numbers.tolist())
    return np.frombuffer(text.encode(), np.uint8)


def from_json(entry: Stored, **options: Any) -> Any:
    if entry.dtype != np.uint8 or len(entry.shape or ()) != 1 or entry.shape > (_MOST_JSON_BYTES,):  # type: ignore[operator]
        raise Damaged("it is not JSON text")
    try:
        return json.loads(entry.read().tobytes(), **options)
    except ValueError as error:
        raise Damaged(f"it is not JSON text ({error})") from None


class _Refusal(Exception):
    """What is wrong with a member of a file, and perhaps the fix."""


def visit(path: Path, file: Any, f: Callable[[Key, Any], None]) -> None:
    """Call ``f`` on each group and data set, the root first. Refuse any that leads elsewhere."""
    at: Key = ()
    try:
        f(at, file["/"])
        groups, seen = [(at, file["/"])], {file["/"].id}
        for key, group in groups:
            for name in list(group):
                at = (*key, name)
                if not isinstance(group.get(name, getlink=True), h5py.HardLink):
                    raise _Refusal("has an external or symbolic link, which load never follows,")
                if isinstance(member := group[name], h5py.Dataset):
                    _refuse_indirect_storage(member)
                elif not isinstance(member, h5py.Group):
                    raise _Refusal(_NOT_AN_ARRAY)
                elif member.id in seen:
                    raise _Refusal("links to one group twice")
                else:
                    seen.add(member.id)
                    groups.append((at, member))
                f(at, member)
    except (_Refusal, *_HDF5_ERRORS) as error:
        what, *fix = error.args if isinstance(error, _Refusal) else [f"is damaged ({error})"]
        where = "/".join(at)
        raise ValueError(f"{path} {what} at /{where}. Nothing was loaded.{''.join(fix)}") from None


def _check_version(path: Path, root: Any) -> None:
    name, version = root.attrs.get("format"), root.attrs.get("version")
    if not (isinstance(name, bytes) and name == b"flux" and isinstance(version, np.integer)):
        advice = "Read its arrays with h5py, and pass them to flux.loadmodel."
        if {"vars", "model_weights"} & set(root):
            advice = "It looks like Keras's, so pass layout='keras'."
        raise ValueError(f"{path} is an HDF5 file, but flux.save did not write it. {advice}")
    if version > VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this flux reads up to {VERSION}. "
            "Upgrade flux to load it."
        )


def _refuse_indirect_storage(dataset: Any) -> None:
    if dataset.external or dataset.is_virtual:
        raise _Refusal("has an external link to data, which load never follows,")
    settings = dataset.id.get_create_plist()
    for number, _, _, name in map(settings.get_filter, range(settings.get_nfilters())):
        if number not in _BUILT_IN_FILTERS:
            spelt = f"{number} ({name.decode(errors='replace') or 'unnamed'})"
            raise _Refusal(
                f"needs the HDF5 filter or plug-in {spelt}, which load never runs,",
                " Store it with gzip or with no filter, as by: h5repack -f NONE",
            )


def _stored(dataset: Any) -> Stored:
    dtype = dataset.dtype
    is_records = dtype.names == ("index", "value") and not dtype.hasobject
    if dtype.kind not in NUMBERS + _TEXT_AND_TIMES and not is_records:
        raise _Refusal(_NOT_AN_ARRAY)
    if is_records:
        shape = tuple(map(int, dataset.attrs["sparse_shape"]))
        return Stored(shape, dtype["value"], lambda: _as_sparse(_verified(dataset), shape))
    return Stored(dataset.shape, dtype, lambda: _verified(dataset))


def contents(dataset: Any) -> Array:
    with _noting_damage():
        return _read(dataset)


@contextmanager
def _noting_damage() -> Iterator[None]:
    try:
        yield
    except _HDF5_ERRORS as error:
        raise Damaged(str(error)) from None


def _verified(dataset: Any) -> Array:
    with _noting_damage():
        array, saved = contents(dataset), dataset.attrs.get("crc32")
    if not isinstance(saved, np.integer) or saved != checksum(array):
        raise Damaged("its checksum does not match. Nothing was loaded.")
    return array


def _escaped(name: str) -> str:
    """Spell any key as an HDF5 name, in which "/" separates, and "." and "" are taken."""
    return {"": "%", ".": "%2E"}.get(name) or quote(name, safe="")


def _unescaped(name: str) -> str:
    return "" if name == "%" else unquote(name)
