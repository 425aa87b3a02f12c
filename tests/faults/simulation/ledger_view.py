"""The ledger at one moment, read with plain SQL. It leaves out the intervals, which are derived."""

import functools
import json
import types

_COLUMNS = {
    "reservations": "id, state, cause, owner, expires_at, request, kind, created_at, since, "
    "priority, serial, earmark",
    "instances": "id, state, spec, move, reservation_id, project, lifetime, slot, eviction, usage",
    "claims": "id, instance_id, reservation_id, number, host, state, allocations, disk, started, "
    "unheard, imported, purpose",
    "bookings": "id, name, live_name, state, spec, slots, opens_at, starts_at, ends_at",
    "maintenance": "id, live_name, state, hosts, opens_at, starts_at, ends_at",
    "hosts": "id, rack, aggregates, fenced, disabled, agent, conflict_until",
}
_JSON = {"request", "earmark", "spec", "move", "lifetime", "slot", "eviction", "usage"}
_JSON |= {"allocations", "slots", "hosts", "aggregates"}


class LedgerView:
    """Each table is a dict of rows by id. Nobody may change a row, since views share them."""

    def __init__(self, db):
        for table, columns in _COLUMNS.items():
            found = db.execute(f"SELECT {columns} FROM {table}")
            setattr(self, table, {row[0]: _row(columns, row) for row in found})
        self.counters = {(s, n): (u, c) for s, n, u, c in db.execute("SELECT * FROM counters")}


@functools.lru_cache(4096)
def _row(columns, values):
    pairs = zip(columns.split(", "), values, strict=True)
    return types.SimpleNamespace(**{n: json.loads(v) if v and n in _JSON else v for n, v in pairs})


def is_live(instance):
    return instance.state not in ("failed", "released", "evicted")


def keeps_disk(spec):
    return spec.get("at_end") != "release"


def vcpus(allocations):
    """By provider."""
    return {path: each["VCPU"] for path, each in allocations.items() if "VCPU" in each}


def host_of(path):
    return path.partition("/")[0]
