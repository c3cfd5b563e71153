"""A batch of padded sequences with their lengths, as one input for ``fit`` and its relatives."""

from typing import Any, NamedTuple


class Padded(NamedTuple):
    """Sequences that are padded to one length, and the number of real steps in each.

    It is a data set. ``fit``, ``evaluate``, ``predict``, ``build`` and ``summary`` call the model
    on a batch of it as ``model(x, lengths=lengths)``.
    """

    x: Any
    lengths: Any


def call_with(model: Any, inputs: Any, /, **keywords: Any) -> Any:
    """Call ``model`` on the inputs of a batch, of which a tuple or a list holds several."""
    if isinstance(inputs, Padded):
        return call_with(model, inputs.x, lengths=inputs.lengths, **keywords)
    return model(*(inputs if isinstance(inputs, tuple | list) else [inputs]), **keywords)
