"""A model's parts, and what each gives."""

from typing import Any

from flux.layers.containers import Chain
from flux.tracker.gradients import call_clearly
from flux.tree.layer import Layer
from flux.tree.leaves import Tree
from flux.tree.walking import layers_of


def modules(model: Tree) -> list[Any]:
    """List ``model`` and every distinct layer inside it, parents first."""
    return layers_of(model) if isinstance(model, Layer) else [model, *layers_of(model)]


def activations(chain: Chain, x: Any) -> tuple[Any, ...]:
    """Return the output of each entry of ``chain``, in order."""
    if not isinstance(chain, Chain):
        raise TypeError(f"activations needs a Chain but got a {type(chain).__name__}.")

    def outputs(chain: Chain) -> tuple[Any, ...]:
        found = [x]
        for layer in chain:
            found.append(layer(found[-1]))
        return tuple(found[1:])

    return call_clearly(outputs, chain)  # type: ignore[no-any-return]
