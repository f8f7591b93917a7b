"""Every private jax name that hlopass uses, and every difference between jax versions."""

from __future__ import annotations

import io
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
from jax._src import config, xla_bridge

_BACKEND_LOCK = threading.RLock()
# A kernel may build its own mesh from jax.devices(). Past this size, it has to use the ambient one.
_MOST_STAND_IN_DEVICES = 64


def backends_are_open() -> bool:
    return bool(xla_bridge.backends_are_initialized())


def current_setting(name: str) -> Any:
    return getattr(jax.config, name)


@contextmanager
def off_the_accelerators(device_count: int = 1) -> Iterator[None]:
    """Let JAX open nothing but a CPU backend in this block, and leave it as unopened as it was.

    Lowering opens JAX's backends, and on a TPU host that would take the chips from torch_xla.
    """
    with _BACKEND_LOCK:
        if backends_are_open():
            yield
            return
        settings: dict[str, Any] = {"jax_platforms": "cpu"}
        if 1 < device_count <= _MOST_STAND_IN_DEVICES:
            settings["jax_num_cpu_devices"] = device_count
        previous = {name: current_setting(name) for name in settings}
        for name, value in settings.items():
            jax.config.update(name, value)
        try:
            yield
        finally:
            if backends_are_open():
                from jax.extend.backend import clear_backends

                clear_backends()
            for name, value in previous.items():
                jax.config.update(name, value)


@contextmanager
def tracing_settings(*, x64: bool) -> Iterator[None]:
    """For this thread only. torch_xla switches Shardy off for the whole process."""
    with ExitStack() as stack:
        stack.enter_context(x64_enabled(x64))
        if callable(shardy := getattr(config, "use_shardy_partitioner", None)):
            stack.enter_context(shardy(True))
        yield


def tracing_context() -> Any:
    """The settings that change what a function traces to, beyond those that hlopass sets itself."""
    return (
        config.default_matmul_precision.value,
        config.threefry_partitionable.value,
        config.default_prng_impl.value,
    )


def x64_enabled(enabled: bool) -> Any:
    return config.enable_x64(enabled)


def uses_shardy() -> bool:
    return bool(getattr(jax.config, "jax_use_shardy_partitioner", True)) or jax.__version_info__ >= (0, 12)


def abstract_mesh(shape: dict[str, int]) -> Any:
    automatic = (jax.sharding.AxisType.Auto,) * len(shape)
    return jax.sharding.AbstractMesh(tuple(shape.values()), tuple(shape), axis_types=automatic)


def bytecode_of(lowered: Any) -> bytes:
    stream = io.BytesIO()
    lowered.compiler_ir("stablehlo").operation.write_bytecode(stream)
    return stream.getvalue()


def has_host_callbacks(lowered: Any) -> bool:
    return bool(lowered._lowering.compile_args.get("host_callbacks"))
