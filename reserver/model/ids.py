"""Ids and random tokens."""

import hashlib
import json
import threading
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


class _Serials:
    def __init__(self) -> None:
        self._lock, self._last = threading.Lock(), 0

    def __call__(self, now: int) -> int:
        """Sorts by the time in milliseconds, and within one by the order of the calls."""
        with self._lock:
            same = 0 <= self._last - now * 1000 < 10**6
            self._last = self._last + 1 if same else now * 1000
            return self._last


serial = _Serials()
