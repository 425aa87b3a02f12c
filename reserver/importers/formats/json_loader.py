"""JSON with no duplicate keys and a bounded depth."""

import json
from typing import Any, NoReturn

from reserver.errors import BadInput
from reserver.model import limits, validation

_TOO_DEEP = f"is nested more than {limits.NESTING} levels deep"


def load(text: str) -> Any:
    """Raises JSONDecodeError for broken syntax, which the caller places in its file."""
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError:
        raise
    except RecursionError:
        raise BadInput(_TOO_DEEP) from None
    except ValueError:
        raise BadInput("holds a number with too many digits") from None
    if text.count("{") + text.count("[") > limits.NESTING:
        _check_depth(value)
    return value


def complaint(error: json.JSONDecodeError) -> str:
    """What is wrong, in the words of someone who typed the file."""
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :].lstrip()
    if not after:
        cause = "it ends too early"
    elif after.startswith(("//", "/*", "#")):
        cause = "comments are not allowed"
    elif after.startswith(("]", "}")) and before.endswith(","):
        cause = f"a comma is not allowed before {after[0]}"
    elif after.startswith(("'", "\u201c", "\u201d")):
        cause = 'text needs straight double quotes (")'
    elif after[0] > "~":
        cause = f"the character U+{ord(after[0]):04X} is not allowed here"
    else:
        cause = error.msg[0].lower() + error.msg[1:].removesuffix(" at").removesuffix(" starting")
    return f"not valid JSON: {cause}"


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                # The decoder tells a hook no position, so point at the object by its name.
                within = f" in {validation.quoted(mapping['name'])}" if "name" in mapping else ""
                raise BadInput(f"duplicate key {validation.quoted(key)}{within}")
            seen.add(key)
    return mapping


def _not_a_number(word: str) -> NoReturn:
    raise BadInput(f"not valid JSON: {word} is not a number")


def _check_depth(value: Any) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(limits.NESTING):
        level = [
            child
            for each in level
            for child in (each.values() if type(each) is dict else each)
            if type(child) is dict or type(child) is list
        ]
    if level:
        raise BadInput(_TOO_DEEP)


_DECODER = json.JSONDecoder(object_pairs_hook=_mapping, parse_constant=_not_a_number)
