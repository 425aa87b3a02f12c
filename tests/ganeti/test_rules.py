import pytest

from tests.ganeti import programs
from tests.ganeti.answers import failed, moved, refusal, result
from tests.ganeti.clusters import Cluster, new, sizes

UNCHECKED, SOFT = "--no-capacity-checks", "--ignore-soft-errors"


@pytest.mark.parametrize(
    ("node", "hypervisor", "most"),
    [
        ({"free_memory": 5000}, "xen-pvm", 4999),
        ({"reserved_memory": 1000}, "xen-pvm", 15383),
        ({"reserved_memory": 1000}, "kvm", 12287),
    ],
)
def test_free_memory_stays_above_zero(node, hypervisor, most):
    cluster = Cluster("a", hypervisor=hypervisor, **node)
    assert result(cluster.allocate("rbd", memory=most), UNCHECKED, SOFT) == ["a"]
    assert "free memory" in refusal(cluster.allocate("rbd", memory=most + 1), UNCHECKED, SOFT)


def test_running_primaries_count_even_if_the_node_reports_their_memory_free():
    cluster = Cluster("a").instance("x", "a", memory=16000)
    cluster.nodes["a"]["free_memory"] = 16384
    assert "free memory" in refusal(cluster.allocate("rbd"), UNCHECKED, SOFT)


@pytest.mark.parametrize(("given", "most"), [("0", 15383), ("8192", 8191)])
def test_the_memory_that_kvm_keeps_can_be_set(given, most):
    cluster = Cluster("a", hypervisor="kvm", reserved_memory=1000)
    options = UNCHECKED, f"--static-kvm-node-memory={given}"
    answers = [programs.ours(cluster.allocate("rbd", memory=most + n), *options) for n in (0, 1)]
    assert [each["success"] for each in answers] == [True, False]


@pytest.mark.parametrize("template", ["plain", "drbd"])
def test_free_disk_stays_above_zero(template):
    cluster = Cluster("a", "b", disk=2000)
    assert result(cluster.allocate(template, disk=1999), SOFT)
    assert "free disk" in refusal(cluster.allocate(template, disk=2000), SOFT)
    assert result(cluster.allocate("rbd", disk=2000))


def test_exclusive_storage_needs_spindles_that_are_stated_and_free():
    cluster = Cluster("a", exclusive=True, spindles=2)
    assert result(cluster.allocate("plain", spindles=2), SOFT) == ["a"]
    assert "too few free spindles" in refusal(cluster.allocate("plain", spindles=3), SOFT)
    assert "state no spindles" in refusal(cluster.allocate("plain", spindles=None), SOFT)
    cluster.node("p").node("s").instance("x", "p", "s", spindles=None)
    assert "state no spindles" in refusal(cluster.relocate("x"), SOFT)


@pytest.mark.parametrize(
    ("flag", "reason"),
    [("drained", "drained"), ("offline", "offline"), ("vm_capable", "not vm_capable")],
)
def test_a_node_that_is_out_of_use_receives_nothing(flag, reason):
    cluster = Cluster("a").node("b", **{flag: flag != "vm_capable"}).instance("x", "a")
    assert f"b ({reason})" in refusal(cluster.relocate("x"), SOFT)
    assert refusal(cluster.allocate("drbd"), SOFT, UNCHECKED)


def test_migration_tags_bind_unless_the_cluster_allows_the_pair():
    cluster = Cluster(tags=["htools:migration:hv"]).node("old", tags=["hv:1"])
    cluster.node("new", tags=["hv:2"]).instance("x", "old").instance("y", "new")
    cluster.instance("z", "old", "new")
    assert "lacks a migration tag of old" in refusal(cluster.relocate("x"), SOFT)
    assert "migration tag" in failed(cluster.evacuate("primary-only", "z"), SOFT)["z"]
    cluster.tags.append("htools:allowmigration:hv:1::hv:2")
    assert result(cluster.relocate("x")) == ["new"]
    assert refusal(cluster.relocate("y"))


def test_drbd_prefers_a_pair_between_which_it_can_migrate():
    cluster = Cluster("a", "b", tags=["htools:migration:hv"])
    cluster.node("large", memory=2**16, tags=["hv:1"])
    assert "large" not in result(cluster.allocate())[:1]


def _no_room_for_failover():
    cluster = Cluster("old", "peer").node("target", memory=5000)
    cluster.nodes["peer"]["drained"] = True
    return cluster.instance("y", "peer", "target", memory=4000).instance("x", "old")


def _no_vcpus():
    return Cluster("old").node("target", cpus=1, reserved_cpus=1).instance("x", "old", vcpus=4)


def _no_spindles():
    cluster = Cluster("p", "old").node("target", spindles=1)
    return cluster.instance("x", "p", "old", spindle_use=33)


