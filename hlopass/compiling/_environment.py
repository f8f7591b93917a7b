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
from hlopass.targets import Target, cpu_features


def digest_of(*parts: Any) -> str:
    return sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def compiler_versions(target: Target) -> dict[str, str]:
    versions = {"jaxlib": str(jaxlib.version.__version__)}
    if target.platform == "tpu":
        versions["libtpu"] = _libtpu_version()
    elif target.platform == "cuda" and (target.is_offline or _cuda_release()):
        cuda, cudnn = cuda_libraries()
        versions |= {"cuda": str(cuda), "cudnn": ".".join(map(str, cudnn))}
    return versions


def cuda_libraries() -> tuple[int, tuple[int, int]]:
    """Return the versions of CUDA and of cuDNN that JAX's plugin goes with."""
    if (cuda := _cuda_release()) is None:
        raise HlopassError(
            "compiling for a GPU needs JAX's CUDA plugin, which is not installed",
            notes=[
                "install the cuda extra: pip install 'hlopass[cuda]', or pip install '.[cuda]' in a checkout",
                "it exists only for Linux, and the target cpu works anywhere",
            ],
        )
    # With a system-wide CUDA, no package says which cuDNN it is. JAX takes none that is older than this.
    major, minor, *_ = (_version_of(f"nvidia-cudnn-cu{cuda}") or "9.8").split(".")
    return cuda, (int(major), int(minor))


def _cuda_release() -> int | None:
    return next((major for major in (13, 12) if _version_of(f"jax-cuda{major}-pjrt")), None)


def _version_of(package: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def machine_digest(target: Target) -> str:
    """Return a digest of this CPU's instructions, all of which its code uses. Other targets need none."""
    if target.name != "cpu":
        return ""
    return digest_of(platform.system(), platform.machine(), cpu_features() or platform.node())


def _libtpu_version() -> str:
    if (own := Path(os.environ.get("TPU_LIBRARY_PATH", ""))).is_file() and own.parent.name != "libtpu":
        return f"{own} ({own.stat().st_size} bytes, modified at {own.stat().st_mtime_ns})"
    if (version := _version_of("libtpu")) is None:
        raise HlopassError(
            "compiling for a TPU needs libtpu, which is not installed",
            notes=[
                "install the tpu extra: pip install 'hlopass[tpu]', or pip install '.[tpu]' in a checkout",
                "libtpu exists only for Linux on x86-64, and the target cpu works anywhere",
            ],
        )
    return version
