"""The promises about bookings, evictions and the queue, checked from one write to the next."""

import collections
import math

from tests.faults.simulation.broken import require
from tests.faults.simulation.holdings import QUOTA, holdings, load, rank
from tests.faults.simulation.ledger_view import host_of, is_live, keeps_disk, vcpus

GRACE_MS, STARVE_MS = 500, 500


class TimePromises:
    def __init__(self, world, capacity, optimistic):
        self._world, self._capacity, self._optimistic = world, capacity, optimistic
        self._before, self.held, self._used = None, {}, {}
        # What callers have asked for, by id. A call that got no answer may still have been obeyed.
        self.released, self.cancelled, self.extended = set(), set(), set()
        self.may_end = set()  # the instances that were ever pre-emptible or had an end
        self._wanted = []  # the time of each check, and what was used or promised then
        self._ever_lost = set()  # hosts
        self._unserved = None, 0
        self.patience_ms = 0  # for the head of the queue to get its earmark; 0 during faults

    def check(self, view, used):
        now, held = self._world.ms, holdings(view)
        before, had = self._before or view, self.held
        self._before, self.held, self._used = view, held, used
        wanted = collections.Counter(used)
        for each in held.values():
            wanted[each.path] += each.amount * (each.kind != "instance")
        self._wanted.append((now, wanted))
        for id, each in view.bookings.items():
            self._booking(view, before.bookings.get(id, each), each, now)
        for id, each in view.instances.items():
            if (was := before.instances.get(id)) is not each:
                self._usage(each)
                if each.project == "default":
                    self._lifetime(view, before, was, each, now)
                    self._eviction(view, before, was, each, now)
        self._slot_counters(view)
        if held != had:
            self._booked_room(now)
            self._earmarked_room(had, now)

    def _size(self, path):
        """The optimistic driver leaves the hosts' capacity unguarded."""
        if path == QUOTA:
            return self._world.quota
        return math.inf if self._optimistic else self._capacity[path]

    def _see(self, what):
        self._world.seen[what] += 1

    # Bookings

    def _booking(self, view, was, booking, now):
        if was is not booking:
            kept = was.starts_at == booking.starts_at and was.ends_at <= booking.ends_at
            require(kept, "13: a booking lost some of its window")
            if was.state != booking.state:
                self._see(f"booking {booking.state}")
            if was.slots != booking.slots:
                self._see("booking placed again")
            if was.ends_at < booking.ends_at:
                self._see("booking extended")
        if not booking.live_name:
            is_over = booking.ends_at <= now or booking.id in self.cancelled
            never_was = was.state == "refused"
            require(is_over or never_was, f"13: a booking is {booking.state} before its end")
            return
        sizes = [sum(vcpus(allocations).values()) for _, allocations, _ in booking.slots]
        asked = [booking.spec["resources"]["VCPU"]] * booking.spec.get("count", 1)
        require(sizes == asked, "13: a booking lacks some of its slots")
        for window in view.maintenance.values():
            first = max(now, window.starts_at, booking.starts_at)
            if window.live_name and first < min(window.ends_at, booking.ends_at):
                closed = any(host in window.hosts for host, *_ in booking.slots)
                require(not closed, "13: a slot is on a host that has maintenance")

    def _booked_room(self, now):
        firm = [each for each in self.held.values() if each.is_firm and each.kind != "head"]
        for path, at in {(h.path, max(now, h.start)) for h in firm if h.kind == "slot"}:
            needed = load(firm, path, at)
            require(needed <= self._size(path), f"13: {needed} of {path} is promised at {at}")

    def _slot_counters(self, view):
        in_use = {c.instance_id for c in view.claims.values() if c.state != "dropped"}
        taken = collections.Counter(
            (f"booked:{each.slot['booking']}", str(each.slot["number"]))
            for each in view.instances.values()
            if each.slot and (each.id in in_use or each.state == "evicted")
        )
        counted = {k: n for k, (n, _) in view.counters.items() if n and k[0].startswith("booked:")}
        require(counted == taken, f"1: the slots' counters are {counted}, not {taken}")
        require(all(n == 1 for n in taken.values()), "13: two instances have one slot")

    # Lifetimes and evictions

    def _lifetime(self, view, before, was, instance, now):
        end, booking = _end(instance), instance.slot and view.bookings.get(instance.slot["booking"])
        if end < math.inf or instance.spec.get("preemptible"):
            self.may_end.add(instance.id)
        if not is_live(instance):
            return
        require(not booking or end <= booking.ends_at, "13: an instance outlasts its booking")
        if was is None or instance.state == "held":
            return
        lifetime = instance.spec.get("lifetime", math.inf) * 1000
        if was.state in ("held", "evicted"):
            claim = max(_claims(view, instance), key=lambda each: each.number)
            began = before.reservations[claim.reservation_id].since
            least = min(began + lifetime, _end(was) if instance.slot else math.inf)
            require(least <= end <= now + lifetime, "14: an instance did not get its lifetime")
            if instance.slot:
                self._see("boot in a slot")
        elif end != _end(was) and instance.id not in self.extended:
            require(booking and end > _end(was), "14: a lifetime was changed unasked")
        elif end != _end(was):
            self._see("lifetime changed")

    def _eviction(self, view, before, was, instance, now):
        if was is None or not is_live(was):
            return
        is_gone = instance.state == "released" and instance.id not in self.released
        is_gone &= was.state != "held"
        if is_gone or instance.state == "evicted":
            require(is_gone != keeps_disk(instance.spec), "14: at_end was not obeyed")
            self._see("evicted and released" if is_gone else "evicted")
        if was.eviction or not (instance.eviction or is_gone):
            return
        booking = was.slot and view.bookings.get(was.slot["booking"])
        if booking and booking.state == "cancelled":
            self._see("evicted by a cancellation")
        elif now >= _end(was) - GRACE_MS:
            self._see("evicted by the clock")
        else:
            require(was.spec.get("preemptible"), "14: firm work was evicted before its time")
            self._preemption(view, before, was, now)

    def _preemption(self, view, before, victim, now):
        """The same write must give the room to somebody, who lacked it and now has enough."""
        own = [each.allocations for each in _claims(before, victim) if each.state != "dropped"]
        paths = {path for each in own for path in vcpus(each)}
        has_disk = any("DISK_GB" in amounts for each in own for amounts in each.values())
        frees_disk = has_disk and not keeps_disk(victim.spec)
        changed = (r for r in view.reservations.values() if r is not before.reservations.get(r.id))
        if frees_disk and any(_evicts_for_disk(each.earmark, victim) for each in changed):
            return  # The holdings have only VCPUs.
        # An agent also goes by its host's total, which a foreign guest on one node may exceed.
        overfull = {host_of(p) for p in paths if self._used[p] > self._capacity[p]}
        takers = []
        for each in self.held.values():
            is_near = each.path in paths or host_of(each.path) in overfull
            if (not is_near and not frees_disk) or each.rank <= rank(victim.spec):
                continue
            if each.kind == "slot" and (since := view.bookings[each.owner[0]].opens_at) <= now:
                takers.append((each, self._most_wanted(each.path, since, self._wanted)))
            elif each.kind == "earmark":
                taker = view.reservations[each.owner]
                if taker is not before.reservations.get(each.owner):
                    most = self._most_wanted(each.path, taker.created_at, self._wanted[:-1])
                    takers.append((each, most + each.amount))
        require(takers, "14: an instance was evicted for nobody")
        lacked = any(most > self._capacity.get(each.path, most) for each, most in takers)
        require(
            lacked or frees_disk or overfull, "14: an instance was evicted for work that had room"
        )
        self._see(f"evicted for {'a booking' if takers[0][0].kind == 'slot' else 'a request'}")

    def _most_wanted(self, path, since, history):
        """A decision may be as old as the request for which it is made."""
        most = 0
        for at, wanted in reversed(history):
            most = max(most, wanted[path])
            if at < since:
                break
        return most

    def _usage(self, instance):
        size, periods = instance.spec.get("resources", {}), instance.usage or [[0, {}]]
        if instance.state == "evicted":
            size = {name: n for name, n in size.items() if name == "DISK_GB"}
        elif instance.state == "held" or not is_live(instance):
            size = {}
        if instance.project != "(foreign)":
            metered = periods[-1][1]
            require(metered == size, f"a {instance.state} instance of {size} is metered {metered}")

    # Earmarks

    def _earmarked_room(self, had, now):
        marks = [each for each in self.held.values() if each.kind in ("earmark", "head")]
        for mark in marks:
            if had.get(mark[:3]) == mark:
                for each in self.held.values():
                    if each.path == mark.path and each.kind in ("instance", "slot"):
                        self._not_overtaken(mark, had.get(each[:3]), each, now)
                continue
            self._see(f"{mark.kind} mark")
            if mark.kind == "earmark" and mark.covers(now):
                staying = (each for each in self.held.values() if each.kind == "instance")
                needed = mark.amount + load(staying, mark.path, now)
                require(needed <= self._size(mark.path), "14: the evictions do not let it fit")

    def _not_overtaken(self, mark, was, new, now):
        since = new.start if was is None or was.amount < new.amount else was.end
        at = max(now, since, mark.start)
        slot = self.held.get(("slot", new.slot, new.path))
        if at >= min(new.end, mark.end) or (slot and slot.amount >= new.amount):
            return
        if new.rank > mark.rank or (mark.kind == "head" and mark.rank > new.rank):
            return
        self._see(f"work beside a {mark.kind} mark")
        rest = (h for h in self.held.values() if h.kind in ("instance", "slot") and h != new)
        rest = [h for h in rest if h.is_firm and (new.is_firm or h.kind == "instance")]
        promise = (
            "15: the head was overtaken" if mark.kind == "head" else "14: an earmark was taken"
        )
        needed = load([*rest, new, mark], mark.path, at)
        require(needed <= self._size(mark.path), f"{promise} on {mark.path} by {new}")

    def check_queue(self, up):
        """Without faults, a request that starves and would fit gets an earmark, or one ahead."""
        view, now = self._before, self._world.ms
        if view.reservations:  # Before the first, the agents are still registering.
            self._ever_lost |= view.hosts.keys() - up
        self._ever_lost.update(host for each in view.maintenance.values() for host in each.hosts)
        pending = (r for r in view.reservations.values() if r.state == "pending")
        queue = (r for r in pending if r.request.get("queue_for") and not r.owner)
        starving = None
        for each in (
            sorted(queue, key=lambda r: (-r.priority, r.serial)) if self.patience_ms else ()
        ):
            if each.earmark:
                break
            if self._fits_empty_fleet(each.request):
                starving = each.id if now >= each.created_at + STARVE_MS else None
                break
            if "booking" not in each.request:  # It may be the head, and not yet be starving.
                break
        if starving is None or starving != self._unserved[0]:
            self._unserved = starving, now
        require(now - self._unserved[1] <= self.patience_ms, "15: the head has no earmark")

    def _fits_empty_fleet(self, request):
        if "group" in request or "booking" in request or "DISK_GB" in request["resources"]:
            return False
        size, least = (
            request["resources"]["VCPU"],
            request.get("min_count", request.get("count", 1)),
        )
        sound = (n for path, n in self._capacity.items() if host_of(path) not in self._ever_lost)
        return sum(n // size for n in sound) >= least and size * least <= self._world.quota


def _evicts_for_disk(mark, victim):
    if not mark or mark["kind"] != "earmark" or rank(mark["term"]) <= rank(victim.spec):
        return False
    return any(":DISK_GB" in amounts for amounts in mark["charges"].values())


def _end(instance):
    return instance.lifetime["ends_at"] if instance.lifetime else math.inf


def _claims(view, instance):
    return [each for each in view.claims.values() if each.instance_id == instance.id]