def _same_service():
    cluster = Cluster("old", "target", tags=["htools:iextags:service"])
    return cluster.instance("x", "old", tags=["service:a"]).instance(
        "y", "target", tags=["service:a"]
    )


def _stopped_instances():
    cluster = Cluster("old", "target").instance("x", "old")
    return cluster.instance("y", "target", memory=16000, state="down")


SOFT_RULES = {
    "DRBD N+1": _no_room_for_failover,
    "vcpu-ratio": _no_vcpus,
    "spindle-ratio": _no_spindles,
    "exclusion tag 'service:a'": _same_service,
    "once stopped instances start": _stopped_instances,
}


@pytest.mark.parametrize("rule", SOFT_RULES)
def test_a_soft_rule_binds_unless_it_is_waived(rule):
    cluster = SOFT_RULES[rule]()
    assert rule in refusal(cluster.relocate("x"))
    assert result(cluster.relocate("x"), SOFT) == ["target"]
    for flag in "drained", "offline":
        cluster = SOFT_RULES[rule]()
        cluster.nodes["old"][flag] = True
        assert result(cluster.relocate("x")) == ["target"]


def test_a_waived_rule_is_still_kept_where_it_can_be():
    cluster = _same_service().node("small", memory=2048)
    assert result(cluster.relocate("x"), SOFT) == ["small"]


def test_the_vcpu_ratio_may_be_reached_and_offline_instances_do_not_count():
    cluster = Cluster("a", cpus=10).group("default", vcpu_ratio=2.3)
    cluster.instance("x", "a", vcpus=8, state="offline")
    assert result(cluster.allocate("rbd", vcpus=23), UNCHECKED) == ["a"]
    assert "vcpu-ratio" in refusal(cluster.allocate("rbd", vcpus=24), UNCHECKED)


def test_n_plus_1_counts_each_peer_by_itself():
    cluster = Cluster("p", "q", "old", memory=5000).node("target", memory=5000)
    cluster.instance("y", "q", "target", memory=4000).instance("x", "p", "old", memory=4000)
    assert result(cluster.relocate("x")) == ["target"]
    cluster = Cluster("p", "old").node("target", memory=5000)
    cluster.instance("y", "p", "target", memory=4000).instance("x", "p", "old", memory=1000)
    assert "DRBD N+1" in refusal(cluster.relocate("x"))


def test_a_node_that_fails_n_plus_1_may_get_worse_but_comes_last():
    cluster = Cluster("p", "old").node("failing", memory=8000)
    cluster.instance("y", "p", "failing", memory=9000).instance("x", "p", "old")
    assert result(cluster.relocate("x")) == ["failing"]
    assert result(cluster.node("small", memory=1100).relocate("x")) == ["small"]


def test_a_stopped_instance_moves_to_a_node_that_could_not_run_it_only_if_waived():
    cluster = Cluster("old").node("a", memory=100).instance("x", "old", state="down")
    assert refusal(cluster.relocate("x"))
    assert result(cluster.relocate("x"), SOFT) == ["a"]


@pytest.mark.parametrize("template", ["rbd", "plain"])
def test_every_node_must_have_somewhere_to_restart_its_instances(template):
    cluster = Cluster("a", "b", memory=8000).instance("x", "a", template=template, memory=4000)
    assert result(cluster.allocate(template, memory=3999))
    assert "shared-storage N+1" in refusal(cluster.allocate(template, memory=4000), SOFT)
    assert result(cluster.allocate(template, memory=4000), UNCHECKED) == ["b"]


def test_a_plain_instance_needs_disk_to_restart():
    cluster = Cluster("a").node("b", disk=100)
    assert "shared-storage N+1" in refusal(cluster.allocate("plain"))


def test_restarts_are_searched_for_where_greed_finds_none():
    cluster = Cluster("a", "b", memory=6001).node("full", memory=13001).node("c", memory=1000)
    for number, memory in enumerate([3000, 3000, 2000, 2000, 2000]):
        cluster.instance(f"x{number}", "full", memory=memory)
    assert result(cluster.allocate("rbd", memory=500)) in (["c"], ["full"])


def test_one_failing_node_blocks_every_allocation_but_those_to_another_named_group():
    cluster = Cluster("a", "b").group("other").node("alone", "other").instance("x", "alone")
    assert "instances of alone could not all restart" in refusal(cluster.allocate())
    assert result(cluster.allocate(group_name="default"))
    assert result(cluster.allocate(), UNCHECKED)


def test_shared_storage_n_plus_1_binds_a_new_group_but_no_evacuation():
    cluster = Cluster("a", "b").group("other").node("alone", "other").instance("x", "a")
    cluster.instance("y", "b", memory=15000)
    assert "shared-storage N+1" in failed(cluster.change_group("x"))["x"]
    assert moved(cluster.change_group("x"), UNCHECKED) == {"x": ["alone"]}
    assert moved(cluster.evacuate("all", "x")) == {"x": ["b"]}


