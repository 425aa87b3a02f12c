"""Converts database rows to records, and values to JSON text."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sa

from reserver.ledger import schema
from reserver.model.specs.host import Provider
from reserver.model.storage.records import HostRecord, Record, Route

R = TypeVar("R", bound=Record)

# Values that many rows repeat. Equal ones are decoded once and shared, which is safe since they
# are frozen, and lets the scheduler recognise equal hosts by their tree's identity.
_SHARED = {"tree", "aggregates", "spec", "rule", "unknown_guests"}


@functools.cache
def _decoders(kind: type[Record]) -> list[tuple[str, Callable[[str], Any]]]:
    table, decoders = schema.TABLES[kind], []
    for field in msgspec.structs.fields(kind):
        if schema.holds_json(table.c[field.name]):
            decode: Callable[[str], Any] = msgspec.json.Decoder(field.type).decode
            if field.name in _SHARED:
                decode = functools.lru_cache(maxsize=4096)(decode)
            decoders.append((field.name, decode))
    return decoders


def select(kind: type[Record]) -> sa.Select[Any]:
    return sa.select(schema.TABLES[kind])


def decode(kind: type[R], rows: Iterable[Sequence[Any]]) -> list[R]:
    """Make records from the rows of `select(kind)`."""
    names, decoders, found = schema.TABLES[kind].c.keys(), _decoders(kind), []
    for row in rows:
        values = dict(zip(names, row, strict=True))
        for name, decoder in decoders:
            if values[name] is not None:
                values[name] = decoder(values[name])
        found.append(kind(**values))
    return found


def routes(rows: Iterable[Sequence[Any]]) -> dict[str, Route]:
    """Make each host's route from a row of its name and the fields of a Route."""
    return {name: Route(tree(text), *rest) for name, text, *rest in rows}


def tree(text: str) -> Provider:
    return dict(_decoders(HostRecord))["tree"](text)


def text(value: object) -> str:
    return msgspec.json.encode(value).decode()
