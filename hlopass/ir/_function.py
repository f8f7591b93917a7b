"""Functions, and edits to their signatures."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from jaxlib.mlir import ir

from hlopass.ir._attributes import entries_of, to_attribute
from hlopass.ir._convention import ARGUMENT_COUNT, KEPT_ARGUMENTS
from hlopass.ir._op import Op
from hlopass.ir._port import ALIASED_OUTPUT, ALIASES, Port, Row
from hlopass.ir._region import Region
from hlopass.ir._value import Value
from hlopass.ir._walk import is_used, ops_in, terminator_of

if TYPE_CHECKING:
    from hlopass.ir._module import Module

# Module attributes that list the entry's arguments or results by position.
_BY_ARGUMENT = (ALIASES, "mhlo.spmd_parameters_shardings")
_BY_RESULT = (ALIASES, "mhlo.spmd_output_sharding")
LISTING_PORTS = (*_BY_ARGUMENT, *_BY_RESULT[1:])
# A module that came from HLO lists the order in memory of each argument's and each result's dimensions.
PORT_LAYOUTS = ("mhlo.xla_entry_computation_parameter_layouts", "mhlo.xla_entry_computation_result_layout")


class Function(Op):
    """A `func.func`."""

    __slots__ = ("_tables", "_unstored")

    def __init__(self, raw: ir.Operation, module: Module) -> None:
        super().__init__(raw, module)
        self._unstored: set[str] | None = None  # In a batch, the tables that have changed.
        # For `arg_attrs` and `res_attrs`: the rows, and the witness that they were read with.
        self._tables: dict[str, tuple[ir.Attribute, list[Row]]] = {}

    @property
    def symbol(self) -> str:
        """The function's name, without the `@`."""
        return str(self.attributes["sym_name"])

    @property
    def is_public(self) -> bool:
        """Whether it can be called from outside the module."""
        return bool(self.attributes.get("sym_visibility", "public") == "public")

    @property
    def has_body(self) -> bool:
        """Whether it is defined here, and not only declared."""
        return len(self.raw.regions[0].blocks) > 0

    @property
    def block(self) -> ir.Block:
        """The body as an MLIR block, on which edits are not checked."""
        blocks = self.raw.regions[0].blocks
        if len(blocks) != 1:
            raise self.error(f"@{self.symbol} has {len(blocks)} blocks, but StableHLO functions have one")
        return blocks[0]

    @property
    def body(self) -> Region:
        """The function's region."""
        return Region(self, 0)

    @property
    def ops(self) -> list[Op]:
        """The ops directly in the body, in order."""
        return self.module._live_ops(ops_in(self.block))

    @property
    def first_op(self) -> Op:
        """The first op of the body. What is inserted before it is in reach of all the others."""
        return Op(self.block.operations[0].operation, self.module)

    @property
    def terminator(self) -> Op:
        """The `return` that ends the body."""
        return Op(terminator_of(self.block), self.module)

    @property
    def type(self) -> ir.FunctionType:
        """The signature, whose `inputs` and `results` are types."""
        return self.attributes["function_type"]

    @property
    def inputs(self) -> list[Port]:
        """The arguments."""
        return [Port(self, "arg_attrs", index, type) for index, type in enumerate(self.type.inputs)]

    @property
    def outputs(self) -> list[Port]:
        """The returned values."""
        return [Port(self, "res_attrs", index, type) for index, type in enumerate(self.type.results)]

    def input(self, index: int) -> Port:
        """Return one argument, without the cost of listing them all."""
        return Port(self, "arg_attrs", index, self.block.arguments[index].type)

    @property
    def ports(self) -> list[Port]:
        """The arguments, and then the results."""
        return self.inputs + self.outputs

    @contextmanager
    def batch(self) -> Iterator[None]:
        """Store the port attributes set in this block at its end, at once. One store costs O(ports)."""
        if self._unstored is not None:
            yield
            return
        for table in list(self._tables):
            self._rows(table)  # Another handle on this function may have changed it.
        self._unstored = set()
        try:
            yield
        finally:
            changed, self._unstored = self._unstored, None
            for table in changed:
                self._store_rows(table, self._tables[table][1])

    def erase(self) -> None:
        """Remove this function. Raises if another still refers to it."""
        self.module.erase_functions([self])

    def add_inputs(
        self,
        types: Sequence[ir.Type],
        attributes: Sequence[Mapping[str, Any]] | None = None,
        passed_by: Callable[[Op], Sequence[ir.Value]] | None = None,
    ) -> list[Value]:
        """Append arguments. If the function is called, `passed_by(call)` gives what each call passes."""
        calls = self._calls() if passed_by else self._require_uncalled("add an argument to")
        rows = [*self._rows("arg_attrs"), *map(self._row, attributes or [{}] * len(types))]
        arguments = list(map(self.body.add_argument, types))
        self._retype(rows, self._rows("res_attrs"))
        if passed_by:
            for call in calls:
                with call.building():
                    self._call_again(call, [*call.operands, *passed_by(call)])
        return arguments

    def drop_inputs(self, *indices: int) -> None:
        """Remove unused arguments, here and at every call."""
        inputs = self.inputs
        dropped = {inputs[index].index for index in indices}
        self.keep_inputs([port.index for port in inputs if port.index not in dropped])

    def keep_inputs(self, order: Sequence[int]) -> None:
        """Keep only these arguments, in this order, here and at every call. The others must be unused."""
        self._require_unlisted("arguments", _BY_ARGUMENT)
        old, arguments, kept = self.block, list(self.block.arguments), set(order)
        if len(kept) != len(order):
            raise self.error(f"an argument of @{self.symbol} is listed twice")
        for port in self.inputs:
            if port.index not in kept and is_used(arguments[port.index]):
                raise port.error(f"cannot drop {port}: it is still used")
        calls, rows, results = self._calls(), self._rows("arg_attrs"), self._rows("res_attrs")
        types = [arguments[index].type for index in order]
        # A block argument cannot be kept alive once erased, so the body moves to a new block.
        new = old.create_after(*types, arg_locs=[arguments[index].location for index in order])
        for index, argument in zip(order, new.arguments):
            arguments[index].replace_all_uses_with(argument)
        for op in ops_in(old):
            new.append(op)
        self.module._graveyard.bury_block(old)
        self._retype([rows[index] for index in order], results)
        for call in calls:
            operands = call.operands
            self._call_again(call, [operands[index] for index in order])

    def add_outputs(
        self, values: Sequence[ir.Value], attributes: Sequence[Mapping[str, Any]] | None = None
    ) -> list[Op]:
        """Append results, here and at every call. Return the calls, which are new ops."""
        calls = self._calls()
        rows = [*self._rows("res_attrs"), *map(self._row, attributes or [{}] * len(values))]
        self.set_outputs([*self.terminator.operands, *values], rows)
        return [self._call_again(call, call.operands) for call in calls]

    def set_outputs(
        self, values: Sequence[ir.Value], attributes: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        """Return these values in place of the present ones. Calls are left as they are."""
        self.body.set_returned(values)
        self._retype(self._rows("arg_attrs"), list(map(self._row, attributes or [{}] * len(values))))

    def drop_outputs(self, *indices: int) -> None:
        """Remove results of a function that nothing calls. Donated arguments keep their aliases."""
        self._require_uncalled("drop a result of")
        self._require_unlisted("results", _BY_RESULT)
        outputs = self.outputs
        dropped = {outputs[index].index for index in indices}
        kept = [port.index for port in outputs if port.index not in dropped]
        new_index = {old: new for new, old in enumerate(kept)}
        with self.batch():
            for port in self.inputs:
                if (aliased := port.attributes.get(ALIASED_OUTPUT)) in new_index:
                    port.attributes[ALIASED_OUTPUT] = new_index[aliased]
                elif aliased is not None:
                    port.donate()
        returned, rows = self.terminator.operands, self._rows("res_attrs")
        self.set_outputs([returned[index] for index in kept], [rows[index] for index in kept])

    def _call_again(self, call: Op, operands: Sequence[ir.Value]) -> Op:
        """Replace a call with one of the present signature, whose first results are the old call's."""
        rebuilt = call.insert_before("func.call", operands, self.type.results, call.attributes.raw_items())
        call.replace_with(*rebuilt.results[: len(call.raw.results)])
        return rebuilt

    def _follow_body(self) -> None:
        """Bring the signature, and the results of the calls, up to date with the types in the body."""
        results = self.type.results
        self._retype(self._rows("arg_attrs"), self._rows("res_attrs"))
        if results != self.type.results:
            for call in self._calls():
                for result, type in zip(call.results, self.type.results):
                    if result.type != type:
                        result.change_type(type)

    def _retype(self, argument_rows: list[Row], result_rows: list[Row]) -> None:
        """Make the signature agree with the body."""
        inputs = [argument.type for argument in self.block.arguments]
        results = [value.type for value in self.terminator.raw.operands]
        if self.is_public and len(inputs) != len(self.type.inputs):  # It is no longer the exported function.
            self.module.attributes.discard(ARGUMENT_COUNT, KEPT_ARGUMENTS)
        self.attributes["function_type"] = ir.FunctionType.get(inputs, results, self.module.context)
        self._store_rows("arg_attrs", argument_rows)
        self._store_rows("res_attrs", result_rows)

    def _calls(self) -> list[Op]:
        if self.symbol == "main" and len(self.module.functions) == 1:
            return []
        users = self.module.symbol_users().get(self.symbol, [])
        for user in users:
            if user.name != "func.call":
                raise user.error(f"cannot change the signature of @{self.symbol}: '{user.name}' refers to it")
        return users

    def _require_uncalled(self, action: str) -> list[Op]:
        for call in self._calls():
            raise call.error(f"cannot {action} @{self.symbol}: it is called here")
        return []

    def _require_unlisted(self, ports: str, names: Sequence[str]) -> None:
        for name in names:
            if self.module.attributes.get(name) and self.is_public:
                raise self.error(f"cannot renumber {ports} that {name} refers to")

    def _row(self, attributes: Mapping[str, Any] | None) -> Row:
        return {name: to_attribute(value, self.module.context) for name, value in (attributes or {}).items()}

    def _rows(self, table: str) -> list[Row]:
        cached = self._tables.get(table)
        if cached and self._unstored is not None:
            return cached[1]
        current = self.attributes.raw(table)
        witness = self._witness(current)
        if cached is None or cached[0] != witness:
            count = len(self.type.inputs if table == "arg_attrs" else self.type.results)
            rows = [{} for _ in range(count)] if current is None else [entries_of(row) for row in current]
            cached = self._tables[table] = (witness, rows)
        return cached[1]

    def _store_rows(self, table: str, rows: list[Row]) -> None:
        context = self.module.context
        if any(rows):
            self.attributes[table] = ir.ArrayAttr.get(
                [ir.DictAttr.get(row, context) for row in rows], context
            )
        else:
            self.attributes.discard(table)
        self._tables[table] = (self._witness(self.attributes.raw(table)), rows)

    def _witness(self, table: ir.Attribute | None) -> ir.Attribute:
        """Return the attribute that changes when the rows do: their table, or without one the signature."""
        return self.raw.attributes["function_type"] if table is None else table
