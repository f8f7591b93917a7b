"""The base classes of what a pipeline lists."""

from __future__ import annotations

import enum
import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from hlopass.ir import Module
from hlopass.pipeline._context import Context
from hlopass.pipeline._options import spell_options
from hlopass.pipeline._registry import register_stage


class Requires(enum.Flag):
    """What a pass needs of its module. The pass manager sees to it, or stops with an error."""

    NOTHING = 0
    """The pass takes the module as it is."""
    SHARDY = enum.auto()
    """GSPMD is converted for the pass, and converted back at the end of the run."""
    STATIC_SHAPES = enum.auto()
    """A module with a dynamic shape in a signature is refused."""
    INLINED = enum.auto()
    """The pass `inline` runs first, if the module has calls."""


class Scope(enum.Flag):
    """What the pass manager hands to a pass as its module."""

    MODULE = enum.auto()
    """The whole module."""
    LOOP_BODY = enum.auto()
    """The body of the loop over micro-batches, as the entry of a module of its own.

    A step with no such loop is handed over whole. With `MODULE` too, the pass gets the body and then the
    whole.
    """


class PipelineStage(ABC):
    """An entry of a pipeline: a pass, or a directive to the pass manager. Defining one registers it."""

    name: ClassVar[str]
    """What a pipeline string calls it."""
    keeps_signature_if: ClassVar[tuple[str, Any] | None] = None
    """For one that can change the entry's arguments or results: the field, and its value that leaves them."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "-", cls.__name__).lower()
        if not inspect.isabstract(cls) and not cls.name.startswith("_"):
            register_stage(cls)

    def __str__(self) -> str:
        """Return it as a pipeline string, with the options that are not at their defaults."""
        return self.name + spell_options(self)


class Pass(PipelineStage):
    """A rewrite of a module, in place.

    Subclass it as a frozen dataclass, and define `apply`. The fields are its options, the docstring is its
    help, and the class `DropFoo` is at once available as `drop-foo`, unless its name starts with an
    underscore or `name` is set.
    """

    requires: ClassVar[Requires] = Requires.SHARDY
    """What the manager sees to before `apply`."""
    scope: ClassVar[Scope] = Scope.MODULE
    """What the manager gives to `apply` as its module."""

    @abstractmethod
    def apply(self, module: Module, context: Context) -> bool:
        """Rewrite the module, and return whether anything changed.

        Keep the program's meaning, or raise the error that `op.error(...)` makes.
        """

    def steps(self) -> Sequence[Pass | str]:
        """Return what stands for this pass in the flat list that the manager runs. By default, it is itself.

        A pass whose option asks for another pass after it names that here, since it may not run one itself.
        """
        return [self]


@dataclass(frozen=True)
class PassRecord:
    """A pass that has run and been verified."""

    name: str
    """The pass's name."""
    seconds: float
    """How long it took, with its verification."""
    module: Module
    """The module as it left it. Later passes edit that, so copy it to keep it."""
    changed: bool
    """What its `apply` returned."""
