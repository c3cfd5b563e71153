"""The cases of NumPy's table that each device must refuse. It must compute all the others."""

from support.tables.numpy_functions import CASES, WIDENING


def _named(prefix, names):
    return {prefix + name for name in names.split()}


_COMPLEX = {
    *(name for name in CASES if name.startswith("numpy.fft.") and "shift" not in name),
    *_named("numpy.", "real imag correlate angle real_if_close vdot iscomplexobj isrealobj"),
    *_named("ufunc ", "vecdot vecmat"),
    *_named("method ", "real imag conj"),
}
_FACTORISING = {
    *_named("numpy.linalg.", "solve inv tensorsolve tensorinv cond det slogdet matrix_power"),
    *_named("numpy.linalg.", "cholesky qr eig eigh eigvals eigvalsh svd svdvals pinv lstsq"),
    *("numpy.linalg.matrix_norm", "norm over two of three axes"),
}
_SPECIAL = _named(
    "ufunc scipy.special.",
    "erfcx erfinv erfcinv ndtri log_ndtr gamma gammaln loggamma psi beta betaln i0 i1 iv j0 j1 jv",
)
_SPECIAL |= _named("ufunc scipy.special.", "entr rel_entr")
_BESSELS = _named("ufunc scipy.special.", "iv jv i1 j1")  # the slopes of the last two need those
_FLOAT64 = {*WIDENING, *_named("numpy.", "round searchsorted vander"), "method searchsorted"}

_LACKING = {"cpu": set(), "cuda": _BESSELS, "opencl": _COMPLEX | _FACTORISING | _SPECIAL}
_LACKING["mlx"] = _LACKING["opencl"] | _FLOAT64 | {"ufunc frexp"}
_LACKING["mlx"] |= _named("ufunc scipy.special.", "erfc ndtr")


def lacking(device, compiled):
    never_computed = {"numpy.iscomplexobj", "numpy.isrealobj"} if compiled else set()
    return _LACKING[device.partition(":")[0]] - never_computed