@pytest.mark.parametrize(
    ("field", "size"),
    [
        ("memory-size", {"memory": 2049}),
        ("cpu-count", {"vcpus": 3}),
        ("disk-size", {"disk": 127}),
        ("spindle-use", {"spindle_use": 3}),
        ("disk-count", {"disks": [{"size": 1024}] * 3}),
    ],
)
def test_an_instance_must_fit_one_range_of_the_policy(field, size):
    most = {"memory-size": 2048, "cpu-count": 2, "spindle-use": 2, "disk-count": 2}
    cluster = Cluster("a", "b").group("default", minmax=[sizes(most=most)])
    assert f"policy does not allow {field}" in refusal(cluster.allocate(**size), SOFT)
    cluster.group("default", minmax=[sizes(most=most), sizes({"disk-size": 1})])
    assert result(cluster.allocate(**size))


def test_the_policy_binds_a_new_group_but_no_evacuation():
    cluster = Cluster("a", "b").group("default", disk_templates=["plain"]).instance("x", "a")
    cluster.group("other", disk_templates=["plain"]).node("c", "other").node("d", "other")
    assert "does not allow rbd disks" in failed(cluster.change_group("x"))["x"]
    assert moved(cluster.evacuate("all", "x")) == {"x": ["b"]}


def _two_groups(**other):
    cluster = Cluster("a", "b").group("other", **other)
    return cluster.node("c", "other", memory=2**16).node("d", "other", memory=2**16)


def test_a_group_that_allows_the_number_of_nics_comes_first():
    cluster = _two_groups(minmax=[sizes({"nic-count": 2})])
    assert result(cluster.allocate("rbd")) == ["a"]
    assert result(cluster.allocate("rbd", memory=20000)) == ["c"]


def test_the_group_must_have_every_network():
    cluster = _two_groups(networks=["one"]).group("default", networks=["one", "two"])
    assert result(cluster.allocate("rbd", nics=[{"network": "one"}, {"network": "two"}])) == ["a"]
    assert "network 'three'" in refusal(cluster.allocate("rbd", nics=[{"network": "three"}]))


def test_a_last_resort_is_used_last_and_an_unallocable_group_only_by_name():
    cluster = _two_groups(alloc_policy="last_resort")
    assert result(cluster.allocate("rbd")) == ["a"]
    assert result(cluster.allocate("rbd", memory=20000)) == ["c"]
    cluster = _two_groups(alloc_policy="unallocable")
    assert "the group other (unallocable)" in refusal(cluster.allocate("rbd", memory=20000))
    assert result(cluster.allocate("rbd", group_name="other")) == ["c"]
    assert "no node group 'typo'" in refusal(cluster.allocate("rbd", group_name="typo"))


def test_the_option_replaces_the_restriction_of_the_request():
    cluster, option = Cluster(*"abcd"), "--restrict-allocation-to=a,d"
    message = cluster.allocate(**{"restrict-to-nodes": ["b", "c"]})
    assert sorted(result(message)) == ["b", "c"]
    assert sorted(programs.ours(message, option)["result"]) == ["a", "d"]
    assert "restricted to" in refusal(cluster.allocate(**{"restrict-to-nodes": []}))
    ((_, nodes),), _ = result(cluster.ask("multi-allocate", instances=[new()]), option)
    assert sorted(nodes) == ["a", "d"]


def _racks():
    cluster = Cluster(tags=["htools:nlocation:rack", "htools:desiredlocation:rack"])
    cluster.node("a", memory=2**16, tags=["rack:1"]).node("b", memory=2**15, tags=["rack:1"])
    return cluster.node("c", tags=["rack:2"])


def test_the_nodes_of_a_pair_are_in_different_locations():
    assert result(_racks().allocate()) == ["a", "c"]


def test_an_instance_goes_to_the_location_that_it_desires():
    assert result(_racks().allocate("rbd", tags=["rack:2"])) == ["c"]


def test_instances_of_one_service_go_to_different_locations():
    cluster = _racks().instance("x", "a", tags=["service:web"])
    cluster.tags.append("htools:iextags:service")
    assert result(cluster.allocate("rbd", tags=["service:web"])) == ["c"]


def test_dedicated_nodes_are_kept_whole_for_large_instances():
    ranges = [sizes({"disk-size": size}, {"disk-size": size}) for size in (1000, 2000, 4000)]
    cluster = Cluster("empty", "half", "quarter", exclusive=True, disk=4001)
    cluster.group("default", minmax=ranges).instance("x", "half", template="plain", disk=2000)
    cluster.instance("y", "quarter", template="plain", disk=1000)
    assert result(cluster.allocate("plain", disk=1000)) == ["quarter"]
    assert result(cluster.allocate("plain", disk=2000)) == ["half"]
