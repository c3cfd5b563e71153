"""Solve a boundary-value problem with a physics-informed network: by Adam, then by L-BFGS.

The damped oscillator u'' + 4 u' + 200 u = 0 on [0, 1], with u(0) = 1 and u(1) = 0.

Needs the zoo extra: pip install ".[zoo]"
"""

import functools
import itertools

import numpy as np
from common.flags import Parser
from matplotlib.figure import Figure

import flux
from flux import Chain, Dense

parser = Parser(__doc__)
parser.add_argument("--epochs", type=int, default=500, help="steps of Adam, which runs on --device")
parser.add_argument("--iterations", type=int, default=1500, help="the most steps of L-BFGS")
parser.add_out_for_plot("pinn.png")
args = parser.parse_args()

DAMPING, STIFFNESS = 4, 200


def exact(x):
    frequency = np.sqrt(STIFFNESS - DAMPING**2 / 4)
    return np.exp(-DAMPING / 2 * x) * np.sin(frequency * (1 - x)) / np.sin(frequency)


def solution(network, x):
    """Meet both boundary conditions by construction, so that the loss need not weigh them."""
    spread = 8 * x - 4  # wide enough for tanh to bend several times
    return 1 - x + 4 * x * (1 - x) * network(spread)


def derivative(f):
    """Each output depends on one point, so the gradient of their sum holds every slope."""
    return lambda x: flux.gradient(lambda x: np.sum(f(x)), x)[0]


def loss(network, x):
    u = functools.partial(solution, network)
    du = derivative(u)
    ddu = derivative(du)
    residual = ddu(x) + DAMPING * du(x) + STIFFNESS * u(x)
    return np.mean(residual**2)


flux.seed(args.seed)
network = flux.f64(Chain(Dense(1, 16, np.tanh), Dense(16, 16, np.tanh), Dense(16, 1)))
points = np.linspace(0, 1, 128)[:, None]

try:
    network, batch = flux.gpu((network, points), args.device)
except flux.DeviceError:  # the device that was named lacks float64, which only L-BFGS needs
    network, batch = flux.gpu(flux.f32((network, points)), args.device)
opt = flux.setup(flux.Adam(0.01), network)
for epoch in range(1, args.epochs + 1):
    value = flux.train_step(loss, network, (batch,), opt)
    if epoch == 1 or epoch % 100 == 0:
        print(f"Adam   {epoch:4}: loss {value:.2e}")
after_adam = flux.f64(flux.cpu(network))
iterations = itertools.count(1)


def report(intermediate_result):  # SciPy reads this name to know what to pass
    if (iteration := next(iterations)) % 100 == 0:
        print(f"L-BFGS {iteration:4}: loss {intermediate_result.fun:.2e}")


# Adam finds the valley and L-BFGS its floor, if SciPy's default tolerances do not stop it first.
network = flux.f64(flux.cpu(network))
options = {"maxiter": args.iterations, "maxcor": 100, "ftol": 0, "gtol": 0}
flux.minimize(loss, network, "L-BFGS-B", args=(points,), callback=report, options=options)

x = np.linspace(0, 1, 1000)[:, None]  # nearly all of them between the training points
error = solution(network, x) - exact(x)

figure = Figure(figsize=(10, 4), layout="constrained")
left, right = figure.subplots(1, 2)
left.plot(x, exact(x), color="0.8", linewidth=5, label="exact")
left.plot(x, solution(network, x), "C3", label="network")
left.set(title=f"u'' + {DAMPING} u' + {STIFFNESS} u = 0", xlabel="x", ylabel="u")
left.legend()
right.semilogy(x[1:-1], abs(solution(after_adam, x) - exact(x))[1:-1], label="after Adam")
right.semilogy(x[1:-1], abs(error)[1:-1], "C3", label="after L-BFGS")
right.set(title="Absolute error", xlabel="x", ylim=(1e-10, 1))
right.legend(loc="lower center", ncols=2)
figure.savefig(args.out)

print(f"Saved {args.out}.")
print(f"relative error: {np.linalg.norm(error) / np.linalg.norm(exact(x)):.2e}")
