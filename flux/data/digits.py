"""MNIST's handwritten digits: where the files are found, and the arrays they become."""

import os
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from flux.data.download import fetch
from flux.data.idx import damaged, read_idx, unpack
from flux.folders import data_folders

Split = tuple[NDArray[np.float32], NDArray[np.int64]]

MIRRORS = (
    "https://ossci-datasets.s3.amazonaws.com/mnist",
    "https://storage.googleapis.com/cvdf-datasets/mnist",
)
# Sums of the unpacked bytes, which stay the same however a mirror compresses them.
SHA256 = {
    "train-images-idx3-ubyte": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    "train-labels-idx1-ubyte": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    "t10k-images-idx3-ubyte": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    "t10k-labels-idx1-ubyte": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
}
NAMES = tuple(SHA256)
SUBFOLDERS = (".", "MNIST/raw", "raw")  # The last two are torchvision's.


def mnist(
    path: str | os.PathLike[str] | None = None, download: bool = False
) -> tuple[Split, Split]:
    """Load MNIST, or a set in its format, as ``(x, labels), (x_test, labels_test)``.

    Images are float32 of shape (N, 28, 28, 1) in [0, 1]; labels are int64 of shape (N,).

    The four IDX files, gzipped or not, are read from the folder ``path``; without one, from
    ``$FLUX_DATA/mnist`` or else the user's cache. ``download=True`` fetches any that are missing
    into ``path``, or else the cache.

    Raises FileNotFoundError for absent files, ValueError for a damaged one, and
    ConnectionError when no mirror delivers.
    """
    roots = data_folders("mnist") if path is None else [Path(path).expanduser()]
    folders = [_fullest_folder(root) for root in roots]
    for folder in folders:
        if not _missing(folder):
            return _load(folder)
    if not download:
        raise _not_found(folders)
    _complete(folders[-1])
    return _load(folders[-1])


def mnist_sample() -> tuple[Split, Split]:
    """MNIST's first 10,000 training and 2,000 test images, in the form that ``mnist`` returns.

    They ship in the package, under CC BY-SA 3.0, by Yann LeCun, Corinna Cortes and
    Christopher Burges.
    """
    return mnist(Path(__file__).with_name("sample"))


def _fullest_folder(root: Path) -> Path:
    """All four files come from one folder, since other data sets use the same names."""
    return min((root / sub for sub in SUBFOLDERS), key=lambda folder: len(_missing(folder)))


def _find(folder: Path) -> dict[str, Path]:
    return {name: file for name in NAMES if (file := _find_one(folder, name))}


def _find_one(folder: Path, name: str) -> Path | None:
    stems = (name, name.replace("-idx", ".idx"))
    spellings = [stem + suffix for suffix in ("", ".gz") for stem in stems]
    homes = (".", *spellings)  # Kaggle puts each file in a folder of its own name.
    candidates = (folder / home / spelling for home in homes for spelling in spellings)
    return next(filter(Path.is_file, candidates), None)


def _missing(folder: Path) -> list[str]:
    return [name for name in NAMES if not _find_one(folder, name)]


def _not_found(folders: list[Path]) -> FileNotFoundError:
    lines = [
        "MNIST was not found. Looked in:",
        *(f"  {folder}: {_describe(folder)}" for folder in folders),
        "Pass download=True to fetch it (12 MB), or use flux.data.mnist_sample(), "
        "which needs no download.",
    ]
    return FileNotFoundError("\n".join(lines))


def _describe(folder: Path) -> str:
    if folder.is_file():
        return "this is a file; pass the folder that holds the four IDX files"
    if not folder.is_dir():
        return "no such folder"
    return "missing " + ", ".join(_missing(folder))


def _complete(folder: Path) -> None:
    """Download the files that ``folder`` lacks."""
    if folder.is_file():
        raise NotADirectoryError(f"{folder}: {_describe(folder)}")
    # MNIST's labels beside Fashion-MNIST's images would load without complaint.
    for name, file in _find(folder).items():
        try:
            _check_sum(name, file.read_bytes())
        except ValueError as problem:
            raise ValueError(
                f"{file} is damaged or from another data set: {problem}. "
                "Delete it, or download MNIST into another folder."
            ) from None
    for name in _missing(folder):
        urls = [f"{mirror}/{name}.gz" for mirror in MIRRORS]
        fetch(urls, folder / f"{name}.gz", check=partial(_check_sum, name))


def _check_sum(name: str, content: bytes) -> None:
    from hashlib import sha256

    if sha256(unpack(content)).hexdigest() != SHA256[name]:
        raise ValueError("its SHA-256 differs from MNIST's")


def _load(folder: Path) -> tuple[Split, Split]:
    images, labels, test_images, test_labels = _find(folder).values()
    return _read_split(images, labels), _read_split(test_images, test_labels)


def _read_split(image_file: Path, label_file: Path) -> Split:
    images, labels = read_idx(image_file, (28, 28)), read_idx(label_file)
    if (labels > 9).any():
        raise damaged(label_file, f"it holds the label {labels.max()}, outside 0..9")
    if len(images) != len(labels):
        raise ValueError(
            f"{image_file} holds {len(images):,} images, but {label_file} holds "
            f"{len(labels):,} labels. Delete both and download them again."
        )
    return np.divide(images[..., None], 255, dtype=np.float32), labels.astype(np.int64)
