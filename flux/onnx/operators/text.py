"""A vocabulary of strings, as the ``LabelEncoder`` of ONNX's operators for classical models."""

from flux.layers.preprocessing.lookup import Encode
from flux.onnx.writer import Lacking, Stored, Value, Writer, translates


@translates(Encode)
def _encode(w: Writer, primitive: Encode, cells: Value) -> Stored:
    """A file's strings cannot be missing, so the empty one stands for that, unless it is a word."""
    vocabulary = primitive.vocabulary
    if not cells.dtype.hasobject or not vocabulary.kinds <= {str}:
        raise Lacking("a Lookup whose values and inputs are not all text, nor all numbers")
    numbers = {"": vocabulary.numbers.get(None, vocabulary.start)}
    numbers |= {word: n for word, n in vocabulary.numbers.items() if type(word) is str}
    name = w.add(
        "LabelEncoder",
        w.name(cells, order=cells.order),
        keys_strings=[*numbers],
        values_int64s=[*numbers.values()],
        default_int64=vocabulary.start,
    )
    return Stored(name, cells.order)
