"""The safety promises, checked with plain SQL against a simulated world."""

import bisect
import collections
import functools
import json
import types

GIVEN_UP = ("dropping", "dropped")
_loads = functools.lru_cache(1024)(json.loads)


class Broken(BaseException):
    """Not an Exception, so that the worker in whose write it is raised cannot swallow it."""


def require(condition, promise):
    if not condition:
        raise Broken(promise)


def rows(db, query):
    cursor = db.execute(query)
    names = [each[0] for each in cursor.description]
    return {row[0]: types.SimpleNamespace(**dict(zip(names, row, strict=True))) for row in cursor}


def vcpus(allocations):
    """By provider."""
    return {path: each["VCPU"] for path, each in _loads(allocations).items() if "VCPU" in each}


def check_hosts(hypervisor, capacity, may_boot_again=False):
    """What must hold on the hosts, whatever the ledger says."""
    load, running, disks = collections.Counter(), [], []
    for _, _, instance, state, disk, allocations in hypervisor.rows():
        if state == "running":
            running.append(instance)
        if state != "stopped":
            disks.append(disk)  # each try of a boot has its own, and a move inherits it
            load.update(vcpus(allocations))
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

    def check(self, writer=None):
        db = self._world.store.sql
        columns = "id, state, cause, owner, expires_at, request, kind, created_at"
        reservations = rows(db, f"SELECT {columns} FROM reservations")
        instances = rows(db, "SELECT id, state, spec, move, reservation_id, project FROM instances")
        columns = "id, instance_id, reservation_id, host, state, allocations, disk, started"
        claims = rows(db, f"SELECT {columns}, unheard, imported, purpose FROM claims")
        counters = {(s, n): (u, c) for s, n, u, c in db.execute("SELECT * FROM counters")}
        live = {id: i for id, i in instances.items() if i.state not in ("failed", "released")}
        used = self._hosts(counters, claims)
        self._quota(counters, {id: i for id, i in live.items() if i.project == "default"})
        self._groups(db, counters, instances, claims)
        self._guests(reservations, instances, claims)
        self._room(db, reservations, used)
        self._outcomes(reservations, claims, writer)
        for each in live.values():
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

    def _quota(self, counters, live):
        def size(spec):
            return spec["resources"]["VCPU"]

        wanted = {"INSTANCES": len(live), "VCPU": 0}
        for each in live.values():
            spec = _loads(each.spec)
            wanted["VCPU"] += max(size(spec), size(_loads(each.move or "{}").get("spec", spec)))
        for name, amount in wanted.items():
            used, ceiling = counters.get(("project:default", name), (0, 0))
            require(used == amount, f"1: the quota counts {used} {name}, not {amount}")
            require(used <= ceiling, f"1: {used} {name} are over the quota")

    def _groups(self, db, counters, instances, claims):
        racks = dict(db.execute("SELECT id, rack FROM hosts"))
        members = collections.defaultdict(set)  # by rule: each instance, with each of its domains
        for claim in claims.values():
            rule = _loads(instances[claim.instance_id].spec).get("group")
            if rule and claim.state not in GIVEN_UP:
                by = rule.get("domain", "host")
                domain = racks[claim.host] if by == "rack" else claim.host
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
        check_hosts(hypervisor, self.physical())
        for _, id, _, state, *_ in hypervisor.rows():
            claim = claims.get(id)
            require(claim is not None, "2: a guest has no claim")
            fence_said_so = claim.unheard and state == "stopped"
            require(claim.state != "dropped" or fence_said_so, "2: a guest is not counted")
            if state == "running":
                committed = reservations[claim.reservation_id].state == "committed"
                require(committed and claim.started, "2: a guest runs without a commit")
        disks = hypervisor.disks()
        for claim in claims.values():
            needed = claim.state in ("running", "stopping", "stopped")
            needed &= not claim.imported and claim.purpose != "adopt"
            if needed and instances[claim.instance_id].state != "released":
                require(claim.disk in disks, "a disk was erased that its instance still needs")

    def _room(self, db, reservations, used):
        heard_since = self._world.ms - self._world.timeouts.down_ms + 50
        query = "SELECT hosts.id FROM hosts JOIN agents ON agents.id = agent"
        query += " WHERE NOT fenced AND NOT disabled AND seen_at > ? AND conflict_until < ?"
        up = {host for (host,) in db.execute(query, (heard_since, self._world.ms))}
        free = {p: n - used[p] for p, n in self._capacity.items() if p.partition("/")[0] in up}
        self._rooms.append((self._world.ms, self.room(free)))
        for each in reservations.values():
            is_asked = each.kind == "boot" and "project" not in _loads(each.request)
            if is_asked and (each.state == "pending" or each.id not in self._before):
                rooms, request = self._rooms[-1:], _loads(each.request)
                if each.id not in self._before:  # it may be refused before it is first stored
                    first = bisect.bisect_left(self._rooms, each.created_at, key=lambda r: r[0])
                    rooms = self._rooms[max(0, first - 1) :]
                slots = min(room(request) for _, room in rooms)
                if "group" in request or slots < request.get("min_count", request.get("count", 1)):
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
                request = _loads(now.request)
                least = request.get("min_count", request.get("count", 1))
                members = sum(c.started and c.reservation_id == id for c in claims.values())
                require(now.kind != "boot" or members >= least, "5: a gang is not whole")
        self._before = reservations
