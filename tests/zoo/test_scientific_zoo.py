"""The neural ODE learns its spiral, and the inverse problem and the PINN reach their accuracy."""

import re

import numpy as np
import pytest
from support import ROOT, optional, run_python


@pytest.fixture
def error_of(tmp_path):
    """Runs a script, checks its progress and its picture, and returns its relative error."""
    image = optional("matplotlib.image")

    def run(script, *flags):
        picture = tmp_path / "picture.png"
        command = "-W", "error", ROOT / "model_zoo" / script, "--out", picture, *flags
        *progress, last = run_python(*command).stdout.splitlines()
        losses = [float(line.split()[-1]) for line in progress if "loss" in line]
        assert losses[-1] < losses[0] / 1000
        assert np.ptp(image.imread(picture)[..., :3]) > 0
        return float(re.fullmatch(r"relative error: (\S+)", last)[1])

    return run


@pytest.mark.slow
def test_the_neural_ode_follows_the_spiral_from_its_first_point(error_of):
    # Half the default epochs.
    assert error_of("neural_ode.py", "--epochs", 1000, "--device", "cpu") < 0.25


@pytest.mark.slow
def test_the_conductivity_of_the_rod_is_found(error_of):
    assert error_of("inverse_heat.py", "--epochs", 200, "--device", "cpu") < 0.1


@pytest.mark.slow
def test_the_pinn_matches_the_exact_solution(error_of):
    optional("scipy")
    assert error_of("pinn.py", "--device", "cpu") <= 1e-4


@pytest.mark.slow
def test_the_pinn_trains_on_a_device_without_float64(error_of):
    optional("scipy"), optional("mlx")
    assert error_of("pinn.py", "--device", "mlx") <= 1e-4
