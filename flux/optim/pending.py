"""What the host decides about one update, before and after its arithmetic."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import zip_longest

from flux.optim import pipeline
from flux.optim.pipeline import Accumulation, Flow
from flux.optim.rules import Slots
from flux.optim.states import OptimiserState, Window, window_sizes
from flux.tree.leaves import Array


class Update:
    """An update of the parameters at ``positions``, by the gradient of so many ``examples``.

    In a window of ``AccumGrad``, each of those counts by ``weight``.

    A remainder has no gradient: it closes the open windows of ``AccumGrad``, as if the latest batch
    had filled them. ``numbers`` is all that changes from one update to the next, and ``key``
    stands for the rest, so that one plan can serve many.
    """

    def __init__(
        self,
        opt: OptimiserState,
        positions: Sequence[int],
        examples: int = 0,
        weight: float = 1,
        is_remainder: bool = False,
    ) -> None:
        self.opt, self.positions, self._is_remainder = opt, positions, is_remainder
        self.numbers = opt.numbers_at(opt.step - is_remainder)
        self.numbers += [opt.counts[i] + 1 for i in positions]
        self._closes: list[bool] = []
        self._windows: dict[int, tuple[Window, ...]] = {}
        for i in filter(opt.windows.__contains__, positions):
            self._windows[i] = tuple(self._next_windows(i, examples, weight))
        self.key: Hashable = opt.form, *self._closes, tuple(positions), tuple(opt.rule_of)

    def flows(
        self,
        numbers: Iterator[Array],
        arrays: Sequence[Array],
        slots: Sequence[Slots],
        grads: Sequence[Array],
    ) -> list[Flow]:
        """Do the arithmetic, on ``self.numbers`` or on what stands for them in a recording."""
        rules, rule_of = self.opt.rules_with(numbers), self.opt.rule_of
        flows = {
            i: Flow(rules[rule_of[i]], own, x, g, next(numbers))
            for i, own, x, g in zip_longest(self.positions, slots, arrays, grads)
        }
        closes = iter(self._closes)
        for i, windows in self._windows.items():
            flows[i].accumulations = [
                Accumulation(next(closes), next(numbers), next(numbers), next(numbers))
                for _ in windows
            ]
        by_rule = [[f for i, f in flows.items() if rule_of[i] == r] for r in range(len(rules))]
        pipeline.run(rules, by_rule)
        return list(flows.values())

    def count(self) -> None:
        """Note that the update was made."""
        self.opt.windows.update(self._windows)
        if not self._is_remainder:
            self.opt.step += 1
            for i in self.positions:
                self.opt.counts[i] += 1

    def _next_windows(self, i: int, examples: float, weight: float) -> Iterator[Window]:
        sizes = window_sizes(self.opt.rules[self.opt.rule_of[i]])
        arrives = not self._is_remainder
        for size, (number, batches, shares, unit) in zip(sizes, self.opt.windows[i], strict=True):
            unit = unit or examples
            share = weight * examples / unit if examples else float(arrives)
            batches, shares = batches + arrives, shares + share
            closes = batches >= (1 if self._is_remainder else size)
            self._closes.append(closes)
            self.numbers += share, shares, number
            yield Window(number + 1) if closes else Window(number, batches, shares, unit)
            arrives, examples, weight = closes, shares * unit * closes, 1
