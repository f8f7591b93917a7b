"""Numbers a module's ops in the one way that survives XLA: as their locations, which become `op_name`."""

from __future__ import annotations

import itertools

from hlopass.analysis import Dataflow
from hlopass.dialects import ir
from hlopass.estimating.dumps import TAG_PREFIX
from hlopass.ir import Module, Op, location_name


def tagged_copy(module: Module) -> Module:
    copy, numbers = module.copy(), itertools.count()
    copy._relocate(lambda _: ir.Location.name(f"{TAG_PREFIX}{next(numbers)}", context=copy.context))
    return copy


def tag_of(op: Op) -> int | None:
    name = location_name(op.raw.location) or ""
    return int(name.removeprefix(TAG_PREFIX)) if name.startswith(TAG_PREFIX) else None


def numbering_of(module: Module) -> str:
    """Return a text that is the same for two equal modules only if their ops have the same numbers too."""
    flows = (Dataflow.of(function) for function in module.functions if function.has_body)
    return repr([([op.name for op in flow.ops], flow.operands) for flow in flows])
