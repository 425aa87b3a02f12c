"""`reserver db restored`: makes a ledger from an old backup safe to run."""

import functools

from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.model import doubt, ids, views
from reserver.model.change import Change
from reserver.model.records import HostRecord

_HOSTS_AT_ONCE = 200


def restored(ledger: Ledger) -> views.Restored:
    """Safe to run again, should it be cut short."""
    claims = 0
    names = sorted(ledger.read(lambda reader: reader.host_revs()))
    for start in range(0, len(names), _HOSTS_AT_ONCE):
        claims += ledger.decide(functools.partial(_suspend, names[start : start + _HOSTS_AT_ONCE]))
    return views.Restored(len(names), claims)


def _suspend(names: list[str], reader: Reader) -> tuple[Change, int]:
    live = reader.live_claims(names)
    case, there = reader.case_of({each.instance_id for each in live}), set(names)
    for claim in case.all_claims():
        if claim.host in there:
            doubt.cast(claim)
    change = case.change()
    for record in reader.records(HostRecord, names).values():
        # Versions have gone backwards, so agents must forget the ones that they have seen.
        record.epoch = ids.new()
        change.edit(record)
    return change, len(live)
