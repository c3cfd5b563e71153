"""Starts workers, and keeps each one frozen outside its turn."""

import json
import os
import select
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from contenders import CONTENDERS

HERE = Path(__file__).resolve().parent
PATIENCE_SECONDS = 240

CUDA_SETTINGS = {
    "NVIDIA_TF32_OVERRIDE": "0",  # whatever a framework asks of cuBLAS and cuDNN
    "CUPY_TF32": "0",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TORCHINDUCTOR_COMPILE_THREADS": "4",  # many processes compile at once
}


class BenchmarkError(Exception):
    """A measurement cannot be trusted, so it is not reported."""


class OutOfTime(BenchmarkError):
    """A worker did not answer within its limit, and was killed."""


def environment(device: str = "cpu") -> dict[str, str]:
    """Puts this checkout's flux before any installed one, and holds JAX to the device."""
    path = filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")])
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(path), "JAX_PLATFORMS": device}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # installed packages have their bytecode; so must flux
    env.pop("JAX_COMPILATION_CACHE_DIR", None)  # it would make a cold start warm
    return env | (CUDA_SETTINGS if device == "cuda" else {})


def run_python(code: str) -> str:
    """What ``code`` prints in a fresh interpreter."""
    command = [sys.executable, "-P", "-c", code]
    return subprocess.check_output(command, env=environment(), text=True).strip()


class Process:
    """A worker that runs only while it owes a reply, since an idle thread pool may spin."""

    def __init__(
        self, contender: str, workload: str, device: str, cache: Path | None = None
    ) -> None:
        self.name = f"{contender} on {workload}"
        self.busy = False
        env = environment(device)
        if cache and (variable := CONTENDERS[contender].cache_variable):
            cache.mkdir(mode=0o700, exist_ok=True)
            env[variable] = str(cache)
            env |= {name: str(cache / name) for name in ("CUPY_CACHE_DIR", "CUDA_CACHE_PATH")}
        self.child = subprocess.Popen(
            [sys.executable, HERE / "worker.py", contender, workload, device],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=env,
            process_group=0,  # so that signals reach its compile workers too
        )
        self.freeze()

    def ask(self, method: str, *args: float) -> Any:
        """Calls a method of `worker.Worker`."""
        self.send(method, *args)
        return self.receive()

    def send(self, method: str, *args: float) -> None:
        self.busy = True
        self.resume()
        with suppress(BrokenPipeError):
            print(json.dumps([method, *args]), file=self.child.stdin, flush=True)

    def receive(self, seconds: float = PATIENCE_SECONDS) -> Any:
        self.busy = False
        if not select.select([self.child.stdout], [], [], seconds)[0]:
            self.signal(signal.SIGKILL)
            raise OutOfTime(f"{self.name} gave no answer in {seconds:.0f} s")
        reply = self.child.stdout.readline()
        if not reply:
            raise BenchmarkError(f"{self.name} exited with status {self.child.wait()}")
        self.freeze()
        return json.loads(reply)

    def freeze(self) -> None:
        self.signal(signal.SIGSTOP)

    def resume(self) -> None:
        if self.busy:
            self.signal(signal.SIGCONT)

    def signal(self, number: int) -> None:
        if self.child.returncode is None:  # once it is reaped, its number may be another's
            with suppress(ProcessLookupError):
                os.killpg(self.child.pid, number)

    def close(self) -> None:
        self.busy = False
        self.signal(signal.SIGKILL)
        self.child.wait()
        self.child.stdout.close()
        with suppress(BrokenPipeError):
            self.child.stdin.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
