"""The Mosaic module that a Pallas TPU kernel carries in its `backend_config`."""

from __future__ import annotations

import base64
import json
from functools import lru_cache
from typing import Any, NamedTuple

from jaxlib.mlir import ir

from hlopass.compat.mlir import new_mosaic_context
from hlopass.ir._module import Module
from hlopass.ir._op import Op
from hlopass.ir._walk import ops_in

PALLAS_TARGET = "tpu_custom_call"


class PallasKernel(NamedTuple):
    """A call of a Pallas TPU kernel."""

    op: Op

    @classmethod
    def all_in(cls, module: Module) -> list[PallasKernel]:
        return list(map(cls, module.find("stablehlo.custom_call", target=PALLAS_TARGET)))

    @property
    def names_devices(self) -> bool:
        """Whether the kernel sends to other devices, or reads its own device's id."""
        config: Any = self.op.attributes.get("backend_config")
        try:
            communicates = json.loads(config)["custom_call_config"].get("has_communication")
        except (ValueError, KeyError, TypeError, AttributeError):
            return True
        return bool(communicates) or "tpu.device_id" in canonical_payload(config, None)


@lru_cache(maxsize=16)
def canonical_payload(backend_config: str, kernel_name: str | None) -> str:
    """The config with the kernel as text, without locations or its name. An unreadable one is kept."""
    try:
        config = json.loads(backend_config)
        kernel = config["custom_call_config"]
        module = ir.Module.parse(base64.b64decode(kernel["body"], validate=True), new_mosaic_context())
    except (ValueError, KeyError, TypeError, RecursionError, ir.MLIRError):
        return backend_config
    for op in (module.operation, *ops_in(module.body)):
        if "sym_name" in op.attributes and op.attributes["sym_name"].value == kernel_name:
            del op.attributes["sym_name"]
    kernel["body"] = module.operation.get_asm(print_generic_op_form=True, assume_verified=True)
    return json.dumps({"mosaic": config}, sort_keys=True)
