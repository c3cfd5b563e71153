"""The pool changes how soon a result comes, and never the result."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import ROOT, run_python

import flux
from flux.devices.cores import thread_count

pytestmark = pytest.mark.usefixtures("native")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="counts threads through /proc")

WORK = """
import hashlib, os, signal, numpy as np, flux

x = np.random.default_rng(0).normal(size=(20_011, 40))
flux.seed(0)
net = flux.Chain(flux.Conv((3,), 40, 24, padding=1), flux.BatchNorm(24), flux.softmax)

@flux.compile
def work(x, net):
    grads = flux.gradient(lambda m: np.sum(m(x[11:].reshape(50, -1, 40)) ** 2), net)
    return [np.exp(x), x.sum(), x.sum(0), x.T @ x, x @ x[:40], *flux.params(grads)]

def result():
    return hashlib.sha256(b"".join(y.tobytes() for y in work(x, net))).hexdigest()

def threads():
    return len(os.listdir("/proc/self/task"))
"""


def run(code, threads=""):
    done = run_python(
        *("-W", "ignore::DeprecationWarning", "-c", WORK + code),  # of forking with threads
        cwd=ROOT,
        OMP_NUM_THREADS=threads,
        OPENBLAS_NUM_THREADS=1,
    )
    assert done.stderr == ""  # else it fell back on NumPy
    return done.stdout.split()


@pytest.fixture
def two_cores():
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")


@on_linux
def test_one_thread_and_two_give_the_same_bits(two_cores):
    code = "print(*{result() for _ in range(20)})"
    (alone,), (shared,) = run(code, threads=1), run(code, threads=2)
    assert alone == shared


@on_linux
@pytest.mark.parametrize(("cores", "wanted", "expected"), [(2, "", 2), (2, 1, 1), (1, 8, 1)])
def test_the_pool_obeys_affinity_and_omp_num_threads(two_cores, cores, wanted, expected):
    code = f"""
import time
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:{cores}])
result()
for _ in range(200):  # a builder's thread may linger a moment after it is joined
    if threads() > {expected}:
        time.sleep(0.01)
print(threads())
"""
    assert run(code, wanted) == [str(expected)]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [("3", 3), ("3,2", 3), (" 2 ", 2), ("99", 8), ("0", 8), ("-1", 8), ("", 8), ("many", 8)],
)
def test_any_omp_num_threads_gives_a_usable_count(monkeypatch, setting, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert thread_count() == expected


@on_linux
def test_a_forked_child_starts_a_pool_of_its_own(two_cores):
    code = """
want = result()
for _ in range(5):
    if os.fork() == 0:
        signal.alarm(60)
        os._exit(0 if result() == want and threads() == 2 else 1)
    print(os.wait()[1], result() == want)
"""
    assert run(code, threads=2) == ["0", "True"] * 5


@on_linux
def test_a_child_forked_during_a_build_can_build():
    code = """
from flux.devices.cpu import building

building._building.acquire()  # as a thread that is building would
if os.fork() == 0:
    signal.alarm(60)
    os._exit(int(flux.compile(np.sum)(np.arange(5.0)) != 10))
print(os.wait()[1])
"""
    assert run(code) == ["0"]


def test_python_threads_may_share_a_compiled_function():
    def f(x, i):
        y = x - x.max(0)
        return (y.T @ y)[i]

    def calls(seed):
        rng = np.random.default_rng(seed)
        for call in range(30):
            x = rng.integers(9, size=(5003 + seed % 2, 40)).astype(np.float32)
            if call % 5 == seed:  # one thread's failure must not reach another
                with pytest.raises(IndexError, match="40"):
                    compiled(x, np.array([40]))
            np.testing.assert_array_equal(compiled(x, np.array([seed])), f(x, [seed]))

    compiled = flux.compile(f)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(calls, range(4)))
