"""Looks for the largest batch that fits, and where none does, for a change with which one would."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterator
from typing import Any

from hlopass.errors import HlopassError
from hlopass.estimating import Estimate
from hlopass.fitting._config import ModelConfig
from hlopass.fitting._training_step import TrainingStep
from hlopass.fitting._trial import Bracket, Effort, Hardware, Trial, find_largest
from hlopass.fitting._verdict import Alternative, Fit, TrainingRecipe
from hlopass.support import format_bytes
from hlopass.targets import Target, allocator_share, chip_of

_MOST_EXAMPLES_A_DEVICE = 1 << 14
_USUAL_RANK = 16
# A shorter length is a multiple of the length's largest power of two, divided by this.
_STEPS_OF_LENGTH = 32
# Where more chips are proposed, the step's even share may fill this much of each.
_SHARE_OF_MORE_CHIPS = 0.7


class FitSearch:
    """The trials of one model on one target."""

    def __init__(
        self,
        config: ModelConfig,
        recipe: TrainingRecipe,
        hardware: Hardware,
        length: int | None,
        report: Callable[[str], None],
    ) -> None:
        self._config, self._hardware, self._effort = config, hardware, Effort(report)
        self._step = TrainingStep(config.settings, recipe)
        if length and not self._step.usual_length:
            raise HlopassError("the config fixes the size of an example, so this model takes no --length")
        self._length = length or self._step.usual_length
        longest = self._step.longest_text if self._step.unit == "tokens" else None
        if length and longest and length > longest:
            raise HlopassError(
                f"the model has learned positions for {longest:,} tokens, and not for {length:,}"
            )
        target = hardware.target
        if target.is_offline and hardware.capacity > (size := target.chip.memory):
            raise HlopassError(f"--memory is more than the {format_bytes(size)} of a {target.chip.name}")
        if not hardware.capacity:
            raise HlopassError(f"no {target} is attached", notes=["name a card, as in --target l4:1"])

    def verdict(self, model: str) -> Fit:
        step, (fitting, failing) = self._step, self._largest_batch()
        outcome = fitting.fastest() if fitting else failing.thriftiest if failing else None
        found = outcome.estimate if outcome else None
        parameters, trained = step.parameter_counts
        return Fit(
            model=model,
            architecture=type(step.model).__name__,
            parameters=parameters,
            trained_parameters=trained,
            target=self._hardware.target.name,
            **step.recipe._asdict(),
            length=self._length,
            unit=step.unit,
            fits=bool(fitting),
            batch=fitting.batch if fitting else 0,
            too_large_batch=failing.batch if failing else None,
            **(_figures_of(found) if found else self._figures_of_state()),
            is_compiled=found is not None,
            schedule=str(outcome.schedule) if outcome else None,
            command=self._command() if fitting else None,
            alternatives=() if fitting else self._alternatives(found),
            notes=tuple(self._notes(found)),
        )

    def _largest_batch(self) -> Bracket:
        """Search the batches that give each device the same number of examples, and failing that try one."""
        if not self._holds_state(self._step):
            return Bracket(None, None)
        count = self._hardware.device_count
        found = find_largest(lambda size: self._trial(size * count), _MOST_EXAMPLES_A_DEVICE, self._effort)
        if found.fitting or count == 1:
            return found
        single = self._trial(1)
        return Bracket(single, found.failing) if single.load <= 1 else Bracket(None, single)

    def _trial(self, batch: int, length: int | None = None, step: TrainingStep | None = None) -> Trial:
        return Trial(step or self._step, self._hardware, self._effort, batch, length or self._length)

    def _holds_state(self, step: TrainingStep) -> bool:
        """Whether the devices and their hosts together could hold the state, with no batch at all."""
        hardware = self._hardware
        room = hardware.device_count * (hardware.capacity + hardware.host_capacity)
        return sum(step.state_bytes.values()) <= room

    def _figures_of_state(self) -> dict[str, Any]:
        hardware = self._hardware
        shares = {
            name: size // hardware.device_count for name, size in self._step.state_bytes.items() if size
        }
        return {
            "peak_bytes": sum(shares.values()),
            "capacity_bytes": hardware.capacity,
            "host_bytes": 0,
            "host_capacity_bytes": hardware.host_capacity,
            "by_category": shares,
            "host_by_category": {},
            "step_seconds": None,
        }

    def _alternatives(self, smallest: Estimate | None) -> tuple[Alternative, ...]:
        """Return the changes that would each be enough. `smallest` is the estimate of a batch of one."""
        ways = (self._with_lora, self._with_shorter_length, self._with_more_chips)
        return tuple(change for way in ways if (change := way(smallest)))

    def _with_lora(self, smallest: Estimate | None) -> Alternative | None:
        """Propose LoRA. A model that was too large to compile is only modelled, as that takes minutes."""
        if self._step.recipe.lora or not self._step.can_be_adapted:
            return None
        step = TrainingStep(self._config.settings, self._step.recipe._replace(lora=_USUAL_RANK))
        trial = self._trial(1, step=step)
        if self._holds_state(step) and (trial.load if smallest else trial.modelled_load) <= 1:
            return Alternative(f"--lora {_USUAL_RANK}", is_compiled=smallest is not None)
        return None

    def _with_shorter_length(self, smallest: Estimate | None) -> Alternative | None:
        if not (smallest and self._length and self._length > 1):
            return None
        at_any_length = smallest.host_bytes - smallest.host_by_category.get("activations", 0)
        if at_any_length > smallest.host_capacity_bytes:
            return None
        unit = max(1, (1 << (self._length.bit_length() - 1)) // _STEPS_OF_LENGTH)
        most = (self._length - 1) // unit
        found, _ = find_largest(lambda size: self._trial(1, size * unit), most, self._effort)
        return Alternative(f"--length {found.length}", is_compiled=True) if found else None

    def _with_more_chips(self, smallest: Estimate | None) -> Alternative | None:
        """Propose the power of two that holds all of the step with nothing offloaded, in even shares."""
        hardware, chip = self._hardware, chip_of(self._hardware.target)
        if chip is None or chip.platform == "cpu":
            return None
        compiled = hardware.device_count * (smallest.peak_bytes + smallest.host_bytes) if smallest else 0
        needed = max(compiled, sum(self._step.state_bytes.values())) / _SHARE_OF_MORE_CHIPS
        count = 1 << max(hardware.device_count, int(needed // hardware.capacity)).bit_length()
        try:
            if chip.torus:
                cores = count * chip.torus.cores_per_chip // chip.torus.devices_per_chip
                larger = Target.parse(f"{chip.name}-{cores}")
            else:
                larger = Target.parse(f"{chip.name}:{count}")
        except HlopassError:  # No pod is that large.
            return None
        return Alternative(f"--target {larger}", is_compiled=False)

    def _command(self) -> str:
        target, memory, _ = self._hardware
        words = ["hlopass", "launch", "--target", target.attached.name]
        if self._hardware.mesh:
            words += ["--mesh", f"x={self._hardware.device_count}"]
        if memory:
            words += ["--memory", str(memory)]
        if target.is_offline and target.chip.gpu:
            share = allocator_share(target.chip, target.device_count)
            words.insert(0, f"XLA_PYTHON_CLIENT_MEM_FRACTION={share:g}")
        return shlex.join([*words, "train.py"])

    def _notes(self, found: Estimate | None) -> Iterator[str]:
        step, hardware = self._step, self._hardware
        yield from self._config.notes
        if step.leaves_out_other_media:
            yield "the model is multimodal, and is judged on text alone"
        if step.unit == "tokens" and self._length and self._length > (step.most_positions or self._length):
            yield f"the length is beyond the config's {step.most_positions:,} positions"
        if found and found.allocator_share and found.workspace_bytes:
            yield f"cuDNN's attention takes {format_bytes(found.workspace_bytes)} of the card beside the peak"
        if (not found or found.host_bytes) and hardware.target.is_offline and not hardware.host_memory:
            share = format_bytes(hardware.host_capacity)
            yield f"the host is assumed to have {share} for each chip; --host-memory states yours"


def _figures_of(found: Estimate) -> dict[str, Any]:
    names = ("peak_bytes", "capacity_bytes", "host_bytes", "host_capacity_bytes", "step_seconds")
    return {name: getattr(found, name) for name in (*names, "by_category", "host_by_category")}
