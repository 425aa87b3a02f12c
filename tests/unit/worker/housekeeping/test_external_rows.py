"""The plain audit of external hosts and their consumers."""

import pytest

from tests.placement.inprocess import Cloud, stamp, uuid_of


@pytest.fixture
def world(make_world):
    return make_world()


@pytest.fixture
def cloud(world):
    cloud = Cloud(world.ledger)
    for host in "abc":
        cloud.provider(host, VCPU=4)
    cloud.provider("a_gpu", "a", VGPU=1)
    return cloud


@pytest.mark.parametrize(
    ("damage", "kind", "words"),
    [
        ("DELETE FROM providers WHERE name = 'a_gpu'", "provider-drift", "lacks its UUID"),
        ("UPDATE providers SET host = 'c' WHERE name = 'a_gpu'", "provider-drift", "it is a/gpu"),
        ("DELETE FROM hosts WHERE id = 'c'", "provider-drift", "no external host has it"),
        ("UPDATE hosts SET child_uuids = NULL", "provider-drift", "gives it no UUID"),
        (
            f"UPDATE hosts SET child_uuids = replace(child_uuids, '{uuid_of('a_gpu')}', uuid)",
            "provider-drift",
            "has the UUID of a",
        ),
        ("UPDATE claims SET allocations = replace(allocations, 'gpu', 'x')", "orphan", "on a/x"),
        ("UPDATE hosts SET backend = 'agent' WHERE id = 'b'", "orphan", "claim on b, which is no"),
        (f"DELETE FROM instances WHERE id = '{uuid_of('move')}'", "orphan", "its migration"),
        (
            f"UPDATE instances SET consumer = replace(consumer, '{uuid_of('vm')}', 'other')",
            "orphan",
            "names another server",
        ),
    ],
)
def test_rows_that_disagree_are_found_and_left_alone(cloud, world, damage, kind, words):
    cloud.claim("vm", {"a": {"VCPU": 1}, "a_gpu": {"VGPU": 1}})
    cloud.hand_over("vm", "move")
    cloud.claim("vm", "b")
    assert cloud.findings() == []
    with world.sql() as ledger:
        ledger.execute(damage)
    found = world.admin.audit(fix=True).findings
    assert any(f.kind == kind and words in f.detail and not f.fixed for f in found), found


def test_a_broken_policy_is_a_finding_only_once_the_move_is_over(cloud):
    for name in ("one", "two"):
        cloud.claim(name, "a", stamp("group", "affinity"))
    cloud.hand_over("one", "move")
    assert cloud.findings() == []
    assert cloud.evacuate("one", "b").status == 204  # A forced move has no stamp either.
    assert cloud.findings() == []
    cloud.delete("move")
    assert cloud.findings() == ["group-policy"]
