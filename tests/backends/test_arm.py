"""The generated C is right for 64-bit Arm: it is cross-compiled, and run under qemu.

Debian's packages are qemu-user and libc6-arm64-cross.
"""

import shlex
import shutil
import sys

import pytest
from support import ROOT, optional, require, run_python
from support.on_arm import SYSROOT

# Zig would spend most of a minute building a runtime library of its own, which nothing needs.
CROSS_COMPILER = "-m ziglang cc -g0 -target aarch64-linux-gnu -rtlib=none"

pytestmark = pytest.mark.slow


def check_on(processor, *checks):
    optional("ziglang")
    require(shutil.which("qemu-aarch64"), "qemu-user")
    require((SYSROOT / "lib/ld-linux-aarch64.so.1").exists(), "libc6-arm64-cross")
    done = run_python(
        *("-m", "support.on_arm", *checks),
        cwd=ROOT / "tests",
        PYTHONPATH=ROOT,
        FLUX_CC=shlex.join([sys.executable, *CROSS_COMPILER.split()]),
        FLUX_CFLAGS=f"-mcpu={processor}",
    )
    assert done.stderr == ""  # else it fell back on NumPy
    assert done.stdout.startswith("Target(vector_bytes=16, registers=32,")


@pytest.mark.parametrize(
    "checks",
    [
        "mlp convnet attention",
        "bands products halves one_kernel",
        "programs curves integers indices",
    ],
)
def test_code_for_apple_silicon(checks):
    check_on("apple_m1", *checks.split())


@pytest.mark.parametrize("processor", ["baseline", "neoverse_v1"], ids=["armv8.0", "sve"])
def test_code_for_other_processors(processor):
    check_on(processor, "mlp", "curves", "integers", "one_kernel")
