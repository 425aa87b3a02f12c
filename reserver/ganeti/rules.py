"""Ganeti's hard and soft rules, applied to each step that an instance takes."""

from collections.abc import Collection, Iterator
from itertools import pairwise
from typing import NamedTuple

from reserver.ganeti.cluster import Amounts, Cluster, Kind, Limit, Nodes
from reserver.ganeti.message import LOCAL, Instance

# An instance's nodes at the start, and after each step.
Route = tuple[Nodes, ...]

HARD: frozenset[Kind] = frozenset({"memory", "disk", "spindles"})

_EXCEEDED: dict[Kind, str] = {
    "memory": "too little free memory",
    "disk": "too little free disk",
    "spindles": "too few free spindles",
    "vcpus": "over the vcpu-ratio",
    "spindle_use": "over the spindle-ratio",
    "all_memory": "too little memory once stopped instances start",
    "tag": "another primary has the exclusion tag {!r}",
    "failover": "too little memory for DRBD N+1",
}


class Obstacle(NamedTuple):
    node: str
    reason: str


class Demand(NamedTuple):
    takes: Amounts  # the room that a route needs at its fullest
    frees: Amounts  # what it has given back by its end, of that and of what the instance had


class Rules:
    def __init__(self, cluster: Cluster, ignore_soft_errors: bool) -> None:
        self.cluster = cluster
        self._ignore_soft_errors = ignore_soft_errors

    def may_waive(self, nodes: Nodes) -> bool:
        """Whether some step from these nodes could be free of the soft rules."""
        return self._ignore_soft_errors or any(self.cluster.nodes[n].closed for n in nodes)

    def waives(self, before: Nodes, after: Nodes) -> bool:
        left = before[:1] if before[:1] != after[:1] else before[1:]
        return self.may_waive(left)

    def obstacle(self, instance: Instance, route: Route, strict: bool = False) -> Obstacle | None:
        """The first rule that the route breaks. With `strict`, no soft rule is waived."""
        if found := self.forbidden(instance, route, strict):
            return found
        takes, room = self.demand(instance, route, strict).takes, self.cluster.room
        exceeded = [limit for limit, amount in takes.items() if amount > room(limit)]
        if not exceeded:
            return None
        kind, node, detail = min(exceeded, key=lambda limit: limit[0] not in HARD)
        return Obstacle(node, _EXCEEDED[kind].format(detail))

    def forbidden(self, instance: Instance, route: Route, strict: bool = False) -> Obstacle | None:
        """The first rule that the route breaks, of those that are not limits on a sum."""
        for before, after in pairwise(route):
            for found in self._forbidden(instance, before, after, strict):
                return found
        return None

    def demand(
        self, instance: Instance, route: Route, strict: bool = False, peers: Collection[str] = ()
    ) -> Demand:
        """`peers` are the nodes that other moves of the same plan may make primaries."""
        cluster, peers = self.cluster, {*peers, *(node for nodes in route for node in nodes)}
        start, binds = cluster.share(instance, route[0]), False
        takes: Amounts = {}
        last: Amounts = {}
        for before, after in pairwise(route):
            now = self._change(start, cluster.share(instance, after), peers)
            soft = strict or not self.waives(before, after)
            binds |= soft
            for limit, amount in now.items():
                if amount > max(last.get(limit, 0), takes.get(limit, 0)) and (
                    soft or limit[0] in HARD
                ):
                    takes[limit] = amount
            last = now
        for limit, amount in last.items():
            # Where only some steps are waived, the nodes that it ends on keep the soft rules.
            if binds and amount > takes.get(limit, 0):
                takes[limit] = amount
        frees = {limit: takes.get(limit, 0) - last.get(limit, 0) for limit in last | takes}
        return Demand(takes, {limit: amount for limit, amount in frees.items() if amount > 0})

    def _change(self, start: Amounts, now: Amounts, peers: set[str]) -> Amounts:
        cluster, change = self.cluster, dict(now)
        for limit, amount in start.items():
            change[limit] = change.get(limit, 0) - amount
        # Memory that a primary takes is no longer there for any peer's instances.
        for (kind, node, _), amount in list(change.items()):
            if kind == "memory" and amount:
                for peer in sorted(peers.union(cluster.peers[node]) - {node}):
                    shared: Limit = "failover", node, peer
                    change[shared] = change.get(shared, 0) + amount
        nodes = {node for kind, node, _ in change if kind == "failover"}
        exempt = {node for node in nodes if not cluster.must_keep_n_plus_1(node)}
        return {k: v for k, v in change.items() if v and (k[0] != "failover" or k[1] not in exempt)}

    def _forbidden(
        self, instance: Instance, before: Nodes, after: Nodes, strict: bool
    ) -> Iterator[Obstacle]:
        cluster, nodes = self.cluster, self.cluster.nodes
        is_primary = before[:1] != after[:1]
        name = after[0] if is_primary else after[1]
        if closed := nodes[name].closed:
            yield Obstacle(name, closed)
        if instance.disk_template in LOCAL and name not in before:
            if nodes[name].ndparams.exclusive_storage and instance.spindles is None:
                yield Obstacle(name, "exclusive storage, but the disks state no spindles")
            if cluster.free("disk", name) <= 0 and not instance.disk_space_total:
                yield Obstacle(name, _EXCEEDED["disk"])
        if is_primary:
            if before and not cluster.tags.may_migrate(nodes[before[0]], nodes[name]):
                yield Obstacle(name, f"lacks a migration tag of {before[0]}")
            if cluster.free("memory", name) <= 0 and not instance.running_memory:
                yield Obstacle(name, _EXCEEDED["memory"])
            return
        if not nodes[after[0]].is_live:
            yield Obstacle(after[0], f"{nodes[after[0]].closed}, so its disks cannot be copied")
        # Even a node that fails N+1 must be able to run this one instance.
        binds = (strict or not self.waives(before, after)) and instance.admin_state != "offline"
        if binds and instance.memory >= cluster.free("memory", name):
            yield Obstacle(name, _EXCEEDED["failover"])
