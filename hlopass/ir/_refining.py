"""Makes a shape-polymorphic module static."""

from __future__ import annotations

from collections.abc import Sequence

from jaxlib.mlir import ir

from hlopass._errors import HlopassError
from hlopass.ir import _jaxlib
from hlopass.ir._locations import reporting_diagnostics
from hlopass.ir._module import Module
from hlopass.ir._nesting import check_text_nesting
from hlopass.ir._types import describe_types, is_static, is_tensor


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


def parse_types(text: str, context: ir.Context) -> list[ir.Type]:
    check_text_nesting(text.encode(), "--arg-types")
    try:
        return list(ir.Type.parse(f"({text}) -> ()", context).inputs)
    except ir.MLIRError:
        raise HlopassError(f"cannot read '{text}' as types, such as 'tensor<5x8xf32>,tensor<i32>'") from None


def refine(module: Module, types: Sequence[ir.Type]) -> None:
    """Give the entry's arguments these types, resolve every dynamic shape and check JAX's assertions."""
    main = module.main
    declared = list(main.type.inputs)
    if len(types) != len(declared) or not all(map(is_instance_of, types, declared)):
        raise main.error(f"@{main.symbol} takes {describe_types(declared)}, not {describe_types(types)}")
    if list(types) == declared:
        return
    scratch = module.copy()
    scratch.main.attributes["sym_name"] = "main"
    for nested in scratch.children("builtin.module"):  # They are refined site by site.
        nested.erase()
    raw = scratch._raw_copy()
    problem = f"cannot refine the shapes for {describe_types(types)}: "
    with reporting_diagnostics(module.context, module.source, problem):
        listed = ",".join(map(str, types))
        _jaxlib.run_native_passes(raw, f"stablehlo-refine-arguments{{types='{listed}'}}")
        refined = _jaxlib.refine_polymorphic_shapes(Module(raw)._native_bytecode())
        raw = ir.Module.parse(refined, module.context)
    for nested in module.children("builtin.module"):
        nested.raw.clone(ip=ir.InsertionPoint(raw.body))
    module._become(raw)
    module.attributes.discard("jax.uses_shape_polymorphism")
