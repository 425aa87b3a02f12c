"""The ledger's side of an agent's registration and reports. A report frees and fails nothing."""

import collections
import functools

from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.model import claims, ids
from reserver.model.change import Change
from reserver.model.orders import Guest, Order, Report, Standing
from reserver.model.records import ClaimRecord, HostRecord
from reserver.model.states import GIVEN_UP
from reserver.worker import inventory


class Reports:
    """An agent's `Upstream`."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def register(self, agent: str, reports: list[Report]) -> list[Standing]:
        # The epoch is renewed before the claims are read, so no order of the new epoch is older
        # than what the reply shows.
        self._ledger.decide(functools.partial(_renew_epochs, agent, reports))
        return self._reply(agent, reports, restarted=True)

    def report(self, agent: str, reports: list[Report]) -> list[Standing]:
        return self._reply(agent, reports, restarted=False)

    def _reply(self, agent: str, reports: list[Report], restarted: bool) -> list[Standing]:
        loads = [each.load for each in reports if each.load is not None]
        self._ledger.heartbeat(agent, round(sum(loads) / len(loads), 2) if loads else None)
        changes, standings = self._ledger.read(functools.partial(_compare, reports, restarted))
        if changes:
            self._ledger.write(changes)  # any that loses a race is made again by the next report
        return standings


def _renew_epochs(agent: str, reports: list[Report], reader: Reader) -> tuple[Change, None]:
    change, known = Change(), reader.records(HostRecord, (each.host for each in reports))
    for report in reports:
        if record := known.get(report.host):
            record.epoch, record.agent = ids.new(), agent
            change.edit(record)
        elif report.spec is not None:
            inventory.add(change, report.spec).agent = agent
    return change, None


def _compare(
    reports: list[Report], restarted: bool, reader: Reader
) -> tuple[list[Change], list[Standing]]:
    now = reader.now()
    records = reader.records(HostRecord, (each.host for each in reports))
    guests = {(each.host, guest.claim): guest for each in reports for guest in each.guests}
    known = {each.id: each for each in reader.live_claims(records)}
    known |= reader.records(ClaimRecord, {id for _, id in guests} - known.keys())
    to_order, to_resend = [], []
    for claim in known.values():
        guest = guests.get((claim.host, claim.id))
        if guest and _must_halt(claim, guest):
            to_order.append(claim)
        serves = claim.host in records and not records[claim.host].fenced
        if serves and _must_resend(claim, guest, restarted, now):
            to_resend.append(claim)
    cases = reader.instance_cases({each.instance_id for each in to_order + to_resend})
    orders: dict[str, list[Order]] = collections.defaultdict(list)
    for claim in to_order:
        if claim.host in records:
            orders[claim.host].append(claims.order(cases[claim.instance_id], claim))
    for claim in to_resend:
        cases[claim.instance_id].claims[claim.instance_id][claim.number].due_at = now
    changes = [change for case in cases.values() if (change := case.change())]
    standings = []
    for report in reports:
        record = records.get(report.host)
        if record is None:
            standings.append(Standing(report.host, None))
            continue
        standings.append(Standing(record.id, record.epoch, record.fenced, tuple(orders[record.id])))
        unknown = (
            g for g in report.guests if g.claim not in known or known[g.claim].host != record.id
        )
        strangers = tuple(sorted(unknown, key=lambda guest: guest.claim))
        if strangers != record.strangers:
            record.strangers = strangers
            changes.append(change := Change())
            change.edit(record)
    return changes, standings


def _must_halt(claim: ClaimRecord, guest: Guest) -> bool:
    stopped = claims.WANTED.get(claim.state) == "stopped"
    return claim.state in GIVEN_UP or (stopped and guest.state in ("prepared", "running"))


def _must_resend(claim: ClaimRecord, guest: Guest | None, restarted: bool, now: int) -> bool:
    if claim.due_at is not None:
        # The host is back, so there is no need to sit out the back-off.
        return claim.due_at > now and (restarted or claim.resends > 0)
    if claim.unheard or claim.state == "starting":
        return True  # a fence had ended the wait
    return claim.state in ("prepared", "running") and (guest is None or guest.state != claim.state)
