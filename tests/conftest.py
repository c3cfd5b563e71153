import os
from pathlib import Path

# Before NumPy or PyTorch loads. Their idle threads spin, which takes a core from another worker.
# flux's own pool reads neither name, and keeps its threads.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("MKL_NUM_THREADS", "1")

import pytest
from support import require

import flux
from flux.backends.backend import native_backend
from flux.jit import plan_cache

dir(flux)  # which loads every name, for the tests that look through vars(flux)

CONFORMANCE = Path(__file__).parent / "conformance"


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        help="run only the conformance suite, on cpu, cuda, cuda:N, opencl, mlx or cuda-stand-in",
    )
    parser.addoption("--kernels", help="a cache of kernels to share with other runs")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("device"):
        is_left_out = collection_path in set(CONFORMANCE.parent.iterdir()) - {CONFORMANCE}
    else:
        is_left_out = collection_path == CONFORMANCE
    return is_left_out or None


@pytest.fixture(scope="session", autouse=True)
def private_cache(request, tmp_path_factory):
    """A run starts from an empty cache, which its workers share, and leaves the user's alone."""
    own = tmp_path_factory.getbasetemp()
    folder = own.parent if hasattr(request.config, "workerinput") else own
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLUX_CACHE", request.config.getoption("kernels") or str(folder / "cache"))
        patch.delenv("FLUX_DEVICE", raising=False)
        yield


@pytest.fixture(autouse=True)
def seeded():
    flux.seed(0)


@pytest.fixture(autouse=True)
def no_quiet_fallback(monkeypatch):
    """NumPy may rerun a plan only to raise a check's error. Else it would hide a bad kernel."""
    interpret = plan_cache.interpret

    def must_raise(*args):
        interpret(*args)
        pytest.fail("a plan ran on NumPy: it failed to build, or a kernel flagged good numbers")

    monkeypatch.setattr(plan_cache, "interpret", must_raise)


@pytest.fixture(autouse=True)
def always_compiled(monkeypatch):
    """A test may try many graphs through one function, and none of them may pass as eager code."""
    monkeypatch.setattr("flux.core.budget.PRICE", 0)


@pytest.fixture
def native():
    require(native_backend(), "a C compiler")


@pytest.fixture
def loops_on_numpy(monkeypatch):
    """Spares the C compiler, where a test is about the rules of eager loops."""
    monkeypatch.setattr("flux.jit.eager_loops._MANY_CALLS", 2**62)


@pytest.fixture
def builds(native, monkeypatch):
    """Lists the graphs that get built."""
    graphs, build = [], plan_cache.PlanCache.build
    monkeypatch.setattr(
        plan_cache.PlanCache, "build", lambda cache, g, on: graphs.append(g) or build(cache, g, on)
    )
    return graphs


@pytest.fixture(params=[False, True], ids=["eager", "compiled"])
def compiled(request):
    """Runs a test both ways, as the ``compile=`` argument."""
    if request.param:
        request.getfixturevalue("native")
    return request.param


@pytest.fixture
def staged(compiled):
    """Runs a test both ways, as a decorator: ``staged(f)(*args)``."""
    return flux.compile if compiled else lambda f: f
