"""Text for people: fields and tables, fitted to a terminal and left whole in a pipe.

rich measures and colours the text. The layout is done here, because rich's tables take many
seconds over ten thousand rows, and importing them would slow down every command in a script.
"""

import textwrap
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, TextIO

_GAP = "  "
_SHORT_ID = 8
_LEAST_PROSE = 24
# Control and format characters (the bidirectional ones among them), and line separators.
_UNSAFE = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})
_STATE_STYLES = {
    **dict.fromkeys(("committed", "running", "up"), "green"),
    **dict.fromkeys(("reverted", "failed", "silent", "fenced"), "red"),
    **dict.fromkeys(("released", "dropped"), "dim"),
}


def safe(text: str) -> str:
    """The text on one line, with whatever a terminal would obey written as an escape."""
    if text.isprintable():
        return text
    return "".join(
        ascii(each)[1:-1] if unicodedata.category(each) in _UNSAFE else each for each in text
    )


class Column(NamedTuple):
    """To fit a terminal, an `id` shrinks to a prefix, `prose` wraps, and a `spare` column goes."""

    title: str
    kind: Literal["name", "id", "state", "prose"] = "name"
    spare: bool = False


class Screen:
    """Collects lines. Whatever is given to it is made safe, and none of it is read as markup."""

    def __init__(self, stream: TextIO) -> None:
        self._lines: list[str] = []
        self._width: int | None = None
        self._colour = False
        if stream.isatty():
            from rich.console import Console

            console = Console(file=stream)
            self._width = console.width
            self._colour = console.color_system is not None and not console.no_color

    def text(self) -> str:
        return "".join(f"{line.rstrip(' ')}\n" for line in self._lines)

    def say(self, text: str) -> None:
        self._lines += _wrap(safe(text), self._width)

    def heading(self, text: str) -> None:
        if self._lines:
            self._lines.append("")
        self._lines.append(self._paint(safe(text), "bold"))

    def fields(self, pairs: Iterable[tuple[str, str | None]]) -> None:
        """A label and a value on each line. Those with no value are left out."""
        given = [(safe(label), safe(value)) for label, value in pairs if value]
        indent = max((_cells(label) for label, _ in given), default=0)
        room = self._width and max(self._width - indent - 2 * len(_GAP), _LEAST_PROSE)
        for label, value in given:
            # A command stays on one line, so that it can be pasted.
            lines = [value] if value.startswith("reserver ") else _wrap(value, room)
            for line in lines:
                if label in ("state", "status"):
                    line = self._paint(line, _state_style(value))
                self._lines.append(f"{_GAP}{_pad(label, indent)}{_GAP}{line}")
                label = ""

    def table(
        self, columns: Sequence[Column], rows: Sequence[Sequence[str | None]], title: str = ""
    ) -> None:
        """With no rows, nothing. A spare or prose column that is empty throughout is left out."""
        if not rows:
            return
        if title:
            self.heading(title)
        indent = _GAP if title else ""
        strips = [
            _Strip(column, [safe(cell) if cell else "" for cell in cells])
            for column, cells in zip(columns, zip(*rows, strict=True), strict=True)
            if any(cells) or not (column.spare or column.kind == "prose")
        ]
        if self._width:
            strips = _fit(strips, self._width - len(indent))
        titles = _GAP.join(_pad(each.column.title.upper(), each.width) for each in strips)
        self._lines.append(indent + self._paint(titles.rstrip(), "bold"))
        for row in zip(*(self._laid_out(each) for each in strips), strict=True):
            for depth in range(max(map(len, row))):
                cells = (
                    lines[depth] if depth < len(lines) else " " * strip.width
                    for lines, strip in zip(row, strips, strict=True)
                )
                self._lines.append(indent + _GAP.join(cells))

    def _laid_out(self, strip: "_Strip") -> list[list[str]]:
        """Each cell as its lines, padded. Rows repeat their cells, so each is done once."""
        done = {}
        for cell in set(strip.cells):
            lines = _wrap(cell, strip.width) if strip.column.kind == "prose" else [cell]
            done[cell] = [_pad(line or "-", strip.width) for line in lines]
            if strip.column.kind == "state":
                done[cell] = [self._paint(done[cell][0], _state_style(cell))]
        return [done[cell] for cell in strip.cells]

    def _paint(self, text: str, style: str) -> str:
        if not self._colour:
            return text
        from rich.style import Style

        word = text.rstrip(" ")
        return Style.parse(style).render(word) + text[len(word) :]


class _Strip:
    """A column with its cells."""

    def __init__(self, column: Column, cells: list[str]) -> None:
        self.column = column
        self.cells = cells
        self.width = max(map(_cells, [column.title, *cells]))
        self.least = min(self.width, _LEAST_PROSE) if column.kind == "prose" else self.width

    def shortened(self) -> "_Strip":
        """Ids cut to the shortest prefix that tells these apart."""
        ids = set(self.cells)
        length = _SHORT_ID
        while len({each[:length] for each in ids}) < len(ids):
            length += 1
        return _Strip(self.column, [cell[:length] for cell in self.cells])


def _fit(strips: list[_Strip], width: int) -> list[_Strip]:
    def excess(widths: Iterable[int]) -> int:
        return sum(widths) + len(_GAP) * (len(strips) - 1) - width

    if excess(each.width for each in strips) > 0:
        strips = [each.shortened() if each.column.kind == "id" else each for each in strips]
    for spare in [each for each in reversed(strips) if each.column.spare]:
        if excess(each.least for each in strips) > 0:
            strips.remove(spare)
    for strip in sorted(strips, key=lambda each: -each.width):
        over = max(excess(each.width for each in strips), 0)
        strip.width = max(strip.least, strip.width - over)
    return strips


def _state_style(text: str) -> str:
    return _STATE_STYLES.get(text, "yellow")


def _cells(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _pad(text: str, width: int) -> str:
    return text + " " * (width - _cells(text))


def _wrap(text: str, width: int | None) -> list[str]:
    if width is None or len(text) <= width:
        return [text]
    return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False) or [""]
