"""Finding a matrix function, such as ``v * f(w) @ v.T``, at repeated values.

Its gradient there has terms in ``f'(w)`` that reach neither ``w`` nor ``v``, so no rule can see
them, and the numbers that a rule gets may be those of a harmless loss. The graph tells the two
apart. The terms exist only if what is computed from the values alone changes as equal ones part,
and meets something, computed from the vectors alone, that changes as theirs turn. A pass back from
every such meeting, with random seeds, shows both.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from flux.ops.linalg.spectral import Spectral
from flux.ops.shapes import Slice
from flux.tracker.debug_nans import Witness, rule_of
from flux.tracker.nodes import Node, ancestry
from flux.tracker.segments import Segment, newest_first
from flux.tree.leaves import Array, Shape

_VALUES, _VECTORS, _BOTH = 1, 2, 3
_MAY_BE_SPECTRAL = Spectral, Witness


def refuse_matrix_functions(
    nodes: Sequence[Node],
    segments: Sequence[Segment],
    seeds: dict[Node, Array],
    sweep: Callable[..., dict[Node, Array]],
) -> None:
    found = [node for node in nodes if isinstance(node.primitive, _MAY_BE_SPECTRAL)]
    spectra = {n: n.parents[0][1].out.shape for n in found if isinstance(rule_of(n), Spectral)}
    if not spectra:
        return
    made_of, meeting = _sorted_out(ancestry(nodes, seeds), spectra)
    if {made_of[node] for node in meeting} != {_VALUES, _VECTORS}:
        return
    outs = {}

    def unmixed() -> Iterator[Node]:
        for node in newest_first(nodes, segments):
            if node in spectra:
                outs[node] = node.out  # a checkpoint has it only now
            if node in spectra or made_of.get(node, _BOTH) != _BOTH:
                yield node

    probes = sweep(unmixed(), _noise(meeting, seeds), True, spectra)
    with_vectors = {n.parents[0][1] for n, kind in made_of.items() if kind == _VECTORS}
    pulls: dict[Node, Array] = {}
    spare: dict[Shape, Array] = {}  # values may have come from another call than their vectors
    for node, shape in spectra.items():
        if node in probes and 0 not in shape:
            span = rule_of(node).values_at(shape)
            pull = probes[node] if span is None else probes[node][..., span.start : span.stop]
            if span is not None and node in with_vectors:
                pulls[node] = pull
            else:
                spare[pull.shape] = spare.get(pull.shape, 0) + pull
    with np.errstate(all="ignore"):
        for node, pull in pulls.items():
            total = pull + spare.get(pull.shape, 0)
            rule_of(node).refuse_matrix_function(spectra[node], outs[node], probes[node], total)


def _sorted_out(
    nodes: list[Node], spectra: dict[Node, Shape]
) -> tuple[dict[Node, int], list[Node]]:
    """Return what each node is made of, and the unmixed ones that go into a mixed one."""
    made_of: dict[Node, int] = {}
    meeting: list[Node] = []
    for node in nodes:
        parents, rule, kind = [p for _, p in node.parents if p in made_of], rule_of(node), 0
        for parent in parents:
            span = rule_of(parent).values_at(spectra[parent]) if parent in spectra else None
            if span is not None and isinstance(rule, Slice):
                kind |= _VALUES if rule.index[-1] == span else _VECTORS
            else:
                kind |= made_of[parent]
        # A user's back must not see the random seeds, so it counts as mixing.
        if kind == _BOTH or node in spectra or (kind and rule.per_call):
            meeting += [parent for parent in parents if made_of[parent] != _BOTH]
            kind = _VALUES if node in spectra and rule.values_at(spectra[node]) is None else _BOTH
        if kind:
            made_of[node] = kind
    return made_of, meeting


def _noise(nodes: list[Node], seeds: dict[Node, Array]) -> dict[Node, Array]:
    """Draw a seed for each node. They are zeros if the true ``seeds`` are."""
    rng, is_pulled = np.random.default_rng(0), sum(np.any(g != 0) for g in seeds.values()) > 0
    noise = {}
    for node in nodes:
        dtype, (real, imaginary) = node.out.dtype, rng.uniform(-1, 1, (2, *node.out.shape))
        drawn = real + 1j * imaginary if dtype.kind == "c" else real
        noise[node] = np.where(is_pulled, drawn.astype(dtype), 0)
    return noise
