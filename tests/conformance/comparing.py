"""Running a function on a device and on NumPy, and insisting that the two agree."""

import copy

import numpy as np

import flux
from flux.devices.choosing import trace_of
from flux.dtypes import kind_of, wide_dtype
from flux.tree.flattening import map_leaves
from flux.tree.leaves import is_array
from flux.tree.walking import walk

TOLERANCES = {2: 1e-2, 4: 2e-5, 8: 1e-11}
"""By a float's bytes, as a fraction of the array's largest entry or of 1."""


def lacks(device, dtype):
    return device != "cpu" and trace_of(device).device.lacks(np.dtype(dtype))


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def leaves(tree):
    """Return each array and number with its path, the contents of buffers included."""
    found = ((p, x.value if isinstance(x, flux.Buffer) else x) for p, x, _ in walk(tree))
    return [(p, x) for p, x in found if is_array(x) or isinstance(x, np.generic | int | float)]


def assert_close(found, expected, name="", looser=1):
    pairs = zip(leaves(flux.cpu(found)), leaves(expected), strict=True)
    for (path, a), (_, b) in pairs:
        a, b, where = np.asarray(a), np.asarray(b), f"{name} at {path}"
        assert (a.shape, a.dtype) == (b.shape, b.dtype), where
        if kind_of(b.dtype) in "fc":
            scale = float(np.max(abs(b), initial=1, where=np.isfinite(b)))
            tolerance = looser * scale * TOLERANCES[b.real.itemsize]
            a, b = (x.astype(wide_dtype(x.dtype)) for x in (a, b))
            np.testing.assert_allclose(a, b, 0, tolerance, err_msg=where)
        else:
            np.testing.assert_array_equal(a, b, err_msg=where)


def assert_agrees(device, staged, f, *args, name="", looser=1):
    """Compare the results of ``f``, and its arguments afterwards. Return the device's results."""
    on_host, on_device = copy.deepcopy(args), flux.gpu(args, device)
    flux.seed(1)
    expected = f(*on_host)
    flux.seed(1)
    found = staged(f)(*on_device)
    assert_close((found, on_device), (expected, on_host), name, looser)
    return found


def with_gradients(f):
    """Return ``f`` with its pullback, of a seed that weighs each element of the result apart."""

    def weights(y):
        if not hasattr(y, "dtype") or kind_of(y.dtype) not in "fc":
            return None
        return np.cos(1 + np.arange(y.size)).reshape(y.shape).astype(y.dtype)

    def both(*args):
        result, back = flux.pullback(f, *args)
        return result, back(map_leaves(weights, result))

    return both
