"""What a cut must compute: the arrays that Python holds, and what their derivatives will read."""

from collections.abc import Collection, Container, Iterable, Iterator
from typing import Any, NamedTuple

from flux.compiler.graph import DeviceInput, Identity, Input, Node, ancestors
from flux.compiler.passes.recomputing import inline_nodes
from flux.core.joint import Joint, Result
from flux.core.primitive import OPERAND, RESULT
from flux.ops.elementwise import Cast, Copy, sigmoid
from flux.ops.linalg.spectral import Spectral
from flux.ops.normalising import Softmax
from flux.ops.shapes import View
from flux.tracker.segments import Segment
from flux.tracker.singular.squares import ROOTS

_LONGEST_TRAIL = 32
_MOST_EXACT_STEPS = 16


class Needs(NamedTuple):
    stored: tuple[Node, ...]
    """The outputs of the plan."""
    derived: list[Node]
    """What NumPy then gives: mostly views, which cost nothing."""
    borrowed: set[Node]
    """The values that share an input's memory."""
    trails: set[Node]
    """Nodes that a derivative or a loss may look behind, and so are carried with their operand."""
    is_inseparable: bool
    """Whether the backward pass must see all of it at once: see ``repeated_spectra.py``."""


def needs_of(
    program: list[Node],
    living: Iterable[Node],
    known: Container[Node],
    flowing: int,
    checkpoints: Iterable[Segment],
    has_device: bool,
    has_plan: bool,
) -> Needs:
    """``flowing`` has the bits of the gradients in progress. With no plan, NumPy gives all."""
    wanted, trails = dict.fromkeys(living), set()
    for node in [*wanted]:
        for step in _trail(node, flowing):
            trails.add(step)
            if not isinstance(step.primitive, View):
                wanted[step.args[0]] = None
    graph = ancestors(wanted)
    on_host = _on_host(graph) if has_device else {}

    stored: dict[Node, None] = {}
    borrowed = set()
    for node in wanted:
        owner = _under(node, View | Identity)
        if isinstance(owner.primitive, Input):
            borrowed.add(node)
        elif not (owner in known or owner.weak or _stays_on_host(owner, on_host)):
            stored[_under(node, Identity)] = None
    reached = _reached(graph, wanted, flowing)
    cheap = inline_nodes(graph)
    checkpointed = {node for start, stop in checkpoints for node in program[start:stop]}
    residuals = dict.fromkeys(_residuals(reached, flowing, checkpointed.intersection(reached)))
    for node in _with_results(residuals, program):
        owner = _under(node, View | Identity)
        if owner.args and not (owner in known or owner.weak or owner in cheap or owner in on_host):
            stored[owner] = None
    stored = stored if has_plan else {}
    derived = ancestors(wanted, {node for node in graph if node in stored or node in known})
    is_inseparable = any(isinstance(node.primitive, Spectral) for node in reached)
    return Needs(tuple(stored), derived, borrowed, trails, is_inseparable)


def is_exact_and_brief(node: Node, known: Container[Node]) -> bool:
    """Tell whether a few views, copies, comparisons and steps on integers give ``node``.

    NumPy's result is then the same as a kernel's, and sooner had.
    """
    pending = [node]
    for _ in range(_MOST_EXACT_STEPS):
        node = pending.pop()
        if node.args and node not in known:
            if not is_exact(node):
                return False
            pending += node.args
        if not pending:
            return True
    return False


def is_exact(node: Node) -> bool:
    is_whole = node.weak or node.dtype.kind in "biu"
    return is_whole or isinstance(node.primitive, View | Identity | Copy | Cast)


def _under(node: Node, kinds: Any) -> Node:
    while isinstance(node.primitive, kinds):
        node = node.args[0]
    return node


def _trail(node: Node, flowing: int) -> list[Node]:
    """Return a root that may yet be squared, or the way back to the logits of probabilities."""
    if node.primitive in ROOTS:
        return [node] if node.live & flowing else []
    trail: list[Node] = []
    length = 0
    while len(trail) < _LONGEST_TRAIL:
        is_squash = node.primitive is sigmoid or isinstance(node.primitive, Softmax)
        if not (is_squash or isinstance(node.primitive, View)):
            break
        trail.append(node)
        node = node.args[0]
        length = len(trail) if is_squash else length
    # An input may be probabilities from an earlier stretch.
    return trail if isinstance(_under(node, Identity).primitive, Input) else trail[:length]


def _on_host(graph: list[Node]) -> dict[Node, bool]:
    """Find what needs no array of a device's, and for each, whether it needs one of the host's."""
    found: dict[Node, bool] = {}
    for node in graph:
        if not isinstance(node.primitive, DeviceInput) and all(arg in found for arg in node.args):
            is_array = isinstance(node.primitive, Input) and bool(node.shape)
            found[node] = is_array or any(found[arg] for arg in node.args)
    return found


def _stays_on_host(node: Node, on_host: dict[Node, bool]) -> bool:
    """It does in eager code, unless it is made from nothing, like a device's zeros."""
    return node in on_host and (on_host[node] or not node.shape)


def _reached(graph: list[Node], living: Iterable[Node], flowing: int) -> list[Node]:
    """List the nodes that a gradient may come back through."""
    reached = {node for node in living if node.live & flowing}
    for node in reversed(graph):
        if node in reached:
            reached.update(arg for arg in node.args if arg.live & flowing)
    return [node for node in graph if node in reached]


def _residuals(reached: list[Node], flowing: int, checkpointed: set[Node]) -> Iterator[Node]:
    """Yield what the derivatives of ``reached`` read, and what a checkpoint starts from."""
    for node in reached:
        read = 0
        for i, arg in enumerate(node.args):
            if arg.live & flowing and not isinstance(node.primitive, Identity | Result):
                read |= node.primitive.reads(i)
        if node in checkpointed:
            yield from (arg for arg in node.args if arg not in checkpointed)
        else:
            yield from (arg for i, arg in enumerate(node.args) if read & OPERAND << i)
            yield from [node] if read & RESULT else ()


def _with_results(nodes: Collection[Node], program: list[Node]) -> list[Node]:
    """Replace each node that has several results, as a loop has, with all of those."""
    results = [n for n in program if type(n.primitive) is Result and n.args[0] in nodes]
    return [node for node in nodes if not isinstance(node.primitive, Joint)] + results
