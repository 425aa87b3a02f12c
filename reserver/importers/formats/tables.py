"""Rows under a header: from CSV, a table drawn in text, a list of records, or a sheet's cells."""

import collections
import csv
import dataclasses
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from reserver.errors import BadInput
from reserver.model import validation

IsHeader = Callable[[set[str]], bool]

TITLE_ROWS = 50  # how far down a header is looked for
_COLUMNS = 1000
TOTAL = re.compile(
    r"(.{0,200} |sub-?)?totals?([ :(].*)?|(sum|summe|gesamt|average):?", re.IGNORECASE
)
_RULE = re.compile(r"\+([-=]+\+)+")
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060"))


class Row(NamedTuple):
    place: str  # such as "row 7"
    cells: list[Any]


@dataclasses.dataclass
class Table:
    titles: list[str]
    rows: list[Row]
    notes: list[str] = dataclasses.field(default_factory=list)
    used: set[int] = dataclasses.field(default_factory=set)

    def keys(self) -> set[str]:
        return set(map(key, self.titles))

    def column(self, *keys: str) -> int | None:
        """The column with the first of these keys that any has. It then counts as read."""
        for wanted in keys:
            if found := [at for at, title in enumerate(self.titles) if key(title) == wanted]:
                return self.only(found)
        return None

    def needed(self, title: str, *keys: str) -> int:
        column = self.column(key(title), *keys)
        if column is None:
            raise BadInput(f"has no column {title!r}")
        return column

    def only(self, columns: Sequence[int]) -> int:
        if len(columns) > 1:
            first, second = (validation.quoted(self.titles[at]) for at in columns[:2])
            raise BadInput(f"the columns {first} and {second} give the same thing; remove one")
        self.used.add(columns[0])
        return columns[0]

    def where(self, row: Row, column: int) -> str:
        return f"{row.place}, column {validation.quoted(self.titles[column])}"

    def refuse(self, row: Row, column: int, problem: str) -> NoReturn:
        raise BadInput(f"{self.where(row, column)}: {problem}")

    def text(self, row: Row, column: int | None) -> str:
        """A cell that holds a name, or nothing."""
        if column is None or (cell := row.cells[column]) == "":
            return ""
        if type(cell) is int:
            cell = str(cell)
        if isinstance(cell, str) and re.fullmatch(r"#[A-Z/0]+[!?]|#N/A", cell):
            self.refuse(row, column, f"holds the spreadsheet error {cell}")
        return validation.name(cell, self.where(row, column))

    def named(self, column: int) -> Iterator[tuple[str, Row]]:
        """Each row with its name, which no other row has."""
        seen: dict[str, Row] = {}
        for row in self.rows:
            name = self.text(row, column) or self.refuse(row, column, "is empty")
            if seen.setdefault(name, row) is not row:
                self.refuse(row, column, f"{validation.quoted(name)} is also in {seen[name].place}")
            yield name, row

    def check_case(self, column: int) -> None:
        """East and east would be two zones, where one was meant."""
        seen: dict[str, str] = {}
        for row in self.rows:
            name = self.text(row, column)
            if (first := seen.setdefault(name.casefold(), name)) != name:
                self.refuse(row, column, f"{name!r} differs only in case from {first!r}")

    def unread(self) -> list[str]:
        return [title for at, title in enumerate(self.titles) if title and at not in self.used]


def key(title: str) -> str:
    """A title without its case, spaces and punctuation."""
    return re.sub(r"[^\w%]|_", "", title.lower())


def from_text(text: str, is_header: IsHeader) -> Table | None:
    """None if no line near the top is a header."""
    lines = text.split("\n")
    for start, line in enumerate(lines[:TITLE_ROWS]):
        if _RULE.fullmatch(line.strip()):
            return from_cells(_drawn(lines, start), is_header)
        for delimiter in ",;\t":
            if delimiter in line and _is_header(_first(lines[start:][:9], delimiter), is_header):
                return from_cells(_separated(lines, start, delimiter), is_header)
    return None


