"""A working copy of some consumers, whose allocations name providers by UUID.

A consumer is an instance with one external claim on each host that it uses. While Nova moves a
server, a migration holds the source, and the two are one member of the server's group.
"""

import collections
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from reserver.errors import Refused
from reserver.ledger.reader import Reader
from reserver.model import ids, limits
from reserver.model.rules import claims, instances, reservations
from reserver.model.specs.host import SHARES, Allocations, totals
from reserver.model.specs.request import Group, Request, Resources
from reserver.model.states import GIVEN_UP
from reserver.model.storage import charges
from reserver.model.storage.events import StateChange
from reserver.model.storage.records import ClaimRecord, Consumer, InstanceRecord
from reserver.model.storage.unit_of_work import UnitOfWork
from reserver.model.storage.write_set import WriteSet
from reserver.worker.external import groups
from reserver.worker.external.trees import Trees

# Amounts by the UUID of their provider.
Held = dict[str, Resources]

# A consumer's spec names no project, so that its group is the same group in every project.
_NO_PROJECT = ""


class OpenConsumer:
    """It lives for as long as it holds something. Afterwards its group is still remembered."""

    def __init__(self, unit: UnitOfWork, instance: InstanceRecord, held: Held) -> None:
        self.id, self.unit, self.instance = instance.id, unit, instance
        self.held = self.stored = held
        self.stamped = False  # this write is a claim that names its group
        self._reservation_id = next((c.reservation_id for c in self.claims()), None)

    @property
    def details(self) -> Consumer:
        assert self.instance.consumer is not None
        return self.instance.consumer

    def update(self, **details: object) -> None:
        self.instance.consumer = replace(self.details, **details)

    def claims(self) -> list[ClaimRecord]:
        return [each for each in self.unit.claims[self.id] if each.state not in GIVEN_UP]

    def reserve(self, id: str, request_id: str | None, by: str, detail: str, now: int) -> None:
        """Record this write as a reservation that commits in one step."""
        instance = self.instance
        request = Request(name=self.id, project=instance.project, resources=totals(self.held))
        kind = "reallocation" if instance.rev else "allocation"
        reservation = reservations.new(id, kind, request, "committed", now, 0)
        reservation.request_id, reservation.members, reservation.rev = request_id, (self.id,), 1
        reservations.transition(reservation, "allocate", now, by, detail)
        self.unit.extra_writes.inserts.append(reservation)
        self.unit.extra_writes.state_changes.append(StateChange(reservation, None))
        self._reservation_id = id
        instance.reservation_id = instance.reservation_id or id

    def follow(self, trees: Trees, now: int) -> None:
        """Make its instance and claims say what it holds."""
        instance = self.instance
        instance.project = self.details.project[: limits.NAME_LENGTH]
        if not self.held:
            instances.release(self.unit, instance, now)
            return
        if instance.state != "running":
            instances.transition(instance, "import")
            instance.reason = None
        instance.spec = replace(instance.spec, resources=totals(self.held))
        shares: dict[str, Allocations] = collections.defaultdict(dict)
        for uuid, resources in self.held.items():
            shares[trees.nodes[uuid].root.step][trees.nodes[uuid].path] = resources
        kept = {each.host: each.allocations for each in self.claims()}
        if kept == shares:
            return
        for claim in self.claims():
            claims.drop(claim, now, erase=False)
        # Its first claim is shown as its host: not a pool, and after an evacuation the new host.
        runs_on = self.runs_on(trees)
        for host in sorted(shares, key=lambda host: (host not in runs_on, host in kept)):
            reservation_id = self._reservation_id or instance.reservation_id
            claims.record_external(self.unit, self.id, reservation_id, host, shares[host], now)

    def runs_on(self, trees: Trees) -> set[str]:
        nodes = (trees.nodes[uuid] for uuid in self.held)
        return {each.root.step for each in nodes if SHARES not in each.traits}


