"""Scaled dot-product attention."""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from flux.core.operands import as_array
from flux.core.primitive import broadcast_shapes
from flux.core.trace import is_exporting, pure
from flux.errors import ShapeError
from flux.functional.activations.common import as_floats, identity
from flux.functional.arguments import checked_lengths, is_count, is_flag
from flux.functional.fusing import fused
from flux.ops.checks import Require
from flux.ops.elementwise import cast
from flux.ops.gathering import gather
from flux.ops.normalising import Softmax
from flux.ops.products import weighted
from flux.ops.shapes import counted
from flux.tree.leaves import Array, Shape, briefly

_LONG, _BLOCK = 512, 128
"""With more queries and more keys than the first, only a block of queries has weights at a time."""
_PARTS = 4
"""Of long causal queries, each of which skips the keys after it, and has kernels of its own."""
_ALL = slice(None)

Columns = slice | Callable[[Array], Array]
"""Some keys, or a function that finds their indices from the positions of a block of queries."""

_NEEDS = "dot_product_attention needs"
_NO_PADDING = Require(
    ShapeError,
    f"{_NEEDS} a mask in place of causal=True or a window when there are padded keys and another "
    "number of queries, which could end at the last real key or at the last padded one. With each "
    "example's first query at position start (on a cache, lengths - queries), pass "
    "mask=np.arange(keys) <= start[:, None, None, None] + np.arange(queries)[:, None].",
)


def dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    *,
    nheads: int = 1,
    kv_heads: int | None = None,
    mask: Array = None,
    lengths: Array = None,
    causal: bool = False,
    window: int | None = None,
    bias: Array = None,
    fdrop: Callable[[Array], Array] = identity,
    return_weights: bool = False,
) -> Any:
    """``softmax(query @ key.T / sqrt(features of a head) + bias) @ value``, for each head.

    The arrays have shape ``(..., time, features)``, and each head takes a block of adjacent
    features. The weights have shape ``(..., heads, queries, keys)``. ``mask`` and ``bias``
    broadcast to that, and have either all of its axes or just the last two. Keys and values may
    have fewer heads, ``kv_heads``, each of which then serves a group of adjacent query heads.

    A query sees a key where ``mask`` is true, and with ``causal`` only up to its own position.
    With a ``window`` it sees only keys that are fewer than so many positions away.
    The last query's position is the last key's, so new queries can attend to a cache of keys.
    ``lengths`` gives each example's number of real keys, and hides the padding after them.
    Padding leaves that position in doubt, so several new queries then need a ``mask`` instead.
    A query that sees no key gives zeros. It may hold anything, as may a key that no query sees.
    ``fdrop``, such as a ``Dropout`` layer, acts on the weights.

    Memory grows with the length and not with its square, in a gradient too, unless all weights are
    needed at once: for ``return_weights``, or for an ``fdrop`` other than a plain ``Dropout``.
    """
    if not callable(fdrop):
        raise TypeError(f"{_NEEDS} a layer for fdrop, such as Dropout(0.1), not {briefly(fdrop)}.")
    if not (is_count(nheads) and nheads > 0):
        raise ValueError(f"{_NEEDS} a positive integer for nheads but got {nheads!r}.")
    kv_heads = checked_kv_heads("dot_product_attention", nheads, kv_heads)
    args = query, key, value, nheads, kv_heads, mask, bias, causal, window
    is_plain = lengths is None and window is None and fdrop is identity and type(causal) is bool
    if is_plain and not return_weights:
        return _pure_attention(*args)
    return _attention(*args, lengths, fdrop, return_weights)


