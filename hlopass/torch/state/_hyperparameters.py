"""The numbers in an optimizer's groups. Those that vary are arguments, and the others are baked in."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from hlopass.kernels import static_key
from hlopass.torch.state._snapshots import are_same
from hlopass.torch.state._state import State

LEARNING_RATE = "lr"
_NOT_NUMBERS = ("params", "param_names")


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
            elif key not in _NOT_NUMBERS:
                yield Hyperparameter(f"{name}.{key}", group, key, None)


class HyperparameterWatch:
    """Follows the hyperparameters from call to call, to learn which of them vary."""

    def __init__(self, state: State) -> None:
        self.varying: set[str] = set()
        self.by_name: dict[str, Hyperparameter] = {}
        self.key: Hashable = ()
        """All that a trace takes from them. Of one that varies, that is its sign."""
        self._state, self._first_values = state, dict[str, float]()
        self._seen: list[Any] = []

    def refresh(self) -> None:
        found = []
        for _, group in self._state.groups():
            found += [group, *group, *(each for key, each in group.items() if key != LEARNING_RATE)]
        if are_same(found, self._seen):
            return
        self.by_name = {each.name: each for each in hyperparameters(self._state)}
        values = {name: each.value for name, each in self.by_name.items() if each.key != LEARNING_RATE}
        for name, value in values.items():
            if isinstance(value, float) and self._first_values.setdefault(name, value) != value:
                self.varying.add(name)
        self.key = tuple(
            (name, value > 0, value < 0) if name in self.varying else static_key(value)
            for name, value in values.items()
        )
        # A list or a tensor may change within, so it is looked at again.
        self._seen = (
            found if all(isinstance(each, float | int | str | None) for each in values.values()) else []
        )
