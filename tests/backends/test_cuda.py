"""What only the CUDA device does. It runs on the stand-in, or with ``--device cuda`` on a GPU."""

import contextlib
import gc
import importlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import cuda_stand_in, optional

import flux
from flux.devices import choosing
from flux.errors import DeviceError

rng = np.random.default_rng(0)


@pytest.fixture(scope="module", autouse=True)
def machine(request):
    """The stand-in's ``Gpu``, or ``None`` on a real one."""
    is_real = request.config.getoption("device", None) == "cuda"
    with contextlib.nullcontext() if is_real else cuda_stand_in.installed() as gpu:
        yield gpu


@pytest.fixture
def stand_in(machine):
    return machine or pytest.skip("only the stand-in can tell")


@pytest.fixture
def cupy(machine):
    return importlib.import_module("cupy")


@pytest.fixture
def torch(machine):
    return pytest.skip("PyTorch needs a real GPU") if machine else optional("torch")


@pytest.fixture
def reopened(monkeypatch):
    """The next use of the device opens it anew."""
    flux.gpu(np.zeros(1), "cuda")
    monkeypatch.delitem(choosing.opened, "cuda")


def cuda(tree):
    return flux.gpu(tree, "cuda")


def loss(model, x, labels):
    return flux.logitcrossentropy(model(x), labels)


def batch(size=8):
    return rng.standard_normal((size, 5), np.float32), rng.integers(3, size=size)


class Twins:
    """One model on the CPU and on the GPU, which must stay in step."""

    def __init__(self):
        self.host = flux.Chain(flux.Dense(5, 4, flux.relu), flux.Dense(4, 3))
        self.model = cuda(self.host)
        self.host_opt, self.opt = (flux.setup(flux.Adam(0.1), m) for m in (self.host, self.model))

    def step(self, on_host, on_gpu=None):
        found = flux.train_step(loss, self.model, on_gpu or cuda(on_host), self.opt)
        expected = flux.train_step(loss, self.host, on_host, self.host_opt, compile=False)
        assert float(found) == pytest.approx(expected, rel=1e-4)

    def check(self):
        for ours, theirs in zip(flux.params(self.model), flux.params(self.host), strict=True):
            np.testing.assert_allclose(flux.cpu(ours), theirs, rtol=1e-3, atol=1e-5)


def warmed_up():
    twins, batches = Twins(), [batch() for _ in range(4)]
    for on_host, on_gpu in zip(batches, cuda(batches), strict=True):
        twins.step(on_host, on_gpu)
    return twins


def test_a_step_is_one_graph_and_waits_only_at_its_end_for_the_checks(stand_in):
    twins, data = warmed_up(), cuda(batch())
    stand_in.log.clear()
    flux.train_step(loss, twins.model, data, twins.opt)
    assert list(stand_in.log) == ["send", "graph", "wait"]


def test_a_graph_with_no_checks_never_waits(stand_in):
    model, x = warmed_up().model, cuda(batch()[0])
    forward = flux.compile(lambda model, x: model(x))
    for _ in range(3):
        stand_in.log.clear()
        forward(model, x)
    assert list(stand_in.log) == ["send", "graph"]


def test_a_graph_follows_new_batches_and_new_rates():
    twins = warmed_up()
    for rate in 0.3, 0.01:
        for opt in twins.opt, twins.host_opt:
            flux.adjust(opt, lr=rate)
        twins.step(data := batch(), data)  # from the host, this time
        twins.step(batch())
    twins.check()


def test_the_results_of_a_graph_outlive_its_next_run():
    model = warmed_up().model
    forward = flux.compile(lambda model, x: model(x))
    inputs = [batch()[0] for _ in range(5)]
    outputs = [forward(model, x) for x in cuda(inputs)]
    for x, y in zip(inputs, outputs, strict=True):
        np.testing.assert_allclose(flux.cpu(y), flux.cpu(model)(x), rtol=1e-4, atol=1e-6)


def test_a_check_that_fails_in_a_graph_writes_nothing():
    twins, (x, labels) = warmed_up(), batch()
    with pytest.raises((IndexError, ValueError), match="7"):
        flux.train_step(loss, twins.model, cuda((x, np.full_like(labels, 7))), twins.opt)
    with pytest.raises(FloatingPointError):
        flux.train_step(loss, twins.model, cuda((x * np.nan, labels)), twins.opt)
    twins.step((x, labels))
    twins.check()


