"""Maintenance windows: they keep bookings off their hosts, and empty those hosts in time.

A window changes nothing in its hosts' rows. Its intervals keep new work out, so the hosts return
when it is over, even if nothing runs at that moment.
"""

from msgspec.structs import replace

from reserver.errors import BadInput, Refused
from reserver.ledger.reader import Reader
from reserver.model import ids
from reserver.model.specs.request import Request
from reserver.model.specs.term import Term
from reserver.model.states import GIVEN_UP
from reserver.model.storage import charges, timeline
from reserver.model.storage.intervals import write_window
from reserver.model.storage.records import InstanceRecord, MaintenanceRecord
from reserver.model.storage.write_set import WriteSet
from reserver.worker.execution.runner import Runner, Timer
from reserver.worker.operations.moves import Moves
from reserver.worker.operations.planned_moves import Call
from reserver.worker.operations.time import windows
from reserver.worker.operations.time.booking_reviews import BookingReviews
from reserver.worker.planning.plans import Ask
from reserver.worker.queries import lookup
from reserver.worker.queries import windows as stored
from reserver.worker.runtime.loop import on_loop

_LOOK_AGAIN_MS = 30_000
_TRIES = 5
_STILL_MOVING = "its move has not ended"


class Maintenance:
    def __init__(self, runner: Runner, reviews: BookingReviews, moves: Moves) -> None:
        self.loop, self._ledger = runner.loop, runner.ledger
        self._runner, self._reviews, self._moves = runner, reviews, moves
        runner.timers.append(Timer(_due, self._tend))

    @on_loop
    def create(self, id: str, name: str, hosts: list[str], term: Term) -> MaintenanceRecord:
        """The slots in its way are placed again first, which their owners do not notice."""
        excluded = dict.fromkeys(hosts, "is to have maintenance")
        for _ in range(_TRIES):  # Another booking may come in between.
            earlier, bookings = self._ledger.read(_in_the_way, id, name, hosts, term)
            if earlier:
                return earlier
            for booking in bookings:
                self._reviews.clear(booking, excluded, term)
            record = self._new(id, name, hosts, term)
            if self._runner.records.write(write_window(WriteSet(), None, record)):
                self._runner.selector.invalidate(hosts)
                self._tend(id)
                return self._ledger.read(windows.read, MaintenanceRecord, id)
        raise Refused("new bookings keep taking these hosts, so try again")

    @on_loop
    def cancel(self, id: str) -> None:
        """Moves that have begun go on."""
        self._ledger.decide(_close, id, "cancelled")

    def _new(self, id: str, name: str, hosts: list[str], term: Term) -> MaintenanceRecord:
        opens_at = term.start - self._runner.timeouts.maintenance_lead_ms
        return MaintenanceRecord(
            id=id,
            version=ids.number(),
            rev=ids.number(),
            name=name,
            live_name=stored.live_name(name),
            hosts=tuple(hosts),
            opens_at=opens_at,
            starts_at=term.start,
            ends_at=term.end,
            due_at=opens_at,
            created_at=self._ledger.now(),
        )

    def _tend(self, id: str) -> None:
        if (window := self._ledger.decide(_take_turn, id)) is None:
            return
        now, hosts = self._ledger.now(), list(window.hosts)
        residents = self._ledger.read(_residents, window)
        left = [each.id for each in residents if not (each.move or each.eviction)]
        stuck: dict[str, str] = {}
        # A live move spares the guest a restart. Halfway to the start, being in time matters more.
        began = max(window.opens_at, window.created_at)
        is_early = now - began < max((window.starts_at - began) // 2, _pause(window) // 2)
        for live in (True, False) if is_early else (False, True):
            if left:
                call = Call("live-move" if live else "move", "committed", ids.new())
                answer = self._moves.begin(left, Ask(Request(), hosts), call)
                failed = {each.instance: each.reason for each in answer.failed}
                stuck = {
                    id: stuck[id] if live and id in stuck else why for id, why in failed.items()
                }
                left = list(stuck)
        if now >= window.starts_at:
            stuck |= {each.id: _STILL_MOVING for each in residents if each.move}
        self._ledger.decide(_note_stuck, id, stuck)


def _due(reader: Reader, now: int, limit: int) -> list[str]:
    return reader.due(MaintenanceRecord, now, limit)


def _pause(window: MaintenanceRecord) -> int:
    return max(1, min(_LOOK_AGAIN_MS, (window.starts_at - window.opens_at) // 10))


def _in_the_way(
    reader: Reader, id: str, name: str, hosts: list[str], term: Term
) -> tuple[MaintenanceRecord | None, list[str]]:
    """The window that this call repeats, or else the bookings that have slots there."""
    repeated = reader.records(MaintenanceRecord, [id]).get(id)
    if earlier := repeated or stored.live(reader, MaintenanceRecord, name):
        has = earlier.hosts, earlier.starts_at, earlier.ends_at
        if repeated or has == (tuple(hosts), term.start, term.end):
            return earlier, []
        raise BadInput(f"name: a maintenance window is already named {name!r}")
    lookup.residents(reader, hosts)  # It refuses a host that cannot be emptied.
    rows = (i for each in reader.intervals(charges.HOST + h for h in hosts).values() for i in each)
    return None, sorted(
        {i.owner for i in rows if i.kind == timeline.SLOT and i.term.overlaps(term)}
    )


def _take_turn(reader: Reader, id: str) -> tuple[WriteSet, MaintenanceRecord | None]:
    """Of the daemons that find it due, only one goes on."""
    old, now = reader.records(MaintenanceRecord, [id]).get(id), reader.now()
    if old is None or old.due_at is None or old.due_at > now:
        return WriteSet(), None
    if now >= old.ends_at:
        return _close(reader, id, "ended")
    steps = (each for each in (old.starts_at, old.ends_at) if each > now)
    new = replace(old, due_at=min(now + _pause(old), *steps))
    return write_window(WriteSet(), old, new), new


def _residents(reader: Reader, window: MaintenanceRecord) -> list[InstanceRecord]:
    """Those that would still be there at its start."""
    there = {c.instance_id for c in reader.live_claims(window.hosts) if c.state not in GIVEN_UP}
    found = reader.records(InstanceRecord, there)
    return [found[id] for id in sorted(found) if found[id].term.end > window.starts_at]


def _note_stuck(reader: Reader, id: str, stuck: dict[str, str]) -> tuple[WriteSet, None]:
    old = windows.read(reader, MaintenanceRecord, id)
    state = "stuck" if stuck else "active" if reader.now() >= old.starts_at else "emptying"
    if old.live_name is None or (old.state, old.stuck) == (state, stuck):
        return WriteSet(), None
    return write_window(WriteSet(), old, replace(old, state=state, stuck=stuck)), None


def _close(reader: Reader, id: str, state: str) -> tuple[WriteSet, None]:
    old = windows.read(reader, MaintenanceRecord, id)
    if old.live_name is None:
        return WriteSet(), None
    windows.close(new := replace(old, stuck={}), state)
    return write_window(WriteSet(), old, new), None
