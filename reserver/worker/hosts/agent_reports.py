"""The ledger's side of an agent's registration and reports. A report ends no claim of ours."""

import collections
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from reserver.errors import Unavailable
from reserver.ledger.reader import Reader
from reserver.ledger.store import Ledger
from reserver.model.backends import BACKENDS
from reserver.model.messages.guests import MISSING, GuestDetails
from reserver.model.messages.orders import Guest, Order, Report, ReportReply
from reserver.model.rules import claims, identity, outbox, power, quarantine
from reserver.model.states import GIVEN_UP
from reserver.model.storage.records import AgentRecord, ClaimRecord, HostRecord
from reserver.model.storage.write_set import WriteSet
from reserver.worker.guests import foreign
from reserver.worker.hosts import registration, unknown_guests

_REPORT_AGE_MS = 1000  # how old a report may well be when it is compared


class AgentReports:
    """An agent's `Reporter`. An agent counts as live for `late_ms` after its last report."""

    def __init__(self, ledger: Ledger, late_ms: int) -> None:
        self._ledger, self._late_ms = ledger, late_ms

    def register(self, agent: str, reports: list[Report]) -> list[ReportReply]:
        # The epoch is renewed before the claims are read, so no order of the new epoch is older
        # than what the reply shows.
        withheld = self._ledger.decide(registration.register, agent, reports, self._late_ms)
        if withheld and len(withheld) == len(reports):
            if reports[0].location is None:  # an agent of release 0.1.0 logs only errors
                raise Unavailable(withheld[reports[0].host].refusal)
            return list(withheld.values())
        given = [replace(r, identity=r.next_identity) for r in reports if r.host not in withheld]
        taken = self.report_all({agent: given}, restarted=True)[agent]
        replies = withheld | {each.host: each for each in taken}
        return [replies[each.host] for each in reports]

    def report(self, agent: str, reports: list[Report]) -> list[ReportReply]:
        return self.report_all({agent: reports})[agent]

    def report_all(
        self, by_agent: Mapping[str, list[Report]], restarted: bool = False
    ) -> dict[str, list[ReportReply]]:
        """They share their statements. No host may be reported twice."""
        every = [each for reports in by_agent.values() for each in reports]
        write_sets, by_host = self._ledger.read(lambda r: _Comparison(r, every, restarted).run())
        replies = {agent: [by_host[r.host] for r in own] for agent, own in by_agent.items()}
        # An agent that serves none of its hosts must not make their own agent seem alive.
        if live := [name for name, own in replies.items() if not own or any(r.epoch for r in own)]:
            self._ledger.heartbeat(_heartbeat(name, by_agent[name]) for name in live)
        if write_sets:
            self._ledger.write(write_sets)  # any that loses a race is made again by the next report
        return replies


def _heartbeat(agent: str, reports: list[Report]) -> AgentRecord:
    loads = [each.load for each in reports if each.load is not None]
    load = round(sum(loads) / len(loads), 2) if loads else None
    location = reports[0].location if reports else None
    return AgentRecord(id=agent, seen_at=0, load=load, location=location)


