"""What `pretrained` reads, and what it refuses. None of this needs the network or a peer."""

import json
import re
import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import optional
from support.memory import peak_bytes
from support.tiny_llama import logits_by_hand, tiny_arrays, write_llama

import flux
from flux.core.randomness import stream_state
from flux.io import safetensors
from flux.models import pretrained

TOKENS = [3, 1, 19, 0, 7]
WORDS, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
UNSET = {"rope_scaling": None, "partial_rotary_factor": None, "pruned_heads": {}}


def assert_is(model, arrays):
    assert_allclose(model(TOKENS), logits_by_hand(arrays, TOKENS), atol=1e-5)


@pytest.mark.parametrize("slab", [2**16, 24, 1])
def test_a_folder_gives_the_papers_model_and_draws_nothing(slab, tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors, "_SLAB_SIZE", slab)
    before, model = stream_state(), pretrained(str(write_llama(tmp_path, **UNSET)))
    assert_is(model, tiny_arrays())
    assert stream_state() == before
    assert all(p.flags.c_contiguous and p.flags.writeable for p in flux.params(model))
    assert sum(p.size for p in flux.params(model)) == sum(x.size for x in tiny_arrays().values())


def test_shards_beside_another_copy_of_the_weights(tmp_path):
    (write_llama(tmp_path) / "model.safetensors").rename(tmp_path / "consolidated.safetensors")
    homes = {n: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, n in enumerate(tiny_arrays())}
    for shard in set(homes.values()):
        part = {name: x for name, x in tiny_arrays().items() if homes[name] == shard}
        optional("safetensors.numpy").save_file(part, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert_is(pretrained(tmp_path), tiny_arrays())
    (tmp_path / shard).unlink()
    with pytest.raises(FileNotFoundError, match=f"{shard} is missing"):
        pretrained(tmp_path)


@pytest.mark.parametrize("stored", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("dtype", "convert"),
    [("float16", flux.f16), ("bfloat16", flux.bf16), (np.float64, flux.f64)],
)
def test_a_dtype_is_the_same_as_converting_afterwards(stored, dtype, convert, tmp_path):
    arrays = {name: x.astype(stored) for name, x in tiny_arrays().items()}
    model = pretrained(write_llama(tmp_path, arrays))
    assert_is(model, {name: x.astype(np.float32) for name, x in arrays.items()})
    loaded = pretrained(tmp_path, dtype)
    for found, wanted in zip(flux.params(loaded), flux.params(convert(model)), strict=True):
        assert found.dtype == wanted.dtype and found.tobytes() == wanted.tobytes()
    assert_allclose(loaded(TOKENS), model(TOKENS), atol=0.05)


def test_loading_takes_little_more_memory_than_the_model(tmp_path):
    large = dict.fromkeys([WORDS, HEAD], np.ones((200_000, 8), ml_dtypes.bfloat16))
    write_llama(tmp_path, tiny_arrays() | large, vocab_size=200_000)
    model = pretrained(tmp_path)  # first, as it imports numpy.ma
    peak = peak_bytes(pretrained, tmp_path)
    assert peak < 1.1 * sum(p.nbytes for p in flux.params(model))


@pytest.mark.parametrize("kept", [[WORDS], [HEAD], [WORDS, HEAD]])
def test_a_tied_head_under_either_name_or_both(kept, tmp_path):
    arrays = tiny_arrays()
    arrays[HEAD] = arrays[WORDS].copy()
    stored = {name: x for name, x in arrays.items() if name in kept or name not in (WORDS, HEAD)}
    model = pretrained(write_llama(tmp_path, stored, tie_word_embeddings=True))
    assert model.head is None
    assert_is(model, arrays)
    assert_array_equal(pretrained(tmp_path, classes=2).features(TOKENS), model.features(TOKENS))


def test_a_classifier_reads_the_last_token_that_is_not_the_pad_token(tmp_path):
    model = pretrained(write_llama(tmp_path, pad_token_id=0), classes=3)
    wanted = model.head(model.features(TOKENS)[-1])  # which holds a 0 in its middle
    for mask in None, [1] * 7, [1] * 6 + [0]:
        assert_allclose(model([*TOKENS, 0, 0], mask), wanted, atol=1e-6)


def test_a_head_that_differs_is_not_tied_away(tmp_path):
    assert_is(pretrained(write_llama(tmp_path, tie_word_embeddings=True)), tiny_arrays())


def test_a_new_head_is_the_same_on_every_load(tmp_path):
    first, second = (pretrained(write_llama(tmp_path), classes=3) for _ in range(2))
    assert first([TOKENS]).shape == (1, 3) and first.head.weight.std() > 0.01
    assert_array_equal(first([TOKENS]), second([TOKENS]))
    assert_array_equal(first.features(TOKENS), pretrained(tmp_path).features(TOKENS))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "t5", "architectures": ["T5Model"]}, "model_type='t5'.* That is T5Model"),
        ({"architectures": ["LlamaForDancing"]}, r"architectures=\['LlamaForDancing'\]"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "rope_scaling=.*'yarn'"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rope_parameters=.*'dynamic'"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "rope_parameters="),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"rope_scaling": {"rope_type": "linear"}}, "lacks factor"),
        ({"rope_interleaved": True}, "rope_interleaved=True"),
        ({"hidden_act": "xielu"}, "hidden_act='xielu'"),
        ({"layer_types": ["linear_attention"]}, "layer_types="),
        ({"quantization_config": {"bits": 4}}, "quantization_config="),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map=.* never runs"),
        ({"num_hidden_layers": 2}, r"layers.1.input_layernorm.weight is not stored"),
        ({"intermediate_size": 10}, r"gate_proj.weight has shape \(12, 8\), not \(10, 8\)"),
        ({"attention_bias": True}, "q_proj.bias is not stored"),
    ],
)
def test_what_flux_would_compute_differently_is_refused_by_name(settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        pretrained(write_llama(tmp_path, **settings))


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True},
        {"model_type": "gpt2", "scale_attn_weights": False},
        {"model_type": "bert", "position_embedding_type": "relative_key"},
        {"model_type": "bert", "is_decoder": True},
        {"model_type": "vit", "pruned_heads": {"0": [1]}},
        {"model_type": "resnet", "downsample_in_bottleneck": True},
        {"architecture": "resnet50d"},
        {"architecture": "resnet18", "global_pool": "max"},
        {"architecture": "resnet18", "model_args": {"output_stride": 8}},
    ],
)
def test_the_other_families_refuse_too(config, tmp_path):
    (write_llama(tmp_path) / "config.json").write_text(json.dumps(config))
    name, value = [*config.items()][-1]
    with pytest.raises(ValueError, match=re.escape(f"has {name}={value!r}")):
        pretrained(tmp_path)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (
            {"model.layers.0.self_attn.q_norm.weight": np.ones(4, "f4")},
            "q_norm.weight has no place",
        ),
        ({"norm.weight": np.ones(8, "f4")}, "norm.weight has no place"),
        ({HEAD: None}, "lm_head.weight is not stored"),
        ({NORM: np.ones(8, np.int8)}, "norm.weight holds int8"),
        ({NORM: np.full(8, 1e6, "f4")}, "norm.weight, which does not fit float16"),
    ],
)
def test_no_weight_is_left_out_or_left_unset(changed, message, tmp_path):
    arrays = {name: x for name, x in (tiny_arrays() | changed).items() if x is not None}
    with pytest.raises(ValueError, match=message):
        pretrained(write_llama(tmp_path, arrays), np.float16)


