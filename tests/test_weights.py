"""Weights as plain data, as safetensors, and in PyTorch's layouts."""

import copy

import numpy as np
import pytest
from support import optional

import flux
from flux import BatchNorm, Chain, Dense


def network():
    return Chain(Dense(2, 3, bias=False), flux.relu, Chain(norm=BatchNorm(3), head=Dense(3, 1)))


def shuffled(model, seed=0):
    rng = np.random.default_rng(seed)
    return flux.fmap(lambda a: rng.uniform(0.1, 0.6, a.shape).astype(a.dtype), model)


def flat(model):
    return flux.destructure(model, state=True)[0].tolist()


def test_state_is_plain_nested_data_that_shares_the_models_arrays():
    model = network()
    first, nothing, last = flux.state(model)
    assert first.keys() == {"weight", "bias"} and first["bias"] is None and nothing is None
    assert first["weight"] is model[0].weight
    assert last["norm"].keys() == {"bias", "gain", "mean", "variance"}
    assert last["norm"]["mean"] is model[2]["norm"].mean.value


@pytest.mark.parametrize(
    "form", [flux.state, flux.identity, lambda m: copy.deepcopy(flux.state(m))]
)
def test_loadmodel_copies_from_a_state_or_a_model(form):
    source, model = shuffled(network()), network()
    assert flux.loadmodel(model, form(source)) is model
    assert flat(model) == flat(source)
    assert not np.shares_memory(model[2][0].mean.value, source[2][0].mean.value)


def test_loadmodel_reads_everything_before_it_writes():
    a, b = np.zeros(1), np.ones(1)
    assert flux.loadmodel([a, b], [b, a]) == [1, 0]
    frozen = np.broadcast_to(5.0, 1)
    with pytest.raises(ValueError, match=r"model\[1\] is read-only"):
        flux.loadmodel([a, frozen], [np.full(1, 9.0), np.full(1, 9.0)])
    assert a == 1


def test_a_bias_that_was_off_loads_as_zeros_but_a_bias_is_never_dropped(tmp_path):
    flux.save(tmp_path / "m.h5", Dense(2, 3, bias=False))
    assert not flux.load(tmp_path / "m.h5", shuffled(Dense(2, 3))).bias.any()
    with pytest.raises(ValueError, match=r"model\.bias is switched off"):
        flux.loadmodel(Dense(2, 3, bias=False), Dense(2, 3))


@pytest.mark.parametrize("layout", ["flux", "torch"])
def test_weights_go_to_safetensors_and_back(tmp_path, layout):
    read = optional("safetensors.numpy").load_file
    path, source = tmp_path / "m.safetensors", shuffled(network())
    flux.save(path, source, layout=layout)
    assert flat(flux.load(path, network(), layout=layout)) == flat(source)
    assert flat(flux.loadmodel(network(), read(path), layout=layout)) == flat(source)
    assert read(path)["0.weight"].shape == ((3, 2) if layout == "torch" else (2, 3))
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(ValueError, match=r"m\.safetensors is cut short"):
        flux.load(path, network(), layout=layout)


def test_a_file_that_pytorch_wrote_in_bfloat16_loads_and_asks_for_its_layout(tmp_path):
    torch = optional("torch")
    theirs, path = torch.nn.Linear(3, 3).bfloat16(), tmp_path / "m.safetensors"
    optional("safetensors.torch").save_file(theirs.state_dict(), path, {"format": "pt"})
    for ours in (
        flux.load(path, Dense(3, 3), layout="torch"),
        flux.loadmodel(Dense(3, 3), theirs.state_dict(), layout="torch"),
    ):
        np.testing.assert_array_equal(ours.weight.T, theirs.weight.float().detach())
    # The weight is square, so it would load untransposed without a word.
    with pytest.raises(ValueError, match="layout='torch'"):
        flux.load(path, Dense(3, 3))
    with pytest.raises(ValueError, match="layout='torch'"):
        flux.loadmodel(Dense(3, 3), theirs.state_dict())


def channels_first(module, x):
    return module(x.movedim(-1, 1)).movedim(1, -1)


def directly(module, x):
    y = module(x)
    return y[0] if isinstance(y, tuple) else y


def attending(module, x):
    return module(x, x[..., : module.kdim], x[..., : module.vdim])[0]


class Cross(flux.MultiHeadAttention):
    def __call__(self, x):
        return super().__call__(x, x[..., :3], x[..., :2])


