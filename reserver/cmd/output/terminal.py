"""Text for people: fields and tables, which are fitted to a terminal and left whole in a pipe.

rich measures and colours the text. The layout is done here, because rich's tables take many
seconds for ten thousand rows, and importing them would slow down every command in a script.
"""

import re
import textwrap
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TextIO

# One row of a table: the text of each cell, by the title of its column.
Row = Mapping[str, str | None]

_GAP = "  "
_SHORT_ID_LENGTH = 8
_MIN_WRAP_WIDTH = 24
_BAR = re.compile(r"([·.]*)([■#●|]*)([·.]*)( +(\d+)%| over)?(.*)")
_CONTROL = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\r+(?=\n)")
# Control characters, format characters (including bidirectional marks) and line separators.
_UNSAFE_CATEGORIES = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})
# The values of fields and columns with these titles are coloured.
_STATE_TITLES = ("state", "status")
_STATE_STYLES = {
    **dict.fromkeys(("committed", "running", "allocated", "up", "ok", "active"), "green"),
    **dict.fromkeys(("reverted", "failed", "silent", "fenced", "stuck"), "red"),
    **dict.fromkeys(("degraded", "refused"), "red"),
    **dict.fromkeys(("released", "dropped", "not needed", "ended", "cancelled"), "dim"),
}


def escape(text: str) -> str:
    """Escape line breaks, and every other character that a terminal would act on."""
    if text.isprintable():
        return text
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in _UNSAFE_CATEGORIES else char
        for char in text
    )


def printed_width(text: str) -> int:
    return _width(escape(text))


