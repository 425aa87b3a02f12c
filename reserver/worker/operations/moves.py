"""Plans moves, resizes and evacuations, and starts their flows."""

import functools
import itertools

from reserver.errors import NotFound, Refused
from reserver.ledger.reader import Reader
from reserver.model import ids
from reserver.model.kinds import KINDS
from reserver.model.messages import move_results, results
from reserver.model.query import Hints, MovingInstance, PlacementQuery, Rejection
from reserver.model.rules import claims, reservations
from reserver.model.specs import resize
from reserver.model.specs.request import Request, Resources
from reserver.model.storage.records import HostRecord, Move
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.model.text import host_command
from reserver.worker.execution.runner import Runner
from reserver.worker.guests import obstacles
from reserver.worker.hosts import restore
from reserver.worker.operations.in_flight import InFlight
from reserver.worker.queries import lookup
from reserver.worker.runtime.loop import on_loop
from reserver.worker.scheduling import move_planner

# The moves of one reservation, or why some instances do not move.
Outcome = tuple[str | None, list[results.Moved]] | list[results.NotMoved]

_MOST_PLANS = 5
_CHANGED = "it changed each time that its move was being planned, so try again"


class Moves:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._records, self.loop = runner, runner.records, runner.loop
        self._in_flight = InFlight(runner.loop)

    @on_loop
    def begin(
        self,
        instance_ids: list[str],
        within: Request,
        goal: str | None,
        token: str,
        leaving: list[str],
        request_id: str | None = None,
        by_operator: bool = True,
        live: bool = False,
    ) -> results.Moves:
        """Plan the moves. With a `goal`, also store them, and wait until they hold their room."""
        kind = "live-move" if live else "move"
        arguments = kind, instance_ids, within, goal, token, leaving, request_id, by_operator
        with self._in_flight.alone({token}):
            # A second run finds the moves that the first has stored, and plans only the rest.
            for _ in range(_MOST_PLANS):
                answer = self._begin(*arguments)
                if not any(each.reason == _CHANGED for each in answer.failed):
                    break
        return answer

    @on_loop
    def resize(
        self,
        instance_id: str,
        resources: Resources,
        id: str,
        request_id: str | None = None,
        by_operator: bool = True,
        flavor: Request | None = None,
    ) -> None:
        with self._in_flight.alone({id}):
            self._resize(instance_id, resources, id, request_id, by_operator, flavor)

    def _begin(
        self,
        kind: str,
        instance_ids: list[str],
        within: Request,
        goal: str | None,
        token: str,
        leaving: list[str],
        request_id: str | None,
        by_operator: bool,
    ) -> results.Moves:
        ledger = self._runner.ledger
        earlier = ledger.read(_begun_with, token, len(instance_ids) + 16) if goal else []
        taken = {unit.reservation.id for unit in earlier}
        numbered = (_move_id(token, number) for number in itertools.count())
        names = (each for each in numbered if each not in taken)
        outcomes = [_outcome(unit) for unit in earlier]
        begun = {id for unit in earlier for id in unit.reservation.members}
        units, blocked = ledger.read(self._read, [id for id in instance_ids if id not in begun])
        queries, exclude = [], dict.fromkeys(leaving, "is being evacuated")
        of_kind = obstacles.to_move_live if kind == "live-move" else obstacles.to_move_cold
        for id, unit in units.items():
            instance = unit.instances[id]
            reason = obstacles.to_move(unit, instance, blocked, leaving) or of_kind(unit, instance)
            if reason:
                outcomes.append([results.NotMoved(id, reason)])
            else:
                moving = MovingInstance.of(instance, claims.current(unit.claims[id]))
                queries.append(PlacementQuery.for_move([moving], within, exclude))
        to_begin, plan = [], functools.partial(move_planner.plan, queries)
        for query, found in self._runner.selector.rehearse(queries, plan):
            if isinstance(found, Rejection):
                outcomes.append([results.NotMoved(each.id, found.reason) for each in query.moving])
                continue
            pairs = zip(query.moving, found.placements, strict=True)
            moved = [results.Moved(each.id, each.host, placed.host) for each, placed in pairs]
            if goal is None:
                outcomes.append((None, moved))
            else:
                members = [units[each.instance] for each in moved]
                unit = self._new_unit(next(names), kind, within, goal, members)
                unit.reservation.request_id, unit.reservation.by_operator = request_id, by_operator
                to_begin.append((unit, moved))
        return _answer(kind, outcomes + self._store(to_begin))

    def _resize(
        self,
        instance_id: str,
        resources: Resources,
        id: str,
        request_id: str | None,
        by_operator: bool,
        flavor: Request | None,
    ) -> None:
        while not self._records.reservations(id):  # it is there if this call is a repeat
            units, blocked = self._runner.ledger.read(self._read, [instance_id])
            if instance_id not in units:
                raise NotFound(f"no instance has the id {instance_id!r}")
            instance = units[instance_id].instances[instance_id]
            if instance.consumer:
                raise Refused(f"instance {instance.id} is Nova's: use `openstack server resize`")
            own, spec = units[instance_id], instance.spec
            if flavor:
                boot = self._records.reservations(instance.reservation_id)
                spec = resize.with_flavor(
                    spec, flavor, boot.reservation.request.traits if boot else ()
                )
            spec = resize.with_amounts(spec, resources)
            if reason := obstacles.to_resize(own, instance, blocked, spec):
                raise Refused(f"instance {instance.name!r} cannot be resized: {reason}")
            unit = self._new_unit(id, "resize", spec, "committed", [own])
            unit.reservation.request_id, unit.reservation.by_operator = request_id, by_operator
            if record := self._records.insert([unit])[0]:
                self._runner.run(record)
                return

    def _read(
        self, reader: Reader, instance_ids: list[str]
    ) -> tuple[dict[str, UnitOfWork], dict[str, str]]:
        """The instances, and why nothing may now leave some of their hosts."""
        units = reader.instance_units(instance_ids)
        records = reader.records(HostRecord, {host for c in units.values() for host in c.routes})
        silent = lookup.unreachable(reader, list(records.values()), self._runner.timeouts)
        blocked = {
            host: f"host {host} is silent, so its guest may still be running: once the host is "
            f"surely off, run `{host_command('fence', host)}`"
            for host in silent
        }
        fenced = [each.id for each in records.values() if each.fenced]
        if fenced and (reason := restore.why_not_to_start(reader)):
            blocked |= dict.fromkeys(fenced, reason)
        return units, blocked

    def _new_unit(
        self, id: str, kind: str, request: Request, goal: str, members: list[UnitOfWork]
    ) -> UnitOfWork:
        runner, now = self._runner, self._records.now()
        instances = [each for unit in members for each in unit.instances.values()]
        # The request of a resize is the instance's own, so its ttl is that of the boot.
        ttl = None if KINDS[kind].changes_size else request.ttl
        reservation = reservations.new(id, kind, request, goal, now, runner.timeouts.hold_ms(ttl))
        reservation.project, reservation.key = instances[0].project, None
        reservation.members = tuple(each.id for each in instances)
        reservations.accept(reservation, now, runner.name, runner.lease_ms())
        own = [claim for unit in members for claim in unit.all_claims()]
        routes = {host: route for unit in members for host, route in unit.routes.items()}
        unit = UnitOfWork(reservation, instances, own, routes)
        for instance in instances:
            live = kind == "live-move" and instance.state != "stopped"
            instance.move = Move(id, claims.current(unit.claims[instance.id]).number, live=live)
        return unit

    def _store(self, planned: list[tuple[UnitOfWork, list[results.Moved]]]) -> list[Outcome]:
        jobs = []
        outcomes: list[Outcome] = []
        stored = self._records.insert([unit for unit, _ in planned])
        for (_, moved), record in zip(planned, stored, strict=True):
            if record:
                hosts = {each.instance: each.to for each in moved}
                jobs.append(self._runner.run(record, Hints(planned=hosts)))
            else:
                outcomes.append([results.NotMoved(each.instance, _CHANGED) for each in moved])
        for job in jobs:
            job.placed.wait()
        units = self._records.reservations.many([job.lease.reservation.id for job in jobs])
        return outcomes + [_outcome(unit) for unit in units if unit]


