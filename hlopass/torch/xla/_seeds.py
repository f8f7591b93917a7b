"""Makes all the random draws of an exported graph come from one seed.

torch_xla derives each draw's seed from the one before. Where a checkpoint restores the generator, it starts
again from a new argument, which holds a value of that same sequence.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from torch_xla.core import xla_model

from hlopass.ir import Function, Port, Value

# torch_xla's next seed is this multiple of the last one, plus this.
_MULTIPLIER, _INCREMENT = 214013, 2531011
_MODULUS = 2**64
_MOST_DRAWS = 100_000


def restart_sequence() -> int:
    """Return the first seed. Without a restart, the graph would hold the draws of every earlier one."""
    first: int = xla_model.get_rng_state()
    xla_model.set_rng_state(first)
    return first


def derive_seeds(main: Function, seeds: Sequence[tuple[Port, int]], first: int, argument: Value) -> None:
    """Compute each of the seeds, given with the value that it had in the trace, from `argument`."""
    steps = {
        (scale * first + offset) % _MODULUS: (scale, offset)
        for scale, offset in _steps(_MOST_DRAWS if seeds[1:] or seeds[0][1] != first else 1)
    }
    before = main.first_op
    for port, value in seeds:
        # A seed that the function set by itself is a constant.
        scale, offset = steps.get(value % _MODULUS, (0, value % _MODULUS))
        seed = argument
        for name, number, identity in (("stablehlo.multiply", scale, 1), ("stablehlo.add", offset, 0)):
            if number != identity:
                constant = before.insert_constant(np.array(number, np.uint64).astype(argument.dtype))
                seed = before.insert_before(name, [seed, constant], [seed.type]).result
        port.value.replace_uses_with(seed)


def _steps(count: int) -> Iterator[tuple[int, int]]:
    """Yield how each seed of the sequence comes from the first, as a scale and an offset."""
    scale, offset = 1, 0
    for _ in range(count):
        yield scale, offset
        scale, offset = scale * _MULTIPLIER % _MODULUS, (offset * _MULTIPLIER + _INCREMENT) % _MODULUS
