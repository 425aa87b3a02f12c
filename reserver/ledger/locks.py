"""Finds the projects and hosts whose rows another transaction has locked."""

from collections.abc import Collection
from typing import Any

import sqlalchemy as sa

from reserver.ledger import schema
from reserver.ledger.database import Database
from reserver.model.storage.charges import HOST, PROJECT


def among(database: Database, scopes: Collection[str]) -> set[str]:
    """Those of these counters' scopes for which a write would have to wait now."""
    counters, hosts = schema.counters.c, schema.hosts.c
    wanted = [each for each in scopes if each.startswith((HOST, PROJECT))]
    names = [each.removeprefix(HOST) for each in wanted if each.startswith(HOST)]

    def find(connection: sa.Connection) -> set[str]:
        def skipped(query: sa.Select[Any]) -> set[str]:
            every = set(connection.execute(query))
            free = connection.execute(query.with_for_update(skip_locked=True))
            return {first for first, *_ in every.difference(free)}

        locked = skipped(sa.select(counters.scope, counters.name).where(counters.scope.in_(wanted)))
        if names:
            locked |= {HOST + n for n in skipped(sa.select(hosts.id).where(hosts.id.in_(names)))}
        return locked

    return database.write(find)