def _attention(
    query: Array,
    key: Array,
    value: Array,
    nheads: int,
    kv_heads: int,
    mask: Array,
    bias: Array,
    causal: bool,
    window: int | None,
    lengths: Array = None,
    fdrop: Callable[[Array], Array] = identity,
    return_weights: bool = False,
) -> Any:
    query, key, value = as_floats(query), as_floats(key), as_floats(value)
    shapes = query.shape, key.shape, value.shape
    pattern = Pattern(*shapes, nheads, mask, lengths, causal, bias, window, kv_heads)
    if (
        not 0 < query.shape[-1] == key.shape[-1] * (nheads // kv_heads)
        or key.shape[-1] % kv_heads
        or value.shape[-1] % kv_heads
    ):
        each, heads = (" in a head", f" and {kv_heads=}") if kv_heads < nheads else ("", "")
        raise ShapeError(
            f"{_NEEDS} queries and keys with the same number of features{each}, and features that "
            f"divide among nheads={nheads}{heads}, but got {_listed(*shapes)}."
        )
    query, key, value = pattern.seeing(query), pattern.seen(key), pattern.seen(value)
    return pattern.attend(query, key, value, fdrop, return_weights)


_pure_attention = pure(_attention)


def checked_kv_heads(caller: str, nheads: int, kv_heads: int | None) -> int:
    if kv_heads is None:
        return int(nheads)
    if not (is_count(kv_heads) and kv_heads > 0 and nheads % kv_heads == 0):
        raise ValueError(
            f"{caller} needs a divisor of {nheads=} for kv_heads but got {kv_heads!r}."
        )
    return int(kv_heads)


class Pattern:
    """Which keys each query sees, in each head, and with what bias."""

    def __init__(
        self,
        query: Shape,
        key: Shape,
        value: Shape,
        nheads: int,
        mask: Array | None,
        lengths: Array | None,
        causal: bool,
        bias: Array | None,
        window: int | None,
        kv_heads: int,
    ) -> None:
        shape = (*_batch_of(query, key, value), nheads, query[-2], key[-2])
        self.nheads, self.kv_heads = nheads, kv_heads
        self.queries, self.keys = query[-2], key[-2]
        self.bias = None if bias is None else _checked_bias(bias, shape)
        self.masks = [] if mask is None else [_checked_mask(mask, shape)]
        if lengths is not None:
            lengths, context = as_array(lengths), f" for keys of shape {key}"
            checked_lengths("dot_product_attention", lengths, shape[:-3], key[-2], context=context)
            self.masks.append(np.arange(key[-2]) < lengths[..., None, None, None])
        self.may_hide_all = bool(self.masks) or self.bias is not None
        if not is_flag(causal):
            raise TypeError(
                f"Attention needs True or False for causal but got {causal!r}. True aligns the "
                "queries with the end of the keys. For any other pattern, pass mask=."
            )
        earlier = key[-2] - query[-2]
        self.causal = bool(causal and query[-2] != 1)  # a lone query is last, and sees every key
        if self.causal:
            if lengths is not None and earlier and query[-2] > 1:
                _NO_PADDING(lengths == key[-2])
            self.may_hide_all |= earlier < 0
        if window is not None and not (is_count(window) and window > 0):
            raise ValueError(f"{_NEEDS} a positive integer for window but got {window!r}.")
        is_narrow = window and (window < query[-2] or window < key[-2] or is_exporting())
        self.window = window if is_narrow else None
        if self.window is not None:
            if lengths is not None and earlier:
                _NO_PADDING(lengths == key[-2])
            self.may_hide_all |= abs(earlier) >= self.window
        self._used: tuple[Array, Array] | None = None

    def attend(
        self,
        query: Array,
        key: Array,
        value: Array,
        fdrop: Callable[[Array], Array],
        return_weights: bool = False,
    ) -> Any:
        """Return the output; with ``return_weights``, the weights too."""

        def rows(query: Array, bias: Array, visible: Array, key: Array, value: Array) -> Any:
            hiding = bias, visible, self.may_hide_all
            weights = fdrop(_weights(query, key, self.nheads, self.kv_heads, *hiding))
            return _mixed(weights, value, self.kv_heads), weights

        def block(_: None, query: Array, bias: Array, visible: Array, columns: Any) -> Any:
            return None, rows(
                query, bias, visible, *(_taken(x, columns, -2) for x in (key, value))
            )[0]

        if self._is_long() and not return_weights and _acts_on_any_part(fdrop):
            parts = [self._in_blocks(block, None, query, *part)[1] for part in self._parts()]
            return np.concatenate(parts, axis=-2) if parts[1:] else parts[0]
        output, weights = rows(query, self.bias, self._visible(query), key, value)
        return (output, weights) if return_weights else output

    def seeing(self, queries: Array) -> Array:
        """Zero the positions that see no key, as even a weight of zero would pass their NaN on."""
        return np.where(self._in_use(queries)[0], queries, 0) if self.may_hide_all else queries

    def seen(self, keys: Array) -> Array:
        """Zero the positions that no query sees."""
        return np.where(self._in_use(keys)[1], keys, 0) if self.may_hide_all else keys

    def _is_long(self) -> bool:
        return not is_exporting() and self.queries > _LONG and self.keys > _LONG

    def _parts(self) -> list[tuple[slice, Columns]]:
        """Share out the queries, so that their blocks can skip most keys that they cannot see."""
        earlier, window = self.keys - self.queries, self.window
        if window is not None:
            width = _BLOCK + (window - 1) * (1 if self.causal else 2)
            if 2 * width <= self.keys:

                def band(positions: Array) -> Array:
                    start = np.clip(positions[0] - (window - 1), 0, self.keys - width)
                    return start + counted(positions, width)

                return [(_ALL, band)]
        if not self.causal or earlier < 0 or self.queries < 2 * _PARTS * _BLOCK:
            return [(_ALL, _ALL)]
        step = self.queries // (_PARTS * _BLOCK) * _BLOCK
        # What is left over goes to the first part, whose queries have the fewest keys.
        stops = [self.queries - i * step for i in reversed(range(_PARTS))]
        return [(slice(a, b), slice(earlier + b)) for a, b in itertools.pairwise([0, *stops])]

    def _visible(self, like: Array) -> Array | None:
        is_placed = self.causal or self.window is not None
        positions = self._positions(like) if is_placed else None
        return self._visible_from(positions, self.bias, self.masks)

    def _positions(self, like: Array) -> Array:
        """Return each query's position among the keys, as a column."""
        return counted(like, self.queries, self.keys - self.queries)[:, None]

    def _visible_from(
        self, positions: Array, bias: Array, masks: list[Array], columns: Any = _ALL
    ) -> Array | None:
        """Return which ``columns`` some queries see, given that part of the bias and masks."""
        allowed = masks if bias is None else [*masks, bias != -np.inf]
        if self.causal or self.window is not None:
            keys, positions = _taken(counted(positions, self.keys), columns, -1), positions[None]
            before_end = keys <= positions if self.causal else keys < positions + self.window
            allowed = [*allowed, before_end]
            if self.window is not None:
                allowed.append(keys > positions - self.window)
        return functools.reduce(operator.and_, allowed) if allowed else None

    def _in_use(self, like: Array) -> tuple[Array, Array]:
        """Return columns that tell which queries see any key, and which keys any query sees."""

        def block(seen: Array, _: Array, __: Array, visible: Array, ___: Any) -> Any:
            seeing, seen_here = _any_across(visible)
            rows = (*seeing.shape[:-2], _BLOCK, 1)
            return seen | seen_here, np.broadcast_to(seeing, rows)

        if self._used is None:
            given = self.masks if self.bias is None else [*self.masks, self.bias]
            by_query = self.causal or self.window or any(x.shape[-2] != 1 for x in given)
            if by_query and self._is_long():
                batch = broadcast_shapes((), *(x.shape[:-3] for x in given))
                unseen = np.broadcast_to(counted(like, self.keys) < 0, (*batch, self.keys))
                seen, seeing = self._in_blocks(block, unseen[..., None], self._positions(like))
                self._used = seeing, seen
            else:
                self._used = _any_across(self._visible(like))
        return self._used

    def _in_blocks(
        self,
        f: Callable[..., Any],
        carry: Any,
        query: Array,
        rows: slice = _ALL,
        keys: Columns = _ALL,
    ) -> tuple[Any, Array]:
        """Scan ``f(carry, query, bias, visible, columns)`` over blocks of some of the queries."""
        from flux.loops.blocks import scan_blocks  # not with flux, which must load quickly

        whole: list[Array] = [query, self._positions(query), self.bias, *self.masks]
        cut = [i for i, x in enumerate(whole) if x is not None and x.shape[-2] != 1]

        def block(carry: Any, blocks: list[Array]) -> Any:
            parts = dict(enumerate(whole)) | dict(zip(cut, blocks, strict=True))
            query, positions, *hiding = parts.values()
            columns = keys(positions) if callable(keys) else keys
            bias, *masks = (x if x is None else _taken(x, columns, -1) for x in hiding)
            visible = self._visible_from(positions, bias, masks, columns)
            return f(carry, query, bias, visible, columns)

        return scan_blocks(block, carry, [whole[i][..., rows, :] for i in cut], _BLOCK)


def _taken(x: Array, columns: Any, axis: int) -> Array:
    """Return the part of ``x`` for some keys, unless it is the same for all."""
    if columns is _ALL or x.shape[axis] == 1:
        return x
    x = np.moveaxis(x, axis, 0)
    return np.moveaxis(x[columns] if type(columns) is slice else gather(x, columns), 0, axis)


def _any_across(visible: Array) -> tuple[Array, Array]:
    return np.any(visible, axis=(-3, -1))[..., None], np.any(visible, axis=(-3, -2))[..., None]


def _acts_on_any_part(fdrop: Callable[[Array], Array]) -> bool:
    return fdrop is identity or getattr(fdrop, "is_elementwise", False)


class _Softmax(Softmax):
    """Of masked scores, which a loss on the weights must not take for their logits."""

    name = "softmax"


@pure
@fused
def _weights(
    query: Array,
    key: Array,
    nheads: int,
    kv_heads: int,
    bias: Array,
    visible: Array,
    may_hide_all: bool,
) -> Array:
    query, key = _split_heads(query, nheads), _split_heads(key, kv_heads)
    scores = _by_group(query * (1 / math.sqrt(query.shape[-1])), np.swapaxes(key, -1, -2))
    if bias is not None:
        scores = scores + cast(bias, scores.dtype)
    softmax = _Softmax((scores.ndim - 1,))
    if visible is None:
        return softmax(scores)
    scores = np.where(visible, scores, -np.inf)
    if not may_hide_all:
        return softmax(scores)
    sees = np.any(visible, axis=-1, keepdims=True)
    return np.where(sees, softmax(np.where(sees, scores, 0)), 0)


@pure
@fused
def _mixed(weights: Array, value: Array, kv_heads: int) -> Array:
    heads = _by_group(weights, _split_heads(value, kv_heads))
    *batch, nheads, queries, size = heads.shape
    return np.swapaxes(heads, -2, -3).reshape(*batch, queries, nheads * size)


def _by_group(heads: Array, shared: Array) -> Array:
    """Multiply each head by its group's matrix. A group is one product, so none is repeated."""
    (*batch, nheads, rows, inner), groups = heads.shape, shared.shape[-3]
    if groups == nheads:
        return weighted(heads, shared)
    product = weighted(heads.reshape(*batch, groups, nheads // groups * rows, inner), shared)
    return product.reshape(*product.shape[:-3], nheads, rows, shared.shape[-1])


def _split_heads(x: Array, nheads: int) -> Array:
    return np.swapaxes(x.reshape(*x.shape[:-1], nheads, x.shape[-1] // nheads), -2, -3)


def _batch_of(query: Shape, key: Shape, value: Shape) -> Shape:
    shapes = query, key, value
    if min(map(len, shapes)) < 2:
        wanted = "arrays of shape (..., time, features)"
    elif not 0 < key[-2] == value[-2]:
        wanted = "at least one key, and a value for each"
    else:
        try:
            return broadcast_shapes(query[:-2], key[:-2], value[:-2])
        except ValueError:
            wanted = "batch axes that match"
    raise ShapeError(f"{_NEEDS} {wanted}, but got {_listed(*shapes)}.")


def _listed(query: Shape, key: Shape, value: Shape) -> str:
    return f"query {query}, key {key} and value {value}"


def _checked_mask(mask: Array, weights: Shape) -> Array:
    mask = as_array(mask)
    if mask.dtype.kind != "b":
        raise ShapeError(
            f"{_NEEDS} a boolean mask, true where a query may attend, but got {mask.dtype}. "
            "Pass mask != 0 for ones and zeros, or bias= for numbers to add to the scores."
        )
    return _aligned("mask", mask, weights)


def _checked_bias(bias: Array, weights: Shape) -> Array:
    bias = as_array(bias)
    if bias.dtype.kind == "b":
        raise ShapeError(f"{_NEEDS} numbers for bias but got bool. Pass it as mask=.")
    return _aligned("bias", as_floats(bias), weights)


def _aligned(name: str, x: Array, weights: Shape) -> Array:
    """Give ``x`` the weights' axes. Ranks in between could mean a batch or heads, so they raise."""
    sizes = zip(x.shape[::-1], weights[::-1], strict=False)
    if (x.ndim > 2 and x.ndim != len(weights)) or any(n not in (1, full) for n, full in sizes):
        hint = ""
        if len(weights) == 4 and x.shape == (weights[0], weights[3]):
            hint = f" For each example's keys, pass {name}[:, None, None, :]."
        elif len(weights) == 4 and x.ndim == 3:
            hint = f" Pass {name}[:, None] for one an example, or {name}[None] for one a head."
        raise ShapeError(
            f"{_NEEDS} a {name} of shape {weights[-2:]}, or {weights} with the batch and the "
            f"heads, where any size may be 1, but got {x.shape}.{hint}"
        )
    if x.ndim == 2 and len(weights) == 4 and 1 < len(x) == weights[0]:
        raise ShapeError(
            f"{_NEEDS} all four axes of a {name} when there are as many examples as queries, but "
            f"got {x.shape}. Pass {name}[None, None] for (queries, keys), or "
            f"{name}[:, None, None, :] for each example's keys. For padding, lengths= is simpler."
        )
    return x.reshape((1,) * (len(weights) - x.ndim) + x.shape)
