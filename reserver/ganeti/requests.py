"""Turns each of Ganeti's requests into moves, has them planned, and writes the result."""

import random
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from reserver.errors import Refused
from reserver.ganeti import groups
from reserver.ganeti import message as asked
from reserver.ganeti.cluster import Cluster, Nodes
from reserver.ganeti.fleet import Fleet
from reserver.ganeti.message import SHARED, Instance, Message, NewInstance
from reserver.ganeti.moves import Move, opcodes
from reserver.ganeti.rules import Route, Rules
from reserver.scheduler.planning import planner

# Bounds on further greedy tries: on their number, and on their pairs of an instance and a node.
_MOST_ORDERS, _PAIRS_FOR_ORDERS = 12, 20_000


class Options(NamedTuple):
    ignore_soft_errors: bool
    capacity_checks: bool
    restrict_to: Sequence[str] | None


class _Plan(NamedTuple):
    routes: dict[str, Route]  # by instance, in an order in which each fits
    waits_for: list[list[int]]  # for each of those, the positions of the ones that must end first
    reasons: dict[str, str]  # for the other instances
    is_best: bool

    def describe(self, verb: str) -> str:
        text = f"{verb} {len(self.routes)} of {len(self.routes) + len(self.reasons)} instances"
        if not self.reasons:
            return text
        better = "no plan has room for more" if self.is_best else "a better plan may exist"
        return f"{text}, and {better}"