def test_a_graph_survives_a_larger_one_of_the_same_function():
    twins = warmed_up()
    for size in 300, 300, 300, 8, 8, 300:
        twins.step(batch(size))
    twins.check()


def test_running_out_of_memory_is_clear_and_leaves_the_model_usable():
    twins, (x, labels) = warmed_up(), batch()
    huge = np.broadcast_to(cuda(x[0]), (2**36, 5)), np.broadcast_to(cuda(labels[:1]), (2**36,))
    for compile in True, False:
        with pytest.raises(DeviceError, match=r"out of memory.*smaller batch"):
            flux.train_step(loss, twins.model, huge, twins.opt, compile=compile)
    twins.step((x, labels))
    twins.check()


def test_memory_may_run_out_at_any_allocation_of_a_step(stand_in, monkeypatch):
    twins, data = Twins(), batch()
    on_gpu, failures = cuda(data), 0
    for _ in range(3):  # a step that is launched, one that is captured, and one that is replayed
        for room in range(0, 2**26, 1024):
            gc.collect(0)
            monkeypatch.setattr(stand_in, "capacity", stand_in.used + room + 2**26 * (room > 2**14))
            try:
                flux.train_step(loss, twins.model, on_gpu, twins.opt)
                break
            except DeviceError as error:
                failures += "out of memory" in str(error)
        flux.train_step(loss, twins.host, data, twins.host_opt, compile=False)
    monkeypatch.undo()
    assert failures >= 3
    twins.check()


def test_cupy_arrays_are_accepted_as_input(cupy):
    twins, data = warmed_up(), batch()
    twins.step(data, tuple(map(cupy.asarray, data)))
    x = data[0]
    y = twins.model(cupy.asarray(x.T.copy()).T)
    assert flux.device_of(y) == "cuda"
    np.testing.assert_allclose(flux.cpu(y), twins.host(x), rtol=1e-3, atol=1e-5)


def test_a_cupy_array_has_a_gradient(cupy):
    x, labels = batch()
    found = flux.gradient(lambda x, _: np.sum(x**2), cupy.asarray(x), cupy.asarray(labels))
    np.testing.assert_array_equal(flux.cpu(found[0]), 2 * x)
    assert found[1] is None


@pytest.mark.parametrize("protocol", ["asarray", "from_dlpack"])
def test_cupy_sees_our_memory_without_a_copy(cupy, protocol):
    host = np.arange(12.0).reshape(3, 4)
    ours = cuda(host)
    kept = ours.copy()
    theirs = getattr(cupy, protocol)(ours[1:, ::2])
    np.testing.assert_array_equal(theirs.get(), host[1:, ::2])
    theirs[0, 1] = -1
    ours[2, 0] = -2
    assert (float(ours[1, 2]), theirs.get()[1, 0]) == (-1, -2)
    np.testing.assert_array_equal(flux.cpu(kept), host)
    del ours, kept
    gc.collect()
    cuda(np.zeros_like(host))
    assert theirs.get().tolist() == [[4, -1], [-2, 10]]


@pytest.mark.parametrize("is_foreign", [False, True], ids=["ours", "cupy's"])
def test_a_shift_through_a_second_name_reads_the_old_numbers(cupy, staged, is_foreign):
    def shift(x, alias):
        x[1:] = alias[:-1]

    def add_reversed(x, alias):
        x += alias[::-1]

    for f in shift, add_reversed:
        host = np.arange(4000.0)
        ours = cuda(host)
        staged(f)(ours, cupy.asarray(ours) if is_foreign else ours[:])
        f(host, host)
        np.testing.assert_array_equal(flux.cpu(ours), host)


@pytest.mark.parametrize("size", [3, 10_000])
def test_a_write_by_cupy_during_a_call_never_reaches_back(cupy, size):
    theirs = cupy.asarray(np.ones(size))

    def f(x):
        total = np.sum(x * x)
        theirs[:] = theirs * 2
        return total

    np.testing.assert_array_equal(flux.cpu(flux.gradient(f, theirs)[0]), 2)
    for _ in range(2):
        with pytest.raises(ValueError, match="written to through another name"):
            flux.compile(f)(theirs)


