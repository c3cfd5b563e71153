"""flux trains from another folder however it was installed. These need no network."""

import re
import shutil
from importlib.util import find_spec

import pytest
from support import ROOT, optional, require, run_python

from flux import fast_paths

OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]


@pytest.fixture(autouse=True)
def build_tools():
    optional("pip")
    optional("hatchling")
    require(find_spec("setuptools"), "setuptools")


def install_and_train(requirement, folder):
    site = folder / "site"
    run_python("-m", "pip", "install", *OFFLINE, "--target", site, requirement)
    shutil.copy(ROOT / "model_zoo" / "mnist_mlp.py", folder)
    shutil.copytree(ROOT / "model_zoo" / "common", folder / "common")
    elsewhere = {"cwd": folder, "PYTHONPATH": site, "FLUX_DATA": ""}

    found = run_python("-c", "import flux; print(flux.__file__)", **elsewhere).stdout
    assert found.startswith(str(site))
    assert (site / "flux" / "py.typed").exists()
    licences = {path.name for path in site.glob("flux_nn-*.dist-info/licenses/*")}
    assert licences == {"LICENSE", "LICENSE-MNIST"}

    done = run_python("mnist_mlp.py", **elsewhere)
    assert "could not be built" not in done.stderr
    assert float(done.stdout.rpartition("test accuracy: ")[2]) >= 0.89


def test_a_wheel_trains_the_mlp(tmp_path):
    run_python("-m", "pip", "wheel", *OFFLINE, "--wheel-dir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("flux_nn-*.whl")
    install_and_train(wheel, tmp_path)
    if fast_paths.built:
        assert not wheel.name.endswith("-none-any.whl")
        shown = run_python("-m", "flux", cwd=tmp_path, PYTHONPATH=tmp_path / "site").stdout
        assert re.search("^speed-ups +built$", shown, re.M)


def test_with_no_compiler_the_wheel_is_plain_python(tmp_path):
    run_python("-m", "pip", "wheel", *OFFLINE, "--wheel-dir", tmp_path, ROOT, CC="no-such-compiler")
    (wheel,) = tmp_path.glob("flux_nn-*-py3-none-any.whl")
    install_and_train(wheel, tmp_path)
    shown = run_python("-m", "flux", cwd=tmp_path, PYTHONPATH=tmp_path / "site").stdout
    assert re.search("^speed-ups +missing: .*install flux again", shown, re.M)


@pytest.mark.slow
def test_an_install_from_a_git_url_trains_the_mlp(tmp_path):
    require(shutil.which("git") and (ROOT / ".git").exists(), "a git checkout")
    install_and_train(f"git+{ROOT.as_uri()}", tmp_path)


def test_importing_flux_loads_no_extra_and_no_back_end():
    back_ends = [f"flux.backends.{name}" for name in ("cpu", "gpu", "cuda", "opencl", "mlx")]
    assert all(map(find_spec, back_ends))  # a name that is out of date would never be loaded
    heavy = [
        "torch",
        "jax",
        "scipy",
        "pandas",
        "h5py",
        "ml_dtypes",
        "tqdm",
        "numpy.random",
        "flux.loops",
        *back_ends,
    ]
    code = f"import sys, flux; print([name for name in {heavy} if name in sys.modules])"
    assert run_python("-c", code).stdout.strip() == "[]"


@pytest.mark.parametrize(
    "listing", ["dir(flux)", "flux.__all__", "exec('from flux import *') or dir()"]
)
def test_the_names_that_load_on_first_use_are_listed_with_the_others(listing):
    is_loaded = "'flux.lazy_exports' in sys.modules"
    code = f"import sys, flux; print({is_loaded}, {{'Dense', 'Descent'}} <= set({listing}))"
    assert run_python("-c", code).stdout.strip() == "False True"


def test_a_name_that_loads_on_first_use_loads_alone():
    loaded = "[name in sys.modules for name in ('flux.onnx', 'flux.data.datasets.cora')]"
    code = f"import sys, flux; print(flux.LSTM.__name__, flux.data.mnist.__name__, {loaded})"
    assert run_python("-c", code).stdout.strip() == "LSTM mnist [False, False]"
