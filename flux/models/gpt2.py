"""GPT-2 (Radford et al., 2019)."""

from collections.abc import Callable
from functools import partial

from flux.functional.activations.common import Activation
from flux.functional.activations.smooth import gelu
from flux.functional.initialisers import Initialiser
from flux.layers.containers import Chain
from flux.layers.dropout import Dropout
from flux.layers.embedding import Embedding
from flux.layers.linear import Dense
from flux.layers.norms import LayerNorm
from flux.layers.transformer.block import TransformerBlock
from flux.models.common import small_normal
from flux.models.config import Config
from flux.models.language import LanguageModel, stored_head
from flux.models.weights import Names, SideBySide, Weights
from flux.tree.leaves import Array


class GPT2(LanguageModel):
    """A language model with a learnt vector for each position, and a norm before each half-block.

    With ``tied=True`` the head is the embedding. The other options are ``TransformerBlock``'s.
    """

    def __init__(
        self,
        vocab: int,
        size: int,
        depth: int,
        *,
        nheads: int = 12,
        hidden: int | None = None,
        context: int = 1024,
        act: Activation = gelu,
        eps: float = 1e-5,
        dropout_prob: float = 0,
        attention_dropout_prob: float = 0,
        tied: bool = True,
        classes: int | None = None,
        init: Initialiser = small_normal,
    ) -> None:
        block = partial(
            TransformerBlock,
            nheads=nheads,
            causal=True,
            hidden=hidden,
            act=act,
            norm=partial(LayerNorm, eps=eps),
            dropout_prob=dropout_prob,
            attention_dropout_prob=attention_dropout_prob,
            init=init,
        )
        self.embedding = Embedding(vocab, size, init=init)
        self.positions = Embedding(context, size, init=init)
        self.dropout = Dropout(dropout_prob)
        self.blocks = Chain(*(block(size) for _ in range(depth)))
        self.norm = LayerNorm(size, eps=eps)
        if classes or not tied:
            self.head = Dense(size, classes or vocab, bias=False, init=init)
        self.context, self.classes = context, classes

    def embed(self, tokens: Array, positions: Array) -> Array:
        """Add each position's vector to its token's."""
        return self.dropout(self.embedding(tokens) + self.positions(positions))


def configured(
    config: Config, weights: Weights, classes: int | None, init: Initialiser
) -> tuple[GPT2, Callable[[GPT2], Names]]:
    task = config.task("GPT2", ["LMHeadModel", "ForSequenceClassification", "Model"])
    config = config.with_defaults(activation_function="gelu_new", tie_word_embeddings=True)
    config.require(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
    config.require(add_cross_attention=False, is_causal=True)
    is_tied, classes = stored_head(config, weights, task, "wte.weight", classes)
    model = GPT2(
        config["vocab_size"],
        config["n_embd"],
        config["n_layer"],
        nheads=config["n_head"],
        hidden=config.get("n_inner"),
        context=config["n_positions"],
        act=config.activation("activation_function"),
        eps=config.get("layer_norm_epsilon", 1e-5),
        dropout_prob=config.get("resid_pdrop", 0.1),
        attention_dropout_prob=config.get("attn_pdrop", 0.1),
        tied=is_tied,
        classes=classes,
        init=init,
    )
    model.dropout = Dropout(config.get("embd_pdrop", 0.1))
    model.pad_token = config.get("pad_token_id")
    return model, _names


def _names(model: GPT2) -> Names:
    names = {"wte": model.embedding, "wpe": model.positions, "ln_f": model.norm}
    for i, block in enumerate(model.blocks):
        attention = block.attention
        parts = {
            "ln_1": block.attention_norm,
            "attn.c_attn": SideBySide([attention.query, attention.key, attention.value]),
            "attn.c_proj": SideBySide([attention.output]),
            "ln_2": block.feedforward_norm,
            "mlp.c_fc": SideBySide([block.feedforward.up]),
            "mlp.c_proj": SideBySide([block.feedforward.down]),
        }
        names |= {f"h.{i}.{name}": part for name, part in parts.items()}
    return names | {"score" if model.classes else "lm_head": model.head}
