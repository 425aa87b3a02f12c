"""Remembers what did not fit, so that it is tried again only when enough room has appeared."""

import collections
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from reserver.model.query import PlacementQuery
from reserver.scheduler.state.snapshot import Snapshot

_MOST_HOSTS = 500  # with more than these, trying again is cheaper than adding up their room

# What is free on a host in all, by class, and how many hosts have just that.
_Room = list[tuple[dict[str, int], int]]


class _Shortfall(NamedTuple):
    instances: int
    version: int  # of the snapshot
    pool_gains: int
    members: Mapping[str, int]


class Shortfalls:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._known: dict[Hashable, _Shortfall] = {}
        self._room: dict[int, _Room | None] = {}  # that has appeared since each version
        self._room_version = 0

    def note(self, key: Hashable, query: PlacementQuery, instances: int) -> None:
        """The query lacks room for this many instances, with no charge that is not stored."""
        version, gains = self._snapshot.version, self._snapshot.pools.gains
        self._known[key] = _Shortfall(instances, version, gains, dict(query.members))

    def keep_only(self, keys: set[Hashable]) -> None:
        self._known = {key: self._known[key] for key in keys & self._known.keys()}

    def may_fit(
        self, key: Hashable, query: PlacementQuery, exact: bool, any_gain: bool = False
    ) -> bool:
        """`exact` says that the snapshot holds no charge that is not stored. With `any_gain`, the
        query may get more than the snapshot shows as free.
        """
        known, request = self._known.get(key), query.request
        if not known or (known.pool_gains, known.members) != (
            self._snapshot.pools.gains,
            query.members,
        ):
            return True
        if (room := self._since(known.version)) is None or (room and any_gain):
            return True
        # What a request with `allow_flat` takes for its parts depends on the host.
        size = request.resources if request.allow_flat else request.size()
        most = sum(
            hosts * min((free.get(r, 0) // n for r, n in size.items()), default=known.instances)
            for free, hosts in room
        )
        if exact and not most:  # then that room need not be looked at again
            self._known[key] = known._replace(version=self._snapshot.version)
        return most >= known.instances

    def _since(self, version: int) -> _Room | None:
        snapshot = self._snapshot
        if self._room_version != snapshot.version:
            self._room, self._room_version = {}, snapshot.version
        if version not in self._room:
            rows = np.flatnonzero(snapshot.gained_at[: len(snapshot.hosts)] > version).tolist()
            alike = collections.Counter(map(self._free, rows[:_MOST_HOSTS]))
            room = [(dict(free), hosts) for free, hosts in alike.items()]
            self._room[version] = room if len(rows) <= _MOST_HOSTS else None
        return self._room[version]

    def _free(self, row: int) -> tuple[tuple[str, int], ...]:
        return tuple(self._snapshot.free_by_class(row).items())
