"""Another call lands between a call's read and its write."""

import pytest

from tests.placement.inprocess import Cloud, stamp, uuid_of
from tests.world import Worker


@pytest.fixture
def overtaken(world):
    def by(other):
        process = Worker(world, "placement", None)

        def once(_):
            process.before_write = None
            assert other().status < 300

        process.before_write = once
        return Cloud(process.ledger)

    return by


def test_two_claims_that_fit_both_succeed_and_both_raise_the_generation(cloud, overtaken):
    at = f"/resource_providers/{uuid_of('a')}"
    before = cloud.must("GET", at)["generation"]
    assert overtaken(lambda: cloud.claim("two", "a")).claim("one", "a").status == 204
    assert cloud.must("GET", at)["generation"] == before + 2


def test_a_second_write_of_one_consumer_is_a_generation_conflict(cloud, overtaken):
    reply = overtaken(lambda: cloud.claim("one", "b")).claim("one", "a")
    assert (reply.code, cloud.usages("a")) == ("placement.concurrent_update", {"VCPU": 0})
    assert "consumer generation conflict" in reply.detail


def test_a_claim_obeys_a_unit_rule_that_came_first(cloud, overtaken):
    rule = {"VCPU": {"total": 4, "min_unit": 2}}
    reply = overtaken(lambda: cloud.put("a", "inventories", rule)).claim("one", "a")
    assert "violate inventory constraints" in reply.detail


@pytest.mark.parametrize("path", ["", "/inventories", "/inventories/VGPU"])
def test_what_has_just_been_claimed_is_not_deleted(cloud, overtaken, path):
    cloud.provider("gpu", "a", VGPU=1)
    slow = overtaken(lambda: cloud.claim("one", {"gpu": {"VGPU": 1}}))
    assert slow.call("DELETE", f"/resource_providers/{uuid_of('gpu')}{path}").status == 409
    assert (cloud.usages("gpu"), cloud.findings()) == ({"VGPU": 1}, [])


def test_a_deleted_provider_takes_no_claim(cloud, overtaken):
    slow = overtaken(lambda: cloud.call("DELETE", f"/resource_providers/{uuid_of('a')}"))
    assert (slow.claim("one", "a").status, cloud.findings()) == (400, [])


def test_a_rename_carries_a_claim_that_came_first(cloud, overtaken):
    cloud.provider("numa", "a")
    cloud.provider("gpu", "numa", VGPU=1)
    slow = overtaken(lambda: cloud.claim("one", {"gpu": {"VGPU": 1}}))
    assert slow.place("numa", "socket", parent="a").status == 200
    assert (cloud.usages("gpu"), cloud.findings()) == ({"VGPU": 1}, [])


def test_two_providers_cannot_become_each_others_parent(cloud, overtaken):
    reply = overtaken(lambda: cloud.place("b", parent="a")).place("a", parent="b")
    assert "loop" in reply.detail


def test_a_trait_is_not_both_deleted_and_given_to_a_provider(cloud, overtaken):
    cloud.must("PUT", trait := "/traits/CUSTOM_X")
    slow = overtaken(lambda: cloud.call("DELETE", trait))
    assert slow.put("a", "traits", ["CUSTOM_X"]).status == 400
    cloud.must("PUT", trait)
    slow = overtaken(lambda: cloud.put("a", "traits", ["CUSTOM_X"]))
    assert slow.call("DELETE", trait).status == 409


def test_a_group_keeps_a_host_when_a_resize_there_crosses_the_end_of_its_migration(
    cloud, overtaken
):
    cloud.claim("one", "a", stamp("g"))
    cloud.hand_over("one", "move")
    assert overtaken(lambda: cloud.delete("move")).claim("one", "a", stamp("g")).status == 204
    assert cloud.claim("two", "a", stamp("g")).status == 409


def test_a_member_does_not_join_the_host_that_its_affinity_group_has_just_left(cloud, overtaken):
    together = stamp("near", "affinity")
    assert cloud.claim("one", "a", together).status == 204
    assert cloud.hand_over("one", "move").status == 204
    assert cloud.claim("one", "b", together).status == 204
    late = overtaken(lambda: cloud.delete("move")).claim("two", "a", together)
    assert (late.status, "is on b" in late.detail) == (409, True)
