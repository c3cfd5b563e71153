"""A model's arrays as plain data, and back."""

from collections import OrderedDict, deque
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

from flux.data.columns import Columns, columns_of, remember
from flux.io import torch_layout
from flux.io.arrays import is_tensor
from flux.io.keys import Place, array_at, array_places, dotted, folded, holds_array, is_absent_bias
from flux.io.matching import Damaged, Loading, Stored
from flux.io.sizing import sized_by
from flux.tree.leaves import Shape, Tree
from flux.tree.walking import layers_of

_LAYOUTS = {
    "gpt2": "layout='gpt2' for PyTorch's names with (in, out) weights, as GPT-2 has,",
    "torch": "layout='torch' for (out, in) weights,",
    "flux": "layout='flux' for flux's own names and axes,",
}


class NotedList(list[Any]):
    """As an ``OrderedDict`` can, it carries notes for ``loadmodel`` in its attributes."""


def state(model: Tree, layout: str = "flux") -> Any:
    """Return the parameters and buffers of ``model`` as nested dicts and lists.

    The arrays are the model's own, so ``copy.deepcopy`` the result to keep it while training.
    Those of a model on a GPU are copies on the host. With ``layout="torch"`` the result is instead
    flat, with copies in the names and layouts of PyTorch's ``state_dict``; ``"gpt2"`` is the same
    with the (in, out) weights of Hugging Face's GPT-2.
    """
    if is_torch(layout):
        weights: Any = OrderedDict((name, array_at(p).copy()) for name, p in named(model, layout))
        weights.layout = layout
    else:
        weights = folded(model, _held_at, _plain)
    if isinstance(weights, list | dict) and (columns := columns_of(model)):
        notes = getattr(weights, "__dict__", {}) | {"columns": columns}
        weights = NotedList(weights) if isinstance(weights, list) else OrderedDict(weights)
        vars(weights).update(notes)
    return weights


def loadmodel(model: Tree, source: Any, strict: bool = True, layout: str | None = None) -> Tree:
    """Copy arrays from ``source`` into ``model``, and return ``model``.

    ``source`` is what ``state`` returned, another model, or a dict with dotted names. With
    ``layout="torch"`` it is PyTorch's ``state_dict``. Anything that does not match raises before
    the model is changed; ``strict=False`` loads what matches, and warns of the rest.
    """
    notes = vars(source) if type(source) in (OrderedDict, NotedList) else {}
    layout = layout or notes.get("layout")
    found = dict(named(source, "flux"))
    if layout is None and any(is_tensor(place.content) for place in found.values()):
        raise ValueError("These are PyTorch's tensors. Load them with layout='torch', or 'flux'.")
    stored = {name: Stored.of(array_at(place)) for name, place in found.items()}
    loading = Loading(model, "The source", strict)
    with sized_by(model, stored):
        stage_named(loading, model, stored, layout or "flux")
    if "columns" in notes or layers_of(source):
        stage_columns(loading, model, lambda: notes.get("columns") or columns_of(source))
    loading.commit()
    return model


def is_torch(layout: str | None) -> bool:
    """Tell whether ``layout`` has PyTorch's names."""
    if layout == "keras":
        raise ValueError(
            "Only flux.load takes layout='keras'. To leave flux, use flux.export_onnx."
        )
    if layout not in ("flux", "torch", "gpt2", None):
        raise ValueError(f"layout must be 'flux', 'torch' or 'gpt2' but is {layout!r}.")
    return layout in ("torch", "gpt2")


def named(model: Tree, layout: str) -> Iterator[tuple[str, Place]]:
    """Yield the model's arrays by dotted name."""
    is_ours = not is_torch(layout)
    found = array_places(model).values() if is_ours else torch_layout.exported(model, layout)
    paths: dict[str, str] = {}
    for place in found:
        if (name := dotted(place.key)) in paths:
            raise ValueError(f"{paths[name]} and {place.path} have the same dotted name.")
        paths[name] = place.path
        yield name, place


