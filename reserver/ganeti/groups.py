"""Which node groups may take an instance: their policies and their networks."""

from collections.abc import Collection, Iterable, Iterator

from reserver.ganeti.cluster import Cluster
from reserver.ganeti.message import Group, Instance, Policy, Range
from reserver.ganeti.moves import Move


def offer(
    cluster: Cluster,
    move: Move,
    uuids: Iterable[str],
    only: Collection[str] | None = None,
    is_named: bool = False,
) -> None:
    """Give the move the nodes of these groups that may take it, and say why the others may not."""
    instance, out = move.instance, dict[str, str]()
    tiers: dict[tuple[bool, bool], dict[str, list[str]]] = {}
    for uuid in uuids:
        group, usable = cluster.groups[uuid], []
        if reason := _objection(group, instance, is_named):
            out[f"the group {group.name}"] = reason
            continue
        violations = [policy_violation(group.ipolicy, instance, each) for each in (False, True)]
        for name in cluster.members[uuid]:
            node = cluster.nodes[name]
            if only is not None and name not in only:
                out[name] = "not among the nodes that the allocation is restricted to"
            elif reason := node.closed or violations[node.ndparams.exclusive_storage]:
                out[name] = reason
            elif name not in move.start:
                usable.append(name)
        # hail leaves the number of NICs to the master, which can be told to ignore the policy.
        nics = len(instance.nics)
        fits = any(r.min.nic_count <= nics <= r.max.nic_count for r in group.ipolicy.minmax)
        if usable:
            tiers.setdefault((not fits, group.alloc_policy != "preferred"), {})[uuid] = usable
    move.tiers, move.ruled_out = [tiers[standing] for standing in sorted(tiers)], out


def policy_violation(policy: Policy, instance: Instance, exclusive_storage: bool) -> str | None:
    if instance.disk_template not in policy.disk_templates:
        return f"the group's policy does not allow {instance.disk_template} disks"
    spindles = instance.spindles if exclusive_storage else instance.spindle_use
    if spindles is None:
        return "exclusive storage, but the disks state no spindles"
    outside = [list(_outside(each, instance, spindles)) for each in policy.minmax]
    nearest = min(outside, key=len, default=None)
    return f"the group's policy does not allow {nearest[0]}" if nearest else None


def is_dedicated(cluster: Cluster, uuids: Iterable[str]) -> bool:
    """Whether all the nodes of these groups have exclusive storage."""
    names = (name for uuid in uuids for name in cluster.members[uuid])
    return all(cluster.nodes[name].ndparams.exclusive_storage for name in names)


def _objection(group: Group, instance: Instance, is_named: bool) -> str | None:
    if group.alloc_policy == "unallocable" and not is_named:
        return "unallocable"
    for nic in instance.nics:
        if nic.network is not None and nic.network not in group.networks:
            return f"not connected to the network {nic.network!r}"
    return None


def _outside(allowed: Range, instance: Instance, spindles: int) -> Iterator[str]:
    values = [("memory_size", instance.memory), ("cpu_count", instance.vcpus)]
    values += [("disk_size", disk.size) for disk in instance.disks]
    values.append(("spindle_use", spindles))
    if instance.disk_template != "diskless":
        values.append(("disk_count", len(instance.disks)))
    for field, value in values:
        least, most = getattr(allowed.min, field), getattr(allowed.max, field)
        if not least <= value <= most:
            yield f"{field.replace('_', '-')} {value} (only {least} to {most})"
