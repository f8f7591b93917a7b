"""What JAX and XLA read from the process, and that bears on an executable. Reading it loads neither."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from hlopass.errors import HlopassError
from hlopass.targets import PLATFORMS, Target

Setting = bool | int | float | str
DISABLED_PASSES = "xla_disable_hlo_passes"
YNNPACK_FUSIONS = "xla_cpu_experimental_ynn_fusion_type"
MATMULS_ONLY = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"

# These are the settings that JAX turns into compile options, with their defaults.
JAX_DEFAULTS: dict[str, Setting] = {
    "jax_compiler_enable_remat_pass": True,
    "jax_disable_most_optimizations": False,
    "jax_exec_time_optimization_effort": 0.0,
    "jax_memory_fitting_effort": 0.0,
    "jax_memory_fitting_level": "O2",
    "jax_optimization_level": "UNKNOWN",
    "jax_xla_profile_version": 0,
}
_TRUE_WORDS = ("y", "yes", "t", "true", "on", "1")
_FLAG_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")
_FLAG_FILE = re.compile(r"--?flagfile[= ](\S+)|^\s*([^-\s]\S*)\s*$")
_TPU_VARIABLE = re.compile(r"TPU_(MEGACORE|.*CHIP.*|.*BOUNDS|TOPOLOGY.*)|MEGASCALE_.*")
_DUMP_FLAG = re.compile(r"(^|[\s-])xla_\w*dump")

_flags_at_first_compile: list[str] = []


def jax_settings() -> dict[str, Setting]:
    """Return those that differ from their defaults. Until jax is imported, the environment decides."""
    if (jax := sys.modules.get("jax")) is not None:
        current = jax.config.values
    else:
        texts = {name: os.environ.get(name.upper()) for name in JAX_DEFAULTS}
        current = {name: _parsed(name, text) for name, text in texts.items() if text is not None}
    return {name: current[name] for name, usual in JAX_DEFAULTS.items() if current.get(name, usual) != usual}


def _parsed(name: str, text: str) -> Setting:
    kind = type(JAX_DEFAULTS[name])
    try:
        return text.lower() in _TRUE_WORDS if kind is bool else kind(text)
    except ValueError:
        raise HlopassError(f"{name.upper()} must be a number, not '{text}'") from None


def compiler_flags(target: Target) -> list[str]:
    """Return XLA's flags, the content of any file that they come from, and libtpu's own variables."""
    flags = [os.environ.get(name, "") for name in _FLAG_VARIABLES]
    files = [Path(match[1] or match[2]) for text in flags for match in _FLAG_FILE.finditer(text)]
    flags += [path.read_text(errors="replace") for path in files if path.is_file()]
    # A change after XLA has read them may or may not count, so such a compile must stand for neither.
    if not target.is_offline and _flags_at_first_compile not in ([], flags[: len(_FLAG_VARIABLES)]):
        flags += _flags_at_first_compile
    if target.platform == "tpu":
        flags += sorted(
            f"{name}={text}" for name, text in os.environ.items() if _TPU_VARIABLE.fullmatch(name)
        )
    return flags


def advised_options(target: Target) -> dict[str, Setting]:
    """Return the platform's recommended options, less those that XLA's flags or JAX's settings give."""
    flags, settings = " ".join(compiler_flags(target)), jax_settings()
    return {
        name: value
        for name, value in PLATFORMS[target.platform].advised_options.items()
        if f"--{name}" not in flags and f"jax_{name}" not in settings
    }


def options_over(
    chosen: Mapping[str, Setting], wanted: Iterable[Mapping[str, Setting]]
) -> dict[str, Setting]:
    """Merge the `wanted` options, less those that the user has `chosen` or set as a flag.

    Lists of disabled passes are joined.
    """
    merged: dict[str, Setting] = {}
    for name, value in (pair for options in wanted for pair in options.items()):
        own = chosen.get(name, flag_value(name))
        if name == DISABLED_PASSES:
            merged[name] = ",".join(map(str, filter(None, [merged.get(name, own), value])))
        elif own is None:
            merged[name] = value
    return merged


def flag_value(name: str) -> str | None:
    """Return what `XLA_FLAGS` sets an option to, if anything."""
    values = re.findall(rf"--{name}=(\S*)", os.environ.get("XLA_FLAGS", ""))
    return values[-1].strip("'\"") if values else None


def asks_for_a_dump(target: Target, options: Mapping[str, Setting]) -> bool:
    return any(map(_DUMP_FLAG.search, [*options, *compiler_flags(target)]))


def note_flags_were_read() -> None:
    """Remember XLA's flags. It reads them once in a process, at the latest when it first compiles."""
    if not _flags_at_first_compile:
        _flags_at_first_compile.extend(os.environ.get(name, "") for name in _FLAG_VARIABLES)
