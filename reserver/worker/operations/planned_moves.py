"""Turns a plan into reservations and starts their flows, and finds those of a repeated call."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from reserver.ledger.reader import Reader
from reserver.model import ids
from reserver.model.kinds import KINDS
from reserver.model.messages import move_results, results
from reserver.model.rules import claims, reservations
from reserver.model.specs.request import Request
from reserver.model.storage.records import Move, MovePlan
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.worker.execution.runner import Runner
from reserver.worker.planning.plans import Plan

CHANGED = "it changed each time that its move was being planned, so try again"

_IDS_AT_ONCE = 1000


class Call(NamedTuple):
    """A call that moves or resizes instances."""

    kind: str
    goal: str | None  # None if it only plans
    token: str
    request_id: str | None = None
    by_operator: bool = True


class _Outcome(NamedTuple):
    """The moves of one reservation, or why they are not made."""

    reservation: str | None
    moved: Sequence[results.Moved]
    failed: Sequence[results.NotMoved] = ()
    is_shuffle: bool = False


class PlannedMoves:
    def __init__(self, runner: Runner, call: Call) -> None:
        self._runner, self._call = runner, call
        self._outcomes: list[_Outcome] = []
        self.begun: set[str] = set()  # the instances whose moves an earlier run of the call stored
        for is_shuffle in (True, False) if call.goal else ():
            for unit in runner.ledger.read(self._stored, is_shuffle):
                self._outcomes.append(_outcome(unit, is_shuffle))
                self.begun.update(unit.reservation.members)

    def add(self, plan: Plan, units: Mapping[str, UnitOfWork], within: Request) -> None:
        """With a goal, store the moves, and wait until each holds its room or awaits another."""
        taken = {each.reservation for each in self._outcomes}
        free = {kind: (id for id in self._ids(kind) if id not in taken) for kind in (True, False)}
        names, new, planned = [next(free[job.is_shuffle]) for job in plan.jobs], [], []
        for name, job in zip(names, plan.jobs, strict=True):
            sources = {id: claims.current(units[id].claims[id]).host for id in job.plans}
            moved = [results.Moved(id, sources[id], to.host or "") for id, to in job.plans.items()]
            planned.append(_Outcome(None, moved, is_shuffle=job.is_shuffle))
            if self._call.goal:
                after = tuple(names[each] for each in job.after)
                plans = {id: replace(each, after=after) for id, each in job.plans.items()}
                request = Request(ttl=within.ttl) if job.is_shuffle else within
                members = [units[id] for id in plans]
                new.append(new_unit(self._runner, name, self._call, request, members, plans))
        self._outcomes += self._store(new, planned) if new else planned
        self._outcomes.append(
            _Outcome(None, (), [results.NotMoved(*e) for e in plan.failed.items()])
        )

    def answer(self) -> results.Moves:
        jobs = [each for each in self._outcomes if each.moved]
        return results.Moves(
            moved=tuple(move for each in jobs if not each.is_shuffle for move in each.moved),
            failed=tuple(miss for o in self._outcomes if not o.is_shuffle for miss in o.failed),
            jobs=tuple(move_results.job(self._call.kind, list(each.moved)) for each in jobs),
            reservations=tuple(each.reservation for each in jobs if each.reservation),
            shuffled=tuple(move for each in jobs if each.is_shuffle for move in each.moved),
        )

    def _store(self, new: list[UnitOfWork], planned: list[_Outcome]) -> list[_Outcome]:
        records = self._runner.records
        for job in [self._runner.run(record) for record in records.insert(new) if record]:
            job.placed.wait()
        stored = records.reservations.many([unit.reservation.id for unit in new])
        return [
            _outcome(unit, is_shuffle)
            if unit
            else _Outcome(
                None, (), [results.NotMoved(m.instance, CHANGED) for m in moved], is_shuffle
            )
            for unit, (_, moved, _, is_shuffle) in zip(stored, planned, strict=True)
        ]

    def _ids(self, is_shuffle: bool) -> Iterator[str]:
        # The number comes first, where the id of a boot has its project's name.
        kind = ("shuffle",) if is_shuffle else ()
        return (ids.derived(number, self._call.token, *kind) for number in itertools.count())

    def _stored(self, reader: Reader, is_shuffle: bool) -> list[UnitOfWork]:
        """The numbers have gaps where an instance changed before its move was stored."""
        found, numbered = list[UnitOfWork](), self._ids(is_shuffle)
        while units := reader.units(names := list(itertools.islice(numbered, _IDS_AT_ONCE))):
            found += (units[name] for name in names if name in units)
        return found


def new_unit(
    runner: Runner,
    id: str,
    call: Call,
    request: Request,
    members: list[UnitOfWork],
    plans: Mapping[str, MovePlan] = {},
) -> UnitOfWork:
    assert call.goal is not None
    now, kind = runner.records.now(), call.kind
    instances = [each for unit in members for each in unit.instances.values()]
    # The request of a resize is the instance's own, so its ttl is that of the boot.
    ttl = None if KINDS[kind].changes_size else request.ttl
    reservation = reservations.new(id, kind, request, call.goal, now, runner.timeouts.hold_ms(ttl))
    reservation.project, reservation.key = instances[0].project, None
    reservation.members = tuple(each.id for each in instances)
    reservation.request_id, reservation.by_operator = call.request_id, call.by_operator
    reservations.accept(reservation, now, runner.name, runner.lease_ms())
    own = [claim for unit in members for claim in unit.all_claims()]
    routes = {host: route for unit in members for host, route in unit.routes.items()}
    unit = UnitOfWork(reservation, instances, own, routes)
    for instance in instances:
        live = kind == "live-move" and instance.state != "stopped"
        source = claims.current(unit.claims[instance.id]).number
        instance.move = Move(id, source, plan=plans.get(instance.id), live=live)
    return unit


def _outcome(unit: UnitOfWork, is_shuffle: bool) -> _Outcome:
    reservation, last = unit.reservation, {each.instance_id: each for each in unit.own_claims()}
    moved = [
        results.Moved(id, unit.claims[id][c.source or 0].host, c.host) for id, c in last.items()
    ]
    for each in () if moved or not reservations.earlier_moves(unit) else unit.moving_instances():
        to = each.move and each.move.plan and each.move.plan.host
        moved.append(results.Moved(each.id, claims.current(unit.claims[each.id]).host, to or ""))
    if reservation.state in ("reverting", "reverted") or not moved:
        reason = reservation.reason or f"it has no place yet: see reserver show {reservation.id}"
        failed = [results.NotMoved(id, reason) for id in reservation.members]
        return _Outcome(reservation.id, (), failed, is_shuffle)
    return _Outcome(reservation.id, moved, is_shuffle=is_shuffle)
