"""Plans moves, resizes and evacuations, and starts their flows."""

import functools
from collections.abc import Mapping

from reserver.errors import NotFound, Refused
from reserver.model.messages import results
from reserver.model.specs import resize
from reserver.model.specs.request import Request, Resources
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.worker.execution.runner import Runner
from reserver.worker.guests import obstacles
from reserver.worker.operations.in_flight import InFlight
from reserver.worker.operations.planned_moves import CHANGED, Call, PlannedMoves, new_unit
from reserver.worker.planning import movable, plans
from reserver.worker.runtime.loop import on_loop

_MOST_PLANS = 5


class Moves:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._records, self.loop = runner, runner.records, runner.loop
        self._in_flight = InFlight(runner.loop)

    @on_loop
    def begin(self, instance_ids: list[str], ask: plans.Ask, call: Call) -> results.Moves:
        """Plan the moves. If the call has a goal, also store them."""
        with self._in_flight.alone({call.token}):
            # A second run finds the moves that the first has stored, and plans only the rest.
            for _ in range(_MOST_PLANS):
                answer = self._begin(instance_ids, ask, call)
                if not any(each.reason == CHANGED for each in answer.failed):
                    break
        return answer

    @on_loop
    def carry_out(
        self, plan: plans.Plan, units: Mapping[str, UnitOfWork], within: Request, call: Call
    ) -> results.Moves:
        """For a plan that was made elsewhere. A repeated call keeps to its first plan."""
        with self._in_flight.alone({call.token}):
            planned = PlannedMoves(self._runner, call)
            if not planned.begun:
                planned.add(plan, units, within)
            return planned.answer()

    @on_loop
    def resize(
        self, instance_id: str, resources: Resources, call: Call, flavor: Request | None = None
    ) -> None:
        """The call's token is the id of the reservation."""
        with self._in_flight.alone({call.token}):
            while not self._records.reservations(call.token):  # it is there if this is a repeat
                unit = self._resized(instance_id, resources, call, flavor)
                if record := self._records.insert([unit])[0]:
                    self._runner.run(record)
                    return

    def _begin(self, instance_ids: list[str], ask: plans.Ask, call: Call) -> results.Moves:
        runner, planned = self._runner, PlannedMoves(self._runner, call)
        found = movable.Movable(runner.ledger, runner.timeouts, call.kind == "live-move")
        instances = found.named([id for id in instance_ids if id not in planned.begun], ask.leaving)
        work = functools.partial(plans.for_instances, instances, ask, found)
        plan = runner.selector.rehearse([], work)
        planned.add(plan._replace(failed=found.reasons | plan.failed), found.units, ask.within)
        return planned.answer()

    def _resized(
        self, instance_id: str, resources: Resources, call: Call, flavor: Request | None
    ) -> UnitOfWork:
        units, blocked = self._runner.ledger.read(
            movable.read, [instance_id], self._runner.timeouts
        )
        if instance_id not in units:
            raise NotFound(f"no instance has the id {instance_id!r}")
        instance = units[instance_id].instances[instance_id]
        if instance.consumer:
            raise Refused(f"instance {instance.id} is Nova's: use `openstack server resize`")
        own, spec = units[instance_id], instance.spec
        if flavor:
            boot = self._records.reservations(instance.reservation_id)
            spec = resize.with_flavor(spec, flavor, boot.reservation.request.traits if boot else ())
        spec = resize.with_amounts(spec, resources)
        if reason := obstacles.to_resize(own, instance, blocked, spec):
            raise Refused(f"instance {instance.name!r} cannot be resized: {reason}")
        return new_unit(self._runner, call.token, call, spec, [own])
