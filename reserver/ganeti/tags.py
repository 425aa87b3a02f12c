"""What the cluster's `htools:` tags make of the tags of nodes and instances."""

from collections.abc import Iterable

from reserver.ganeti.message import Instance, Node


class Tags:
    def __init__(self, cluster_tags: Iterable[str]) -> None:
        def given(kind: str) -> list[str]:
            prefix = f"htools:{kind}:"
            return [tag.removeprefix(prefix) for tag in cluster_tags if tag.startswith(prefix)]

        # An instance's tag need only begin with the prefix, but a node's has a colon after it.
        self._exclusion = tuple(filter(None, given("iextags")))
        self._desired = tuple(filter(None, given("desiredlocation")))
        self._migration = tuple(f"{each}:" for each in given("migration"))
        self._location = tuple(f"{each}:" for each in given("nlocation"))
        self._allowed = {tuple(each.split("::")) for each in given("allowmigration")}
        self.has_locations = bool(self._location)

    def exclusion(self, instance: Instance) -> set[str]:
        """No two primaries on a node may share one of these."""
        return _beginning(instance.tags, self._exclusion)

    def desired_locations(self, instance: Instance) -> set[str]:
        return _beginning(instance.tags, self._desired)

    def locations(self, node: Node) -> set[str]:
        """The common causes of failure that the node is subject to."""
        return _beginning(node.tags, self._location)

    def may_migrate(self, source: Node, target: Node) -> bool:
        if not self._migration:
            return True
        offered = _beginning(target.tags, self._migration)
        return all(
            tag in offered or any((tag, other) in self._allowed for other in offered)
            for tag in _beginning(source.tags, self._migration)
        )


def _beginning(tags: list[str], prefixes: tuple[str, ...]) -> set[str]:
    return {tag for tag in tags if tag.startswith(prefixes)} if prefixes else set()