@pytest.mark.parametrize("where", [None, "query", ["query", "head"]])
def test_lora_trains_a_new_head_in_full_and_saves_it(where, tmp_path):
    base, file = pretrained(write_llama(tmp_path), classes=3), tmp_path / "adapters.h5"
    before, tuned = base(TOKENS), flux.lora(base, 2, where=where)
    texts, labels = np.array([TOKENS]), np.array([0])
    flux.fit(tuned, texts, labels, flux.logitcrossentropy, flux.Adam(0.1), compile=False)
    assert not np.array_equal(tuned.head.weight, base.head.weight)
    flux.save(file, flux.adapters(tuned))
    again = flux.load(file, flux.lora(base, 2, where=where))
    assert_allclose(flux.merge_lora(again)(TOKENS), tuned(TOKENS), atol=1e-5)
    assert_array_equal(base(TOKENS), before)
    with pytest.raises(ValueError, match="but a new head"):
        flux.lora(base, 2, where="head")


def test_folders_that_are_not_whole(tmp_path):
    for nowhere in tmp_path, tmp_path / "absent", "./absent":
        with pytest.raises(FileNotFoundError, match="not a model's folder"):
            pretrained(nowhere)
    weights = write_llama(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(ValueError, match="cut short"):
        pretrained(tmp_path)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="pickle"):
        pretrained(tmp_path)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ValueError, match="not a JSON object"):
        pretrained(tmp_path)
    (tmp_path / "config.json").rename(tmp_path / "adapter_config.json")
    with pytest.raises(ValueError, match="adapters of PEFT's"):
        pretrained(tmp_path)


@pytest.mark.parametrize(
    "option",
    [*({"dtype": x} for x in (np.int8, None, "auto")), {"classes": 0}, {"revision": "main"}],
)
def test_a_wrong_option_is_named(option, tmp_path):
    with pytest.raises(ValueError, match=next(iter(option))):
        pretrained(write_llama(tmp_path), **option)


def test_the_hub_is_asked_for_weights_only_of_a_known_family(tmp_path, monkeypatch):
    asked = []

    def snapshot_download(name, revision, allow_patterns, **_):
        asked.append((name, revision, allow_patterns))
        return str(tmp_path / "c0ffee")

    hub = SimpleNamespace(snapshot_download=snapshot_download)
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    write_llama(tmp_path / "c0ffee")
    assert_is(pretrained("someone/tiny", revision="v1"), tiny_arrays())
    assert [call[:2] for call in asked] == [("someone/tiny", "v1"), ("someone/tiny", "c0ffee")]
    assert all(file.endswith((".json", ".safetensors")) for *_, files in asked for file in files)

    write_llama(tmp_path / "c0ffee", model_type="t5")
    with pytest.raises(ValueError, match="someone/tiny has model_type"):
        pretrained("someone/tiny")
    assert asked[2:] == [("someone/tiny", None, ["config.json", "adapter_config.json"])]

    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ImportError, match=r"pip install .*\[hub\]"):
        pretrained("someone/tiny")