def _move_id(token: str, number: int) -> str:
    # The number comes first, where the id of a boot has its project's name.
    return ids.derived(number, token)


def _begun_with(reader: Reader, token: str, step: int) -> list[UnitOfWork]:
    """The reservations that this call made, if it is a repeat."""
    found: list[UnitOfWork] = []
    for first in itertools.count(0, step):
        names = [_move_id(token, n) for n in range(first, first + step)]
        units = reader.units(names)
        found += (units[name] for name in names if name in units)
        if not units:
            break
    return found


def _outcome(unit: UnitOfWork) -> Outcome:
    reservation, last = unit.reservation, {each.instance_id: each for each in unit.own_claims()}
    if reservation.state in ("reverting", "reverted") or not last:
        reason = reservation.reason or f"it has no place yet: see reserver show {reservation.id}"
        return [results.NotMoved(id, reason) for id in reservation.members]
    sources = {id: unit.claims[id][claim.source or 0] for id, claim in last.items()}
    return reservation.id, [results.Moved(id, sources[id].host, c.host) for id, c in last.items()]


def _answer(kind: str, outcomes: list[Outcome]) -> results.Moves:
    jobs = [each for each in outcomes if isinstance(each, tuple)]
    return results.Moves(
        moved=tuple(move for _, moved in jobs for move in moved),
        failed=tuple(miss for each in outcomes if isinstance(each, list) for miss in each),
        jobs=tuple(move_results.job(kind, moved) for _, moved in jobs),
        reservations=tuple(id for id, _ in jobs if id),
    )
