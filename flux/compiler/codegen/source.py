"""What every device's generator of C uses."""

import functools
import math
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from flux.core.sizes import NAME, Size, is_same

Lines = list[str]
Spell = Callable[[int], str]
"""Writes a size in C: as a constant, or as the name of an argument."""


def block(head: str, *parts: Iterable[object]) -> Lines:
    """Put braces around lines and statements."""
    return [f"{head} {{".lstrip(), *(f"    {line}" for part in parts for line in part), "}"]


def offset(indices: Iterable[str], strides: Iterable[int], spell: Spell = str) -> str:
    """Return the place of the element that has these indices."""
    pairs = zip(indices, strides, strict=True)
    terms = (i if is_same(n, 1) else f"{i} * {spell(n)}" for i, n in pairs if not is_same(n, 0))
    return " + ".join(terms) or "0"


def unravel(flat: str, sizes: dict[Any, int], c_type: str = "i64", spell: Spell = str) -> Lines:
    """Split the counter ``flat`` into an index ``iN`` for each axis N, the last the fastest."""
    lines, lengths = [], list(sizes.values())
    for place, (axis, size) in enumerate(sizes.items()):
        inner = math.prod(lengths[place + 1 :])
        index = flat + (f" / {spell(inner)}" if not is_same(inner, 1) else "")
        index += f" % {spell(size)}" if place else ""
        lines.append(f"const {c_type} i{axis} = {index};")
    return lines


def with_sizes_numbered(
    lines: Iterable[object], prefix: str, first: int = 0
) -> tuple[Lines, tuple[Any, ...]]:
    """Name the sizes in ``lines`` in order, so that like kernels have one source."""
    names: dict[str, str] = {}

    def renamed(match: re.Match[str]) -> str:
        return names.setdefault(match[0], f"{prefix}{first + len(names)}")

    text = re.sub(NAME, renamed, "\n".join(map(str, lines)))
    return text.splitlines(), tuple(map(Size.named, names))


def named(macro: str, name: str, source: str) -> str:
    """Give a function its name. Its source has only a macro there, so equal ones are built once."""
    return f"#define {macro} {name}\n{source}\n#undef {macro}\n"


def ceil_div(length: int, unit: int) -> int:
    return -(-length // unit)


def round_up(length: int, unit: int) -> int:
    return ceil_div(length, unit) * unit


@functools.cache
def template(name: str, beside: str) -> str:
    """Return the text of the file ``name``, in the folder of the module ``beside``."""
    return (Path(beside).parent / name).read_text(encoding="utf-8")
