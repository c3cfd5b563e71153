"""Find how well a rod conducts heat along its length, from a few noisy thermometers.

Needs the zoo extra: pip install ".[zoo]"
"""

import numpy as np
from common.flags import Parser
from matplotlib.figure import Figure

import flux

parser = Parser(__doc__)
parser.add_count("--epochs", 500)
parser.add_out_for_plot("inverse_heat.png")
args = parser.parse_args()

CELLS, NOISE, SMOOTHING = 40, 0.003, 2e-5
THERMOMETERS = slice(2, None, 5)
faces = np.linspace(0, 1, CELLS + 1, dtype=np.float32)
times = np.linspace(0, 8, 81)


def warming(t, temperature, conductivity):
    """The heat equation on a grid. The two ends are heated and cooled, each at its own pace."""
    padded = np.concatenate([np.sin(2 * t)[None], temperature, np.sin(3 * t)[None]])
    flow = conductivity * np.diff(padded) * CELLS
    return np.diff(flow) * CELLS


def simulate(conductivity):
    start = np.zeros_like(conductivity, shape=CELLS)
    return flux.odeint(warming, start, times, conductivity, rtol=1e-4, atol=1e-6)


# The rod has a flaw that holds heat back, and a part that lets it through.
truth = (
    0.1 - 0.06 * np.exp(-((faces - 0.3) ** 2) / 0.01) + 0.08 * np.exp(-((faces - 0.7) ** 2) / 0.02)
)
flux.seed(args.seed)
exact = simulate(truth)[:, THERMOMETERS]
readings = exact + NOISE * flux.randn32(*exact.shape)


def loss(logarithm, readings):
    """There are more unknowns than the readings can fix, so prefer a smooth answer."""
    misfit = flux.mse(simulate(np.exp(logarithm))[:, THERMOMETERS], readings)
    return misfit + SMOOTHING * np.sum(np.diff(logarithm, 2) ** 2)


logarithm, data = flux.gpu((np.full_like(faces, np.log(0.2)), readings), args.device)
opt = flux.setup(flux.Adam(flux.OneCycle(args.epochs, 0.05), betas=(0.9, 0.99)), logarithm)
for epoch in range(1, args.epochs + 1):
    value = flux.train_step(loss, logarithm, (data,), opt)
    if epoch == 1 or epoch % 50 == 0:
        print(f"epoch {epoch:3}: loss {value:.2e}")

found = np.exp(flux.cpu(logarithm))
figure = Figure(figsize=(10, 4), layout="constrained")
series, rod = figure.subplots(1, 2)
series.plot(times, readings, "k.", markersize=2)
series.plot(times, simulate(found)[:, THERMOMETERS], linewidth=1)
series.set(title="Eight thermometers, and the fitted rod's", xlabel="t", ylabel="temperature")
rod.plot(faces, truth, "k--", label="true")
rod.plot(faces, found, "C3", label="found")
rod.axhline(0.2, color="0.7", linestyle=":", label="first guess")
centres = (faces[1:] + faces[:-1])[THERMOMETERS] / 2
rod.plot(centres, np.zeros_like(centres), "k^", label="thermometers", clip_on=False)
rod.set(title="The conductivity along the rod", xlabel="x", ylim=(0, 0.22))
rod.legend(loc="center left", bbox_to_anchor=(0, 0.7), fontsize="small")
figure.savefig(args.out)

print(f"Saved {args.out}.")
print(f"relative error: {np.linalg.norm(found - truth) / np.linalg.norm(truth):.2e}")
