"""What the API's writes become in the ledger."""

import itertools

import pytest

from reserver.model import limits
from tests.placement.inprocess import uuid_of
from tests.world import flat, vcpu


def test_a_consumer_is_an_instance_and_each_write_a_committed_reservation(cloud, world):
    cloud.claim("one", "a")
    cloud.claim("one", {"b": {"VCPU": 2}})
    instance = world.admin.instance_show(uuid_of("one"))
    assert (instance.state, instance.host, instance.project) == ("running", "b", "p")
    written = [(each.kind, each.state, each.history[-1].detail) for each in world.admin.list()]
    assert written == [
        ("allocation", "committed", "allocated on a"),
        ("reallocation", "committed", "allocated on b"),
    ]


def test_a_claim_never_expires_and_no_quota_touches_it(cloud, world):
    world.admin.quota_set("p", {"VCPU": 1})
    assert cloud.claim("one", {"a": {"VCPU": 3}}).status == 204
    world.ms += 100 * world.timeouts.archive_ms
    world.run(5)
    assert (cloud.usages("a"), cloud.findings(), world.sent) == ({"VCPU": 3}, [], [])


def test_the_api_neither_shows_nor_takes_our_own_hosts_and_instances(cloud, world):
    world.add_hosts([{**flat(4)[0], "name": "own"}])
    (instance,) = world.client.boot(vcpu()).instances
    listed = cloud.must("GET", "/resource_providers")["resource_providers"]
    assert (instance.host, sorted(each["name"] for each in listed)) == ("own", ["a", "b", "c"])
    assert "Conflicting resource provider name: own" in cloud.place("a", "own").detail
    body = cloud.consumer("one") | {"allocations": {uuid_of("a"): {"resources": {"VCPU": 1}}}}
    assert cloud.call("PUT", f"/allocations/{instance.id}", body).status == 409
    assert cloud.call("DELETE", f"/allocations/{instance.id}").status == 404


def test_claims_follow_a_subtree_to_another_host_even_if_it_is_overfull(cloud, world):
    cloud.provider("a_numa0", "a")
    cloud.provider("a_numa0_gpu", "a_numa0", VGPU=2)
    cloud.claim("one", {"a": {"VCPU": 1}, "a_numa0_gpu": {"VGPU": 2}})
    cloud.put("a_numa0_gpu", "inventories", {"VGPU": {"total": 1}})
    before = cloud.consumer("one")
    for parent, path in (("b", "b/a_numa0/gpu"), (None, "a_numa0/gpu"), ("a", "a/numa0/gpu")):
        assert cloud.place("a_numa0", parent=parent).status == 200
        assert (cloud.consumer("one"), cloud.usages("a_numa0_gpu")) == (before, {"VGPU": 2})
        assert cloud.findings() == ["over-ceiling"]
        host = world.admin.host_show(path.partition("/")[0])
        assert [each.path for each in host.providers if each.used.get("VGPU")] == [path]
    assert [each.name for each in world.admin.host_list()] == ["a", "b", "c"]


@pytest.mark.parametrize("names", [("x/y", "x_y"), (" ", "  "), ("n" * 200, "n" * 199 + "m")])
@pytest.mark.parametrize("parent", [None, "a"])
def test_names_that_a_path_cannot_hold_stay_apart(cloud, names, parent):
    for name in names:
        cloud.provider(name, parent, VCPU=1)
        assert cloud.claim(f"on {name}", name).status == 204
        assert cloud.must("GET", f"/resource_providers/{uuid_of(name)}")["name"] == name
    assert cloud.findings() == []


def test_a_tree_that_is_too_deep_is_refused_and_the_deepest_one_works(cloud):
    names = ["a", *(f"{level}" * 200 for level in range(1, limits.TREE_DEPTH))]
    for parent, name in itertools.pairwise(names):
        cloud.provider(name, parent, VCPU=1)
    assert cloud.claim("one", names[-1]).status == 204
    assert "levels deep" in cloud.place("b", parent=names[-1]).detail


def test_the_largest_ratio_does_not_overflow_a_counter(cloud):
    huge = {"VCPU": {"total": limits.AMOUNT, "allocation_ratio": 3e38}}
    assert cloud.put("a", "inventories", huge).status == 200
    assert (cloud.claim("one", "a").status, cloud.findings()) == (204, [])


def test_a_renamed_class_keeps_its_allocations(cloud):
    cloud.must("PUT", "/resource_classes/CUSTOM_OLD")
    cloud.provider("d", CUSTOM_OLD=2)
    cloud.claim("one", {"d": {"CUSTOM_OLD": 1}})
    cloud.must("PUT", "/resource_classes/CUSTOM_OLD", {"name": "CUSTOM_NEW"}, version=2)
    assert (cloud.usages("d"), cloud.findings()) == ({"CUSTOM_NEW": 1}, [])
