"""What the numbers were measured on: hardware, versions, and the rates of products and memory."""

import functools
import os
import platform
import re
import subprocess
import sys
import timeit
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from processes import run_python

SIZES = (512, 1024, 2048)

# One library's BLAS can reach half of another's rate, so each that is installed has a try.
PRODUCTS = {
    "numpy": ("a = x", "a @ a"),
    "torch": ("a = torch.tensor(x)", "a @ a"),
    "jax": ("a = jax.device_put(x)", "(a @ a).block_until_ready()"),
}

PROBE = """
import timeit, numpy, {library}
for n in {sizes}:
    x = numpy.random.default_rng(0).random((n, n), numpy.float32)
    {setup}
    print(2 * n**3 / min(timeit.repeat(lambda: {product}, number=1, repeat=20)))
"""


def product_rate() -> tuple[float, str]:
    """The best FLOP/s on a square float32 product, and the library that reached it."""
    rates = []
    for library, (setup, product) in PRODUCTS.items():
        if find_spec(library):
            probe = PROBE.format(library=library, sizes=SIZES, setup=setup, product=product)
            rates += [(float(rate), library) for rate in run_python(probe).split()]
    return max(rates)


def read_rate() -> float:
    """The best bytes a second at which all cores read far more than a cache holds."""
    parts = np.array_split(_large_array(), thread_count())
    with ThreadPoolExecutor(len(parts)) as pool:
        seconds = min(timeit.repeat(lambda: list(pool.map(np.max, parts)), number=1, repeat=5))
    return _large_array().nbytes / seconds


@functools.cache
def _large_array() -> np.ndarray:
    return np.ones(2**27, np.int32)


def thread_count() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def hardware(device: str = "cpu") -> str:
    return processor() if device == "cpu" else f"{graphics_card()}, beside {processor()}"


def graphics_card() -> str:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        name, driver = subprocess.check_output(query, text=True).splitlines()[0].split(", ")
    except (OSError, subprocess.CalledProcessError, IndexError, ValueError):
        return "A GPU that nvidia-smi could not name"
    return f"{name} (driver {driver}, TF32 off)"


def processor() -> str:
    if sys.platform == "darwin":
        name = subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True)
        return f"{os.cpu_count()} cores of {name.strip()}, macOS {platform.machine()}"
    info = Path("/proc/cpuinfo").read_text()
    model = re.search(r"model name\s*: (.+)", info)
    vectors = " with AVX-512" if "avx512f" in info else " with AVX2" if "avx2" in info else ""
    name = (model[1] if model else "an unnamed CPU") + vectors
    return f"{thread_count()} cores of {name}, Linux {platform.machine()}"


def versions(packages: list[str]) -> str:
    found = (f"{name} {version_of(name)}" for name in dict.fromkeys(packages))
    return ", ".join([f"Python {platform.python_version()}", *found])


def version_of(package: str) -> str:
    if package == "flux":  # the checkout's, whatever is installed
        return run_python("import flux; print(flux.__version__)")
    return version(package)
