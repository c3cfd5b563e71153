"""Random programs: compiled = eager = NumPy, and derivatives = finite differences."""

import gc
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, require, run_python
from support.random_programs import (
    OPERATIONS,
    check_against_differences,
    check_compiled_derivatives,
    check_values,
    derivatives,
    random_program,
)

import flux
from flux.compiler.graph import DeviceInput, Node, Number, RuleSlot
from flux.core.primitive import Primitive
from flux.functional import attention
from flux.ops import elementwise, special
from flux.ops.elementwise import UFUNCS, Elementwise
from flux.ops.gathering import Gather, Regather
from flux.ops.normalising import Softmax
from flux.ops.shapes import Overwrite, SetSlice

ROUND = len(OPERATIONS)
"""This many consecutive seeds feature every operation once."""


def programs(rounds, smooth=False):
    return [random_program(seed, smooth) for seed in range(rounds * ROUND)]


@pytest.mark.parametrize("first", [0, pytest.param(ROUND, marks=pytest.mark.slow)])
def test_compiled_equals_eager_equals_numpy(native, first):
    check_values([random_program(seed) for seed in range(first, first + ROUND)])


@pytest.mark.slow
def test_derivatives_equal_finite_differences_to_second_order():
    for program in programs(3, smooth=True):
        check_against_differences(program)


@pytest.mark.slow
def test_compiled_derivatives_equal_eager_ones_to_second_order(native):
    check_compiled_derivatives(programs(1, smooth=True))


@pytest.mark.slow
def test_the_programs_meet_every_primitive(monkeypatch):
    def kind(primitive):
        return primitive if isinstance(primitive, Elementwise) else type(primitive)

    def note(primitive, *args):
        met.add(kind(primitive))
        return make_node(primitive, *args)

    met, make_node = set(), Node.of
    monkeypatch.setattr(Node, "of", note)
    for program in programs(2):
        flux.explain(program.__call__, program.inputs)
    for program in programs(1, smooth=True):
        flux.explain(lambda inputs, p=program: derivatives(p, inputs), program.inputs)

    others = "flux.ops.linalg", "flux.ops.maths"  # which have no kernels
    others += "flux.tracker", "flux.backends", "flux.jit", "flux.compiler.passes"
    others += "flux.loops", "flux.core.joint", "flux.ops.rows"  # in tests/loops and tests/optim
    others += ("flux.layers.transformer",)  # in tests/models, as is Overwrite
    others += "flux.solvers", "flux.ops.sparse", "flux.numpy_api.sparse"  # in tests/solvers
    others += "flux.layers.preprocessing", "flux.onnx"  # in tests/layers and tests/exporting
    everything = gc.get_objects()
    named = [*vars(elementwise).values(), *vars(special).values(), *UFUNCS.values()]
    rows = {x for x in named if type(x) is Elementwise}
    classes = {x for x in everything if isinstance(type(x), type) and issubclass(type(x), type)}
    concrete = {
        cls
        for cls in classes
        if issubclass(cls, Primitive) and not cls.__subclasses__() and not cls.per_call
        if cls.__module__.startswith("flux.") and not cls.__module__.startswith(others)
    }
    concrete -= {attention._Softmax, Overwrite, Regather}
    concrete |= {Softmax, SetSlice, Gather}  # their bases
    assert rows > set(UFUNCS.values())
    assert (rows | concrete) - met == {Elementwise, DeviceInput, Number, RuleSlot}


def test_the_programs_meet_every_kind_of_array():
    inputs = [x for program in programs(2) for x in program.inputs.values()]
    assert {x.dtype.char for x in inputs} >= set("efdF?bBHi")
    assert {x.ndim for x in inputs} >= {0, 1, 2, 3, 4}
    assert {0, 1, 70_001} <= {x.size for x in inputs}
    assert {np.sign(step) for x in inputs if x.size > 1 for step in x.strides} == {-1, 0, 1}
    assert any(np.isnan(x).any() for x in inputs)
    assert any(np.isinf(x).any() for x in inputs)


@pytest.mark.parametrize(
    ("ufunc", "code"), [(np.exp, "exp({0}) * 1.0001f"), (np.divide, "{0} * (1 / {1})")]
)
def test_a_slightly_wrong_kernel_is_caught(native, monkeypatch, ufunc, code):
    monkeypatch.setattr(UFUNCS[ufunc], "code", code)
    first = next(i for i, op in enumerate(OPERATIONS) if f".{ufunc.__name__}(" in op.template)
    with pytest.raises(AssertionError, match=r"is not .* in compiled"):
        for seed in range(first, 200 * ROUND, ROUND):
            check_values([random_program(seed)])


def test_a_slightly_wrong_derivative_is_caught(monkeypatch):
    monkeypatch.setattr(UFUNCS[np.cos], "rules", [lambda g, out, x: g * np.sin(x) * -1.001])
    with pytest.raises(AssertionError, match="Not equal"):
        for seed in range(200 * ROUND):
            if "np.cos(" in str(program := random_program(seed, smooth=True)):
                check_against_differences(program)


@pytest.fixture
def sanitised():
    """Runs Python code whose kernels are built with AddressSanitizer."""
    require(shutil.which("gcc"), "gcc")
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    require(Path(runtime).is_absolute(), "gcc's AddressSanitizer")
    return lambda code: run_python(
        *("-c", f"import flux.core.budget; flux.core.budget.PRICE = 0  # as in conftest\n{code}"),
        cwd=ROOT / "tests",
        PYTHONPATH=ROOT,
        FLUX_CC="gcc",
        FLUX_CFLAGS="-fsanitize=address",
        LD_PRELOAD=runtime,
        ASAN_OPTIONS="detect_leaks=0",
    )


@pytest.mark.slow
def test_loops_pass_under_address_sanitizer(sanitised):
    done = sanitised("""
from flux.backends.cpu import banded_loops
from support import loops, optimising

banded_loops._ENOUGH_WORK = 0
for seed in range(6):
    loops.check_random_program(seed, [(5, 12), (2, 12), (8, 3), (1, 1)])
optimising.check_compiled("recurrences")
""")
    assert done.stderr == ""


@pytest.mark.slow
def test_kernels_pass_under_address_sanitizer(sanitised):
    done = sanitised("""
from support.random_programs import *
from support import optimising, kernel_checks, sized_programs

check_values([random_program(seed) for seed in range(len(OPERATIONS))])
check_compiled_derivatives([random_program(seed, True) for seed in range(0, len(OPERATIONS), 5)])
kernel_checks.check_products(kernel_checks.PRODUCTS, np.float32)
kernel_checks.check_bad_indices()
sized = map(sized_programs.Program.of, range(0, len(sized_programs.STEPS), 3))
sized_programs.check(sized, sizes=sized_programs.SIZES[:7], afresh=())
optimising.check_compiled("convolutions")
flux.compile(np.ones_like)(np.empty((0, 3)))
""")
    assert done.stderr == ""


@pytest.mark.slow
@pytest.mark.parametrize("f", ["np.sin", "lambda x: np.sin(x * x.sum(0)).max(0) + 1"])
def test_address_sanitizer_catches_a_kernel_that_overruns(sanitised, f):
    code = f"""
import numpy as np, flux
from flux.backends.cpu.loops import Nest

indices = Nest.indices
Nest.indices = lambda nest: [i.replace("lane", "lane + 1") for i in indices(nest)]
flux.compile({f})(np.ones((5, 7)))
"""
    with pytest.raises(AssertionError, match=r"AddressSanitizer: \w+-buffer-overflow"):
        sanitised(code)
