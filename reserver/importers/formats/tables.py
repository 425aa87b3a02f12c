"""Finds the header and rows in CSV, a table drawn in text, a list of records, or a worksheet."""

import csv
import dataclasses
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from reserver.errors import BadInput
from reserver.model import validation
from reserver.model.validation import quoted

IsHeader = Callable[[set[str]], bool]  # is given the keys of a row's cells

TOTAL = re.compile(r"(?i)(.{0,200} |sub-?)?totals?([ :(].*)?|(sum|summe|gesamt|average):?")
_HEADER_SEARCH_ROWS, _MAX_COLUMNS = 50, 1000
_BORDER = re.compile(r"\+([-=]+\+)+")
_INVISIBLE = re.compile("[\ufeff\u200b\u200e\u200f\u2060]")


class Row(NamedTuple):
    location: str  # such as "row 7"
    cells: list[Any]
    titles: list[str]

    def where(self, column: int) -> str:
        return f"{self.location}, column {quoted(self.titles[column])}"

    def error(self, column: int, problem: str) -> BadInput:
        return BadInput(f"{self.where(column)}: {problem}")

    def name(self, column: int | None) -> str:
        """Return the name in a cell, or "" if the cell is empty or the column is absent."""
        if column is None or (cell := self.cells[column]) == "":
            return ""
        if isinstance(cell, str) and re.fullmatch(r"#[A-Z/0]+[!?]|#N/A", cell):
            raise self.error(column, f"holds the spreadsheet error {cell}")
        return validation.name(str(cell) if type(cell) is int else cell, self.where(column))


@dataclasses.dataclass
class Table:
    titles: list[str]
    rows: list[Row]
    notes: list[str] = dataclasses.field(default_factory=list)
    used: set[int] = dataclasses.field(default_factory=set)
    # Where each trait stands that our libraries lack. Only the known hosts can vouch for it.
    newer_traits: dict[str, str] = dataclasses.field(default_factory=dict)

    def keys(self) -> set[str]:
        return set(map(key, self.titles))

    def column(self, *keys: str) -> int | None:
        """Find a column by the first of these keys that the table has, and mark it as used."""
        for wanted in keys:
            if found := [at for at, title in enumerate(self.titles) if key(title) == wanted]:
                return self.only_one(found)
        return None

    def required(self, title: str, *keys: str) -> int:
        if (column := self.column(key(title), *keys)) is None:
            raise BadInput(f"has no column {title!r}")
        return column

    def only_one(self, columns: Sequence[int]) -> int:
        if len(columns) > 1:
            both = " and ".join(quoted(self.titles[at]) for at in columns[:2])
            raise BadInput(f"the columns {both} give the same thing; remove one")
        self.used.add(columns[0])
        return columns[0]

    def rows_by_name(self, column: int) -> dict[str, Row]:
        rows: dict[str, Row] = {}
        for row in self.rows:
            if not (name := row.name(column)):
                raise row.error(column, "is empty")
            if rows.setdefault(name, row) is not row:
                raise row.error(column, f"{quoted(name)} is also in {rows[name].location}")
        return rows


def key(title: str) -> str:
    """Reduce a title to lower case, without spaces or punctuation."""
    return re.sub(r"[^\w%]|_", "", title.lower())


def from_text(text: str, is_header: IsHeader) -> Table | None:
    """Return None if no line near the top is a header."""
    lines = text.split("\n")
    for start, line in enumerate(lines[:_HEADER_SEARCH_ROWS]):
        if _BORDER.fullmatch(line.strip()):
            return from_cells(_drawn_rows(lines, start), is_header)
        for delimiter in (each for each in ",;\t" if each in line):
            if _is_header(_first_csv_row(lines[start : start + 9], delimiter), is_header):
                return from_cells(_csv_rows(lines, start, delimiter), is_header)
    return None


def from_records(records: list[Any], is_header: IsHeader) -> Table | None:
    if not all(isinstance(each, dict) for each in records):
        return None
    titles = list(dict.fromkeys(title for each in records for title in each))
    if not _is_header(titles, is_header):
        return None
    rows = ([_clean(each.get(title)) for title in titles] for each in records)
    return Table(titles, [Row(f"entry {n}", cells, titles) for n, cells in enumerate(rows, 1)])


