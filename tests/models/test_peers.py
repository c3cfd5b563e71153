"""Each family against its own library: on tiny random models that it writes, and on real ones."""

import json
import os
from functools import partial

import numpy as np
import pytest
from support import optional
from support.peers import (
    assert_close,
    assert_same_greedy_tokens,
    assert_same_on_text,
    hub_folder,
    import_timm,
    output_of,
)

import flux
from flux.models import pretrained

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4}
TEXT = SIZES | {"vocab_size": 50, "max_position_embeddings": 64, "pad_token_id": 0}
SETTINGS = {
    **dict.fromkeys(["Llama", "Mistral", "Qwen2"], TEXT | {"num_key_value_heads": 2}),
    "GPT2": TEXT | {"bos_token_id": 1, "eos_token_id": 1},
    "Bert": TEXT,
    "DistilBert": TEXT | {"hidden_dim": 40},
    "ViT": SIZES | {"image_size": 12, "patch_size": 4},
    "ResNet": {"embedding_size": 8, "hidden_sizes": [8, 16, 32], "depths": [2, 1, 2]},
}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 32, "rope_theta": 50.0}
WINDOWS = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}


def scrambled(peer):
    """Fresh biases are zeros and fresh gains ones, which would hide a mix-up among them."""
    optional("torch").manual_seed(0)
    for name, tensor in peer.state_dict().items():
        if name.endswith("running_var") or (name.endswith("weight") and tensor.ndim == 1):
            tensor.uniform_(0.5, 1.5)
        elif tensor.is_floating_point():
            tensor.normal_(0, tensor[0].numel() ** -0.5 if tensor.ndim == 4 else 0.3)
    return peer.eval()


def written(folder, family, task, **settings):
    transformers = optional("transformers")
    config = getattr(transformers, f"{family}Config")(**SETTINGS[family] | settings)
    peer = scrambled(getattr(transformers, family + task)(config))
    peer.save_pretrained(folder, max_shard_size="20KB")
    return peer


def random_tokens(vocab, shape=(3, 9)):
    return np.random.default_rng(0).integers(1, vocab, shape)


