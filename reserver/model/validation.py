"""Checks on values that come from outside. Each failure names its field."""

import difflib
import functools
import re
from collections.abc import Container, Iterable
from typing import Any, TypeVar

import msgspec

from reserver.errors import BadInput
from reserver.model import limits
from reserver.model.text import span

T = TypeVar("T")

_CUSTOM = re.compile(r"CUSTOM_[A-Z0-9_]+\Z")
_STANDARD = re.compile(r"(?!CUSTOM_|INSTANCES\Z)[A-Z][A-Z0-9_]{0,254}\Z")
_CUSTOM_HINT = "; one of your own looks like CUSTOM_NAME, within 255 characters"
# No database stores a NUL or half of a surrogate pair.
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_AT = re.compile(r" - at (?:`key` in )?`\$\.?(.*)`\Z", re.DOTALL)
_UNKNOWN = re.compile(r"Object contains unknown field `(.*)`\Z", re.DOTALL)
_TOO_LONG = re.compile(r"Expected `(str|array|int)`(?: of length)? <= (\d+)\Z")
_UNITS = {"str": " characters", "array": " entries", "int": ""}
_MISSING = re.compile(r"Object missing required field `(.*)`\Z")


def quoted(value: object) -> str:
    """A value, short and on one line, for a message."""
    if isinstance(value, dict | list | tuple):
        return "a mapping" if isinstance(value, dict) else "a list"
    if isinstance(value, int) and abs(value) > 10**30:
        return "a huge number"
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def storable(text: str, length: int = 1000) -> str:
    """Text from a hypervisor or library, made fit to keep."""
    return _UNSTORABLE.sub("?", " ".join(text.split()))[:length]


def suggestion(word: object, known: Iterable[str]) -> str:
    if not isinstance(word, str) or len(word) > limits.NAME_LENGTH:
        return ""
    by_case = {each.lower(): each for each in known}
    close = difflib.get_close_matches(word.lower(), by_case, n=1, cutoff=0.7)
    return f"; did you mean {by_case[close[0]]}?" if close else ""


def convert(raw: object, kind: type[T], where: str) -> T:
    """`raw` as a `kind`, with msgspec's complaint reworded to begin with the field."""
    try:
        return msgspec.convert(raw, kind)
    except msgspec.ValidationError as error:
        message = str(error)
    except (UnicodeError, RecursionError, OverflowError):
        raise BadInput(f"{where}: holds text or numbers that cannot be stored") from None
    nested = _AT.search(message)
    if nested:
        message = message[: nested.start()]
        where = ".".join(filter(None, (where, nested[1]))).replace(".[", "[")
    if unknown := _UNKNOWN.match(message):
        fields = () if nested else getattr(kind, "__struct_fields__", ())
        message = f"unknown field {quoted(unknown[1])}{suggestion(unknown[1], fields)}"
    elif missing := _MISSING.match(message):
        message = f"the field {missing[1]!r} is missing"
    elif long := _TOO_LONG.match(message):
        message = f"the limit is {long[2]}{_UNITS[long[1]]}"
    else:
        message = storable(message[0].lower() + message[1:], 200).replace("`", "")
    raise BadInput(f"{where}: {message}")


def name(value: object, where: str, length: int = limits.NAME_LENGTH) -> str:
    if not isinstance(value, str):
        raise BadInput(f"{where}: expected text, got {quoted(value)}")
    if not value.strip():
        raise BadInput(f"{where}: must not be empty")
    if len(value) > length:
        raise BadInput(f"{where}: is {len(value)} characters long; the limit is {length}")
    if _UNSTORABLE.search(value):
        raise BadInput(f"{where}: holds a NUL or a byte that is not text")
    return value


def whole(value: object, where: str, least: int = 1, most: int = limits.AMOUNT) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or not least <= value <= most:
        raise BadInput(
            f"{where}: expected a whole number from {least} to {most}, got {quoted(value)}"
        )
    return value


def seconds(value: object, where: str, zero: bool = False, most: int = limits.SECONDS) -> float:
    if (
        not isinstance(value, int | float)
        or isinstance(value, bool)
        or not 0 <= value <= most
        or (value == 0 and not zero)
    ):
        given = quoted(value)
        if isinstance(value, int | float) and most < value < 10**12:
            given = span(value)
        raise BadInput(
            f"{where}: expected a time {'from' if zero else 'above'} 0 and at most "
            f"{span(most)} ({most} seconds), got {given}"
        )
    return float(value)


def mapping(value: object, where: str, most: int) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise BadInput(f"{where}: expected a mapping, got {quoted(value)}")
    at_most(len(value), where, most)
    return value


def at_most(size: int, where: str, most: int) -> None:
    if size > most:
        raise BadInput(f"{where}: has {size} entries; the limit is {most}")


@functools.cache
def _standard_classes() -> frozenset[str]:
    import os_resource_classes

    return frozenset(os_resource_classes.STANDARDS)


@functools.cache
def _standard_traits() -> frozenset[str]:
    import os_traits

    return frozenset(os_traits.get_traits())


def _is_custom(value: object) -> bool:
    return isinstance(value, str) and len(value) <= 255 and bool(_CUSTOM.match(value))


class _PossibleNames:
    """Every name that a later release of os-traits or os-resource-classes might define."""

    def __contains__(self, value: object) -> bool:
        return isinstance(value, str) and bool(_STANDARD.match(value)) and not _is_standard(value)


POSSIBLE_NAMES: Container[str] = _PossibleNames()


def _is_standard(value: str) -> bool:
    return value in _standard_classes() or value in _standard_traits()


def newer(names: Iterable[str]) -> set[str]:
    """Those that look like standard classes or traits, but that our libraries do not have."""
    rest = set(names) - _standard_classes()
    if any(not _is_custom(each) for each in rest):  # os-traits is slow to import.
        rest -= _standard_traits()
    return {each for each in rest if each in POSSIBLE_NAMES}


def declared(names: list[str], where: str) -> set[str]:
    """Check a file's `newer_names`. Our libraries may have caught up with some of them."""
    at_most(len(names), where, limits.TRAITS)
    if bad := [each for each in names if not _STANDARD.match(each)]:
        raise BadInput(f"{where}: expected a name such as HW_NEW_THING, got {quoted(bad[0])}")
    return newer(names)


def _is_among(value: object, *known: Container[str]) -> bool:
    return _is_custom(value) or (isinstance(value, str) and any(value in each for each in known))


def resource_class(value: Any, where: str, newer: Container[str] = ()) -> str:
    if _is_among(value, _standard_classes(), newer):
        return value
    hint = suggestion(value, _standard_classes()) or _CUSTOM_HINT
    raise BadInput(f"{where}: unknown resource class {quoted(value)}{hint}")


def trait(value: Any, where: str, newer: Container[str] = ()) -> str:
    if _is_among(value, _standard_traits(), newer):
        return value
    hint = suggestion(value, _standard_traits()) or _CUSTOM_HINT
    raise BadInput(f"{where}: unknown trait {quoted(value)}{hint}")
