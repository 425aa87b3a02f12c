"""Guests that hosts report and the ledger does not know."""

from collections.abc import Iterable

from reserver.ledger.reader import Reader
from reserver.model import doubt
from reserver.model.case import Case
from reserver.model.change import Change
from reserver.model.orders import Guest
from reserver.model.records import HostRecord


def note(reader: Reader, seen: Iterable[tuple[HostRecord, tuple[Guest, ...]]]) -> Change:
    """Store each host's list, and hold still every instance of which one of them is a copy.

    It is one change, because only the stored list says which instances to let go again.
    """
    lists = list(seen)
    before = {id for host, _ in lists for id in doubt.rivals(host.strangers)}
    rivals = {id: (h.id, g) for h, guests in lists for id, g in doubt.rivals(guests).items()}
    copied = {
        g.instance for h, guests in lists if h.unreported or h.strangers != guests for g in guests
    }
    case = reader.case_of(sorted(before | rivals.keys() | copied))
    for id, instance in case.instances.items():
        if id in copied:  # even a stopped copy has a disk
            for claim in case.claims[id]:
                claim.keep |= bool(claim.doubt)
        if id in rivals and instance.live:
            doubt.rival(case.claims[id], *rivals[id])
        elif id in before and id not in rivals:
            doubt.end_rivalry(case.claims[id])
    change = case.change()
    for host, guests in lists:
        if host.unreported or host.strangers != guests:
            host.unreported, host.strangers = False, guests
            change.edit(host)
    return change


def disregard(reader: Reader, host: HostRecord, instance_ids: set[str]) -> Case:
    """The case of these instances, and of those that the host's strangers no longer hold still."""
    rivalled = doubt.rivals(host.strangers)
    case = reader.case_of(instance_ids | rivalled.keys())
    for id in rivalled:
        doubt.end_rivalry(case.claims.get(id, []))
    return case
