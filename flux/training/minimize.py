"""The bridge to SciPy's optimisers."""

from typing import Any

import numpy as np

from flux.core.box import is_traced
from flux.devices.placement import delivered
from flux.dtypes import is_inexact
from flux.errors import NonFiniteError
from flux.jit import compile as compiling
from flux.tracker.gradients import Function, loss_in, withgradient
from flux.tracker.jacobians import hessian, hvp
from flux.tree.destructure import destructure
from flux.tree.layer import Layer
from flux.tree.leaves import Array, Tree, device_name
from flux.tree.modes import evaluating
from flux.tree.parameters import params, path_to
from flux.tree.walking import walk

_WITHOUT_GRADIENT = ("nelder-mead", "powell", "cobyla", "cobyqa")
_WITH_PRODUCTS = ("newton-cg", "trust-ncg", "trust-krylov", "trust-constr")
_WITH_HESSIAN = ("dogleg", "trust-exact")


class _Vector(Layer):
    """As a layer, the parameters get the error for a loss that never reaches them."""

    def __init__(self, flat: Array) -> None:
        self.flat = flat


def minimize(
    loss: Function,
    model: Tree,
    method: Any = "L-BFGS-B",
    args: tuple[Any, ...] = (),
    compile: bool = True,
    **options: Any,
) -> Any:
    """Minimise ``loss(model, *args)`` with SciPy, and write the best parameters into ``model``.

    It returns SciPy's result, whose ``x`` is laid out as by ``destructure``. It works in float64
    and in test mode, whatever the model's dtype, and supplies the derivatives that ``method``
    can use. Other keywords, such as ``bounds``, ``tol`` and ``options``, go to
    ``scipy.optimize.minimize``.
    """
    try:
        from scipy import optimize
    except ImportError:
        raise ImportError("flux.minimize needs SciPy: pip install scipy") from None
    _check(model)
    start, rebuild = destructure(model)
    device = device_name(start)
    start = delivered(start, "cpu")
    if device != "cpu":  # once, and not on every call
        args = delivered(args, device)

    def value(flat: Array, *args: Any) -> Array:
        return loss_in(loss(rebuild(flat), *args)).reshape(())

    def with_slope(flat: Array, *args: Any) -> tuple[Array, Array]:
        number, (slope,) = withgradient(lambda vector: value(vector.flat, *args), _Vector(flat))
        return number, slope.flat

    def whole_hessian(flat: Array, *args: Any) -> Array:
        return hessian(lambda flat: value(flat, *args), flat)

    def times_hessian(flat: Array, v: Array, *args: Any) -> Array:
        return hvp(lambda flat: value(flat, *args), flat, v)

    def for_scipy(f: Function) -> Function:
        return lambda *args: delivered(f(*delivered(args, device)), "cpu")

    def staged(f: Function) -> Function:
        return for_scipy(compiling.compile(f) if compile else f)

    name = method.lower() if isinstance(method, str) else method
    has_slope = name not in _WITHOUT_GRADIENT and options.get("jac", True) is True
    fun = staged(with_slope if has_slope else value)
    derivatives: dict[str, Any] = {"jac": True} if has_slope else {}
    if name in _WITH_PRODUCTS:
        derivatives["hessp"] = staged(times_hessian)
    if name in _WITH_HESSIAN:
        derivatives["hess"] = for_scipy(whole_hessian)
    with evaluating():
        result = optimize.minimize(
            fun, start.astype(np.float64), args, method, **derivatives | options
        )
    if not (np.isfinite(result.fun) and np.isfinite(result.x).all()):
        raise NonFiniteError(
            f"SciPy ended at a loss of {result.fun}, so the model was left as it was. "
            "Run it within flux.debug_nans() to find the cause."
        )
    for array, best in zip(params(model), params(rebuild(result.x)), strict=True):
        array[...] = best
    return result


def _check(model: Tree) -> None:
    if not params(model):
        raise ValueError(
            "minimize found nothing to change. The parameters must be float arrays that are not "
            "frozen; for a single number, use np.array(1.0)."
        )
    for path, leaf, owner in walk(model):
        if owner is None and is_inexact(leaf):
            raise TypeError(
                f"{path} is a number, which cannot be written to. Use np.array({leaf})."
            )
    for array in params(model):
        if array.dtype.kind == "c" or is_traced(array) or not array.flags.writeable:
            raise TypeError(
                f"minimize needs real, plain, writable arrays, and {path_to(array, model)} is not "
                "one. Keep the parts of a complex array as two real ones."
            )
