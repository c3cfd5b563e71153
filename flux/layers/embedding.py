"""Tables that turn integer tokens into vectors."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from flux.core.operands import as_array
from flux.errors import ShapeError
from flux.functional.activations.common import as_floats
from flux.functional.arguments import is_count, is_whole, read
from flux.functional.initialisers import Initialiser, randn32
from flux.functional.lengths import real_steps
from flux.functional.scattering import as_integers, scatter
from flux.layers.common import Builtin, as_setting, cast_like
from flux.numpy_api.one_hot import OneHotArray
from flux.ops.checks import CheckIndex
from flux.ops.gathering import gather
from flux.tree.leaves import Array
from flux.tree.shape_errors import LayerShapeError


class CheckToken(CheckIndex):
    labels = True  # token -1 is a mistake, and must not count from the end

    def _complaint(self, culprit: int) -> str:
        return (
            f"Token {culprit} is out of range for an embedding of {self.size} tokens. "
            f"Tokens must run from 0 to {self.size - 1}."
        )


class TokenError(LayerShapeError, IndexError):
    """A token out of range, where it is found in time to say which layer was given it."""


class _Table(Builtin):
    """A ``weight`` with one row for each token, drawn afresh or given."""

    _sized_by = "weight"

    def __init__(self, vocab: int | Array, dim: int | None, init: Initialiser) -> None:
        if np.ndim(vocab) == 0:
            self._require_sizes(vocab=vocab, dim=dim)
            self.weight = self._drawn(init, vocab, dim)  # type: ignore[arg-type]
        elif np.ndim(vocab) == 2 and dim is None:
            self.weight = as_floats(vocab)
        else:
            raise ShapeError(
                f"{type(self).__name__} needs two sizes, or just a weight of shape (vocab, dim), "
                f"but got an array of shape {np.shape(vocab)} and dim {dim}."
            )

    def _rows(self, tokens: Array) -> Array:
        return cast_like(self.weight, gather(self.weight, tokens))

    def _tokens(self, x: Any) -> Array:
        """Return integers, or one-hot rows, as checked positions in the table."""
        x, vocab = as_array(x), len(self.weight)
        if isinstance(x, OneHotArray):
            if x.shape[-1] != vocab:
                raise self._misfit(f"one-hot inputs of shape (..., {vocab})", x.shape)
            x = x.indices
        elif not is_whole(x):
            wanted, given = "integer tokens or a flux.OneHotArray", f"{x.dtype} of shape {x.shape}"
            hint = "Use x.astype(int) for tokens, or x @ layer.weight for a mixture of them."
            raise self._misfit(wanted, given, hint)
        try:
            return CheckToken(vocab)(as_integers(type(self).__name__, "tokens", x))
        except IndexError as error:
            raise TokenError(f"got a bad token. {error}", self) from None


class Embedding(_Table):
    """``weight[tokens]``: integers of any shape, or one-hot rows, become vectors.

    ``Embedding(vocab, dim)`` draws a ``weight`` of that shape from ``init``, and
    ``Embedding(weight)`` keeps the array that it is given, so it can be tied. The token
    ``padding_idx`` gives zeros, and its row gets no gradient.
    """

    def __init__(
        self,
        vocab: int | Array,
        dim: int | None = None,
        /,
        *,
        init: Initialiser = randn32,
        padding_idx: int | None = None,
    ) -> None:
        super().__init__(vocab, dim, init)
        last = len(self.weight) - 1
        if padding_idx is not None and not (is_count(padding_idx) and padding_idx <= last):
            raise ValueError(self._needs(f"a token from 0 to {last} for padding_idx", padding_idx))
        self.padding_idx = as_setting(padding_idx)
        if padding_idx is not None and dim is not None:
            self.weight = self.weight.copy()  # init may have returned an array of the user's
            self.weight[padding_idx] = 0

    def __call__(self, x: Array) -> Array:
        tokens = self._tokens(x)
        vectors = self._rows(tokens)
        if self.padding_idx is None:
            return vectors
        return np.where(tokens[..., None] == self.padding_idx, 0, vectors)


class EmbeddingBag(_Table):
    """One vector for each bag of tokens: ``reduction(weight[bag], axis=0)``.

    Bags are the last axis of an array, or the entries of a list, which may differ in length. Or
    pass all tokens in one vector, with the ``offsets`` at which the bags start. An empty bag
    gives zeros. The table is made as ``Embedding``'s is.
    """

    def __init__(
        self,
        vocab: int | Array,
        dim: int | None = None,
        /,
        reduction: Callable[..., Array] = np.mean,
        *,
        init: Initialiser = randn32,
    ) -> None:
        super().__init__(vocab, dim, init)
        if not callable(reduction):
            wanted = "a function for reduction, such as np.mean, np.sum or np.max,"
            raise TypeError(self._needs(wanted, reduction))
        self.reduction = reduction

    def __call__(self, x: Any, offsets: Array = None, *, lengths: Array = None) -> Array:
        """Return a vector for each bag in ``x``, or for each that starts at one of ``offsets``.

        With ``lengths``, each row of ``x`` is a bag of that many tokens, and then padding.
        """
        if lengths is not None:
            tokens = self._tokens(x)
            if tokens.ndim != 2 or offsets is not None:
                raise self._misfit("a row for each bag, and no offsets, with lengths", tokens.shape)
            real = read(self._blaming(real_steps, tokens[..., None], lengths))[..., 0]
            return self._ragged(tokens[np.nonzero(real)], real.sum(axis=1))
        if offsets is None and isinstance(x, tuple) and len(x) == 2:
            x, offsets = x
        if offsets is not None:
            tokens = self._tokens(x)
            return self._ragged(tokens, self._lengths(tokens, offsets))
        if isinstance(x, list) and _depth(x) > 2:
            return np.stack([self(bags) for bags in x])
        if isinstance(x, list) and _depth(x) == 2:
            bags = [self._tokens(bag) for bag in x]
            if any(bag.ndim != 1 for bag in bags):
                raise self._misfit("a vector for each bag", f"shapes {[bag.shape for bag in bags]}")
            return self._ragged(np.concatenate(bags), np.array([len(bag) for bag in bags]))
        tokens = self._tokens(x)
        if not tokens.ndim:
            raise self._misfit("bags of shape (..., length)", "one token")
        return self._reduced(self._rows(tokens))

    def _reduced(self, vectors: Array) -> Array:
        return (self.reduction if vectors.shape[-2] else np.sum)(vectors, axis=-2)

    def _ragged(self, tokens: Array, lengths: Array) -> Array:
        vectors = self._rows(tokens)
        op = next((op for f, op in _SCATTERS if f is self.reduction), None)
        if op is None:
            edges = pairwise([0, *np.cumsum(lengths)])
            return np.stack([self._reduced(vectors[start:stop]) for start, stop in edges])
        owners = np.repeat(np.arange(len(lengths)), lengths)
        return np.where(lengths[:, None] > 0, scatter(op, vectors, owners, len(lengths)), 0)

    def _lengths(self, tokens: Array, offsets: Array) -> Array:
        starts = read(offsets)
        if tokens.ndim != 1 or starts.ndim != 1 or starts.dtype.kind not in "iu":
            given = f"shape {tokens.shape}, and {starts.dtype} of shape {starts.shape}"
            raise self._misfit("a vector of tokens and a vector of integer offsets", given)
        lengths = np.diff(starts.astype(np.int64), append=len(tokens))
        if not starts.size or starts[0] != 0 or lengths.min() < 0:
            limit = f"stay within its {len(tokens)} tokens"
            raise self._misfit(f"offsets that start at 0, never fall, and {limit},", starts)
        return lengths


def _depth(x: Any) -> int:
    """Count the axes of tokens in nested lists, whose lengths may differ."""
    if isinstance(x, list):
        return 1 + (_depth(x[0]) if x else 0)
    return x.ndim - 1 if isinstance(x, OneHotArray) else int(np.ndim(x))


_SCATTERS = [(np.mean, "mean"), (np.sum, "add"), (np.max, "max"), (np.min, "min")]
"""The reductions that take all bags at once, and not one by one."""
