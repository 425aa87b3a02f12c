"""The safety promises, checked with plain SQL against a simulated world."""

import bisect
import collections
import functools
import json
import types

from tests.faults.simulation.broken import require
from tests.faults.simulation.ledger_view import LedgerView, host_of, is_live, keeps_disk, vcpus
from tests.faults.simulation.time_promises import TimePromises

GIVEN_UP = ("dropping", "dropped")
_loads = functools.lru_cache(1024)(json.loads)


def rows(db, query):
    cursor = db.execute(query)
    names = [each[0] for each in cursor.description]
    return {row[0]: types.SimpleNamespace(**dict(zip(names, row, strict=True))) for row in cursor}


def check_hosts(guests, capacity, may_boot_again=False):
    """What must hold on the hosts, whatever the ledger says."""
    load, running, disks = collections.Counter(), [], []
    for _, _, instance, state, disk, allocations in guests:
        if state == "running":
            running.append(instance)
        if state != "stopped":
            disks.append(disk)  # each try of a boot has its own, and a move inherits it
            load.update(vcpus(_loads(allocations)))
    require(len(running) == len(set(running)) or may_boot_again, "2: an instance runs twice")
    require(len(disks) == len(set(disks)), "2: two guests use one disk")
    require(all(n <= capacity[path] for path, n in load.items()), "1: a host is overfull")