class Consumers:
    def __init__(self, reader: Reader, trees: Trees, now: int) -> None:
        self._reader, self._trees, self._now = reader, trees, now
        self.open: dict[str, OpenConsumer] = {}  # by id: those that were read, live or not
        self._others: dict[str, UnitOfWork] = {}  # instances that are no consumers
        self._asked: set[str] = set()

    def find(self, id: str) -> OpenConsumer | None:
        """The consumer, if it holds anything."""
        self.read([id])
        found = self.open.get(id)
        return found if found and found.held else None

    def read(self, wanted: Iterable[str]) -> None:
        """Read these consumers with their hosts, and with their servers and migrations."""
        unread = set(wanted) - self._asked
        self._asked |= unread
        found = self._reader.records(InstanceRecord, unread)
        own = collections.defaultdict(list)
        for claim in self._reader.claims_of(found):
            own[claim.instance_id].append(claim)
        live = {id: [c for c in own[id] if c.state not in GIVEN_UP] for id in found}
        self._trees.read_hosts(claim.host for each in live.values() for claim in each)
        linked: set[str | None] = set()
        for id, instance in found.items():
            unit, uuids = UnitOfWork(None, [instance], own[id]), self._trees.stored_uuids
            if instance.consumer is None:
                self._others[id] = unit
                continue
            held = {uuids[path]: each for c in live[id] for path, each in c.allocations.items()}
            self.open[id] = OpenConsumer(unit, instance, held)
            linked |= {instance.consumer.server, *instance.consumer.migrations}
        if more := linked - {None} - self._asked:
            self.read(filter(None, more))

    def read_on(self, hosts: Iterable[str]) -> None:
        self.read(each.instance_id for each in self._reader.live_claims(hosts))

    def convert(self, wanted: Collection[str]) -> None:
        """Read these. Each that a plain import recorded becomes a consumer that holds nothing."""
        self.read(wanted)
        for id in self._others.keys() & wanted:
            if any(each.external for each in self._others[id].claims[id]):
                instance = (unit := self._others.pop(id)).instances[id]
                instance.spec = replace(instance.spec, project=_NO_PROJECT)
                instance.consumer = Consumer(instance.project, "", generation=0)
                self.open[id] = OpenConsumer(unit, instance, {})

    def ensure(self, id: str, project: str, user: str) -> OpenConsumer:
        """The consumer, under this project and user. One that holds nothing starts afresh."""
        self.read([id])
        if id in self._others:
            raise Refused(f"{id} is an instance on the hosts of Reserver's own agents.")
        if id not in self.open:
            unit, spec = UnitOfWork(), Request(project=_NO_PROJECT)
            unit.claims[id] = []
            unit.instances[id] = InstanceRecord(
                id=id,
                name=id,
                project=project[: limits.NAME_LENGTH],
                reservation_id="",
                spec=spec,
                consumer=Consumer(project, user, generation=0),
                serial=ids.serial(self._now),
            )
            self.open[id] = OpenConsumer(unit, unit.instances[id], {})
        consumer = self.open[id]
        consumer.update(project=project, user=user)
        if not consumer.held:
            consumer.update(generation=0, type=None)
        return consumer

    def member(self, consumer: OpenConsumer) -> list[OpenConsumer]:
        """The server that it is or moves, followed by that server's migrations."""
        server = self.open.get(consumer.details.server or "")
        if server is None or consumer.id not in server.details.migrations:
            server = consumer
        return [server, *(self.open[id] for id in server.details.migrations if id in self.open)]

    def set_group(self, consumer: OpenConsumer, group: Group | None) -> None:
        for each in self.member(consumer):
            each.instance.spec = replace(each.instance.spec, group=group)

    def link(self, server: OpenConsumer, migration: OpenConsumer) -> None:
        for each in (server, migration):
            self._unlink(each)
        server.update(server=None, migrations=(*server.details.migrations, migration.id))
        migration.update(server=server.id, migrations=())
        self.set_group(server, server.instance.spec.group)

    def write(self, writes: WriteSet) -> None:
        for consumer in self.open.values():
            if not consumer.held:
                self._unlink(consumer)
            consumer.follow(self._trees, self._now)
        servers = (each for each in self.open.values() if self.member(each)[0] is each)
        members = [found for server in servers if (found := self._count_once(server))]
        for consumer in self.open.values():
            unit, own = consumer.unit, consumer.unit.extra_writes
            writes.inserts += own.inserts
            writes.state_changes += own.state_changes
            unit.extra_writes = writes
            unit.write_set()
        groups.join(self._reader, members, writes)

    def _unlink(self, migration: OpenConsumer) -> None:
        """This writes the server's row, so it cannot cross a claim that relies on the link."""
        if (server := self.member(migration)[0]) is not migration:
            rest = tuple(id for id in server.details.migrations if id != migration.id)
            server.update(migrations=rest)

    def _count_once(self, server: OpenConsumer) -> groups.Member | None:
        """On each host, one of the member's claims counts in the group."""
        spec, was_on, now_on = server.instance.spec, set[str](), set[str]()
        for consumer in reversed(self.member(server)):
            runs_on = consumer.runs_on(self._trees) if spec.group else set()
            for claim in consumer.claims():
                claim.domain = claim.host if claim.host in runs_on - now_on else None
            now_on |= runs_on
            if spec.group:
                was_on |= set(consumer.instance.charges.get(_scope(spec), ()))
        return groups.Member(spec, was_on, now_on, server.stamped) if spec.group else None


def _scope(spec: Request) -> str:
    return charges.GROUP + charges.group_id(spec)
