"""The file that Ganeti's master writes for an allocator. Fields that play no part are not read."""

from collections.abc import Container, Iterable
from typing import Annotated, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from reserver.errors import BadInput
from reserver.model import limits

Name = Annotated[str, Meta(min_length=1)]
# One below the scheduler's limit, since a request to it includes the unit that must stay free.
Amount = Annotated[int, Meta(ge=0, lt=limits.AMOUNT)]
# A node's own figures. The master reports less than no free memory for one that is overbooked.
Figure = Annotated[float, Meta(ge=-(2**40), le=2**40)]
Ratio = Annotated[float, Meta(ge=-limits.ALLOCATION_RATIO, le=limits.ALLOCATION_RATIO)]
Template = Literal[
    "drbd", "plain", "file", "mixed", "rbd", "ext", "sharedfile", "gluster", "blockdev", "diskless"
]

LOCAL = frozenset({"drbd", "plain"})  # the templates that take a node's disk
SHARED = frozenset({"rbd", "ext", "sharedfile", "gluster", "blockdev", "diskless"})

_LIVE_FIGURES = (
    *("total_memory", "reserved_memory", "free_memory"),
    *("total_disk", "free_disk", "total_cpus", "reserved_cpus"),
)
_T = TypeVar("_T")


class Spec(Struct, rename="kebab"):
    memory_size: int
    cpu_count: int
    disk_count: int
    disk_size: int
    spindle_use: int
    nic_count: int


class Range(Struct):
    min: Spec
    max: Spec


class Policy(Struct, rename="kebab"):
    minmax: list[Range]
    disk_templates: list[str]
    vcpu_ratio: Ratio
    spindle_ratio: Ratio


class Group(Struct):
    name: Name
    alloc_policy: Literal["preferred", "last_resort", "unallocable"]
    networks: list[str]
    ipolicy: Policy


class NodeParameters(Struct):
    exclusive_storage: bool
    spindle_count: Amount | None = None


class Node(Struct):
    group: str
    offline: bool
    drained: bool
    ndparams: NodeParameters
    vm_capable: bool = True
    tags: list[str] = []
    total_memory: Figure | None = None
    reserved_memory: Figure | None = None
    free_memory: Figure | None = None
    total_disk: Figure | None = None
    free_disk: Figure | None = None
    total_cpus: Figure | None = None
    reserved_cpus: Figure | None = None
    free_spindles: Figure | None = None

    @property
    def is_live(self) -> bool:
        return self.vm_capable and not self.offline

    @property
    def closed(self) -> str | None:
        """Why it receives nothing."""
        if self.offline:
            return "offline"
        return "drained" if self.drained else None if self.vm_capable else "not vm_capable"


class Disk(Struct, gc=False):
    size: Amount
    spindles: Amount | None = None


class Nic(Struct, gc=False):
    network: str | None = None


class Instance(Struct, kw_only=True):
    memory: Amount
    vcpus: Amount
    disk_template: Template
    disk_space_total: Amount
    disks: list[Disk]
    spindle_use: Amount
    nics: list[Nic]
    tags: list[str]
    admin_state: Literal["up", "down", "offline"] = "up"

    @property
    def running_memory(self) -> int:
        return self.memory if self.admin_state == "up" else 0

    @property
    def spindles(self) -> int | None:
        """What it takes under exclusive storage, if every disk states that."""
        stated = [disk.spindles for disk in self.disks if disk.spindles is not None]
        return sum(stated) if len(stated) == len(self.disks) else None


class PlacedInstance(Instance, kw_only=True):
    nodes: Annotated[tuple[str, ...], Meta(min_length=1)]


class NewInstance(Instance, kw_only=True):
    name: Name
    required_nodes: int
    group_name: str | None = None
    restrict_to_nodes: list[str] | None = msgspec.field(default=None, name="restrict-to-nodes")


class Allocate(NewInstance, kw_only=True, tag="allocate"):
    pass


class MultiAllocate(Struct, tag="multi-allocate"):
    instances: list[NewInstance]
    group_name: str | None = None


class AllocateSecondary(Struct, tag="allocate-secondary"):
    name: str


class Relocate(Struct, tag="relocate"):
    name: str
    required_nodes: int
    relocate_from: list[str]


