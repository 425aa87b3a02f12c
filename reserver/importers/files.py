"""Fleet, flavor and request files. Each error begins with the file's name; `-` is stdin."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from reserver.errors import BadInput
from reserver.importers.formats import json_loader
from reserver.importers.formats.text import Source, label, read_text
from reserver.model import limits, validation
from reserver.model.specs.flavor import parse_flavors
from reserver.model.specs.host import parse_fleet
from reserver.model.specs.request import parse_request

# YAML may open with a brace too, but then its first key has no quotes.
_JSON = re.compile(r'[\[\s]*\{\s*["}/]|\s*\[\s*[\[\]"]')


def read_fleet(path: Source) -> dict[str, Any]:
    """The content of a fleet file, checked."""
    with prefix_errors(label(path)):
        fleet = _read_mapping(path, limits.FILE_BYTES, "hosts")
        parse_fleet(fleet)
    return fleet


def read_flavors(path: Source) -> dict[str, Any]:
    """The content of a flavor file, checked."""
    with prefix_errors(label(path)):
        flavors = _read_mapping(path, limits.FILE_BYTES, "flavors")
        parse_flavors(flavors)
    return flavors


def read_request(path: Source) -> dict[str, Any]:
    """The fields of a request file. The caller may add to them, and so is the one to check them."""
    with prefix_errors(label(path)):
        return _read_mapping(path, limits.REQUEST_BYTES, "resources")


def read_requests(path: Source) -> list[dict[str, Any]]:
    """The requests of a JSON Lines file, each checked."""
    requests = []
    with prefix_errors(label(path)):
        for number, line in enumerate(read_text(path, limits.FILE_BYTES).split("\n"), 1):
            # Files joined end to end leave their byte-order marks inside.
            if line := line.lstrip("\ufeff").strip():
                with prefix_errors(f"line {number}"):
                    requests.append(_request_line(line))
        if not requests:
            raise BadInput("is empty")
    return requests


@contextlib.contextmanager
def prefix_errors(where: str) -> Iterator[None]:
    """Say where the bad input is."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{where}: {error}") from None


def _read_mapping(path: Source, most_bytes: int, example: str) -> dict[str, Any]:
    return mapping(load(read_text(path, most_bytes), most_bytes), example)


def mapping(content: object, example: str) -> dict[str, Any]:
    if content is None:
        raise BadInput("is empty")
    if not isinstance(content, dict):
        raise BadInput(
            f"expected a YAML or JSON mapping with a field such as {example!r}, "
            f"got {validation.quoted(content)}"
        )
    return content


def load(text: str, most_bytes: int) -> Any:
    """JSON or YAML, whichever it is."""
    if not _JSON.match(text):
        from reserver.importers.formats import yaml_loader

        return yaml_loader.load(text, most_bytes)
    try:
        return json_loader.load(text)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise BadInput(f"{where}: {json_loader.complaint(error)}") from None


def _request_line(line: str) -> dict[str, Any]:
    if len(line) > limits.REQUEST_BYTES:
        raise BadInput(f"is longer than the limit of {limits.REQUEST_BYTES // 2**20} MiB")
    if not line.startswith("{") or line == "{":
        raise BadInput("expected JSON Lines: one whole request, as {...}, on each line")
    try:
        request = json_loader.load(line)
    except json.JSONDecodeError as error:
        raise BadInput(f"column {error.colno}: {json_loader.complaint(error)}") from None
    parse_request(request)
    return request