SEQUENCES = "batch_first=True"
TWINS = [
    ("Dense(4, 5)", "Linear(4, 5)", directly),
    ("Conv((2,), 4, 6, groups=2)", "Conv1d(4, 6, 2, groups=2)", channels_first),
    ("Conv((2,), 4, 4, flip=True, bias=False)", "Conv1d(4, 4, 2, bias=False)", channels_first),
    (
        "ConvTranspose((3,), 4, 6, stride=2, groups=2)",
        "ConvTranspose1d(4, 6, 3, 2, groups=2)",
        channels_first,
    ),
    ("BatchNorm(4)", "BatchNorm1d(4)", channels_first),
    (
        "InstanceNorm(4, affine=True, track_stats=True)",
        "InstanceNorm1d(4, 1e-5, 0.1, True, True)",
        channels_first,
    ),
    ("GroupNorm(4, 2)", "GroupNorm(2, 4)", channels_first),
    ("LayerNorm(3, 4)", "LayerNorm((3, 4))", directly),
    ("RMSNorm(4)", "RMSNorm(4, 1e-5)", directly),
    ("RNN(4, 2)", f"RNN(4, 2, {SEQUENCES})", directly),
    ("LSTM(4, 2)", f"LSTM(4, 2, {SEQUENCES})", directly),
    ("LSTM(4, 2, bias=False)", f"LSTM(4, 2, bias=False, {SEQUENCES})", directly),
    ("GRU(4, 2, recurrent_bias=True)", f"GRU(4, 2, {SEQUENCES})", directly),
    ("Bidirectional(LSTM(4, 2))", f"LSTM(4, 2, bidirectional=True, {SEQUENCES})", directly),
    (
        "MultiHeadAttention(4, nheads=2, bias=True)",
        f"MultiheadAttention(4, 2, {SEQUENCES})",
        attending,
    ),
    (
        "Cross((4, 3, 2), 4, 4, nheads=2)",
        f"MultiheadAttention(4, 2, bias=False, kdim=3, vdim=2, {SEQUENCES})",
        attending,
    ),
    ("Chain(Embedding(4, 3), Dense(3, 2))", "Sequential(Embedding(4, 3), Linear(3, 2))", directly),
]


@pytest.mark.parametrize(("ours", "theirs", "call"), TWINS, ids=[ours for ours, _, _ in TWINS])
def test_weights_cross_to_and_from_pytorch_and_give_the_same_outputs(ours, theirs, call):
    torch = optional("torch")
    rng = np.random.default_rng(0)
    x = rng.integers(4, size=(2, 3)) if "Embedding" in ours else rng.random((2, 3, 4), np.float32)
    layer, module = eval(ours, vars(flux) | {"Cross": Cross}), eval(theirs, vars(torch.nn)).eval()

    def assert_agree():
        np.testing.assert_allclose(layer(x), call(module, torch.tensor(x)).detach(), 1e-4, 1e-5)

    for tensor in module.state_dict().values():
        tensor.copy_(torch.tensor(rng.uniform(0.1, 0.6, tensor.shape)))
    flux.loadmodel(layer, module.state_dict(), layout="torch")
    assert_agree()
    layer = shuffled(layer, 1)
    module.load_state_dict({k: torch.tensor(a) for k, a in flux.state(layer, "torch").items()})
    assert_agree()


def test_a_two_dimensional_kernel_keeps_its_orientation():
    torch = optional("torch")
    theirs, x = torch.nn.Conv2d(2, 3, (2, 3)), flux.rand32(1, 4, 5, 2)
    ours = flux.loadmodel(flux.Conv((2, 3), 2, 3), theirs.state_dict(), layout="torch")
    np.testing.assert_allclose(ours(x), channels_first(theirs, torch.tensor(x)).detach(), atol=1e-6)


def test_a_gru_without_the_second_bias_refuses_weights_that_need_it():
    weights = flux.state(shuffled(Chain(flux.GRU(2, 2, recurrent_bias=True))), layout="torch")
    with pytest.raises(ValueError, match=r"GRU\(2, 2\) at model\[0\].*recurrent_bias=True"):
        flux.loadmodel(Chain(flux.GRU(2, 2)), weights, layout="torch")


def test_a_new_head_can_be_left_out_of_pytorchs_weights():
    source, model = shuffled(Chain(Dense(2, 3), Dense(3, 4))), Chain(Dense(2, 3), Dense(3, 9))
    with pytest.warns(UserWarning, match=r"model\[1\] \(weight\) has shape \(9, 3\)"):
        flux.loadmodel(model, flux.state(source, "torch"), strict=False, layout="torch")
    assert flat(model[0]) == flat(source[0])


def test_what_a_subclass_or_an_activation_adds_crosses_in_pytorchs_layout_too():
    def model():
        dense, rnn = Dense(2, 2, flux.Scale(2)), flux.LSTM(2, 2)
        dense.low_rank, dense.adapter, rnn.cell.start = np.ones(3), Dense(2, 3), np.ones(2)
        return [dense, rnn]

    source = shuffled(model())
    weights = flux.state(source, layout="torch")
    assert weights["0.adapter.weight"].shape == (3, 2)
    assert {"0.act.gain", "0.low_rank", "1.cell.start", "1.weight_ih_l0"} < weights.keys()
    assert flat(flux.loadmodel(model(), weights, layout="torch")) == flat(source)


def test_weights_of_unknown_origin_need_a_layout(tmp_path):
    tensors = dict(optional("torch").nn.Linear(3, 3).state_dict())
    optional("safetensors.torch").save_file(tensors, tmp_path / "m.safetensors")
    with pytest.raises(ValueError, match="layout='torch'"):
        flux.load(tmp_path / "m.safetensors", Dense(3, 3))
    with pytest.raises(ValueError, match="layout='torch'"):
        flux.loadmodel(Dense(3, 3), tensors)
