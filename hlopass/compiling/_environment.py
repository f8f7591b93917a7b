"""Everything outside a module that bears on its executable, read without loading jax or libtpu."""

from __future__ import annotations

import json
import os
import platform
from hashlib import sha256
from pathlib import Path
from typing import Any

import jaxlib.version

from hlopass.errors import HlopassError
from hlopass.targets import Target


def digest_of(*parts: Any) -> str:
    return sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def compiler_versions(target: Target) -> dict[str, str]:
    versions = {"jaxlib": str(jaxlib.version.__version__)}
    if target.platform == "tpu":
        versions["libtpu"] = _libtpu_version()
    return versions


def machine_digest(target: Target) -> str:
    """CPU code uses every instruction that the compiling machine has. Other code is for a kind of device."""
    if target.name != "cpu":
        return ""
    description = Path("/proc/cpuinfo")
    lines = description.read_text().splitlines() if description.exists() else []
    features = next((line for line in lines if line.startswith(("flags", "Features"))), platform.node())
    return digest_of(platform.system(), platform.machine(), features)


def _libtpu_version() -> str:
    from importlib import metadata

    if (own := Path(os.environ.get("TPU_LIBRARY_PATH", ""))).is_file() and own.parent.name != "libtpu":
        return f"{own} ({own.stat().st_size} bytes, modified at {own.stat().st_mtime_ns})"
    try:
        return metadata.version("libtpu")
    except metadata.PackageNotFoundError:
        raise HlopassError(
            "compiling for a TPU needs libtpu, which is not installed",
            notes=[
                "install the tpu extra: pip install 'hlopass[tpu]', or pip install '.[tpu]' in a checkout",
                "libtpu exists only for Linux on x86-64, and the target cpu works anywhere",
            ],
        ) from None
