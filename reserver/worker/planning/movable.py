"""Reads instances, and tells those that can be moved now from those that cannot."""

from collections.abc import Collection, Iterable

from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.model.query import MovingInstance
from reserver.model.rules import claims
from reserver.model.states import GIVEN_UP
from reserver.model.storage.records import HostRecord
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.model.text import host_command
from reserver.worker.guests import obstacles
from reserver.worker.hosts import restore
from reserver.worker.queries import lookup
from reserver.worker.runtime.timeouts import Timeouts


class Movable:
    def __init__(self, ledger: Ledger, timeouts: Timeouts, live: bool) -> None:
        self.units: dict[str, UnitOfWork] = {}  # of all that were read, by instance id
        self.reasons: dict[str, str] = {}  # why each of those that were named cannot move
        self.held_back: set[str] = set()  # the hosts on which `on` found an instance that stays
        self._ledger, self._timeouts = ledger, timeouts
        self._of_kind = obstacles.to_move_live if live else obstacles.to_move_cold

    def named(self, ids: list[str], leaving: list[str]) -> list[MovingInstance]:
        """`leaving` has the hosts that are being evacuated."""
        found, reasons = self._sort(ids, leaving)
        self.reasons |= reasons
        return found

    def on(self, hosts: Collection[str]) -> list[MovingInstance]:
        """Those not read before that a plan may move unasked. A booking's stay in their slots."""
        live = [c for c in self._ledger.read(Reader.live_claims, hosts) if c.state not in GIVEN_UP]
        new = sorted({each.instance_id for each in live} - self.units.keys())
        found = [each for each in self._sort(new, [])[0] if not each.slot]
        ids = {each.id for each in found}
        self.held_back.update(each.host for each in live if each.instance_id not in ids)
        return found

    def _sort(
        self, ids: Iterable[str], leaving: list[str]
    ) -> tuple[list[MovingInstance], dict[str, str]]:
        units, blocked = self._ledger.read(read, list(ids), self._timeouts)
        self.units |= units
        found, reasons = [], {}
        for id, unit in units.items():
            instance = unit.instances[id]
            reason = obstacles.to_move(unit, instance, blocked, leaving)
            if reason := reason or self._of_kind(unit, instance):
                reasons[id] = reason
            else:
                found.append(MovingInstance.of(instance, claims.current(unit.claims[id])))
        return found, reasons


def read(
    reader: Reader, instance_ids: list[str], timeouts: Timeouts
) -> tuple[dict[str, UnitOfWork], dict[str, str]]:
    """The instances, and why nothing may now leave some of their hosts."""
    units = reader.instance_units(instance_ids)
    records = reader.records(HostRecord, {host for c in units.values() for host in c.routes})
    silent = lookup.unreachable(reader, list(records.values()), timeouts)
    blocked = {
        host: f"host {host} is silent, so its guest may still be running: once the host is "
        f"surely off, run `{host_command('fence', host)}`"
        for host in silent
    }
    fenced = [each.id for each in records.values() if each.fenced]
    if fenced and (reason := restore.why_not_to_start(reader)):
        blocked |= dict.fromkeys(fenced, reason)
    return units, blocked
