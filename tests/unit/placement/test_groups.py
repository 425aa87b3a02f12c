"""Server groups, under the calls that Nova makes."""

import pytest

from tests.placement.inprocess import stamp, uuid_of

APART, NEAR = stamp("g"), stamp("g", "affinity")


def open_hosts(cloud, mark=APART):
    """Where one more member could go."""
    found = []
    for host in "abc":
        if cloud.claim("probe", host, mark).status == 204:
            found.append(host)
            cloud.delete("probe")
    return "".join(found)


def test_a_second_member_is_refused_with_a_code_that_sends_nova_to_its_next_host(cloud):
    cloud.claim("one", "a", APART)
    refusal = cloud.claim("two", "a", APART)
    assert (refusal.status, refusal.code) == (409, "placement.undefined_code")
    assert f"group {uuid_of('g')} allows 1 on each host" in refusal.detail
    assert (cloud.usages("a"), cloud.consumer("two")["allocations"]) == ({"VCPU": 1}, {})
    assert cloud.claim("two", "a", stamp("another")).status == 204


def test_a_group_may_allow_several_on_a_host(cloud):
    claims = [cloud.claim(name, "a", stamp("g", most=2)).status for name in ("x", "y", "z")]
    assert claims == [204, 204, 409]


def test_a_group_is_the_same_in_every_project(cloud):
    cloud.claim("one", "a", APART)
    body = cloud.consumer("one") | {"project_id": "other", "consumer_generation": None}
    refusal = cloud.call("PUT", f"/allocations/{uuid_of('two')}", body | {"mappings": APART})
    assert "anti-affinity" in refusal.detail


def test_members_may_share_a_pool(cloud):
    cloud.provider("pool", traits=["MISC_SHARES_VIA_AGGREGATE"], DISK_GB=9)
    for name, host in (("one", "a"), ("two", "b")):
        assert cloud.claim(name, {"pool": {"DISK_GB": 1}, host: {"VCPU": 1}}, APART).status == 204


def test_the_children_of_a_host_are_one_host(cloud):
    cloud.provider("a_numa0", "a", VCPU=1)
    cloud.claim("one", "a_numa0", APART)
    assert open_hosts(cloud) == "bc"


def test_an_affinity_group_is_where_its_members_are_and_is_free_once_they_have_gone(cloud):
    cloud.claim("one", "b", NEAR)
    assert open_hosts(cloud, NEAR) == "b"
    assert "is on b" in cloud.claim("two", "a", NEAR).detail
    cloud.delete("one")
    assert open_hosts(cloud, NEAR) == "abc"


@pytest.mark.parametrize(
    ("end", "left"),
    [
        (lambda cloud: cloud.delete("move"), "ac"),
        (lambda cloud: cloud.hand_over("move", "one"), "bc"),
    ],
    ids=["confirmed", "reverted"],
)
def test_a_migration_keeps_both_hosts_until_it_ends(cloud, end, left):
    cloud.claim("one", "a", APART)
    cloud.hand_over("one", "move")
    assert open_hosts(cloud) == "bc"
    cloud.claim("one", "b", APART)
    assert (open_hosts(cloud), cloud.findings()) == ("c", [])
    assert end(cloud).status == 204
    assert (open_hosts(cloud), cloud.findings()) == (left, [])


@pytest.mark.parametrize("end", ["confirm", "revert"])
def test_a_server_that_is_resized_on_its_own_host_is_one_member(cloud, end):
    cloud.claim("one", "a", APART)
    cloud.hand_over("one", "move")
    assert cloud.claim("one", {"a": {"VCPU": 2}}, APART).status == 204
    cloud.delete("move") if end == "confirm" else cloud.hand_over("move", "one")
    assert cloud.usages("a") == {"VCPU": 2 if end == "confirm" else 1}
    assert (open_hosts(cloud), cloud.findings()) == ("bc", [])


def test_a_migration_that_found_no_host_gives_the_group_back(cloud):
    cloud.claim("one", "a", APART)
    cloud.claim("two", "b", APART)
    cloud.hand_over("one", "move")
    cloud.hand_over("move", "one")
    assert [cloud.evacuate("one", host).status for host in "bc"] == [409, 204]


def test_an_evacuation_is_guarded_by_the_remembered_group(cloud):
    cloud.claim("one", "a", APART)
    cloud.claim("two", "b", APART)
    assert "anti-affinity" in cloud.evacuate("one", "b").detail
    assert cloud.evacuate("one", "c").status == 204
    assert (open_hosts(cloud), cloud.findings()) == ("", [])


def test_an_affinity_group_that_may_be_gone_does_not_tie_a_server_to_its_dead_host(cloud):
    for name in ("one", "two"):
        cloud.claim(name, "a", NEAR)
    assert cloud.evacuate("one", "b").status == 204


def test_a_schedulers_claim_without_a_stamp_ends_the_membership(cloud):
    cloud.claim("one", "a", APART)
    cloud.claim("two", "b", APART)
    cloud.hand_over("one", "move")
    assert cloud.claim("one", "b").status == 204
    assert open_hosts(cloud) == "ac"


def test_older_members_are_learnt_even_if_they_break_the_policy_or_are_moving(cloud):
    for name, host in (("old1", "a"), ("old2", "a"), ("old3", "b")):
        cloud.claim(name, host)
    cloud.hand_over("old3", "move")
    listed = stamp("g", members=["old1", "old2", "old3", "not yet placed"])
    assert cloud.claim("new", "b", listed).status == 409
    assert (open_hosts(cloud), cloud.findings()) == ("c", ["group-policy"])
    assert cloud.hand_over("old1", "another move").status == 204


def test_a_claim_with_two_groups_is_refused(cloud):
    assert cloud.claim("one", "a", APART | stamp("h", "affinity")).status == 400


def test_a_renamed_host_still_has_its_member(cloud):
    cloud.claim("one", "a", APART)
    cloud.place("a", "alder")
    assert (open_hosts(cloud), cloud.findings()) == ("bc", [])
