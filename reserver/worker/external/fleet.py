"""The external hosts, their consumers and their names, as one working copy with one write."""

from collections.abc import Iterator

from reserver.ledger.reader import Reader
from reserver.model.specs.host import Allocations, Provider
from reserver.model.specs.request import Resources
from reserver.model.storage import charges
from reserver.model.storage.write_set import WriteSet
from reserver.worker.external.consumers import Consumers
from reserver.worker.external.names import CLASSES, TRAITS, Registry
from reserver.worker.external.trees import Node, Trees


class ExternalFleet:
    """It reads what it is asked for. Use it within one decision for `Ledger.decide`."""

    def __init__(self, reader: Reader, now: int) -> None:
        self.reader, self.now, self._writes = reader, now, WriteSet()
        self.trees = Trees(reader)
        self.consumers = Consumers(reader, self.trees, now)
        self.traits = Registry("trait", TRAITS, reader, self._writes)
        self.classes = Registry("class", CLASSES, reader, self._writes)
        self._use: dict[str, Allocations] = {}  # by host

    def stored_use(self, node: Node) -> Resources:
        """What the provider's consumers held before this write."""
        if (path := self.trees.stored_paths.get(node.uuid)) is None:
            return {}
        host = path.partition("/")[0]
        if host not in self._use:
            scope = charges.HOST + host
            self._use[host] = charges.host_use(host, self.reader.counters([scope])[scope])
        return self._use[host].get(path, {})

    def use(self, node: Node) -> Resources:
        """What they hold after it, without the classes of which they hold nothing."""
        use = dict(self.stored_use(node))
        for consumer in self.consumers.open.values():
            for held, sign in ((consumer.stored, -1), (consumer.held, +1)):
                for resource, amount in held.get(node.uuid, {}).items():
                    use[resource] = use.get(resource, 0) + sign * amount
        return {resource: amount for resource, amount in use.items() if amount}

    def distinct_providers(self, mentioning: str | None = None) -> Iterator[Provider]:
        """Those of each different tree: with `mentioning`, of the trees that have that name."""
        trees = self.reader.external_trees(mentioning)
        return (provider for tree in trees for _, provider in tree.walk(""))

    def record_as_is(self) -> None:
        """This write states facts, so it may pass a capacity or break a group's policy."""
        self._writes.unguarded = ("",)

    def write_set(self) -> WriteSet:
        if moved := self.trees.hosts_with_moved_paths():
            self.consumers.read_on(moved)
            self.record_as_is()
        self.consumers.write(self._writes)
        self.trees.write(self._writes)
        return self._writes
