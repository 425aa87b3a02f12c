"""Takes over a foreign guest, or one of ours that a restored ledger does not know."""

from typing import NamedTuple

from msgspec.structs import replace

from reserver.errors import BadInput, NotFound, Refused
from reserver.ledger.reader import Reader
from reserver.model import ids, validation
from reserver.model.messages.guests import GuestDetails
from reserver.model.messages.orders import Answer, Guest
from reserver.model.rules import claims, instances, power, quarantine
from reserver.model.specs.host import Allocations, Mappings
from reserver.model.specs.request import DEFAULT_PROJECT, FOREIGN_PROJECT, Request
from reserver.model.states import ENDED, GIVEN_UP
from reserver.model.storage import charges
from reserver.model.storage.records import (
    ClaimRecord,
    GroupRecord,
    HostRecord,
    InstanceRecord,
    ReservationRecord,
)
from reserver.model.storage.write_set import WriteSet
from reserver.model.text import list_names
from reserver.worker.guests.footprint import Footprints, request_for
from reserver.worker.queries import names

_DOMAIN_PREFIX = "reserver-"


class Candidate(NamedTuple):
    instance: str
    # Only for a guest of ours that the ledger does not know. Its agent must describe it first.
    host: str | None = None
    claim: str | None = None


def find(reader: Reader, texts: list[str], scope: names.Scope) -> list[Candidate]:
    unknown = [(h.id, g) for h in reader.hosts_with_unknown_guests() for g in h.unknown_guests]
    return [_find(reader, text, scope, unknown) for text in texts]


def adopt(
    reader: Reader, answers: dict[Candidate, Answer | None], project: str | None, by: str
) -> tuple[WriteSet, None]:
    """A decision for `Ledger.decide`. A guest that has been adopted already is left as it is."""
    adoption = _Adoption(reader, [each.instance for each in answers], project, by)
    for candidate, answer in answers.items():
        if answer:
            adoption.take_unknown(candidate, answer)
        else:
            adoption.take_foreign(candidate.instance)
    return adoption.write_set(), None


def _find(
    reader: Reader, text: str, scope: names.Scope, unknown: list[tuple[str, Guest]]
) -> Candidate:
    word = text.removeprefix(_DOMAIN_PREFIX)
    if claim := reader.records(ClaimRecord, [word]).get(word):
        return Candidate(claim.instance_id)
    matches = [(host, g) for host, g in unknown if word in (g.claim, g.instance)]
    if not matches:
        try:
            id = names.instance_id(reader, text, scope)
        except NotFound:
            matches = [
                (host, guest)
                for host, guest in (unknown if len(word) >= names.SHORTEST_PREFIX else ())
                if guest.claim.startswith(word) or guest.instance.startswith(word)
            ]
            if not matches:
                where = "`reserver instance list` and `reserver audit` show what can be adopted"
                raise NotFound(f"no host has reported a guest {text!r}: {where}") from None
        else:
            if not (matches := [(host, g) for host, g in unknown if g.instance == id]):
                return Candidate(id)
    if len({guest.instance for _, guest in matches}) == 1:
        matches = [each for each in matches if each[1].state in quarantine.ACTIVE] or matches
    if len(matches) > 1:
        listed = list_names([f"{guest.claim} on {host}" for host, guest in matches])
        raise BadInput(f"id: {text!r} could mean the guests {listed}; name one of these")
    host, guest = matches[0]
    return Candidate(guest.instance, host, guest.claim)


