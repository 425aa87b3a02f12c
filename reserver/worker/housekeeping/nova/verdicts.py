"""Decides, one consumer or server at a time, whether the ledger and Nova disagree.

The hypervisors' lists only say whom to ask about. Every verdict rests on Nova's answers about that
very consumer, given after the snapshot was taken.
"""

import collections
import functools
from typing import NamedTuple

from reserver.model.text import timestamp
from reserver.worker.housekeeping.nova.client import Hypervisor, Migration, Nova, Server
from reserver.worker.housekeeping.nova.snapshot import Entry, Snapshot

LEAKED = "leaked-allocation"
_UNSETTLED = "unsettled-allocation"
_MISPLACED = "misplaced-allocation"
_MISSING = "missing-allocation"

_SUCCEEDED = ("confirmed", "completed", "done")
# "finished" is not among them: such a resize holds its source until it is confirmed.
_ENDED = (*_SUCCEEDED, "reverted", "cancelled", "failed", "error")
# Work that has taken longer is reported. Nothing is ever freed because of its age.
_STUCK_MS = 24 * 3600 * 1000


class Verdict(NamedTuple):
    kind: str
    id: str
    why: str
    server: str | None = None  # of a migration, whose own allocation the verdict also rests on


class Comparison:
    """Its methods may run on several threads at once."""

    def __init__(
        self, nova: Nova, ledger: Snapshot, residents: dict[Hypervisor, list[str]]
    ) -> None:
        self._nova, self._ledger = nova, ledger
        self._hypervisors = {each.id: each for each in residents}
        self._services: dict[str, set[str]] = collections.defaultdict(set)  # by server
        # The hypervisors of one service share a list.
        for service, ids in {h.service.host: ids for h, ids in residents.items()}.items():
            for id in ids:
                self._services[id].add(service)
        self._migrations_on = functools.cache(nova.migrations_on)
        self._moving_unseen = functools.cache(self._find_moving_unseen)

    def suspects(self) -> list[str]:
        """All but the servers whose allocation is on just the host that lists them."""
        entries, versions = self._ledger.entries, self._ledger.versions
        unheld = (id for id in self._services if id not in versions or not versions[id][2])
        return sorted({*unheld, *(id for id in entries if not self._is_as_listed(entries[id]))})

    def members(self) -> dict[str, list[str]]:
        """The servers that Nova lists, by the group that the ledger remembers for them."""
        found = collections.defaultdict(list)
        for entry in self._ledger.entries.values():
            if entry.group and entry.id in self._services:
                found[entry.group].append(entry.id)
        return found

    def verdict(self, id: str) -> Verdict | None:
        entry, server = self._ledger.entries.get(id), self._nova.server(id)
        if entry is None:
            if server and server.node and not _is_busy(server):
                return Verdict(_MISSING, id, f"Nova has it on {server.node}")
            return None
        if server:
            return self._of_server(entry, server)
        if entry.server and (owner := self._nova.server(entry.server)):
            if found := [m for m in self._nova.migrations_of(owner.id) if m.uuid == id]:
                return self._of_migration(entry, found[0], owner)
            return Verdict(_UNSETTLED, entry.id, f"Nova shows no such migration of {owner.id}")
        return self._of_unknown(entry)

    def _is_as_listed(self, entry: Entry) -> bool:
        if len(entry.hosts) != 1 or not (hypervisor := self._hypervisors.get(min(entry.hosts))):
            return False
        return self._services.get(entry.id) == {hypervisor.service.host}

    def _nodes(self, entry: Entry) -> set[str]:
        """Its hosts, by Nova's names for them."""
        known = self._hypervisors
        return {known[id].name if id in known else name for id, name in entry.hosts.items()}

    def _of_server(self, entry: Entry, server: Server) -> Verdict | None:
        nodes = self._nodes(entry)
        if nodes == {server.node}:
            return None
        if _is_busy(server):
            since = max(entry.since, int(server.updated.timestamp() * 1000))
            return self._if_stuck(entry, since, f"Nova's server is {server.task or server.state}")
        if server.node is None:
            return Verdict(_MISPLACED, entry.id, f"Nova's server is {server.state}, and on no host")
        if server.node in nodes and nodes - {server.node} <= self._evacuated_from(server):
            return None
        return Verdict(_MISPLACED, entry.id, f"Nova has it on {server.node}")

    def _evacuated_from(self, server: Server) -> set[str | None]:
        """The hosts that will free their share when their compute service returns."""
        migrations = self._nova.migrations_of(server.id)
        done = (m for m in migrations if (m.migration_type, m.status) == ("evacuation", "done"))
        return {m.source_node for m in done} & {h.name for h in self._hypervisors.values()}

    def _of_migration(self, entry: Entry, migration: Migration, server: Server) -> Verdict | None:
        said = f"this migration of {server.id} has the status {migration.status}"
        if migration.status == "finished" and server.state == "resized":
            return None  # Its user may take any time to confirm it.
        if migration.status not in _ENDED or _is_busy(server) or server.state == "resized":
            return self._if_stuck(entry, entry.since, said)
        # Nova may have failed to hand the allocation back, and then the guest runs on this one.
        own = self._ledger.entries.get(server.id)
        counted = server.node is None or (own is not None and server.node in self._nodes(own))
        has_left = server.state != "error" and server.node not in self._nodes(entry)
        if counted and (migration.status in _SUCCEEDED or has_left):
            return Verdict(LEAKED, entry.id, said, server.id)
        why = f"{said}, and its guest may still need the room"
        return Verdict(_UNSETTLED, entry.id, why, server.id)

    def _of_unknown(self, entry: Entry) -> Verdict | None:
        """Nova has said 404, as it also does of a migration or of another service's consumer."""
        server = entry.server or entry.id
        what = f"its server {server}" if entry.server else "its server"
        if self._nova.has_deleted(server):
            return Verdict(LEAKED, entry.id, f"Nova has deleted {what}")
        if entry.id in self._services or server in self._services:
            why = f"Nova cannot show {what}, although a hypervisor lists it; it may lack a mapping"
            return Verdict(_UNSETTLED, entry.id, why)
        if not entry.hosts or entry.hosts.keys() - self._hypervisors.keys():
            return Verdict(_UNSETTLED, entry.id, "Nova knows neither it nor its host")
        for host in entry.hosts:
            for migration in self._migrations_on(self._hypervisors[host]):
                if migration.uuid == entry.id:
                    owner = self._nova.server(migration.server)
                    if owner is None:
                        return Verdict(_UNSETTLED, entry.id, f"Nova cannot show {migration.server}")
                    return self._of_migration(entry, migration, owner)
        if hidden := self._moving_unseen().get(entry.project):
            return Verdict(_UNSETTLED, entry.id, f"it may be a hidden migration of {hidden}")
        if not entry.marked and (not entry.like_a_server or self._nova.knows_of_zun()):
            why = "Nova does not know it, and it may belong to another service"
            return Verdict(_UNSETTLED, entry.id, why)
        return Verdict(LEAKED, entry.id, "Nova has no such server or migration")

    def _find_moving_unseen(self) -> dict[str, str]:
        """By project, a server in a move that neither the ledger nor Nova's list accounts for."""
        entries = self._ledger.entries
        return {
            server.project: server.id
            for server in self._nova.moving_servers()
            if not (server.id in entries and entries[server.id].migrations)
            and all(each.status in _ENDED for each in self._nova.migrations_of(server.id))
        }

    def _if_stuck(self, entry: Entry, since: int, said: str) -> Verdict | None:
        if self._ledger.now - since < _STUCK_MS:
            return None
        return Verdict(
            _UNSETTLED, entry.id, f"{said}, and has been waited for since {timestamp(since)}"
        )


def _is_busy(server: Server) -> bool:
    return server.task is not None or server.state == "building"
