"""The private names of jaxlib's MLIR bindings, and the differences between their versions."""

from __future__ import annotations

import ctypes
import io
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from jaxlib.mlir import ir

# Before its own extension module: in the other order, jaxlib 0.12 leaves the dialect half imported for good.
from jaxlib.mlir.dialects import sdy  # isort: skip
from jaxlib.mlir._mlir_libs import _chlo, _jax_mlir_ext, _mlir, _mlirHlo, _stablehlo

NamedAttributes = tuple[tuple[str, ir.Attribute], ...]


def new_context() -> ir.Context:
    """Return a context with the dialects that JAX and torch_xla write, made without importing jax."""
    registry = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(registry)
    context = ir.Context()
    context.enable_multithreading(False)  # A module is mostly one function, so threads only add locks.
    context.append_dialect_registry(registry)
    context.load_all_available_dialects()
    for dialect in (_stablehlo, sdy, _chlo):
        dialect.register_dialect(context)
    _mlirHlo.register_mhlo_dialect(context)
    _mend_dense_attribute_caster(context)
    return context


def _mend_dense_attribute_caster(context: ir.Context) -> None:
    """Make constants of complex numbers readable. The bindings' own caster raises, or aborts."""

    def cast(attribute: ir.Attribute) -> ir.Attribute:
        element = attribute.type.element_type
        if isinstance(element, ir.IntegerType | ir.IndexType):
            return ir.DenseIntElementsAttr(attribute)
        is_float = isinstance(element, ir.FloatType)
        return ir.DenseFPElementsAttr(attribute) if is_float else ir.DenseElementsAttr(attribute)

    sample = ir.Attribute.parse("dense<0> : tensor<i32>", context)
    _mlir.register_type_caster(sample.typeid, replace=True)(cast)


def new_mosaic_context() -> ir.Context:
    """Return a context that reads the body of a Pallas TPU kernel."""
    from jaxlib.mlir._mlir_libs import _tpu_ext

    context = ir.Context()
    context.enable_multithreading(False)
    context.allow_unregistered_dialects = True
    _tpu_ext.register_dialect(context)
    return context


def new_triton_context() -> ir.Context:
    """Return a context that reads the body of a Pallas kernel for Triton."""
    from jaxlib.triton import dialect

    context = new_context()
    context.allow_unregistered_dialects = True
    dialect.register_dialect(context)
    return context


def _attributes_by_index(op: ir.Operation) -> NamedAttributes:
    attributes = op.attributes
    return tuple((named.name, named.attr) for named in map(attributes.__getitem__, range(len(attributes))))


def _attributes_by_items(op: ir.Operation) -> NamedAttributes:
    attributes = op.attributes
    return tuple(attributes.items()) if len(attributes) else ()


attributes_of: Callable[[ir.Operation], NamedAttributes] = (
    _attributes_by_items if hasattr(ir.OpAttributeMap, "items") else _attributes_by_index
)


_CAPSULE_NAMES: dict[type, int] = {}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def address_of(item: ir.Operation | ir.Value) -> int:
    """Return its identity. In newer jaxlibs `hash(op)` is structural, and changes when the op is edited."""
    capsule, kind = item._CAPIPtr, type(item)
    name = _CAPSULE_NAMES.get(kind) or _CAPSULE_NAMES.setdefault(kind, _capsule_name(capsule))
    address: int = _capsule_pointer(capsule, name)
    return address


def stablehlo_version() -> str:
    return str(_stablehlo.get_current_version())


def native_bytecode(op: ir.Operation) -> bytes:
    """Return bytecode for this jaxlib only. It is faster than the portable kind, and holds any dialect."""
    stream = io.BytesIO()
    op.write_bytecode(stream)
    return stream.getvalue()


def read_portable(artifact: bytes, context: ir.Context) -> ir.Module:
    return _stablehlo.deserialize_portable_artifact(context, artifact)


def upgrade_vhlo(scratch: ir.Module) -> None:
    run_native_passes(scratch, f"vhlo-to-version{{target={stablehlo_version()}}},vhlo-legalize-to-stablehlo")


def load_rare_dialects(context: ir.Context) -> None:
    """Load `quant` and `vhlo`, by running passes that need them. jaxlib has no binding for that."""
    there_and_back = "stablehlo-legalize-to-vhlo,vhlo-legalize-to-stablehlo"
    run_native_passes(ir.Module.create(ir.Location.unknown(context)), there_and_back)


