"""Puts a ledger that was restored from a backup into quarantine, and lets a fence end that."""

from reserver.errors import BadInput
from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.model import ids
from reserver.model.messages import results
from reserver.model.rules import eviction, quarantine, reservations
from reserver.model.storage.records import HostRecord
from reserver.model.storage.write_set import WriteSet
from reserver.model.text import list_names
from reserver.worker.hosts import unknown_guests

_HOSTS_AT_ONCE = 200


def restored(ledger: Ledger) -> results.Restored:
    """`reserver db restored`. It is safe to run again if it is cut short."""
    hosts, claims, fenced = 0, 0, list[str]()
    names = sorted(ledger.read(lambda reader: reader.host_revs()))
    if not names:
        raise BadInput(
            f"[database] connection: the ledger {ledger.database.name} has no hosts, "
            "so it is not the one that was restored"
        )
    for each in ledger.read(Reader.unended_reservations):
        if each.kind == "restart":
            ledger.decide(_give_up_restart, each.id)
    for start in range(0, len(names), _HOSTS_AT_ONCE):
        part = ledger.decide(_quarantine, names[start : start + _HOSTS_AT_ONCE])
        hosts += part.hosts
        claims += part.claims
        fenced += part.fenced
    external = ledger.read(lambda r: set(r.external_hosts()) - {each.id for each in r.pools()})
    return results.Restored(hosts, claims, tuple(fenced), len(external))


def host_is_off(reader: Reader, host: HostRecord) -> WriteSet:
    """Only a fence given since the restore counts: one in the backup may have been lifted."""
    quarantined = {each.instance_id for each in reader.live_claims([host.id]) if each.quarantine}
    unit, now = unknown_guests.disregard(reader, host, quarantined), reader.now()
    # That this host is off does not say where its guests have gone.
    unreported = set(reader.unreported_hosts()) - {host.id}
    for claim in unit.all_claims():
        if claim.host != host.id or claim.quarantine in (None, quarantine.DUPLICATED):
            continue
        if unreported:
            quarantine.enter(claim)  # what it last reported no longer holds
        else:
            quarantine.lift_unconfirmed(claim, now)
    return unit.write_set()


def why_not_to_start(reader: Reader) -> str | None:
    """Why a guest that is not seen to run may not be started: it may be running elsewhere."""
    if hosts := reader.unreported_hosts():
        return (
            "the guest may be on a host that has not reported since the restore "
            f"({list_names(hosts)}): start its agent, or fence it once it is surely off"
        )
    return None


def _give_up_restart(reader: Reader, id: str) -> tuple[WriteSet, None]:
    """One with no claim has nothing to quarantine, yet its guest may have been started since."""
    unit = reader.units([id])[id]
    if not unit.live_claims():
        reason = "the ledger was restored from a backup, so start the instance again"
        reservations.give_up(unit.reservation, "cancelled", reason, reader.now(), "db restored")
    return unit.write_set(), None


def _quarantine(reader: Reader, names: list[str]) -> tuple[WriteSet, results.Restored]:
    live = reader.live_claims(names)
    unit, there = reader.unit_of({each.instance_id for each in live}), set(names)
    own, now = [each for each in unit.all_claims() if each.host in there], reader.now()
    for claim in own:
        quarantine.enter(claim)
        # It may have been extended since the backup, and there is no time left to do so again.
        life = unit.instances[claim.instance_id].lifetime
        claim.keep_disk |= bool(
            claim.quarantine and life and life.stop_at < now + eviction.NOTICE_MS
        )
    writes, records = unit.write_set(), reader.records(HostRecord, names)
    for record in records.values():
        # Versions have gone backwards, so agents must forget the ones that they have seen.
        record.epoch = ids.new()
        record.unreported = record.agent is not None and not record.is_pool
        writes.edit(record)
    fenced = sorted(name for name, record in records.items() if record.fenced)
    hosts = sum(not each.is_pool for each in records.values())
    return writes, results.Restored(hosts, sum(bool(c.quarantine) for c in own), tuple(fenced))
