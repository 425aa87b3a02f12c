"""Begins moves, resizes and evacuations. It runs on the runner's loop."""

import functools
import itertools

import msgspec
from msgspec.structs import replace

from reserver.errors import BadInput, NotFound, Refused
from reserver.ledger.reader import Reader
from reserver.model import ids
from reserver.model.messages import move_results, results
from reserver.model.rules import reservations
from reserver.model.specs.request import Request, Resources, parse_request
from reserver.model.states import GIVEN_UP
from reserver.model.storage.records import ClaimRecord, HostRecord, InstanceRecord, Move
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.model.text import host_command
from reserver.worker.execution.runner import Runner
from reserver.worker.hosts import restore
from reserver.worker.move import MoveJob, mover, wish_for
from reserver.worker.queries import diagnosis, lookup
from reserver.worker.runtime.batched_ledger import OpenRecord
from reserver.worker.scheduling import move_planner
from reserver.worker.scheduling.selection_batch import No

# The moves of one reservation, or why some instances do not move.
Outcome = tuple[str | None, list[results.Moved]] | list[results.NotMoved]


class Moves:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._tools = runner, runner.tools

    def begin(
        self,
        instance_ids: list[str],
        within: Request,
        goal: str | None,
        token: str,
        leaving: list[str],
        request_id: str | None = None,
    ) -> results.Moves:
        """Plan the moves; and with a `goal`, store them and wait until they hold their places."""
        begun_before = functools.partial(_begun_with, token, len(instance_ids) + 16)
        earlier = self._runner.ledger.read(begun_before) if goal else []
        taken = {unit.reservation.id for unit in earlier}
        numbered = (ids.derived("move", token, number) for number in itertools.count())
        names = (each for each in numbered if each not in taken)
        outcomes = [_outcome(unit) for unit in earlier]
        begun = {id for unit in earlier for id in unit.reservation.members}
        units, barred = self._runner.ledger.read(
            functools.partial(self._look, [id for id in instance_ids if id not in begun])
        )
        wishes, exclude = [], dict.fromkeys(leaving, "is being evacuated")
        for id, unit in units.items():
            if reason := _obstacle(unit, unit.instances[id], barred, leaving):
                outcomes.append([results.NotMoved(id, reason)])
            else:
                wishes.append(
                    wish_for([mover(unit.instances[id], _home(unit, id))], within, exclude)
                )
        to_begin = []
        for wish, answer in self._tools.placer.rehearse(
            wishes, functools.partial(move_planner.plan, wishes)
        ):
            if isinstance(answer, No):
                outcomes.append([results.NotMoved(m.instance, answer.reason) for m in wish.movers])
                continue
            pairs = zip(wish.movers, answer.placements, strict=True)
            moved = [results.Moved(m.instance, m.host, placed.host) for m, placed in pairs]
            if goal is None:
                outcomes.append((None, moved))
            else:
                members = [units[each.instance] for each in moved]
                unit = self._new_case(next(names), "move", within, goal, members)
                unit.reservation.request_id = request_id
                to_begin.append((unit, moved))
        return _answer(outcomes + self._store(to_begin))

    def resize(
        self, instance_id: str, resources: Resources, id: str, request_id: str | None = None
    ) -> str:
        desk = self._tools.desk
        while not desk.reservations(id):  # it is there if this call is a repeat
            units, barred = self._runner.ledger.read(functools.partial(self._look, [instance_id]))
            if instance_id not in units:
                raise NotFound(f"no instance has the id {instance_id!r}")
            instance = units[instance_id].instances[instance_id]
            spec = _resized(instance.spec, resources)
            if reason := _obstacle(units[instance_id], instance, barred, []):
                raise Refused(f"instance {instance.name!r} cannot be resized now: {reason}")
            unit = self._new_case(id, "resize", spec, "committed", [units[instance_id]])
            unit.reservation.request_id = request_id
            if desk.begin([unit])[0]:
                self._runner.run(MoveJob(self._tools, OpenRecord(desk, unit)))
                break
        return id

    def _look(
        self, instance_ids: list[str], reader: Reader
    ) -> tuple[dict[str, UnitOfWork], dict[str, str]]:
        """The instances, and why nothing may now leave some of their hosts."""
        units = reader.instance_units(instance_ids)
        records = reader.records(HostRecord, {host for c in units.values() for host in c.routes})
        silent = lookup.unreachable(reader, list(records.values()), self._tools.timeouts)
        barred = {
            host: f"host {host} is silent, so its guest may still be running: once the host is "
            f"surely off, run `{host_command('fence', host)}`"
            for host in silent
        }
        fenced = [each.id for each in records.values() if each.fenced]
        if fenced and (reason := restore.blind_spot(reader)):
            barred |= dict.fromkeys(fenced, reason)
        return units, barred

    def _new_case(
        self, id: str, kind: str, request: Request, goal: str, members: list[UnitOfWork]
    ) -> UnitOfWork:
        tools, now = self._tools, self._tools.desk.now()
        instances = [each for unit in members for each in unit.instances.values()]
        ttl = request.ttl if kind == "move" else None
        reservation = reservations.new(id, kind, request, goal, now, tools.timeouts.hold_ms(ttl))
        reservation.project, reservation.key = instances[0].project, None
        reservation.members = tuple(each.id for each in instances)
        reservations.accept(reservation, now, tools.name, tools.lease_ms())
        claims = [claim for unit in members for claim in unit.all_claims()]
        routes = {host: route for unit in members for host, route in unit.routes.items()}
        unit = UnitOfWork(reservation, instances, claims, routes)
        for instance in instances:
            instance.move = Move(id, _home(unit, instance.id).number)
        return unit

    def _store(self, planned: list[tuple[UnitOfWork, list[results.Moved]]]) -> list[Outcome]:
        tools, jobs = self._tools, []
        outcomes: list[Outcome] = []
        stored = tools.desk.begin([unit for unit, _ in planned])
        for (unit, moved), written in zip(planned, stored, strict=True):
            if written:
                hosts = {each.instance: each.to for each in moved}
                jobs.append(self._runner.run(MoveJob(tools, OpenRecord(tools.desk, unit), hosts)))
            else:
                reason = "it changed while the move was planned; ask again"
                outcomes.append([results.NotMoved(each.instance, reason) for each in moved])
        for job in jobs:
            tools.loop.join(job.placed)
        units = tools.desk.reservations.many([job.reservation.id for job in jobs])
        return outcomes + [_outcome(unit) for unit in units if unit]


