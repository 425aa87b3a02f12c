"""Asks Nova, reports where the ledger disagrees, and frees what Nova confirms is gone.

No transaction is open while Nova is asked. A verdict counts only if its consumer is the same
afterwards as it was before, and nothing is freed until every question has been answered.
"""

import shlex
from collections.abc import Iterator

from msgspec.structs import replace

from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.model import ids
from reserver.model.messages.results import Finding
from reserver.model.storage.write_set import WriteSet
from reserver.model.text import list_names
from reserver.model.validation import storable
from reserver.worker.external.fleet import ExternalFleet
from reserver.worker.housekeeping.nova import snapshot
from reserver.worker.housekeeping.nova.client import Hypervisor, NoAnswer, Nova
from reserver.worker.housekeeping.nova.snapshot import Snapshot, Version
from reserver.worker.housekeeping.nova.verdicts import LEAKED, Comparison, Verdict

_FIX = "reserver audit --fix"


def findings(ledger: Ledger, nova: Nova, fix: bool) -> Iterator[Finding]:
    try:
        before, verdicts, deleted_groups = _ask(ledger, nova)
    except NoAnswer as error:
        yield Finding("nova-unchecked", "Nova", f"{error}; no allocation was judged or freed")
        return
    after = ledger.read(snapshot.versions, [id for each in verdicts for id in _rests_on(each)])
    for verdict in verdicts:
        if not _stands(verdict, before.versions, after):
            continue
        if verdict.kind != LEAKED or not fix:
            yield _finding(verdict, before)
        elif ledger.decide(_free, verdict, before, ledger.now()):
            yield replace(_finding(verdict, before), fixed=True, help=None)
    for group, members in deleted_groups.items():
        if fix:
            ledger.decide(_forget, group, members, ledger.now())
        detail = f"Nova has deleted it, but the ledger remembers it for {list_names(members)}"
        yield Finding("deleted-group", f"group {group} of Nova", detail, fix, None if fix else _FIX)


def _ask(ledger: Ledger, nova: Nova) -> tuple[Snapshot, list[Verdict], dict[str, list[str]]]:
    residents = _residents(nova)
    before = ledger.read(snapshot.take)
    if (before.hosts or residents) and before.hosts.isdisjoint(each.id for each in residents):
        raise NoAnswer(
            "none of its hypervisors is a provider in the ledger, so it may be the Nova of another "
            "cloud or region"
        )
    comparison = Comparison(nova, before, residents)
    verdicts = list(filter(None, nova.each(comparison.verdict, comparison.suspects())))
    members = comparison.members()
    exist = dict(zip(members, nova.each(nova.has_group, members), strict=True))
    return before, verdicts, {group: members[group] for group in sorted(exist) if not exist[group]}


def _residents(nova: Nova) -> dict[Hypervisor, list[str]]:
    nova.each(Nova.check_administrator, [nova])
    (hypervisors,) = nova.each(Nova.hypervisors, [nova])
    one_each = {each.service: each for each in hypervisors}
    by_service = dict(zip(one_each, nova.each(nova.residents, one_each.values()), strict=True))
    return {each: by_service[each.service] for each in hypervisors}


def _rests_on(verdict: Verdict) -> list[str]:
    return list(filter(None, (verdict.id, verdict.server)))


def _stands(verdict: Verdict, before: dict[str, Version], after: dict[str, Version]) -> bool:
    return all(before.get(id) == after.get(id) for id in _rests_on(verdict))


def _finding(verdict: Verdict, before: Snapshot) -> Finding:
    id = shlex.quote(verdict.id)
    if entry := before.entries.get(verdict.id):
        detail = f"it holds room on {list_names(entry.holds)}, but {verdict.why}"
        help = _FIX if verdict.kind == LEAKED else f"reserver instance show {id}"
    else:
        detail = f"it has no allocation, but {verdict.why}"
        help = f"nova-manage placement heal_allocations --instance {id}"
    return Finding(verdict.kind, verdict.id, detail, help=help)


def _free(reader: Reader, verdict: Verdict, before: Snapshot, now: int) -> tuple[WriteSet, bool]:
    if not _stands(verdict, before.versions, snapshot.versions(reader, _rests_on(verdict))):
        return WriteSet(), False
    fleet = ExternalFleet(reader, now)
    consumer = fleet.consumers.find(verdict.id)
    assert consumer is not None
    consumer.held = {}
    consumer.instance.reason = reason = storable(f"the audit freed it, because {verdict.why}")
    consumer.reserve(ids.new(), None, "audit", reason, now)
    return fleet.write_set(), True


def _forget(reader: Reader, group: str, members: list[str], now: int) -> tuple[WriteSet, None]:
    fleet = ExternalFleet(reader, now)
    fleet.consumers.read(members)
    for consumer in list(fleet.consumers.open.values()):
        if (remembered := consumer.instance.spec.group) and remembered.name == group:
            fleet.consumers.set_group(consumer, None)
    return fleet.write_set(), None
