"""From what `bind` names to kernels."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from hlopass.errors import HlopassError, SourceLocation, suggestion
from hlopass.formats import load, parse
from hlopass.ir import Module
from hlopass.kernels._python_kernel import PythonKernel
from hlopass.pipeline import Kernel, import_user_module, importing_beside
from hlopass.sharding import Mesh
from hlopass.support import StrPath
from hlopass.transforms.splicing import ModuleKernel

Binding = Callable[..., Any] | Module | StrPath


class Bindings(ExitStack):
    """The kernels of one run. Once one needs JAX, JAX stays off the accelerators until this is closed."""

    def __init__(self, bindings: Mapping[str, Binding], platform: str) -> None:
        super().__init__()
        self._platform = platform
        self._is_guarded = False
        by_identity: dict[object, Kernel] = {}
        self.kernels: dict[str, Kernel] = {}
        for name, binding in bindings.items():
            identity = binding if isinstance(binding, str) else id(binding)
            if identity not in by_identity:
                by_identity[identity] = self._kernel(name, binding)
            self.kernels[name] = by_identity[identity]

    def _kernel(self, name: str, binding: Binding) -> Kernel:
        if isinstance(binding, Module):
            return ModuleKernel(binding, binding.source, self._platform)
        if isinstance(binding, str | os.PathLike):
            return self._kernel_at(os.fspath(binding))
        if hasattr(binding, "mlir_module_serialized"):  # A jax.export.Exported.
            return self._kernel(name, parse(binding))
        if not callable(binding):
            raise HlopassError(
                f"'{name}' is bound to {binding!r}, which is not a function, a module or a path"
            )
        return self._python_kernel(lambda: binding, getattr(binding, "__qualname__", type(binding).__name__))

    def _kernel_at(self, reference: str) -> Kernel:
        where, _, function = reference.rpartition(":")
        if where and not Path(reference).exists():
            return self._python_kernel(lambda: _import_function(where, function), reference)
        if reference.endswith(".py"):
            raise HlopassError(f"name the kernel's function too, as in {reference}:my_kernel")
        return ModuleKernel(load(reference), reference, self._platform)

    def _python_kernel(self, get: Callable[[], Callable[..., Any]], description: str) -> Kernel:
        def load_guarded(mesh: Mesh | None) -> Callable[..., Any]:
            from hlopass.compat.tracing import off_the_accelerators

            if not self._is_guarded:  # Importing the user's file may already make arrays.
                self._is_guarded = True
                self.enter_context(off_the_accelerators(mesh.size if mesh else 1))
            return get()

        return PythonKernel(load_guarded, description, self._platform)


def _import_function(where: str, name: str) -> Callable[..., Any]:
    found: Any = (home := import_user_module(where))
    for part in name.split("."):
        if not hasattr(found, part):
            known = [key for key, value in vars(found).items() if callable(value) and not key.startswith("_")]
            raise HlopassError(
                f"there is no function '{name}'{suggestion(part, known)}", SourceLocation(where)
            )
        found = getattr(found, part)
    if not callable(found):
        raise HlopassError(f"'{name}' is not a function", SourceLocation(where))
    return _BesideItsFile(found, home)


class _BesideItsFile:
    """Calls a function with the imports of its file's folder, since it may import only once it runs."""

    def __init__(self, function: Callable[..., Any], home: ModuleType) -> None:
        self._function, self._home = function, home
        with suppress(ValueError):  # A built-in has no signature.
            self.__signature__ = inspect.signature(function, follow_wrapped=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with importing_beside(self._home):
            return self._function(*args, **kwargs)
