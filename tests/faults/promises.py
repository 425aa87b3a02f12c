"""The safety promises, checked with plain SQL against a simulated world."""

import collections
import json
import types


class Broken(BaseException):
    """Not an Exception, so that the worker in whose write it is raised cannot swallow it."""


def require(condition, promise):
    if not condition:
        raise Broken(promise)


def _rows(db, query):
    cursor = db.execute(query)
    names = [each[0] for each in cursor.description]
    return {row[0]: types.SimpleNamespace(**dict(zip(names, row, strict=True))) for row in cursor}


def _vcpus(allocations):
    return sum(each.get("VCPU", 0) for each in json.loads(allocations).values())


class Promises:
    def __init__(self, world, capacity):
        self._world, self._capacity = world, capacity
        self._before = {}  # each reservation, when last seen
        self._found_no_room = set()

    def check(self, writer=None):
        db = self._world.store.sql
        columns = "id, state, cause, owner, expires_at, request, kind"
        reservations = _rows(db, f"SELECT {columns} FROM reservations")
        instances = _rows(db, "SELECT id, state, project, spec FROM instances")
        columns = "id, instance_id, reservation_id, host, state, allocations, domain, disk, started"
        claims = _rows(db, f"SELECT {columns}, unheard FROM claims")
        used = self._counters(db, instances, claims)
        self._guests(reservations, instances, claims)
        self._room(db, reservations, used)
        self._outcomes(reservations, claims, writer)

    def _counters(self, db, instances, claims):
        shares, domains = collections.defaultdict(list), collections.defaultdict(set)
        for claim in claims.values():
            if claim.state != "dropped":
                shares[claim.host, claim.instance_id].append(_vcpus(claim.allocations))
            if claim.domain is not None and claim.state not in ("dropping", "dropped"):
                domains[claim.instance_id].add(claim.domain)
        counters = {(s, n): (u, c) for s, n, u, c in db.execute("SELECT * FROM counters")}
        for key, (count, ceiling) in counters.items():
            require(0 <= count <= ceiling or key[0].startswith("moves:"), f"1: {key} is at {count}")
        used = {}
        for host in self._capacity:
            used[host] = counters.get((f"host:{host}", ":VCPU"), (0,))[0]
            here = [each for (there, _), each in shares.items() if there == host]
            # Two claims of one instance share room only if they are a resize in place.
            least, most = sum(map(max, here)), sum(map(sum, here))
            require(least <= used[host] <= most, f"1: {host} counts {used[host]}, not {least}")
        live = [each for each in instances.values() if each.state not in ("failed", "released")]
        counted = counters.get(("project:default", "INSTANCES"), (0,))[0]
        require(counted == len(live), "1: the quota counts other than the live instances")
        apart = [d for i in live if '"anti-affinity"' in i.spec for d in domains[i.id]]
        require(len(apart) == len(set(apart)), "1: anti-affine instances share a domain")
        return used

    def _guests(self, reservations, instances, claims):
        hypervisor, load = self._world.hypervisor, collections.Counter()
        running, in_use = [], []
        for host, id, instance, state, disk, allocations in hypervisor.rows():
            claim = claims.get(id)
            require(claim is not None, "2: a guest has no claim")
            fence_said_so = claim.unheard and state == "stopped"
            require(claim.state != "dropped" or fence_said_so, "2: a guest is not counted")
            if state == "running":
                committed = reservations[claim.reservation_id].state == "committed"
                require(committed and claim.started, "2: a guest runs without a commit")
                running.append(instance)
            if state != "stopped":
                in_use.append(disk)  # each try of a boot has its own, and a move inherits it
                load[host] += _vcpus(allocations)
        require(len(running) == len(set(running)), "2: an instance runs twice")
        require(len(in_use) == len(set(in_use)), "2: two guests use one disk")
        require(all(load[h] <= size for h, size in self._capacity.items()), "1: a host is overfull")
        disks = hypervisor.disks()
        for claim in claims.values():
            needed = claim.state in ("running", "stopping", "stopped")
            if needed and instances[claim.instance_id].state != "released":
                require(claim.disk in disks, "a disk was erased that its instance still needs")

    def _room(self, db, reservations, used):
        heard_since = self._world.ms - self._world.timing.down_ms + 50
        query = "SELECT hosts.id FROM hosts JOIN agents ON agents.id = agent"
        query += " WHERE NOT fenced AND NOT disabled AND seen_at > ?"
        free = [self._capacity[h] - used[h] for (h,) in db.execute(query, (heard_since,))]
        for each in reservations.values():
            if each.state == "pending" and each.kind == "boot":
                request = json.loads(each.request)
                slots = sum(room // request["resources"]["VCPU"] for room in free)
                if "group" in request or slots < request.get("min_count", request.get("count", 1)):
                    self._found_no_room.add(each.id)

    def _outcomes(self, reservations, claims, writer):
        for id, now in reservations.items():
            was = self._before.get(id)
            if was is None or was.state == now.state:
                continue
            require(was.state not in ("committed", "reverted"), "3: an outcome changed")
            require(was.state != "reverting" or now.state == "reverted", "3: a revert was undone")
            require(now.state == "reverting" or writer == was.owner, "a worker wrote with no lease")
            if now.state == "committed":
                require(self._world.ms <= was.expires_at, "3: a commit came after the deadline")
                request = json.loads(now.request)
                least = request.get("min_count", request.get("count", 1))
                members = sum(c.started and c.reservation_id == id for c in claims.values())
                require(now.kind != "boot" or members >= least, "5: a gang is not whole")
            if (was.state, now.kind, now.cause) == ("pending", "boot", "no-capacity"):
                require(id in self._found_no_room, "7: a request that fits was refused")
        self._before = reservations
