"""Decoding one image file, in whichever form it was saved."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from flux.tree.leaves import Array

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF", "HEIF", "TGA")
"""Pillow goes by a file's content, and for some other formats it would start another program."""

_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
"""What makes an image of each EXIF orientation upright."""


@functools.cache
def pillow_formats() -> list[str]:
    try:
        from PIL import Image
    except ImportError:
        raise ImportError("Reading images needs Pillow: pip install pillow") from None
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def read_image(path: str, out: Array, crop: bool) -> int:
    """Fill ``out``, of shape ``(height, width, 1 or 3)``, with numbers from 0 to 1.

    Return the pixels of the file and of ``out`` together, as a measure of the work.
    """
    from PIL import Image, UnidentifiedImageError

    height, width, channels = out.shape
    try:
        # Given a path, Pillow would map a raw TIFF into memory, and scramble one that is turned.
        with Path(path).open("rb") as file, Image.open(file, formats=pillow_formats()) as image:
            work = image.height * image.width + height * width
            pixels, white = _decoded(image, height, width, channels, crop)
    except MemoryError:
        raise
    except Exception as error:  # a damaged file makes Pillow raise errors of many kinds
        is_heic = path.lower().endswith((".heic", ".heif"))
        fix = "Convert it to JPEG" if is_heic else "Remove or replace it"
        cause = "no known format" if isinstance(error, UnidentifiedImageError) else error
        raise ValueError(f"{path} is not a readable image ({cause}). {fix}.") from error
    np.divide(np.atleast_3d(pixels), np.float32(white), out=out)
    return int(work)


def _upright(image: Any) -> Any:
    """Pillow's ``exif_transpose`` also writes the other tags anew, and fails on many cameras'."""
    from PIL import ExifTags, Image

    image.load()  # which turns a TIFF, and drops its tag
    try:
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation))
    except SyntaxError:  # the tags are garbled, but the picture is whole
        return image
    return image.transpose(Image.Transpose[turn]) if turn else image


def _decoded(image: Any, height: int, width: int, channels: int, crop: bool) -> tuple[Array, int]:
    """Return the pixels, upright and at this size, and the value that stands for white."""
    from PIL import Image, ImageOps

    # A JPEG can be decoded at a half, a quarter or an eighth of its size, with far less work.
    image.draft(None, (max(height, width),) * 2)  # it may yet be turned
    image = _upright(image)
    if image.mode.startswith(("I", "F")):  # which convert would clip to 255
        white = 1 if image.mode == "F" else 65535
        values = np.asarray(image, np.float32)
        if not 0 <= (low := values.min()) <= (high := values.max()) <= white:
            raise ValueError(f"its values run from {low:g} to {high:g}, not within 0 to {white}")
        image = Image.fromarray(values)
    else:
        white, mode = 255, "RGB" if channels == 3 else "L"
        if image.has_transparency_data:
            paper = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        if image.mode not in (mode, "L"):
            image = image.convert("RGB").convert(mode)
    resize = ImageOps.fit if crop else Image.Image.resize
    return np.asarray(resize(image, (width, height), Image.Resampling.BILINEAR)), white
