"""Output for programs: JSON, YAML, CSV and bare values, all with the same field names."""

import argparse
import csv
import io
import json
import sys
from collections.abc import Sequence
from typing import Any

import msgspec

from reserver.cmd.output.terminal import TextOutput, escape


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
            help=f"print only this column (repeatable); one of {', '.join(fields)}",
        )


def render(result: Any, format: str, columns: Sequence[str] | None, fields: Sequence[str]) -> str:
    several = isinstance(result, list)
    views = result if several else [result]
    if format in ("json", "yaml"):
        if columns:
            views = [{name: getattr(view, name) for name in columns} for view in views]
        return (_json if format == "json" else _yaml)(views if several else views[0])
    columns = columns or fields
    rows = [[cell(getattr(view, name)) for name in columns] for view in views]
    if format == "csv":
        return as_csv([columns, *rows])
    if format == "value":
        return "".join(escape(" ".join(row)) + "\n" for row in rows)
    out = TextOutput(sys.stdout)
    out.table([dict(zip(columns, row, strict=True)) for row in rows], ids=())
    return out.text()


def _json(value: Any, indent: int = 2) -> str:
    # json escapes all but printable ASCII, which makes the text safe in any terminal and locale.
    # msgspec does the indenting, which json does slowly.
    return msgspec.json.format(json.dumps(msgspec.to_builtins(value)), indent=indent) + "\n"


def _yaml(value: Any) -> str:
    import yaml

    # YAML writes a shared object as an alias, and a round trip through JSON leaves none.
    plain = msgspec.json.decode(msgspec.json.encode(value))
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    return yaml.dump(plain, Dumper=dumper, sort_keys=False, width=2**30)


def cell(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return _json(value, indent=-1).rstrip()


def as_csv(rows: Sequence[Sequence[str]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_escape_formula, row) for row in rows)
    return text.getvalue()


def _escape_formula(text: str) -> str:
    """Put a quote before a cell that starts like a formula, so that no spreadsheet runs it."""
    text = escape(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
