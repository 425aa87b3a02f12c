"""Carries arguments and replies that are too large for one message.

Such a value is compressed and cut into chunks. The last chunk travels in the value's place, and
the others wait in the ledger, where every worker can reach them. The call itself is unchanged:
it runs once all its arguments have arrived, and its whole reply is from one moment.
"""

import base64
import contextlib
import json
import zlib
from collections.abc import Callable
from typing import Annotated, Any, Protocol

import msgspec

from reserver.errors import BadInput, ReserverError, Unavailable
from reserver.model import ids, limits, validation
from reserver.model.messages.orders import Message

# As a key of a call's context, this says that the caller can read a reply in chunks. As the only
# key of its arguments or its reply, it holds an `_Envelope`.
KEY = "reserver_chunks"

Send = Callable[[str, dict[str, Any]], Any]
Number = Annotated[int, msgspec.Meta(ge=0, le=1024)]


class Store(Protocol):
    """Every method may be repeated."""

    def put(self, id: str, number: int, text: str) -> None: ...

    def get(self, id: str, number: int) -> str: ...

    def drop(self, id: str, count: int) -> None: ...


class _Envelope(Message, frozen=True):
    id: str
    stored: Number  # how many chunks come before the last
    last: str


def call(send: Send, method: str, arguments: dict[str, Any]) -> Any:
    """Make a call of any size. `send` must put `KEY` in the context."""
    store = _RemoteStore(send)
    packed = pack(arguments, store)
    try:
        reply = send(method, packed)
    except ReserverError as error:
        if not isinstance(error, Unavailable):  # then the call may still run, and need its chunks
            _drop(packed, store)
        raise
    _drop(packed, store)
    result = unpack(reply, store)
    _drop(reply, store)
    return result


def pack(value: Any, store: Store) -> Any:
    """Return the value itself if it fits in a message, or else an envelope."""
    size = limits.MESSAGE_BYTES
    if len(msgspec.json.encode(value)) <= size:
        return value
    # msgspec would turn NaN into null, which the worker would then fail to refuse.
    plain = json.dumps(value, default=msgspec.to_builtins).encode()
    text = base64.b64encode(zlib.compress(plain, 1)).decode()
    *earlier, last = (text[start : start + size] for start in range(0, len(text), size))
    id = ids.new()
    for number, chunk in enumerate(earlier):
        store.put(id, number, chunk)
    return {KEY: msgspec.to_builtins(_Envelope(id, len(earlier), last))}


def unpack(value: Any, store: Store) -> Any:
    if (envelope := _envelope(value)) is None:
        return value
    earlier = [store.get(envelope.id, number) for number in range(envelope.stored)]
    try:
        return json.loads(zlib.decompress(base64.b64decode("".join([*earlier, envelope.last]))))
    except (ValueError, zlib.error) as error:
        raise BadInput(f"{KEY}: the chunks are damaged: {error}") from None


def _envelope(value: Any) -> _Envelope | None:
    is_one = isinstance(value, dict) and value.keys() == {KEY}
    return validation.convert(value[KEY], _Envelope, KEY) if is_one else None


def _drop(value: Any, store: Store) -> None:
    if (envelope := _envelope(value)) and envelope.stored:
        with contextlib.suppress(Unavailable):  # cleanup deletes them later
            store.drop(envelope.id, envelope.stored)


class _RemoteStore:
    def __init__(self, send: Send) -> None:
        self._send = send

    def put(self, id: str, number: int, text: str) -> None:
        self._send("chunk_put", {"id": id, "number": number, "text": text})

    def get(self, id: str, number: int) -> str:
        return self._send("chunk_get", {"id": id, "number": number})

    def drop(self, id: str, count: int) -> None:
        self._send("chunk_drop", {"id": id, "count": count})