@pytest.mark.parametrize("protocol", ["as_tensor", "from_dlpack"])
def test_pytorch_sees_our_memory_without_a_copy(torch, protocol):
    ours = cuda(np.arange(12, dtype=np.float32).reshape(3, 4))
    theirs = getattr(torch, protocol)(ours.T, **({"device": "cuda"} if "as" in protocol else {}))
    assert theirs.data_ptr() == ours.__cuda_array_interface__["data"][0]
    theirs[1, 2] = -1
    assert float(ours[2, 1]) == -1


def test_pytorch_tensors_are_accepted_as_input(torch):
    twins, data = warmed_up(), batch()
    twins.step(data, tuple(torch.tensor(array, device="cuda") for array in data))


def test_work_is_right_under_another_stream(cupy):
    twins = Twins()
    with cupy.cuda.Stream(non_blocking=True):
        for _ in range(4):
            x, labels = batch()
            twins.step((x, labels), (cupy.asarray(x) * 1, cuda(labels)))
    twins.check()


@pytest.mark.parametrize("flips_a", [False, True])
@pytest.mark.parametrize("flips_b", [False, True])
@pytest.mark.parametrize("stacks", [((), ()), ((3,), (3,)), ((1,), (3,))], ids=str)
def test_products_go_to_cublas_without_copies(flips_a, flips_b, stacks):
    a = rng.standard_normal((*stacks[0], *((130, 370) if flips_a else (370, 130))))
    b = rng.standard_normal((*stacks[1], *((390, 130) if flips_b else (130, 390))))

    def f(a, b):
        return (a.mT if flips_a else a) @ (b.mT if flips_b else b)

    plan = flux.explain(f, *cuda((a, b)))
    assert (len(plan.kernels), len(plan.library_calls)) == (0, 1)
    np.testing.assert_allclose(flux.cpu(f(*cuda((a, b)))), f(a, b), atol=1e-12)


@pytest.mark.parametrize(("dtype", "depth"), [("f4", 17), ("f4", 100), ("f4", 600), ("f8", 300)])
def test_small_products_use_a_kernel_of_ours(dtype, depth):
    a, b = (rng.integers(-9, 9, shape).astype(dtype) for shape in ((19, depth), (35, depth)))
    flips = depth == 100

    def f(a, b):
        return (a.T if flips else a)[::-1] @ (b if flips else b.T)

    operands = (a.T.copy(), b.T.copy()) if flips else (a, b)
    assert not flux.explain(f, *cuda(operands)).library_calls
    np.testing.assert_array_equal(flux.cpu(f(*cuda(operands))), a[::-1] @ b.T)


def test_independent_small_kernels_share_a_launch_and_dependent_ones_do_not():
    def f(x):
        for _ in range(6):
            x = np.concatenate([x[:, 3:] + 1, x[::-1, :2] * 2, -x[:, 2:3]], axis=1)
        return x

    x = rng.integers(9, size=(300, 7))
    assert len(flux.explain(f, cuda(x)).kernels) == 6
    np.testing.assert_array_equal(flux.cpu(flux.compile(f)(cuda(x))), f(x))


@pytest.mark.parametrize(("setting", "errors"), [("", (0, 1e-6)), ("1", (1e-5, 1e-3))])
@pytest.mark.parametrize("stack", [(), (2,)], ids=str)
def test_tf32_is_an_option(reopened, monkeypatch, setting, errors, stack):
    monkeypatch.setenv("FLUX_TF32", setting)
    a, b = rng.standard_normal((2, *stack, 384, 384), np.float32)
    exact = a.astype(float) @ b
    error = np.linalg.norm(flux.cpu(cuda(a) @ cuda(b)) - exact) / np.linalg.norm(exact)
    assert errors[0] < error < errors[1]


@pytest.mark.parametrize(("precision", "errors"), [("f32", (0, 1e-6)), ("bf16", (1e-3, 1e-2))])
def test_a_step_may_have_cublas_multiply_in_bfloat16(stand_in, precision, errors):
    x, g = rng.standard_normal((2, 384, 384), np.float32)
    weight = cuda(np.zeros_like(x))
    opt = flux.setup(flux.Descent(1.0), weight)
    batch = cuda(x), cuda(g)
    flux.train_step(lambda w, x, g: np.sum(x @ w * g), weight, batch, opt, precision=precision)
    exact = x.T.astype(float) @ g
    assert errors[0] < np.linalg.norm(flux.cpu(weight) + exact) / np.linalg.norm(exact) < errors[1]


