"""Llama (Touvron et al., 2023), with Mistral's windows and Qwen2's biases."""

from collections.abc import Callable, Sequence
from functools import partial

from flux.functional.activations.common import Activation
from flux.functional.activations.smooth import swish
from flux.functional.initialisers import Initialiser
from flux.layers.containers import Chain
from flux.layers.embedding import Embedding
from flux.layers.linear import Dense
from flux.layers.norms import RMSNorm
from flux.layers.transformer.block import TransformerBlock
from flux.layers.transformer.rotary import Rotary
from flux.models.common import small_normal
from flux.models.config import Config
from flux.models.language import LanguageModel, stored_head
from flux.models.weights import Names, Weights


class Llama(LanguageModel):
    """A language model with RMS norms, rotary positions, grouped heads and SwiGLU.

    ``window`` is one for all ``depth`` blocks, or a list with one or ``None`` for each. With
    ``tied=True`` the head is the embedding. The other options are ``TransformerBlock``'s.
    """

    def __init__(
        self,
        vocab: int,
        size: int,
        depth: int,
        *,
        nheads: int = 8,
        kv_heads: int | None = None,
        head_size: int | None = None,
        hidden: int | None = None,
        context: int = 2048,
        window: int | Sequence[int | None] | None = None,
        rotary: Rotary | None = None,
        act: Activation = swish,
        bias: bool = False,
        eps: float = 1e-6,
        attention_dropout_prob: float = 0,
        tied: bool = False,
        classes: int | None = None,
        init: Initialiser = small_normal,
    ) -> None:
        windows = window if isinstance(window, Sequence) else [window] * depth
        if len(windows) != depth:
            raise ValueError(f"Llama needs one window, or {depth}, but got {window}.")
        block = partial(
            TransformerBlock,
            nheads=nheads,
            kv_heads=kv_heads,
            head_size=head_size,
            causal=True,
            rotary=rotary or Rotary(head_size or size // nheads),
            hidden=8 * size // 3 if hidden is None else hidden,
            act=act,
            gated=True,
            norm=partial(RMSNorm, eps=eps),
            bias=bias,
            attention_dropout_prob=attention_dropout_prob,
            init=init,
        )
        self.embedding = Embedding(vocab, size, init=init)
        self.blocks = Chain(*(block(size, window=each) for each in windows))
        self.norm = RMSNorm(size, eps=eps)
        if classes or not tied:
            self.head = Dense(size, classes or vocab, bias=False, init=init)
        self.context, self.classes = context, classes


_VARIANTS = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32},
}


def configured(
    config: Config, weights: Weights, classes: int | None, init: Initialiser
) -> tuple[Llama, Callable[[Llama], Names]]:
    kind = config["model_type"]
    task = config.task(kind.capitalize(), ["ForCausalLM", "ForSequenceClassification", "Model"])
    config = config.with_defaults(hidden_act="silu", tie_word_embeddings=False, **_VARIANTS[kind])
    config.require(rope_interleaved=False, is_causal=True)
    is_tied, classes = stored_head(config, weights, task, "embed_tokens.weight", classes)
    size, nheads = config["hidden_size"], config["num_attention_heads"]
    head_size = config.get("head_dim") or size // nheads
    model = Llama(
        config["vocab_size"],
        size,
        config["num_hidden_layers"],
        nheads=nheads,
        kv_heads=config.get("num_key_value_heads"),
        head_size=head_size,
        hidden=config["intermediate_size"],
        context=config["max_position_embeddings"],
        window=_windows(config),
        rotary=_rotary(config, head_size),
        act=config.activation("hidden_act"),
        bias=True,
        eps=config.get("rms_norm_eps", 1e-6),
        attention_dropout_prob=config.get("attention_dropout") or 0,
        tied=is_tied,
        classes=classes,
        init=init,
    )
    model.pad_token = config.get("pad_token_id")
    for block in model.blocks:
        attention, mlp = block.attention, block.feedforward
        if not (config.get("attention_bias") or kind == "qwen2"):
            attention.query.bias = attention.key.bias = attention.value.bias = None
        if not config.get("attention_bias") or kind == "qwen2":
            attention.output.bias = None
        if not config.get("mlp_bias"):
            mlp.gate.bias = mlp.up.bias = mlp.down.bias = None
    return model, _names


def _windows(config: Config) -> list[int | None]:
    kind, depth = config["model_type"], config["num_hidden_layers"]
    if kind == "llama":
        config.require(sliding_window=None)
    is_windowed = kind == "mistral" or (kind == "qwen2" and config.get("use_sliding_window"))
    window = config.get("sliding_window", 4096) if is_windowed else None
    if not (types := config.get("layer_types")):
        first = config.get("max_window_layers", 28) if kind == "qwen2" else 0
        return [window if i >= first else None for i in range(depth)]
    if not set(types) <= {"full_attention", "sliding_attention"}:
        raise config.refusal("layer_types", "It supports full_attention and sliding_attention.")
    return [window if each == "sliding_attention" else None for each in types]


def _rotary(config: Config, head_size: int) -> Rotary:
    name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = Config(config.source, config | (config.get(name) or {}))
    rope.require(partial_rotary_factor=1)
    kind, base = rope.get("rope_type", rope.get("type", "default")), rope.get("rope_theta", 10000)
    is_nested = any(isinstance(each, dict) for each in (config.get(name) or {}).values())
    if is_nested or kind not in ("default", "linear", "llama3"):
        raise config.refusal(name, "It supports a rope_type of default, linear or llama3.")
    ramp = None
    if kind == "llama3":
        context = rope["original_max_position_embeddings"]
        ramp = context / rope["high_freq_factor"], context / rope["low_freq_factor"]
    return Rotary(head_size, base, stretch=1 if kind == "default" else rope["factor"], ramp=ramp)


def _names(model: Llama) -> Names:
    names = {"embed_tokens": model.embedding, "norm": model.norm}
    for i, block in enumerate(model.blocks):
        parts = {
            "input_layernorm": block.attention_norm,
            "self_attn.q_proj": block.attention.query,
            "self_attn.k_proj": block.attention.key,
            "self_attn.v_proj": block.attention.value,
            "self_attn.o_proj": block.attention.output,
            "post_attention_layernorm": block.feedforward_norm,
            "mlp.gate_proj": block.feedforward.gate,
            "mlp.up_proj": block.feedforward.up,
            "mlp.down_proj": block.feedforward.down,
        }
        names |= {f"layers.{i}.{name}": part for name, part in parts.items()}
    return names | {"score" if model.classes else "lm_head": model.head}
