"""Reads every input format, recognised by its content."""

from __future__ import annotations

import codecs
import re
from pathlib import Path

from jaxlib.mlir import ir

from hlopass._errors import HlopassError, SourceLocation
from hlopass._files import StrPath, reporting_os_errors
from hlopass.ir import _bytecode, _hlo, _jaxlib
from hlopass.ir._locations import reporting_diagnostics
from hlopass.ir._module import Module, empty_like
from hlopass.ir._nesting import check_text_nesting, read_within_limit
from hlopass.ir._torch_bundle import BUNDLE_MODULE, apply_bundle_metadata, is_bundle
from hlopass.ir._walk import ops_in

_ZIP_MAGIC = b"PK\x03\x04"
_PORTABLE_PRODUCER = re.compile(rb"ML\xefR.StableHLO_v(\d+\.\d+\.\d+)\0", re.DOTALL)
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_SNIFFED_BYTES = 4096


def load(path: StrPath, *, freeze_weights: bool = False) -> Module:
    """Read a module from a file, or from the folder that torch_xla's `StableHLOGraphModule.save` writes.

    With `freeze_weights`, such a folder's weights become constants and the user's inputs remain, in order.
    """
    bundle = is_bundle(Path(path))
    if freeze_weights and not bundle:
        raise HlopassError(
            "only a torch_xla export folder holds weights to freeze", SourceLocation(str(path))
        )
    with reporting_os_errors(path, "read"):
        module = parse((Path(path, BUNDLE_MODULE) if bundle else Path(path)).read_bytes(), str(path))
        if bundle:
            apply_bundle_metadata(module, Path(path), freeze_weights)
    return module


def parse(data: str | bytes, source: str = "<string>") -> Module:
    """Read a module from MLIR or HLO text, or from the bytes of any supported file."""
    if not isinstance(data, str | bytes | bytearray | memoryview):
        raise TypeError(f"parse takes text or bytes, not a {type(data).__name__}; hlopass.load takes a path")
    encoded = data.encode(errors="surrogatepass") if isinstance(data, str) else bytes(data)
    return parse_into(_jaxlib.new_context(), encoded, source)


def parse_into(context: ir.Context, data: bytes, source: str) -> Module:
    if data.startswith(_bytecode.MAGIC):
        module = _read_bytecode(context, data, source)
    elif _CONTROL_BYTE.search(data, 0, _SNIFFED_BYTES):
        module = _read_other_binary(context, data, source)
    else:
        module = _read_text(context, data, source)
    if not len(module.body.operations):
        raise module.error("the input is empty: it holds no function")
    return module


def _read_text(context: ir.Context, data: bytes, source: str) -> Module:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        place = SourceLocation(source, data.count(b"\n", 0, error.start) + 1, 1)
        raise HlopassError("the file is neither UTF-8 text nor a known binary format", place) from None
    check_text_nesting(data, source)
    if _hlo.is_hlo_text(text):
        _hlo.check_device_lists(text, source)
        with reporting_diagnostics(context, source, "cannot read HLO text: "):
            return _read_hlo(context, _jaxlib.hlo_text_to_proto(text), source)
    try:
        with reporting_diagnostics(context, source):
            return Module(_parse_mlir(context, text, source), source)
    except HlopassError as error:
        lines = text.rstrip().split("\n")
        line = error.location.line if error.location and error.location.file == source else 0
        if "IrToHlo" in text and "loc(" in text:
            error.notes.append("text that torch_xla writes under XLA_HLO_DEBUG=1 is not valid MLIR; unset it")
        elif line >= len(lines) and not lines[-1].endswith(("}", ")")):
            error.notes.append("the file ends here, so it may have been cut short")
        raise


def _parse_mlir(context: ir.Context, text: str, source: str) -> ir.Module:
    # Only `Operation.parse` records the file's name, and only `Module.parse` supplies a missing wrapper.
    try:
        root = ir.Operation.parse(text, source_name=source, context=context).operation
    except ir.MLIRError:
        return ir.Module.parse(text, context)
    if root.name != "builtin.module":
        return ir.Module.parse(text, context)
    module = empty_like(root)
    for op in ops_in(root.regions[0].blocks[0]):
        module.body.append(op)
    return module


def _read_bytecode(context: ir.Context, data: bytes, source: str) -> Module:
    reader = _jaxlib.read_portable if _PORTABLE_PRODUCER.match(data) else ir.Module.parse

    def read() -> ir.Module:
        try:
            with reporting_diagnostics(context, source):
                return reader(data, context)
        except HlopassError as error:  # The fault is the file's, wherever its debug info points.
            raise HlopassError(f"{_likely_problem(data)}: {error.message}", SourceLocation(source)) from None

    return Module(read_within_limit(read, source), source)


def _likely_problem(bytecode: bytes) -> str:
    if portable := _PORTABLE_PRODUCER.match(bytecode):
        written, supported = portable[1].decode(), _jaxlib.stablehlo_version()
        if [*map(int, written.split("."))] > [*map(int, supported.split("."))]:
            return (
                f"the bytecode is from StableHLO {written}, and this jaxlib reads up to {supported}; "
                "upgrade jaxlib"
            )
    return "the bytecode is cut short or damaged"


def _read_other_binary(context: ir.Context, data: bytes, source: str) -> Module:
    from hlopass.ir._jax_export import read_exported

    if (exported := read_exported(data)) and exported[0].startswith(_bytecode.MAGIC):
        module = _read_bytecode(context, exported[0], source)
        module._convention = exported[1]
        return module
    if b"func.func " in data[:_SNIFFED_BYTES] and (control := _CONTROL_BYTE.search(data)):
        place = SourceLocation(source, data.count(b"\n", 0, control.start()) + 1, 1)
        raise HlopassError(f"the text holds the control character {control[0]!r}", place)
    if data.startswith(_hlo.PROTO_FIELD_1):
        with reporting_diagnostics(context, source, "cannot read the file as an HLO proto: "):
            return _read_hlo(context, _hlo.unwrap_module(data), source)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        cause = "the file is UTF-16; save it as UTF-8"
    elif data.startswith(_ZIP_MAGIC):
        cause = "the file is a zip archive, such as an .hlox or .npz, and not a module"
    elif _bytecode.MAGIC in data:
        cause = "the file looks like a jax.export file, but is cut short or damaged"
    else:
        cause = "the file is not MLIR, a jax.export file or HLO, or it is cut short"
    raise HlopassError(cause, SourceLocation(source))


def _read_hlo(context: ir.Context, proto: bytes, source: str) -> Module:
    module = _read_bytecode(context, _jaxlib.hlo_proto_to_bytecode(proto), source)
    if module.attributes.get("mhlo.num_partitions") == 1:  # HLO's way of not saying.
        del module.attributes["mhlo.num_partitions"]
    return module
