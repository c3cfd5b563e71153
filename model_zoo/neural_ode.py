"""Learn the vector field behind a spiral, by differentiating through an adaptive solver.

Needs the zoo extra: pip install ".[zoo]"
"""

import numpy as np
from common.flags import Parser
from matplotlib.figure import Figure

import flux
from flux import Chain, Dense

parser = Parser(__doc__)
parser.add_argument("--epochs", type=int, default=2000)
parser.add_out_for_plot("neural_ode.png")
args = parser.parse_args()

DT, STEPS, WINDOW = 0.1, 250, 3


def solve(field, u, steps):
    """Integrate du/dt = field(u), and return the state at the start and after each ``DT``."""
    return flux.odeint(lambda t, u: field(u), u, DT * np.arange(steps + 1), rtol=1e-5, atol=1e-6)


def true_field(u):
    return u**3 @ np.float32([[-0.1, 2], [-2, -0.1]])


start = np.float32([1.2, 0])
spiral = solve(true_field, start, STEPS)
# Over a whole orbit the loss has bad local minima, so fit many short stretches of it at once.
stretches = np.stack([spiral[i : i + WINDOW + 1] for i in range(STEPS - WINDOW + 1)], axis=1)

flux.seed(args.seed)
network = Chain(Dense(2, 32, np.tanh), Dense(32, 32, np.tanh), Dense(32, 2))
network, stretches = flux.gpu((network, stretches), args.device)
theta, _ = flux.destructure(network)  # one flat vector, as solvers and samplers expect


def loss(theta, stretches):
    field = flux.restructure(network, theta)
    return flux.mse(solve(field, stretches[0], WINDOW), stretches)


opt = flux.setup(flux.Adam(flux.OneCycle(args.epochs, 0.02), betas=(0.9, 0.99)), theta)
for epoch in range(1, args.epochs + 1):
    value = flux.train_step(loss, theta, (stretches,), opt)
    if epoch == 1 or epoch % 200 == 0:
        print(f"epoch {epoch:4}: loss {value:.2e}")

learnt_field = flux.cpu(flux.restructure(network, theta))
orbit = solve(learnt_field, start, STEPS)  # from the first point alone

figure = Figure(figsize=(10, 4), layout="constrained")
plane, series = figure.subplots(1, 2, width_ratios=[2, 3])
x, y = np.meshgrid(*2 * [np.linspace(-1.4, 1.4, 30)])
dx, dy = learnt_field(np.stack([x, y], axis=-1)).transpose(2, 0, 1)
plane.streamplot(x, y, dx, dy, color="0.85", density=0.7, linewidth=0.7, zorder=0)
plane.plot(*spiral.T, "k.", markersize=3, label="data")
plane.plot(*orbit.T, "C3", label="learnt")
plane.set(title="The orbit in the learnt field", xlabel="x", ylabel="y", aspect="equal")
plane.legend(loc="center", fontsize="small")
t = DT * np.arange(STEPS + 1)
series.plot(t, spiral, "k.", markersize=3)
series.plot(t, orbit, label=["learnt x", "learnt y"])
series.set(title="Solved from the first point alone", xlabel="t")
series.legend()
figure.savefig(args.out)

print(f"Saved {args.out}.")
print(f"relative error: {np.linalg.norm(orbit - spiral) / np.linalg.norm(spiral):.2e}")