@pytest.mark.parametrize(
    ("family", "task", "settings"),
    [
        ("Llama", "ForCausalLM", {}),
        ("Llama", "ForCausalLM", {"tie_word_embeddings": True, "head_dim": 6, "mlp_bias": True}),
        ("Llama", "ForCausalLM", {"rope_parameters": LLAMA_3, "attention_bias": True}),
        ("Llama", "ForCausalLM", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
        ("Llama", "ForSequenceClassification", {"num_labels": 3, "rms_norm_eps": 0.1}),
        ("Mistral", "ForCausalLM", {"sliding_window": 4, "num_key_value_heads": 1}),
        ("Mistral", "ForCausalLM", {"sliding_window": None, "hidden_act": "gelu"}),
        ("Qwen2", "ForCausalLM", {"sliding_window": 3, "max_window_layers": 0}),
        ("Qwen2", "ForCausalLM", WINDOWS),
        ("GPT2", "LMHeadModel", {"n_inner": 20, "layer_norm_epsilon": 0.1}),
        ("GPT2", "LMHeadModel", {"tie_word_embeddings": False, "activation_function": "relu"}),
        ("GPT2", "ForSequenceClassification", {}),
        ("Bert", "Model", {"layer_norm_eps": 0.1}),
        ("Bert", "ForMaskedLM", {}),
        ("Bert", "ForMaskedLM", {"tie_word_embeddings": False}),
        ("Bert", "ForPreTraining", {}),
        ("Bert", "ForSequenceClassification", {"num_labels": 1}),
        ("Bert", "ForTokenClassification", {"num_labels": 5}),
        ("Bert", "ForQuestionAnswering", {}),
        ("DistilBert", "Model", {"sinusoidal_pos_embds": True}),
        ("DistilBert", "ForMaskedLM", {}),
        ("DistilBert", "ForSequenceClassification", {"activation": "relu"}),
        ("DistilBert", "ForTokenClassification", {}),
        ("DistilBert", "ForQuestionAnswering", {}),
    ],
)
def test_a_tiny_model_of_text(family, task, settings, tmp_path):
    peer, tokens = written(tmp_path, family, task, **settings), random_tokens(50)
    model = pretrained(tmp_path)
    assert_same_on_text(model, peer, tokens, 1e-4)
    if task in ("ForCausalLM", "LMHeadModel"):
        assert_same_greedy_tokens(model, peer, [[5, 9, 2, 7, 7, 3], [8, 1]], 32, compile=False)

    classifier = pretrained(tmp_path, classes=7)
    assert classifier(tokens).shape == ((3, 9, 7) if "Token" in task else (3, 7))
    assert np.array_equal(classifier.features(tokens), model.features(tokens))


DROPOUTS = {
    "Llama": ["attention_dropout"],
    "GPT2": ["embd_pdrop", "attn_pdrop", "resid_pdrop"],
    "Bert": ["hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout"],
    "DistilBert": ["dropout", "attention_dropout", "seq_classif_dropout", "qa_dropout"],
}
HEADS = "MaskedLM", "SequenceClassification", "TokenClassification", "QuestionAnswering"


@pytest.mark.parametrize(
    ("family", "task"),
    [("Llama", "ForCausalLM"), ("GPT2", "LMHeadModel"), ("GPT2", "ForSequenceClassification")]
    + [(family, f"For{head}") for family in ("Bert", "DistilBert") for head in HEADS],
)
def test_training_drops_in_the_same_places(family, task, tmp_path, monkeypatch):
    """Both get a dropout that is a curve of its rate, so that a missing or misplaced one shows."""
    rates = {name: (i + 2) / 10 for i, name in enumerate(DROPOUTS[family])}
    peer, tokens = written(tmp_path, family, task, **rates), random_tokens(50)
    peer.set_attn_implementation("eager")
    functional = optional("torch").nn.functional
    monkeypatch.setattr(functional, "dropout", lambda x, p, *_, **__: x * (1 + p * x.tanh()))
    monkeypatch.setattr(flux.Dropout, "__call__", lambda self, x: x * (1 + self.p * np.tanh(x)))
    monkeypatch.setattr(peer, "eval", peer.train)
    assert_close(pretrained(tmp_path)(tokens), output_of(peer, input_ids=tokens), 1e-4)


def test_the_segments_of_a_pair(tmp_path):
    peer, tokens = written(tmp_path, "Bert", "ForSequenceClassification"), random_tokens(50)
    wanted = output_of(peer, input_ids=tokens, token_type_ids=tokens % 2)
    assert_close(pretrained(tmp_path)(tokens, segments=tokens % 2), wanted, 1e-4)


@pytest.mark.parametrize("family", ["Qwen2", "GPT2"])
def test_a_classifier_of_texts_that_end_in_the_pad_token(family, tmp_path):
    peer, tokens = written(tmp_path, family, "ForSequenceClassification"), random_tokens(50)
    tokens[0, -1:] = tokens[1, -4:] = 0
    assert_close(pretrained(tmp_path)(tokens), output_of(peer, input_ids=tokens), 1e-4)


def test_the_settings_of_an_older_transformers(tmp_path):
    peer = written(tmp_path, "Qwen2", "ForCausalLM", rope_parameters=LLAMA_3, **WINDOWS)
    config = json.loads((tmp_path / "config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    del config["layer_types"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same_on_text(pretrained(tmp_path), peer, random_tokens(50), 1e-4)


@pytest.mark.parametrize(
    ("family", "task", "settings"),
    [
        ("ViT", "ForImageClassification", {"num_labels": 5}),
        ("ViT", "Model", {"qkv_bias": False, "image_size": [8, 12], "num_channels": 1}),
        ("ResNet", "ForImageClassification", {"num_labels": 5}),
        ("ResNet", "ForImageClassification", {"layer_type": "basic"}),
    ],
)
def test_a_tiny_model_of_images(family, task, settings, tmp_path):
    peer = written(tmp_path, family, task, **settings)
    images = flux.randn32(2, *settings.get("image_size", (12, 12)), peer.config.num_channels)
    wanted = output_of(peer, pixel_values=np.moveaxis(images, -1, 1))
    assert_close(pretrained(tmp_path)(images), wanted, 1e-4)
    assert pretrained(tmp_path, classes=7)(images).shape == (2, 7)


def timm_logits(peer, images):
    return peer.eval()(optional("torch").tensor(images).movedim(-1, 1)).detach().numpy()


@pytest.mark.parametrize("name", ["resnet18", "resnet50", "wide_resnet50_2", "resnext50_32x4d"])
def test_a_tiny_resnet_of_timms(name, tmp_path):
    timm, sizes = import_timm(), {"layers": [1, 2, 1, 1], "channels": [16, 16, 32, 32]}
    peer = scrambled(timm.create_model(name, num_classes=5, **sizes))
    timm.models._hub.save_for_hf(peer, tmp_path, model_args=sizes, safe_serialization=True)
    images = flux.randn32(2, 40, 33, 3)
    assert_close(pretrained(tmp_path)(images), timm_logits(peer, images), 1e-4)
    assert pretrained(tmp_path, classes=7)(images).shape == (2, 7)


SMALLEST = ["sentence-transformers/all-MiniLM-L6-v2", "timm/resnet18.a1_in1k"]
SMALLEST += ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
REAL = os.environ.get("FLUX_TEST_MODELS", "").split() or SMALLEST


@pytest.mark.parametrize("name", REAL)
def test_a_real_model(name, native, record_property):
    folder = hub_folder(name)
    model = pretrained(name if os.environ.get("CI") else folder)
    run, images = partial(flux.predict, model), flux.randn32(2, 224, 224, 3)
    if name.startswith("timm/"):
        peer = import_timm().create_model(f"local-dir:{folder}", pretrained=True)
        record_property("error", assert_close(run(images), timm_logits(peer, images), 1e-3))
        return
    transformers = optional("transformers")
    (kind,) = transformers.AutoConfig.from_pretrained(folder).architectures
    peer = getattr(transformers, kind).from_pretrained(folder, dtype="float32")
    if "Image" in kind:
        wanted = output_of(peer, pixel_values=np.moveaxis(images, -1, 1))
        record_property("error", assert_close(run(images), wanted, 1e-3))
        return
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts = "The history of the city begins in the year", "A good film is one that makes you think"
    prompts = [tokenizer.encode(text) for text in texts]
    tokens = np.array([prompt[:9] for prompt in prompts])
    record_property("error", assert_same_on_text(lambda *x: run(x), peer, tokens, 1e-3))
    if isinstance(model, flux.models.LanguageModel):
        assert_same_greedy_tokens(model, peer, [prompts[0], prompts[1][:4]], 32)
