"""New variables for an earlier stretch, whose own no longer admit the sizes that it had.

All laps of a loop share variables. The last lap's backward pass comes first, and may leave a
condition on one, such as that a slice is whole, which the other laps do not meet.
"""

from dataclasses import replace
from typing import Any

from flux.compiler.graph import Node, Number, Table, ancestors
from flux.compiler.varying import Binding
from flux.core.sizes import Size, Variable, computed, is_same, replaced


class Renaming:
    """A twin for each of some variables, and the nodes that have so far been given those."""

    def __init__(self, values: dict[Variable, int]) -> None:
        self._twins = {variable: Variable(value) for variable, value in values.items()}
        self._after: dict[Any, Any] = {}
        self.nodes: dict[Node, Node] = {}

    @staticmethod
    def needed_by(binding: Binding, table: Table) -> "Renaming | None":
        """Give the variables their values again, and return twins for any that refuse them."""
        values = binding.values
        refused = next((i for i, v in enumerate(values) if not v.admits(values[v])), None)
        if refused is None:
            return None
        later = dict([*values.items()][refused:])
        options: list[Renaming] = table.setdefault((Renaming, *later), [])
        for option in options:
            if all(twin.admits(later[variable]) for variable, twin in option._twins.items()):
                return option
        options.append(Renaming(later))
        return options[-1]

    def binding(self, old: Binding) -> Binding:
        bound, values = (
            {self._twins.get(variable, variable): n for variable, n in each.items()}
            for each in (old.bound, old.values)
        )
        return Binding(bound, self._after, values)

    def sizes(self, x: Any) -> Any:
        return replaced(x, lambda size: size.at(lambda v: self._twins.get(v, v).size, computed))

    def add(self, nodes: list[Node], numbers: list[Any], table: Table) -> None:
        """Rename ``nodes`` and what they depend on. One that has no such size stays as it is."""
        for node in ancestors(nodes, self.nodes):
            primitive, shape = self.sizes((node.primitive, node.shape))
            args = tuple([self.nodes[arg] for arg in node.args])
            number = numbers[primitive.ordinal] if isinstance(primitive, Number) else None
            is_renamed = type(number) is Size and self.sizes(number) is not number
            is_renamed |= primitive is not node.primitive or not is_same(shape, node.shape)
            new = node
            if is_renamed or args != node.args:
                new = replace(node, primitive=primitive, args=args, shape=shape)
                if table.get((node.primitive, *node.args)) is node:  # so that equal work merges
                    new = table.setdefault((primitive, *args), new)
            self.nodes[node] = new
