"""A working copy of some external hosts, as providers that can be changed one by one.

The ledger keeps a host as one tree, whose paths name its counters. Placement's API names a provider
by its UUID, and may rename it or give it another parent. This translates between the two.
"""

import collections
from collections.abc import Iterable, Iterator

import msgspec
from msgspec.structs import replace

from reserver.errors import BadInput, NotFound, Refused
from reserver.ledger.reader import Reader
from reserver.model import ids, limits
from reserver.model.backends import EXTERNAL
from reserver.model.specs.host import Host, Inventory, Provider
from reserver.model.specs.host_names import without_ancestor
from reserver.model.storage import charges
from reserver.model.storage.records import HostRecord, ProviderRecord
from reserver.model.storage.write_set import WriteSet
from reserver.worker.external import errors
from reserver.worker.hosts import inventory

# The deepest path of such names is still within `limits.PATH_LENGTH`.
_STEP_LENGTH = 30


class Node(msgspec.Struct, eq=False):
    """A provider. Only `Trees` changes its name, parent and step."""

    uuid: str
    name: str = ""
    parent: "Node | None" = None
    step: str = ""  # the last part of its path; for a root, the host's name
    children: list["Node"] = []
    inventory: dict[str, Inventory] = {}
    traits: tuple[str, ...] = ()
    aggregates: tuple[str, ...] = ()
    generation: int = 0
    claimed: bool = False  # this write has a claim on it, which adds one to its generation
    changed_at: int | None = None

    @property
    def root(self) -> "Node":
        return self.parent.root if self.parent else self

    @property
    def path(self) -> str:
        return f"{self.parent.path}/{self.step}" if self.parent else self.step

    def ancestors(self) -> list["Node"]:
        """From the root down to its parent."""
        return [*self.parent.ancestors(), self.parent] if self.parent else []

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()


class Trees:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.nodes: dict[str, Node] = {}  # by UUID: every provider of each host that was read
        self.stored_paths: dict[str, str] = {}  # by UUID
        self.stored_uuids: dict[str, str] = {}  # by path
        self._hosts: dict[str, HostRecord] = {}
        self._records: dict[str, ProviderRecord] = {}
        self._converted: dict[str, HostRecord] = {}  # by UUID: hosts that become external

    def find(self, uuid: str) -> Node | None:
        self.read([uuid])
        return self.nodes.get(uuid)

    def get(self, uuid: str) -> Node:
        if (node := self.find(uuid)) is None:
            raise NotFound(f"No resource provider with uuid {uuid} found")
        return node

    def read(self, uuids: Iterable[str]) -> None:
        """Read the hosts of these providers."""
        unread = (each for each in uuids if each not in self.nodes and each not in self._records)
        self._add(self._reader.providers_beside(unread))

    def read_hosts(self, names: Iterable[str]) -> None:
        self._add(self._reader.providers_of(set(names) - self._hosts.keys()))

    def put(self, node: Node, name: str, parent: Node | None) -> None:
        """Add the provider, or give it and all below it this name and parent."""
        if (node.uuid in self.nodes, node.name, node.parent) == (True, name, parent):
            return
        if name != node.name and self._reader.provider_named(name) not in (None, node.uuid):
            # Nova looks for "name:", which Placement says only of a new provider.
            raise duplicate(name if node.uuid in self.nodes else f"name: {name}")
        if node.parent:
            node.parent.children.remove(node)
        namesakes = self._reader.records(HostRecord, [] if parent else [_plain(name)]).values()
        self._attach(node, name, parent, {each.id: _owner(each) for each in namesakes})

    def arrange(
        self, places: dict[str, tuple[str, str | None]], converted: dict[str, HostRecord]
    ) -> None:
        """Make these the only providers, with no query for each. Every host must have been read.

        `places` gives each UUID's name and parent, parents first, so providers may swap names.
        `converted` gives the hosts of Reserver's agents that some of these providers replace.
        """
        self._converted = converted
        self._hosts |= {each.id: each for each in converted.values()}
        known, self.nodes = self.nodes, {}
        for id, node in known.items():
            if places.get(id) == (node.name, node.parent and node.parent.uuid):
                self.nodes[id] = node
            elif node.parent:
                node.parent.children.remove(node)
        owners: dict[str, str | None] = dict.fromkeys(self._reader.host_revs().keys() - self._hosts)
        owners |= {each.step: id for id, each in self.nodes.items() if each.parent is None}
        for id, (name, above) in places.items():
            if id not in self.nodes:
                parent = self.nodes[above] if above else None
                self._attach(known.get(id) or Node(id), name, parent, owners)

    def remove(self, node: Node) -> None:
        assert not node.children
        if node.parent:
            node.parent.children.remove(node)
        del self.nodes[node.uuid]

    def hosts_with_moved_paths(self) -> set[str]:
        """By their stored names. The claims there must be written again, under the new paths."""
        paths = self.stored_paths
        moved = (id for id, node in self.nodes.items() if id in paths and node.path != paths[id])
        return {self._records[id].host for id in moved}

    def write(self, writes: WriteSet) -> None:
        """Add the changes to a write set that already has those of the claims."""
        roots = {each.step: each for each in self.nodes.values() if each.parent is None}
        by_uuid, moved = {h.uuid: h for h in self._hosts.values()}, self.hosts_with_moved_paths()
        by_uuid.update(self._converted.items())
        for name in self._hosts.keys() - roots:
            writes.deletes.append(record := self._hosts[name])
            writes.version_checks.pop((HostRecord, name), None)
            counters = charges.host_counters(name, record.spec().capacity())
            writes.unused_counters += [(charges.HOST + name, each) for each in counters]
        for name, root in roots.items():
            host = _host(root, by_uuid.get(root.uuid))
            if name not in self._hosts:
                inventory.add(writes, host).backend = EXTERNAL
                writes.version_checks.pop((HostRecord, name), None)
            elif self._hosts[name].backend != EXTERNAL:
                inventory.make_external(writes, self._hosts[name], host)
            elif self._hosts[name].spec() != host:
                # If a counter goes, the write must know of every claim that is charged there.
                alone = name in moved or inventory.affects_claims(self._hosts[name].spec(), host)
                inventory.update(writes, self._hosts[name], host, alone)
            elif check := writes.version_checks.get((HostRecord, name)):
                check.version = self._hosts[name].version
        # A name is unique at every step of the write, so a row whose name another takes goes first.
        named = {each.name: id for id, each in self.nodes.items()}
        kept = {
            id: each
            for id, each in self._records.items()
            if id in self.nodes and named.get(each.name, id) == id
        }
        writes.deletes += [each for id, each in self._records.items() if id not in kept]
        for id, node in self.nodes.items():
            self._write_provider(node, kept.get(id), writes)

    def _write_provider(self, node: Node, record: ProviderRecord | None, writes: WriteSet) -> None:
        host, generation = node.root.step, node.generation + node.claimed
        if record is None:
            rev = ids.number()
            new = {"version": ids.number(), "rev": rev, "uncounted": rev - generation}
            writes.inserts.append(ProviderRecord(id=node.uuid, name=node.name, host=host, **new))
        elif (record.name, record.host, record.generation) != (node.name, host, node.generation):
            # Alone, so that no claim has raised the generation, or taken a removed inventory.
            edited = replace(record, name=node.name, host=host)
            edited.uncounted = record.rev + 1 - generation
            writes.edit(edited, alone=True)
        elif node.claimed:
            writes.check_version(ProviderRecord, node.uuid)

    def _add(self, records: list[ProviderRecord]) -> None:
        by_host = collections.defaultdict(list)
        for record in records:
            if record.host not in self._hosts:
                by_host[record.host].append(record)
                self._records[record.id] = record
        for name, host in self._reader.records(HostRecord, by_host).items():
            self._hosts[name] = host
            uuids = {"": str(host.uuid), **dict(host.child_uuids or ())}
            nodes: dict[str, Node] = {}
            for below, provider in host.tree.walk(""):
                record = self._records[uuids[below]]
                parent = nodes[below.rpartition("/")[0]] if below else None
                node = nodes[below] = self.nodes[record.id] = Node(
                    record.id,
                    record.name,
                    parent,
                    provider.name if parent else name,
                    inventory=provider.inventory,
                    traits=provider.traits,
                    aggregates=provider.aggregates if parent else host.aggregates,
                    generation=record.generation,
                    changed_at=record.touched_at,
                )
                if parent:
                    parent.children.append(node)
                self.stored_paths[record.id] = name + below
                self.stored_uuids[name + below] = record.id

    def _attach(
        self, node: Node, name: str, parent: Node | None, owners: dict[str, str | None]
    ) -> None:
        """`owners` gives the root of each host that may have its name, or None for an agent's."""
        node.name, node.parent = name, parent
        self.nodes[node.uuid] = node
        if parent:
            node.step = _step(node, parent)
            parent.children.append(node)
        else:
            node.step = _host_name(node, owners)
            owners[node.step] = node.uuid


