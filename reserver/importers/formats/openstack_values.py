"""Reads a list or properties from a table cell, in each form that the openstack client prints."""

import re
from collections.abc import Iterator

from reserver.importers.formats.tables import Row
from reserver.model import validation

# CSV holds Python's repr, with a u before each string if the client ran on Python 2.
_TEXT = r"""u?('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_ITEM = re.compile(rf"\s*{_TEXT}\s*(?:,|\Z)", re.DOTALL)
_PAIR = re.compile(rf"\s*{_TEXT}\s*:\s*{_TEXT}\s*(?:,|\Z)", re.DOTALL)
# A drawn table holds key='value', with nothing escaped.
_SETTING = re.compile(r"\s*([^=,']{1,255})=(?:'(.{0,255}?)')?(?:,(?=\s*[^=,']{1,255}=)|\Z)", re.S)


def names(row: Row, column: int) -> list[str]:
    cell = row.cells[column]
    if isinstance(cell, str) and cell.startswith("[") and cell.endswith("]"):
        cell = [match[1][1:-1] for match in _scan(_ITEM, cell[1:-1], row, column)]
    elif not isinstance(cell, list):
        cell = [each.strip() for each in str(cell).split(",") if each.strip()]
    return [validation.name(each, row.where(column)) for each in cell]


def properties(row: Row, column: int | None) -> dict[str, str]:
    if column is None:
        return {}
    if isinstance(cell := row.cells[column], dict):
        return {name: "" if value is None else str(value) for name, value in cell.items()}
    if (text := str(cell)).startswith("{") and text.endswith("}"):
        return {m[1][1:-1]: m[2][1:-1] for m in _scan(_PAIR, text[1:-1], row, column)}
    return {m[1]: m[2] or "" for m in _scan(_SETTING, text, row, column)}


def _scan(pattern: re.Pattern[str], text: str, row: Row, column: int) -> Iterator[re.Match[str]]:
    at, text = 0, text.strip()
    while match := pattern.match(text, at):
        yield match
        at = match.end()
    if rest := text[at:]:
        raise row.error(column, f"cannot read {validation.quoted(rest)}; save it with -f json")
