"""A table with text is scaled and looked up on a device as it is on NumPy."""

import numpy as np

import flux
from conformance.comparing import assert_agrees


def test_a_table(device, staged):
    x = {"area": np.float32([1, np.nan, 5]), "zone": np.int32([7, 3, 9])}
    x["town"] = np.array(["a", "b", "a"])
    numbers = flux.Standardise(columns=["area"], mark_missing=True).adapt(flux.gpu(x, device))
    words = flux.Lookup(columns=["zone", "town"], onehot=True, max_values=2).adapt(x)
    joined = flux.Parallel(lambda *parts: np.concatenate(parts, -1), numbers, words)
    model, towns = flux.Chain(joined, flux.Dense(8, 2)), x.pop("town")
    y = assert_agrees(device, staged, lambda model, x: model(x | {"town": towns}), model, x)
    assert flux.device_of(y) == flux.device_of(flux.gpu(model, device)) == device
