"""Opening Keras's files: a ``.keras`` archive or folder, a ``.weights.h5`` file, or its shards."""

import io
import json
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from flux.io import hdf5
from flux.io.keys import Key
from flux.io.matching import Stored

Config = dict[str, Any]


class Contents(NamedTuple):
    arrays: dict[Key, Stored]
    names: dict[Key, str]
    """Each layer's own name, by the key of its group."""
    offsets: dict[Key, tuple[int, int]]
    """The shard and the byte at which each array begins. Keras writes its layers in order."""
    config: Config | None
    """The model's settings and graph, which only a ``.keras`` file has."""


@contextmanager
def opened(path: Path) -> Iterator[Contents]:
    with ExitStack() as stack:
        config = None
        if path.is_dir() or path.suffix.lower() == ".keras":
            config, weights = _unpacked(path)
            sources = [weights]
        else:
            sources = [stack.enter_context(shard.open("rb")) for shard in _shards(path)]
        contents = Contents({}, {}, {}, config)
        for shard, source in enumerate(sources):
            _add_members(contents, path, shard, stack.enter_context(hdf5.parsed(path, source)))
        yield contents


def _unpacked(path: Path) -> tuple[Config, BinaryIO]:
    with ExitStack() as stack:
        try:
            root = (
                path if path.is_dir() else zipfile.Path(stack.enter_context(zipfile.ZipFile(path)))
            )
            config = json.loads((root / "config.json").read_bytes())
            return config, io.BytesIO((root / "model.weights.h5").read_bytes())
        except (zipfile.BadZipFile, zlib.error, KeyError, OSError, ValueError) as error:
            if not path.exists():
                raise
            raise ValueError(
                f"{path} is damaged, or is not what Keras 3's model.save writes ({error}). Save it "
                "again with Keras 3."
            ) from None


def _shards(path: Path) -> list[Path]:
    if path.suffix.lower() != ".json":
        return [path]
    try:
        listed = json.loads(path.read_bytes())["weight_map"].values()
        return [path.with_name(name) for name in sorted({*np.hstack([*listed]).tolist()})]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not an index with a weight_map of shards. ({error})") from None


def _add_members(contents: Contents, path: Path, shard: int, file: Any) -> None:
    if "format" in file.attrs:
        raise ValueError(f"{path} is flux's own checkpoint. Load it with no layout.")
    if "model_weights" in file or "layer_names" in file.attrs:
        raise ValueError(
            f"{path} is in the HDF5 format of Keras 2. Load it in Keras 3, and save it again with "
            "model.save('model.keras')."
        )

    def add(key: Key, member: Any) -> None:
        key = tuple(part for name in key for part in name.split("\\"))  # as saved on Windows
        if hasattr(member, "dtype"):
            contents.arrays[key] = _stored(member)
            contents.offsets[key] = shard, member.id.get_offset() or 0
        elif key[-1:] == ("vars",):
            contents.names[key[:-1]] = str(member.attrs.get("name", ""))

    hdf5.visit(path, file, add)


def _stored(dataset: Any) -> Stored:
    if dataset.attrs.get("dtype") != "bfloat16":
        return Stored(dataset.shape, dataset.dtype, lambda: hdf5.contents(dataset))

    def widened() -> Any:  # a bfloat16 is the upper half of a float32
        return (hdf5.contents(dataset).view("<u2").astype(np.uint32) << 16).view(np.float32)

    return Stored(dataset.shape, np.dtype(np.float32), widened)
