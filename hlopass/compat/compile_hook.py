"""The private names of jax by which a program is caught on its way to the compiler."""

from __future__ import annotations

import copy
import inspect
import threading
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
from jax._src import compilation_cache, compiler, config, core
from jax._src.interpreters import pxla
from jaxlib.mlir import ir

from hlopass.errors import HlopassError
from hlopass.support import replacing_value

_HOOKED = "compile_or_get_cached"
_HOOKED_PARAMETERS = {"backend", "computation", "compile_options"}
_CACHE_KEY: ContextVar[str | None] = ContextVar("cache_key", default=None)
_LOCK = threading.Lock()


class CompileRequest(NamedTuple):
    """What JAX is about to compile."""

    module: ir.Module
    platform: str
    uses_shardy: bool
    options: Mapping[str, Any]


class Answer(NamedTuple):
    """What JAX is to compile in its place."""

    bytecode: bytes
    cache_key: str | None
    """It stands for the module in JAX's persistent cache. With None, JAX hashes the module itself."""
    options: Mapping[str, Any]
    """They replace those of the request. JAX's persistent cache has them in its key."""


Rewriter = Callable[[CompileRequest], Answer]


class Hook:
    """Hands what JAX compiles to a rewriter. Each has a token, which JAX adds to its caches' keys."""

    def __init__(self) -> None:
        self._rewriters: dict[int, Rewriter] = {}
        # Older jax has no setting for users. Its keys hold the profile version, and it ignores one below 0.
        make_setting = getattr(jax, "make_user_context", None)
        self._setting = make_setting(0) if make_setting else config.jax_xla_profile_version

    def register(self, rewriter: Rewriter) -> int:
        with _LOCK:
            if not self._rewriters:
                self._install()
            token = -1 - len(self._rewriters)
            self._rewriters[token] = rewriter
            return token

    def activate(self, token: int) -> Any:
        """Return a context manager within which this thread's programs go to the token's rewriter."""
        return self._setting(token)

    def is_too_late_for(self, token: int) -> bool:
        """Whether JAX is tracing a function that it will compile later, and not for this token."""
        return self._setting.value != token and not core.trace_state_clean()

    def _install(self) -> None:
        compile_as_ever: Any = getattr(compiler, _HOOKED, None)
        key_as_ever: Any = getattr(compilation_cache, "get_cache_key", None)
        is_present = callable(compile_as_ever) and callable(key_as_ever)
        if not is_present or _HOOKED_PARAMETERS - inspect.signature(compile_as_ever).parameters.keys():
            raise HlopassError(
                f"jax {jax.__version__} lacks the {compiler.__name__}.{_HOOKED} that hlopass hooks",
                notes=["intercept is tested with jax 0.7.1, 0.10.2 and 0.12"],
            )

        signature = inspect.signature(compile_as_ever)

        def compile(*args: Any, **kwargs: Any) -> Any:
            # They go by name, since their order differs between versions.
            given, key = signature.bind(*args, **kwargs).arguments, None
            if rewriter := self._rewriters.get(self._setting.value):
                module, settings = given["computation"], given["compile_options"]
                uses_shardy = settings.executable_build_options.use_shardy_partitioner
                overrides = dict(settings.env_option_overrides)
                request = CompileRequest(module, given["backend"].platform, uses_shardy, overrides)
                with self.activate(0):  # A pass may use JAX too.
                    bytecode, key, options = rewriter(request)
                settings.env_option_overrides = list(options.items())
                given["computation"] = ir.Module.parse(bytecode, module.context)
            with replacing_value(_CACHE_KEY, key):
                return compile_as_ever(**given)

        def get_cache_key(module: ir.Module, *rest: Any, **named: Any) -> Any:
            key = _CACHE_KEY.get()
            if key and not config.compilation_cache_include_metadata_in_key.value:
                module = ir.Module.parse(
                    f'module @hlopass attributes {{hlopass.key = "{key}"}} {{}}', module.context
                )
            return key_as_ever(module, *rest, **named)

        def compile_lowering(lowering: Any, *args: Any, **kwargs: Any) -> Any:
            """Compile a copy of a lowering for each rewriter, since a lowering keeps its executable."""
            if (token := self._setting.value) in self._rewriters:
                copies = vars(lowering).setdefault("_hlopass_copies", {})
                if token not in copies:
                    copies[token] = copy.copy(lowering)
                    vars(copies[token]).update(_executable=None, _hlopass_copies=None)
                lowering = copies[token]
            return lowering_as_ever(lowering, *args, **kwargs)

        lowering_as_ever, pxla.MeshComputation.compile = pxla.MeshComputation.compile, compile_lowering
        setattr(compiler, _HOOKED, compile)
        compilation_cache.get_cache_key = get_cache_key


HOOK = Hook()
