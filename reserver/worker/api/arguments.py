"""Checks a call's arguments against the annotations of the method that takes them."""

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Annotated, Any

from msgspec import Meta

from reserver.errors import BadInput
from reserver.model import limits, validation

Name = Annotated[str, Meta(min_length=1, max_length=255)]
Note = Annotated[str, Meta(min_length=1, max_length=1000)]
Names = Annotated[list[Name], Meta(max_length=limits.BATCH)]
OneOrMore = Name | Names | None
Page = Annotated[int, Meta(ge=1, le=limits.BATCH)]
# True, False, or the most seconds to wait.
Wait = bool | float

# Within oslo.messaging's default timeout of 60 s.
_LONGEST_WAIT_SECONDS = 50
# Some calls wait for one round of orders, not for an outcome.
ROUND_SECONDS = 3


@functools.cache
def _parameters(function: Callable[..., Any]) -> tuple[dict[str, Any], set[str]]:
    hints = typing.get_type_hints(function, include_extras=True)
    _, *parameters = inspect.signature(function).parameters.values()
    required = {each.name for each in parameters if each.default is inspect.Parameter.empty}
    return {each.name: hints[each.name] for each in parameters}, required


def checked(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    kinds, required = _parameters(function)
    if unknown := sorted(arguments.keys() - kinds):
        given, known = validation.quoted(unknown[0]), ", ".join(kinds) or "none"
        raise BadInput(f"{function.__name__}: unknown argument {given}; it takes {known}")
    if missing := sorted(required - arguments.keys()):
        raise BadInput(f"{function.__name__}: the argument {missing[0]!r} is missing")
    values = {name: validation.convert(raw, kinds[name], name) for name, raw in arguments.items()}
    for name, value in values.items():
        if kinds[name] is not Any:
            for each in value if isinstance(value, list) else [value]:
                if isinstance(each, str):
                    validation.name(each, name, len(each))
    return values


def as_list(names: OneOrMore) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def takes(function: Callable[..., Any], name: str) -> bool:
    return name in _parameters(function)[0]


def wait_seconds(wait: Wait, most: float = _LONGEST_WAIT_SECONDS) -> float:
    if isinstance(wait, bool):
        return most if wait else 0
    return min(validation.seconds(wait, "wait", zero=True), most)
