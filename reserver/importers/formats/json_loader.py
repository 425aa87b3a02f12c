"""Loads JSON, and refuses duplicate keys, NaN and deep nesting."""

import collections
import json
from typing import Any, NoReturn

from reserver.errors import BadInput
from reserver.importers.formats.text import TOO_DEEP, found_at
from reserver.model import limits, validation


def load(text: str) -> Any:
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text else ""
        problem = f"{error.msg.removesuffix(' at')} {found_at(text, error.pos)}"
        raise BadInput(f"{line}column {error.colno}: not valid JSON: {problem}") from None
    except RecursionError:
        raise BadInput(TOO_DEEP) from None
    except ValueError:
        raise BadInput("holds a number with too many digits") from None
    if text.count("{") + text.count("[") > limits.NESTING:
        _check_depth(value)
    return value


def _check_depth(value: Any) -> None:
    """The decoder has no hook for lists, so it cannot count the depth itself."""
    level = [[value]]
    for _ in range(limits.NESTING + 1):
        contents = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for each in contents for child in each if type(child) in (dict, list)]
    if level:
        raise BadInput(TOO_DEEP)


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        [(key, _)] = collections.Counter(key for key, _ in pairs).most_common(1)
        # The decoder gives a hook no position, so the object is identified by its name.
        within = f" in {validation.quoted(mapping['name'])}" if "name" in mapping else ""
        raise BadInput(f"duplicate key {validation.quoted(key)}{within}")
    return mapping


def _refuse_constant(word: str) -> NoReturn:
    raise BadInput(f"not valid JSON: {word} is not a number")


_DECODER = json.JSONDecoder(object_pairs_hook=_mapping, parse_constant=_refuse_constant)
