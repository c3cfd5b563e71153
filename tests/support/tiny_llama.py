"""A tiny Llama's folder, as the hub would hold it, and the paper's arithmetic on its arrays."""

import json

import numpy as np

from support import optional

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 20,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 64,
}
_LAYER = "model.layers.0."


def tiny_arrays():
    square, narrow, wide = (8, 8), (4, 8), (12, 8)
    layer = {f"{name}_layernorm": (8,) for name in ("input", "post_attention")}
    layer |= {f"self_attn.{x}_proj": narrow if x in "kv" else square for x in "qkvo"}
    layer |= {"mlp.gate_proj": wide, "mlp.up_proj": wide, "mlp.down_proj": wide[::-1]}
    shapes = {"model.embed_tokens": (20, 8), "model.norm": (8,), "lm_head": (20, 8)}
    shapes |= {_LAYER + name: shape for name, shape in layer.items()}
    rng = np.random.default_rng(0)
    return {f"{n}.weight": rng.normal(0, 0.5, shape).astype("f4") for n, shape in shapes.items()}


def write_llama(folder, arrays=None, **settings):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | settings))
    save_file = optional("safetensors.numpy").save_file
    save_file(arrays or tiny_arrays(), folder / "model.safetensors", {"format": "pt"})
    return folder


def logits_by_hand(arrays, tokens):
    """Of one text, a token and a head at a time, with rotations as complex products."""
    w = {name.removeprefix(_LAYER).removesuffix(".weight"): x for name, x in arrays.items()}

    def normed(x, name):
        return x / np.sqrt(np.mean(x**2) + 1e-6) * w[name]

    def turned(head, position):
        return (head[:2] + 1j * head[2:]) * np.exp(1j * position * np.array([1, 0.01]))

    keys, values, logits = [], [], []
    for position, token in enumerate(tokens):
        x = w["model.embed_tokens"][token].astype(float)
        q, k, v = (w[f"self_attn.{n}_proj"] @ normed(x, "input_layernorm") for n in "qkv")
        keys.append(turned(k, position))
        values.append(v)
        weights = [np.exp((np.conj(keys) @ turned(h, position)).real / 2) for h in np.split(q, 2)]
        x = x + w["self_attn.o_proj"] @ np.concatenate([p / p.sum() @ values for p in weights])
        h = normed(x, "post_attention_layernorm")
        gate = w["mlp.gate_proj"] @ h
        x = x + w["mlp.down_proj"] @ (gate / (1 + np.exp(-gate)) * (w["mlp.up_proj"] @ h))
        logits.append(w["lm_head"] @ normed(x, "model.norm"))
    return np.array(logits)