def from_cells(numbered: Iterable[tuple[int, Sequence[Any]]], is_header: IsHeader) -> Table | None:
    rows = ((f"row {number}", list(map(_clean, cells))) for number, cells in numbered)
    top = itertools.islice(rows, _HEADER_SEARCH_ROWS)
    if not (header := next((cells for _, cells in top if _is_header(cells, is_header)), None)):
        return None
    table, width = Table([" ".join(str(cell).split()) for cell in header], []), len(header)
    first_with_width: dict[int, str] = {}
    for location, cells in rows:
        if not (given := [cell for cell in cells if cell != ""]) or cells == header:
            continue
        if isinstance(given[0], str) and TOTAL.fullmatch(given[0]) and _only_figures(given[1:]):
            table.notes.append(f"Ignored {location}, which holds totals.")
        elif len(given) == 1 and str(given[0]).startswith("# "):
            table.notes.append(f"Ignored {location}, which is a comment.")
        elif any(cell != "" for cell in cells[width:]):
            raise _too_wide(location, len(cells), width)
        else:
            first_with_width.setdefault(len(cells), location)
            table.rows.append(Row(location, (cells + [""] * width)[:width], table.titles))
    # A stray separator shifts the cells to the right, even where the last of them is empty.
    if len(first_with_width) > 1 and (widest := max(first_with_width)) > width:
        raise _too_wide(first_with_width[widest], widest, width)
    return table


def _only_figures(cells: list[Any]) -> bool:
    return all(not isinstance(cell, str) or not cell[0].isalpha() for cell in cells)


def _too_wide(location: str, count: int, width: int) -> BadInput:
    advice = "put a value that holds the separator in double quotes"
    return BadInput(f"{location}: has {count} cells, and the header has {width}; {advice}")


def _is_header(cells: list[Any], is_header: IsHeader) -> bool:
    return len(cells) <= _MAX_COLUMNS and is_header({key(c) for c in cells if isinstance(c, str)})


def _clean(cell: Any) -> Any:
    if isinstance(cell, str):
        return unicodedata.normalize("NFC", _INVISIBLE.sub("", cell)).strip()
    return "" if cell is None else cell


def _first_csv_row(lines: list[str], delimiter: str) -> list[str]:
    try:
        return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return []


def _csv_rows(lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    ended = (f"{line.rstrip(' ')}\n" for line in lines[start:])
    reader = csv.reader(ended, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = start
    old_limit = csv.field_size_limit(2**31 - 1)  # An aggregate's hosts are all in one cell.
    try:
        for number, cells in enumerate(reader, start + 1):
            yield number, cells
    except csv.Error:
        raise BadInput(f"row {number + 1}: a double quote is not closed, or is misplaced") from None
    finally:
        csv.field_size_limit(old_limit)


def _drawn_rows(lines: list[str], start: int) -> Iterator[tuple[int, list[str]]]:
    """Read the table that the openstack client prints by default. It has three border lines."""
    edges = [at for at, each in enumerate(lines[start].strip()) if each == "+"]
    borders, narrow_column = 0, None
    for number, line in enumerate(map(str.strip, lines[start:]), start + 1):
        if _BORDER.fullmatch(line):
            borders += 1
        elif line.startswith("|") or (line and borders % 3):
            cells = [each.strip() for each in line.split("|")[1:-1]]
            if len(cells) != len(edges) - 1:
                if any(line[at : at + 1] != "|" for at in edges):
                    raise BadInput(f"row {number}: does not line up with the table's columns")
                cells = [line[a + 1 : b].strip() for a, b in itertools.pairwise(edges)]
            if narrow_column is None:
                keys = list(map(key, cells))
                narrow_column = keys.index("vcpus") if "vcpus" in keys else 0
            # Wrapping drops the spaces at the breaks, so the cells cannot be put back together.
            if not cells[narrow_column] and not cells[0].isdigit() and any(cells):
                raise BadInput(f"row {number}: the cells are wrapped; save the list with -f json")
            yield number, cells
    if borders % 3:
        raise BadInput("the table has no bottom line, so it may be cut short")
