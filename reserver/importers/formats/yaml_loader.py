"""Loads YAML. PyYAML's defaults would read `010` as 8, and would let a duplicate key win."""

import gc
import itertools
import re
from typing import Any, NoReturn

import yaml

from reserver.errors import BadInput
from reserver.importers.formats.text import TOO_DEEP, found_at
from reserver.model import limits
from reserver.model.validation import quoted

# Unquoted values of these fields are text, whatever they look like. So are keys, list items
# and the values of `tags`.
TEXT_FIELDS = {"name", "key", "project", "image", "flavor", "host", "cell", "zone", "rack"}
TEXT_FIELDS |= {"aggregate", "user_data", "Name", "Hypervisor Hostname", "Availability Zone"}
# Aliases may make a file this many times larger, which lets every host share one template.
ALIAS_GROWTH = 500

_BaseLoader: Any = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_ALLOWED_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "map", "seq")}
_TAG_HINT = "put text that starts with ! in quotes"  # A forbidden trait is written !TRAIT.
_NULLS = {"", "~", "null", "Null", "NULL"}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = re.compile(r"[-+]?[0-9](_?[0-9]){0,100}")
_DECIMAL = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


def load(text: str, max_bytes: int) -> Any:
    gc.disable()  # Scanning PyYAML's nodes for garbage would more than double the time.
    try:
        max_size = min(max_bytes, ALIAS_GROWTH * len(text))
        loader = _AliasLoader(text, max_size) if re.search("[&*!]", text) else _Loader(text)
        return loader.only_document()
    except yaml.MarkedYAMLError as error:
        mark: Any = error.problem_mark
        problem = " ".join(filter(None, (error.problem, error.context, found_at(text, mark.index))))
        hint = f"; {_TAG_HINT}" if "a tag" in problem else ""
        hint += "; check the file's no-break spaces" if "\xa0" in text else ""
        raise BadInput(f"line {mark.line + 1}: not valid YAML: {problem}{hint}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, max(text.find(chr(error.character)), 0)) + 1
        raise BadInput(f"line {line}: holds the character U+{error.character:04X}") from None
    except UnicodeError:
        raise BadInput("not valid YAML: holds an escape that is not a character") from None
    finally:
        gc.enable()


class _Loader(_BaseLoader):
    """Limits the depth, and gives an unquoted value a type according to its field."""

    depth = 0

    def only_document(self) -> Any:
        document = None
        while self.check_node():
            if (value := self.construct_document(node := self.get_node())) is not None:
                if document is not None:
                    _fail(node, "this is in a second YAML document; a file may hold only one")
                document = value
        return document

    def descend_resolver(self, parent: Any, index: Any) -> None:
        self.depth += 1

    def ascend_resolver(self) -> None:
        self.depth -= 1

    def resolve(self, kind: type, value: Any, implicit: Any) -> None:
        """Unlike PyYAML, guess no type: a node has a tag only if the file gives it one."""
        if self.depth > limits.NESTING and kind is not yaml.ScalarNode:
            raise BadInput(TOO_DEEP)

    def construct_scalar(self, node: Any) -> str | None:
        return None if _unquoted(node) in _NULLS else node.value

    def construct_sequence(self, node: Any, deep: bool = False) -> list[Any]:
        # [in:A,B] would be "in:A" and "B", which requires both traits where either was meant.
        if node.flow_style and any((_unquoted(e) or "").startswith("in:") for e in node.value):
            _fail(node, "inside [ ], put a list of traits in quotes, as in 'in:A,B'")
        return super().construct_sequence(node)

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[str, Any]:
        own, inherited = {}, None
        for key, value in node.value:
            if not isinstance(name := key.value, str):
                _fail(key, f"a key must be text, not a {key.id}")
            if name in own:
                _fail(key, f"duplicate key {quoted(name)}")
            # {ttl: 1,5} would be a ttl of 1 and an empty field named 5.
            if (text := _unquoted(value)) == "" and node.flow_style:
                _fail(key, f"{quoted(name)} has no value; inside {{ }} write key: value")
            is_typed = text is not None and name not in TEXT_FIELDS
            own[name] = _typed(value.value) if is_typed else self.construct_object(value)
            if name == "tags" and isinstance(value, yaml.MappingNode):
                written = ((k.value, v) for k, v in value.value if isinstance(v, yaml.ScalarNode))
                own[name] = own[name] | {tag: each.value for tag, each in written}
            if name == "<<" and _unquoted(key):
                inherited = own[name] if isinstance(own[name], list) else [own[name]]
                if not all(isinstance(each, dict) for each in inherited):
                    _fail(key, "<< takes a mapping or a list of mappings")
        if inherited is None:
            return own
        del own["<<"]
        return {k: v for each in (*reversed(inherited), own) for k, v in each.items()}


class _AliasLoader(_Loader, yaml.composer.Composer):
    """Checks aliases and tags too. That takes the hooks of PyYAML's slower, Python composer."""

    check_node, get_node = yaml.composer.Composer.check_node, yaml.composer.Composer.get_node

    def __init__(self, text: str, max_size: int) -> None:
        _BaseLoader.__init__(self, text)
        self.max_size, self.size = max_size, 0  # in characters, with the aliases written out
        self.anchored: dict[str, Any] = {}
        self.measured: dict[Any, tuple[int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            return self._follow_alias(self.get_event())
        if event.tag and event.tag not in _ALLOWED_TAGS:
            _fail(event, f"{quoted(event.tag)} is a YAML tag; {_TAG_HINT}")
        if isinstance(event, yaml.ScalarEvent):
            self.size += 1 + len(event.value)
            node: Any = self.compose_scalar_node(None)
        else:
            self.size += 1
            self.anchors = {}  # YAML lets an anchor be defined again, but PyYAML would not.
            self.anchored.pop(event.anchor, None)
            event.tag = None  # This makes PyYAML call `resolve`, which checks the depth.
            node = super().compose_node(parent, index)
        self.anchored[event.anchor] = node
        return node

    def _follow_alias(self, event: Any) -> Any:
        if (node := self.anchored.get(event.anchor)) is None:
            _fail(event, f"no anchor {quoted(event.anchor)} is complete before this alias")
        size, height = self._size_and_height(node)
        self.size += size
        if self.size > self.max_size:
            _fail(event, f"the aliases expand to more than {self.max_size} characters")
        if self.depth + height > limits.NESTING:
            _fail(event, TOO_DEEP)
        return node

    def _size_and_height(self, node: Any) -> tuple[int, int]:
        if node.id == "scalar":
            return 1 + len(node.value), 0
        if node not in self.measured:
            children = node.value if node.id == "sequence" else itertools.chain(*node.value)
            sizes, heights = zip((0, 0), *map(self._size_and_height, children), strict=True)
            self.measured[node] = 1 + sum(sizes), 1 + max(heights)
        return self.measured[node]


def _unquoted(node: Any) -> str | None:
    return node.value if node.id == "scalar" and not (node.style or node.tag) else None


def _typed(text: str) -> Any:
    if _INTEGER.fullmatch(text):
        return int(text)
    if _DECIMAL.fullmatch(text):
        return float(text)
    return None if text in _NULLS else _BOOLEANS.get(text.lower(), text)


def _fail(at: Any, problem: str) -> NoReturn:
    raise BadInput(f"line {at.start_mark.line + 1}: {problem}")
