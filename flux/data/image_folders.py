"""A folder of images, with a subfolder for each class, as a data set."""

import copy
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from flux.data.image_files import pillow_formats, read_image
from flux.data.observations import Rows, View, observation
from flux.errors import require_count
from flux.system.cores import thread_count
from flux.system.notices import notify
from flux.tree.leaves import Array, Tree

_SUFFIXES = "avif bmp gif heic heif jfif jp2 jpe jpeg jpg pbm pgm png pnm ppm tga tif tiff webp"
SUFFIXES = frozenset(f".{suffix}" for suffix in _SUFFIXES.split())
_SYSTEM_FILES = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini"}
_SPLIT = re.compile(r"(?<![a-z])(train(ing)?|val(id(ation)?)?|test(ing)?)(_?set)?(?![a-z])", re.I)
_PIXELS_PER_THREAD = 20_000
"""Pillow lets go of the GIL only to work on pixels, so for small images more threads are slower."""


def image_folder(
    path: str | os.PathLike[str],
    size: int | tuple[int, int],
    *,
    grey: bool = False,
    crop: bool = False,
    classes: Iterable[str] | None = None,
) -> "ImageFolder":
    """Return the ``(image, label)`` pairs of a folder that has a subfolder for each class.

    An image is read only when it is asked for. It is float32 from 0 to 1, of shape ``(height,
    width, 3)``, or with one channel if ``grey``. It is stretched to ``size``, which is a side or
    ``(height, width)``; with ``crop`` it keeps its proportions and loses its edges instead.

    A label is a position in ``.classes``, which are the subfolders' names in sorted order unless
    ``classes`` lists them. A folder with no subfolders gives images without labels.
    """
    pillow_formats()
    root, shape = Path(path).expanduser().absolute(), (*_sides(size), 1 if grey else 3)
    found = _by_class(root)
    if not (files := [file for files in found.values() for file in files]):
        raise ValueError(
            f"{root} holds no images. It needs a subfolder for each class, as in cat/1.jpg, with "
            f"files that end in {', '.join(sorted(SUFFIXES))}."
        )
    if classes is None and "" not in found:
        _require_classes(root, found)
    folder = ImageFolder(root, np.array(files, object), shape, bool(crop))
    if "" not in found:
        folder.classes = list(found)
        folder.labels = np.repeat(np.arange(len(found)), [len(each) for each in found.values()])
    return folder if classes is None else folder.numbered_by(classes)


