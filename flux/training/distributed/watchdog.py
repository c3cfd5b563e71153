"""A time limit for a call that holds the interpreter, where no thread or handler could run."""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGKILL = 9


@contextmanager
def killed_after(seconds: int, last_words: str) -> Iterator[None]:
    """Run this file as a child, which lasts until the block or this process ends."""
    command = [sys.executable, "-IS", __file__, str(os.getpid()), str(seconds), last_words]
    with subprocess.Popen(command, stdin=subprocess.PIPE):
        yield


def _watch(parent: str, seconds: str, last_words: str) -> None:
    def strike() -> None:
        print(last_words, file=sys.stderr, flush=True)
        os.kill(int(parent), _SIGKILL)

    timer = threading.Timer(int(seconds), strike)
    timer.daemon = True
    timer.start()
    sys.stdin.read()


if __name__ == "__main__":
    _watch(*sys.argv[1:])
