"""Multi-head attention."""

from typing import Any

import numpy as np

from flux.core.operands import as_array
from flux.functional.attention import Pattern, checked_kv_heads
from flux.functional.initialisers import Initialiser, glorot_uniform
from flux.layers.common import Builtin, as_setting
from flux.layers.dropout import Dropout
from flux.layers.inferring import infers, is_built, last_axis
from flux.layers.linear import Dense
from flux.layers.transformer.cache import KVCache
from flux.layers.transformer.rotary import Rotary
from flux.ops.shapes import counted
from flux.tree.layer import Layer
from flux.tree.leaves import Array, Shape, is_array


def _input_sizes(query: Array, key: Array = None, value: Array = None) -> tuple[int, ...]:
    key = query if key is None else key
    return tuple(map(last_axis, (query, key, key if value is None else value)))


class MultiHeadAttention(Builtin):
    """``output(dot_product_attention(query(q), key(k), value(v)))``, with four ``Dense`` layers.

    ``MultiHeadAttention(size)`` has that many features throughout. In ``MultiHeadAttention(in,
    inner, out)``, ``in`` may be ``(query, key, value)`` and ``inner``, which the heads share out,
    ``(query and key, value)``. ``dropout_prob`` is the chance of dropping a weight in training.
    ``kv_heads`` and ``window`` are those of ``dot_product_attention``; with fewer heads, the key
    and value layers are narrower. ``rotary``, a ``Rotary``, turns the queries and keys.

    In a call the keys default to the queries, and the values to the keys. ``positions`` are for
    ``rotary``, and by default count the keys. A ``cache``, a ``KVCache``, gains the keys and
    values, and the queries attend to all that it holds. The other keywords are those of
    ``dot_product_attention``.
    """

    @infers("inputs", _input_sizes)
    def __init__(
        self,
        inputs: int | tuple[int | None, int | None, int | None] | None,
        inner: int | tuple[int, int] | None = None,
        outputs: int | None = None,
        /,
        *,
        nheads: int = 8,
        kv_heads: int | None = None,
        window: int | None = None,
        rotary: Rotary | None = None,
        bias: bool = False,
        dropout_prob: float = 0,
        init: Initialiser = glorot_uniform,
    ) -> None:
        name = type(self).__name__
        if (inner is None) != (outputs is None):
            raise TypeError(
                f"{name} needs one size, or three for in, inner and out, but got two. "
                f"The heads go by name: {name}({inputs}, nheads={inner})."
            )
        query, key, value = self._sizes("inputs", inputs, 3)
        match, content = self._sizes("inner", query if inner is None else inner, 2)
        outputs = query if outputs is None else outputs
        self._require_sizes(outputs=outputs, nheads=nheads)
        if match % nheads or content % nheads:
            wanted = f"inner sizes that divide among nheads={nheads}"
            raise ValueError(self._needs(wanted, _brief(match, content)))
        if not isinstance(bias, bool | np.bool_):
            raise TypeError(self._needs("True or False for bias", bias))
        if not (isinstance(dropout_prob, int | float | np.number) and 0 <= dropout_prob <= 1):
            raise ValueError(self._needs("a probability for dropout_prob", dropout_prob))
        self.kv_heads = checked_kv_heads(name, nheads, kv_heads)
        if window is not None:
            self._require_sizes(window=window)
        if rotary is not None and getattr(rotary, "size", None) != match // nheads:
            raise ValueError(self._needs(f"Rotary({match // nheads}), for one head,", rotary))
        group = nheads // self.kv_heads
        self.query = Dense(self._drawn(init, query, match), bias=bias)
        self.key = Dense(self._drawn(init, key, match // group), bias=bias)
        self.value = Dense(self._drawn(init, value, content // group), bias=bias)
        self.output = Dense(self._drawn(init, content, outputs), bias=bias)
        self.dropout = Dropout(dropout_prob)
        self.nheads, self.window, self.rotary = int(nheads), as_setting(window), rotary

    def __call__(
        self,
        query: Array,
        key: Array = None,
        value: Array = None,
        *,
        mask: Array = None,
        lengths: Array = None,
        causal: bool = False,
        bias: Array = None,
        positions: Array = None,
        cache: KVCache | None = None,
        return_weights: bool = False,
    ) -> Any:
        """Return the output; with ``return_weights``, the weights too."""
        query = self._checked("queries", query, self.query)
        key = self._checked("keys", query if key is None else key, self.key)
        value = self._checked("values", key if value is None else value, self.value)
        earlier = 0 if cache is None else cache.length
        shapes = query.shape, _after(earlier, key.shape), _after(earlier, value.shape)
        hiding = mask, lengths, causal, bias, self.window
        pattern = self._blaming(Pattern, *shapes, self.nheads, *hiding, self.kv_heads)
        if cache is None:
            key, value = pattern.seen(key), pattern.seen(value)
        query, key, value = self.query(pattern.seeing(query)), self.key(key), self.value(value)
        if self.rotary is not None:
            end = earlier + key.shape[-2]
            query, key = (
                self.rotary(x, _last_positions(x, end) if positions is None else positions)
                for x in (query, key)
            )
        if cache is not None:  # what is hidden now is kept whole, as a later query may see it
            key, value = map(pattern.seen, cache.extend(key, value))
        found = pattern.attend(query, key, value, self.dropout, return_weights)
        mixed, weights = found if return_weights else (found, None)
        output = pattern.seeing(self.output(mixed))  # or a masked row would be the bias
        return (output, weights) if return_weights else output

    def __repr__(self) -> str:
        parts = self.query, self.key, self.value, self.output
        if any(getattr(part, "weight", None) is None for part in parts):
            return Layer.__repr__(self)  # as in the gradient of a frozen layer
        (query, match), (key, _), (value, _), (content, outputs) = (p.weight.shape for p in parts)
        sizes = _brief(query, key, value), _brief(match, content), outputs
        shown = sizes[:1] if sizes[1:] == (query, query) else sizes
        settings = {"bias": self.output.bias, "dropout_prob": self.dropout.p}
        settings["kv_heads"] = None if self.kv_heads == self.nheads else self.kv_heads
        return self._spelled(*shown, always="nheads", **settings)

    def _sizes(self, name: str, given: Any, count: int) -> tuple[int, ...]:
        sizes = tuple(given) if isinstance(given, tuple | list) else (given,) * count
        if len(sizes) != count:
            raise ValueError(self._needs(f"one size or {count} for {name}", given))
        for size in sizes:
            self._require_sizes(**{name: size})
        return sizes

    def _checked(self, role: str, x: Any, projection: Layer) -> Array:
        if isinstance(x, tuple) and any(is_array(part) for part in x):  # NumPy would stack them
            hint = "Pass the queries, keys and values as separate arguments."
            raise self._misfit(f"one array of {role}", f"a tuple of {len(x)}", hint)
        x = as_array(x)
        # A projection that the user has replaced, by an adapter say, checks its own input.
        if not (isinstance(projection, Dense) and is_built(projection)):
            return x
        if x.shape[-1:] != projection.weight.shape[:1]:
            raise self._misfit(f"{role} of shape (..., time, {len(projection.weight)})", x.shape)
        return x


def _after(earlier: int, shape: Shape) -> Shape:
    return (*shape[:-2], earlier + shape[-2], shape[-1]) if earlier and shape[1:] else shape


def _brief(*sizes: int) -> int | tuple[int, ...]:
    return sizes[0] if len(set(sizes)) == 1 else sizes


def _last_positions(x: Array, end: int) -> Array:
    return counted(x, x.shape[-2], end - x.shape[-2])
