"""The transformer's block, and its feed-forward half."""

from collections.abc import Callable
from typing import Any

from flux.functional.activations.common import Activation, identity
from flux.functional.activations.smooth import gelu
from flux.functional.initialisers import Initialiser, glorot_uniform
from flux.layers.containers import Composite
from flux.layers.dropout import Dropout
from flux.layers.inferring import infers
from flux.layers.linear import Dense
from flux.layers.norms import LayerNorm
from flux.layers.transformer.attention import MultiHeadAttention
from flux.layers.transformer.cache import KVCache
from flux.layers.transformer.rotary import Rotary
from flux.tree.layer import Layer
from flux.tree.leaves import Array
from flux.tree.shape_errors import LayerShapeError


class FeedForward(Composite):
    """``down(act(up(x)))``, from ``size`` features to ``hidden`` and back.

    With ``gated=True`` it is ``down(act(gate(x)) * up(x))``, which for ``swish`` is SwiGLU.
    """

    @infers("size")
    def __init__(
        self,
        size: Any,
        hidden: int,
        /,
        act: Activation = gelu,
        *,
        gated: bool = False,
        bias: bool = True,
        init: Initialiser = glorot_uniform,
    ) -> None:
        self._require_sizes(size=size, hidden=hidden)
        act = self._checked_act(act)
        self.gate = Dense(size, hidden, act, bias, init) if gated else None
        self.up = Dense(size, hidden, identity if gated else act, bias, init)
        self.down = Dense(hidden, size, identity, bias, init)

    def __call__(self, x: Array) -> Array:
        return self.down(self.up(x) if self.gate is None else self.gate(x) * self.up(x))


class TransformerBlock(Composite):
    """Self-attention and then a ``FeedForward``, each as ``x + dropout(f(norm(x)))``.

    With ``norm_first=False`` each is ``norm(x + dropout(f(x)))``, as in BERT. ``norm`` makes a norm
    from a size. ``hidden`` is by default ``4 * size``, and ``head_size`` is ``size / nheads``. The
    other options, and the keywords of a call, go to the ``FeedForward`` or ``MultiHeadAttention``.
    """

    drops_attended = True
    """Whether the attention's output gets dropout. In DistilBERT it does not."""

    @infers("size")
    def __init__(
        self,
        size: Any,
        /,
        *,
        nheads: int = 8,
        kv_heads: int | None = None,
        head_size: int | None = None,
        causal: bool = False,
        window: int | None = None,
        rotary: Rotary | None = None,
        hidden: int | None = None,
        act: Activation = gelu,
        gated: bool = False,
        norm: Callable[[int], Layer] = LayerNorm,
        norm_first: bool = True,
        bias: bool = True,
        dropout_prob: float = 0,
        attention_dropout_prob: float = 0,
        init: Initialiser = glorot_uniform,
    ) -> None:
        self._require_sizes(size=size, nheads=nheads)
        if isinstance(norm, Layer) or not callable(norm):
            raise TypeError(self._needs("a class or a function for norm, such as RMSNorm,", norm))
        self.attention_norm = norm(size)
        self.attention = MultiHeadAttention(
            size,
            size if head_size is None else nheads * head_size,
            size,
            nheads=nheads,
            kv_heads=kv_heads,
            window=window,
            rotary=rotary,
            bias=bias,
            dropout_prob=attention_dropout_prob,
            init=init,
        )
        self.feedforward_norm = norm(size)
        hidden = 4 * size if hidden is None else hidden
        self.feedforward = FeedForward(size, hidden, act, gated=gated, bias=bias, init=init)
        self.dropout = Dropout(dropout_prob)
        self.causal, self.norm_first = causal, norm_first

    def __call__(
        self,
        x: Array,
        *,
        mask: Array = None,
        lengths: Array = None,
        positions: Array = None,
        cache: KVCache | None = None,
    ) -> Array:
        """Transform ``x``, of shape ``(..., time, size)``."""

        def attend(x: Array) -> Array:
            return self.attention(
                x, mask=mask, lengths=lengths, causal=self.causal, positions=positions, cache=cache
            )

        try:
            drop = self.dropout if self.drops_attended else identity
            x = self._residual(attend, self.attention_norm, drop, x)
            return self._residual(self.feedforward, self.feedforward_norm, self.dropout, x)
        except LayerShapeError as error:
            error.locate(self)
            raise

    def _residual(self, f: Activation, norm: Layer, drop: Activation, x: Array) -> Array:
        if self.norm_first:
            return x + drop(f(norm(x)))
        return norm(x + drop(f(x)))
