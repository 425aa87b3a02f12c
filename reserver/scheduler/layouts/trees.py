"""A snapshot's hosts as trees of providers with UUIDs, sorted into those that are alike."""

import dataclasses
import weakref
from collections.abc import Iterator

import numpy as np

from reserver.model.specs.host import SHARES, Host
from reserver.scheduler.layouts.query import RequestGroup
from reserver.scheduler.state.snapshot import STATUSES, Column, Snapshot
from reserver.scheduler.state.topology import Topology

_UP, _VACANT = STATUSES.index("up"), STATUSES.index("vacant")


class Structure:
    """A topology without its providers' names, which under Nova differ from host to host."""

    def __init__(self, topology: Topology) -> None:
        self.parents, self.subtrees = topology.parents, topology.subtrees
        self.traits = [node.traits for node in topology.nodes]
        self.units = topology.units
        # For each provider, the slot of each of its classes.
        self.slots = [
            {each.resource: topology.slots[node.path, each.resource] for each in node.units}
            for node in topology.nodes
        ]
        self.sharing = [at for at, traits in enumerate(self.traits) if SHARES in traits]


@dataclasses.dataclass(frozen=True, eq=False)
class Form:
    """All that decides which of a tree's providers could serve a request, however full they are."""

    structure: Structure
    aggregates: tuple[frozenset[str], ...]  # of each provider


@dataclasses.dataclass(eq=False, slots=True)
class Tree:
    """One host at one moment: any change to the host makes a new one. Provider 0 is its root."""

    row: int
    host: Host
    form: Form
    uuids: tuple[str, ...]
    capacity: list[int]  # by slot
    free: list[int]
    written: tuple[bytes, ...] = ()  # what answers have of it. Nothing else here ever changes.


class Trees:
    """Not for use by several threads."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.by_row: dict[int, Tree] = {}
        # By row, a number that is equal for trees of one form, and 0 unless the tree is up. A tree
        # with a sharing provider has a number of its own.
        self.kinds: Column = np.zeros(0, np.uintp)
        self.column: Column = np.empty(0, object)  # `by_row`, for taking many at once
        self.sharing: dict[int, Tree] = {}  # those that are up and have a sharing provider
        self._rows: dict[str, int] = {}  # by the UUID of any provider
        self._structures = weakref.WeakValueDictionary[object, Structure]()
        self._forms = weakref.WeakValueDictionary[object, Form]()
        self._version = 0

    def follow(self) -> None:
        """Catch up with the snapshot."""
        if more := len(self.snapshot.start) - len(self.kinds):
            self.kinds, self.column = (
                np.pad(each, (0, more)) for each in (self.kinds, self.column)
            )
        for row in set(self.snapshot.changed_since(self._version).tolist()):
            self._update(row)
        self._version = self.snapshot.version

    def with_provider(self, uuid: str) -> Tree | None:
        return self.by_row.get(self._rows.get(uuid, -1))

    def providers_for(self, group: RequestGroup) -> Iterator[str]:
        """The UUIDs of the providers that could each serve the whole group now."""
        trees = list(self.by_row.values())
        if group.in_tree:
            trees = [tree] if (tree := self.with_provider(group.in_tree)) else []
        able: dict[Form, list[tuple[int, list[tuple[int, int]]]]] = {}
        for tree in trees:
            if tree.form not in able:
                takes = (takes_of(group, tree.form, at) for at in range(len(tree.uuids)))
                able[tree.form] = [(at, each) for at, each in enumerate(takes) if each is not None]
            for at, amounts in able[tree.form]:
                if all(tree.free[slot] >= amount for slot, amount in amounts):
                    yield tree.uuids[at]

    def _update(self, row: int) -> None:
        snapshot, old = self.snapshot, self.by_row.pop(row, None)
        host, status = snapshot.hosts[row], snapshot.status.item(row)
        self.kinds[row], self.column[row] = 0, None
        self.sharing.pop(row, None)
        for uuid in old.uuids if old else ():
            if self._rows.get(uuid) == row:  # or else it has moved to a tree that was read first
                del self._rows[uuid]
        if status == _VACANT:
            return
        form, uuids = (old.form, old.uuids) if old and old.host is host else self._describe(row)
        tree = Tree(row, host, form, uuids, snapshot.capacities(row), snapshot.free(row))
        self.by_row[row] = self.column[row] = tree
        self._rows.update(dict.fromkeys(uuids, row))
        if status == _UP:
            self.kinds[row] = id(tree if form.structure.sharing else form)
            if form.structure.sharing:
                self.sharing[row] = tree

    def _describe(self, row: int) -> tuple[Form, tuple[str, ...]]:
        host, topology = self.snapshot.hosts[row], self.snapshot.topology_of(row)
        nameless = (*topology.parents, *(node[1:] for node in topology.nodes))
        if (structure := self._structures.get(nameless)) is None:
            structure = self._structures[nameless] = Structure(topology)
        children = [provider.aggregates for _, provider in host.tree.walk("")][1:]
        aggregates = tuple(map(frozenset, (host.aggregates, *children)))
        form = self._forms.setdefault((structure, aggregates), Form(structure, aggregates))
        uuids = {"": host.uuid or "", **dict(host.child_uuids)}
        return form, tuple(uuids[node.path] for node in topology.nodes)


def takes_of(group: RequestGroup, form: Form, provider: int) -> list[tuple[int, int]] | None:
    """The slots and amounts with which the provider would serve the whole group, if it may."""
    structure, takes = form.structure, []
    for resource, amount in group.resources.items():
        slot = structure.slots[provider].get(resource)
        if slot is None or not structure.units[slot].allows(amount):
            return None
        takes.append((slot, amount))
    has_traits = group.traits.holds(structure.traits[provider])
    return takes if has_traits and group.aggregates.holds(form.aggregates[provider]) else None
