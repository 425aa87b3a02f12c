"""Numbers and sizes as people write them in a table: 131,072 and 1,5 and 64 GiB."""

import re
from fractions import Fraction
from typing import Any, NamedTuple

from reserver.importers.formats.tables import Row, Table
from reserver.model import limits, validation

UNIT = r"[kmgt](?:i?b|i)?"
_AMOUNT = re.compile(rf"'?\+?([0-9][0-9.,'\u2019\s]{{0,30}}?)\s*({UNIT})?", re.IGNORECASE)
# By decimal mark. Digits are grouped in threes, or in India in twos before the last three.
_NUMBER = {
    mark: re.compile(
        rf"([0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+"
        rf"|[1-9][0-9]?(?:,[0-9]{{2}})+,[0-9]{{3}})(?:[{mark}]([0-9]+))?"
    )
    for mark, group in ((".", r"[,'\u2019\s]"), (",", r"[.'\u2019\s]"))
}


class Measure(NamedTuple):
    """What a column holds. The units are k, m, g or t, and each is 1024 of the one before."""

    wanted: str | None = None  # None for a count or a ratio
    stated: str | None = None  # what a bare number is in
    whole: bool = True


COUNT = Measure()
RATIO = Measure(whole=False)


class Amounts:
    """A table's numeric columns. 1,024 is read as the other cells show that it must be."""

    def __init__(self, table: Table, measures: dict[int, Measure]) -> None:
        self._table = table
        self._measures = measures
        self._marks: dict[int, set[str]] = {column: set() for column in measures}
        for row in table.rows:
            for column, measure in measures.items():
                if len(readings := _readings(row.cells[column], measure)[0]) == 1:
                    self._marks[column].update(readings)

    def whole(self, row: Row, column: int) -> int:
        """A size is rounded down."""
        amount = self.exact(row, column)
        if self._measures[column].wanted is None and amount.denominator != 1:
            got = validation.quoted(row.cells[column])
            self._table.refuse(row, column, f"expected a whole number, got {got}")
        return int(amount)

    def exact(self, row: Row, column: int) -> Fraction:
        cell, measure, table = row.cells[column], self._measures[column], self._table
        readings, unit = _readings(cell, measure)
        if cell == "":
            table.refuse(row, column, "is empty")
        if not readings or (unit and not measure.wanted):
            example = "a size, such as 64 GiB" if measure.wanted else "a number"
            table.refuse(row, column, f"expected {example}, got {validation.quoted(cell)}")
        values = set(readings.values())
        if len(values) > 1 and len(marks := set().union(*self._marks.values())) == 1:
            likely = readings[marks.pop()]
            # Three decimals are rare, so another column's word is not enough for them.
            if self._marks[column] or likely == max(values):
                values = {likely}
        if len(values) > 1:
            either = " or ".join(f"{float(each):g}" for each in sorted(values))
            table.refuse(row, column, f"{cell!r} may mean {either}; write it without the separator")
        amount = values.pop()
        if measure.wanted and amount:
            if not unit:
                problem = f"{cell!r} has no unit; put MiB or GiB in the header or in the cell"
                table.refuse(row, column, problem)
            amount *= Fraction(1024) ** ("kmgt".index(unit) - "kmgt".index(measure.wanted))
        if amount > limits.AMOUNT:
            table.refuse(row, column, f"{validation.quoted(cell)} is too large")
        return amount


def _readings(cell: Any, measure: Measure) -> tuple[dict[str, Fraction], str | None]:
    """The number with each decimal mark that makes sense of it, and its unit."""
    if type(cell) in (int, float) and 0 <= cell < 1e30:
        return dict.fromkeys(_NUMBER, Fraction(str(cell))), measure.stated
    if not isinstance(cell, str) or not (match := _AMOUNT.fullmatch(cell)):
        return {}, None
    unit = match[2][0].lower() if match[2] else measure.stated
    readings = {
        mark: Fraction(re.sub(r"\D", "", number[1]) + "." + (number[2] or "0"))
        for mark, pattern in _NUMBER.items()
        if (number := pattern.fullmatch(match[1]))
    }
    # Nobody has a fraction of a CPU, or of a MiB.
    if measure.whole and unit in (None, "k", "m"):
        readings = {k: v for k, v in readings.items() if v.denominator == 1} or readings
    return readings, unit
