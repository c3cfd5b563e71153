"""The benchmarks' verdicts, on scripted contenders, and that the real ones do the same work."""

import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import optional, run_python

FOLDER = Path(__file__).resolve().parents[2] / "benchmarks"

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the benchmarks need SIGSTOP")


@pytest.fixture
def race(monkeypatch):
    """Races contenders on `graphs`, whose steps take and give what a script says."""
    monkeypatch.syspath_prepend(FOLDER)
    runs, suites, targets, worker = map(import_module, ("runs", "suites", "targets", "worker"))

    def race(**scripts):
        taken = dict.fromkeys(scripts, 0)

        class Scripted(worker.Worker):
            def __init__(self, name, *_):
                self.name = name.replace("-", "_")
                self.shapes, self.first_sights = range(1200), {}

            def prepare(self):
                return len(self.shapes)

            def take_step(self, index):
                taken[self.name] += 1
                seconds, loss = scripts[self.name](index)
                return seconds, [loss]

            def send(self, method, *args):
                self.reply = getattr(self, method)(*args)

            def receive(self, _):
                return self.reply

            def __enter__(self):
                return self

            close = __exit__ = lambda *_: None

        monkeypatch.setattr(runs, "Process", Scripted)
        names = [name.replace("_", "-") for name in scripts]
        result = runs.Race("graphs", rounds=6, quick=False).measure(names, warm=[])
        found = targets.comparisons(suites.RESEARCH, "graphs", result, "cpu")
        return SimpleNamespace(**vars(result), found=found, taken=taken)

    return race


def test_compiling_counts_in_the_whole_run_and_not_in_the_steady_one(race):
    done = race(
        flux=lambda i: (0.005 + 4 * (i == 0), 1.0),
        flux_eager=lambda i: (0.007, 1.0),
        torch=lambda i: (0.01, 1.0),
        torch_compile=lambda i: (0.008 + 70 * (i == 0), 1.0),
    )
    assert not done.failures and not done.cut_off
    assert {title: (round(each.ratio, 3), each.met) for title, each in done.found.items()} == {
        "flux ÷ fastest peer": (0.625, False),
        "Whole ÷ fastest peer": (1.167, False),
        "Compiled ÷ eager": (0.714, True),
        "Seconds added to the first epoch": (2.8, False),
    }


def test_a_peer_that_compiles_every_shape_is_cut_off_early(race):
    done = race(jax=lambda i: (0.5, 1.0), torch=lambda i: (0.01, 1.0))
    assert (done.cut_off, list(done.step), done.failures) == (["jax"], ["torch"], [])
    assert done.taken == {"jax": 4, "torch": 1200}


def test_a_peer_far_behind_sits_out_most_of_the_steady_run_only(race):
    done = race(torch=lambda i: (0.01, 1.0), jax=lambda i: (0.03, 1.0))
    assert done.taken == {"torch": 1200, "jax": 700}
    assert done.step["jax"] == pytest.approx([0.03])


@pytest.mark.parametrize("loss", [lambda i: 1 + 0.001 * (i == 3), lambda i: 1 + 0.1 * (i > 900)])
def test_contenders_that_disagree_early_or_late_are_not_timed(race, loss):
    done = race(flux=lambda i: (0.01, loss(i)), torch=lambda i: (0.01, 1.0))
    assert "differ" in done.failures[0]
    assert not done.step and not done.epoch


@pytest.mark.slow
@pytest.mark.parametrize(
    "workload",
    ["graphs", "trees", "adaptive", "table_adam", "pde_scan", "laplacian", "scalar_loops_lu"],
)
def test_flux_agrees_with_its_peer(workload):
    optional("torch")
    flags = "-q", "-r", "1", "-w", workload, "-c", "flux", "torch", "numpy"
    assert "flux ÷ fastest peer" in run_python(FOLDER / "run.py", *flags).stdout
