"""What a model of `transformers` needs beside its weights."""

from __future__ import annotations

import copy
import sys
from collections.abc import Collection, Iterator
from typing import Any

import torch

from hlopass.torch.checkpoints._files import dtype_name
from hlopass.torch.state import State


def _is_pretrained(module: torch.nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def configuration_files(model: Any) -> dict[str, str]:
    """Return the text of each file that `from_pretrained` reads beside the weights."""
    if not _is_pretrained(model):
        return {}
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], dtype_name(model)
    files = {"config.json": config.to_json_string()}
    if model.can_generate():
        files["generation_config.json"] = model.generation_config.to_json_string()
    return files


def computed_buffers(state: State, names: Collection[str]) -> dict[str, Any]:
    """Return the values of those of these buffers that a model can compute from its configuration."""
    found: dict[str, Any] = {}
    for path, module in state.modules():
        prefix = path and f"{path}."
        own = [name.removeprefix(prefix) for name in names if name.startswith(prefix) and name not in found]
        if own and _is_pretrained(module):
            found |= {prefix + name: value for name, value in _computed(module, own)}
    return found


def _computed(model: torch.nn.Module, names: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Yield the buffers that initializing sets. Those come out the same, whatever they held before."""
    zeros, ones = (_initialized(model, names, filler) for filler in (0, 1))
    for name, value in zeros.items():
        if not value.is_meta and value.shape == model.get_buffer(name).shape and value.equal(ones[name]):
            yield name, value


def _initialized(model: torch.nn.Module, names: Collection[str], filler: int) -> dict[str, Any]:
    """Return these buffers of a twin of the model, after initializing it. Its other tensors are meta."""
    with torch.random.fork_rng(devices=[]):
        try:
            with torch.device("meta"):
                twin = type(model)(copy.deepcopy(model.config))
        except TypeError:  # Its class takes more than a configuration.
            return {}
        metas = {name: meta for name, meta in twin.named_buffers(remove_duplicate=False) if name in names}
        for name, meta in metas.items():
            path, _, key = name.rpartition(".")
            setattr(twin.get_submodule(path), key, torch.full_like(meta, filler, device="cpu"))
        twin.initialize_weights()
    return {name: twin.get_buffer(name) for name in metas}
