from dataclasses import dataclass

from hlopass.ir import Module, Op, Value
from hlopass.ir._effects import is_constraint
from hlopass.pipeline._pass import Pass
from hlopass.sharding._attributes import ENTER_MANUAL, LEAVE_MANUAL, ShardingReader
from hlopass.sharding._model import Sharding


@dataclass(frozen=True)
class MergeConstraints(Pass):
    """Remove each sharding constraint that repeats what is already said about its operand.

    Two different constraints in a row stay: they ask for a reshard.

    Before:  %a = sdy.sharding_constraint %x <@mesh, [{"data"}]>
             %b = sdy.sharding_constraint %a <@mesh, [{"data"}]>
    After:   %a = sdy.sharding_constraint %x <@mesh, [{"data"}]>
    """

    def run(self, module: Module) -> None:
        reader = ShardingReader(module)
        earlier: dict[tuple[Value, Sharding, Op], Value] = {}
        for op in module.find("sdy.sharding_constraint", "stablehlo.custom_call"):
            if not is_constraint(op.raw) or _spells_a_region(op):
                continue
            [value], [sharding], parent = op.operands, reader.of_results(op), op.parent
            follows_constraint = value.producer is not None and is_constraint(value.producer.raw)
            if reader.of_value(value) == sharding and (follows_constraint or not sharding.is_open):
                op.replace_with(value)
            elif op.is_used and parent is not None and len(parent.raw.regions) == 1:
                twin = earlier.setdefault((value, sharding, parent), op.result)
                if twin != op.result:
                    op.replace_with(twin)


def _spells_a_region(constraint: Op) -> bool:
    return any(user.target in (ENTER_MANUAL, LEAVE_MANUAL) for user in constraint.result.users)
