"""Notices a fork of a process in which JAX is running. The child gets JAX's state but none of its threads."""

from __future__ import annotations

import os
import sys

from hlopass.errors import HlopassError

_has_inherited_jax = False


def inherited_jax() -> bool:
    return _has_inherited_jax


def require_own_jax() -> None:
    """Raise in a child that has inherited JAX, where anything that XLA is asked to do would hang."""
    if _has_inherited_jax:
        raise HlopassError(
            "this process was forked after JAX started its threads, so XLA would wait for them for ever",
            notes=["start it with multiprocessing's 'spawn' or 'forkserver' method"],
        )


def runs_jax() -> bool:
    # Asking JAX would take a lock, which a thread that a fork has lost may hold.
    return bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))


def is_in_a_job() -> bool:
    """Whether `jax.distributed` has joined this process to others."""
    jax = sys.modules.get("jax")
    return bool(jax and jax.distributed.is_initialized())


def _after_fork() -> None:
    global _has_inherited_jax
    _has_inherited_jax = runs_jax()


os.register_at_fork(after_in_child=_after_fork)