def _begun_with(token: str, step: int, reader: Reader) -> list[UnitOfWork]:
    """The reservations that this call made, if it is a repeat."""
    found: list[UnitOfWork] = []
    for first in itertools.count(0, step):
        names = [ids.derived("move", token, n) for n in range(first, first + step)]
        units = reader.units(names)
        found += (units[name] for name in names if name in units)
        if not units:
            break
    return found


def _home(unit: UnitOfWork, instance_id: str) -> ClaimRecord:
    return next(each for each in unit.claims[instance_id] if each.state not in GIVEN_UP)


def _obstacle(
    unit: UnitOfWork, instance: InstanceRecord, barred: dict[str, str], leaving: list[str]
) -> str | None:
    if not instance.live:
        return f"it is {instance.state}"
    if unit.claims[instance.id][0].imported:
        return "it was imported: move it with the scheduler that placed it, and import again"
    if instance.state == "held":
        return f"it is only held: commit or cancel reservation {instance.reservation_id}"
    if doubted := [each for each in unit.claims[instance.id] if each.quarantine]:
        remedy = diagnosis.fence_again(unit, doubted) or "see reserver audit"
        return f"the ledger was restored, and is in doubt about it: {remedy}"
    if instance.move and leaving and _home(unit, instance.id).host not in leaving:
        return f"it is on its way here: cancel reservation {instance.move.reservation}, or wait"
    if instance.move:
        return f"it has one move at a time, and {instance.move.reservation} has not ended"
    home = _home(unit, instance.id)
    if leaving and home.host not in leaving:
        return f"it has meanwhile gone to {home.host}"
    if home.host in barred:
        return barred[home.host]
    if home.state != "running" and not (unit.routes[home.host].fenced or home.must_restart):
        return "it is still starting"
    if any(c.state == "dropping" and c.id == home.replaces for c in unit.claims[instance.id]):
        return "its host has not yet answered the last step of its last resize"
    return None


def _outcome(unit: UnitOfWork) -> Outcome:
    reservation, last = unit.reservation, {each.instance_id: each for each in unit.own_claims()}
    if reservation.state in ("reverting", "reverted") or not last:
        reason = reservation.reason or f"it has no place yet: see reserver show {reservation.id}"
        return [results.NotMoved(id, reason) for id in reservation.members]
    sources = {id: unit.claims[id][claim.source or 0] for id, claim in last.items()}
    return reservation.id, [results.Moved(id, sources[id].host, c.host) for id, c in last.items()]


def _answer(outcomes: list[Outcome]) -> results.Moves:
    jobs = [each for each in outcomes if isinstance(each, tuple)]
    return results.Moves(
        moved=tuple(move for _, moved in jobs for move in moved),
        failed=tuple(miss for each in outcomes if isinstance(each, list) for miss in each),
        jobs=tuple(move_results.job(moved) for _, moved in jobs),
        reservations=tuple(id for id, _ in jobs if id),
    )


def _resized(spec: Request, amounts: Resources) -> Request:
    """Each class changes where the request has it: at the top level, or in its one part."""
    if not amounts:
        raise BadInput("resources: name a class and its new amount, such as VCPU=8")
    resources, parts = dict(spec.resources), dict(spec.parts)
    for resource, amount in amounts.items():
        within = [name for name, part in parts.items() if resource in part.resources]
        if len(within) + (resource in resources) > 1:
            raise BadInput(f"resources.{resource}: the instance has it in more than one part")
        if within:
            part = parts[within[0]]
            if amount % part.count:
                raise BadInput(f"resources.{resource}: must divide among {part.count} providers")
            each = part.resources | {resource: amount // part.count}
            parts[within[0]] = replace(part, resources=each)
        else:
            resources[resource] = amount
    return parse_request(msgspec.to_builtins(replace(spec, resources=resources, parts=parts)))
