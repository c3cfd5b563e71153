"""Times a value and a gradient through `flux.odeint`, beside Diffrax under `jax.jit`."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import machine
import numpy as np
from processes import environment
from scipy.integrate import solve_ivp
from targets import Comparison, check

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # before any installed flux

STEADY_TARGET, COLD_TARGET = 0.7, 1.0
TURN_SECONDS = 0.1
Call = Callable[[], tuple[Any, Any]]
"""Returns the solution and the gradient."""


def network(xp: Any, y: Any, weights: Any) -> Any:
    w1, b1, w2, b2, w3, b3 = weights
    return xp.tanh(xp.tanh(y @ w1 + b1) @ w2 + b2) @ w3 + b3


def lotka_volterra(xp: Any, y: Any, p: Any) -> Any:
    return xp.stack([y[0] * (p[0] - p[1] * y[1]), y[1] * (p[2] * y[0] - p[3])])


def robertson(xp: Any, y: Any, p: Any) -> Any:
    slow, quick, back = p[0] * y[0], p[1] * y[1] ** 2, p[2] * y[1] * y[2]
    return xp.stack([back - slow, slow - quick - back, quick])


class Problem(NamedTuple):
    field: Callable[..., Any]
    y0: np.ndarray
    ts: np.ndarray
    parameters: Any
    rtol: float
    atol: float
    is_stiff: bool = False
    is_mapped: bool = False
    """Whether each row of the parameters has a solve of its own."""


def problems() -> dict[str, Problem]:
    rng = np.random.default_rng(0)
    shapes = (2, 32), (32,), (32, 32), (32,), (32, 2), (2,)
    weights = [np.float32(rng.normal(size=shape) / shape[0] ** 0.5) for shape in shapes]
    points, times = np.float32(rng.normal(size=(16, 2))), np.linspace(0, 10, 21)
    rates = np.array([1.5, 1, 1, 3]) * rng.uniform(0.8, 1.2, (256, 4))
    decades, constants = np.array([0, *np.logspace(-4, 5, 10)]), np.array([0.04, 3e7, 1e4])
    return {
        "neural": Problem(network, points, np.float32(times), weights, 1e-4, 1e-6),
        "lotka_volterra": Problem(
            lotka_volterra, np.ones(2), times, rates, 1e-6, 1e-8, is_mapped=True
        ),
        "robertson": Problem(robertson, np.eye(3)[0], decades, constants, 1e-6, 1e-10, True),
    }


def with_flux(problem: Problem, looser: float = 1) -> Call:
    import flux

    def solve(p: Any) -> Any:
        return flux.odeint(
            *(lambda t, y, p: problem.field(np, y, p), problem.y0, problem.ts, p),
            method="stiff" if problem.is_stiff else "tsit5",
            rtol=looser * problem.rtol,
            atol=looser * problem.atol,
        )

    def loss(p: Any) -> Any:
        ys = flux.vmap(solve)(p) if problem.is_mapped else solve(p)
        return np.mean(ys**2), ys

    @flux.compile
    def both(p: Any) -> Any:
        (_, ys), (grads,) = flux.withgradient(loss, p)
        return ys, grads

    flux.odeint  # noqa: B018  # loading its modules is part of the import
    return partial(both, problem.parameters)


def with_diffrax(problem: Problem, checkpoints: int | None = None) -> Call:
    import diffrax
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_cpu_enable_async_dispatch", False)

    def solve(p: Any) -> Any:
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, p: problem.field(jnp, y, p)),
            diffrax.Kvaerno5() if problem.is_stiff else diffrax.Tsit5(),
            *(problem.ts[0], problem.ts[-1], None, jnp.asarray(problem.y0), p),
            saveat=diffrax.SaveAt(ts=problem.ts),
            stepsize_controller=diffrax.PIDController(problem.rtol, problem.atol),
            adjoint=diffrax.RecursiveCheckpointAdjoint(checkpoints),
        ).ys

    def loss(p: Any) -> Any:
        ys = jax.vmap(solve)(p) if problem.is_mapped else solve(p)
        return jnp.mean(ys**2), ys

    compiled, parameters = jax.jit(jax.value_and_grad(loss, has_aux=True)), problem.parameters
    parameters = jax.block_until_ready(jax.tree.map(jnp.asarray, parameters))

    def both() -> Any:
        (_, ys), grads = jax.block_until_ready(compiled(parameters))
        return ys, grads

    return both


def exact(problem: Problem) -> np.ndarray:
    """SciPy's solution, in float64 and at a far tighter tolerance. Many solves become one."""
    y0, p = problem.y0, problem.parameters
    if problem.is_mapped:
        y0, p = np.repeat(y0[:, None], len(p), 1), p.T
    method, rtol = ("Radau", 1e-10) if problem.is_stiff else ("DOP853", 1e-13)
    found = solve_ivp(
        lambda t, y: problem.field(np, y.reshape(y0.shape), p).ravel(),
        *(problem.ts[[0, -1]], np.float64(y0).ravel(), method, problem.ts),
        rtol=rtol,
        atol=1e-16,
    )
    ys = found.y.T.reshape(-1, *y0.shape)
    return np.moveaxis(ys, -1, 0) if problem.is_mapped else ys


