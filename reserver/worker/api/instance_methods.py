"""The calls about instances that make no reservation."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from reserver.errors import BadInput, Forbidden, Refused
from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.model import limits, validation
from reserver.model.ids import derived
from reserver.model.ids import new as new_id
from reserver.model.messages import results
from reserver.model.messages.orders import Purpose
from reserver.model.rules import claims
from reserver.model.specs.request import FOREIGN_PROJECT, check_tags
from reserver.model.states import INSTANCE
from reserver.model.storage.records import InstanceRecord
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.worker.api import policy
from reserver.worker.api.arguments import (
    ROUND_SECONDS,
    Name,
    Names,
    Page,
    Wait,
    as_list,
    wait_seconds,
)
from reserver.worker.api.receipts import decide_once
from reserver.worker.external import allocations
from reserver.worker.guests import adoption, obstacles, switching
from reserver.worker.queries import describe, lookup, names
from reserver.worker.runtime.timeouts import Timeouts

if TYPE_CHECKING:
    from reserver.worker.operations.operations import Loops

_OneOrMore = results.Instance | list[results.Instance]


class InstanceMethods:
    """A part of `Api`. A method that is given a list of ids gives a list."""

    _ledger: Ledger
    _timeouts: Timeouts
    _loops: Callable[[], Loops]

    def instance_list(
        self,
        host: Name | None = None,
        project: Name | None = None,
        after: Name | None = None,
        limit: Page = limits.BATCH,
        tags: Any = None,
        state: Name | None = None,
    ) -> list[results.Instance]:
        if state is not None and state not in INSTANCE.states:
            raise BadInput(f"state: {state!r} is none of {', '.join(INSTANCE.states)}")
        check_tags(wanted := validation.convert(tags or {}, dict[str, str], "tags"), "tags")
        filters = {"host": host, "project": project, "state": state}
        return self._ledger.read(
            lookup.instance_page, after, limit, self._timeouts, wanted, **filters
        )

    def instance_show(
        self, id: Name, project: Name | None = None, strict: bool = False
    ) -> results.Instance:
        scope = policy.scope(project, strict)
        return self._ledger.read(
            lambda r: lookup.instances(r, [names.instance_id(r, id, scope)], self._timeouts)[0]
        )

    def instance_release(
        self, id: Name | Names, wait: Wait = True, project: Name | None = None, erase: bool = False
    ) -> _OneOrMore:
        seconds, who = wait_seconds(wait, ROUND_SECONDS), policy.caller.get()
        found = self._to_change(id, project)
        novas = [each.id for each in found if each.consumer]
        if novas and who.confined:  # Its guest would go on running, in room that counts as free.
            raise Forbidden(
                f"instance {novas[0]} is Nova's: delete it with `openstack server delete`"
            )
        units: dict[str, UnitOfWork] = {}
        if own := [*{each.id: 1 for each in found if not each.consumer}]:
            operations = self._loops().for_count(len(own))
            units = operations.instances.release(own, seconds, not who.confined, erase)
        for each in novas:
            self._ledger.decide(
                allocations.release, each, who.name or "an operator", who.request_id
            )
            units |= self._ledger.read(lambda reader, id: reader.instance_units([id]), each)
        return self._as_asked(id, [each.id for each in found], units)

    def instance_stop(
        self,
        id: Name | Names,
        wait: Wait = True,
        project: Name | None = None,
        token: Name | None = None,
    ) -> _OneOrMore:
        return self._switch("stop", id, wait, project, token)

    def instance_start(
        self,
        id: Name | Names,
        wait: Wait = True,
        project: Name | None = None,
        token: Name | None = None,
    ) -> _OneOrMore:
        """An evicted instance is placed again, by a reservation of its own."""
        return self._switch("start", id, wait, project, token)

    def instance_extend(
        self, id: Name, lifetime: Any, project: Name | None = None
    ) -> results.Instance:
        seconds = validation.seconds(lifetime, "lifetime", most=limits.HORIZON)
        id = self._to_change(id, project)[0].id
        unit = self._loops().quick.lifetimes.extend(id, seconds, policy.caller_name())
        return describe.instance(unit, unit.instances[id], self._ledger.now(), self._timeouts)

    def instance_reboot(
        self,
        id: Name | Names,
        wait: Wait = True,
        project: Name | None = None,
        token: Name | None = None,
    ) -> _OneOrMore:
        return self._switch("reboot", id, wait, project, token)

    def instance_log(self, id: Name, project: Name | None = None) -> results.Console:
        id = self._ledger.read(names.instance_id, id, policy.scope(project, strict=False))
        unit = self._ledger.read(Reader.unit_of, [id])
        instance = unit.instances[id]
        cannot = f"cannot read the console of instance {instance.name!r}"
        if reason := obstacles.to_read_log(unit, instance):
            raise Refused(f"{cannot}: {reason}")
        claim = claims.current(unit.claims[id])
        found = self._loops().quick.instances.describe(claim.host, claim.id, id).description
        if found is None or found.console is None:
            raise Refused(f"{cannot}: its domain's serial port has no <log> element")
        return results.Console(id, found.console)

    def instance_adopt(
        self, id: Name | Names, wait: Wait = True, project: Name | None = None
    ) -> _OneOrMore:
        """`project` is the one that gets them."""
        seconds, who = wait_seconds(wait, ROUND_SECONDS), policy.caller.get()
        if who.confined:  # A guest that the ledger does not know may be any project's.
            raise Forbidden("instance_adopt: only an operator may adopt a guest")
        if project is not None and validation.name(project, "project") == FOREIGN_PROJECT:
            raise BadInput(f"project: {FOREIGN_PROJECT} is for guests that are not adopted")
        operations = self._loops().bulk.instances
        found = self._ledger.read(adoption.find, as_list(id), policy.scope(None, strict=True))
        if len({each.instance for each in found}) < len(set(found)):
            raise BadInput("id: two of these guests are of one instance, which can have only one")
        answers = {
            each: operations.describe(each.host, each.claim, each.instance)
            if each.host and each.claim
            else None
            for each in found
        }
        self._ledger.decide(adoption.adopt, answers, project, who.name or "an operator")
        units = operations.send_orders([each.instance for each in answers], seconds)
        return self._as_asked(id, [each.instance for each in found], units)

    def _switch(
        self,
        decision: Purpose,
        id: str | list[str],
        wait: Wait,
        project: str | None,
        token: str | None,
    ) -> _OneOrMore:
        seconds, by = wait_seconds(wait, ROUND_SECONDS), policy.caller_name()
        found = self._to_change(id, project)
        ids = list({each.id: None for each in found})
        evicted = {
            each.id: None for each in found if (each.state, decision) == ("evicted", "start")
        }
        # If no flow can run here, that must show before anything is stored.
        operations = self._loops().for_count(len(ids)).instances
        others = [each for each in ids if each not in evicted]
        decide_once(self._ledger, token, type(None), switching.switch, others, decision, by=by)
        if evicted:
            self._restart(list(evicted), token, wait)
        units = operations.send_orders(ids, seconds)
        return self._as_asked(id, [each.id for each in found], units)

    def _restart(self, evicted: list[str], token: str | None, wait: Wait) -> None:
        bulk, request_id = self._loops().bulk, policy.caller.get().request_id
        new = (
            bulk.lifetimes.restart(e, derived(e, token or new_id()), request_id) for e in evicted
        )
        for unit, _ in bulk.waiter.wait([each for each in new if each], wait_seconds(wait)):
            if unit.reservation.state in ("reverting", "reverted"):
                names = ", ".join(repr(each.name) for each in unit.instances.values())
                raise Refused(f"cannot start instance {names} again: {unit.reservation.reason}")

    def _to_change(self, id: str | list[str], project: str | None) -> list[InstanceRecord]:
        """All are looked up first, so that nothing changes if one is mistyped."""
        return self._ledger.read(names.instances, as_list(id), policy.scope(project, strict=True))

    def _as_asked(
        self, id: str | list[str], ids: list[str], units: dict[str, UnitOfWork]
    ) -> _OneOrMore:
        now, own = self._ledger.now(), ((units[each], each) for each in ids)
        views = [describe.instance(u, u.instances[each], now, self._timeouts) for u, each in own]
        return views[0] if isinstance(id, str) else views
