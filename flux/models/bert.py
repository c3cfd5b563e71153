"""BERT (Devlin et al., 2018), and DistilBERT (Sanh et al., 2019), which has no segments."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from flux.core.operands import as_array
from flux.errors import ShapeError
from flux.functional.activations.common import Activation, relu
from flux.functional.activations.smooth import gelu_erf
from flux.functional.initialisers import Initialiser, zeros32
from flux.layers.containers import Chain, Composite
from flux.layers.dropout import Dropout
from flux.layers.embedding import Embedding
from flux.layers.linear import Dense
from flux.layers.norms import LayerNorm
from flux.layers.padded import call_with
from flux.layers.transformer.block import TransformerBlock
from flux.models.common import Tokens, at_edge, is_packed, mask_from, small_normal
from flux.models.config import Config
from flux.models.weights import Names, Weights
from flux.ops.products import weighted
from flux.tree.layer import Layer
from flux.tree.leaves import Array


class BERT(Composite):
    """An encoder of text, in which every token sees every other.

    With a number of ``classes``, a head classifies each text from its first token, or with
    ``per_token=True`` each token. ``segments`` is the number of texts that one input may join, and
    0 for DistilBERT. The other options are ``TransformerBlock``'s.
    """

    def __init__(
        self,
        vocab: int,
        size: int,
        depth: int,
        *,
        nheads: int = 12,
        hidden: int | None = None,
        context: int = 512,
        segments: int = 2,
        act: Activation = gelu_erf,
        eps: float = 1e-12,
        dropout_prob: float = 0,
        attention_dropout_prob: float = 0,
        classes: int | None = None,
        per_token: bool = False,
        init: Initialiser = small_normal,
    ) -> None:
        block = partial(
            TransformerBlock,
            nheads=nheads,
            hidden=hidden,
            act=act,
            norm=partial(LayerNorm, eps=eps),
            norm_first=False,
            dropout_prob=dropout_prob,
            attention_dropout_prob=attention_dropout_prob,
            init=init,
        )
        self.embedding = Embedding(vocab, size, init=init)
        self.positions = Embedding(context, size, init=init)
        self.segments = Embedding(segments, size, init=init) if segments else None
        self.norm, self.dropout = LayerNorm(size, eps=eps), Dropout(dropout_prob)
        self.blocks = Chain(*(block(size) for _ in range(depth)))
        self.pooler = Dense(size, size, np.tanh, init=init) if classes and not per_token else None
        self.head_dropout = Dropout(dropout_prob)
        self.head: Layer | None = Dense(size, classes, init=init) if classes else None
        self.context, self.per_token = context, per_token

    def __call__(
        self, tokens: Array, mask: Array = None, segments: Array = None, *, lengths: Array = None
    ) -> Array:
        """Return the logits, or with no head each token's hidden state.

        ``mask`` is true for real tokens, or ``lengths`` counts them. ``segments`` says which text
        of a pair each belongs to.
        """
        if is_packed(tokens, mask, segments, lengths):
            return call_with(self, tokens)
        mask = mask_from(self, tokens, mask, lengths)
        x = self.features(tokens, mask, segments)
        if self.head is None:
            return x
        if not self.per_token:
            x = at_edge(x, mask, last=False)
            x = x if self.pooler is None else self.pooler(x)
        return self.head(self.head_dropout(x))

    def features(
        self, tokens: Array, mask: Array = None, segments: Array = None, *, lengths: Array = None
    ) -> Array:
        """Return the hidden state of each token."""
        batch = Tokens(self, tokens, mask_from(self, tokens, mask, lengths), self.context)
        x = self.embedding(batch.ids) + self.positions(batch.positions)
        if segments is not None and (shape := as_array(segments).shape) != x.shape[:-1]:
            raise ShapeError(f"BERT needs segments of shape {x.shape[:-1]} but got {shape}.")
        if self.segments is not None:
            x = x + (self.segments.weight[0] if segments is None else self.segments(segments))
        elif segments is not None:
            raise TypeError("This model, like DistilBERT, has no segments. Leave them out.")
        x = self.dropout(self.norm(x))
        for block in self.blocks:
            x = block(x, mask=batch.visible)
        return x


class WordHead(Layer):
    """Scores each word of the vocabulary, as the one that a ``[MASK]`` hides."""

    def __init__(self, words: Array, act: Activation, eps: float, init: Initialiser) -> None:
        vocab, size = words.shape
        self.dense, self.norm = Dense(size, size, act, init=init), LayerNorm(size, eps=eps)
        self.words, self.bias = words, zeros32(vocab)

    def __call__(self, x: Array) -> Array:
        return weighted(self.norm(self.dense(x)), self.words.T) + self.bias


_CLASSIFIERS = ["ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"]
_WORDS = "embeddings.word_embeddings.weight"


def configured(
    config: Config, weights: Weights, classes: int | None, init: Initialiser
) -> tuple[BERT, Callable[[BERT], Names]]:
    task = config.task("Bert", ["Model", "ForMaskedLM", "ForPreTraining", *_CLASSIFIERS])
    config = config.with_defaults(hidden_act="gelu", layer_norm_eps=1e-12)
    config.require(position_embedding_type="absolute", is_decoder=False, add_cross_attention=False)
    size, act = config["hidden_size"], config.activation("hidden_act")
    model = BERT(
        config["vocab_size"],
        size,
        config["num_hidden_layers"],
        nheads=config["num_attention_heads"],
        hidden=config["intermediate_size"],
        context=config["max_position_embeddings"],
        segments=config.get("type_vocab_size", 2),
        act=act,
        eps=config["layer_norm_eps"],
        dropout_prob=config.get("hidden_dropout_prob", 0.1),
        attention_dropout_prob=config.get("attention_probs_dropout_prob", 0.1),
        init=init,
    )
    if classes:
        weights.discard("cls", "classifier", "qa_outputs")
    if weights.has("pooler") or task == "ForSequenceClassification":
        model.pooler = Dense(size, size, np.tanh, init=init)
    if config.get("classifier_dropout") is not None:
        model.head_dropout = Dropout(config["classifier_dropout"])
    if task == "ForQuestionAnswering" and not classes:
        model.head_dropout = Dropout(0)
    weights.leave_out("cls.seq_relationship", "a head that predicts the next sentence")
    if not weights.tie(_BERT["bias"], "cls.predictions.decoder.bias"):
        weights.leave_out(_BERT["bias"], "a second bias for its words")
        weights.tie(_BERT["bias"], "cls.predictions.decoder.bias")
    _add_head(model, config, weights, task, classes, _BERT, init)
    return model, partial(_names, _BERT, task)


def configured_distilled(
    config: Config, weights: Weights, classes: int | None, init: Initialiser
) -> tuple[BERT, Callable[[BERT], Names]]:
    task = config.task("DistilBert", ["Model", "ForMaskedLM", *_CLASSIFIERS])
    config = config.with_defaults(activation="gelu")
    size = config["dim"]
    model = BERT(
        config["vocab_size"],
        size,
        config["n_layers"],
        nheads=config["n_heads"],
        hidden=config["hidden_dim"],
        context=config["max_position_embeddings"],
        segments=0,
        act=config.activation("activation"),
        dropout_prob=config.get("dropout", 0.1),
        attention_dropout_prob=config.get("attention_dropout", 0.1),
        init=init,
    )
    for block in model.blocks:
        block.drops_attended = False
    if classes:
        weights.discard("vocab_transform", "vocab_layer_norm", "vocab_projector")
        weights.discard("classifier", "qa_outputs")
    if task == "ForSequenceClassification":
        model.pooler = Dense(size, size, relu, init=init)
        model.head_dropout = Dropout(config.get("seq_classif_dropout", 0.2))
    if task == "ForQuestionAnswering":
        model.head_dropout = Dropout(config.get("qa_dropout", 0.1))
    _add_head(model, config, weights, task, classes, _DISTILBERT, init)
    return model, partial(_names, _DISTILBERT, task)


def _add_head(
    model: BERT,
    config: Config,
    weights: Weights,
    task: str,
    classes: int | None,
    stored: dict[str, str],
    init: Initialiser,
) -> None:
    words = model.embedding.weight
    model.per_token = task == "ForTokenClassification" or not (
        classes or task in ("Model", "ForSequenceClassification")
    )
    if classes or task in _CLASSIFIERS:
        model.head = Dense(words.shape[1], classes or config.labels, init=init)
    elif task != "Model":
        if not (config.get("tie_word_embeddings", True) and weights.tie(_WORDS, stored["words"])):
            words = init(*words.shape)
        model.head = WordHead(words, model.blocks[0].feedforward.up.act, model.norm.eps, init)
        model.head_dropout = Dropout(0)


_BERT = {
    "blocks": "encoder.layer",
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
    "feedforward_norm": "output.LayerNorm",
    "pooler": "pooler.dense",
    "dense": "cls.predictions.transform.dense",
    "norm": "cls.predictions.transform.LayerNorm",
    "words": "cls.predictions.decoder.weight",
    "bias": "cls.predictions.bias",
}
_DISTILBERT = {
    "blocks": "transformer.layer",
    "query": "attention.q_lin",
    "key": "attention.k_lin",
    "value": "attention.v_lin",
    "output": "attention.out_lin",
    "attention_norm": "sa_layer_norm",
    "up": "ffn.lin1",
    "down": "ffn.lin2",
    "feedforward_norm": "output_layer_norm",
    "pooler": "pre_classifier",
    "dense": "vocab_transform",
    "norm": "vocab_layer_norm",
    "words": "vocab_projector.weight",
    "bias": "vocab_projector.bias",
}


def _names(stored: dict[str, str], task: str, model: BERT) -> Names:
    names: dict[str, Any] = {
        "embeddings.word_embeddings": model.embedding,
        "embeddings.position_embeddings": model.positions,
        "embeddings.token_type_embeddings": model.segments,
        "embeddings.LayerNorm": model.norm,
        stored["pooler"]: model.pooler,
    }
    for i, block in enumerate(model.blocks):
        parts = vars(block) | vars(block.attention) | vars(block.feedforward)
        names |= {f"{stored['blocks']}.{i}.{stored[n]}": x for n, x in parts.items() if n in stored}
    if isinstance(model.head, WordHead):
        own = {n: x for n, x in vars(model.head).items() if x is not model.embedding.weight}
        return names | {stored[name]: part for name, part in own.items()}
    return names | {"qa_outputs" if task == "ForQuestionAnswering" else "classifier": model.head}