class NodeEvacuate(Struct, tag="node-evacuate"):
    instances: list[str]
    evac_mode: Literal["primary-only", "secondary-only", "all"]


class ChangeGroup(Struct, tag="change-group"):
    instances: list[str]
    target_groups: list[str]


Request = Allocate | MultiAllocate | AllocateSecondary | Relocate | NodeEvacuate | ChangeGroup


class Message(NamedTuple):
    request: Request
    groups: dict[str, Group]  # by UUID
    nodes: dict[str, Node]
    instances: dict[str, PlacedInstance]
    cluster_tags: list[str]
    hypervisors: list[str]


class _File(Struct):
    request: Request
    # Entries are decoded one by one, because msgspec's errors leave out a mapping's keys.
    nodegroups: dict[str, Raw]
    nodes: dict[Name, Raw]
    instances: dict[Name, Raw]
    cluster_tags: list[str]
    enabled_hypervisors: list[str]


def parse(data: bytes) -> Message:
    try:
        file = msgspec.json.decode(data.decode("utf-8-sig"), type=_File)
    except msgspec.ValidationError as error:
        raise _bad_field("", error) from None
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise BadInput(f"expected JSON in UTF-8: {error}") from None
    message = Message(
        file.request,
        _entries(file.nodegroups, Group, "nodegroups"),
        _entries(file.nodes, Node, "nodes"),
        _entries(file.instances, PlacedInstance, "instances"),
        file.cluster_tags,
        file.enabled_hypervisors,
    )
    _check_cluster(message)
    _check_request(message)
    return message


def _entries(raw: dict[str, Raw], kind: type[_T], where: str) -> dict[str, _T]:
    decode, found = msgspec.json.Decoder(kind).decode, {}
    for name, each in raw.items():
        try:
            found[name] = decode(each)
        except (ValueError, msgspec.DecodeError) as error:
            raise _bad_field(f"{where}[{name!r}]", error) from None
    return found


def _bad_field(where: str, error: Exception) -> BadInput:
    what, _, path = str(error).partition(" - at ")
    where = (where + path.strip("`").rpartition("$")[2]).lstrip(".") or "the top level"
    return BadInput(f"{where}: {what[0].lower()}{what[1:]}")


def _check_cluster(message: Message) -> None:
    for name, node in message.nodes.items():
        where = f"nodes[{name!r}]"
        _check_known([node.group], message.groups, f"{where}.group", "node group")
        exclusive = node.ndparams.exclusive_storage
        if not exclusive and node.ndparams.spindle_count is None:
            raise BadInput(f"{where}.ndparams: object missing required field `spindle_count`")
        for field in (*_LIVE_FIGURES, *["free_spindles"] * exclusive) if node.is_live else ():
            if getattr(node, field) is None:
                raise BadInput(f"{where}.{field}: a node that is online must have this number")
    for name, instance in message.instances.items():
        nodes, where = instance.nodes, f"instances[{name!r}].nodes"
        _check_known(nodes, message.nodes, where, "node")
        wanted = 2 if instance.disk_template == "drbd" else 1
        if instance.disk_template != "mixed" and not len(nodes) == len(set(nodes)) == wanted:
            expected = "two different nodes" if wanted == 2 else "one node"
            raise BadInput(f"{where}: expected {expected} for {instance.disk_template} disks")


def _check_request(message: Message) -> None:
    request = message.request
    if isinstance(request, AllocateSecondary | Relocate):
        _check_known([request.name], message.instances, "request.name", "instance")
    if isinstance(request, Relocate):
        _check_known(request.relocate_from, message.nodes, "request.relocate_from", "node")
    if isinstance(request, NodeEvacuate | ChangeGroup):
        _check_known(request.instances, message.instances, "request.instances", "instance")
    if isinstance(request, ChangeGroup):
        _check_known(request.target_groups, message.groups, "request.target_groups", "node group")
    if isinstance(request, MultiAllocate):
        seen = set()
        for number, each in enumerate(request.instances):
            if each.name in seen:
                raise BadInput(f"request.instances[{number}].name: {each.name!r} is there twice")
            seen.add(each.name)


def _check_known(names: Iterable[str], known: Container[str], where: str, noun: str) -> None:
    for name in names:
        if name not in known:
            raise BadInput(f"{where}: the file has no {noun} {name!r}")
