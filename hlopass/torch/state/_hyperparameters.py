"""The numbers in an optimizer's groups. Those that vary are arguments, and the others are baked in."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from hlopass.torch.state._state import State

LEARNING_RATE = "lr"


class Hyperparameter(NamedTuple):
    name: str
    group: dict[str, Any]
    key: str
    position: int | None
    """Its place in a tuple, such as Adam's betas."""

    @property
    def value(self) -> Any:
        return self.group[self.key] if self.position is None else self.group[self.key][self.position]

    def replace_with(self, value: Any) -> None:
        if self.position is not None:
            value = tuple(
                value if index == self.position else each for index, each in enumerate(self.group[self.key])
            )
        self.group[self.key] = value


def hyperparameters(state: State) -> Iterator[Hyperparameter]:
    for name, group in state.groups():
        for key, value in group.items():
            if isinstance(value, tuple):
                yield from (
                    Hyperparameter(f"{name}.{key}[{index}]", group, key, index) for index in range(len(value))
                )
            elif key not in ("params", "param_names"):
                yield Hyperparameter(f"{name}.{key}", group, key, None)
