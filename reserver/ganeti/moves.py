"""What a request asks for one instance, and the steps by which it may come about."""

import dataclasses
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from reserver.ganeti.cluster import Nodes
from reserver.ganeti.message import Instance
from reserver.ganeti.rules import Route


@dataclasses.dataclass(eq=False)
class Move:
    """Creating an instance is a move from no nodes."""

    name: str
    instance: Instance
    # The steps that need no choice of a node. Each later alternative is for where the earlier fail.
    beginnings: Sequence[Route]
    needs_primary: bool = False
    needs_secondary: bool = False
    # The nodes to choose from, by group. A tier is tried only if those before it have no room.
    tiers: Sequence[Mapping[str, Sequence[str]]] = ()
    # Why each node or group that is in no tier is not.
    ruled_out: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # The groups that must pass shared-storage N+1 besides its own, or None if none must.
    capacity: Sequence[str] | None = None
    dedicated: bool = False

    @property
    def start(self) -> Nodes:
        return self.beginnings[0][0]


def with_primary(route: Route, node: str) -> Route:
    """DRBD reaches a new primary by making it the secondary first."""
    if len(now := route[-1]) == 2:
        return (*route, (now[0], node), (node, now[0]))
    return (*route, (node,))


def with_secondary(route: Route, node: str) -> Route:
    return (*route, (route[-1][0], node))


def opcodes(name: str, route: Route) -> list[dict[str, Any]]:
    return [{**_opcode(*step), "instance_name": name} for step in pairwise(route)]


def _opcode(before: Nodes, after: Nodes) -> dict[str, Any]:
    if before[0] == after[0]:
        mode = "replace_new_secondary"
        return {"OP_ID": "OP_INSTANCE_REPLACE_DISKS", "mode": mode, "remote_node": after[1]}
    return {
        "OP_ID": "OP_INSTANCE_MIGRATE",
        "allow_failover": True,
        # As in hail's jobs. By default the master may shrink an instance's memory to make it fit.
        "allow_runtime_changes": False,
        "ignore_hvversions": True,
        **({"target_node": after[0]} if len(after) == 1 else {}),
    }
