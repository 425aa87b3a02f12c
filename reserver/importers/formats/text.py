"""Reads a file or standard input, and says in an error which one was at fault."""

import contextlib
import io
import json
import os
import sys
from collections.abc import Iterator

from reserver.errors import BadInput
from reserver.model import limits

FilePath = str | os.PathLike[str]

STDIN = "-"
TOO_DEEP = f"is nested more than {limits.NESTING} levels deep"


def label(path: FilePath) -> str:
    return "standard input" if path == STDIN else os.fspath(path)


@contextlib.contextmanager
def prefix_errors(where: str) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{where}: {error}") from None


def read_bytes(path: FilePath, max_bytes: int) -> bytes:
    if path == STDIN and sys.stdin is None:
        raise BadInput("cannot be read: it is closed")
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if path == STDIN else open(path, "rb") as f:
            data = f.read(max_bytes + 1)
    except (OSError, ValueError) as error:
        raise BadInput(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > max_bytes:
        raise BadInput(f"is larger than the limit of {max_bytes // 2**20} MiB")
    return data


def decode(data: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadInput(f"line {line}: is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    if "\0" in text:
        raise BadInput("holds a NUL byte, so it is not a text file")
    return text.lstrip("\ufeff")  # A file that was converted twice has a second mark.


def found_at(text: str, index: int) -> str:
    """Show the character at which a parser stopped, since it may be invisible in an editor."""
    return f"at {text[index]!r}" if index < len(text) else "at the end of the text"
