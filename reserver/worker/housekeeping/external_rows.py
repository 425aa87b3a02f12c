"""The audit's check that the rows of external hosts and of consumers agree with each other."""

from collections.abc import Iterator

from reserver.ledger.reader import Reader
from reserver.model.backends import EXTERNAL
from reserver.model.messages.results import Finding
from reserver.model.states import GIVEN_UP
from reserver.model.storage.records import ClaimRecord, HostRecord, InstanceRecord, ProviderRecord


class ExternalRows:
    """Give it every host, then every instance, and then ask for its findings."""

    def __init__(self) -> None:
        self._hosts: set[str] = set()
        self._paths: set[str] = set()  # of the external hosts' providers
        self._providers: dict[str, str] = {}  # those paths by UUID
        self._servers: dict[str, str] = {}  # by the live migrations that name them
        self._migrations: list[tuple[str, str]] = []  # each with the server that names it
        self._found: list[Finding] = []

    def add_host(self, host: HostRecord) -> None:
        self._hosts.add(host.id)
        if host.backend != EXTERNAL:
            return
        uuids = {"": host.uuid, **dict(host.child_uuids or ())}
        for below, _ in host.tree.walk(""):
            self._paths.add(path := host.id + below)
            if not (uuid := uuids.get(below)):
                self._found.append(Finding("provider-drift", path, "its host gives it no UUID"))
            elif (first := self._providers.setdefault(uuid, path)) != path:
                self._found.append(Finding("provider-drift", path, f"it has the UUID of {first}"))

    def add_instance(self, instance: InstanceRecord, claims: list[ClaimRecord]) -> None:
        if (consumer := instance.consumer) is None:
            return
        if consumer.server and instance.live:
            self._servers[instance.id] = consumer.server
        self._migrations += ((each, instance.id) for each in consumer.migrations)
        # A claim whose whole host is gone has a finding of its own.
        live = (c for c in claims if c.state not in GIVEN_UP and c.host in self._hosts)
        for path in sorted({path for each in live for path in each.allocations} - self._paths):
            detail = f"it has a claim on {path}, which is no provider of an external host"
            self._found.append(Finding("orphan", instance.id, detail))

    def findings(self, reader: Reader) -> Iterator[Finding]:
        yield from self._found
        for migration, server in self._migrations:
            if self._servers.get(migration) != server:
                detail = f"its migration {migration} is gone, or names another server"
                yield Finding("orphan", server, detail)
        unindexed = dict(self._providers)
        for record in (each for page in reader.scan(ProviderRecord) for each in page):
            path = unindexed.pop(record.id, None)
            if path is None or path.partition("/")[0] != record.host:
                where = f"it is {path}" if path else "no external host has it"
                detail = f"the table of providers puts {record.id} on {record.host}, but {where}"
                yield Finding("provider-drift", record.name, detail)
        for uuid, path in unindexed.items():
            yield Finding("provider-drift", path, f"the table of providers lacks its UUID {uuid}")
