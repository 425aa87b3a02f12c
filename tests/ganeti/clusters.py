"""Builds the messages that Ganeti's master would send, by hand or from a seed."""

import random

TEMPLATES = ["drbd", "plain", "file", "rbd", "ext", "sharedfile", "gluster", "blockdev", "diskless"]
SPEC = ("memory-size", "cpu-count", "disk-count", "disk-size", "spindle-use", "nic-count")
LIVE = (
    *("total_memory", "reserved_memory", "free_memory", "total_disk", "free_disk"),
    *("total_cpus", "reserved_cpus", "total_spindles", "free_spindles"),
)


def sizes(least=None, most=None):
    """One range of a policy. With a minimum of nothing, hail counts until memory runs out."""
    return {
        "min": dict.fromkeys(SPEC, 1) | {"memory-size": 128, "disk-size": 128} | (least or {}),
        "max": dict.fromkeys(SPEC, 2**20) | (most or {}),
    }


def spec(template="drbd", memory=1024, disk=1024, vcpus=1, spindles=1, **more):
    disks = [] if template == "diskless" else [{"size": disk, "mode": "rw", "spindles": spindles}]
    return {
        "disk_template": template,
        "memory": memory,
        "vcpus": vcpus,
        "disks": disks,
        "disk_space_total": disk * len(disks),
        "spindle_use": 1,
        "nics": [{"mac": "aa:00:00:00:00:01", "ip": None, "mode": "bridged", "link": "br0"}],
        "tags": [],
        "os": "debootstrap",
        "hypervisor": "kvm",
    } | more


def new(name="new", template="drbd", **more):
    nodes = 2 if template == "drbd" else 1
    return {"name": name, "required_nodes": nodes, "group_name": None} | spec(template, **more)


class Cluster:
    """Adding an instance lowers the figures of its nodes, as the master would report them."""

    def __init__(self, *nodes, tags=(), hypervisor="xen-pvm", **node):
        self.tags, self.hypervisor = list(tags), hypervisor
        self.groups, self.nodes, self.instances = {}, {}, {}
        self.group("default")
        for name in nodes:
            self.node(name, **node)

    def group(self, name, alloc_policy="preferred", networks=(), **policy):
        self.groups[f"uuid-{name}"] = {
            "name": name,
            "alloc_policy": alloc_policy,
            "networks": list(networks),
            "tags": [],
            "ipolicy": {
                "minmax": [sizes()],
                "std": dict.fromkeys(SPEC, 1),
                "disk-templates": TEMPLATES,
                "vcpu-ratio": 4.0,
                "spindle-ratio": 32.0,
            }
            | {key.replace("_", "-"): value for key, value in policy.items()},
        }
        return self

    def node(self, name, group="default", memory=16384, disk=102400, cpus=8, spindles=8, **more):
        exclusive = more.pop("exclusive", False)
        self.nodes[name] = {
            "group": f"uuid-{group}",
            "offline": False,
            "drained": False,
            "vm_capable": True,
            "tags": [],
            "ndparams": {"exclusive_storage": exclusive, "spindle_count": spindles},
            **dict(
                zip(LIVE, (memory, 0, memory, disk, disk, cpus, 0, *[spindles] * 2), strict=True)
            ),
        } | more
        return self

    def instance(self, name, *nodes, template=None, state="up", **more):
        template = template or ("drbd" if len(nodes) == 2 else "rbd")
        found = spec(template, **more) | {"nodes": list(nodes), "admin_state": state}
        self.instances[name] = found
        self.nodes[nodes[0]]["free_memory"] -= found["memory"] * (state == "up")
        for node in map(self.nodes.get, nodes if template in ("drbd", "plain") else ()):
            node["free_disk"] -= found["disk_space_total"]
            if node["ndparams"]["exclusive_storage"]:
                node["free_spindles"] -= found["disks"][0]["spindles"] or 0
        return self

    def ask(self, kind, **request):
        def reported(node):
            live = node["vm_capable"] and not node["offline"]
            return {key: value for key, value in node.items() if live or key not in LIVE}

        return {
            "version": 2,
            "cluster_name": "cluster",
            "cluster_tags": self.tags,
            "enabled_hypervisors": [self.hypervisor],
            "nodegroups": self.groups,
            "nodes": {name: reported(node) for name, node in self.nodes.items()},
            "instances": self.instances,
            "request": {"type": kind, **request},
        }

    def allocate(self, template="drbd", **more):
        return self.ask("allocate", **new("new", template, **more))

    def relocate(self, name):
        leaves = self.instances[name]["nodes"][-1:]
        return self.ask("relocate", name=name, required_nodes=1, relocate_from=leaves)

    def evacuate(self, mode, *names):
        return self.ask("node-evacuate", evac_mode=mode, instances=list(names))

    def change_group(self, *names, to=()):
        targets = [f"uuid-{each}" for each in to]
        return self.ask("change-group", instances=list(names), target_groups=targets)


KINDS = (
    *("allocate", "multi-allocate", "allocate-secondary", "relocate"),
    *("primary-only", "secondary-only", "all", "change-group"),
)


