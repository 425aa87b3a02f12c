"""Ids and random tokens."""

import hashlib
import json
from os import urandom


def _uuid(raw: bytes) -> str:
    h = raw.hex()
    return f"{h[:8]}-{h[8:12]}-4{h[13:16]}-{'89ab'[raw[8] & 3]}{h[17:20]}-{h[20:]}"


def new() -> str:
    return _uuid(urandom(16))


def derived(*parts: str | int) -> str:
    """The id that these parts always give."""
    return _uuid(hashlib.blake2b(json.dumps(parts).encode(), digest_size=16).digest())


def number() -> int:
    """Random, and small enough that a million of them sum within 64 bits."""
    return int.from_bytes(urandom(5))
