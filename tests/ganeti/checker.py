"""Replays an answer step by step against Ganeti's rules. It shares no code with the allocator.

Every figure is counted afresh from the message and from where the instances now are.
"""

import collections
import random

LOCAL = ("drbd", "plain")
SHARED = ("rbd", "ext", "sharedfile", "gluster", "blockdev", "diskless")


class Broken(AssertionError):
    pass


class MasterRefuses(Broken):
    pass


def require(holds, rule, error=Broken):
    if not holds:
        raise error(rule)


def check(message, answer, options=(), orders=3):
    """Raise `Broken`, or return how many instances were placed or moved."""
    if not answer["success"]:
        require(answer["result"] == [] and answer["info"], "a refusal has a reason and no result")
        return 0
    kind, result = message["request"]["type"], answer["result"]
    if kind not in ("node-evacuate", "change-group"):
        return Replay(message, options).place(result)
    moved, failed, jobs = result
    asked = sorted(set(message["request"]["instances"]))
    require(sorted(row[0] for row in moved + failed) == asked, "the rows cover the request")
    require(all(reason for _, reason in failed), "each failure has a reason")
    Replay(message, options).run(moved, jobs, [(n, op) for n, j in enumerate(jobs) for op in j])
    # Jobs run at the same time unless `depends` orders them, and the hard rules must still hold.
    for seed in range(orders if len(jobs) > 1 else 0):
        loose = Replay(message, [*options, "--ignore-soft-errors", "--no-capacity-checks"])
        loose.run(moved, jobs, _interleaved(jobs, random.Random(seed)))
    return len(moved)


def accepted(message, answer):
    """How many instances an answer places or moves, leaving out those that the master refuses."""
    kind, result = message["request"]["type"], answer["result"]
    if not answer["success"]:
        return 0
    if kind in ("node-evacuate", "change-group"):
        replay = Replay(message, ())
        return sum(replay.master_accepts(job) for job in result[2])
    rows = [nodes for _, nodes in result[0]] if kind == "multi-allocate" else [result]
    rows = [[nodes] if isinstance(nodes, str) else nodes for nodes in rows]
    return sum(not any(_is_closed(message["nodes"][n]) for n in nodes) for nodes in rows)


def _is_closed(node):
    return node["offline"] or node["drained"] or not node["vm_capable"]


def _interleaved(jobs, rng):
    left = {number: list(job) for number, job in enumerate(jobs)}
    while left:
        waits = {n: [n + back for back, _ in jobs[n][0].get("depends", ())] for n in left}
        number = rng.choice([n for n in left if not any(each in left for each in waits[n])])
        yield number, left[number].pop(0)
        if not left[number]:
            del left[number]


