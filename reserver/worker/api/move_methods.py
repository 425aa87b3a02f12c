"""The calls that move or resize instances, or that plan to, which `Api` inherits.

They import the planner only when they need it, because NumPy is slow to import.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from reserver.conf import Settings
from reserver.errors import BadInput, Forbidden
from reserver.ledger.store import Ledger
from reserver.model import ids, limits, validation
from reserver.model.messages import results
from reserver.model.specs.request import Request, parse_resources
from reserver.worker.api import policy
from reserver.worker.api.arguments import Name, Names, Wait, wait_seconds
from reserver.worker.hosts import evacuation
from reserver.worker.operations import admission
from reserver.worker.queries import lookup, names
from reserver.worker.runtime.timeouts import Timeouts

if TYPE_CHECKING:
    from reserver.worker.operations.operations import Loops
    from reserver.worker.operations.planned_moves import Call
    from reserver.worker.operations.waiter import Outcome
    from reserver.worker.scheduling.selection_batch import SelectionBatch


class MoveMethods:
    _ledger: Ledger
    _timeouts: Timeouts
    _settings: Settings
    _loops: Callable[[], Loops]

    if TYPE_CHECKING:

        def _spec(self, raw: Any) -> Request: ...
        def _reply(self, outcome: Outcome, warnings: Sequence[str] = ()) -> dict[str, Any]: ...

    def instance_move(
        self,
        ids: Names,
        host: Name | None = None,
        aggregate: Name | None = None,
        zone: Name | None = None,
        cell: Name | None = None,
        plan: bool = False,
        project: Name | None = None,
        token: Name | None = None,
        live: bool = False,
        shuffle: bool = False,
        ignore_group: bool = False,
    ) -> results.Moves:
        """It answers once every destination is held. The moves go on by themselves."""
        from reserver.worker.planning.plans import Ask

        is_confined, scope = policy.caller.get().confined, policy.scope(project, strict=True)
        if shuffle and is_confined:
            raise Forbidden("shuffle: only an operator may move other projects' instances")
        found = self._ledger.read(lambda r: {names.instance_id(r, id, scope): 1 for id in ids})
        within = Request(host=host, aggregate=aggregate, zone=zone, cell=cell)
        call = _call(plan, False, live, token)._replace(by_operator=not is_confined)
        return self._loops().bulk.moves.begin(
            [*found], Ask(within, [], shuffle, ignore_group), call
        )

    def instance_resize(
        self,
        id: Name,
        resources: Any = None,
        wait: Wait = True,
        project: Name | None = None,
        token: Name | None = None,
        flavor: Name | None = None,
    ) -> dict[str, Any]:
        from reserver.worker.operations.planned_moves import Call

        amounts = {} if resources is None else parse_resources(resources, "resources")
        if not (amounts or flavor):
            raise BadInput(
                "resources: name a class and its new amount, such as VCPU=8, or a flavor"
            )
        size, seconds = self._spec({"flavor": flavor}) if flavor else None, wait_seconds(wait)
        self._ledger.read(admission.check_request_names, Request(resources=amounts), "request")
        id = self._ledger.read(names.instance_id, id, policy.scope(project, strict=True))
        new_id, who = ids.derived(id, token) if token else ids.new(), policy.caller.get()
        bulk, call = (
            self._loops().bulk,
            Call("resize", "committed", new_id, who.request_id, not who.confined),
        )
        bulk.moves.resize(id, amounts, call, size)
        return self._reply(bulk.waiter.wait([new_id], seconds)[0])

    def evacuate(
        self,
        hosts: Names,
        plan: bool = False,
        hold: bool = False,
        ttl: Any = None,
        token: Name | None = None,
        live: bool = False,
        shuffle: bool = False,
        ignore_group: bool = False,
    ) -> results.Moves:
        from reserver.worker.planning.plans import Ask

        call, ask = _call(plan, hold, live, token), Ask(_for(ttl), hosts, shuffle, ignore_group)
        moves = self._loops().bulk.moves  # If no flow can run here, no host must be disabled.
        with contextlib.nullcontext() if plan else evacuation.disabled(self._ledger, hosts):
            return moves.begin(self._ledger.read(lookup.residents, hosts), ask, call)

    def rebalance(
        self,
        consolidate: bool = False,
        spread: bool = False,
        make_room: Any = None,
        max_moves: Any = None,
        plan: bool = False,
        hold: bool = False,
        ttl: Any = None,
        token: Name | None = None,
        live: bool = False,
    ) -> results.Moves:
        from reserver.worker.planning import rebalance
        from reserver.worker.planning.movable import Movable

        _refuse_members("rebalance")
        if consolidate + spread + (make_room is not None) != 1:
            raise BadInput("rebalance: give exactly one of consolidate, spread and make_room")
        most = limits.FLOWS
        if max_moves is not None:
            most = validation.whole(max_moves, "max_moves", least=0, most=limits.FLOWS)
        call, within, settings = _call(plan, hold, live, token), _for(ttl), self._settings
        moves, movable = self._loops().bulk.moves, Movable(self._ledger, self._timeouts, live)
        if make_room is None:
            planner = rebalance.to_consolidate if consolidate else rebalance.to_spread
            found = planner(self._new_batch(), movable, most)
        elif (spec := self._spec(make_room)).booking:
            raise BadInput("make_room: a request that names a booking has its room already")
        else:
            batch = self._new_batch()(settings.strategy, settings.weighers, [spec.project])
            found = rebalance.to_make_room(batch, movable, most, spec)
        return moves.carry_out(found, movable.units, within, call)

    def resilience(self, by: Literal["host", "rack", "zone"] = "host") -> list[results.Loss]:
        from reserver.worker.planning import resilience

        _refuse_members("resilience")
        self._loops()  # As for `explain`, only a worker's own settings give the right answer.
        batch = self._new_batch()(self._settings.strategy, self._settings.weighers)
        return resilience.losses(batch, by)

    def _new_batch(self) -> Callable[..., SelectionBatch]:
        from reserver.worker.planning.private_batch import private_batch

        return functools.partial(private_batch, self._ledger, self._timeouts, self._settings)


def _call(plan: bool, hold: bool, live: bool, token: str | None) -> Call:
    from reserver.worker.operations.planned_moves import Call

    if plan and hold:
        raise BadInput("plan: changes nothing, so it cannot go with hold")
    goal = None if plan else "reserved" if hold else "committed"
    kind = "live-move" if live else "move"
    return Call(kind, goal, policy.own_token(token), policy.caller.get().request_id)


def _for(ttl: Any) -> Request:
    return Request(ttl=None if ttl is None else validation.seconds(ttl, "ttl"))


def _refuse_members(method: str) -> None:
    if policy.caller.get().confined:
        raise Forbidden(f"{method}: it concerns every project, so only an operator may call it")
