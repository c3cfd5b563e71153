"""Making Ctrl-C wait for the end of a step."""

import sys
import threading

# The wrappers in ``signal`` convert to enums, which takes ten times as long as the calls.
from _signal import SIGINT, getsignal, signal  # type: ignore[import-not-found]
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

T = TypeVar("T")

_PRESSES_TO_LEAVE: dict[CodeType, int] = {}


def uninterrupted(f: Callable[..., T], *args: Any) -> T:
    """Call ``f``, and pass a SIGINT that comes meanwhile to its handler only afterwards."""
    handler = getsignal(SIGINT)
    if type(handler) is _Hold or not callable(handler):
        return f(*args)
    hold = _Hold()
    hold.handler = handler
    try:
        signal(SIGINT, hold)
    except ValueError:  # this is not the main thread, so no signal can interrupt it
        return f(*args)
    try:
        return f(*args)
    finally:
        signal(SIGINT, handler)
        if hold.presses:
            handler(SIGINT, sys._getframe())


def allow_interrupts(*functions: Callable[..., Any], presses: int) -> None:
    """Let Ctrl-C, pressed so often, break out of functions that write nothing for good."""
    _PRESSES_TO_LEAVE.update({f.__code__: presses for f in functions})


def is_insistent() -> bool:
    """Tell whether Ctrl-C has been pressed twice. Native code asks, so no signal may raise here."""
    hold = getsignal(SIGINT)
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and type(hold) is _Hold and hold.presses >= 2


_BARRIERS = uninterrupted.__code__, is_insistent.__code__


class _Hold:
    """Stands in for the handler. It reads the stack when a signal comes, so steps pay nothing."""

    handler: Callable[[int, FrameType | None], Any]
    presses = 0

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.presses += 1
        caller = frame
        while caller is not None and caller.f_code not in _BARRIERS:
            if self.presses >= _PRESSES_TO_LEAVE.get(caller.f_code, self.presses + 1):
                self.presses = 0
                self.handler(number, frame)
                return
            caller = caller.f_back
