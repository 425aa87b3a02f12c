"""Reads numbers and sizes as people write them in a table, such as 131,072 or 1,5 or 64 GiB."""

import re
from fractions import Fraction
from typing import Any, NamedTuple

from reserver.importers.formats.tables import Row, Table
from reserver.model import limits
from reserver.model.text import list_names
from reserver.model.validation import quoted

UNIT = r"[kmgt](?:i?b|i)?"
_AMOUNT = re.compile(rf"'?\+?([0-9][0-9.,'\u2019\s]{{0,30}}?)\s*({UNIT})?", re.IGNORECASE)
_SCIENTIFIC = re.compile(
    rf"'?\+?([0-9]{{1,9}})(?:([.,])([0-9]{{1,30}}))?E([+-]?[0-9]{{1,3}})\s*({UNIT})?", re.IGNORECASE
)
# Digits are grouped in threes or, in India, in twos before the last three.
_NUMBER_BY_DECIMAL_MARK = {
    mark: re.compile(
        rf"([0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+"
        rf"|[1-9][0-9]?(?:,[0-9]{{2}})+,[0-9]{{3}})(?:[{mark}]([0-9]+))?"
    )
    for mark, group in ((".", r"[,'\u2019\s]"), (",", r"[.'\u2019\s]"))
}


class Units(NamedTuple):
    """A column's units are k, m, g or t, and each is 1024 times the one before."""

    result: str | None = None  # None for a count or a ratio
    default: str | None = None  # the unit of a number that is written without one
    is_whole: bool = True


COUNT, RATIO, MIB, GIB = Units(), Units(is_whole=False), Units("m", "m"), Units("g", "g")


class Amounts:
    """Reads a table's numeric columns. The other cells decide what an ambiguous 1,024 means."""

    def __init__(self, table: Table, units: dict[int, Units]) -> None:
        self._units = units
        self._decimal_marks: dict[int, set[str]] = {column: set() for column in units}
        for row in table.rows:
            for column, marks in self._decimal_marks.items():
                if len(readings := _readings(row.cells[column], units[column])[0]) == 1:
                    marks.update(readings)
        cells = ((row, at) for row in table.rows for at in units)
        if rounded := [row.where(at) for row, at in cells if _may_be_rounded(row.cells[at])]:
            table.notes.append(
                "These numbers are in scientific notation, in which a spreadsheet may have rounded "
                f"them: {list_names(rounded, 3)}."
            )

    def whole(self, row: Row, column: int) -> int:
        """A size is rounded down, but a count must be whole."""
        amount = self.exact(row, column)
        if self._units[column].result is None and amount.denominator != 1:
            raise row.error(column, f"expected a whole number, got {quoted(row.cells[column])}")
        return int(amount)

    def exact(self, row: Row, column: int) -> Fraction:
        cell, result_unit = row.cells[column], self._units[column].result
        readings, unit = _readings(cell, self._units[column])
        if cell == "":
            raise row.error(column, "is empty")
        if not readings or (unit and not result_unit):
            example = "a size, such as 64 GiB" if result_unit else "a number"
            raise row.error(column, f"expected {example}, got {quoted(cell)}")
        values = set(readings.values())
        if len(values) > 1 and len(marks := set().union(*self._decimal_marks.values())) == 1:
            likely = readings[marks.pop()]
            # Three decimal places are rare, so they need evidence from the same column.
            if self._decimal_marks[column] or likely == max(values):
                values = {likely}
        if len(values) > 1:
            either = " or ".join(f"{float(each):g}" for each in sorted(values))
            raise row.error(column, f"{cell!r} may mean {either}; write it without the separator")
        if (amount := values.pop()) and result_unit:
            if not unit:
                raise row.error(column, f"{cell!r} has no unit; add MiB or GiB to it or its header")
            amount *= Fraction(1024) ** ("kmgt".index(unit) - "kmgt".index(result_unit))
        if amount > limits.AMOUNT:
            raise row.error(column, f"{quoted(cell)} is too large")
        return amount


def _may_be_rounded(cell: Any) -> bool:
    """Whether it shows fewer digits than the number has, as 1.31E+05 does for 131072."""
    match = isinstance(cell, str) and _SCIENTIFIC.fullmatch(cell)
    return bool(match and int(match[4]) > len(match[3] or ""))


def _readings(cell: Any, units: Units) -> tuple[dict[str, Fraction], str | None]:
    """Return the cell's value under each decimal mark that makes sense of it, and its unit."""
    if type(cell) in (int, float) and 0 <= cell < 1e30:
        return dict.fromkeys(_NUMBER_BY_DECIMAL_MARK, Fraction(str(cell))), units.default
    if isinstance(cell, str) and (match := _SCIENTIFIC.fullmatch(cell)):
        whole, mark, decimals, exponent, unit = match.groups()
        value = Fraction(f"{whole}.{decimals or 0}E{exponent}")
        marks = [mark] if mark else list(_NUMBER_BY_DECIMAL_MARK)
        return dict.fromkeys(marks, value), unit[0].lower() if unit else units.default
    if not isinstance(cell, str) or not (match := _AMOUNT.fullmatch(cell)):
        return {}, None
    unit = match[2][0].lower() if match[2] else units.default
    readings = {
        mark: Fraction(re.sub(r"\D", "", number[1]) + "." + (number[2] or "0"))
        for mark, pattern in _NUMBER_BY_DECIMAL_MARK.items()
        if (number := pattern.fullmatch(match[1]))
    }
    if units.is_whole and unit in (None, "k", "m"):  # Nobody has a fraction of a CPU or a MiB.
        readings = {k: v for k, v in readings.items() if v.denominator == 1} or readings
    return readings, unit
