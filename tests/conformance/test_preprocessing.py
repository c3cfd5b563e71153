"""The layers that prepare inputs draw, look up and scale on a device as they do on NumPy."""

import numpy as np

import flux
from conformance.comparing import assert_agrees, normal, with_gradients


def test_random_changes_to_images(device, staged):
    model = flux.Chain(
        flux.RandomCrop((6, 5), padding=2),
        flux.RandomFlip("both"),
        flux.RandomRotation(30),
        flux.RandomErasing(0.9),
    )
    f = with_gradients(lambda model, x: model(x))
    y, _ = assert_agrees(device, staged, f, model, normal(4, 6, 7, 3))
    assert flux.device_of(y) == device


def test_a_table(device, staged):
    x = {"area": np.float32([1, np.nan, 5]), "zone": np.int32([7, 3, 9])}
    x["town"] = np.array(["a", "b", "a"])
    numbers = flux.Standardise(columns=["area"], mark_missing=True).adapt(flux.gpu(x, device))
    words = flux.Lookup(columns=["zone", "town"], onehot=True, max_values=2).adapt(x)
    joined = flux.Parallel(lambda *parts: np.concatenate(parts, -1), numbers, words)
    model, towns = flux.Chain(joined, flux.Dense(8, 2)), x.pop("town")
    y = assert_agrees(device, staged, lambda model, x: model(x | {"town": towns}), model, x)
    assert flux.device_of(y) == flux.device_of(flux.gpu(model, device)) == device
