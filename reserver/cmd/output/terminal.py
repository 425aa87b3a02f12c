"""Text for people: fields and tables, fitted to a terminal and left whole in a pipe.

rich measures and colours the text. The layout is done here, because rich's tables take many
seconds over ten thousand rows, and importing them would slow down every command in a script.
"""

import locale
import re
import textwrap
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, TextIO

_GAP = "  "
_SHORT_ID = 8
_LEAST_PROSE = 24
_BAR = re.compile(r"([·.]*)([■#●|]*)([·.]*)( +(\d+)%| over)?(.*)")
# Control and format characters (the bidirectional ones among them), and line separators.
_UNSAFE = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})
_STATE_STYLES = {
    **dict.fromkeys(("committed", "running", "up", "ok"), "green"),
    **dict.fromkeys(("reverted", "failed", "silent", "fenced", "stuck"), "red"),
    **dict.fromkeys(("released", "dropped", "not needed"), "dim"),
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
    kind: Literal["name", "id", "state", "bar", "prose"] = "name"
    spare: bool = False


class Screen:
    """Collects lines. Whatever is given to it is made safe, and none of it is read as markup."""

    def __init__(self, stream: TextIO) -> None:
        self._lines: list[str] = []
        self.width: int | None = None
        self._colour = self._unicode = False
        if stream.isatty():
            from rich.console import Console

            console = Console(file=stream)
            self.width = console.width
            self._colour = console.color_system is not None and not console.no_color
            # Python writes UTF-8 in the C locale too, so the locale itself is asked as well.
            encodings = (console.encoding, locale.getencoding())
            self._unicode = all(each.lower().startswith("utf") for each in encodings)

    def __len__(self) -> int:
        return len(self._lines)

    def text(self) -> str:
        return "".join(f"{line.rstrip(' ')}\n" for line in self._lines)

    def glyphs(self, drawn: Sequence[str], plain: Sequence[str]) -> Sequence[str]:
        """`drawn` on a terminal that takes UTF-8, and `plain` anywhere else."""
        return drawn if self._unicode else plain

    def keep(self, lines: int, *, pad: bool = False) -> None:
        """Drop all but the first lines; with `pad`, fill up to as many."""
        self._lines = (self._lines + [""] * lines * pad)[:lines]

    def say(self, text: str, indent: int = 0, style: str = "") -> None:
        lines = _wrap(safe(text), self.width and max(self.width - indent, 1))
        self._lines += (" " * indent + self._paint(line, style) for line in lines)

    def command(self, text: str, indent: int) -> None:
        """On one line, so that it can be pasted."""
        self._lines.append(" " * indent + self._paint(safe(text), "cyan"))

    def heading(self, text: str, style: str = "") -> None:
        if self._lines:
            self._lines.append("")
        self._lines.append(self._paint(safe(text), f"bold {style}"))

    def fields(
        self, pairs: Iterable[tuple[str, str | None]], styles: Mapping[str, str] | None = None
    ) -> None:
        """A label and a value on each line. Those with no value are left out."""
        given = [(safe(label), safe(value)) for label, value in pairs if value]
        indent = max((_cells(label) for label, _ in given), default=0)
        room = self.width and max(self.width - indent - 2 * len(_GAP), _LEAST_PROSE)
        for label, value in given:
            # A command stays on one line, so that it can be pasted.
            lines = [value] if value.startswith("reserver ") else _wrap(value, room)
            style = (styles or {}).get(label, "")
            if label in ("state", "status"):
                style = _state_style(value)
            for line in lines:
                line = self._paint(line, style)
                self._lines.append(f"{_GAP}{_pad(label, indent)}{_GAP}{line}")
                label = ""

    def fits(self, columns: Sequence[Column], rows: Sequence[Sequence[str | None]]) -> bool:
        """Whether this table, indented, would fit with nothing shortened."""
        titles = [column.title for column in columns]
        widths = (
            max(_cells(safe(c or "")) for c in each) for each in zip(titles, *rows, strict=True)
        )
        return self.width is None or sum(len(_GAP) + each for each in widths) <= self.width

    def table(
        self,
        columns: Sequence[Column],
        rows: Sequence[Sequence[str | None]],
        title: str = "",
        *,
        indent: bool = False,
    ) -> None:
        """With no rows, nothing. A spare or prose column that is empty throughout is left out."""
        if not rows:
            return
        if title:
            self.heading(title)
        margin = _GAP if title or indent else ""
        strips = [
            _Strip(column, [safe(cell) if cell else "" for cell in cells])
            for column, cells in zip(columns, zip(*rows, strict=True), strict=True)
            if any(cells) or not (column.spare or column.kind == "prose")
        ]
        if self.width:
            strips = _fit(strips, self.width - len(margin))
        titles = _GAP.join(_pad(each.column.title.upper(), each.width) for each in strips)
        self._lines.append(margin + self._paint(titles.rstrip(), "bold"))
        for row in zip(*(self._laid_out(each) for each in strips), strict=True):
            for depth in range(max(map(len, row))):
                cells = (
                    lines[depth] if depth < len(lines) else " " * strip.width
                    for lines, strip in zip(row, strips, strict=True)
                )
                self._lines.append(margin + _GAP.join(cells))

    def _laid_out(self, strip: "_Strip") -> list[list[str]]:
        """Each cell as its lines, padded. Rows repeat their cells, so each is done once."""
        done = {}
        for cell in set(strip.cells):
            lines = _wrap(cell, strip.width) if strip.column.kind == "prose" else [cell]
            done[cell] = [_pad(line or "-", strip.width) for line in lines]
            if strip.column.kind == "state":
                done[cell] = [self._paint(done[cell][0], _state_style(cell))]
            elif strip.column.kind == "bar":
                done[cell] = [self._paint_bar(done[cell][0])]
        return [done[cell] for cell in strip.cells]

    def _paint_bar(self, text: str) -> str:
        """A use bar goes from green to red as it fills. One with no figure is a stretch of time."""
        match = _BAR.fullmatch(text)
        assert match
        before, filled, after, figure, percent, rest = match.groups("")
        share = int(percent or 100)
        style = (
            "cyan" if not figure else "green" if share < 75 else "yellow" if share < 90 else "red"
        )
        parts = ((before, "dim"), (filled, style), (after, "dim"))
        return "".join(self._paint(*part) for part in parts) + figure + rest

    def _paint(self, text: str, style: str) -> str:
        if not (self._colour and style):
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
