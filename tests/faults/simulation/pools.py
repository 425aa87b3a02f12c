"""A storm in which hosts a and b keep their disks in one pool, which c joins and leaves."""

import collections

from reserver.model import ids
from reserver.worker.operations.planned_moves import Call
from tests.faults.simulation.broken import require
from tests.faults.simulation.promises import Promises
from tests.faults.simulation.storm import OVERFULL, Storm

POOL = "nfs"


class PoolPromises(Promises):
    size = 0
    _used = 0

    def check_ledger(self, view, writer):
        before, (self._used, _) = self._used, view.counters[f"host:{POOL}", ":DISK_GB"]
        # An import records what is, even past a ceiling.
        may_overfill = self._optimistic or writer == "admin"
        require(self._used <= max(self.size, before) or may_overfill, "1: the pool is overfull")
        self._closed = view.hosts[POOL].disabled
        self._sharing = {name for name, each in view.hosts.items() if "shared" in each.aggregates}
        disks = collections.Counter()
        for claim in view.claims.values():
            eviction = view.instances[claim.instance_id].eviction or {}
            if claim.state == "dropped" and eviction.get("kept") != claim.number:
                continue
            require(claim.host != POOL, "a guest was placed on the pool")
            for path, resources in claim.allocations.items():
                if "DISK_GB" in resources:
                    pooled = claim.host in self._sharing
                    require((path == POOL) == pooled, f"1: {claim.host} has a disk on {path}")
                    if pooled:
                        disks[claim.disk] = max(disks[claim.disk], resources["DISK_GB"])
        require(self._used == disks.total(), f"1: the pool counts {self._used}, not {disks}")
        slots = (slot for b in view.bookings.values() if b.live_name for slot in b.slots)
        marks = (r.earmark["charges"] for r in view.reservations.values() if r.earmark)
        self._promised = sum(each.get(POOL, {}).get("DISK_GB", 0) for _, each, _ in slots)
        self._promised += sum(each.get(f"host:{POOL}", {}).get(":DISK_GB", 0) for each in marks)
        super().check_ledger(view, writer)

    def room(self, free):
        without_disk, sharing = super().room(free), self._sharing
        in_pool = 0 if self._closed else max(0, self.size - self._used - self._promised)

        def instances(request):
            size, cpus = (request["resources"].get(each) for each in ("DISK_GB", "VCPU"))
            if not size:
                return without_disk(request)
            slots = collections.Counter()
            for path, room in free.items():
                slots[path.partition("/")[0] in sharing] += max(0, room) // cpus
            return slots[False] + min(slots[True], in_pool // size)

        return instances


class PooledStorm(Storm):
    """The own disks of a and b are too small for anything, so they must be ignored."""

    promises_kind = PoolPromises

    def __init__(self, seed):
        self._sharing, self._regrouped = {"a", "b"}, False
        super().__init__(seed)
        self._acts += [self.edit_pool, self.grow_disk]
        self._weights += [self.random.choice([0, 0.7, 2]), 2]

    def add_hosts(self, hosts, books=None):
        if hosts:
            self.promises.size = self.random.choice([4, 6, 10])
            self.admin.fleet_import({"hosts": hosts, "pools": [self._pool()]})
        super().add_hosts(hosts, books)

    def request(self, cpus=1, **fields):
        request = super().request(cpus, **fields)
        if size := self.random.choice([0, 2, 2, 3]):
            request["resources"]["DISK_GB"] = size
        return request

    def grow_disk(self):
        if not (started := self._ids("instances WHERE state = 'running'")):
            return False
        id, size = self.random.choice(started), {"DISK_GB": self.random.choice([3, 4])}
        return self._begin(
            lambda ops: ops.moves.resize(id, size, Call("resize", "committed", ids.new()))
        )

    def edit_pool(self):
        if self._nested:
            return False
        if self.chance(0.4):
            return self.random.choice([self.admin.host_enable, self.admin.host_disable])(POOL)
        self._sharing, self._regrouped = self._sharing ^ {"c"}, True
        return self.admin.fleet_import({"hosts": [self._entry("c")]})

    def _excused(self):
        return super()._excused() + OVERFULL * self._regrouped

    def _pool(self):
        inventory = {"DISK_GB": self.promises.size}
        return {"name": POOL, "inventory": inventory, "aggregates": ["shared"]}

    def _entry(self, host):
        entry = super()._entry(host)
        inventory = entry.get("inventory", {}) | {"DISK_GB": 1000 if host == "c" else 1}
        return entry | {"inventory": inventory, "aggregates": ["shared"] * (host in self._sharing)}
