"""An operator's changes to several hosts at once. Each is a decision for `Ledger.decide`."""

from collections.abc import Container
from typing import NamedTuple

from msgspec.structs import replace

from reserver.errors import BadInput, NotFound
from reserver.ledger.reader import Reader
from reserver.model import validation
from reserver.model.backends import EXTERNAL
from reserver.model.rules import external_hosts
from reserver.model.specs.host import Host, Provider, checked_host
from reserver.model.storage.write_set import WriteSet
from reserver.worker.hosts import inventory
from reserver.worker.queries import lookup, newer_names


class Changes(NamedTuple):
    """What `host set` is to do to each host."""

    add_traits: list[str]
    remove_traits: list[str]
    zone: str | None
    rack: str | None
    add_aggregates: list[str]

    def check(self, newer: Container[str]) -> None:
        if not any(self):
            raise BadInput("name something to change: a trait, the zone, the rack or an aggregate")
        for trait in self.add_traits:
            if validation.trait(trait, "add_traits", newer) in self.remove_traits:
                raise BadInput(f"remove_traits: {trait} is both added and removed")
        for field in ("zone", "rack"):
            if (name := getattr(self, field)) is not None:
                validation.name(name, field)
        for name in self.add_aggregates:
            validation.name(name, "add_aggregates")

    def apply(self, host: Host) -> Host:
        tree = _without_traits(host.tree, self.remove_traits)
        changed = replace(
            host,
            tree=replace(tree, traits=tuple(sorted({*tree.traits, *self.add_traits}))),
            zone=self.zone or host.zone,
            rack=self.rack or host.rack,
            aggregates=tuple(sorted({*host.aggregates, *self.add_aggregates})),
        )
        checked_host(changed, "host")
        return changed


def set_fields(
    reader: Reader, names: list[str], changes: Changes
) -> tuple[WriteSet, tuple[str, ...]]:
    """The result is the warnings."""
    if not names:
        raise BadInput("name: name a host")
    newer = newer_names.among(reader, changes.add_traits + changes.remove_traits)
    changes.check(newer)
    records = lookup.host_records(reader, names)
    if changes.add_traits or changes.remove_traits or changes.add_aggregates:
        external_hosts.refuse(records, "change")
    hosts = [each.spec() for each in records if each.backend != EXTERNAL]
    present = {trait for host in hosts for _, each in host.providers() for trait in each.traits}
    absent = [
        f"none of these hosts has the trait {validation.trait(each, 'remove_traits', newer)}"
        for each in changes.remove_traits
        if each not in present
    ]
    writes, result = inventory.import_fleet(reader, list(map(changes.apply, hosts)), None, False)
    for record in records:
        if record.backend == EXTERNAL:  # Nova never sees its zone and rack
            record.zone, record.rack = changes.zone or record.zone, changes.rack or record.rack
            writes.edit(record)
    return writes, (*absent, *result.warnings)


def set_disabled(
    reader: Reader, names: list[str], racks: list[str], disabled: bool, reason: str | None
) -> tuple[WriteSet, list[str]]:
    """The result is the hosts' names: those that were given, and then those in the racks."""
    if not names and not racks:
        raise BadInput("name a host or a rack")
    records, writes = lookup.host_records(reader, names + _hosts_in(reader, racks)), WriteSet()
    external_hosts.refuse(records, "disable" if disabled else "enable")
    for record in records:
        record.disabled, record.disabled_reason = disabled, reason
        if not disabled:
            record.refusals = 0  # the operator says that it is well again
        writes.edit(record)
    return writes, [each.id for each in records]


def _hosts_in(reader: Reader, racks: list[str]) -> list[str]:
    by_host = reader.host_racks() if racks else {}
    known = set(by_host.values())
    for rack in racks:
        if rack not in known:
            hint = validation.suggestion(rack, known)
            raise NotFound(f"no host is in the rack {validation.quoted(rack)}{hint}")
    return sorted(name for name, rack in by_host.items() if rack in racks)


def _without_traits(provider: Provider, traits: list[str]) -> Provider:
    return replace(
        provider,
        traits=tuple(each for each in provider.traits if each not in traits),
        children=tuple(_without_traits(child, traits) for child in provider.children),
    )
