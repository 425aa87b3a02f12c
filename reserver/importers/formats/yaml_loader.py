"""YAML without its traps.

PyYAML parses, and the values are built here from its events. Its own builder would read `010` as
8 and `no` as false, let a duplicate key win, and recurse in C without a bound.
"""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import yaml

from reserver.errors import BadInput
from reserver.model import limits, validation

# Unquoted values of these fields are text, whatever they look like. So are keys and list items.
TEXT_FIELDS = frozenset(
    {"name", "key", "project", "image", "flavor", "host", "cell", "zone", "rack", "aggregate"}
    | {"Name", "Hypervisor Hostname", "Availability Zone"}  # in the openstack client's lists
)
# Aliases may make a file this many times larger: ample for a template shared by every host.
ALIAS_GROWTH = 500

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WHOLE = re.compile(r"[-+]?[0-9](_?[0-9]){0,100}")
_DECIMAL = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_HARMLESS_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "map", "seq")}


class _Bare(str):
    """An unquoted scalar. What it means depends on where it is used."""


class _Anchored(NamedTuple):
    value: Any
    size: int
    height: int


def load(text: str, most_bytes: int) -> Any:
    most = min(most_bytes, ALIAS_GROWTH * len(text))
    try:
        return _Builder(yaml.parse(text, Loader=_LOADER), most).document()
    except yaml.MarkedYAMLError as error:
        raise BadInput(_complaint(error, text)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, max(text.find(chr(error.character)), 0)) + 1
        raise BadInput(f"line {line}: holds the character U+{error.character:04X}") from None
    except UnicodeError:
        raise BadInput("not valid YAML: holds an escape that is not a character") from None


@dataclasses.dataclass
class _Builder:
    events: Iterator[Any]
    most: int
    size: int = 0  # characters so far, with the aliases written out
    deepest: int = 0
    anchors: dict[str, _Anchored] = dataclasses.field(default_factory=dict)

    def document(self) -> Any:
        found = None
        for event in self.events:
            if isinstance(event, yaml.DocumentStartEvent):
                value = _resolved(self._node(next(self.events), 0), text=True)
                if value is not None and found is not None:
                    _refuse(event, "a second YAML document starts here; a file holds one")
                found = found if value is None else value
        return found

    def _node(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, depth)
        if event.tag and event.tag not in _HARMLESS_TAGS:
            tag = validation.quoted(event.tag)
            _refuse(event, f"{tag} is a YAML tag; put text that starts with ! in quotes")
        if not event.anchor:
            return self._value(event, depth)
        size, deepest, self.deepest = self.size, self.deepest, depth
        self.anchors.pop(event.anchor, None)
        value = self._value(event, depth)
        self.anchors[event.anchor] = _Anchored(value, self.size - size, self.deepest - depth)
        self.deepest = max(deepest, self.deepest)
        return value

    def _alias(self, event: Any, depth: int) -> Any:
        anchored = self.anchors.get(event.anchor)
        if anchored is None:
            _refuse(
                event, f"no anchor {validation.quoted(event.anchor)} is complete before its alias"
            )
        self.size += anchored.size
        if self.size > self.most:
            _refuse(event, f"the aliases expand to more than {self.most} characters")
        self._reach(event, depth + anchored.height)
        return anchored.value

    def _value(self, event: Any, depth: int) -> Any:
        self.size += 1
        if isinstance(event, yaml.ScalarEvent):
            self.size += len(event.value)
            return event.value if event.style or event.tag else _Bare(event.value)
        self._reach(event, depth + 1)
        if isinstance(event, yaml.SequenceStartEvent):
            return self._list(bool(event.flow_style), depth + 1)
        return self._mapping(event.flow_style, depth + 1)

    def _reach(self, event: Any, depth: int) -> None:
        if depth > limits.NESTING:
            _refuse(event, f"is nested more than {limits.NESTING} levels deep")
        self.deepest = max(self.deepest, depth)

    def _list(self, inline: bool, depth: int) -> list[Any]:
        items = []
        while not isinstance(event := next(self.events), yaml.SequenceEndEvent):
            item = self._node(event, depth)
            # [in:A,B] would be "in:A" and "B": both required, where either was meant.
            if inline and type(item) is _Bare and item.startswith("in:"):
                _refuse(event, "inside [ ], put a list of traits in quotes, as in 'in:A,B'")
            items.append(_resolved(item, text=True))
        return items

    def _mapping(self, inline: bool, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merges = False
        while not isinstance(event := next(self.events), yaml.MappingEndEvent):
            key = self._node(event, depth)
            if not isinstance(key, str):
                _refuse(event, f"a key must be text, not {validation.quoted(key)}")
            if key in own:
                _refuse(event, f"duplicate key {validation.quoted(key)}")
            value = self._node(next(self.events), depth)
            # {ttl: 1,5} would be a ttl of 1 and an empty field named 5.
            if inline and type(value) is _Bare and not value:
                _refuse(
                    event, f"{validation.quoted(key)} has no value; inside {{ }} write key: value"
                )
            if key == "<<" and type(key) is _Bare:
                merges = True
                value = value if isinstance(value, list) else [value]
                if not all(isinstance(each, dict) for each in value):
                    _refuse(event, "<< takes a mapping or a list of mappings")
            own[str(key)] = _resolved(value, text=key in TEXT_FIELDS)
        if not merges:
            return own
        merged: dict[str, Any] = {}
        for each in reversed(own.pop("<<")):
            merged |= each
        return merged | own


def _resolved(value: Any, *, text: bool) -> Any:
    if type(value) is not _Bare:
        return value
    if value in _NULLS:
        return None
    if text:
        return str(value)
    if _WHOLE.fullmatch(value):
        return int(value)
    if _DECIMAL.fullmatch(value):
        return float(value)
    return _TRUTHS.get(value.lower(), str(value))


def _refuse(event: Any, problem: str) -> NoReturn:
    raise BadInput(f"line {event.start_mark.line + 1}: {problem}")


def _complaint(error: yaml.MarkedYAMLError, text: str) -> str:
    number = error.problem_mark.line + 1 if error.problem_mark else 1
    # The parser may notice a mistake one line late.
    before, line = ["", *text.split("\n", number), ""][number - 1 : number + 1]
    if "\t" in line[: len(line) - len(line.lstrip())]:
        problem = "indent with plain spaces, not tabs"
    elif "\xa0" in before + line:
        problem = "this line or the one before has a no-break space; use a plain one"
    elif line.startswith("```"):
        problem = "remove the lines of ``` around the content"
    elif re.search(r"[\s\[,]![A-Z]", line):
        problem = "put text that starts with ! in quotes"
    else:
        problem = " ".join(filter(None, (error.problem, error.context)))
    return f"line {number}: not valid YAML: {problem}"
