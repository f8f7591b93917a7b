"""Searches the strategies of a step, and says what one of them means for each argument and result."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import replace

from hlopass.analysis import Analysis, Role
from hlopass.ir import Module, Port
from hlopass.scheduling._outline import Kind, Outline
from hlopass.scheduling._pricing import Pricing
from hlopass.scheduling._strategy import SPLITTING, AxisUse, Strategy
from hlopass.sharding import Mesh, Sharding, factorizations, sharding_of
from hlopass.targets import Chip

# The inner axes of a mesh join the nearest devices, so the uses that talk the most go there.
_OUTERMOST_FIRST = (AxisUse.IDLE, AxisUse.DATA, AxisUse.FSDP, AxisUse.SEQUENCE, AxisUse.TENSOR)
_SHORTLISTED = 4
_MOST_MICRO_BATCHES = 256
# One that is slower than the best by more than this could not win through an error of the model.
_HOPELESS = 2
# The model of memory is rough, so one that needs more than this share of the memory may turn out not to fit.
_SAFE_SHARE = 0.5


class Strategies(Analysis):
    """The ways to spread a step over a mesh, priced by a rough model of its time and its memory."""

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self._outline = Outline(module)
        self._written = {port.index: found for port in module.main.inputs if (found := sharding_of(port))}

    def best_on(self, mesh: Mesh, chip: Chip, memory: int) -> Strategy:
        """Return the fastest strategy on a mesh that fits in `memory` and keeps the data's own shardings."""
        possible = filter(self.suits, self._all_on(mesh))
        return min(possible, key=lambda strategy: Pricing(strategy, self._outline, chip).within(memory))

    def suits(self, strategy: Strategy) -> bool:
        """Whether the sizes of a strategy's axes divide the dimensions that they are to split."""
        state = self._outline.state
        data = {argument for argument in self._outline.arguments.values() if argument.role is Role.DATA}
        # An update that is a program of its own has no data, and FSDP then splits only its state.
        is_only_fsdp = not strategy.axes(AxisUse.DATA, AxisUse.SEQUENCE, AxisUse.TENSOR)
        if is_only_fsdp and not any(argument.dims for argument in data):
            taken = {axis for argument in state for dim in strategy.spec(argument) for axis in dim}
            return taken.issuperset(strategy.axes(AxisUse.FSDP))
        for kind, uses in SPLITTING.items():
            holders = state if kind is Kind.INNER else data
            parts = {dim.parts for argument in holders for dim in argument.dims if dim.kind is kind}
            size = strategy.size(*uses) * (strategy.micro_batches if kind is Kind.BATCH else 1)
            if size > 1 and all(count % size for count in parts):
                return False
        return True

    def shardings(self, strategy: Strategy) -> dict[Port, Sharding]:
        """Return a sharding for each argument, and for each result that is the new value of one.

        An argument that has a sharding keeps it, and its optimizer's state takes it too.
        """
        outline, written, found = self._outline, self._written, dict[Port, Sharding]()
        inputs, outputs = self.module.main.inputs, self.module.main.outputs
        state = {index for index, argument in outline.arguments.items() if argument.role is not Role.DATA}
        by_class: dict[Hashable, Sharding] = {
            outline.input_classes[index]: written[index] for index in written.keys() & state
        }
        for index, argument in outline.arguments.items():
            sharding = written.get(index) or Sharding.from_spec(strategy.mesh, strategy.spec(argument))
            if index in state and index not in written:
                sharding = by_class.setdefault(outline.input_classes[index], sharding)
            found[inputs[index]] = sharding
            if (result := inputs[index].donated_to) is not None:
                found.setdefault(outputs[result], sharding)
        for index, key in outline.output_classes.items():
            if key in by_class:
                found.setdefault(outputs[index], by_class[key])
        return found

    def shortlist(
        self, chip: Chip, device_count: int, memory: int, *, may_cut: bool = True
    ) -> list[Strategy]:
        """Return the few strategies for so many devices that are worth the compiler's time, fastest first.

        With `may_cut`, each has the number of micro-batches that is best for it. If all are tight on memory,
        the last gives way to the one that needs the least.
        """
        most = _MOST_MICRO_BATCHES if may_cut else 1
        counts = [count for count in range(1, most + 1) if self._outline.batch % count == 0]
        ways = itertools.product(_all_of(device_count), counts)
        variants = (replace(strategy, micro_batches=count) for strategy, count in ways)
        prices = {
            strategy: Pricing(strategy, self._outline, chip).within(memory)
            for strategy in filter(self.suits, variants)
        }
        worst_first = sorted(prices, key=prices.__getitem__, reverse=True)
        best_by_mesh = {strategy.mesh: strategy for strategy in worst_first}
        ranked = sorted(best_by_mesh.values(), key=prices.__getitem__)
        slowest = _HOPELESS * prices[ranked[0]].seconds
        hopeful = [strategy for strategy in ranked if prices[strategy].seconds <= slowest]
        chosen = _varied(hopeful)[:_SHORTLISTED]
        if all(prices[strategy].least_bytes > _SAFE_SHARE * memory for strategy in chosen):
            chosen[_SHORTLISTED - 1 :] = [min(prices, key=lambda strategy: prices[strategy].least_bytes)]
        return list(dict.fromkeys(chosen))

    def _all_on(self, mesh: Mesh) -> Iterator[Strategy]:
        """Yield a strategy for each choice among the uses that the axes may have.

        Where the data has a sharding, an axis splits the batch or the tokens exactly if it does so there.
        """
        allowed = {name: set(AxisUse) if size > 1 else {AxisUse.IDLE} for name, size in mesh.axes}
        decided = (
            (set(SPLITTING[kind]), {axis.name for axis in dim.axes})
            for index, sharding in self._written.items()
            if (argument := self._outline.arguments.get(index)) and argument.role is Role.DATA
            for (kind, _), dim in zip(argument.dims, sharding.dims)
            if kind in (Kind.BATCH, Kind.TOKENS) and not dim.is_open
        )
        for uses, axes in decided:
            for name, before in allowed.items():
                allowed[name] = (before & uses if name in axes else before - uses) or before
        choices = ([use for use in AxisUse if use in uses] for uses in allowed.values())
        return (Strategy(mesh, uses) for uses in itertools.product(*choices))


def _all_of(device_count: int) -> Iterator[Strategy]:
    """Yield each way to share the devices among the uses, on a mesh whose axes are named after those."""
    for sizes in factorizations([use.name.lower() for use in _OUTERMOST_FIRST], device_count):
        yield Strategy.named_by(Mesh({name: size for name, size in sizes.items() if size > 1}))


def _varied(ranked: list[Strategy]) -> list[Strategy]:
    """Move the best of each way to split a layer's work to the front. The model errs alike within one."""
    within_a_layer = frozenset({AxisUse.SEQUENCE, AxisUse.TENSOR})
    ways = {within_a_layer.intersection(strategy.uses): strategy for strategy in reversed(ranked)}
    return sorted(ranked, key=lambda strategy: strategy not in ways.values())
