"""Telling which call of SciPy wanted a plain array, to say what takes its place."""

import sys
from types import FrameType

_OURS = {
    **{
        name: f"flux.linalg.{name}"
        for name in [
            "cho_factor",
            "cho_solve",
            "expm",
            "lu_factor",
            "lu_solve",
            "solve_triangular",
            "sqrtm",
        ]
    },
    **{
        name: f"np.linalg.{name}"
        for name in [
            "cholesky",
            "det",
            "eig",
            "eigh",
            "eigvals",
            "eigvalsh",
            "inv",
            "lstsq",
            "norm",
            "pinv",
            "qr",
            "solve",
            "svd",
        ]
    },
    "lu": "flux.linalg.lu_factor",
}
_SOLVERS = {
    "sparse": dict.fromkeys(["spsolve", "cg", "gmres", "bicgstab", "minres"], "flux.solve"),
    "optimize": dict.fromkeys(["root", "fsolve", "newton", "brentq", "root_scalar"], "flux.root")
    | {"fixed_point": "flux.fixed_point"},
    "integrate": dict.fromkeys(["solve_ivp", "odeint"], "flux.odeint"),
}


def advice_for_scipy() -> str | None:
    """If the caller was called by SciPy, name that function and the way round it."""
    frame: FrameType | None = sys._getframe()
    found = None
    # Beyond the user's own code, SciPy may be only the optimiser that called it.
    while frame is not None and _is_in(frame, "scipy.", "numpy.", *["flux."] * (found is None)):
        found = frame if _is_in(frame, "scipy.") else found
        frame = frame.f_back
    if found is None:
        return None
    package, name = found.f_globals["__name__"].split(".")[1], found.f_code.co_name
    if package.startswith("_") and callable(f := found.f_locals.get("f")):  # a decorator's frame
        package, name = [*f.__module__.split("."), ""][1], f.__name__
    if package == "sparse" and name.startswith("__"):  # a constructor, or a LinearOperator
        return (
            "SciPy's sparse matrices and LinearOperator hold only plain arrays. Use "
            "flux.sparse(values, (rows, columns), shape), or for an operator a plain function."
        )
    subject = f"scipy.{'sparse.linalg' if name in _SOLVERS['sparse'] else package}.{name}"
    if ours := (_OURS if package == "linalg" else _SOLVERS.get(package, {})).get(name):
        return f"{subject} takes only plain arrays. Call {ours} in its place."
    return (
        f"{subject} wanted a plain array. Much of SciPy takes flux's arrays if SCIPY_ARRAY_API=1 "
        "is set before it is imported. For the rest, there is flux.custom_gradient."
    )


def _is_in(frame: FrameType, *packages: str) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(packages)
