"""Arrays on the host: from other libraries, and in `.npz` files."""

from __future__ import annotations

import ctypes
import re
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hlopass.compiling import Buffer
from hlopass.errors import HlopassError, SourceLocation, abridged
from hlopass.ir import Array, dtype_named
from hlopass.runtime._stacking import of_one_rank
from hlopass.support import StrPath, atomic_write, reporting_os_errors

_PREFIXES = ("arg", "arr_")


def is_integer(dtype: np.dtype[Any]) -> bool:
    return "int" in dtype.name


def storage_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype in an `.npz`. That has no bf16, fp8 or int4, so those are stored wider."""
    if dtype.type.__module__ == "numpy":
        return dtype
    return np.dtype(np.int8 if is_integer(dtype) else np.float32)


def host_array(value: Any, dtype: np.dtype[Any], label: str) -> Array:
    """Convert to NumPy. A Python number takes `dtype`, as does an array stored wider if it loses nothing."""
    is_number = isinstance(value, bool | int | float | complex) and not isinstance(value, np.generic)
    if not is_number and not hasattr(value, "__array__"):
        raise HlopassError(f"{label} must be an array, not a {type(value).__name__}")
    try:
        array = from_torch(value) if hasattr(value, "is_cuda") else np.asarray(value)
    except (RuntimeError, TypeError) as error:
        raise HlopassError(f"cannot read the values of {label}: {error}") from None
    if array.dtype.hasobject:
        raise HlopassError(f"{label} holds what {dtype} cannot")
    if array.dtype != dtype and (is_number or array.dtype == storage_dtype(dtype)):
        with np.errstate(all="ignore"):
            narrowed = array.astype(dtype) if array.dtype.kind != "c" or dtype.kind == "c" else array
        rounds = is_number and not is_integer(dtype) and dtype != np.bool_
        if rounds or np.array_equal(narrowed.astype(array.dtype), array, equal_nan=True):
            return narrowed
    return array


def from_torch(tensor: Any) -> Array:
    import torch

    tensor = getattr(tensor, "global_tensor", tensor)
    dtype = dtype_named(str(tensor.dtype).removeprefix("torch."))
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if dtype.type.__module__ != "numpy":  # PyTorch converts only to NumPy's own types.
        tensor = tensor.view(getattr(torch, f"int{8 * dtype.itemsize}"))
    # `numpy()` would leave the tensor's storage unable to grow, for good.
    return np.asarray(np.from_dlpack(tensor), order="C").view(dtype)


def to_torch(array: Array) -> Any:
    import torch

    # The memory is PyTorch's own. That of `from_numpy` could not be resized, and would count as NumPy's.
    tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device="cpu")
    if array.size:
        raw = (ctypes.c_char * array.nbytes).from_address(tensor.data_ptr())
        np.frombuffer(memoryview(raw), array.dtype).reshape(array.shape)[...] = array
    return tensor


def read_inputs(
    path: StrPath, signatures: Sequence[Sequence[Buffer | None]], *, has_ranks: bool = False
) -> list[Array]:
    """Read the arguments for one of `signatures`, in which None stands for an argument that is ignored.

    With `has_ranks`, an array may have the shape of one rank.
    """
    place = SourceLocation(str(path))
    with reporting_os_errors(path, "read"), Path(path).open("rb") as stream:
        try:
            with np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
                buffers, keys = _choose_keys(archive.files, signatures, place)
                arrays = [np.asarray(archive[key]) for key in keys]
        except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
            raise HlopassError(f"cannot read the file as an .npz of arrays: {error}", place) from None
    buffers = [
        of_one_rank(buffer) if has_ranks and buffer and array.ndim < len(buffer.shape) else buffer
        for array, buffer in zip(arrays, buffers)
    ]
    return [
        _narrowed(array, buffer, key, place) if buffer else array
        for array, buffer, key in zip(arrays, buffers, keys)
    ]


def _choose_keys(
    stored: Sequence[str], signatures: Sequence[Sequence[Buffer | None]], place: SourceLocation
) -> tuple[Sequence[Buffer | None], list[str]]:
    """Choose a signature and its keys: `arg0`, ..., or else the arguments' names, or else NumPy's `arr_0`."""
    numbered = {
        prefix: {key for key in stored if re.fullmatch(rf"{prefix}[0-9]+", key)} for prefix in _PREFIXES
    }
    for buffers in () if numbered["arg"] else signatures:
        names = [buffer.name for buffer in buffers if buffer and buffer.name in stored]
        if len(set(names)) == len(buffers) and (buffers or not numbered["arr_"]):
            return buffers, [str(name) for name in names]
    prefix = "arr_" if numbered["arr_"] and not numbered["arg"] else "arg"
    buffers = next(
        (signature for signature in signatures if len(signature) == len(numbered[prefix])), signatures[0]
    )
    wanted = [f"{prefix}{index}" for index in range(len(buffers))]
    for key in sorted(numbered[prefix] ^ set(wanted), key=lambda key: (len(key), key)):
        problem = f"has {key}" if key in stored else f"has no {key}"
        named = abridged(", ".join(buffer.name for buffer in buffers if buffer and buffer.name))
        notes = [f"its keys are {abridged(', '.join(stored)) or 'none'}"]
        if named:
            notes.append(f"the arguments' names serve as keys too: {named}")
        raise HlopassError(f"the file {problem}, and the module takes {len(buffers)} arguments", place, notes)
    return buffers, wanted


def _narrowed(array: Array, buffer: Buffer, key: str, place: SourceLocation) -> Array:
    dtype = dtype_named(buffer.dtype)
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if (array.shape, array.dtype) != (buffer.shape, storage_dtype(dtype)):
        stored_as = f", stored as {storage_dtype(dtype)}" if storage_dtype(dtype) != dtype else ""
        named = f"{key} ({buffer.name})" if buffer.name not in (None, key) else key
        raise HlopassError(
            f"{named} must be {buffer.type}{stored_as}, not {array.dtype}{list(array.shape)}", place
        )
    narrowed = array.astype(dtype, copy=False)
    if is_integer(dtype) and not np.array_equal(narrowed.astype(array.dtype, copy=False), array):
        raise HlopassError(f"{key} has values that {dtype} cannot hold", place)
    return narrowed


def write_outputs(path: StrPath, arrays: Sequence[Array]) -> None:
    stored: dict[str, Any] = {
        f"out{index}": array.astype(storage_dtype(array.dtype), copy=False)
        for index, array in enumerate(arrays)
    }
    with atomic_write(path) as stream:
        np.savez(stream, **stored)