def from_records(records: list[Any], is_header: IsHeader) -> Table | None:
    if not all(isinstance(each, dict) for each in records):
        return None
    titles = list(dict.fromkeys(title for each in records for title in each))
    if not _is_header(titles, is_header):
        return None
    rows = [[_clean(each.get(title)) for title in titles] for each in records]
    return Table(titles, [Row(f"entry {number}", row) for number, row in enumerate(rows, 1)])


def from_cells(numbered: Iterable[tuple[int, Sequence[Any]]], is_header: IsHeader) -> Table | None:
    rows = (Row(f"row {number}", list(map(_clean, cells))) for number, cells in numbered)
    top = itertools.islice(rows, TITLE_ROWS)
    header = next((row.cells for row in top if _is_header(row.cells, is_header)), None)
    if header is None:
        return None
    table = Table([" ".join(str(cell).split()) for cell in header], [])
    width, widths = len(header), collections.defaultdict(list)
    for row in rows:
        given = [cell for cell in row.cells if cell != ""]
        if not given or row.cells == header:
            continue
        if isinstance(given[0], str) and TOTAL.fullmatch(given[0]) and _only_figures(given[1:]):
            table.notes.append(f"Ignored {row.place}, which holds totals.")
        elif len(given) == 1 and str(given[0]).startswith("# "):
            table.notes.append(f"Ignored {row.place}, which is a comment.")
        else:
            if any(cell != "" for cell in row.cells[width:]):
                _too_wide(row, width)
            widths[len(row.cells)].append(row)
            table.rows.append(Row(row.place, (row.cells + [""] * width)[:width]))
    # A stray separator pushes the cells along, even where the last of them is empty.
    if len(widths) > 1 and max(widths) > width:
        _too_wide(widths[max(widths)][0], width)
    return table


def _only_figures(cells: list[Any]) -> bool:
    return all(not isinstance(cell, str) or not cell[0].isalpha() for cell in cells)


def _too_wide(row: Row, width: int) -> NoReturn:
    raise BadInput(
        f"{row.place}: has {len(row.cells)} cells, and the header has {width}; "
        "put a value that holds the separator in double quotes"
    )


def _is_header(cells: list[Any], is_header: IsHeader) -> bool:
    return len(cells) <= _COLUMNS and is_header({key(c) for c in cells if isinstance(c, str)})


def _clean(cell: Any) -> Any:
    if isinstance(cell, str):
        if not cell.isascii():
            cell = unicodedata.normalize("NFC", cell.translate(_INVISIBLE))
        return cell.strip()
    return "" if cell is None else cell


def _first(lines: list[str], delimiter: str) -> list[str]:
    try:
        return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return []


def _separated(lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    ended = (f"{line.rstrip(' ')}\n" for line in lines[start:])
    reader = csv.reader(ended, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = start
    # An aggregate's hosts are all in one cell.
    usual = csv.field_size_limit(2**31 - 1)
    try:
        for number, cells in enumerate(reader, start + 1):
            yield number, cells
    except csv.Error:
        raise BadInput(f"row {number + 1}: a double quote is not closed, or is astray") from None
    finally:
        csv.field_size_limit(usual)


def _drawn(lines: list[str], start: int) -> Iterator[tuple[int, list[str]]]:
    """The table that the openstack client prints by default."""
    edges = [at for at, each in enumerate(lines[start].strip()) if each == "+"]
    rules, short = 0, None
    for number, line in enumerate(map(str.strip, lines[start:]), start + 1):
        if _RULE.fullmatch(line):
            rules += 1
        elif line.startswith("|") or (line and rules % 3):
            cells = [each.strip() for each in line.split("|")[1:-1]]
            if len(cells) != len(edges) - 1:
                if any(line[at : at + 1] != "|" for at in edges):
                    raise BadInput(f"row {number}: does not line up with the table's columns")
                cells = [line[a + 1 : b].strip() for a, b in itertools.pairwise(edges)]
            if short is None:
                keys = list(map(key, cells))
                short = keys.index("vcpus") if "vcpus" in keys else 0
            # Wrapping drops the spaces at the breaks, so the cells cannot be put back together.
            if not cells[short] and not cells[0].isdigit() and any(cells):
                raise BadInput(
                    f"row {number}: the table's cells are wrapped; save the list with -f json"
                )
            yield number, cells
    if rules % 3:
        raise BadInput("the table has no bottom line, so it may be cut short")
