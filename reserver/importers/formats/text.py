"""A file's text, whichever Unicode encoding it was saved in."""

import json
import os
import sys

from reserver.errors import BadInput

Source = str | os.PathLike[str]

STDIN = "-"


def label(path: Source) -> str:
    return "standard input" if path == STDIN else os.fspath(path)


def read_text(path: Source, most_bytes: int) -> str:
    return decode(read_bytes(path, most_bytes))


def read_bytes(path: Source, most_bytes: int) -> bytes:
    try:
        data = _read(path, most_bytes + 1)
    except (OSError, ValueError) as error:
        raise BadInput(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > most_bytes:
        raise BadInput(f"is larger than the limit of {most_bytes // 2**20} MiB")
    return data


def decode(data: bytes) -> str:
    """The text with plain newlines and no byte-order mark."""
    # It knows the byte-order marks, and UTF-16 and UTF-32 without one by their zero bytes.
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise BadInput(f"line {line}: is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    if "\0" in text:
        raise BadInput("holds a NUL byte, so it is not a text file")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _read(path: Source, size: int) -> bytes:
    if path != STDIN:
        with open(path, "rb") as file:
            return file.read(size)
    if sys.stdin is None:
        raise OSError("it is closed")
    return sys.stdin.buffer.read(size)
