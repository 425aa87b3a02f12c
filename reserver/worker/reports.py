"""The ledger's side of an agent's registration and reports. A report frees and fails nothing."""

import collections
import functools

from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.model import claims, doubt, ids
from reserver.model.change import Change
from reserver.model.orders import Guest, GuestState, Order, Report, Standing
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
    to_hear: list[tuple[ClaimRecord, GuestState]] = []
    for claim in known.values():
        guest, host = guests.get((claim.host, claim.id)), records.get(claim.host)
        if host is None or claim.imported:
            continue
        if claim.doubt:
            to_hear.append((claim, guest.state if guest else "missing"))
            continue
        if guest and _must_halt(claim, guest):
            to_order.append(claim)
        if not host.fenced and _must_resend(claim, guest, restarted, now):
            to_resend.append((claim, guest))
    concerned = [*to_order, *(each for each, _ in to_resend), *(each for each, _ in to_hear)]
    cases = reader.instance_cases({each.instance_id for each in concerned})

    def working(claim: ClaimRecord) -> ClaimRecord:
        return cases[claim.instance_id].claims[claim.instance_id][claim.number]

    orders: dict[str, list[Order]] = collections.defaultdict(list)
    for claim in to_order:
        orders[claim.host].append(claims.order(cases[claim.instance_id], claim))
    for claim, guest in to_resend:
        working(claim).due_at = now
        # Any other report may have been made before the guest's last order.
        certain = restarted or (guest is not None and guest.version == claim.version)
        if certain and claim.due_at is None and claim.state in ("prepared", "running"):
            working(claim).error = f"its guest is {guest.state if guest else 'missing'}"
    for claim, state in to_hear:
        doubt.hear(working(claim), state, now)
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
