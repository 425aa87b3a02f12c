"""Gives each host to the agent that registers it, or says why that agent may not have it."""

import collections
import functools
import itertools

from msgspec.structs import replace

from reserver.ledger.reader import Reader
from reserver.model import ids
from reserver.model.backends import EXTERNAL
from reserver.model.messages.orders import EMBEDDED, Report, ReportReply
from reserver.model.rules import identity
from reserver.model.specs import devices
from reserver.model.specs.host import Host
from reserver.model.specs.host_names import SimilarNames
from reserver.model.storage.records import AgentRecord, ClaimRecord, HostRecord
from reserver.model.storage.write_set import WriteSet
from reserver.model.text import host_command
from reserver.worker.hosts import inventory, provider_uuids
from reserver.worker.queries import newer_names


def register(
    reader: Reader, agent: str, reports: list[Report], late_ms: int
) -> tuple[WriteSet, dict[str, ReportReply]]:
    """A decision for `Ledger.decide`. Its result is the reply for each host that is withheld."""
    registration = _Registration(reader, agent, reports, late_ms)
    replies = {each.host: reply for each in reports if (reply := registration.judge(each))}
    return registration.write_set(), replies


class _Registration:
    def __init__(self, reader: Reader, agent: str, reports: list[Report], late_ms: int) -> None:
        self._reader, self._agent, self._late_ms = reader, agent, late_ms
        self._hosts = hosts = reader.records(HostRecord, (each.host for each in reports))
        self._asked = set(hosts)
        self._writes = WriteSet()
        self._edited: dict[str, bool] = {}  # for each host, whether it passes to another agent
        self._newcomers = {
            r.host: r
            for r in reports
            if r.host not in hosts or not identity.resumes(hosts[r.host], r)
        }
        self._claims: dict[str, list[ClaimRecord]] = collections.defaultdict(list)
        for claim in reader.live_claims(self._newcomers):
            if claim.backend.reports and claim.state != "held":
                self._claims[claim.host].append(claim)
        self._added: list[Host] = []
        self._changed: dict[str, Host] = {}
        new = (r.spec for r in reports if r.spec and r.host not in hosts)
        self._names_by_uuid = reader.hosts_by_uuid(each.uuid for each in new if each.uuid)
        self._renamed = reader.renamed_hosts(self._newcomers)
        seen = {id for each in self._newcomers.values() for id in _claims_seen(each)}
        found = reader.records(ClaimRecord, seen).values()
        self._owners = {each.id: each.host for each in found if each.state != "dropped"}

    def judge(self, report: Report) -> ReportReply | None:
        name, host = report.host, self._hosts.get(report.host)
        if external := self._external(host, report):
            why = (
                f"the agent for {name!r} would serve the external host {external!r}, on which only "
                "Nova may place guests: stop the agent, or first delete the host in Nova"
            )
            return ReportReply(name, None, refusal=why)
        if (host.is_pool and host.agent is None) if host else (report.spec and report.spec.is_pool):
            why = f"{name!r} is a pool, which has no agent: give the agent a name of its own"
            return ReportReply(name, None, refusal=why)
        if name in self._newcomers:
            if host and (challenge := self._challenge(host, report)):
                return challenge
            if refusal := self._refuse_name(host, report) or (host and self._refuse(host, report)):
                return ReportReply(name, None, refusal=refusal)
        if host:
            self._edited[name] = name in self._newcomers
            host.epoch = ids.new()
            if report.spec and report.location:
                self._note_findings(host, report.spec)
            if host.location != report.location or identity.awaits_new_name(host):
                host.conflict, host.conflict_until = None, 0  # it was this agent that waited
        elif report.spec is not None:
            if known := self._names_by_uuid.get(report.spec.uuid or ""):
                why = f"{name!r} has the UUID of the host {known!r}, so it is the same machine"
                remedy = host_command("rename", known, name)
                return ReportReply(name, None, refusal=f"{why}: run `{remedy}`")
            host = inventory.add(self._writes, report.spec)
            self._added.append(report.spec)
        else:
            return None
        host.agent, host.location = self._agent, report.location
        host.identity = identity.digest(report.next_identity)
        return None

    def write_set(self) -> WriteSet:
        for name, passes in self._edited.items():
            if name in self._changed:
                inventory.update(self._writes, self._hosts[name], self._changed[name], alone=True)
            else:
                self._writes.edit(self._hosts[name], alone=passes)
        self._writes.inserts += newer_names.to_record(self._reader, self._added)
        return self._writes

    def _note_findings(self, host: HostRecord, found: Host) -> None:
        if devices.as_found(host.tree, found.tree) != host.tree:
            held = (devices.among(each.allocations) for each in self._reader.live_claims([host.id]))
            tree = devices.as_found(host.tree, found.tree, itertools.chain(*held))
            self._changed[host.id] = replace(host.spec(), tree=tree)

    def _external(self, host: HostRecord | None, report: Report) -> str | None:
        """The external host that has the report's name, or else one of its UUIDs."""
        if host:
            return host.id if host.backend == EXTERNAL else None
        specs = [report.spec] if report.spec else []
        return min(provider_uuids.external_owners(self._reader, specs), default=None)

    def _challenge(self, host: HostRecord, report: Report) -> ReportReply | None:
        """Have the agent ask again, so that a delayed message cannot bring back an old identity."""
        challenge, renamed = ids.derived(host.epoch), identity.awaits_new_name(host)
        if report.location is None or report.challenge == challenge:
            return None
        if host.identity is None and not renamed:
            return None
        own = [c.id for c in self._reader.live_claims([host.id])] if renamed else []
        own += [each.claim for each in host.unknown_guests if renamed]
        return ReportReply(host.id, None, challenge=challenge, renamed=tuple(own))

    def _refuse_name(self, host: HostRecord | None, report: Report) -> str | None:
        """Refuse an agent whose machine is in the ledger under another name."""
        name = report.host
        renamed = self._renamed.get(name)
        if renamed and (host is None or (host.agent, host.identity) == (None, None)):
            why = f"the host {name!r} has been renamed: restart its agent as {renamed!r}"
            return self._note_conflict(renamed, why)
        if host and (
            host.identity == identity.ANY
            or identity.has_identity(host, report)
            or identity.shows_a_guest(report, self._claims[name])
        ):
            return None  # agents may share a hypervisor
        owners = sorted({self._owners.get(id, name) for id in _claims_seen(report)} - {name})
        if not owners:
            return None if host or report.location is None else self._refuse_spelling(name)
        remedy = host_command("rename", owners[0], name)
        remedy = f"`{host_command('delete', name)}` and `{remedy}`" if host else f"`{remedy}`"
        why = (
            f"the hypervisor of the agent for {name!r} has guests of the host {owners[0]!r}: "
            f"give the agent that name, or run {remedy}"
        )
        return self._note_conflict(owners[0], why)

    def _refuse_spelling(self, name: str) -> str | None:
        if not (similar := self._other_names.find(name)):
            return None
        if self._reader.records(HostRecord, similar[:1])[similar[0]].backend == EXTERNAL:
            return (
                f"{name!r} looks like another name for the external host {similar[0]!r}: if they "
                "are two machines, give the agent a name unlike that one"
            )
        return (
            f"{name!r} looks like another name for the host {similar[0]!r}: give the agent that "
            f"name, or run `{host_command('rename', similar[0], name)}`; if they are two machines, "
            "import one file that lists both"
        )

    def _refuse(self, host: HostRecord, report: Report) -> str | None:
        """Refuse an agent that may be on another machine than the host's."""
        if report.location is None and host.identity not in (None, identity.ANY):
            why = (
                f"an agent of release 0.1.0 asks for {host.id!r}, which needs one with an "
                "identity: stop that agent, or upgrade it"
            )
        elif host.agent == EMBEDDED != self._agent:
            return None  # its guests were only simulated
        elif self._has_live_agent(host, report):
            why = (
                f"a second agent asks for {host.id!r} while the host's own still reports: "
                "stop one of them, or give the second a name of its own"
            )
            if host.identity and identity.has_identity(host, report):
                host.epoch = ids.new()  # The host's agent registers again, and the copy goes stale.
        elif identity.lacks_the_guests(host, report, self._claims[host.id]):
            why = (
                f"an agent asks for {host.id!r}, but its hypervisor does not run the host's "
                "guests: stop that agent or, if the machine that had them is off, run "
                f"`{host_command('fence', host.id)}` and then `{host_command('unfence', host.id)}`"
            )
        else:
            return None
        return self._note_conflict(host.id, why)

    def _has_live_agent(self, host: HostRecord, report: Report) -> bool:
        last = self._reader.records(AgentRecord, [host.agent] if host.agent else []).values()
        return host.location != report.location and any(
            each.location != report.location and self._now - each.seen_at <= self._late_ms
            for each in last
        )

    def _note_conflict(self, name: str, why: str) -> str:
        """The host takes no new work until the refused agent has stopped asking."""
        if name not in self._hosts:
            self._hosts |= self._reader.records(HostRecord, [name])
        if (host := self._hosts.get(name)) and self._late_ms:
            host.conflict, host.conflict_until = why, self._now + self._late_ms
            self._edited.setdefault(name, False)
        return why

    @functools.cached_property
    def _other_names(self) -> SimilarNames:
        return SimilarNames(sorted(self._reader.host_revs().keys() - self._asked))

    @functools.cached_property
    def _now(self) -> int:
        return self._reader.now()


def _claims_seen(report: Report) -> list[str]:
    return [*report.other_claims, *(g.claim for g in report.guests if g.state != "missing")]