@pytest.mark.parametrize("is_transposed", [False, True])
def test_many_rows_widen_a_weight_for_cublas(stand_in, is_transposed):
    x, weight = rng.integers(-4, 5, (2, 384, 384)).astype(np.float32)
    halves = cuda(flux.bf16(weight))
    found = cuda(x) @ (halves.T if is_transposed else halves)
    np.testing.assert_array_equal(flux.cpu(found), x @ (weight.T if is_transposed else weight))


def test_a_bad_setting_of_tf32_is_refused(reopened, monkeypatch):
    monkeypatch.setenv("FLUX_TF32", "yes")
    with pytest.raises(ValueError, match="FLUX_TF32 must be 0 or 1"):
        cuda(np.ones(1))


def test_without_cublas_products_use_our_kernel(reopened, monkeypatch, caplog):
    def missing():
        raise OSError

    monkeypatch.setattr("flux.backends.cuda.cublas.load_library", missing)
    a, b = rng.standard_normal((2, 300, 300))
    np.testing.assert_allclose(flux.cpu(cuda(a) @ cuda(b)), a @ b, atol=1e-12)
    assert "cuBLAS was not found" in caplog.text


def test_a_second_gpu_works_and_does_not_mix_with_the_first(stand_in):
    a = rng.standard_normal((4, 4))
    far = flux.gpu(a, "cuda:1")
    np.testing.assert_allclose(flux.cpu(np.tanh(far @ far)), np.tanh(a @ a))
    with pytest.raises(DeviceError, match="cuda:1"):
        far + cuda(a)
    with pytest.raises(DeviceError, match="There is no cuda:2"):
        flux.gpu(a, "cuda:2")


def test_work_on_the_second_gpu_makes_no_context_on_the_first(stand_in, cupy, monkeypatch):
    def train():
        model = flux.gpu(flux.Dense(5, 3, np.arcsinh), "cuda:1")
        opt = flux.setup(flux.Descent(0.1), model)
        for _ in range(3):
            flux.train_step(loss, model, batch(), opt)
        return flux.cpu(model(cupy.asarray(flux.gpu(batch()[0], "cuda:1"))))

    monkeypatch.setattr(stand_in, "contexts", set())
    with ThreadPoolExecutor(1) as unused_thread:
        assert np.isfinite(unused_thread.submit(train).result()).all()
    assert stand_in.contexts == {1}


def test_a_thread_that_works_on_one_gpu_is_left_on_it(stand_in, cupy):
    with cupy.cuda.Device(0):
        flux.gpu(np.ones(2), "cuda:1")
        assert cupy.cuda.runtime.getDevice() == 0


@pytest.mark.parametrize(
    ("capability", "advice"),
    [((7, 0), r"sm_70.*Whatever nvidia-smi.*\[cuda12\]"), ((3, 7), "opencl"), ((99, 0), "Upgrade")],
)
def test_a_card_that_nvrtc_lacks_is_explained(stand_in, reopened, monkeypatch, capability, advice):
    monkeypatch.setattr(stand_in, "capability", capability)
    with pytest.raises(DeviceError, match=rf"NVRTC 13\.\d+ cannot build for .*{advice}"):
        cuda(np.ones(1))


@pytest.mark.parametrize("size", [3, 300_000, 2_000_000])
def test_a_host_array_may_change_as_soon_as_it_has_been_sent(size):
    host, sent = np.zeros(size, np.float32), []
    for _ in range(9):  # more than the staging memory holds of the middle size
        sent.append(cuda(host))
        host += 1
    assert [set(np.unique(each)) for each in flux.cpu(sent)] == [{i} for i in range(9)]


def test_a_graph_that_is_still_queued_keeps_its_own_numbers():
    model, x = warmed_up().model, cuda(batch()[0])
    scaled = flux.compile(lambda model, x, gain: model(x) * gain)
    first, *others = flux.cpu([scaled(model, x, float(gain)) for gain in range(1, 7)])
    np.testing.assert_allclose(others, [first * gain for gain in range(2, 7)], rtol=1e-6)


def test_profile_times_each_step_and_changes_nothing():
    twins = Twins()
    found = flux.profile(flux.train_step, loss, twins.model, cuda(batch()), twins.opt)
    assert all(kernel.seconds > 0 for kernel in found.kernels)
    assert sum(kernel.flops for kernel in found.kernels) == 2 * 8 * (2 * 5 * 4 + 3 * 4 * 3)
    assert {"forward", "backward", "update"} == {kernel.phase for kernel in found.kernels}
    twins.check()
