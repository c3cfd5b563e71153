"""Starts workers, and keeps each one frozen outside its turn."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from contenders import CONTENDERS

HERE = Path(__file__).resolve().parent


class BenchmarkError(Exception):
    """The comparison cannot be trusted, so nothing is reported."""


def environment() -> dict[str, str]:
    """Puts this checkout's flux before any installed one, and keeps JAX on the CPU."""
    path = filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")])
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(path), "JAX_PLATFORMS": "cpu"}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # installed packages have their bytecode; so must flux
    env.pop("JAX_COMPILATION_CACHE_DIR", None)  # it would make a cold start warm
    return env


def run_python(code: str) -> str:
    """What ``code`` prints in a fresh interpreter."""
    command = [sys.executable, "-P", "-c", code]
    return subprocess.check_output(command, env=environment(), text=True).strip()


class Process:
    """A worker that runs only inside `ask`, since an idle thread pool may go on spinning."""

    def __init__(self, contender: str, workload: str, cache: Path | None = None) -> None:
        self.name = f"{contender} on {workload}"
        env = environment()
        if cache and (variable := CONTENDERS[contender].cache_variable):
            cache.mkdir(mode=0o700, exist_ok=True)
            env[variable] = str(cache)
        self.child = subprocess.Popen(
            [sys.executable, HERE / "worker.py", contender, workload],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=env,
            process_group=0,  # so that signals reach its compile workers too
        )
        self.signal(signal.SIGSTOP)

    def ask(self, method: str, *args: float) -> Any:
        """Calls a method of `worker.Worker`."""
        self.signal(signal.SIGCONT)
        with suppress(BrokenPipeError):
            print(json.dumps([method, *args]), file=self.child.stdin, flush=True)
        reply = self.child.stdout.readline()
        if not reply:
            raise BenchmarkError(f"{self.name} exited with status {self.child.wait()}")
        self.signal(signal.SIGSTOP)
        return json.loads(reply)

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.child.pid, number)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.signal(signal.SIGKILL)
        self.child.communicate()