class _Adoption:
    def __init__(self, reader: Reader, ids: list[str], project: str | None, by: str) -> None:
        self._reader, self._project, self._by, self._now = reader, project, by, reader.now()
        self._unit = reader.unit_of(ids)
        self._hosts: dict[str, HostRecord] = {}
        self._footprints: dict[str, Footprints] = {}

    def take_foreign(self, id: str) -> None:
        instance, own = self._unit.instances[id], self._unit.claims[id]
        live = [each for each in own if each.state not in GIVEN_UP]
        if live and not live[0].external and live[0].keep_disk and not live[0].quarantine:
            return
        seen = next((each for each in live if each.external and each.guest), None)
        if seen is None or seen.guest is None:
            why = "it is Reserver's own already"
            if not live or live[0].external:
                why = "no agent has reported a guest that has its UUID"
            raise Refused(f"instance {instance.name!r} cannot be adopted: {why}")
        guest, host = seen.guest, self._host(seen.host)
        allocations = seen.allocations if seen.is_foreign else self._place(host, guest.size)
        spec, mappings = request_for(allocations)
        default = DEFAULT_PROJECT if instance.project == FOREIGN_PROJECT else instance.project
        self._record(id, instance.name, replace(spec, project=self._project or default))
        guest = replace(guest, size={}, uuid=guest.uuid or id)
        claim = self._claim(instance, ids.new(), host, allocations, mappings, guest)
        claims.order(claim, "adopt", self._now, self._now)

    def take_unknown(self, candidate: Candidate, answer: Answer) -> None:
        if not (candidate.host and candidate.claim and answer.guest and answer.description):
            raise Refused(f"the agent on {candidate.host} did not describe the guest")
        host, description = self._host(candidate.host), answer.description
        listed = next((each for each in host.unknown_guests if each.claim == candidate.claim), None)
        if listed is None:
            raise Refused(f"the guest {candidate.claim} has left {host.id}, or was just adopted")
        allocations = self._place(host, description.allocations)
        size, mappings = request_for(allocations)
        if instance := self._unit.instances.get(candidate.instance):
            self._check_other_claims(instance, candidate)
            spec = self._with_size(instance.spec, size)
            if instance.live and self._project in (None, instance.project):
                instance.spec = spec
            else:
                self._record(instance.id, instance.name, self._in_project(spec))
        else:
            name = validation.storable(description.name, 200)
            instance = self._record(candidate.instance, name, self._in_project(size))
        claim = self._claim(instance, candidate.claim, host, allocations, mappings, answer.guest)
        claim.disk, claim.version = description.disk, max(0, listed.version or 0)
        claims.order(claim, "look", self._now, self._now)
        host.unknown_guests = tuple(each for each in host.unknown_guests if each is not listed)

    def write_set(self) -> WriteSet:
        writes = self._unit.write_set()
        writes.unguarded = ("",)  # it records what is, even past a ceiling
        for host in self._hosts.values():
            writes.version_checks.pop((HostRecord, host.id), None)
            writes.edit(host)
        return writes

    def _check_other_claims(self, instance: InstanceRecord, candidate: Candidate) -> None:
        what = f"the guest of {instance.name!r} on {candidate.host} cannot be adopted yet"
        boots = self._reader.records(ReservationRecord, [instance.reservation_id]).values()
        if any(each.state not in ENDED for each in boots):
            undo = f"run `reserver cancel {instance.reservation_id}`, which leaves this guest alone"
            raise Refused(f"{what}, because the ledger has it as held: {undo}")
        if unreported := self._reader.unreported_hosts():
            raise Refused(f"{what}: {list_names(unreported)} may have a newer one, and must report")
        for claim in self._unit.claims[instance.id]:
            is_own = claim.started and claim.state not in GIVEN_UP
            if is_own and not claim.quarantine:
                raise Refused(f"{what}: the ledger has another guest of it, on {claim.host}")

    def _with_size(self, spec: Request, size: Request) -> Request:
        """The ledger's request stands, unless the guest's allocations cannot be told from it."""
        if spec.group and not self._reader.records(GroupRecord, [charges.group_id(spec)]):
            spec = replace(spec, group=None)  # it has been deleted
        if not spec.parts and spec.resources == size.size():
            return spec
        return replace(spec, resources=size.resources, parts=size.parts, same_subtree=())

    def _in_project(self, spec: Request) -> Request:
        if self._project in (None, spec.project):
            return spec
        return replace(spec, project=self._project or "", group=None)  # A group is its project's.

    def _record(self, id: str, name: str, spec: Request) -> InstanceRecord:
        how = self._by, "adopted: its guest was on its host already"
        return instances.record_existing(self._unit, id, name, spec, self._now, *how)

    def _claim(
        self,
        instance: InstanceRecord,
        id: str,
        host: HostRecord,
        allocations: Allocations,
        mappings: Mappings,
        guest: GuestDetails,
    ) -> ClaimRecord:
        """Give up the instance's other claims, and keep whatever disks they had."""
        own, group = self._unit.claims[instance.id], instance.spec.group
        for other in own:
            quarantine.lift_unconfirmed(other, self._now)
            claims.drop(other, self._now, erase=False, error=f"replaced by the guest on {host.id}")
        claims.record_external(
            self._unit, instance.id, instance.reservation_id, host.id, allocations, self._now
        )
        claim = own[-1]
        claim.id, claim.disk, claim.mappings, claim.guest = id, id, mappings, guest
        claim.external, claim.inherit, claim.keep_disk = False, True, True
        claim.domain = host.spec().domain(group.domain) if group else None
        if instance.state in ("held", "released", "failed", "evicted"):
            if instance.state in ("failed", "evicted"):
                instances.transition(instance, "release")
            instances.transition(instance, "import")
        instance.move = None  # Its flow then finds that there is nothing left to move.
        instance.desired_power = "stopped" if guest.state == "stopped" else "running"
        power.show(instance, guest)
        instances.meter(instance, self._now)
        instances.note(instance, self._now, self._by, f"adopted its guest on {host.id}")
        return claim

    def _host(self, name: str) -> HostRecord:
        if name not in self._hosts:
            self._hosts |= self._reader.records(HostRecord, [name])
        if name not in self._hosts or self._hosts[name].fenced:
            raise Refused(f"host {name!r} is fenced or deleted, so its guests cannot be adopted")
        return self._hosts[name]

    def _place(self, host: HostRecord, size: Allocations) -> Allocations:
        if host.id not in self._footprints:
            self._footprints[host.id] = Footprints(self._reader, host)
        return self._footprints[host.id].place(size)
