"""Makes a shape-polymorphic module static, with the refinement that jaxlib ships."""

from __future__ import annotations

import re
from collections.abc import Sequence

from jaxlib.mlir import ir

from hlopass.compat import mlir
from hlopass.errors import HlopassError, SourceLocation, abridged
from hlopass.ir._convention import CallingConvention
from hlopass.ir._function import Function
from hlopass.ir._locations import reporting_diagnostics
from hlopass.ir._module import Module
from hlopass.ir._nesting import check_text_nesting
from hlopass.ir._types import describe_types, is_static, is_tensor

_DIAGNOSTIC = re.compile(r"(?:(?P<file>\S+):(?P<line>\d+):(?P<column>\d+): )?error: (?P<cause>.*)")


def is_instance_of(actual: ir.Type, declared: ir.Type) -> bool:
    """Whether `actual` is `declared`, or gives sizes to its dynamic dimensions."""
    if actual == declared:
        return True
    return bool(
        is_static(actual)
        and is_tensor(declared)
        and (actual.element_type, actual.rank) == (declared.element_type, declared.rank)
        and all(
            declared.is_dynamic_dim(d) or declared.shape[d] == size for d, size in enumerate(actual.shape)
        )
    )


def refine_shapes(module: Module, types: Sequence[ir.Type] | str) -> bool:
    """Give the entry's arguments these types, resolve every dynamic shape and check JAX's assertions.

    The types may be text, as in `tensor<5x8xf32>,tensor<i32>`. Return whether there was anything to resolve.
    """
    types = _parse_types(types, module.context) if isinstance(types, str) else types
    main = module.main
    declared = list(main.type.inputs)
    if len(types) == len(declared) - 1 and CallingConvention().platform_port(main):
        types = [declared[0], *types]  # The caller does not pass the platform's index.
    if len(types) != len(declared) or not all(map(is_instance_of, types, declared)):
        raise main.error(f"@{main.symbol} takes {describe_types(declared)}, not {describe_types(types)}")
    if list(types) == declared and not _has_unknown_sizes(module):
        return False
    scratch = module.copy()
    scratch.main.attributes["sym_name"] = "main"
    for nested in scratch.children("builtin.module"):  # They are refined site by site.
        nested.erase()
    raw = scratch._raw_copy()
    problem = f"cannot refine the shapes for {describe_types(types)}: "
    with reporting_diagnostics(module.context, module.source, problem):
        listed = ",".join(map(str, types))
        mlir.run_native_passes(raw, f"stablehlo-refine-arguments{{types='{listed}'}}")
    bytecode = mlir.native_bytecode(raw.operation)
    try:
        raw = ir.Module.parse(mlir.refine_polymorphic_shapes(bytecode), module.context)
    except (RuntimeError, ValueError) as failure:
        raise _located(str(failure), problem, main) from None
    for nested in module.children("builtin.module"):
        nested.raw.clone(ip=ir.InsertionPoint(raw.body))
    module._become(raw)
    module.attributes.discard("jax.uses_shape_polymorphism")
    return True


def _located(status: str, problem: str, main: Function) -> HlopassError:
    """Make an error of XLA's status, which has the diagnostic as text, since XLA uses its own context."""
    found = _DIAGNOSTIC.search(status)
    error = main.error(problem + abridged(found["cause"] if found else status, 600))
    if found and found["file"] in ("-", main.module.source):
        error.location = SourceLocation(main.module.source, int(found["line"]), int(found["column"]))
    return error


def _has_unknown_sizes(module: Module) -> bool:
    """Whether a result has a dynamic size with no bound. One with a bound depends on data, and is XLA's."""
    types = {type for op in module.find() for type in op.raw.results.types}
    return any(is_tensor(type) and not is_static(type) and type.encoding is None for type in types)


def _parse_types(text: str, context: ir.Context) -> list[ir.Type]:
    check_text_nesting(text.encode(), "--arg-types")
    try:
        return list(ir.Type.parse(f"({text}) -> ()", context).inputs)
    except ir.MLIRError:
        raise HlopassError(f"cannot read '{text}' as types, such as 'tensor<5x8xf32>,tensor<i32>'") from None
