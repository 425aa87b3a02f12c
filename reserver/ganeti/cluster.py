"""Where the instances are, and how much room that leaves on each node."""

import math
from collections import Counter
from typing import Literal

from reserver.ganeti.message import LOCAL, Instance, Message
from reserver.ganeti.tags import Tags

Kind = Literal[
    "memory",
    "disk",
    "spindles",  # those of exclusive storage
    "vcpus",
    "spindle_use",
    "all_memory",  # the memory that would be in use if the stopped instances were started
    "tag",  # one for each exclusion tag
    "failover",  # one for each peer: the memory that its failure would leave this node to find
]
# Its kind, its node, and the tag or the peer if it is about one.
Limit = tuple[Kind, str, str]
Amounts = dict[Limit, int]
# The primary and then any secondary. An instance that is yet to be created has none.
Nodes = tuple[str, ...]

UNLIMITED = 2**50


class Cluster:
    def __init__(self, message: Message, kvm_memory: int) -> None:
        """`kvm_memory`, unless it is 0, replaces what KVM nodes report as reserved."""
        self.groups, self.nodes = message.groups, message.nodes
        self.tags = Tags(message.cluster_tags)
        self.members: dict[str, list[str]] = {uuid: [] for uuid in self.groups}
        self.primaries: dict[str, dict[str, tuple[Instance, Nodes]]] = {n: {} for n in self.nodes}
        # By secondary and then by primary, the memory that would fail over.
        self.peers: dict[str, dict[str, int]] = {name: {} for name in self.nodes}
        self.changed: set[str] = set()  # the nodes that the ranking has yet to read again
        self._room: Amounts = {}

        spindle_use: Counter[str] = Counter()
        for name, instance in message.instances.items():
            nodes = instance.nodes[:2]
            self.primaries[nodes[0]][name] = instance, nodes
            if len(nodes) > 1 and instance.admin_state != "offline":
                peers = self.peers[nodes[1]]
                peers[nodes[0]] = peers.get(nodes[0], 0) + instance.memory
            if instance.disk_template in LOCAL:
                for node in nodes:
                    spindle_use[node] += instance.spindle_use
        reserved = kvm_memory if message.hypervisors[:1] == ["kvm"] else 0
        for name, each in self.nodes.items():
            self.members[each.group].append(name)
            self._read_node(name, reserved, spindle_use[name])
        self._failed_at_first = set(filter(self.fails_n_plus_1, self.nodes))

    def room(self, limit: Limit) -> int:
        """How much more may be taken. It is negative where the limit is exceeded already."""
        kind, node, detail = limit
        if kind == "failover":
            return self._room["memory", node, ""] - self.peers[node].get(detail, 0)
        return self._room.get(limit, 1) if kind == "tag" else self._room[limit]

    def free(self, kind: Literal["memory", "disk"], node: str) -> int:
        # Both must stay above zero, so the last unit is not room.
        return self._room[kind, node, ""] + 1

    def failover_memory(self, node: str) -> int:
        return max(self.peers[node].values(), default=0)

    def fails_n_plus_1(self, node: str) -> bool:
        return self.free("memory", node) <= self.failover_memory(node)

    def must_keep_n_plus_1(self, node: str) -> bool:
        return node not in self._failed_at_first and not self.fails_n_plus_1(node)

    def vcpu_limit(self, name: str) -> int:
        node = self.nodes[name]
        return _times(self.groups[node.group].ipolicy.vcpu_ratio, node.total_cpus or 0)

    def share(self, instance: Instance, nodes: Nodes) -> Amounts:
        """What the instance takes when it is on these nodes."""
        if not nodes:
            return {}
        primary, counts = nodes[0], instance.admin_state != "offline"
        taken: Amounts = {("memory", primary, ""): instance.running_memory}
        for node in nodes if instance.disk_template in LOCAL else ():
            taken["disk", node, ""] = instance.disk_space_total
            if self.nodes[node].ndparams.exclusive_storage:
                taken["spindles", node, ""] = instance.spindles or 0
            else:
                taken["spindle_use", node, ""] = instance.spindle_use
        taken["vcpus", primary, ""] = instance.vcpus * counts
        taken["all_memory", primary, ""] = instance.memory
        for tag in sorted(self.tags.exclusion(instance)):
            taken["tag", primary, tag] = 1
        for secondary in nodes[1:]:
            taken["failover", secondary, primary] = instance.memory * counts
        return taken

    def move(self, name: str, instance: Instance, before: Nodes, after: Nodes) -> None:
        for nodes, sign in (before, -1), (after, 1):
            for limit, amount in self.share(instance, nodes).items():
                kind, node, peer = limit
                if kind == "failover":
                    if total := self.peers[node].pop(peer, 0) + sign * amount:
                        self.peers[node][peer] = total
                else:
                    self._room[limit] = self.room(limit) - sign * amount
            self.changed.update(nodes)
        if before:
            del self.primaries[before[0]][name]
        if after:
            self.primaries[after[0]][name] = instance, after

    def _read_node(self, name: str, reserved_memory: int, spindle_use: int) -> None:
        node, running, stopped, vcpus = self.nodes[name], 0, 0, 0
        for instance, _ in self.primaries[name].values():
            if instance.admin_state == "up":
                running += instance.memory
            else:
                stopped += instance.memory
            if instance.admin_state != "offline":
                vcpus += instance.vcpus
            for tag in self.tags.exclusion(instance):
                self._room["tag", name, tag] = self.room(("tag", name, tag)) - 1

        def live(figure: float | None) -> int:
            return int(figure or 0) if node.is_live else 0

        unused = live(node.total_memory) - (reserved_memory or live(node.reserved_memory)) - running
        ratio = self.groups[node.group].ipolicy.spindle_ratio
        rooms: dict[Kind, int] = {
            "memory": min(live(node.free_memory), unused) - 1,
            "all_memory": live(node.free_memory) - stopped - 1,
            "disk": live(node.free_disk) - 1,
            "spindles": live(node.free_spindles),
            "vcpus": self.vcpu_limit(name) - live(node.reserved_cpus) - vcpus,
            "spindle_use": _times(ratio, node.ndparams.spindle_count or 0) - spindle_use,
        }
        for kind, room in rooms.items():
            self._room[kind, name, ""] = room


def _times(ratio: float, count: float) -> int:
    """A negative ratio sets no limit. The margin keeps 2.3 times 10 from rounding down to 22."""
    return UNLIMITED if ratio < 0 else min(UNLIMITED, math.floor(ratio * count + 1e-9))