def random_case(seed):
    """A message and its options. The kinds of request take turns."""
    rng, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    templates = rng.choice([["drbd"], ["drbd"], ["rbd"], ["drbd", "rbd", "plain"]])
    cluster = _random_nodes(rng, groups=rng.choice([2, 3] if kind == "change-group" else [1, 1, 2]))
    # A cluster that fails N+1 refuses every allocation, which compares nothing.
    moves = kind in ("relocate", "primary-only", "secondary-only", "all")
    fullness = rng.uniform(0.3, 1.0) if moves else rng.uniform(0.1, 0.55)
    needed = {"allocate-secondary": "plain", "secondary-only": "drbd"}.get(kind, templates[0])
    _add(rng, cluster, "vm0", needed, "node0", 1.0)
    for number in range(1, 6 * len(cluster.nodes)):
        primary = rng.choice(list(cluster.nodes))
        _add(rng, cluster, f"vm{number}", rng.choice(templates), primary, fullness)
    for node in cluster.nodes.values():
        node["drained"] = rng.random() < 0.08
        node["offline"] = rng.random() < (0.05 if moves else 0.01)
    options = ["--ignore-soft-errors"] * (rng.random() < 0.15)
    options += ["--no-capacity-checks"] * (rng.random() < 0.3)
    return _random_request(rng, cluster, kind, templates), options


def _random_nodes(rng, groups):
    tags = ["htools:iextags:service", "htools:migration:cpu", "htools:nlocation:rack"]
    tags = [tag for tag in tags if rng.random() < 0.3]
    tags += ["htools:allowmigration:cpu:old::cpu:new"] * (rng.random() < 0.5)
    cluster = Cluster(tags=tags, hypervisor=rng.choice(["kvm", "xen-pvm"]))
    for group in ["default", "second", "third"][:groups]:
        cluster.group(
            group,
            rng.choice(["preferred"] * 6 + ["last_resort"] * 3 + ["unallocable"]),
            networks=["net"] * (rng.random() < 0.8),
            minmax=[sizes(most={"memory-size": rng.choice([6144, 65536, 65536, 65536])})],
            vcpu_ratio=rng.choice([1.5, 2.3, 4.0]),
            spindle_ratio=rng.choice([1.5, 32.0, 32.0]),
        )
        exclusive = rng.random() < 0.12
        for _ in range(rng.randint(3, 7 - groups)):
            cluster.node(
                f"node{len(cluster.nodes)}",
                group,
                memory=rng.choice([24, 32, 48]) * 1024,
                disk=rng.choice([200, 400]) * 1024,
                cpus=rng.choice([8, 10, 16]),
                spindles=rng.choice([8, 12]),
                exclusive=exclusive,
                reserved_cpus=rng.choice([0, 1]),
                tags=[rng.choice(["cpu:old", "cpu:new", "cpu:new"]), f"rack:{rng.randrange(3)}"],
            )
    return cluster


def _random_size(rng):
    return {
        "memory": rng.choice([1, 2, 3, 4, 6, 8]) * 1024,
        "disk": rng.choice([5, 10, 20, 50]) * 1024,
        "vcpus": rng.choice([1, 2, 4]),
        "tags": [f"service:{rng.randrange(3)}"] * (rng.random() < 0.25),
    }


def _add(rng, cluster, name, template, primary, fullness):
    size, nodes = _random_size(rng), cluster.nodes
    others = [n for n in nodes if n != primary and nodes[n]["group"] == nodes[primary]["group"]]
    chosen = [primary, rng.choice(others)] if template == "drbd" else [primary]
    fits = nodes[primary]["free_memory"] - size["memory"] > (
        (1 - fullness) * nodes[primary]["total_memory"]
    )
    if fits and all(
        nodes[n]["free_disk"] > size["disk"] and nodes[n]["free_spindles"] for n in chosen
    ):
        state = rng.choice(["up"] * 12 + ["down", "down", "offline"])
        cluster.instance(name, *chosen, template=template, state=state, **size)


def _random_request(rng, cluster, kind, templates):
    def new_instance(name):
        nics = [{"network": "net"}] if rng.random() < 0.1 else [{}]
        return new(name, rng.choice(templates), nics=nics, **_random_size(rng))

    instances = cluster.instances
    if kind == "allocate":
        request = new_instance("new") | {"memory": rng.choice([2, 4, 8, 12, 16, 20]) * 1024}
        if rng.random() < 0.2:
            request["group_name"] = rng.choice(list(cluster.groups.values()))["name"]
        if rng.random() < 0.2:
            request["restrict-to-nodes"] = rng.sample(list(cluster.nodes), 3)
        return cluster.ask(kind, **request)
    if kind == "multi-allocate":
        count = rng.randint(2, 12)
        return cluster.ask(kind, instances=[new_instance(f"new{n}") for n in range(count)])
    if kind == "allocate-secondary":
        return cluster.ask(kind, name="vm0")
    if kind == "relocate":
        movable = [name for name, each in instances.items() if each["disk_template"] != "plain"]
        return cluster.relocate(rng.choice(movable))
    if kind == "change-group":
        group = {n for n, node in cluster.nodes.items() if node["group"] == "uuid-default"}
        inside = [name for name, each in instances.items() if each["nodes"][0] in group]
        names = rng.sample(inside, rng.randint(1, min(8, len(inside))))
        return cluster.change_group(*names, to=["second"] * (rng.random() < 0.3))
    role = {"primary-only": slice(1), "secondary-only": slice(1, 2), "all": slice(2)}[kind]
    leaving = {instances["vm0"]["nodes"][role][0]}
    leaving |= {rng.choice(list(cluster.nodes))} if rng.random() < 0.25 else set()
    if rng.random() < 0.4:
        cluster.nodes[min(leaving)][rng.choice(["drained", "drained", "offline"])] = True
    names = [name for name, each in instances.items() if leaving & {*each["nodes"][role]}]
    if kind == "all":
        names = [name for name in names if instances[name]["nodes"][0] in leaving][:3] or names[:1]
    return cluster.evacuate(kind, *names)
