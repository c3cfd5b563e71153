"""Connectionist temporal classification: a loss for labels that are not aligned with the steps."""

import numpy as np

from flux.core.operands import as_array
from flux.errors import ShapeError
from flux.functional.activations.common import as_floats, logsoftmax, logsumexp
from flux.functional.arguments import checked_lengths, is_whole, read
from flux.functional.norms import widened
from flux.loops.scan import scan
from flux.losses.common import Aggregate, folded, mean_over_examples
from flux.losses.domains import require_logits
from flux.losses.weights import checked_weights, masked
from flux.numpy_api.one_hot import OneHotArray
from flux.ops.elementwise import cast
from flux.tree.leaves import Array, Shape


@mean_over_examples
def ctc_loss(
    prediction: Array,
    target: Array,
    *,
    lengths: Array = None,
    target_lengths: Array = None,
    agg: Aggregate = np.mean,
    weights: Array = None,
) -> Array:
    """``-log`` of the probability of all paths that spell ``target``, less repeats and blanks.

    ``prediction`` is logits, ``(time, classes)`` or ``(batch, time, classes)``, and the last class
    is the blank. ``target`` is integer labels, ``(labels,)`` or ``(batch, labels)``, or their
    one-hot form. ``lengths`` and ``target_lengths`` count each sequence's real steps and labels;
    the padding after them may hold anything. ``agg`` folds the sequences, whose losses are not
    divided by any length. A target too long to spell has an infinite loss and a zero gradient.
    """
    logits = as_floats(prediction)
    require_logits("ctc_loss", logits)
    if logits.ndim not in (2, 3) or logits.shape[-1] < 2:
        raise ShapeError(
            "ctc_loss needs logits of shape (time, classes) or (batch, time, classes), with two "
            f"or more classes, but got {logits.shape}."
        )
    batch, (steps, classes) = logits.shape[:-2], logits.shape[-2:]
    labels, counts = _labels(target, target_lengths, logits.shape)
    is_real = np.arange(steps) < _lengths("lengths", lengths, batch, steps)
    w = checked_weights("ctc_loss", weights, batch, logits.dtype)
    scores = logsoftmax(np.where(is_real[..., None], masked(w, widened(logits), 0), 0))

    # A path runs through the states: blank, first label, blank, second label, ..., blank.
    states = np.full((*batch, 2 * labels.shape[-1] + 1), classes - 1)
    states[..., 1::2] = labels
    may_skip = np.zeros(states.shape, bool)  # the blank before it, which only a repeat needs
    may_skip[..., 3::2] = labels[..., 1:] != labels[..., :-1]
    position = np.broadcast_to(np.arange(states.shape[-1]), states.shape)

    emissions = np.take_along_axis(scores, states[..., None, :], axis=-1)
    reach = np.where(position == 0, 0, -np.inf).astype(scores.dtype)

    def advance(reach: Array, step: tuple[Array, Array]) -> tuple[Array, None]:
        emitted, is_counted = step
        advanced = _arrivals(reach, may_skip) + emitted
        return advanced if lengths is None else np.where(
            is_counted[..., None], advanced, reach
        ), None

    reach, _ = scan(advance, reach, (np.moveaxis(emissions, -2, 0), np.moveaxis(is_real, -1, 0)))
    is_final = (position == 2 * counts) | (position == 2 * counts - 1)
    losses = -logsumexp(np.where(is_final, reach, -np.inf), axis=-1)
    return folded("ctc_loss", agg, cast(losses, logits.dtype), w)


def _arrivals(reach: Array, may_skip: Array) -> Array:
    """From each state's log-probability, that of arriving: by staying, stepping or skipping."""
    nowhere = np.full_like(reach, -np.inf, shape=(*reach.shape[:-1], 2))
    behind = np.concatenate([nowhere, reach], axis=-1)
    stepping, skipping = behind[..., 1:-1], np.where(may_skip, behind[..., :-2], -np.inf)
    with np.errstate(invalid="ignore"):  # NaN passes without a warning
        return np.logaddexp(np.logaddexp(reach, stepping), skipping)


def _labels(target: Array, target_lengths: Array, shape: Shape) -> tuple[Array, Array]:
    """Return the labels with zeros for padding, and how many of each sequence's are real."""
    batch, blank = shape[:-2], shape[-1] - 1
    given = as_array(target)
    target = read(given.indices if isinstance(given, OneHotArray) else given)
    is_dense = target.ndim == len(shape) and target.shape[-1] in (blank, blank + 1)
    labels = target.argmax(-1) if is_dense else target
    if not (labels.ndim and labels.shape[:-1] == batch and is_whole(labels)):
        wanted = f"({batch[0]}, labels)" if batch else "(labels,)"
        raise ShapeError(
            f"ctc_loss needs integer labels of shape {wanted}, or their one-hot form, for logits "
            f"of shape {shape} but got {given.dtype} of shape {given.shape}."
        )
    counts = _lengths("target_lengths", target_lengths, batch, labels.shape[-1])
    is_real = np.arange(labels.shape[-1]) < counts
    if is_dense and np.any((target != (labels[..., None] == np.arange(target.shape[-1])))[is_real]):
        raise ValueError(
            "ctc_loss needs one class for each label but got rows that are not one-hot."
        )
    if (wrong := labels[is_real & ((labels < 0) | (labels >= blank))]).size:
        raise IndexError(
            f"ctc_loss needs labels from 0 to {blank - 1}, since class {blank} is the blank, but "
            f"got {wrong[0]}. If that is padding, pass target_lengths=."
        )
    return np.where(is_real, labels, 0), counts


def _lengths(name: str, given: Array, batch: Shape, most: int) -> Array:
    """Return one length for each sequence, with a last axis along which it broadcasts."""
    lengths = np.full(batch, most) if given is None else given
    return checked_lengths("ctc_loss", lengths, batch, most, name).astype(np.int64)[..., None]