class Allocator:
    def __init__(self, message: Message, cluster: Cluster, options: Options) -> None:
        self._request, self._instances = message.request, message.instances
        self._cluster, self._options = cluster, options
        self._rules = Rules(cluster, options.ignore_soft_errors)

    def answer(self) -> tuple[str, Any]:
        """The `info` and the `result`. Raise `Refused` if there is none."""
        match request := self._request:
            case asked.Allocate():
                nodes = self._alone(self._creation(request, request.group_name))
                return f"placed {request.name} in the group {self._group_name(nodes)}", nodes
            case asked.MultiAllocate():
                return self._multi_allocate(request)
            case asked.AllocateSecondary():
                secondary = self._alone(self._conversion(request.name))[1]
                return f"chose {secondary} as the secondary of {request.name}", secondary
            case asked.Relocate():
                node = self._alone(self._relocation(request))[-1]
                return f"chose {node} in place of {request.relocate_from[0]}", [node]
            case asked.NodeEvacuate():
                role = {"primary-only": slice(1), "secondary-only": slice(1, 2), "all": slice(2)}
                mode, names = request.evac_mode, request.instances
                leaving = {n for name in names for n in self._instances[name].nodes[role[mode]]}
                return self._jobs({name: self._evacuation(name, mode, leaving) for name in names})
            case asked.ChangeGroup():
                names, nodes_of = request.instances, self._cluster.nodes
                leaving = {nodes_of[self._instances[name].nodes[0]].group for name in names}
                targets = request.target_groups or self._cluster.groups
                others = [uuid for uuid in dict.fromkeys(targets) if uuid not in leaving]
                return self._jobs({name: self._group_change(name, others) for name in names})

    def _multi_allocate(self, request: asked.MultiAllocate) -> tuple[str, Any]:
        wanted = {
            each.name: self._creation(each, each.group_name or request.group_name)
            for each in request.instances
        }
        plan = self._plan(wanted)
        placed = [[name, plan.routes[name][-1]] for name in wanted if name in plan.routes]
        # The result has only the names of those that failed.
        reasons = (f"{name}: {reason}" for name, reason in plan.reasons.items())
        return ". ".join([plan.describe("placed"), *reasons]), [placed, list(plan.reasons)]

    def _jobs(self, wanted: dict[str, Move | str]) -> tuple[str, Any]:
        plan, moved, jobs = self._plan(wanted), [], []
        for at, (name, route) in enumerate(plan.routes.items()):
            moved.append([name, self._group_name(route[-1]), route[-1]])
            jobs.append(job := opcodes(name, route))
            if plan.waits_for[at]:
                job[0]["depends"] = [[each - at, ["success"]] for each in plan.waits_for[at]]
        return plan.describe("moved"), [moved, list(plan.reasons.items()), jobs]

    def _alone(self, move: Move | str) -> Nodes:
        """Every node is tried for one instance, so no search could do better."""
        if isinstance(move, str):
            raise Refused(move)
        fleet = Fleet(self._rules, [move])
        if not (options := fleet.place((move,))):
            raise Refused(fleet.reason(move))
        route: Route = options[0].value
        return route[-1]

    def _plan(self, wanted: dict[str, Move | str]) -> _Plan:
        """A string stands for an instance that cannot move whatever the room, and says why."""
        moves = [each for each in wanted.values() if isinstance(each, Move)]
        fleet = Fleet(self._rules, moves)
        plan = planner.plan(fleet, [(move,) for move in sorted(moves, key=self._ease)])
        if not plan.is_best:
            _try_other_orders(plan, moves)
        routes = {step.moves[0].name: step.options[0].value for step in plan.steps}
        reasons = {
            name: each if isinstance(each, str) else fleet.reason(each)
            for name, each in wanted.items()
            if name not in routes
        }
        return _Plan(routes, plan.dependencies(), reasons, plan.is_best or not plan.left)

    def _ease(self, move: Move) -> tuple[int, ...]:
        """Those that may break the soft rules come last, so that they spoil no room for others."""
        instance = move.instance
        return self._rules.may_waive(move.start), -instance.memory, -instance.disk_space_total

    def _creation(self, new: NewInstance, group_name: str | None) -> Move | str:
        cluster, template = self._cluster, new.disk_template
        if new.required_nodes not in ((1, 2) if template == "drbd" else (1,)):
            return f"{template} disks cannot be on {new.required_nodes} nodes"
        move = Move(new.name, new, [((),)], True, new.required_nodes == 2)
        uuids = [u for u, group in cluster.groups.items() if group_name in (None, u, group.name)]
        if not uuids and group_name is not None:
            return f"there is no node group {group_name!r}"
        only = self._options.restrict_to
        only = new.restrict_to_nodes if only is None else only
        groups.offer(cluster, move, uuids, only, is_named=group_name is not None)
        usable = [u for u in uuids if group_name or cluster.groups[u].alloc_policy != "unallocable"]
        move.dedicated = groups.is_dedicated(cluster, usable)
        if self._options.capacity_checks and not move.dedicated:
            move.capacity = uuids
        return move

    def _conversion(self, name: str) -> Move | str:
        cluster, old = self._cluster, self._instances[name]
        if old.disk_template != "plain":
            return f"only plain disks can be given a secondary, and it has {old.disk_template}"
        instance, primary = replace(old, disk_template="drbd"), cluster.nodes[old.nodes[0]]
        policy, exclusive = (
            cluster.groups[primary.group].ipolicy,
            primary.ndparams.exclusive_storage,
        )
        if violation := groups.policy_violation(policy, instance, exclusive):
            return violation
        move = Move(name, instance, [(old.nodes,)], needs_secondary=True)
        self._offer_own_group(move, ())
        move.capacity = list(cluster.groups) if self._options.capacity_checks else None
        return move

    def _relocation(self, request: asked.Relocate) -> Move | str:
        nodes = self._instances[request.name].nodes
        if request.required_nodes != 1:
            return f"a relocation chooses one node, not {request.required_nodes}"
        mode = "secondary-only" if len(nodes) > 1 else "primary-only"
        move = self._evacuation(request.name, mode, ())
        if isinstance(move, Move) and request.relocate_from != [nodes[-1]]:
            return f"it can be relocated only from its {mode.removesuffix('-only')}, {nodes[-1]}"
        return move

    def _evacuation(self, name: str, mode: str, leaving: Collection[str]) -> Move | str:
        instance = self._instances[name]
        nodes, template = instance.nodes, instance.disk_template
        if reason := _immovable(instance):
            return reason
        if template == "drbd" and mode == "primary-only":
            return Move(name, instance, [(nodes, nodes[::-1])])
        if mode != "secondary-only":
            move = self._whole_move(name)
        elif template != "drbd":
            return f"an instance with {template} disks has no secondary"
        elif not (primary := self._cluster.nodes[nodes[0]]).is_live:
            return f"its primary {nodes[0]} is {primary.closed}, so its disks cannot be copied"
        else:
            move = Move(name, instance, [(nodes,)], needs_secondary=True)
        self._offer_own_group(move, leaving)
        return move

    def _group_change(self, name: str, uuids: Sequence[str]) -> Move | str:
        if reason := _immovable(self._instances[name]):
            return reason
        if not uuids:
            return "there is no target group, other than those that are being left"
        move = self._whole_move(name)
        groups.offer(self._cluster, move, uuids)
        move.capacity = () if self._options.capacity_checks else None
        return move

    def _whole_move(self, name: str) -> Move:
        """Off all its nodes."""
        instance = self._instances[name]
        nodes, beginnings = instance.nodes, list[Route]()
        primary, is_drbd = self._cluster.nodes[nodes[0]], len(nodes) == 2
        if is_drbd and primary.closed:
            beginnings.append((nodes, nodes[::-1]))
        # A drained primary can still serve the copy, if its secondary cannot take over first.
        if primary.is_live or not is_drbd:
            beginnings.append((nodes,))
        return Move(name, instance, beginnings, True, is_drbd)

    def _offer_own_group(self, move: Move, leaving: Iterable[str]) -> None:
        nodes, uuid = self._cluster.nodes, self._cluster.nodes[move.start[0]].group
        others = [each for each in self._cluster.members[uuid] if each not in move.start]
        out = {each: reason for each in others if (reason := nodes[each].closed)}
        move.ruled_out = {n: "being evacuated" for n in sorted(leaving) if n in others} | out
        move.tiers = [{uuid: [each for each in others if each not in move.ruled_out]}]

    def _group_name(self, nodes: Nodes) -> str:
        return self._cluster.groups[self._cluster.nodes[nodes[0]].group].name


def _try_other_orders(plan: planner.Planner, moves: list[Move]) -> None:
    """Shared-storage N+1 is not a sum, so it may have refused the plan that the search found."""
    plan.place([(move,) for move in plan.left])
    best, jobs, rng = plan.steps, [(move,) for move in moves], random.Random(0)
    pairs = sum(len(nodes) for move in moves for tier in move.tiers for nodes in tier.values())
    for _ in range(min(_MOST_ORDERS, _PAIRS_FOR_ORDERS // max(1, pairs))):
        if len(best) == len(moves):
            break
        plan.undo()
        plan.place(jobs)
        best = max(best, plan.steps, key=len)
        rng.shuffle(jobs)
    if plan.steps is not best:
        plan.undo()
        plan.follow(best)


def _immovable(instance: Instance) -> str | None:
    template = instance.disk_template
    if template == "drbd" or template in SHARED:
        return None
    return f"an instance with {template} disks cannot be moved by an allocator"