def write_versioned_file(scratch: ir.Module, path: str) -> None:
    """Do as `write_portable` does, with no copy in memory, but with MLIR's name as the producer's."""
    to_vhlo = "stablehlo-legalize-to-vhlo{allow-other-dialects=true}"
    run_native_passes(scratch, f"{to_vhlo},vhlo-to-version{{target={stablehlo_version()}}}")
    scratch.operation.write_bytecode(path)


def write_portable(scratch: ir.Module) -> bytes:
    """Serialize `scratch` as a portable artifact. That destroys it, so pass a copy."""
    artifact: bytes = _stablehlo.serialize_portable_artifact(scratch, stablehlo_version(), True)
    return artifact


def run_native_passes(scratch: ir.Module, pipeline: str, *, verifies: bool = True) -> None:
    """Run jaxlib's own passes. Every handle into `scratch` dangles afterwards, so pass a copy."""
    manager = parse_native_pipeline(pipeline, scratch.context)
    manager.enable_verifier(verifies)
    manager.run(scratch.operation)


def parse_native_pipeline(pipeline: str, context: ir.Context) -> Any:
    """Return a pass manager, or raise `ValueError`. A pass on functions runs on each of them."""
    from jaxlib.mlir.passmanager import PassManager

    _register_stablehlo_passes()
    try:
        return PassManager.parse(f"builtin.module({pipeline})", context)
    except ValueError as error:
        if "restricted to 'func.func'" not in str(error):
            raise
    return PassManager.parse(f"builtin.module(func.func({pipeline}))", context)


@cache
def _register_stablehlo_passes() -> None:
    _stablehlo.register_stablehlo_passes()


def refine_polymorphic_shapes(bytecode: bytes) -> bytes:
    from jaxlib import _jax

    refined: bytes = _jax.mlir.refine_polymorphic_shapes(
        bytecode, enable_shape_assertions=True, validate_static_shapes=True, enable_shardy=False
    )
    return refined


def hlo_text_to_proto(text: str) -> bytes:
    import jaxlib
    from jaxlib import xla_client

    hlo = getattr(jaxlib, "_hlo", xla_client._xla)
    proto: bytes = hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()
    return proto


def hlo_proto_to_bytecode(proto: bytes) -> bytes:
    from jaxlib import _jax

    bytecode: bytes = _jax.mlir.hlo_to_stablehlo(proto)
    return bytecode


def bytecode_to_hlo_proto(bytecode: bytes, *, return_tuple: bool) -> bytes:
    from jaxlib import _jax

    computation = _jax.mlir.mlir_module_to_xla_computation(bytecode, False, return_tuple)
    proto: bytes = computation.as_serialized_hlo_module_proto()
    return proto


def set_location(op: ir.Operation, location: ir.Location) -> ir.Operation | None:
    """Set an op's location. jaxlib 0.7 cannot, so there a new op takes over, and the old is returned."""
    with suppress(AttributeError):
        op.location = location
        return None
    attributes, at = dict(attributes_of(op)), ir.InsertionPoint(op)
    new = ir.Operation.create(
        op.name,
        list(op.results.types),
        list(op.operands),
        attributes,
        regions=len(op.regions),
        loc=location,
        ip=at,
    )
    for old_region, new_region in zip(op.regions, new.regions):
        for block in list(old_region.blocks):
            block.append_to(new_region)
    for old_result, new_result in zip(op.results, new.results):
        old_result.replace_all_uses_with(new_result)
    return op


def module_of(lowered: Any) -> tuple[bytes, str]:
    """Return the bytecode and the name of a `Lowered`'s module. It takes its `hoisted_constants` first."""
    root = lowered.compiler_ir("stablehlo").operation
    return native_bytecode(root), root.attributes["sym_name"].value


def kept_arguments_and_platforms(lowered: Any) -> tuple[list[int], tuple[str, ...]]:
    """Return which arguments a `jax.stages.Lowered` uses, and what it was lowered for."""
    lowering = lowered._lowering
    kept, first = lowering.compile_args["kept_var_idx"], len(lowering.const_args)
    return sorted(number - first for number in kept if number >= first), tuple(lowering._platforms)


def hoisted_constants(lowered: Any) -> list[Any]:
    """Return the arrays that a `Lowered`'s function closes over, if its module takes them as arguments."""
    lowering = lowered._lowering
    return [
        getattr(array, "_base_array", array)  # A typed PRNG key is passed as its data.
        for number, array in enumerate(lowering.const_args)
        if number in lowering.compile_args["kept_var_idx"]
    ]
