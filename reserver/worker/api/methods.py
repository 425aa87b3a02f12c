"""The calls that a worker answers, over RPC or in embedded mode. Each method is an RPC method."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from reserver.conf import Settings
from reserver.errors import BadInput, Forbidden
from reserver.ledger.store import Ledger
from reserver.model import ids, limits, validation
from reserver.model.messages import results
from reserver.model.specs.flavor import declared_names, parse_flavors
from reserver.model.specs.request import DEFAULT_PROJECT, Request, parse_request
from reserver.model.states import RESERVATION
from reserver.worker.api import policy
from reserver.worker.api.arguments import (
    ROUND_SECONDS,
    Name,
    Names,
    Note,
    Page,
    Wait,
    checked,
    takes,
    wait_seconds,
)
from reserver.worker.api.host_methods import HostMethods
from reserver.worker.api.instance_methods import InstanceMethods
from reserver.worker.api.move_methods import MoveMethods
from reserver.worker.api.receipts import decide_once
from reserver.worker.api.time_methods import TimeMethods
from reserver.worker.housekeeping import audit
from reserver.worker.operations import admission, quotas
from reserver.worker.operations import flavors as flavor_table
from reserver.worker.operations.admission import NewRequest
from reserver.worker.queries import describe, lookup, names, overview
from reserver.worker.runtime.timeouts import Timeouts

if TYPE_CHECKING:
    from reserver.worker.operations.operations import Loops, Operations
    from reserver.worker.operations.waiter import Outcome
    from reserver.worker.scheduling.explain import Explainer, ExternalExplainer


class Api(HostMethods, InstanceMethods, MoveMethods, TimeMethods):
    def __init__(
        self,
        ledger: Ledger,
        timeouts: Timeouts,
        loops: Callable[[], Loops],
        settings: Settings,
    ) -> None:
        """`loops` is called only by the methods that need flows, and may start them."""
        self._ledger, self._timeouts, self._loops = ledger, timeouts, loops
        self.policy, self._settings = policy.Policy(settings.files, METHODS), settings

    def boot(self, request: Any, wait: Wait = True, token: Name | None = None) -> dict[str, Any]:
        return self._create(request, "committed", wait, token)

    def reserve(self, request: Any, wait: Wait = True, token: Name | None = None) -> dict[str, Any]:
        return self._create(request, "reserved", wait, token)

    def confirm(self, id: Name, wait: Wait = True, project: Name | None = None) -> dict[str, Any]:
        return self._raise_goal(id, project, "confirmed", wait)

    def commit(self, id: Name, wait: Wait = True, project: Name | None = None) -> dict[str, Any]:
        return self._raise_goal(id, project, "committed", wait)

    def cancel(
        self, id: Name, wait: Wait = True, project: Name | None = None, reason: Note | None = None
    ) -> dict[str, Any]:
        seconds, target = wait_seconds(wait), self._target(id, project)
        self._running(target).reservations.cancel(target.id, policy.caller.get().name, reason)
        return self._wait(target, seconds)

    def wait(self, id: Name, wait: Wait = True, project: Name | None = None) -> dict[str, Any]:
        target = self._ledger.read(names.reservation, id, policy.scope(project, strict=False))
        return self._wait(target, wait_seconds(wait))

    def retry(
        self, id: Name, wait: Wait = True, project: Name | None = None, reason: Note | None = None
    ) -> results.Reservation:
        target, who = self._target(id, project), policy.caller.get()
        seconds, reservations = (
            wait_seconds(wait, ROUND_SECONDS),
            self._running(target).reservations,
        )
        unit = reservations.retry(target.id, seconds, who.name, reason, not who.confined)
        return describe.reservation(unit, self._ledger.now(), self._timeouts, target.warnings)

    def extend(self, id: Name, ttl: Any, project: Name | None = None) -> results.Reservation:
        ttl, target = validation.seconds(ttl, "ttl"), self._target(id, project)
        unit = self._running(target).reservations.extend(target.id, ttl)
        return describe.reservation(unit, self._ledger.now(), self._timeouts, target.warnings)

    def check(self, requests: builtins.list[Any], first: int = 1) -> None:
        """Raise what `submit` would, and change nothing."""
        new = _parse_all(requests, validation.whole(first, "first"), "")
        for each in self._ledger.read(admission.look_up, new):
            admission.passed(each)

    def submit(self, requests: builtins.list[Any], token: Name | None = None) -> builtins.list[str]:
        """Boot them all, and give their ids once they are placed or refused."""
        new = _parse_all(requests, 1, token or ids.new())
        return self._loops().bulk.reservations.submit(new)

    def wait_many(
        self, ids: Names, wait: Wait = True, project: Name | None = None
    ) -> dict[str, str]:
        """The states of those that have their outcome."""
        seconds = wait_seconds(wait)
        if project:
            self.show_many(ids, project)
        return self._loops().bulk.waiter.states(ids, seconds)

    def show(
        self, id: Name, project: Name | None = None, strict: bool = False
    ) -> results.Reservation:
        scope = policy.scope(project, strict)
        return self._ledger.read(lookup.reservation, id, scope, self._timeouts)

    def show_many(
        self, ids: Names, project: Name | None = None
    ) -> builtins.list[results.Reservation]:
        return self._ledger.read(lookup.reservations, ids, self._timeouts, project)

    def list(
        self,
        stuck: bool = False,
        unsettled: bool = False,
        state: Name | None = None,
        host: Name | None = None,
        cell: Name | None = None,
        project: Name | None = None,
        after: Name | None = None,
        limit: Page = limits.BATCH,
    ) -> builtins.list[results.Reservation]:
        if state is not None and state not in RESERVATION.states:
            raise BadInput(f"state: {state!r} is none of {', '.join(RESERVATION.states)}")
        filters: dict[str, Any] = {"state": state, "host": host, "cell": cell, "project": project}
        timeouts = self._timeouts
        if stuck:
            return self._ledger.read(lookup.stuck, after, limit, timeouts, **filters)
        return self._ledger.read(
            lambda r: lookup.reservations(
                r, r.reservation_ids(after, limit, unsettled=unsettled, **filters), timeouts
            )
        )

    def explain(self, request: Any, external: bool = False) -> results.Explanation:
        spec = self._spec(request)
        return self._explainer(external, lambda loops: loops.for_request(spec)).explain(spec)

    def capacity(
        self, request: Any, by: Name | None = None, external: bool = False
    ) -> results.Capacity:
        if by not in (None, "cell", "zone", "rack"):
            raise BadInput(f"by: expected cell, zone or rack, got {by!r}")
        spec = self._spec(request)
        return self._explainer(external, lambda loops: loops.bulk).capacity(spec, by)

    def quota_set(
        self, project: Name | None = None, limits: Any = None, default: bool = False
    ) -> results.Quota:
        if default and policy.caller.get().confined:
            raise Forbidden("default: only an operator may set the default quota")
        if default == (project is not None):
            raise BadInput("project: name either a project or the default quota")
        project = None if default else validation.name(project, "project")
        warnings = self._ledger.decide(quotas.set_limits, project, limits)
        return msgspec.structs.replace(self._ledger.read(quotas.quota, project), warnings=warnings)

    def quota_list(self, project: Name | None = None) -> builtins.list[results.Quota]:
        """A caller who is confined to a project gets only that."""
        return [self.quota_show(project)] if project else self._ledger.read(quotas.quotas)

    def quota_show(self, project: Name | None = None) -> results.Quota:
        return self._ledger.read(quotas.quota, project or DEFAULT_PROJECT)

    def flavor_import(
        self, flavors: Any, dry_run: bool = False, token: Name | None = None
    ) -> results.Imported:
        arguments = parse_flavors(flavors), sorted(declared_names(flavors)), dry_run
        decision = flavor_table.import_flavors
        return decide_once(self._ledger, token, results.Imported, decision, *arguments)

    def flavor_list(self) -> builtins.list[results.Flavor]:
        return self._ledger.read(flavor_table.flavors)

    def flavor_show(self, name: Name) -> results.Flavor:
        return self._ledger.read(flavor_table.flavor, name)

    def overview(self) -> results.Overview:
        return self._ledger.read(overview.overview, self._timeouts)

    def ping(self) -> None:
        """Return if this worker can run flows and write to the ledger."""
        self._loops().quick.ping()
        self._ledger.check_writable()

    def audit(self, fix: bool = False) -> results.Audit:
        return audit.audit(self._ledger, fix, self._settings)

    def _explainer(
        self, external: bool, choose: Callable[[Loops], Operations]
    ) -> Explainer | ExternalExplainer:
        from reserver.worker.scheduling.explain import ExternalExplainer  # NumPy is slow to import

        if external and policy.caller.get().confined:  # each such call reads every host
            raise Forbidden("external: only an operator may ask about Nova's hosts")
        return (
            ExternalExplainer(self._ledger, self._timeouts)
            if external
            else choose(self._loops()).explainer
        )

    def _spec(self, raw: Any) -> Request:
        """The request with its flavor applied, whether or not its key has been used."""
        new = [NewRequest(msgspec.structs.replace(parse_request(raw), key=None))]
        spec = admission.passed(self._ledger.read(admission.look_up, new)[0])
        assert isinstance(spec, Request)
        return spec

    def _target(self, text: str, project: str | None) -> names.Target:
        """The reservation that a call is to change."""
        scope = policy.scope(project, strict=True)
        return policy.may_change(self._ledger.read(names.reservation, text, scope))

    def _create(self, raw: Any, goal: str, wait: float, token: str | None) -> dict[str, Any]:
        request, seconds = parse_request(raw), wait_seconds(wait)
        id = ids.derived(request.project, token) if token else ids.new()
        new = NewRequest(request, "request", id, policy.caller.get().request_id)
        return self._reply(
            self._loops().for_request(request).reservations.create(new, goal, seconds)
        )

    def _raise_goal(self, text: str, project: str | None, goal: str, wait: float) -> dict[str, Any]:
        seconds, target = wait_seconds(wait), self._target(text, project)
        self._running(target).reservations.raise_goal(target.id, goal)
        return self._wait(target, seconds)

    def _running(self, target: names.Target) -> Operations:
        return self._loops().for_reservation(target.reservation)

    def _wait(self, target: names.Target, seconds: float) -> dict[str, Any]:
        outcome = self._running(target).waiter.wait([target.id], seconds)[0]
        return self._reply(outcome, target.warnings)

    def _reply(self, outcome: Outcome, warnings: Sequence[str] = ()) -> dict[str, Any]:
        result = describe.reservation(outcome.unit, self._ledger.now(), self._timeouts, warnings)
        if lookup.may_be_queued(result):
            (result,) = self._ledger.read(lookup.with_positions, [result])
        return msgspec.structs.asdict(result) | {"done": outcome.done}


METHODS = tuple(name for each in Api.__mro__ for name in vars(each) if not name.startswith("_"))


def call(api: Api, context: dict[str, Any], method: str, arguments: dict[str, Any]) -> Any:
    """Check the arguments, make the call, and give the result as plain values."""
    function = getattr(Api, method)
    project, confined = api.policy.project_of(context, method)
    policy.caller.set(policy.Caller.of(context, project, confined))
    arguments = checked(function, arguments)
    api.policy.check_priority(context, project, arguments)
    if project:
        arguments = policy.scoped(arguments, takes(function, "project"), project, confined)
    return msgspec.to_builtins(function(api, **arguments))


def _parse_all(requests: builtins.list[Any], first: int, token: str) -> builtins.list[NewRequest]:
    validation.at_most(len(requests), "requests", limits.BATCH)
    request_id, new = policy.caller.get().request_id, []
    for index, raw in enumerate(requests):
        request = parse_request(raw, where := f"request {first + index}")
        id = ids.derived(request.project, token, index) if token else ""
        new.append(NewRequest(request, where, id, request_id))
    return new