def error_of(call: Call, problem: Problem, wanted: np.ndarray) -> float:
    """The root mean square of the relative error, with the floor that the tolerances have."""
    scale = np.abs(wanted) + problem.atol / problem.rtol
    return float(np.sqrt(np.mean(((np.asarray(call()[0]) - wanted) / scale) ** 2)))


def seconds(calls: dict[str, Call], rounds: int) -> dict[str, float]:
    """The calls take turns, so that all meet the same machine."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            ticks = [time.perf_counter()]
            while len(ticks) < 4 or ticks[-1] - ticks[0] < TURN_SECONDS:
                call()
                ticks.append(time.perf_counter())
            times[name].append(float(np.median(np.diff(ticks))))
    return {name: statistics.median(each) for name, each in times.items()}


def compare_steady(name: str, problem: Problem, rounds: int) -> dict[str, Comparison]:
    calls = {
        "flux": with_flux(problem),
        "diffrax": with_diffrax(problem),
        "diffrax, roomy": with_diffrax(problem, checkpoints=512),  # so that no step runs again
    }
    ours, theirs = (np.hstack([np.ravel(g) for g in calls[k]()[1]]) for k in ("flux", "diffrax"))
    assert np.linalg.norm(ours - theirs) < 1000 * problem.rtol * np.linalg.norm(theirs)
    wanted, looser = exact(problem), 1.0
    errors = [error_of(calls[k], problem, wanted) for k in ("flux", "diffrax")]
    while error_of(matched := with_flux(problem, looser), problem, wanted) > errors[1]:
        assert looser > 1e-3, "tighter tolerances do not bring the error down to Diffrax's"
        looser /= 2
    times = seconds(calls | {"matched": matched}, rounds)
    best = min(times["diffrax"], times["diffrax, roomy"])
    ratios = times["flux"] / best, times["matched"] / best
    cells = [f"{1000 * each:.3g}" for each in (times["flux"], best)]
    cells += [f"{x:.1e}" for x in errors] + [f"{x:.2f}" for x in ratios]
    print(f"| `{name}` |", " | ".join(cells), "|", flush=True)
    return {
        f"{name} ÷ Diffrax, at equal {what}": Comparison(ratio, STEADY_TARGET)
        for what, ratio in zip(("tolerances", "error"), ratios, strict=True)
    }


def first_call(name: str, library: str) -> float:
    call = {"flux": with_flux, "diffrax": with_diffrax}[library](problems()[name])
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def compare_cold(name: str) -> dict[str, Comparison]:
    def in_new_process(library: str) -> float:
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, __file__, "--first-call", name, library]
            env = environment() | {"FLUX_CACHE": cache}
            return float(json.loads(subprocess.check_output(command, env=env)))

    ours, theirs = map(in_new_process, ("flux", "diffrax"))
    print(f"| `{name}` | {ours:.2f} | {theirs:.2f} | {ours / theirs:.2f} |", flush=True)
    return {f"{name} ÷ Diffrax, cold": Comparison(ours / theirs, COLD_TARGET)}


def main() -> None:
    parser, known = argparse.ArgumentParser(description=__doc__), problems()
    parser.add_argument("-w", "--workloads", nargs="+", choices=known, default=known)
    parser.add_argument("-r", "--rounds", type=int, default=5, help="turns each (default: 5)")
    parser.add_argument("--only", choices=["steady", "cold"], help="by default, both")
    parser.add_argument("--check-targets", action="store_true", help="fail if a target is missed")
    parser.add_argument("--first-call", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.first_call:
        return print(first_call(*args.first_call))

    print(f"{machine.hardware()}. {machine.versions(['numpy', 'jax', 'diffrax', 'flux'])}.")
    found: dict[str, Comparison] = {}
    if args.only != "cold":
        print("\n| Problem | flux, ms | Diffrax, ms | flux's error | Diffrax's |", end=" ")
        print("flux ÷ Diffrax | At equal error |\n|---|--:|--:|--:|--:|--:|--:|")
        for name in args.workloads:
            found |= compare_steady(name, known[name], args.rounds)
    if args.only != "steady":
        print("\n| First call | flux, s | Diffrax, s | flux ÷ Diffrax |\n|---|--:|--:|--:|")
        for name in args.workloads:
            found |= compare_cold(name)
    if args.check_targets and not check(found):
        sys.exit(1)
    return None


if __name__ == "__main__":
    main()
