"""Device arrays as objects: moving them, views and writes, and what they refuse."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import flux
from conformance.comparing import assert_agrees, assert_close, lacks, normal, with_gradients
from flux.__main__ import main
from flux.devices.arrays import DeviceTrace
from flux.devices.choosing import make_device, trace_of

X, Y = normal(3, 4), normal(3, 4, seed=1)


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i2", "i4", "i8", "u8", "f2", "f4", "f8", "c8"])
def test_an_array_goes_there_and_back_unchanged_or_is_refused(dtype, device, move):
    x = abs(9 * X).astype(dtype)
    if lacks(device, dtype):
        with pytest.raises(flux.DeviceError, match=x.dtype.name):
            move(x)
        return
    for form in x, x.T, x[::-1, ::2], x[:1, :1][::-1], x[:0], x[0, 0, ...]:
        moved = move(form)
        assert (flux.device_of(moved), moved.shape, moved.dtype) == (device, form.shape, x.dtype)
        np.testing.assert_array_equal(flux.cpu(moved), form, strict=True)


def test_a_moved_model_keeps_its_ties_and_is_a_copy(device, move):
    layer = flux.Dense(4, 4)
    model = move(flux.Chain(layer, flux.BatchNorm(4), layer))
    assert flux.device_of(model) == device and model[0].weight is model[2].weight
    layer.weight[...] = 0
    assert flux.cpu(model)[0].weight.all()
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)), flux.f32(flux.f16(model)):
        assert flux.device_of(twin) == device and twin[0].weight is twin[2].weight
        assert_close(twin, flux.cpu(model), looser=50)


def test_a_moved_model_can_be_inspected_and_filled(device, move, tmp_path, capsys):
    model = flux.Chain(flux.Dense(4, 2), flux.BatchNorm(2))
    moved = move(model)
    assert repr(moved) == repr(model)
    flux.summary(model, (3, 4))
    table = capsys.readouterr().out
    flux.summary(moved, (3, 4))
    assert capsys.readouterr().out == table
    assert flux.outputsize(moved, (3, 4)) == (3, 2)
    for layout in "flux", "torch":
        flux.save(tmp_path / "weights.safetensors", moved, layout=layout)
        loaded, filled = (move(flux.fmap(np.zeros_like, model)) for _ in range(2))
        flux.load(tmp_path / "weights.safetensors", loaded, layout=layout)
        flux.loadmodel(filled, flux.state(moved, layout), layout=layout)
        assert flux.device_of((loaded, filled)) == device
        assert_close((loaded, filled), (model, model), looser=0)
    assert_close(flux.loadmodel(flux.fmap(np.zeros_like, model), moved), model, looser=0)


def test_host_operands_are_uploaded(device, move, staged):
    def mixed(x):
        return Y + x, x * Y[0, 0], Y.T @ x, np.where(Y > 0, x, Y), np.concatenate([Y, x])

    assert flux.device_of(assert_agrees(device, staged, mixed, X)) == device
    assert_close(staged(np.add)(move(X), Y), X + Y)


def test_work_on_host_arrays_alone_may_use_what_the_device_lacks(move, staged):
    def scaled(x, pixels):
        return x * np.linalg.inv(pixels / 255).astype(np.float32)[0]

    pixels = 200 * np.eye(4, dtype=np.uint8) + 9
    assert_close(staged(scaled)(move(X), pixels), scaled(X, pixels))


@pytest.mark.parametrize(
    "leak",
    [
        np.asarray,
        np.array,
        np.float32,
        lambda x: np.array([x, x]),
        lambda x: Y.copy().__setitem__(..., x),
        lambda x: Y.copy().__iadd__(x),
        lambda x: np.add(x, 1, out=Y.copy()),
        lambda x: Y[x > 0],
        np.unique,
    ],
)
def test_nothing_comes_back_unasked(leak, move, transfers, staged):
    with pytest.raises((TypeError, flux.DeviceError), match=r"flux\.cpu"):
        staged(lambda x: leak(x + 1))(move(X))
    assert not transfers["down"]


def test_python_may_ask_for_numbers(move):
    x = move(X)
    assert (float(x[0, 0]), x[1, 2].item(), x.tolist()) == (X[0, 0], X[1, 2], X.tolist())
    assert (f"{x[0, 0]:.2f}", str(x), bool(x[0, 0] > 0)) == (f"{X[0, 0]:.2f}", str(X), X[0, 0] > 0)
    assert np.allclose(x, X) and np.array_equal(X, x) and not np.allclose(x, Y)


def test_shapes_that_depend_on_the_numbers(device, staged):
    def picked(x, labels):
        return x[x > 0], np.nonzero(x > 0), np.argwhere(x > 1), np.bincount(labels, minlength=2)

    found = assert_agrees(device, staged, picked, X, np.array([3, 0, 3]))
    assert flux.device_of(found) == device


def test_two_devices_cannot_meet(gpu, move, staged):
    other = DeviceTrace(make_device(gpu))  # as a second card would be
    with pytest.raises(flux.DeviceError, match=r"cannot meet.*flux\.gpu"):
        staged(np.add)(move(X), other.upload(Y))


def test_a_model_on_the_host_refuses_a_batch_on_the_device(gpu, move, compiled):
    model = flux.Dense(4, 4)
    before, opt = flux.cpu(model), flux.setup(flux.Descent(), model)
    with pytest.raises(flux.DeviceError, match=r"flux\.gpu"):
        flux.train_step(lambda m, x: np.sum(m(x)), model, move(X), opt, compiled)
    assert_close(model, before, looser=0)
    with pytest.raises(flux.DeviceError, match="no one device"):
        flux.device_of((model, move(X)))


WRITES = [
    "z[1] = y[0]",
    "z.T[::-2] *= 2",
    "z[1:] = z[:-1]",
    "v = z[:, 1]; z += y; z[0, :3] = v",
    "z[[0, 2, 0], 1] = y[0, :3]",
    "z[:, [3, 1, 3]] += y[:, :3]",
    "z[[[0], [-1]], [1, 1, 2]] = z[1, 1:]",
    "z[None, :, np.argmax(y[0])] = y[:, 0]",
    "z[y[:, 0] > 0] = y[0]",
    "z[[]] = 1",
    "z[y > 0] = 0.5",
    "z[...] = flux.detach(y)",
    "z //= y",
    "z.reshape(-1)[3:5] = [1, 2]",
    "np.add.at(z, [0, 0], y[:2])",
    "np.multiply(x, y, out=z)",
    "w = z.copy(); z[0] = 0; z[1] = w[0]",
    "for i in range(1, 3): z[i] = z[i - 1] * y[i]",
]


@pytest.mark.parametrize("write", WRITES)
def test_a_write_acts_as_in_numpy_with_and_without_a_gradient(write, device, staged):
    def written(x, y, z):
        exec(write, {"np": np, "flux": flux, "x": x, "y": y, "z": z})
        return z

    assert_agrees(device, staged, written, X, Y, X + 1)
    assert_agrees(device, staged, with_gradients(lambda x, y: written(x, y, x.copy())), X, Y)


def test_a_later_write_reaches_neither_a_copy_nor_a_pullback(move):
    x = move(X)
    twin, (_, back) = x.copy(), flux.pullback(np.square, x)
    x[...] = 0
    assert_close((twin, back(np.ones_like(X))), (X, 2 * X))


def test_a_one_hot_array_moves_as_its_indices(move, transfers):
    y = move(flux.onehotbatch([2, 0, 999], range(1000)))
    assert isinstance(y, flux.OneHotArray) and transfers["up"] == [(3,)]
    assert flux.cpu(y).indices.tolist() == [2, 0, 999] and transfers["down"] == [(3,)]


def test_one_hot_arrays_and_labels(device, move, staged):
    def uses(y, table):
        return (
            y @ table,
            y * table.T[0],
            flux.onecold(y),
            flux.onehotbatch(table.argmax(0), range(3)),
        )

    assert_agrees(device, staged, uses, flux.onehotbatch([2, 0], range(3)), X)
    assert flux.onecold(move(X), "abcd").tolist() == flux.onecold(X, "abcd").tolist()
    labels = np.array([X[0].argmax(), X[1].argmax(), X[2].argmin()])
    assert float(staged(flux.accuracy)(move(X), labels)) == pytest.approx(2 / 3)


def test_a_moved_loader_transfers_batch_by_batch(gpu, move, transfers):
    x, y = normal(10, 4), flux.onehotbatch(np.arange(10), range(10))
    batches = iter(loader := move(flux.DataLoader((x, y), batch_size=4)))
    assert flux.device_of(loader) == gpu and not transfers["up"]
    first = next(batches)
    assert flux.device_of(first) == gpu and transfers["up"] == [(4, 4), (4,)]
    assert_close([first, *batches], list(flux.cpu(loader)), looser=0)


def test_threads_share_a_device(move):
    x = move(X)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda i: flux.cpu(x * float(i) + x), range(40)))
    assert_close(found, [X * i + X for i in range(40)])


def test_the_command_line_check_passes(device, capsys):
    assert main(["check", "--device", device]) == 0, capsys.readouterr().out


def test_the_command_line_check_notices_a_faulty_device(gpu, monkeypatch, capsys):
    hardware = trace_of(gpu).device
    download = hardware.download
    monkeypatch.setattr(hardware, "download", lambda array: np.flip(download(array)))
    assert main(["check", "--device", gpu]) == 1
    assert "FAILED: result 0 is off by" in capsys.readouterr().out
