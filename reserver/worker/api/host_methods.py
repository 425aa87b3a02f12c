"""The calls about hosts and the fleet, which `Api` inherits."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec

from reserver.errors import BadInput, ReserverError
from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.model import limits, validation
from reserver.model.messages import results
from reserver.model.specs.external_instances import parse_external_instances
from reserver.model.specs.host import parse_fleet
from reserver.model.specs.placement_state import LAST_TIME, parse_state
from reserver.worker.api.arguments import (
    Name,
    Note,
    OneOrMore,
    Page,
    as_list,
)
from reserver.worker.api.receipts import decide_once
from reserver.worker.hosts import edits, inventory, rename
from reserver.worker.queries import lookup
from reserver.worker.runtime.timeouts import Timeouts
from reserver.worker.switch import guard, importing, state

if TYPE_CHECKING:
    from reserver.worker.operations.operations import Loops


class HostMethods:
    _ledger: Ledger
    _timeouts: Timeouts
    _loops: Callable[[], Loops]

    def fleet_import(
        self,
        fleet: Any,
        dry_run: bool = False,
        token: Name | None = None,
        external: bool = False,
        overwrite: bool = False,
    ) -> results.Imported:
        if external:
            kind, decision = results.ImportedExternal, importing.import_external
            return decide_once(
                self._ledger, token, kind, decision, parse_state(fleet), dry_run, overwrite
            )
        if overwrite:
            raise BadInput("overwrite: goes only with external")
        parsed = parse_fleet(fleet)
        arguments = parsed, parse_external_instances(fleet, parsed), dry_run
        return decide_once(
            self._ledger, token, results.Imported, inventory.import_fleet, *arguments
        )

    def fleet_export(self, full: bool = False, external: bool = False) -> dict[str, Any]:
        if external:
            return self._ledger.read(state.document)
        return self._ledger.read(lookup.fleet, full)

    def fleet_exported(self, digest: Name, url: str, read_at: int) -> None:
        validation.name(url, "url", limits.IMAGE_LENGTH)
        validation.whole(read_at, "read_at", most=LAST_TIME)
        self._ledger.decide(guard.confirm_export, digest, url, read_at)

    def host_list(
        self,
        after: Name | None = None,
        limit: Page = limits.BATCH,
        status: Name | None = None,
        cell: Name | None = None,
        zone: Name | None = None,
        rack: Name | None = None,
    ) -> list[results.Host]:
        places = {"cell": cell, "zone": zone, "rack": rack}
        return self._ledger.read(lookup.host_page, after, limit, self._timeouts, status, **places)

    def host_show(self, name: Name) -> results.Host:
        return self._ledger.read(lookup.host, name, self._timeouts)

    def host_set(
        self,
        name: OneOrMore,
        add_traits: OneOrMore = None,
        remove_traits: OneOrMore = None,
        zone: Name | None = None,
        rack: Name | None = None,
        add_aggregates: OneOrMore = None,
        token: Name | None = None,
    ) -> results.ChangedHost | list[results.ChangedHost]:
        names, traits = as_list(name), (as_list(add_traits), as_list(remove_traits))
        changes = edits.Changes(*traits, zone, rack, as_list(add_aggregates))
        said = decide_once(self._ledger, token, tuple[str, ...], edits.set_fields, names, changes)
        hosts = self._ledger.read(lookup.hosts_with_providers, names, self._timeouts)
        changed = [results.ChangedHost(**msgspec.structs.asdict(h), warnings=said) for h in hosts]
        return changed[0] if isinstance(name, str) else changed

    def host_enable(
        self, name: OneOrMore = None, rack: OneOrMore = None
    ) -> results.Host | list[results.Host]:
        return self._set_disabled(name, rack, False, None)

    def host_disable(
        self, name: OneOrMore = None, reason: Note | None = None, rack: OneOrMore = None
    ) -> results.Host | list[results.Host]:
        return self._set_disabled(name, rack, True, reason)

    def host_fence(self, name: Name) -> results.Host:
        self._ledger.decide(inventory.set_fenced, name, True)
        claims = self._ledger.read(Reader.live_claims, [name])
        if waiting := [c.instance_id for c in claims if c.due_at or c.state == "stopping"]:
            # The fence is whole without this, which only spares the wait for cleanup.
            with contextlib.suppress(ReserverError):
                self._loops().bulk.instances.apply_fence(waiting)
        return self.host_show(name)

    def host_unfence(self, name: Name) -> results.Host:
        self._ledger.decide(inventory.set_fenced, name, False)
        return self.host_show(name)

    def host_rename(self, name: Name, new_name: Name) -> results.Host:
        self._ledger.decide(rename.rename, name, validation.name(new_name, "new_name"))
        return self.host_show(new_name)

    def host_delete(self, name: Name, token: Name | None = None) -> results.Host:
        return decide_once(
            self._ledger, token, results.Host, inventory.delete, name, timeouts=self._timeouts
        )

    def _set_disabled(
        self, name: OneOrMore, rack: OneOrMore, disabled: bool, reason: str | None
    ) -> results.Host | list[results.Host]:
        names, racks = as_list(name), as_list(rack)
        names = self._ledger.decide(edits.set_disabled, names, racks, disabled, reason)
        if isinstance(name, str) and not racks:
            return self.host_show(name)
        return self._ledger.read(lookup.hosts_with_providers, names, self._timeouts)