class ImageFolder(View):
    """What ``image_folder`` returns, and what ``splitobs`` makes of that."""

    data = None
    classes: list[str]
    """The name of each label."""
    labels: Array = None
    """The label of each image."""

    def __init__(self, root: Path, files: Array, shape: tuple[int, ...], crop: bool) -> None:
        self._root, self._files, self._shape, self._crop = root, files, shape, crop
        self.classes = []

    @property
    def paths(self) -> list[Path]:
        """The file of each image."""
        return [self._root / file for file in self._files]

    @property
    def images(self) -> "ImageFolder":
        """The same images without their labels."""
        return ImageFolder(self._root, self._files, self._shape, self._crop)

    def __len__(self) -> int:
        return len(self._files)

    def __repr__(self) -> str:
        return f"<{len(self)} images of {len(self.classes) or 'no'} classes in {self._root}>"

    def strata(self) -> Array:
        return self.labels

    def subset(self, rows: Array) -> Self:
        part = copy.copy(self)
        part._files = self._files[rows]
        part.labels = None if self.labels is None else self.labels[rows]
        return part

    def numbered_by(self, classes: Iterable[str]) -> Self:
        """Return the same images, with labels that are positions in ``classes``."""
        names = [] if isinstance(classes, str) else [_tidy(str(name)) for name in classes]
        places = {name: i for i, name in enumerate(names)}
        if not names or len(places) < len(names):
            raise ValueError(f"classes must list distinct names but is {classes!r}.")
        if self.labels is None:
            raise ValueError(f"{self._root} has no subfolders, so its images have no classes.")
        if unknown := [name for name in self.classes_present() if name not in places]:
            raise ValueError(
                f"{self._root} has images of {unknown}, which are not among the classes {names}. "
                "Rename those subfolders, or move them out. To use its own numbers all the same, "
                "pass (folder.images, folder.labels)."
            )
        twin = copy.copy(self)
        twin.classes = names
        twin.labels = np.array([places.get(name, -1) for name in self.classes])[self.labels]
        return twin

    def classes_present(self) -> list[str]:
        """Return the classes that have images here."""
        return [self.classes[label] for label in np.unique(self.labels)]

    def _observation(self, i: int) -> Tree:
        return observation(self._batch(slice(i, i + 1)), 0)

    def _batch(self, rows: Rows) -> Tree:
        files = self._files[rows]
        images = np.empty((len(files), *self._shape), np.float32)

        def read(i: int) -> int:
            return read_image(f"{self._root}{os.sep}{files[i]}", images[i], self._crop)

        if len(files):
            threads = min(thread_count(), len(files), 1 + read(0) // _PIXELS_PER_THREAD)
            _for_each(read, range(1, len(files)), threads)
        return images if self.labels is None else (images, self.labels[rows].copy())


def _for_each(f: Callable[[int], Any], numbers: range, threads: int) -> None:
    """Call ``f`` on this thread and on others. An error, or Ctrl-C, stops them all."""
    from concurrent.futures import ThreadPoolExecutor

    waiting = iter(numbers)

    def work() -> None:
        try:
            for number in waiting:
                f(number)
        finally:
            list(waiting)

    with ThreadPoolExecutor(threads, "flux-images") as pool:
        others = [pool.submit(work) for _ in range(threads - 1)]
        work()
        for other in others:
            other.result()


def _sides(size: Any) -> list[int]:
    sides = list(size) if np.ndim(size) else [size, size]
    if len(sides) != 2 or not all(isinstance(side, int | np.integer) for side in sides):
        raise TypeError(
            f"size must be an integer or (height, width) but is {size!r}. "
            "For one channel, pass grey=True."
        )
    return [require_count("size", side) for side in sides]


def _by_class(root: Path) -> dict[str, list[str]]:
    """Return the files of each class, relative to ``root``. With no classes, all are under ""."""
    entries = _visible(root)
    loose = [entry.name for entry in entries if _is_image(entry)]
    found: dict[str, list[str]] = {}
    for entry in filter(os.DirEntry.is_dir, entries):
        files = list(_images_under(entry, entry.name, [root.resolve()]))
        if files or not _visible(entry.path):  # an empty folder keeps its class's number
            found.setdefault(_tidy(entry.name), []).extend(files)
        else:
            notify(f"{entry.path} holds files but no images, so it is not a class.")
    if not any(found.values()):
        return {"": loose}
    if loose:
        notify(f"{len(loose)} image(s) in {root}, such as {loose[0]}, are in no class's subfolder.")
    return dict(sorted(found.items()))


def _require_classes(root: Path, found: dict[str, list[str]]) -> None:
    """Refuse the folder above the one that was meant, whose subfolders would pass for classes."""
    inner = {
        name: sorted({Path(file).parts[1] for file in files if file.count(os.sep) > 1})
        for name, files in found.items()
        if files
    }
    splits = [name for name in inner if (_SPLIT.search if inner[name] else _SPLIT.fullmatch)(name)]
    [(first, within), *others] = inner.items()
    if len(splits) > 1:
        problem = f"The subfolders of {root}, {splits}, are parts of a data set and not its classes"
        meant = root / splits[-1]
    elif not others and len(within) > (0 if splits else 1):
        problem = f"{root} has only the subfolder {first!r}, so all its images would be one class"
        meant = root / first
    else:
        return
    raise ValueError(f"{problem}. Pass a folder such as {meant}, or list the classes in classes=.")


def _images_under(folder: "os.DirEntry[str]", name: str, above: Sequence[Path]) -> Iterator[str]:
    if (real := Path(folder).resolve()) in above:  # a link that leads in a circle
        return
    for entry in _visible(folder.path):
        if entry.is_dir():
            yield from _images_under(entry, f"{name}{os.sep}{entry.name}", [*above, real])
        elif _is_image(entry):
            yield f"{name}{os.sep}{entry.name}"


def _visible(folder: str | Path) -> "list[os.DirEntry[str]]":
    with os.scandir(folder) as entries:
        shown = [e for e in entries if not e.name.startswith(".") and e.name not in _SYSTEM_FILES]
    return sorted(shown, key=lambda entry: entry.name)


def _is_image(entry: "os.DirEntry[str]") -> bool:
    return entry.name[entry.name.rfind(".") :].lower() in SUFFIXES and not entry.is_dir()


def _tidy(name: str) -> str:
    """macOS and other systems spell an accent differently, and would sort it differently."""
    return unicodedata.normalize("NFC", name)
