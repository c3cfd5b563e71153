"""Reads IDX files of bytes: a magic number, big-endian sizes, then the values."""

import math
import struct
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

GZIP_MAGIC = b"\x1f\x8b"
UNSIGNED_BYTE = 0x08


def read_idx(file: Path, item_shape: tuple[int, ...] = ()) -> NDArray[np.uint8]:
    """Read a plain or gzipped file as a read-only array of shape ``(N, *item_shape)``."""
    try:
        return _parse(unpack(file.read_bytes()), item_shape)
    except ValueError as problem:
        raise damaged(file, str(problem)) from None


def unpack(content: bytes) -> bytes:
    """Undo gzip, if any. Suffixes can't be trusted: browsers unpack files and keep the name."""
    import gzip
    import zlib

    try:
        return gzip.decompress(content) if content.startswith(GZIP_MAGIC) else content
    except EOFError:
        raise ValueError("its gzip stream is cut short") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"its gzip stream is corrupt ({error})") from None


def damaged(file: Path, problem: str) -> ValueError:
    return ValueError(f"{file} is damaged: {problem}. Delete it and download it again.")


def _parse(content: bytes, item_shape: tuple[int, ...]) -> NDArray[np.uint8]:
    ndim = 1 + len(item_shape)
    magic = bytes([0, 0, UNSIGNED_BYTE, ndim])
    header = struct.Struct(f">4x{ndim}I")
    if not content:
        raise ValueError("it is empty")
    if not magic.startswith(content[:4]):
        raise ValueError(_explain_magic(content, magic))
    if len(content) < header.size:
        raise ValueError("it is cut short inside its header")

    shape = header.unpack_from(content)
    if shape[1:] != item_shape:
        raise ValueError(f"its items have shape {shape[1:]}, not {item_shape}")
    found, promised = len(content) - header.size, math.prod(shape)
    if found != promised:
        problem = "is cut short" if found < promised else "has trailing bytes"
        raise ValueError(f"it {problem} ({found:,} values where its header promises {promised:,})")
    return np.frombuffer(content, np.uint8, offset=header.size).reshape(shape)


def _explain_magic(content: bytes, magic: bytes) -> str:
    start = content[:512].lower()
    if b"<html" in start or b"<!doctype html" in start:
        return "it is an HTML page, not IDX data"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, not IDX data"
    return f"its magic number is 0x{content[:4].hex()}, not 0x{magic.hex()}"
