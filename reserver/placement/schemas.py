"""The JSON schemas of the API's input. Each function takes the call's microversion."""

from typing import Any

from reserver.model import limits

Schema = dict[str, Any]

_NAME = "^[A-Z0-9_]+$"
_UUID_KEY = "^[0-9a-fA-F-]{36}\\Z"  # "$" would let a line end follow
_SINGLE_PRECISION_MAX = 3.40282e38

INTEGER: Schema = {"type": "integer"}
STRING: Schema = {"type": "string"}
UUID: Schema = {"type": "string", "format": "uuid"}
_STORABLE: Schema = {"type": "string", "pattern": "^[^\\x00]*$"}
_ID = _STORABLE | {"minLength": 1, "maxLength": 255}
_GENERATION = {"resource_provider_generation": INTEGER}


def fields(required: Schema, optional: Schema | None = None) -> Schema:
    properties = required | (optional or {})
    closed = {"required": list(required), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def since(first: int, version: int, **properties: Schema) -> Schema:
    return properties if version >= first else {}


def _mapping(key: str, value: Schema, least: int) -> Schema:
    closed = {"minProperties": least, "additionalProperties": False}
    return {"type": "object", "patternProperties": {key: value}, **closed}


def _amount(least: int) -> Schema:
    return {"type": "integer", "minimum": least, "maximum": limits.AMOUNT}


def custom_name(version: int) -> Schema:
    return {"type": "string", "pattern": "^CUSTOM_[A-Z0-9_]+\\Z", "maxLength": 255}


def resource_class(version: int) -> Schema:
    return fields({"name": custom_name(version)})


def new_provider(version: int) -> Schema:
    schema = provider(version)
    schema["properties"]["uuid"] = UUID
    return schema


def provider(version: int) -> Schema:
    parent = since(14, version, parent_provider_uuid={"anyOf": [UUID, {"type": "null"}]})
    return fields({"name": _STORABLE | {"maxLength": 200}}, parent)


def provider_query(version: int) -> Schema:
    later = since(3, version, member_of=STRING) | since(4, version, resources=STRING)
    later |= since(14, version, in_tree=UUID) | since(18, version, required=STRING)
    return fields({}, {"name": STRING, "uuid": UUID} | later)


def candidate_query(version: int) -> Schema:
    whole = since(16, version, limit=STRING | {"pattern": "^[1-9][0-9]*$"})
    if version < 25:
        later = since(17, version, required=STRING) | since(21, version, member_of=STRING)
        return fields({"resources": STRING}, whole | later)
    whole["group_policy"] = {"enum": ["none", "isolate"]}
    whole |= since(35, version, root_required=STRING) | since(36, version, same_subtree=STRING)
    suffix = "[a-zA-Z0-9_-]{1,64}" if version >= 33 else "[1-9][0-9]*"
    keys = ("resources", "required", "member_of", *since(31, version, in_tree=STRING))
    grouped = {f"^{key}({suffix})?$": STRING for key in keys}
    # Errors quote those patterns, as Placement's do. But their "$" lets a line end follow.
    one_line = {"not": {"pattern": "\n"}}
    return fields({}, whole) | {"patternProperties": grouped, "propertyNames": one_line}


def _inventory(required: Schema) -> Schema:
    units = dict.fromkeys(("min_unit", "max_unit", "step_size"), _amount(1))
    ratio = {"type": "number", "maximum": _SINGLE_PRECISION_MAX}
    optional = {"reserved": _amount(0), "allocation_ratio": ratio} | units | _GENERATION
    return fields({"total": _amount(1)} | required, optional)


def new_inventory(version: int) -> Schema:
    return _inventory({"resource_class": {"type": "string", "pattern": _NAME}})


def inventory(version: int) -> Schema:
    return _inventory(_GENERATION)


def inventories(version: int) -> Schema:
    # A key that is no class's name passes here, and is refused as an unknown class.
    by_class = {"type": "object", "patternProperties": {"": _inventory({})}}
    return fields(_GENERATION | {"inventories": by_class})


def aggregates(version: int) -> Schema:
    uuids = {"type": "array", "items": UUID, "uniqueItems": True}
    return fields({"aggregates": uuids} | _GENERATION) if version >= 19 else uuids


def provider_traits(version: int) -> Schema:
    return fields({"traits": {"type": "array", "items": _ID}} | _GENERATION)


def trait_query(version: int) -> Schema:
    return fields({}, {"name": STRING, "associated": STRING})


def usage_query(version: int) -> Schema:
    kind = since(38, version, consumer_type=_ID | {"pattern": f"{_NAME}|^all|^unknown$"})
    return fields({"project_id": _ID}, {"user_id": _ID} | kind)


def _consumer(version: int, may_be_empty: bool) -> Schema:
    resources = {"resources": _mapping(_NAME, {"type": "integer", "minimum": 1}, least=1)}
    if version >= 12:
        held = _mapping(
            _UUID_KEY, fields(resources, {"generation": INTEGER}), int(not may_be_empty)
        )
    else:
        entry = fields({"resource_provider": fields({"uuid": UUID})} | resources)
        held = {"type": "array", "minItems": 1, "items": entry}
    required = {"allocations": held} | since(8, version, project_id=_ID, user_id=_ID)
    required |= since(28, version, consumer_generation={"type": ["integer", "null"]})
    required |= since(38, version, consumer_type=_ID | {"pattern": _NAME})
    uuids = {"[a-zA-Z0-9_-]": {"type": "array", "minItems": 1, "items": UUID}}
    mappings = {"type": "object", "minProperties": 1, "patternProperties": uuids}
    return fields(required, since(34, version, mappings=mappings))


def allocation(version: int) -> Schema:
    return _consumer(version, may_be_empty=version >= 28)


def allocations(version: int) -> Schema:
    return _mapping(_UUID_KEY, _consumer(version, may_be_empty=True), least=1)


def reshape(version: int) -> Schema:
    new = _mapping(_UUID_KEY, inventories(version), least=1)
    return fields({"inventories": new, "allocations": allocations(version) | {"minProperties": 0}})
