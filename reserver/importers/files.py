"""Reads Reserver's own fleet and request files. Each error begins with the file's name."""

import re
from typing import Any

from reserver.errors import BadInput
from reserver.importers.formats import json_loader
from reserver.importers.formats.text import FilePath, decode, label, prefix_errors, read_bytes
from reserver.model import limits, validation
from reserver.model.specs.host import parse_fleet
from reserver.model.specs.request import parse_request
from reserver.model.specs.seed import check_ssh_key, check_user_data

# YAML may open with a brace too, but then its first key has no quotes.
_JSON = re.compile(r'[\[\s]*\{\s*["}/]|\s*\[\s*[\[\]"]')


def read_fleet(path: FilePath) -> dict[str, Any]:
    with prefix_errors(label(path)):
        parse_fleet(fleet := as_mapping(_read(path, limits.FILE_BYTES), "hosts"))
    return fleet


def read_request(path: FilePath) -> dict[str, Any]:
    """The fields are not validated here, because the caller may still add to them."""
    with prefix_errors(label(path)):
        return as_mapping(_read(path, limits.REQUEST_BYTES), "resources")


def read_requests(path: FilePath) -> list[dict[str, Any]]:
    """Read and validate a JSON Lines file."""
    requests = []
    with prefix_errors(label(path)):
        for number, line in enumerate(decode(read_bytes(path, limits.FILE_BYTES)).split("\n"), 1):
            # Files that were joined end to end still have their byte-order marks.
            if line := line.lstrip("\ufeff").strip():
                with prefix_errors(f"line {number}"):
                    requests.append(_request_line(line))
        if not requests:
            raise BadInput("is empty")
    return requests


def read_ssh_keys(path: FilePath) -> list[str]:
    """A .pub file, or any list with a key on each line."""
    with prefix_errors(label(path)):
        text = decode(read_bytes(path, limits.REQUEST_BYTES))
        lines = ((n, line.lstrip("\ufeff").strip()) for n, line in enumerate(text.split("\n"), 1))
        keys = {number: line for number, line in lines if line and not line.startswith("#")}
        if not keys:
            raise BadInput("has no key")
        for number, key in keys.items():
            check_ssh_key(key, f"line {number}")
    return list(keys.values())


def read_user_data(path: FilePath) -> str:
    with prefix_errors(label(path)):
        check_user_data(text := decode(read_bytes(path, limits.REQUEST_BYTES)), "user data")
    return text


def as_mapping(content: object, example_field: str) -> dict[str, Any]:
    if content is None:
        raise BadInput("is empty")
    if not isinstance(content, dict):
        expected = f"a YAML or JSON mapping with a field such as {example_field!r}"
        raise BadInput(f"expected {expected}, got {validation.quoted(content)}")
    return content


def load_json_or_yaml(text: str, max_bytes: int) -> Any:
    if _JSON.match(text):
        return json_loader.load(text)
    from reserver.importers.formats import yaml_loader  # PyYAML is slow to import.

    return yaml_loader.load(text, max_bytes)


def _read(path: FilePath, max_bytes: int) -> Any:
    return load_json_or_yaml(decode(read_bytes(path, max_bytes)), max_bytes)


def _request_line(line: str) -> dict[str, Any]:
    if len(line) > limits.REQUEST_BYTES:
        raise BadInput(f"is longer than the limit of {limits.REQUEST_BYTES // 2**20} MiB")
    if not line.startswith("{") or line == "{":
        raise BadInput("expected JSON Lines: one whole request, as {...}, on each line")
    parse_request(request := json_loader.load(line))
    return request
