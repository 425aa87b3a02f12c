"""What callers and operators do in time, during a storm. Everything lasts for only seconds."""

from reserver.ledger.reader import Reader
from reserver.model import ids
from reserver.model.specs.request import parse_request
from reserver.model.specs.term import Term
from reserver.model.specs.window import Window
from reserver.model.storage.records import BookingRecord
from reserver.worker.operations.admission import NewRequest
from tests.faults.simulation.broken import require
from tests.faults.simulation.ledger_view import LedgerView, host_of, is_live, vcpus

# A review may have met a fault, or a host may have been late, just before the faults ended.
_SLACK_MS = 5000


class TimedWork:
    """A part of `Storm`."""

    def timed_acts(self):
        pick = self.random.choice
        acts = {self.ask: 2, self.extend_instance: 1, self.start_evicted: 3, self.wait: 1}
        if self.books_room:
            acts |= {self.book: pick([0.5, 1.5]), self.boot_in_slot: 2.5}
            acts |= {self.extend_booking: 0.7, self.cancel_booking: 0.4}
        if self.random.random() < 0.3:
            acts |= {self.plan_maintenance: 0.7, self.cancel_maintenance: 0.2}
        if self.random.random() < 0.2:
            acts[self.rename_host] = 0.7
        return acts

    def timed_fields(self):
        pick = self.random.choice
        fields = pick([{}, {"lifetime": pick([1, 2, 4, 8])}]) | pick([{}, {}, {"priority": 1}])
        fields |= pick([{}, {}, {"preemptible": True}]) | pick([{}, {}, {"at_end": "release"}])
        return fields | pick([{}, {}, {"queue_for": pick([3, 8])}])

    def crowd(self):
        """Little is evicted or queued unless the fleet is nearly full when the faults begin."""
        pick, scene = self.random.choice, self.random.choice(["lent", "lent", "queue"])
        if self.books_room:
            self.book()
        fields = {"preemptible": True} if scene == "lent" else pick([{}, {"lifetime": 4}])
        fields |= pick([{}, {}, {"at_end": "release"}])
        self.at_once([self.request(2, count=4, min_count=1, **fields)])
        if scene == "queue":
            self.promises.time.patience_ms = 1600
            self.at_once([self.request(pick([2, 3]), count=pick([1, 2]), queue_for=pick([8, 20]))])
            for seconds in (0.6, 1.7):
                self.run(seconds)
                self.after_write(None)

    def extend_instance(self):
        if not (found := self._ids("instances WHERE state = 'running' AND project = 'default'")):
            return False
        id, lifetime = self.random.choice(found), self.random.choice([1, 3, 8, 600])
        self.promises.time.extended.add(id)
        return self._begin(lambda ops: ops.lifetimes.extend(id, lifetime, "someone"))

    def start_evicted(self):
        if not (found := self._ids("instances WHERE state = 'evicted'")):
            return False
        id = self.random.choice(found)
        return self._begin(lambda ops: ops.lifetimes.restart(id, ids.new(), None))

    def book(self):
        pick, id = self.random.choice, ids.new()
        raw = self.request(pick([1, 2, 2]), count=pick([1, 2, 3]))
        raw |= pick([{}, {"at_end": "release"}])
        raw |= pick([{}, {}, {}, {"group": pick(self.groups)}])
        start, length = self.ms + pick([0, 0, 1000, 3000]), pick([2000, 5000, 10_000, 600_000])
        window = pick([Window(start, start + length)] * 2 + [Window(None, None, length)])
        spec = parse_request(raw)

        def create(ops):
            booking = ops.new_bookings.create(id, id[:8], spec, window)
            kind = "booking" if window.start else "earliest booking"
            self.seen[f"{kind} {'accepted' if booking.slots else 'refused'}"] += 1

        self._begin(create)

    def boot_in_slot(self):
        if not (booking := self._some_booking()):
            return False
        pick = self.random.choice
        raw = {"booking": booking.name} | pick([{}, {}, {"count": 2}, {"resources": {"VCPU": 1}}])
        raw |= pick([{}, {}, {"lifetime": 2}, {"queue_for": 4}, {"at_end": "release"}])
        return self._ask_for(parse_request(raw | {"key": f"k{len(self.calls)}"}))

    def extend_booking(self):
        if not (booking := self._some_booking()):
            return False
        end = booking.ends_at + self.random.choice([1000, 5000])
        return self._begin(lambda ops: ops.bookings.extend(booking, end, "someone"))

    def cancel_booking(self):
        if not (booking := self._some_booking()):
            return False
        self.promises.time.cancelled.add(booking.id)
        return self._begin(lambda ops: ops.bookings.cancel(booking.id, "someone", 0))

    def plan_maintenance(self):
        pick, id = self.random.choice, ids.new()
        hosts, start = [pick(list(self.racks))], self.ms + pick([0, 1000, 4000])
        term = Term(start, start + pick([1000, 3000]))

        def create(ops):
            ops.maintenance.create(id, id[:8], hosts, term)
            self.seen["maintenance accepted"] += 1

        self._begin(create)

    def cancel_maintenance(self):
        if not (found := self._ids("maintenance WHERE live_name IS NOT NULL")):
            return False
        id = self.random.choice(found)
        return self._begin(lambda ops: ops.maintenance.cancel(id))

    def use_bookings(self):
        """Once all is at rest, nothing is overdue, and each booking that goes on gives its room."""
        view, long_ago = LedgerView(self.store.sql), self.ms - _SLACK_MS
        for each in (*view.bookings.values(), *view.maintenance.values()):
            require(not each.live_name or each.ends_at > long_ago, "6: a window did not end")
        for each in view.instances.values():
            is_late = is_live(each) and each.lifetime and each.lifetime["ends_at"] < long_ago
            require(not is_late, "6: an instance outlived its lifetime")
        lasting = (
            b for b in view.bookings.values() if b.live_name and b.ends_at > self.ms + 60_000
        )
        for booking in [each for each in lasting if each.starts_at <= self.ms]:
            self._use(booking.id)

    def _use(self, id):
        if not self._has_room(id):
            self.run(_SLACK_MS / 1000)
        # Room that was taken without asking is missed only at the booking's next review.
        is_unguarded = self.promises.excess or self.settings.scheduler_driver == "optimistic"
        if is_unguarded and not self._has_room(id):
            self.run(60)
        view = LedgerView(self.store.sql)
        booking = view.bookings[id]
        if booking.state == "degraded":
            return
        require(self._has_room(id), "13: a booking lacks its room, and is not degraded")
        if free := self._free_slots(view, booking):
            request = parse_request({"booking": booking.name, "count": len(free)})
            new = NewRequest(request, id=ids.new())
            self.workers[0].begin(lambda ops: ops.reservations.accept([new], "committed"))
            self.run()
            outcome = self.admin.show(new.id)
            why = outcome.reason or outcome.waiting
            require(outcome.state == "committed", f"13: a free slot gave no room: {why}")
            self.seen["booking used at rest"] += 1

    def _has_room(self, id):
        view = LedgerView(self.store.sql)
        needed = self.promises.used.copy()
        free = self._free_slots(view, view.bookings[id])
        paths = [each for _, allocations, _ in free for each in vcpus(allocations).items()]
        for path, amount in paths:
            needed[path] += amount
        up = self.promises.up
        return all(host_of(p) in up and needed[p] <= self.capacity[p] for p, _ in paths)

    def _free_slots(self, view, booking):
        taken = (view.counters.get((f"booked:{booking.id}", str(n)), [0])[0] for n in range(3))
        return [slot for slot, is_taken in zip(booking.slots, taken, strict=False) if not is_taken]

    def _some_booking(self):
        if found := self._ids("bookings WHERE live_name IS NOT NULL"):
            id = self.random.choice(found)
            return self.ledger.read(Reader.records, BookingRecord, [id])[id]
        return None
