"""The calls about instances that make no reservation."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from reserver.errors import Forbidden
from reserver.ledger.store import Ledger
from reserver.model import limits
from reserver.model.messages import results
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
from reserver.worker.external import allocations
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
    ) -> list[results.Instance]:
        return self._ledger.read(
            lambda r: lookup.instances(
                r, r.live_instance_ids(after, limit, host, project), self._timeouts
            )
        )

    def instance_show(
        self, id: Name, project: Name | None = None, strict: bool = False
    ) -> results.Instance:
        scope = policy.scope(project, strict)
        return self._ledger.read(
            lambda r: lookup.instances(r, [names.instance_id(r, id, scope)], self._timeouts)[0]
        )

    def instance_release(
        self, id: Name | Names, wait: Wait = True, project: Name | None = None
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
            units = operations.instances.release(own, seconds, not who.confined)
        for each in novas:
            self._ledger.decide(
                allocations.release, each, who.name or "an operator", who.request_id
            )
            units |= self._ledger.read(lambda reader, id: reader.instance_units([id]), each)
        return self._as_asked(id, found, units)

    def _to_change(self, id: str | list[str], project: str | None) -> list[InstanceRecord]:
        """All are looked up first, so that nothing changes if one is mistyped."""
        return self._ledger.read(names.instances, as_list(id), policy.scope(project, strict=True))

    def _as_asked(
        self, id: str | list[str], found: list[InstanceRecord], units: dict[str, UnitOfWork]
    ) -> _OneOrMore:
        now, own = self._ledger.now(), ((units[each.id], each.id) for each in found)
        views = [describe.instance(u, u.instances[each], now, self._timeouts) for u, each in own]
        return views[0] if isinstance(id, str) else views