class _Comparison:
    """Compares some hosts' reports with the ledger as it is at one moment."""

    def __init__(self, reader: Reader, reports: list[Report], restarted: bool) -> None:
        self._reader, self._reports, self._restarted = reader, reports, restarted
        self._now = reader.now()
        found = reader.records(HostRecord, (each.host for each in reports))
        found = {name: each for name, each in found.items() if BACKENDS[each.backend].reports}
        self._former_names = {
            n: h.former_name for n, h in found.items() if identity.awaits_new_name(h)
        }
        served = (r.host for r in reports if r.host in found and identity.serves(found[r.host], r))
        self._hosts = hosts = {name: found[name] for name in served}
        self._guests = {(r.host, g.claim): g for r in reports if r.host in hosts for g in r.guests}
        known = {each.id: each for each in reader.live_claims(hosts)}
        known |= reader.records(ClaimRecord, {id for _, id in self._guests} - known.keys())
        self._claims = [c for c in known.values() if c.host in hosts and c.backend.reports]
        self._known = known
        self._unknown_guests: dict[str, list[Guest]] = {name: [] for name in hosts}
        self._gone: dict[str, list[Guest]] = {name: [] for name in hosts}
        unknown = [(h, id) for h, id in self._guests if id not in known or known[id].host != h]
        for host, id in sorted(unknown):  # so that an unchanged list compares equal
            guest = self._guests[host, id]
            (self._gone if guest.state == "missing" else self._unknown_guests)[host].append(guest)
        # Any other report may be older than a restore, or be followed by an order that is.
        self._current = {
            r.host for r in reports if r.host in hosts and r.epoch == hosts[r.host].epoch
        }
        self._again: set[str] = set()

    def run(self) -> tuple[list[WriteSet], dict[str, ReportReply]]:
        quarantined = [each for each in self._claims if each.quarantine]
        trusted = [(c, self._guests.get((c.host, c.id))) for c in self._claims if not c.quarantine]
        to_halt = [claim for claim, guest in trusted if guest and _must_halt(claim, guest)]
        to_resend = [(claim, guest) for claim, guest in trusted if self._must_resend(claim, guest)]
        concerned = {c.instance_id for c in (*quarantined, *to_halt, *(c for c, _ in to_resend))}
        units = self._reader.instance_units(sorted(concerned))

        def working(claim: ClaimRecord) -> ClaimRecord:
            return units[claim.instance_id].claims[claim.instance_id][claim.number]

        orders: dict[str, list[Order]] = collections.defaultdict(list)
        for claim in to_halt:
            if claim.instance_id in units:
                orders[claim.host] += outbox.issue(units[claim.instance_id], [claim])
        for claim, guest in to_resend:
            if claim.instance_id in units:
                self._resend(working(claim), guest)
        unreported = set(self._reader.unreported_hosts() if quarantined else ())
        for claim in quarantined:
            if claim.instance_id in units:
                self._compare(working(claim), unreported)
        # First, so that a copy of an instance outweighs another host's agreement about it.
        write_sets = [self._note_unknown_guests(), *(unit.write_set() for unit in units.values())]
        write_sets = [each for each in (*write_sets, *self._follow_foreign_guests()) if each]
        hosts = (each.host for each in self._reports)
        return write_sets, {host: self._reply_for(host, tuple(orders[host])) for host in hosts}

    def _must_resend(self, claim: ClaimRecord, guest: Guest | None) -> bool:
        if self._hosts[claim.host].fenced:
            return False
        if claim.due_at is not None:
            # The host is back, so there is no need to wait for the end of the back-off.
            return claim.due_at > self._now and (self._restarted or claim.resends > 0)
        if claim.state == "prepared":
            return claim.purpose != "receive" and _details(guest).state != "prepared"
        if claim.state != "running" or claim.purpose:
            # A fence had ended the wait for these.
            return claim.drop_undelivered or claim.state in ("starting", "running")
        return power.differs(claim, _details(guest))

    def _resend(self, claim: ClaimRecord, guest: Guest | None) -> None:
        # Any other report may have been made before the guest's last order.
        certain = self._restarted or (guest is not None and guest.version == claim.version)
        if claim.state == "running" and claim.due_at is None and not claim.purpose:
            if certain or self._now - claim.since >= _REPORT_AGE_MS:  # or a later one will tell
                claims.order(claim, "look", self._now, self._now)
            return
        if certain and claim.due_at is None and claim.state == "prepared":
            claim.error = f"its guest is {_details(guest).state}"
        claims.schedule(claim, self._now)

    def _compare(self, claim: ClaimRecord, unreported: set[str]) -> None:
        if claim.host not in self._current:
            self._again.add(claim.host)
            return
        guest, fenced = self._guests.get((claim.host, claim.id)), self._hosts[claim.host].fenced
        quarantine.compare(claim, _details(guest), self._now, fenced, all_in=not unreported)
        if claim.quarantine == quarantine.UNREPORTED and unreported and unreported <= self._current:
            self._again.add(claim.host)  # it waits only for these reports to be stored

    def _note_unknown_guests(self) -> WriteSet:
        seen = [(host, tuple(self._unknown_guests[name])) for name, host in self._hosts.items()]
        seen = [
            (host, guests)
            for host, guests in seen
            if guests or host.unknown_guests or host.unreported
        ]
        for host, guests in seen:
            if host.id not in self._current and (host.unreported or guests != host.unknown_guests):
                self._again.add(host.id)
        current = [each for each in seen if each[0].id in self._current]
        return unknown_guests.note(self._reader, current) if current else WriteSet()

    def _follow_foreign_guests(self) -> Iterator[WriteSet]:
        by_host = collections.defaultdict(list)
        for claim in self._known.values():
            by_host[claim.host].append(claim)
        for name, found in ((r.host, r.foreign) for r in self._reports if r.host in self._hosts):
            if found or any(each.external for each in by_host[name]):
                yield foreign.follow(self._reader, self._hosts[name], found, by_host[name])

    def _reply_for(self, name: str, orders: tuple[Order, ...]) -> ReportReply:
        if host := self._hosts.get(name):
            gone = tuple(each.claim for each in self._gone[name])
            return ReportReply(name, host.epoch, host.fenced, orders, gone, name in self._again)
        return ReportReply(name, None, former_name=self._former_names.get(name))


def _details(guest: Guest | None) -> GuestDetails:
    return (guest.details or GuestDetails(guest.state)) if guest else MISSING


def _must_halt(claim: ClaimRecord, guest: Guest) -> bool:
    stopped = claim.state in ("stopping", "stopped")
    return claim.state in GIVEN_UP or (stopped and guest.state in quarantine.ACTIVE)