def stage_named(loading: Loading, model: Tree, stored: Mapping[str, Stored], layout: str) -> None:
    wanted = dict(named(model, layout))
    if is_torch(layout):
        wanted = {n: place for n, place in wanted.items() if not n.endswith(torch_layout.COUNTER)}
        stored = {n: e for n, e in stored.items() if n in wanted or not _is_constant(n, layout)}
    readers = loading.match(wanted, stored)
    if (name := _transposed(wanted, stored, readers, layout)) and (
        loading.strict or any(_is_square(stored[name].shape) for name in readers)
    ):
        others = " or ".join(hint for other, hint in _LAYOUTS.items() if other != layout)
        raise loading.misfit(
            f" {name!r} is stored with its axes in another order than layout={layout!r} has, and "
            f"a square weight would load transposed. Pass {others[:-1]}."
        )
    loading.settle(readers)
    if is_torch(layout):
        arrays = {name: read() for name, read in readers.items()}
        for place, value in torch_layout.absorbed(model, arrays, layout):
            loading.write(place, value)
    else:
        loading.write_all(wanted, readers)


def stage_columns(loading: Loading, model: Tree, read: Callable[[], Columns]) -> None:
    """Have the names of the columns that the weights were trained on go with them."""
    try:
        columns = {path: list(map(str, names)) for path, names in dict(read()).items()}
    except (Damaged, TypeError, ValueError) as damage:
        raise ValueError(f"{loading.source} is damaged in its column names: {damage}") from None
    loading.then(lambda: remember(model, columns))


def _is_constant(name: str, layout: str) -> bool:
    is_causal_mask = layout == "gpt2" and f".{name}".endswith((".attn.bias", ".attn.masked_bias"))
    return is_causal_mask or name.endswith(torch_layout.COUNTER)


def _transposed(
    wanted: Mapping[str, Place], stored: Mapping[str, Stored], fitting: Container[str], layout: str
) -> str | None:
    """Return the name of a weight which shows that ``stored`` is in another layout."""
    for name, entry in stored.items():
        shape, stem = entry.shape or (), name.removesuffix("weight")
        if name in fitting or len(shape) < 2 or stem == name:
            continue
        is_first = is_torch(layout) and (len(shape) > 2 or not torch_layout.is_in_out(stem, layout))
        outputs, elsewhere = (shape[0], shape[-1]) if is_first else (shape[-1], shape[0])
        bias = stored[f"{stem}bias"].shape if f"{stem}bias" in stored else None
        ours = getattr(wanted[name].content, "shape", ()) if name in wanted else ()
        is_permuted = ours != shape and sorted(ours) == sorted(shape)
        if bias != (outputs,) and (is_permuted or (len(shape) == 2 and bias == (elsewhere,))):
            return name
    return None


def _is_square(shape: Shape | None) -> bool:
    return shape is not None and len(shape) > 1 and len(set(shape)) == 1


def _held_at(place: Place) -> Any:
    return array_at(place) if holds_array(place.content) else ... if is_absent_bias(place) else None


def _plain(node: Any, children: list[tuple[Any, str, Any]]) -> Any:
    """Return the arrays under ``node`` as a list or a dict, or ``None`` if there are none."""
    entries: dict[Any, Any] = {}
    for name, label, entry in children:
        if not label:  # a chain's layers stand for the chain
            entries |= dict(enumerate(entry)) if isinstance(entry, list) else entry or {}
        elif entry is not None or isinstance(node, list | tuple | deque):
            entries[name] = None if entry is ... else entry  # a bias that is switched off
    if all(entry is None for entry in entries.values()) and "bias" not in entries:
        return None
    is_sequence = list(entries) == list(range(len(entries))) and not isinstance(node, Mapping)
    return list(entries.values()) if is_sequence else entries
