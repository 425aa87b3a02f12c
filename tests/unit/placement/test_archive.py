"""Under Nova too, the live tables follow the live load."""

from tests.placement.inprocess import stamp, uuid_of
from tests.unit.worker.housekeeping.test_archive import archive_after, rows


def groups(world):
    with world.sql() as ledger:
        tables = ("instance_groups", "counters WHERE scope LIKE 'group:%'")
        return [ledger.execute(f"SELECT count(*) FROM {each}").fetchone()[0] for each in tables]


def test_a_server_that_is_rewritten_for_ever_keeps_a_few_rows(cloud, world):
    cloud.claim("vm", "a", stamp("g"))
    for week, hosts in enumerate(["bca", "cab", "abc"]):
        for host in hosts:
            cloud.hand_over("vm", f"move-{week}-{host}")
            assert cloud.claim("vm", host, stamp("g")).status == 204
            cloud.delete(f"move-{week}-{host}")
        for name in ("renamed", hosts[-1]):
            cloud.place(hosts[-1], name)
        archive_after(world, 8)
        assert rows(world)[:3] == [2, 1, 1]
        assert cloud.findings() == []
    assert world.admin.show(uuid_of("vm")).instances[0].host == "c"
    assert cloud.claim("other", "c", stamp("g")).status == 409


def test_a_deleted_server_goes_with_its_group_and_its_uuid_can_be_used_again(cloud, world):
    cloud.claim("vm", "a", stamp("g"))
    first = world.admin.show(uuid_of("vm"))
    cloud.claim("vm", "b", stamp("g"))
    archive_after(world, 8)
    cloud.delete("vm")
    archive_after(world, 6)
    assert rows(world)[1] == 1
    archive_after(world, 2)
    assert (rows(world), groups(world)) == ([0, 0, 0, 2], [0, 0])
    assert world.admin.show(first.id).history[0] == first.history[0]
    assert cloud.claim("vm", "a", stamp("g")).status == 204
    assert cloud.findings() == []


def test_a_server_whose_migration_holds_its_host_is_kept(cloud, world):
    cloud.claim("vm", "a", stamp("g"))
    cloud.hand_over("vm", "migration")
    archive_after(world, 8)
    assert "migration holds" in world.admin.instance_show(uuid_of("vm")).reason
    assert cloud.hand_over("migration", "vm").status == 204
    assert cloud.claim("other", "a", stamp("g")).status == 409
    assert cloud.findings() == []