class TextOutput:
    """Collects the lines to print. All text is escaped, and none of it is read as markup."""

    def __init__(self, stream: TextIO) -> None:
        self._lines: list[str] = []
        self.width: int | None = None
        self.ascii_only, self._colour = True, False
        if stream.isatty():
            from rich.console import Console

            console = Console(file=stream)
            self.width, self.ascii_only = console.width, console.options.ascii_only
            self._colour = console.color_system is not None and not console.no_color

    def __len__(self) -> int:
        return len(self._lines)

    def text(self) -> str:
        return "".join(f"{line.rstrip(' ')}\n" for line in self._lines)

    def set_height(self, height: int) -> None:
        """Remove lines from the end, or add blank ones, until there are exactly this many."""
        self._lines = (self._lines + [""] * height)[:height]

    def paragraph(self, text: str, indent: int = 0, style: str = "") -> None:
        lines = _wrap(escape(text), self.width and max(self.width - indent, 1))
        self._lines += (" " * indent + self._styled(line, style) for line in lines)

    def command(self, text: str, indent: int) -> None:
        """Add a command without wrapping it, so that it can be pasted."""
        self._lines.append(" " * indent + self._styled(escape(text), "cyan"))

    def chart_row(self, label: str, label_width: int, marks: str, style: str = "") -> None:
        """Add a row whose marks line up with those of other rows. A long label loses its middle."""
        label = escape(label)
        if _width(label) > label_width:
            cut = "~" if self.ascii_only else "…"
            head, tail = label[: label_width // 2], label[-(label_width // 2) :]
            while _width(label := head + cut + tail) > label_width:
                head, tail = (head[:-1], tail) if len(head) > len(tail) else (head, tail[1:])
        self._lines.append(f"{_GAP}{_pad(label, label_width)}{_GAP}{self._styled(marks, style)}")

    def console(self, text: str) -> None:
        """Add a guest's output line for line, without its colours and cursor movements."""
        self._lines += (escape(each.expandtabs()) for each in _CONTROL.sub("", text).splitlines())

    def heading(self, text: str, style: str = "") -> None:
        if self._lines:
            self._lines.append("")
        self._lines.append(self._styled(escape(text), f"bold {style}"))

    def fields(self, values: Row, styles: Mapping[str, str] | None = None) -> None:
        """Add a line for each label that has a value."""
        pairs = [(escape(label), escape(value)) for label, value in values.items() if value]
        indent = max((_width(label) for label, _ in pairs), default=0)
        room = self.width and max(self.width - indent - 2 * len(_GAP), _MIN_WRAP_WIDTH)
        for label, value in pairs:
            # A command stays on one line, so that it can be pasted.
            lines = [value] if value.startswith("reserver ") else _wrap(value, room)
            style = _state_style(value) if label in _STATE_TITLES else (styles or {}).get(label, "")
            for line in lines:
                self._lines.append(f"{_GAP}{_pad(label, indent)}{_GAP}{self._styled(line, style)}")
                label = ""

    def fits(self, rows: Sequence[Row]) -> bool:
        """Return whether an indented table of these rows fits without being shortened."""
        widths = (len(_GAP) + column.width for column in _columns(rows))
        return self.width is None or sum(widths) <= self.width

    def table(
        self,
        rows: Sequence[Row],
        title: str = "",
        *,
        indent: bool = False,
        ids: Collection[str] = ("id",),
        optional: Collection[str] = (),
        wrap: Collection[str] = (),
        bars: Collection[str] = (),
    ) -> None:
        """Add a table, unless there are no rows. The last four arguments list column titles.

        To fit a terminal, `ids` are cut to a prefix, `optional` columns are left out, and `wrap`
        columns are wrapped. Columns of the last two kinds are also left out if they are empty.
        """
        if not rows:
            return
        if title:
            self.heading(title)
        margin = _GAP if title or indent else ""
        columns = [c for c in _columns(rows) if any(c.cells) or c.title not in (*optional, *wrap)]
        if self.width:
            _shrink_to_fit(columns, self.width - len(margin), ids, optional, wrap)
        titles = _GAP.join(_pad(column.title.upper(), column.width) for column in columns)
        self._lines.append(margin + self._styled(titles.rstrip(), "bold"))
        rendered = (self._render(c, c.title in wrap, c.title in bars) for c in columns)
        for row in zip(*rendered, strict=True):
            for depth in range(max(map(len, row))):
                cells = (
                    lines[depth] if depth < len(lines) else " " * column.width
                    for lines, column in zip(row, columns, strict=True)
                )
                self._lines.append(margin + _GAP.join(cells))

    def _render(self, column: "_Column", wrap: bool, bar: bool) -> list[list[str]]:
        """Return the padded lines of each cell. Values often repeat, so each is rendered once."""
        rendered = {}
        for cell in set(column.cells):
            lines = _wrap(cell, column.width) if wrap else [cell]
            lines = [_pad(line or "-", column.width) for line in lines]
            if column.title in _STATE_TITLES:
                lines = [self._styled(lines[0], _state_style(cell))]
            rendered[cell] = [self._styled_bar(lines[0])] if bar else lines
        return [rendered[cell] for cell in column.cells]

    def _styled_bar(self, text: str) -> str:
        """A usage bar turns from green to red as it fills. A timeline's bar has no percentage."""
        match = _BAR.fullmatch(text)
        assert match
        before, filled, after, figure, percent, rest = match.groups("")
        share = int(percent or 100)
        usage_style = "green" if share < 75 else "yellow" if share < 90 else "red"
        parts = ((before, "dim"), (filled, usage_style if figure else "cyan"), (after, "dim"))
        return "".join(self._styled(*part) for part in parts) + figure + rest

    def _styled(self, text: str, style: str) -> str:
        if not (self._colour and style):
            return text
        from rich.style import Style

        word = text.rstrip(" ")
        return Style.parse(style).render(word) + text[len(word) :]


class _Column:
    def __init__(self, title: str, cells: list[str]) -> None:
        self.title = title
        self.cells = cells
        self.width = max(map(_width, [title, *cells]))

    def with_short_ids(self) -> "_Column":
        """Cut the ids to the shortest prefix that still tells them apart."""
        ids = set(self.cells)
        length = _SHORT_ID_LENGTH
        while len({id[:length] for id in ids}) < len(ids):
            length += 1
        return _Column(self.title, [cell[:length] for cell in self.cells])


def _columns(rows: Sequence[Row]) -> list[_Column]:
    titles = rows[0] if rows else ()
    return [_Column(title, [escape(row[title] or "") for row in rows]) for title in titles]


def _shrink_to_fit(
    columns: list[_Column],
    width: int,
    ids: Collection[str],
    optional: Collection[str],
    wrap: Collection[str],
) -> None:
    def excess(widths: Iterable[int]) -> int:
        return max(sum(widths) + len(_GAP) * (len(columns) - 1) - width, 0)

    def min_width(column: _Column) -> int:
        return min(column.width, _MIN_WRAP_WIDTH) if column.title in wrap else column.width

    if excess(c.width for c in columns):
        columns[:] = [c.with_short_ids() if c.title in ids else c for c in columns]
    for column in columns[::-1]:
        if column.title in optional and excess(map(min_width, columns)):
            columns.remove(column)
    for column in sorted(columns, key=lambda c: -c.width):
        column.width = max(min_width(column), column.width - excess(c.width for c in columns))


def _state_style(text: str) -> str:
    return _STATE_STYLES.get(text, "yellow")


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _pad(text: str, width: int) -> str:
    return text + " " * (width - _width(text))


def _wrap(text: str, width: int | None) -> list[str]:
    if width is None or len(text) <= width:
        return [text]
    return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False) or [""]
