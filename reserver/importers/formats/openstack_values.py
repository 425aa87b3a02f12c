"""Lists and properties in one cell, in each of the ways that the openstack client prints them."""

import re
from typing import Any

from reserver.importers.formats.tables import Row, Table
from reserver.model import validation

# CSV has Python's repr, with a u before each text if the client ran on Python 2.
_TEXT = r"""u?('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_ITEM = re.compile(rf"\s*{_TEXT}\s*(?:,|\Z)", re.DOTALL)
_PAIR = re.compile(rf"\s*{_TEXT}\s*:\s*{_TEXT}\s*(?:,|\Z)", re.DOTALL)
# The table has key='value', with nothing escaped.
_SETTING = re.compile(r"\s*([^=,']{1,255})=(?:'(.{0,255}?)')?(?:,(?=\s*[^=,']{1,255}=)|\Z)", re.S)


def items(table: Table, row: Row, column: int) -> list[str]:
    cell = row.cells[column]
    if isinstance(cell, str) and cell.startswith("[") and cell.endswith("]"):
        cell = [match[1][1:-1] for match in _all(_ITEM, cell[1:-1], table, row, column)]
    elif not isinstance(cell, list):
        cell = [each.strip() for each in str(cell).split(",") if each.strip()]
    return [validation.name(each, table.where(row, column)) for each in cell]


def properties(table: Table, row: Row, column: int | None) -> dict[str, str]:
    if column is None:
        return {}
    cell: Any = row.cells[column]
    if isinstance(cell, dict):
        return {name: "" if value is None else str(value) for name, value in cell.items()}
    cell = str(cell)
    if cell.startswith("{") and cell.endswith("}"):
        return {m[1][1:-1]: m[2][1:-1] for m in _all(_PAIR, cell[1:-1], table, row, column)}
    return {m[1]: m[2] or "" for m in _all(_SETTING, cell, table, row, column)}


def _all(
    pattern: re.Pattern[str], text: str, table: Table, row: Row, column: int
) -> list[re.Match[str]]:
    matches, at, text = [], 0, text.strip()
    while at < len(text):
        if not (match := pattern.match(text, at)):
            problem = f"cannot read {validation.quoted(text[at:])}; save the list with -f json"
            table.refuse(row, column, problem)
        matches.append(match)
        at = match.end()
    return matches
