"""The base class of passes."""

from __future__ import annotations

import inspect
import re
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar

from hlopass.pipeline._registry import register_pass

if TYPE_CHECKING:
    from hlopass.ir import Module


class Pass(ABC):
    """A rewrite of a module, in place.

    Subclass it as a frozen dataclass. The fields are its options, the docstring is its help, and the class
    `DropFoo` is at once available as `drop-foo`, unless the name starts with an underscore or `name` is set.
    """

    name: ClassVar[str]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "-", cls.__name__).lower()
        if not cls.name.startswith("_") and not inspect.isabstract(cls):
            register_pass(cls)

    @abstractmethod
    def run(self, module: Module) -> None:
        """Keep the program's meaning, or raise the error that `op.error(...)` makes."""
