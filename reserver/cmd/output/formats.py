"""Results for programs: JSON, YAML, CSV and bare values, all with the keys of the views."""

import argparse
import csv
import io
import json
import re
import sys
from collections.abc import Sequence
from typing import Any

import msgspec

from reserver.cmd.output.terminal import Column, Screen, safe

_NOT_PLAIN = re.compile("[\x7f-\U0010ffff]+")


def add_options(
    parser: argparse.ArgumentParser, formats: Sequence[str], fields: Sequence[str]
) -> None:
    if formats:
        parser.add_argument(
            "-f",
            "--format",
            choices=formats,
            default=formats[0],
            metavar="FORMAT",
            help=f"one of {', '.join(formats)}; the default is {formats[0]}",
        )
    if fields:
        parser.add_argument(
            "-c",
            "--column",
            action="append",
            type=str.lower,
            choices=fields,
            metavar="COLUMN",
            help=f"print only this; repeat it for more: {', '.join(fields)}",
        )


def render(result: Any, format: str, columns: Sequence[str] | None, fields: Sequence[str]) -> str:
    several = isinstance(result, list)
    views = result if several else [result]
    if format in ("json", "yaml"):
        if columns:
            views = [{name: getattr(view, name) for name in columns} for view in views]
        return (_json if format == "json" else _yaml)(views if several else views[0])
    columns = columns or fields
    rows = [[_cell(getattr(view, name)) for name in columns] for view in views]
    if format == "csv":
        return _csv([columns, *rows])
    if format == "value":
        return "".join(safe(" ".join(row)) + "\n" for row in rows)
    screen = Screen(sys.stdout)
    screen.table([Column(name) for name in columns], rows)
    return screen.text()


def _json(value: Any, indent: int = 2) -> str:
    text = msgspec.json.format(msgspec.json.encode(value), indent=indent).decode()
    # ASCII alone means the same under every locale, and holds nothing that a terminal obeys.
    if not text.isascii() or "\x7f" in text:
        text = _NOT_PLAIN.sub(lambda match: json.dumps(match[0])[1:-1], text)
    return text + "\n"


def _yaml(value: Any) -> str:
    import yaml

    # Going through JSON leaves no shared objects, which would be written as aliases.
    plain = msgspec.json.decode(msgspec.json.encode(value))
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    return yaml.dump(plain, Dumper=dumper, sort_keys=False, width=2**30)


def _cell(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return _json(value, indent=-1).rstrip()


def _csv(rows: Sequence[Sequence[str]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_inert, row) for row in rows)
    return text.getvalue()


def _inert(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    cell = safe(cell)
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
