"""What `fit` is asked, and what it answers."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

DTYPES = ("bfloat16", "float16", "float32")
OPTIMIZERS = ("adamw", "momentum", "sgd")


class TrainingRecipe(NamedTuple):
    """How a model is trained. `lora` is the adapters' rank, or None if all weights are trained."""

    dtype: str
    optimizer: str
    lora: int | None


@dataclass(frozen=True)
class Alternative:
    """One change with which a model that does not fit would."""

    options: str
    """The change, as options of `hlopass fit`, such as `--lora 16`."""
    is_compiled: bool
    """Whether the compiler has confirmed it. Otherwise it is modelled."""


@dataclass(frozen=True)
class Fit:
    """Whether a model trains on a target, and how. The sizes and times are those of one chip."""

    model: str
    """What `fit` was given."""
    architecture: str
    """The class of `transformers` that was built."""
    parameters: int
    """The number of all the model's parameters."""
    trained_parameters: int
    """The number of those that get a gradient."""
    target: str
    """The hardware."""
    dtype: str
    """That of the weights, their gradients and the optimizer's state."""
    optimizer: str
    """`adamw`, `momentum` or `sgd`."""
    lora: int | None
    """The adapters' rank, or None if all weights are trained."""
    length: int | None
    """That of one example, in `unit`s. It is None if the config fixes an example's size, as an image's."""
    unit: str
    """`tokens`, or `samples` of audio."""
    fits: bool
    """Whether some batch fits."""
    batch: int
    """The largest that was found to fit, on all chips together. With 0, the figures are the smallest's."""
    too_large_batch: int | None
    """The smallest that was found not to fit, if any was."""
    peak_bytes: int
    """What the step needs of the chip's memory."""
    capacity_bytes: int
    """What it may use of that."""
    host_bytes: int
    """What it keeps in the host's memory."""
    host_capacity_bytes: int
    """The chip's share of that."""
    by_category: dict[str, int]
    """What takes the chip's memory at the peak."""
    host_by_category: dict[str, int]
    """What takes the host's."""
    is_compiled: bool
    """Whether those are the compiler's figures. Otherwise they count only the state, which is too large."""
    step_seconds: float | None
    """The modelled time of a step. It is None if it was not compiled, or has a loop of unknown length."""
    schedule: str | None
    """What is done to the step for those figures, such as recomputing or offloading."""
    command: str | None
    """The line that runs a training script so."""
    alternatives: tuple[Alternative, ...]
    """What would fit, if this does not."""
    notes: tuple[str, ...]
    """What was assumed or left out."""

    def to_json(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        return asdict(self)
