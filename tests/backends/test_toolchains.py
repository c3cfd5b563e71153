"""Each compiler gives the same results, and without one everything still runs."""

import os
import platform
import shutil
import sys

import pytest
from support import ROOT, optional, require, run_python

from flux.backends.cpu.toolchain import find_toolchain

KERNELS = """
from support.random_programs import *
from support import halves, optimising, kernel_checks
from flux.backends.cpu.toolchain import find_toolchain

check_values([random_program(seed) for seed in range(0, len(OPERATIONS), 4)])
kernel_checks.check_products(kernel_checks.PRODUCTS[-29:], np.float32)
kernel_checks.check_elementary_functions()
halves.check_kernels()
optimising.check_compiled("convolutions")
toolchain = find_toolchain()
print(*toolchain.command[:3], toolchain.target)
"""

TRAINING = """
import numpy as np, flux

for width in 3, 4:
    model = flux.Dense(2, width)
    opt, batch = flux.setup(flux.Descent(0.5), model), (np.eye(2, dtype=np.float32), 1.0)
    for _ in range(60):
        loss = flux.train_step(lambda m, x, y: flux.mse(m(x), y), model, batch, opt)
    assert loss < 1e-6
assert flux.compile(np.sum)(np.arange(5)) == 10
"""


def run(code, **env):
    env = {"FLUX_CC": "", "FLUX_CFLAGS": "", "CC": "", "PYTHONPATH": ROOT} | env
    return run_python("-c", code, cwd=ROOT / "tests", **env)


def run_kernels(**env):
    done = run(KERNELS, **env)
    assert done.stderr == ""  # else it fell back on NumPy
    return done.stdout


@pytest.mark.slow
def test_clang_builds_right_kernels():
    require(shutil.which("clang"), "clang")
    assert run_kernels(FLUX_CC="clang").startswith("clang ")


@pytest.mark.slow
def test_the_ziglang_wheel_is_found_when_the_system_has_no_compiler(tmp_path):
    optional("ziglang")
    assert run_kernels(PATH=tmp_path).startswith(f"{sys.executable} -m ziglang ")


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are levels of x86-64")
@pytest.mark.parametrize(("level", "vector_bytes"), [("x86-64-v3", 32), ("x86-64", 16)])
def test_gcc_builds_right_kernels_for_older_processors(level, vector_bytes):
    require(shutil.which("gcc"), "gcc")
    if find_toolchain().target.vector_bytes < vector_bytes:
        pytest.skip("this processor is older still")
    said = run_kernels(FLUX_CC="gcc", FLUX_CFLAGS=f"-march={level}")
    assert f"vector_bytes={vector_bytes}, registers=16" in said


def test_with_no_compiler_one_line_says_how_to_get_the_speed(tmp_path):
    done = run("import sys; sys.modules['ziglang'] = None" + TRAINING, PATH=tmp_path)
    (line,) = done.stderr.splitlines()
    assert "no C compiler" in line
    assert "pip install ziglang" in line


def test_choosing_no_compiler_is_silent(tmp_path):
    assert run(TRAINING, FLUX_CC="none", FLUX_CACHE=tmp_path).stderr == ""
    assert not any(tmp_path.iterdir())


def test_a_chosen_compiler_that_is_missing_is_an_error():
    with pytest.raises(AssertionError, match="FLUX_CC names 'no-such-cc'"):
        run(TRAINING, FLUX_CC="no-such-cc")


def test_a_broken_cc_variable_is_passed_over(native):
    code = "from flux.backends.cpu.toolchain import *; print(find_toolchain().command[0])"
    assert run(code, CC="no-such-cc").stdout.strip() in ("cc", "gcc", "clang", sys.executable)


@pytest.mark.parametrize(
    ("failure", "reason"),
    [
        (r"printf 'no linker \377' >&2; exit 1", "no linker"),
        ('while [ "$1" != -o ]; do shift; done; echo rubbish > "$2"', ".so"),
    ],
    ids=["fails", "writes rubbish"],
)
def test_a_compiler_that_cannot_build_is_reported_once(tmp_path, failure, reason):
    require(os.name == "posix", "a POSIX shell")
    compiler = tmp_path / "cc"
    compiler.write_text(f'#!/bin/sh\ncase "$*" in *-dM*) echo __GNUC__; exit;; esac\n{failure}\n')
    compiler.chmod(0o700)
    (line,) = run(TRAINING, FLUX_CC=compiler, FLUX_CACHE=tmp_path).stderr.splitlines()
    assert "could not be built, so steps run on NumPy" in line
    assert reason in line
    assert not any((tmp_path / "kernels").iterdir())
