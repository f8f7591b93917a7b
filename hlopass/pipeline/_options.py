"""A pass's dataclass fields as its options."""

from __future__ import annotations

import dataclasses
import enum
import re
import types
import typing
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from hlopass.errors import HlopassError, suggestion, unknown_name
from hlopass.sharding import Mesh

if TYPE_CHECKING:
    from hlopass.pipeline._pass import PipelineStage

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


class Size(int):
    """A number of bytes, for an option that is written as in `512M` or `1.5GiB`."""

    @classmethod
    def parse(cls, text: str) -> Size:
        """Read a size, as an option is written."""
        match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?)\s*(|K|M|G|T)(?:I?B)?", text.strip().upper())
        if not match:
            raise HlopassError(f"'{text}' is not a size such as 512M or 2G")
        return cls(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


class MemoryLimit(Size):
    """The bytes that a program may use on each device. It is 0, written `least`, for as few as possible."""

    @classmethod
    def parse(cls, text: str) -> MemoryLimit:
        """Read a size or `least`."""
        try:
            return cls(0 if text.strip().lower() == "least" else Size.parse(text))
        except HlopassError:
            raise HlopassError(f"'{text}' is neither 'least' nor a size such as 512M or 40G") from None

    def __str__(self) -> str:
        return super().__repr__() if self else "least"


def memory_limit_of(setting: int | str | None) -> MemoryLimit | None:
    """Return the limit that a `memory=` argument gives, if it gives one."""
    return None if setting is None else MemoryLimit.parse(str(setting))


class Option(NamedTuple):
    field: str
    type: Any
    default: Any


def fields_of(cls: type[PipelineStage]) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(cls) if field.init] if dataclasses.is_dataclass(cls) else []


def options_of(cls: type[PipelineStage]) -> dict[str, Option]:
    """Return the fields that a pipeline string can set. Those left out of the repr hold Python objects."""
    fields = [field for field in fields_of(cls) if field.repr]
    hints = typing.get_type_hints(cls, localns={"ClassVar": typing.ClassVar}) if fields else {}
    return {
        field.name.replace("_", "-"): Option(field.name, hints[field.name], field.default) for field in fields
    }


def instantiate(cls: type[PipelineStage], texts: Mapping[str, str]) -> PipelineStage:
    """Make a pass from the options in a pipeline string."""
    options, values = options_of(cls) if texts else {}, dict[str, Any]()
    for name, text in texts.items():
        if (option := options.get(name.replace("_", "-"))) is None:
            raise HlopassError(f"the pass '{cls.name}' has no option '{name}'{suggestion(name, options)}")
        try:
            values[option.field] = _convert(text, option.type)
        except (ValueError, TypeError, HlopassError) as error:
            cause = (
                error.message
                if isinstance(error, HlopassError)
                else f"'{text}' is not {describe_type(option.type)}"
            )
            raise HlopassError(f"option '{name}' of '{cls.name}': {cause}") from None
    for field in fields_of(cls):
        if field.name not in values and field.default is field.default_factory:
            raise HlopassError(f"the pass '{cls.name}' needs the option '{field.name.replace('_', '-')}'")
    try:
        return cls(**values)
    except (ValueError, TypeError) as error:  # From the pass's own checks of its options.
        raise HlopassError(f"cannot set up the pass '{cls.name}': {error}") from error


def spell_options(stage: PipelineStage) -> str:
    """Return the options that are not at their defaults, in braces, as `instantiate` would read them."""
    given = ((field, getattr(stage, field.name)) for field in fields_of(type(stage)) if field.repr)
    words = [
        field.name.replace("_", "-") + ("" if value is True else f"={_spelled(value)}")
        for field, value in given
        if value != field.default
    ]
    return f"{{{' '.join(words)}}}" if words else ""


def _spelled(value: Any) -> str:
    if isinstance(value, tuple | list):
        text = ",".join(map(_spelled, value))
    elif isinstance(value, enum.Enum):
        text = str(value.value)
    else:
        text = "false" if value is False else str(value)
    if not re.search(r"""[\s{}"']""", text):
        return text
    return f"'{text}'" if '"' in text else f'"{text}"'


def _without_none(type: Any) -> Any:
    is_union = typing.get_origin(type) in (types.UnionType, typing.Union)
    return next(part for part in typing.get_args(type) if part is not types.NoneType) if is_union else type


def _convert(text: str, type: Any) -> Any:
    type = _without_none(type)
    origin, arguments = typing.get_origin(type), typing.get_args(type)
    if origin in (tuple, list):
        return origin(_convert(item.strip(), arguments[0]) for item in text.split(",") if text)
    if hasattr(type, "parse"):
        return type.parse(text)
    if choices := _choices(type):
        if text not in choices:
            raise unknown_name("value", text, choices)
        return choices[text]
    return type(text)


def _choices(type: Any) -> dict[str, Any]:
    if type is bool:
        return _BOOLEANS
    if typing.get_origin(type) is typing.Literal:
        return {str(choice): choice for choice in typing.get_args(type)}
    members: list[enum.Enum] = list(type) if isinstance(type, enum.EnumMeta) else []
    return {str(member.value): member for member in members}


def describe_type(type: Any) -> str:
    type = _without_none(type)
    if typing.get_origin(type) in (tuple, list):
        return f"a list, each item {describe_type(typing.get_args(type)[0])}"
    if choices := _choices(type):
        return "true or false" if type is bool else " or ".join(choices)
    plain = {int: "an integer", float: "a number", str: "text"}
    spelled = {
        Mesh: "a mesh such as data=2,model=4",
        Size: "a size such as 512M or 2G",
        MemoryLimit: "least, or a size",
    }
    return plain.get(type) or spelled.get(type, f"a {type.__name__}")
