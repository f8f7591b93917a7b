"""A StableHLO module, and the bookkeeping that makes editing it safe."""

from __future__ import annotations

import io
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO, TypeVar

from jaxlib.mlir import ir

from hlopass.compat import mlir
from hlopass.errors import HlopassError, SourceLocation
from hlopass.ir import _bytecode
from hlopass.ir._attributes import Attributes, require_own
from hlopass.ir._function import Function
from hlopass.ir._history import Graveyard, History, SymbolTable
from hlopass.ir._locations import error_at, reporting_diagnostics
from hlopass.ir._op import Op, target_of
from hlopass.ir._region import Region
from hlopass.ir._value import Value
from hlopass.ir._walk import may_refer_to_functions, ops_in, referenced_symbols, walk
from hlopass.support import StrPath, atomic_write

# This attribute marks a module that was read from XLA's own output.
OPTIMIZED = "hlopass.optimized"
TUNED_FOR = "hlopass.tuned_for"
"""The attribute that names the target a module was tuned for. Compiling then adds that target's options."""

_NOTEBOOK_LINES = 200
_SYMBOL_OPS = ("func.func", "sdy.mesh", "builtin.module")
T = TypeVar("T")


class Module:
    """A StableHLO program. Get one from `hlopass.load` or `hlopass.parse`.

    `source` names the file that it came from, and `context` is the MLIR context that owns its types. An
    erased op is not freed until the module is, so a stale handle is a Python error and never a crash.
    """

    def __init__(self, raw: ir.Module | ir.Operation, source: str = "<module>") -> None:
        self._owner = raw
        self._root = raw.operation
        self.source = source
        self.context = raw.context
        self._history = History()
        self._graveyard = Graveyard(raw.context)
        self._erased = self._graveyard.erased
        self._remembered: dict[object, tuple[object, Any]] = {}
        self._functions: dict[int, Function] = {}

    def __repr__(self) -> str:
        return f"<hlopass.Module from {self.source}: {len(self.functions)} functions>"

    def __str__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        import html

        lines = self._root.get_asm(large_elements_limit=16, large_resource_limit=64).splitlines()
        if len(lines) > _NOTEBOOK_LINES:
            lines[_NOTEBOOK_LINES:] = [f"// {len(lines) - _NOTEBOOK_LINES} more lines"]
        body = html.escape("\n".join(lines))
        return f'<b>{html.escape(repr(self))}</b><pre style="max-height:30em;overflow:auto">{body}</pre>'

    @property
    def op(self) -> Op:
        """The `builtin.module` op."""
        return Op(self._root, self)

    @property
    def name(self) -> str | None:
        """The module's symbol, if it has one."""
        name: str | None = self.attributes.get("sym_name")
        return name

    @property
    def attributes(self) -> Attributes:
        """The attributes of the module itself."""
        return self.op.attributes

    @property
    def body(self) -> ir.Block:
        return self._root.regions[0].blocks[0]

    def children(self, name: str) -> list[Op]:
        """The ops with this name that are directly in the module."""
        return [Op(op, self) for op in ops_in(self.body) if op.name == name]

    @property
    def functions(self) -> list[Function]:
        """The functions directly in the module, in order."""
        return [self._function(op) for op in ops_in(self.body) if op.name == "func.func"]

    def function(self, symbol: str) -> Function | None:
        """Return the function with this name, if there is one."""
        op = self._symbols().ops.get(symbol)
        return self._function(op) if op is not None and op.name == "func.func" else None

    @property
    def main(self) -> Function:
        """The entry function: `@main`, or else the only public one that nothing calls."""
        if entry := self.entry:
            return entry
        public = ", ".join(f"@{function.symbol}" for function in self.functions if function.is_public)
        found = f"any of {public} could be its entry" if public else "no other public function"
        raise self.error(f"the module has no @main, and {found}")

    @property
    def entry(self) -> Function | None:
        """The same as `main`, but None for a module that has no entry."""
        if main := self.function("main"):
            return main
        public = [function for function in self.functions if function.is_public]
        if len(public) > 1:
            called = self.symbol_users()
            public = [function for function in public if function.symbol not in called]
        return public[0] if len(public) == 1 else None

    @property
    def nested_modules(self) -> list[Module]:
        """The modules inside this one, as views: an edit to one is an edit to this."""
        views = [Module(op.raw, self.source) for op in self.children("builtin.module")]
        for view in views:
            view._owner, view._graveyard = self, self._graveyard
            view._history, view._erased = self._history, self._erased
        return views

    def find(self, *names: str, target: str | None = None) -> list[Op]:
        """The ops in this module's functions that have one of `names` (any, if none) and `target`."""
        return [op for function in self.functions for op in function.find(*names, target=target)]

    def value(self, raw: ir.Value) -> Value:
        """Wrap a value that a builder from `hlopass.dialects` returned."""
        self._require_live_value(raw)
        return Value(raw, self, len(self._erased))

    def symbol_users(self) -> dict[str, list[Op]]:
        """For each function's name, the ops that refer to it."""
        users: dict[str, list[Op]] = {}
        for function in self.functions:
            for op in walk(function.raw, may_refer_to_functions):
                for symbol in referenced_symbols(op):
                    users.setdefault(symbol, []).append(Op(op, self))
        return users

    def add_function(
        self, symbol: str, inputs: Sequence[ir.Type], location: ir.Location | Op | None = None
    ) -> Function:
        """Append a private function that returns nothing yet, at a location or at that of an op.

        A taken name gets a numeric suffix.
        """
        location = location.raw.location if isinstance(location, Op) else location
        for type in inputs:
            require_own(type, ir.Type, self.context)
        location = require_own(location or self._root.location, ir.Location, self.context)
        symbol = self.free_symbol(symbol)
        with self.scope():
            attributes = {
                "sym_name": ir.StringAttr.get(symbol),
                "sym_visibility": ir.StringAttr.get("private"),
                "function_type": ir.TypeAttr.get(ir.FunctionType.get(list(inputs), [])),
            }
            at_end = ir.InsertionPoint(self.body)
            raw = ir.Operation.create("func.func", attributes=attributes, regions=1, loc=location, ip=at_end)
            block = raw.regions[0].blocks.append(*inputs)
            ir.Operation.create("func.return", loc=location, ip=ir.InsertionPoint(block))
        return self._adopt(raw.operation)

    def add_copy_of(self, function: Function, symbol: str) -> Function:
        """Append a private copy of a function. A taken name gets a numeric suffix.

        The function is this module's, or that of a module which `copy_into` made for it.
        """
        if function.module.context is not self.context:
            raise function.error(f"@{function.symbol} is of a module that was read apart; use copy_into")
        symbol = self.free_symbol(symbol)
        raw = function.raw.clone(ip=ir.InsertionPoint(self.body)).operation
        raw.attributes["sym_name"] = ir.StringAttr.get(symbol, self.context)
        raw.attributes["sym_visibility"] = ir.StringAttr.get("private", self.context)
        return self._adopt(raw)

    def free_symbol(self, wanted: str) -> str:
        """Return the name if nothing in the module has it, and otherwise the name with a numeric suffix."""
        return self._symbols().free_name(wanted)

    def erase_functions(self, functions: Collection[Function]) -> None:
        """Remove functions together. Raises if one that stays still refers to one of them."""
        doomed = {function.symbol: function for function in functions}
        if not doomed:
            return
        for function in [function for function in self.functions if function.symbol not in doomed]:
            for op in walk(function.raw, may_refer_to_functions):
                for symbol in doomed.keys() & referenced_symbols(op):
                    user = Op(op, self)
                    raise doomed[symbol].error(
                        f"cannot erase @{symbol}: '{user.name}' at {user.location} still uses it"
                    )
        for function in doomed.values():
            self._bury(function.raw)

    def run_native_passes(self, pipeline: str) -> None:
        """Run jaxlib's own passes, written as for mlir-opt.

        Every op and value from before counts as erased.
        """
        scratch = self._raw_copy()
        with reporting_diagnostics(self.context, self.source):
            mlir.run_native_passes(scratch, pipeline)
        self._become(scratch)

    def note_raw_edits(self) -> None:
        """Drop every analysis. Call it after editing through `raw`, which hlopass cannot see."""
        self._history.revision += 1
        self._history.meshes += 1
        self._history.symbols += 1

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Types and attributes made in this block belong to this module's context."""
        with self.context, ir.Location.unknown(self.context):
            yield

    def error(self, message: str, *notes: str) -> HlopassError:
        """Return an error located at the module's file, for the caller to raise."""
        return HlopassError(message, SourceLocation(self.source), notes)

    def verify(self) -> None:
        """Raise a located error if the IR is invalid."""
        with reporting_diagnostics(self.context, self.source):
            self._root.verify()

    def copy(self) -> Module:
        """An independent module. Constants are shared, so this is cheap."""
        return Module(self._raw_copy(), self.source)

    def copy_into(self, context: ir.Context) -> Module:
        """Return a copy whose ops and types can be used in the modules of `context`."""
        if context is self.context:
            return self.copy()
        mlir.load_rare_dialects(context)
        with reporting_diagnostics(context, self.source):
            return Module(ir.Module.parse(self._native_bytecode(), context), self.source)

    def text(self, *, locations: bool = False) -> str:
        """Return the module as MLIR text, with its ops' locations on request."""
        return str(self._root.get_asm(enable_debug_info=locations)).rstrip("\n") + "\n"

    def bytecode(self) -> bytes:
        """A portable StableHLO artifact."""
        stream = io.BytesIO()
        self._write_bytecode(stream)
        return stream.getvalue()

    def save(self, path: StrPath, *, locations: bool = False) -> None:
        """Write portable bytecode to a `.mlirbc`, `.bytecode` or `.bc` file, and text to any other."""
        with atomic_write(path) as stream:
            if _bytecode.names_bytecode(path):
                self._write_bytecode(stream)
            else:
                self.verify()
                stream.write(self._verified_text(locations=locations).encode())

    def _after_native_passes(self, pipeline: str) -> Module:
        """Run jaxlib's passes on this scratch module, unverified, and return the result. They use it up."""
        with reporting_diagnostics(self.context, self.source):
            mlir.run_native_passes(self._owner, pipeline, verifies=False)
        return Module(self._owner, self.source)

    def _verified_text(self, *, locations: bool) -> str:
        """Print IR that was verified just now, without verifying it again."""
        return str(self._root.get_asm(enable_debug_info=locations, assume_verified=True)).rstrip("\n") + "\n"

    def _write_bytecode(self, stream: BinaryIO) -> None:
        self.verify()  # The conversion to VHLO trusts its input.
        with reporting_diagnostics(self.context, self.source, "cannot write portable bytecode: "):
            _bytecode.write_portable(self._raw_copy(), stream)

    def _relocate(self, location_of: Callable[[Op], ir.Location]) -> None:
        """Give each op of `find()` a new location. Ops that were fetched before may be erased by it."""
        self._history.revision += 1
        for op in self.find():
            location = location_of(op)
            if op.name not in _SYMBOL_OPS and (old := mlir.set_location(op.raw, location)):
                self._bury(old)

    def _spell_out_resources(self) -> None:
        self._history.revision += 1
        _bytecode.spell_out_resources(self._root)

    def _native_bytecode(self) -> bytes:
        return mlir.native_bytecode(self._root)

    def _custom_call_targets(self) -> dict[str, Op]:
        """The first custom call to each target."""
        return {str(target_of(op._raw)): op for op in reversed(self.find("stablehlo.custom_call"))}

    def _remember(self, key: object, stamp: object, make: Callable[[], T]) -> T:
        """Return what was made for `key` under an equal stamp, or else make it again."""
        if key not in self._remembered or self._remembered[key][0] != stamp:
            self._remembered[key] = stamp, make()
        kept: T = self._remembered[key][1]
        return kept

    def _remember_until_edited(self, key: object, make: Callable[[], T]) -> T:
        """Return what was made for `key` since the last edit. An edit frees all such things at once."""
        current = self._remember(History, self._history.revision, dict[object, T])
        if key not in current:
            current[key] = make()
        return current[key]

    def _symbols(self) -> SymbolTable:
        def read() -> SymbolTable:
            named = (op for op in ops_in(self.body) if "sym_name" in op.attributes)
            return SymbolTable({op.attributes["sym_name"].value: op for op in named})

        return self._remember(SymbolTable, self._history.symbols, read)

    def _adopt(self, function: ir.Operation) -> Function:
        self._history.revision += 1
        self._symbols().ops[function.attributes["sym_name"].value] = function
        return self._function(function)

    def _note_edit(self, op_name: str, attribute: str = "sym_name") -> None:
        """Record that an op was made, or that one of its attributes was set."""
        self._history.revision += 1
        if op_name in _SYMBOL_OPS:
            self._history.meshes += op_name != "func.func"
            self._history.symbols += attribute == "sym_name"

    def _op(self, raw: ir.Operation, live_at: int = 0) -> Op:
        return Op(raw, self, live_at)

    def _live_ops(self, raws: Iterable[ir.Operation]) -> list[Op]:
        """Wrap ops that were just reached from a live one, which spares each its first check."""
        count = len(self._erased)
        return [Op(raw, self, count) for raw in raws]

    def _function(self, raw: ir.Operation) -> Function:
        """Return the one handle on a function, so that its ports' attributes are read once."""
        address = mlir.address_of(raw)
        if address not in self._functions:
            self._functions[address] = Function(raw, self)
        return self._functions[address]

    def _region_of(self, op: Op, index: int) -> Region:
        return Region(op, index)

    def _region(self, block: ir.Block) -> Region:
        owner = block.owner.operation
        regions = owner.regions
        index = 0 if len(regions) == 1 else [region == block.region for region in regions].index(True)
        return Region(Op(owner, self, len(self._erased)), index)

    def _raw_copy(self) -> ir.Module:
        copy = empty_like(self._root)
        at_end = ir.InsertionPoint(copy.body)
        for op in ops_in(self.body):
            op.clone(ip=at_end)
        return copy

    def _become(self, raw: ir.Module) -> None:
        """Replace this module's IR with a rewritten copy from the same context."""
        self._graveyard.bury_module(self._root, self._owner)
        self._owner, self._root = raw, raw.operation
        self.note_raw_edits()

    def _bury(self, op: ir.Operation, address: int = 0) -> None:
        if (name := op.name) in _SYMBOL_OPS and "sym_name" in op.attributes and op.parent == self._root:
            self._symbols().forget(op.attributes["sym_name"].value)
        self._history.revision += 1
        self._history.meshes += name == "sdy.mesh"
        self._graveyard.bury(op, address)

    def _require_live_value(self, value: ir.Value) -> None:
        if isinstance(value, Value) and value._module is self and value._live_at == len(self._erased):
            return
        if not isinstance(value, ir.Value):
            raise TypeError(f"expected a value, not {value!r}")
        owner = value.owner
        is_argument = isinstance(owner, ir.Block)
        op = (owner.owner if is_argument else owner).operation
        if mlir.address_of(op) in self._erased or (is_argument and mlir.address_of(value) in self._erased):
            raise error_at(value.location, self.source, "this value was erased")
        if not (value._module._erased is self._erased if isinstance(value, Value) else self._encloses(op)):
            raise self.error("the value belongs to another module")
        if isinstance(value, Value):
            value._live_at = len(self._erased)

    def _encloses(self, op: ir.Operation) -> bool:
        try:
            while op is not None and op != self._root:
                op = op.parent
        except ValueError:  # It, or an op around it, was never inserted anywhere.
            return False
        return op is not None


def require_module(module: object) -> None:
    if not isinstance(module, Module):
        raise TypeError(
            f"expected a Module, from hlopass.load or hlopass.parse, not a {type(module).__name__}"
        )


def empty_like(root: ir.Operation) -> ir.Module:
    """A module with the attributes and location of `root`, and no body."""
    module = ir.Module.create(root.location)
    for name, attribute in mlir.attributes_of(root):
        module.operation.attributes[name] = attribute
    return module