class Promises:
    """`capacity` holds the VCPU of each provider, by path."""

    def __init__(self, world, capacity, optimistic):
        self._world, self._capacity, self._optimistic = world, capacity, optimistic
        self._before = {}  # each reservation, when last seen
        self._found_no_room = set()
        self._rooms = []  # the time of each check, and the room then
        self.racks_changed = False  # which may break a group by rack, through no claim's fault
        self.excess = collections.Counter()  # by host: what foreign guests took without asking
        self.time = TimePromises(world, capacity, optimistic)
        self.view = self.used = self.up = self._ledger_version = self._hosts_version = None

    def check(self, writer=None):
        """Most steps change only the ledger, or only a hypervisor, or only the time."""
        db = self._world.store.sql
        versions = db.execute("PRAGMA data_version").fetchone(), db.total_changes
        if is_new := versions != self._ledger_version:
            view, self._ledger_version = LedgerView(db), versions
            if is_new := self.view is None or vars(view) != vars(self.view):
                self.view = view
                self.check_ledger(view, writer)
        changes = self._world.hypervisor.db.total_changes
        if is_new or changes != self._hosts_version:
            self._hosts_version = changes
            self._guests(self.view.reservations, self.view.instances, self.view.claims)
        self._room(db, self.view)
        if is_new:
            self._outcomes(self.view.reservations, self.view.claims, writer)
        self.time.check_queue(self.up)

    def check_ledger(self, view, writer):
        reservations, live = view.reservations, list(filter(is_live, view.instances.values()))
        self.used = self._hosts(view.counters, view.claims)
        self._quota(view)
        self._groups(view.hosts, view.counters, view.instances, view.claims)
        self.time.check(view, self.used)
        for each in live:
            decided = reservations[each.reservation_id].state in ("committed", "reverted")
            require(not (decided and each.state == "held"), "5: a member was left behind")

    def physical(self):
        return {p: n + self.excess[p.partition("/")[0]] for p, n in self._capacity.items()}

    def _hosts(self, counters, claims):
        shares = {path: collections.defaultdict(list) for path in self._capacity}
        for claim in claims.values():
            for path, amount in (
                vcpus(claim.allocations).items() if claim.state != "dropped" else ()
            ):
                shares[path][claim.instance_id].append(amount)
        used = {}
        for path, size in self._capacity.items():
            host = path.partition("/")[0]
            used[path] = counters[f"host:{host}", f"{path.removeprefix(host)}:VCPU"][0]
            # Two claims of one instance share room only if they are a resize in place.
            least, most = (sum(map(each, shares[path].values())) for each in (max, sum))
            require(least <= used[path] <= most, f"1: {path} counts {used[path]}, not {least}")
            require(
                used[path] <= size + self.excess[host] or self._optimistic,
                f"1: {path} is at {used[path]}",
            )
        return used

    def _quota(self, view):
        wanted, booked = dict.fromkeys(("INSTANCES", "VCPU", "DISK_GB"), 0), 0
        placed = {each.instance_id for each in view.claims.values() if each.state not in GIVEN_UP}
        for each in (i for i in view.instances.values() if i.project == "default"):
            size = each.spec["resources"]
            is_restarting = each.state == "evicted" and each.id in placed
            if is_restarting or (is_live(each) and not each.eviction):
                grown = (each.move or {}).get("spec", each.spec)["resources"]
                for name in ("VCPU", "DISK_GB"):
                    wanted[name] += max(size.get(name, 0), grown.get(name, 0))
                wanted["INSTANCES"] += 1
                booked += size["VCPU"] if each.slot else 0
            elif each.eviction and keeps_disk(each.spec):
                wanted["DISK_GB"] += size.get("DISK_GB", 0)
        for name, amount in wanted.items():
            used, _ = view.counters.get(("project:default", name), (0, 0))
            require(used == amount, f"1: the quota counts {used} {name}, not {amount}")
        # A slot's quota is its booking's, which promise 13 checks for each instant.
        unbooked = wanted["VCPU"] - booked
        require(unbooked <= self._world.quota, f"1: {unbooked} VCPU are over the quota")

    def _groups(self, hosts, counters, instances, claims):
        members = collections.defaultdict(set)  # by rule: each instance, with each of its domains
        for claim in claims.values():
            rule = instances[claim.instance_id].spec.get("group")
            if rule and claim.state not in GIVEN_UP:
                by = rule.get("domain", "host")
                domain = hosts[claim.host].rack if by == "rack" else claim.host
                members[rule["name"], rule["policy"], by].add((claim.instance_id, domain))
        counted = sum(used for (scope, _), (used, _) in counters.items() if "group:" in scope)
        require(counted == sum(map(len, members.values())), "1: the groups' counters are wrong")
        for (name, policy, by), places in members.items():
            if by == "rack" and self.racks_changed:
                continue
            if policy == "anti-affinity":
                domains = [domain for _, domain in places]
                require(len(domains) == len(set(domains)), f"1: members of {name} share a {by}")
            else:
                at_rest = {domain for id, domain in places if not instances[id].move}
                require(len(at_rest) <= 1, f"1: members of {name} are apart")

    def _guests(self, reservations, instances, claims):
        hypervisor = self._world.hypervisor
        check_hosts(guests := hypervisor.rows(), self.physical())
        for _, id, _, state, *_ in guests:
            claim = claims.get(id)
            require(claim is not None, "2: a guest has no claim")
            fence_said_so = claim.unheard and state == "stopped"
            require(claim.state != "dropped" or fence_said_so, "2: a guest is not counted")
            if state == "running":
                committed = reservations[claim.reservation_id].state == "committed"
                require(committed and claim.started, "2: a guest runs without a commit")
        disks, own_disks = hypervisor.disks(), {}
        for claim in claims.values():
            instance = instances[claim.instance_id]
            if claim.started and instance.project == "default":
                same = own_disks.setdefault(instance.id, claim.disk) == claim.disk
                require(same, "10: an instance was started on another disk")
                is_kept = instance.state != "evicted" or claim.disk in disks
                require(is_kept, "10: an evicted instance's disk was erased")
            needed = claim.state in ("running", "stopping", "stopped")
            needed &= not claim.imported and claim.purpose != "adopt"
            if needed and instance.state != "released":
                require(claim.disk in disks, "a disk was erased that its instance still needs")

    def _room(self, db, view):
        now = self._world.ms
        query = "SELECT id FROM agents WHERE seen_at > ?"
        heard = {id for (id,) in db.execute(query, (now - self._world.timeouts.down_ms + 50,))}
        sound = (h for h in view.hosts.values() if not (h.fenced or h.disabled))
        self.up = {each.id for each in sound if each.agent in heard and each.conflict_until < now}
        windows = (each for each in view.maintenance.values() if each.live_name)
        usable = self.up.difference(*(w.hosts for w in windows if w.opens_at <= now + 50))
        free = {p: n - self.used[p] for p, n in self._capacity.items() if host_of(p) in usable}
        lent = collections.Counter()
        for each in self.time.held.values():
            if each.path in free and each.kind != "instance":
                free[each.path] -= each.amount
            elif not each.is_firm and each.end > now + 50:
                lent[each.path] += each.amount
        by_evicting = {path: n + lent[path] for path, n in free.items()}
        self._rooms.append((now, self.room(free), self.room(by_evicting)))
        for each in view.reservations.values():
            request = each.request
            is_asked = each.kind == "boot" and "project" not in request
            if is_asked and (each.state == "pending" or each.id not in self._before):
                rooms = self._rooms[-1:]
                if each.id not in self._before:  # it may be refused before it is first stored
                    first = bisect.bisect_left(self._rooms, each.created_at, key=lambda r: r[0])
                    rooms = self._rooms[max(0, first - 1) :]
                which = 1 if request.get("preemptible") else 2
                least = request.get("min_count", request.get("count", 1))
                is_bound = "group" in request or "booking" in request
                if is_bound or min(room[which](request) for room in rooms) < least:
                    self._found_no_room.add(each.id)

    def room(self, free):
        """A function that says how many instances of a request had room at this moment."""
        return lambda request: sum(max(0, n) // request["resources"]["VCPU"] for n in free.values())

    def _outcomes(self, reservations, claims, writer):
        for id, now in reservations.items():
            was = self._before.get(id)
            if (was.state if was else "pending", now.kind, now.cause) == (
                "pending",
                "boot",
                "no-capacity",
            ):
                require(id in self._found_no_room, "7: a request that fits was refused")
            if was is None or was.state == now.state:
                continue
            require(was.state not in ("committed", "reverted"), "3: an outcome changed")
            require(was.state != "reverting" or now.state == "reverted", "3: a revert was undone")
            require(now.state == "reverting" or writer == was.owner, "a worker wrote with no lease")
            if now.state == "committed":
                require(self._world.ms <= was.expires_at, "3: a commit came after the deadline")
                request = now.request
                least = request.get("min_count", request.get("count", 1))
                members = sum(c.started and c.reservation_id == id for c in claims.values())
                require(now.kind != "boot" or members >= least, "5: a gang is not whole")
        self._before = reservations
