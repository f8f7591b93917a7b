"""The private names of jax that tracing and lowering need, and the differences between its versions."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import jax
from jax._src import api, cloud_tpu_init, config, core, distributed, mesh, shard_map, xla_bridge

from hlopass.errors import HlopassError
from hlopass.support import replacing_attribute

CPU_WIDENS_MATMULS = jax.__version_info__ >= (0, 10)
"""Whether XLA runs a batched matmul of bfloat16 with a float32 result on a CPU."""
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
            # The processes of a job introduce their devices once, so this backend must not take part.
            with replacing_attribute(distributed, "global_state", distributed.State()):
                yield
        finally:
            if backends_are_open():
                api.clear_backends()
            for name, value in previous.items():
                jax.config.update(name, value)


@contextmanager
def tracing_settings(*, x64: bool) -> Iterator[None]:
    """Set JAX up for a trace of ours, in this thread. torch_xla has Shardy off for the whole process."""
    with ExitStack() as stack:
        # JAX may be tracing something else further up the stack, or folding its constants.
        stack.enter_context(core.eval_context())
        stack.enter_context(config.eager_constant_folding(False))
        stack.enter_context(jax.transfer_guard("allow"))  # Tracing runs nothing.
        stack.enter_context(x64_enabled(x64))
        if callable(shardy := getattr(config, "use_shardy_partitioner", None)):
            stack.enter_context(shardy(True))
        # From jax 0.12, a constant above this size becomes an extra argument.
        if callable(largest_constant := getattr(config, "embedded_constants_max_bytes", None)):
            stack.enter_context(largest_constant(sys.maxsize))
        yield


def tracing_context() -> Any:
    """Return the settings that change what a function traces to, beyond those that hlopass sets itself."""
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


@contextmanager
def use_abstract_mesh(ambient: Any) -> Iterator[None]:
    """Make a mesh ambient. Older jax resolves a bare `PartitionSpec` only against that of `with mesh:`."""
    with ExitStack() as stack:
        stack.enter_context(mesh.use_abstract_mesh(ambient))
        if jax.__version_info__ < (0, 10):
            resources = mesh.thread_resources
            stack.callback(setattr, resources, "env", resources.env)
            resources.env = mesh.ResourceEnv(ambient)
        yield


class _AmbientAxes(frozenset[str]):
    """The manual axes of a `shard_map` that named no mesh. `asked_for` has the axes that it did name."""

    asked_for: Any


@contextmanager
def shard_maps_that_forget() -> Iterator[None]:
    """In this block, have a `shard_map` that names no mesh take the ambient one, and not the first it met.

    JAX stores what its checks return, and passes that to them next time, so the result carries the reminder.
    """
    checks = shard_map._shmap_checks

    def check_afresh(given: Any, axes: Any, *rest: Any) -> tuple[Any, Any]:
        if isinstance(axes, _AmbientAxes):
            given, axes = None, axes.asked_for
        elif axes and isinstance(given, mesh.AbstractMesh):
            _refuse_stale_mesh(given, mesh.get_abstract_mesh())
        chosen, manual = checks(given, axes, *rest)
        if given is None:
            manual = _AmbientAxes(manual)
            manual.asked_for = axes
        return chosen, manual

    with _BACKEND_LOCK, replacing_attribute(shard_map, "_shmap_checks", check_afresh):
        yield


def _refuse_stale_mesh(own: Any, ambient: Any) -> None:
    """Refuse a `shard_map` that was first traced outside hlopass, and has kept the mesh it found there."""
    if set(own.axis_names) == set(ambient.axis_names) and dict(own.shape) != dict(ambient.shape):
        raise HlopassError(
            f"has a shard_map that was already traced on {dict(own.shape)}, and JAX keeps it on that mesh",
            notes=[
                f"the host's mesh is {dict(ambient.shape)}",
                "make the shard_map inside the kernel's function",
            ],
        )


def lower_without_callbacks(traced: Any, platform: str) -> Any:
    """Lower for a platform, or return None if the function calls Python, which needs an open backend."""
    try:
        with {"tpu": _for_an_unseen_libtpu, "cuda": _for_an_unseen_gpu}.get(platform, nullcontext)():
            lowered = traced.lower(lowering_platforms=(platform,))
    except ValueError as error:
        if "the platform for the specified backend" in str(error):
            return None
        raise
    return None if has_callbacks(lowered) else lowered


def has_callbacks(lowered: Any) -> bool:
    return bool(lowered._lowering.compile_args.get("host_callbacks"))


@contextmanager
def _for_an_unseen_libtpu() -> Iterator[None]:
    """Write the Pallas that older libtpus read too, as newer jax does by itself when it has no TPU open.

    jax 0.7.1 writes a version that its own libtpu refuses. On a TPU host it asks the default backend for
    libtpu's age, and takes the CPU's answer for a libtpu that is too old for Pallas.
    """
    forced = getattr(xla_bridge, "FORCE_FORWARD_COMPAT_LOWERING_PLATFORMS", None)
    with _BACKEND_LOCK, ExitStack() as stack:
        if forced is not None and "tpu" not in forced and jax.default_backend() != "tpu":
            forced.add("tpu")
            stack.callback(forced.discard, "tpu")
            stack.enter_context(replacing_attribute(cloud_tpu_init, "running_in_cloud_tpu_vm", False))
        yield


@contextmanager
def _for_an_unseen_gpu() -> Iterator[None]:
    """Write Triton for an H100 if no GPU is open. Older jax does so by itself, and jax 0.11 would refuse."""
    asking = sys.modules.get("jax._src.pallas.triton.gpu_info")
    if asking is None or jax.default_backend() == "gpu":
        yield
        return
    usual = asking.get_gpu_info_from_version(asking.GpuVersion.H100)
    with _BACKEND_LOCK, replacing_attribute(asking, "get_gpu_info", lambda: usual):
        yield


def varying_like(result: Any, operands: Sequence[Any]) -> Any:
    """Inside `shard_map`, give `result` the type of a value that differs wherever an operand does."""
    types = map(jax.typeof, operands)
    axes = {axis for type in types for axis in (type.mat.varying if hasattr(type, "mat") else type.vma)}
    return core.pvary(result, tuple(axes)) if axes else result


def initialize_lapack() -> None:
    """Make LAPACK's calls runnable. JAX does so only when it lowers one, and without it they crash."""
    from jaxlib.cpu import _lapack

    _lapack.initialize()


def splash_backward(kernel: Any, residuals: Sequence[Any], gradient: Any) -> tuple[Any, Any, Any]:
    from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_kernel import _splash_attention_bwd

    masks = (kernel.dq_mask_info, kernel.dkv_mask_info)
    dq, dk, dv = _splash_attention_bwd(**kernel.kwargs, res=(*residuals, *masks), do=gradient)[3:6]
    return dq, dk, dv
