"""Makes a ledger from an old backup safe to run, and lets a fence end the doubt that follows."""

import functools

from reserver.errors import BadInput
from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.model import doubt, ids, views
from reserver.model.change import Change
from reserver.model.records import HostRecord
from reserver.model.reservations import some
from reserver.worker import strangers

_HOSTS_AT_ONCE = 200


def restored(ledger: Ledger) -> views.Restored:
    """`reserver db restored`. Safe to run again, should it be cut short."""
    claims, fenced = 0, list[str]()
    names = sorted(ledger.read(lambda reader: reader.host_revs()))
    if not names:
        raise BadInput(
            f"[database] connection: the ledger {ledger.database.name} has no hosts, "
            "so it is not the one that was restored"
        )
    for start in range(0, len(names), _HOSTS_AT_ONCE):
        part = ledger.decide(functools.partial(_suspend, names[start : start + _HOSTS_AT_ONCE]))
        claims += part.claims
        fenced += part.fenced
    return views.Restored(len(names), claims, tuple(fenced))


def host_is_off(reader: Reader, host: HostRecord) -> Change:
    """Only a word given since the restore counts: a fence in the backup may have been lifted."""
    doubted = {each.instance_id for each in reader.live_claims([host.id]) if each.doubt}
    case, now = strangers.disregard(reader, host, doubted), reader.now()
    # That this host is off does not say where its guests have gone.
    blind = set(reader.unreported_hosts()) - {host.id}
    for claim in case.all_claims():
        if claim.host != host.id or claim.doubt in (None, doubt.RIVALLED):
            continue
        if blind:
            doubt.cast(claim)  # what it last reported no longer holds
        else:
            doubt.lift_unproven(claim, now)
    return case.change()


def blind_spot(reader: Reader) -> str | None:
    """Why a guest that is not seen to run may not be started: it may be running elsewhere."""
    if hosts := reader.unreported_hosts():
        return (
            f"the guest may be on a host that has not reported since the restore ({some(hosts)}): "
            "start its agent, or fence it once it is surely off"
        )
    return None


def _suspend(names: list[str], reader: Reader) -> tuple[Change, views.Restored]:
    live = reader.live_claims(names)
    case, there = reader.case_of({each.instance_id for each in live}), set(names)
    own = [each for each in case.all_claims() if each.host in there]
    for claim in own:
        doubt.cast(claim)
    change, records = case.change(), reader.records(HostRecord, names)
    for record in records.values():
        # Versions have gone backwards, so agents must forget the ones that they have seen.
        record.epoch, record.unreported = ids.new(), record.agent is not None
        change.edit(record)
    fenced = sorted(name for name, record in records.items() if record.fenced)
    return change, views.Restored(len(names), sum(bool(c.doubt) for c in own), tuple(fenced))
