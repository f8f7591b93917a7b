"""`hlopass.fit`: checks the question, and only then loads PyTorch and `transformers` to answer it."""

from __future__ import annotations

import os
from collections.abc import Callable
from importlib.util import find_spec

from hlopass.compiling import compiler_versions
from hlopass.errors import HlopassError, SourceLocation, unknown_name
from hlopass.estimating import positive_size
from hlopass.fitting._verdict import DTYPES, OPTIMIZERS, Fit, TrainingRecipe
from hlopass.targets import Target

_LONGEST, _HIGHEST_RANK = 1 << 24, 1 << 12


def fit(
    model: str | os.PathLike[str],
    target: str,
    *,
    length: int | None = None,
    dtype: str | None = None,
    optimizer: str = "adamw",
    lora: int | None = None,
    memory: int | str | None = None,
    host_memory: int | str | None = None,
    report: Callable[[str], None] = lambda _: None,
) -> Fit:
    """Say whether a `transformers` model trains on a target, and with how large a batch.

    `model` is a Hub name, a folder or a `config.json`. No weights and no card are needed, and no code of the
    model's repository is run. The options are those of `hlopass fit`. `report` is told of each stage.
    """
    chosen, name = Target.parse(target), os.fspath(model)
    recipe = TrainingRecipe(dtype or DTYPES[0], optimizer, lora)
    for kind, given, choices in (("dtype", recipe.dtype, DTYPES), ("optimizer", optimizer, OPTIMIZERS)):
        if given not in choices:
            raise unknown_name(kind, given, choices)
    for kind, number, most in (("length", length, _LONGEST), ("rank of LoRA", lora, _HIGHEST_RANK)):
        if number is not None and not 1 <= number <= most:
            raise HlopassError(f"the {kind} must be from 1 to {most:,}")
    sizes = [None if size is None else positive_size(size) for size in (memory, host_memory)]
    if missing := [library for library in ("torch", "transformers") if not find_spec(library)]:
        raise HlopassError(f"fit needs {' and '.join(missing)}", notes=[f"pip install {' '.join(missing)}"])
    compiler_versions(chosen)

    report("loading PyTorch and transformers")
    from hlopass.fitting._config import read_config
    from hlopass.fitting._search import FitSearch
    from hlopass.fitting._trial import Hardware

    try:
        config = read_config(name, may_dequantize=dtype is not None)
        return FitSearch(config, recipe, Hardware(chosen, *sizes), length, report).verdict(name)
    except HlopassError as error:
        error.location = error.location or SourceLocation(name)
        raise