class Replay:
    def __init__(self, message, options):
        self.message, self.request, self.options = message, message["request"], options
        self.nodes, self.specs = message["nodes"], dict(message["instances"])
        self.first = {name: tuple(each["nodes"]) for name, each in self.specs.items()}
        self.where = dict(self.first)
        self.failed_at_first = {node for node in self.nodes if not self.keeps_n_plus_1(node)}

    def place(self, result):
        request, kind = self.request, self.request["type"]
        if kind == "relocate":
            name, (node,) = request["name"], result
            require(node not in self.where[name], "a relocation goes to a new node")
            require(self.group(node) is self.group(self.where[name][0]), "it stays in its group")
            self.step(name, (*self.where[name][:-1], node))
            return 1
        if kind == "allocate-secondary":
            name, (primary,) = request["name"], self.where[request["name"]]
            self.specs[name] = self.specs[name] | {"disk_template": "drbd"}
            self.step(name, (primary, result))
            require(self.group(result) is self.group(primary), "both nodes are in one group")
            self.check_policy(name)
            self.check_capacity(self.nodes)
            return 1
        asked = {each["name"]: each for each in request.get("instances", [request])}
        rows, failed = result if kind == "multi-allocate" else ([[request["name"], result]], [])
        require(sorted([*dict(rows), *failed]) == sorted(asked), "the rows cover the request")
        for name, nodes in rows:
            self.create(name, asked[name], tuple(nodes))
        return len(rows)

    def create(self, name, spec, nodes):
        self.specs[name], self.where[name], group = spec, (), self.group(nodes[0])
        require(len(set(nodes)) == len(nodes) == spec["required_nodes"], "the number of nodes")
        require(all(self.group(n) is group for n in nodes), "both nodes are in one group")
        if named := spec.get("group_name"):
            require(group["name"] == named, "the group that was named")
        else:
            require(group["alloc_policy"] != "unallocable", "an unallocable group")
        require(set(nodes) <= set(spec.get("restrict-to-nodes", nodes)), "restrict-to-nodes")
        for count in range(len(nodes)):
            self.step(name, nodes[: count + 1])
        self.check_policy(name)
        usable = [
            node
            for node in self.nodes
            if (
                self.group(node) is group
                if named
                else self.group(node)["alloc_policy"] != "unallocable"
            )
        ]
        # hail does not check capacity where every node has exclusive storage.
        if not all(map(self.is_exclusive, usable)):
            self.check_capacity(usable if named else self.nodes)

    def run(self, moved, jobs, opcodes):
        left = collections.Counter({number: len(job) for number, job in enumerate(jobs)})
        for number, opcode in opcodes:
            name = opcode["instance_name"]
            self.step(name, self.after(opcode))
            left[number] -= 1
            if not left[number] and self.request["type"] == "change-group":
                group = self.group(self.where[name][0])
                self.check_policy(name)
                self.check_capacity([node for node in self.nodes if self.group(node) is group])
        rows = {name: (group, tuple(nodes)) for name, group, nodes in moved}
        for name, nodes in self.where.items():
            if name in rows:
                require(rows[name] == (self.group(nodes[0])["name"], nodes), "a row tells the end")
                self.check_destination(self.first[name], nodes)
            else:
                require(nodes == self.first[name], "only the moved instances move")

    def check_destination(self, old, now):
        group, mode = self.group(now[0]), self.request.get("evac_mode")
        require(all(self.group(n) is group for n in now[: 1 if mode else 2]), "one group")
        if mode is None:
            allowed = self.request["target_groups"] or self.message["nodegroups"]
            require(self.nodes[now[0]]["group"] in allowed, "a target group")
            require(group is not self.group(old[0]), "it leaves its group")
            require(group["alloc_policy"] != "unallocable", "an unallocable group")
            return
        require(
            all(self.group(n) is self.group(old[0]) for n in {*now} - {*old}),
            "it stays in its group",
        )
        if mode == "primary-only":
            require(now == old[::-1] if len(old) == 2 else now != old, "the primary changes")
        elif mode == "secondary-only":
            require(now[0] == old[0] and now[1] != old[1], "only the secondary changes")
        else:
            require(set(now).isdisjoint(old), "all nodes change")

    def master_accepts(self, job):
        try:
            for opcode in job:
                name, after = opcode["instance_name"], self.after(opcode)
                self.check_master(self.where[name], after)
                self.where[name] = after
        except MasterRefuses:
            return False
        return True

    def after(self, opcode):
        name = opcode["instance_name"]
        nodes, template = self.where[name], self.specs[name]["disk_template"]
        if opcode["OP_ID"] == "OP_INSTANCE_REPLACE_DISKS":
            require(template == "drbd" and opcode["remote_node"] not in nodes, "a new secondary")
            require(opcode["mode"] == "replace_new_secondary", "the mode of a replacement")
            return nodes[0], opcode["remote_node"]
        require(opcode["OP_ID"] == "OP_INSTANCE_MIGRATE" and opcode["allow_failover"], "the opcode")
        if template == "drbd":
            require(opcode.get("target_node") is None, "DRBD migrates to its secondary")
            return nodes[::-1]
        require(template in SHARED, "these disks cannot move")
        return (opcode["target_node"],)

    def check_master(self, before, after):
        migrates = before[:1] != after[:1]
        require(not _is_closed(self.nodes[after[not migrates]]), "a closed node", MasterRefuses)
        require(not self.nodes[after[0]]["offline"], "an offline primary", MasterRefuses)

    def step(self, name, after):
        before, spec = self.where[name], self.specs[name]
        self.check_master(before, after)
        migrates = before[:1] != after[:1]
        node, left = after[not migrates], before[:1] if migrates else before[1:]
        kept = {n for n in after if self.keeps_n_plus_1(n)} - self.failed_at_first
        self.where[name] = after

        gets_disks = spec["disk_template"] in LOCAL and node not in before
        if migrates:
            require(self.free_memory(node) > 0, "free memory")
            require(not before or self.may_migrate(before[0], node), "migration tags")
        if gets_disks:
            require(self.free_disk(node) > 0, "free disk")
        if gets_disks and self.is_exclusive(node):
            require(all(disk.get("spindles") is not None for disk in spec["disks"]), "spindles")
            require(self.free_spindles(node) >= 0, "spindles")
        if "--ignore-soft-errors" in self.options or any(_is_closed(self.nodes[n]) for n in left):
            return
        policy, figures = self.group(node)["ipolicy"], self.nodes[node]
        require(all(map(self.keeps_n_plus_1, kept)), "DRBD N+1")
        if gets_disks and not self.is_exclusive(node):
            use = sum(each["spindle_use"] for each in self.with_disks(node, self.where))
            most = policy["spindle-ratio"] * figures["ndparams"]["spindle_count"]
            require(use <= most, "spindle-ratio")
        if migrates:
            here = self.primaries(node, self.where)
            vcpus = sum(each["vcpus"] for each in here if each.get("admin_state") != "offline")
            ratio = (vcpus + figures["reserved_cpus"]) / figures["total_cpus"]
            counts = spec.get("admin_state") != "offline"
            require(ratio <= policy["vcpu-ratio"] or not counts, "vcpu-ratio")
            for tag in spec["tags"]:
                if any(tag.startswith(each) for each in self.cluster_tags("iextags")):
                    require(sum(tag in each["tags"] for each in here) == 1, "exclusion tags")

    def check_policy(self, name):
        spec, primary = self.specs[name], self.where[name][0]
        group, exclusive = self.group(primary), self.is_exclusive(primary)
        networks = {nic.get("network") for nic in spec["nics"]} - {None}
        require(networks <= set(group["networks"]), "networks")
        require(spec["disk_template"] in group["ipolicy"]["disk-templates"], "the policy")
        values = [("disk-size", disk["size"]) for disk in spec["disks"]]
        values += [("disk-count", len(values))] * bool(values)
        values += [("memory-size", spec["memory"]), ("cpu-count", spec["vcpus"])]
        values += [("spindle-use", _spindles(spec) if exclusive else spec["spindle_use"])]
        ranges = group["ipolicy"]["minmax"]
        fits = (all(r["min"][k] <= value <= r["max"][k] for k, value in values) for r in ranges)
        require(any(fits), "the policy")

    def check_capacity(self, nodes):
        if "--no-capacity-checks" not in self.options:
            require(all(map(self.survives_loss_of, nodes)), "shared-storage N+1")

    def survives_loss_of(self, lost):
        others = [n for n in self.nodes if n != lost and self.group(n) is self.group(lost)]
        free = {
            n: [self.free_memory(n), self.free_disk(n), self.free_spindles(n)] for n in self.nodes
        }
        names = [name for name, nodes in self.where.items() if nodes[:1] == (lost,)]
        names.sort(key=lambda name: (-len(self.where[name]), -self.specs[name]["memory"]))

        def restart(names):
            if not names:
                return True
            spec, secondary = self.specs[names[0]], self.where[names[0]][1:]
            for node in secondary or others:
                copies = spec["disk_template"] == "plain"
                spindles = _spindles(spec) * copies * self.is_exclusive(node)
                needs, had = (
                    [_running(spec), spec["disk_space_total"] * copies, spindles],
                    free[node],
                )
                free[node] = memory, disk, spindles = [
                    a - b for a, b in zip(had, needs, strict=True)
                ]
                fits = memory > 0 and (not copies or (disk > 0 and spindles >= 0))
                if fits and restart(names[1:]):
                    return True
                free[node] = had
            return False

        return restart(names)

    def group(self, node):
        return self.message["nodegroups"][self.nodes[node]["group"]]

    def is_exclusive(self, node):
        return self.nodes[node]["ndparams"]["exclusive_storage"]

    def cluster_tags(self, kind):
        parts = (tag.split(":", 2) for tag in self.message["cluster_tags"])
        return [each[2] for each in parts if each[:2] == ["htools", kind]]

    def may_migrate(self, source, target):
        has = self.nodes[target]["tags"]
        return all(
            tag in has or any(f"{tag}::{t}" in self.cluster_tags("allowmigration") for t in has)
            for tag in self.nodes[source]["tags"]
            if tag.split(":")[0] in self.cluster_tags("migration")
        )

    def primaries(self, node, where):
        return [self.specs[name] for name, nodes in where.items() if nodes[:1] == (node,)]

    def with_disks(self, node, where):
        here = (self.specs[name] for name, nodes in where.items() if node in nodes)
        return [each for each in here if each["disk_template"] in LOCAL]

    def free_memory(self, node):
        figures = self.nodes[node]
        if "total_memory" not in figures:
            return 0
        then, now = (sum(map(_running, self.primaries(node, w))) for w in (self.first, self.where))
        is_kvm = self.message["enabled_hypervisors"][0] == "kvm"
        reserved = 4096 if is_kvm else figures["reserved_memory"]
        return min(figures["free_memory"] + then, figures["total_memory"] - reserved) - now

    def free_disk(self, node):
        return self.left_of(node, "free_disk", lambda spec: spec["disk_space_total"])

    def free_spindles(self, node):
        return self.left_of(node, "free_spindles", _spindles) if self.is_exclusive(node) else 0

    def left_of(self, node, figure, size):
        then, now = (sum(map(size, self.with_disks(node, w))) for w in (self.first, self.where))
        return self.nodes[node].get(figure, 0) + then - now

    def keeps_n_plus_1(self, node):
        by_peer = collections.Counter()
        for name, nodes in self.where.items():
            if nodes[1:] == (node,) and self.specs[name].get("admin_state") != "offline":
                by_peer[nodes[0]] += self.specs[name]["memory"]
        return self.free_memory(node) > max(by_peer.values(), default=0)


def _running(spec):
    return spec["memory"] * (spec.get("admin_state", "up") == "up")


def _spindles(spec):
    return sum(disk.get("spindles") or 0 for disk in spec["disks"])