def duplicate(what: str, why: str = "") -> Refused:
    message = f"Conflicting resource provider {what} already exists.{why}"
    return errors.coded(Refused(message), errors.DUPLICATE_NAME)


def _plain(name: str) -> str:
    return name.replace("/", "_")


def _owner(host: HostRecord) -> str | None:
    return host.uuid if host.backend == EXTERNAL else None


def _host_name(root: Node, owners: dict[str, str | None]) -> str:
    plain = _plain(root.name)
    if (owner := owners.get(plain, root.uuid)) is None:
        # It is probably the same machine, which would then be counted twice.
        raise duplicate(f"name: {root.name}", " It is a host of Reserver's own agents.")
    return plain if owner == root.uuid and plain.strip() else f"{plain[:160]}_{root.uuid}"


def _step(node: Node, parent: Node) -> str:
    """Like hosts get like steps, and so share one tree in memory."""
    plain = without_ancestor(node.name, [each.name for each in node.ancestors()]).replace("/", "_")
    taken = {each.step for each in parent.children}
    choices = (plain, f"{plain[: _STEP_LENGTH - 9]}_{node.uuid[:8]}", ids.new()[:_STEP_LENGTH])
    return next(c for c in choices if c.strip() and len(c) <= _STEP_LENGTH and c not in taken)


def _host(root: Node, was: HostRecord | None) -> Host:
    paths = {each.path[len(root.step) :]: each.uuid for each in root.walk()}
    if len(paths) > limits.PROVIDERS:
        raise BadInput(f"The tree of {root.uuid} may have at most {limits.PROVIDERS} providers.")
    if max(path.count("/") for path in paths) >= limits.TREE_DEPTH:
        raise BadInput(f"The tree of {root.uuid} may be at most {limits.TREE_DEPTH} levels deep.")
    del paths[""]
    place = (was.cell, was.zone, was.rack) if was else (None, None, None)
    children = tuple(sorted(paths.items()))
    return Host(root.step, _tree(root), *place, tuple(sorted(root.aggregates)), root.uuid, children)


def _tree(node: Node) -> Provider:
    return Provider(
        name=node.step if node.parent else "",
        inventory=dict(sorted(node.inventory.items())),
        traits=tuple(sorted(node.traits)),
        children=tuple(map(_tree, sorted(node.children, key=lambda each: each.step))),
        aggregates=tuple(sorted(node.aggregates)) if node.parent else (),
    )
