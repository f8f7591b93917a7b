"""The sharding of every value, as Shardy's own propagation decides it."""

from __future__ import annotations

from collections.abc import Iterator

from hlopass.analysis._analysis import Analysis, OpIndex
from hlopass.analysis._dataflow import Dataflow
from hlopass.analysis._survey import Survey
from hlopass.ir import Function, Module, Port, Value, to_attribute
from hlopass.sharding import Sharding, Style, sharding_of, shardings_of

_TAG = "hlopass.node"
_Holder = Value | tuple[Function, int]
"""A value, or a function with the number of one of its results."""


class Shardings(Analysis):
    """Runs `sdy-propagation-pipeline` on a copy of the module, which must not hold GSPMD."""

    def __init__(self, module: Module, _found: dict[_Holder, Sharding | None] | None = None) -> None:
        super().__init__(module)
        survey = Survey.of(module)
        if Style.GSPMD in survey.styles or survey.carriers:
            raise module.error("Shardy cannot propagate GSPMD shardings", "run normalize-shardings first")
        self._found = _found or {}
        if survey.shardings and _found is None:
            self._propagate()

    def __getitem__(self, item: Value | Port) -> Sharding | None:
        """Return the sharding of a value or a port. It is None where nothing decides it, or where the calls
        of a function disagree. Inside a manual region, it is over the axes that are still free."""
        if isinstance(item, Port) and not item.is_input:
            return self._found.get((item.function, item.index)) or sharding_of(item)
        value = item.value if isinstance(item, Port) else item
        if value.producer is None and (loop := value.region.op).name == "stablehlo.while":
            value = loop.results[value.index]
        return self._found.get(value) or sharding_of(value)

    def share_with(self, copy: Module) -> None:
        """Become the current analysis of a fresh copy of the module too, which spares its propagation."""
        twins = dict(zip(_holders(self.module), _holders(copy), strict=True))
        found = {twins[holder]: sharding for holder, sharding in self._found.items()}
        copy._remember_until_edited(Shardings, lambda: Shardings(copy, found))

    def _propagate(self) -> None:
        """Run Shardy on a copy. It clones, splits and reorders ops, so each is tagged with its original."""
        ops, copy = OpIndex.of(self.module).find(), self.module.copy()
        for number, op in enumerate(copy.find()):
            op.raw.attributes[_TAG] = to_attribute(number, copy.context)
        for nested in copy.children("builtin.module"):
            nested.erase()
        copy = copy._after_native_passes("sdy-propagation-pipeline")
        for op in copy.find():
            if (tag := op.attributes.get(_TAG)) is not None and ops[tag].name == op.name:
                shardings, results = shardings_of(op), ops[tag].results
                for value, sharding in zip(results, shardings if len(shardings) == len(results) else ()):
                    self._note(value, sharding)
        for function in copy.functions:
            original = self.module.function(function.symbol)
            if original and original.has_body and original.type == function.type:
                for port, twin in zip(original.ports, function.ports):
                    for sharding in shardings_of(twin):
                        self._note(port.value if port.is_input else (original, port.index), sharding)

    def _note(self, key: _Holder, sharding: Sharding) -> None:
        if self._found.setdefault(key, sharding) != sharding:
            self._found[key] = None


def _holders(module: Module) -> Iterator[_Holder]:
    for function in module.functions:
        if function.has_body:
            yield from Dataflow.of(function).values
            yield from ((function, port.index) for port in function.outputs)
