"""The user's line behind an operation, for an error to point at."""

import linecache
import sys
from typing import NamedTuple

from flux.errors import ExportError
from flux.tracker.debug_nans import is_library
from flux.tree.layer import Layer


class Origin(NamedTuple):
    file: str
    line: int
    layer: str
    """The built-in layer that this line led to, if any."""

    def refusal(self, reason: str) -> ExportError:
        inside = f", inside {self.layer}" if self.layer else ""
        source = linecache.getline(self.file, self.line).strip()
        place = f'  File "{self.file}", line {self.line}{inside}\n    {source}'
        return ExportError(f"{reason}\n{place.rstrip()}")


def current_origin() -> Origin:
    """Return the innermost line of the user's, among those that are running."""
    frame, layer = sys._getframe(1), ""
    while frame.f_back and is_library(frame):
        if not layer and frame.f_code.co_name == "__call__":
            caller = frame.f_locals.get("self")
            layer = type(caller).__name__ if isinstance(caller, Layer) else ""
        frame = frame.f_back
    return Origin(frame.f_code.co_filename, frame.f_lineno, layer)
